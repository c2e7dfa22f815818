"""Small synthetic scans and data sets, in the published layouts."""

import struct

import numpy as np
import pytest

# A camera 1 m ahead of the LiDAR: x right, y down, z forward.
TO_CAMERA = "0 -1 0 0 0 0 -1 0 1 0 0 -1"
P2 = "700 0 600 0 0 700 180 0 0 0 1 0"
CALIBRATION = f"P2: {P2}\nR0_rect: 1 0 0 0 1 0 0 0 1\nTr_velo_to_cam: {TO_CAMERA}\n"

# Transformations of a text file that preserve its meaning.
TEXT_VARIANTS = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace(" ", "\t"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n"),
    "no last newline": lambda text: text.rstrip("\n"),
}


def make_scan(count=500, seed=0, fov=(-24, 2), intensity=1.0):
    """Return `count` unordered float32 points within `fov`, with intensity up to `intensity`."""
    rng = np.random.default_rng(seed)
    pitch, yaw = np.radians(rng.uniform(*fov, count)), rng.uniform(-np.pi, np.pi, count)
    distance = np.minimum(rng.uniform(5, 70, count), 1.7 / np.sin(np.maximum(-pitch, 1e-3)))
    horizontal_range = distance * np.cos(pitch)
    columns = [
        horizontal_range * np.cos(yaw),
        horizontal_range * np.sin(yaw),
        distance * np.sin(pitch),
    ]
    return np.stack([*columns, rng.uniform(0, intensity, count)], axis=1).astype(np.float32)


def write_file(path, content):
    """Write `content` (text, bytes or an array) to `path`, creating its parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else bytes(content))
    return path


def to_records(points, dtype="<f4"):
    return np.rec.fromarrays(points.T, [(name, dtype) for name in ("x", "y", "z", "intensity")])


def encode_pcd(rows, encoding, **overrides):
    """Encode the record array `rows` as a PCD file; `overrides` replaces header lines."""
    types = [rows.dtype[name] for name in rows.dtype.names]
    header = {
        "VERSION": 0.7,
        "FIELDS": " ".join(rows.dtype.names),
        "SIZE": " ".join(str(kind.itemsize) for kind in types),
        "TYPE": " ".join(kind.kind.upper() for kind in types),
        "COUNT": " ".join("1" for _ in types),
        "WIDTH": len(rows),
        "HEIGHT": 1,
        "VIEWPOINT": "0 0 0 1 0 0 0",
        "POINTS": len(rows),
        "DATA": encoding,
    } | overrides
    body = _encode_ascii_rows(rows) if encoding == "ascii" else rows.tobytes()
    if encoding == "binary_compressed":
        raw = b"".join(rows[name].tobytes() for name in rows.dtype.names)
        compressed = pytest.importorskip("lzf").compress(raw, 2 * len(raw) + 16) if raw else b""
        body = struct.pack("<II", len(compressed), len(raw)) + compressed
    lines = (f"{key} {value}\n" for key, value in header.items() if value is not None)
    return "".join(lines).encode() + body


def encode_ply(rows, encoding, extra_header=""):
    """Encode the float record array `rows` as a PLY file; `extra_header` ends its header."""
    kind = "double" if rows.dtype[0].itemsize == 8 else "float"
    properties = "".join(f"property {kind} {name}\n" for name in rows.dtype.names)
    header = f"ply\nformat {encoding} 1.0\nelement vertex {len(rows)}\n{properties}{extra_header}"
    if encoding == "binary_big_endian":
        rows = rows.astype(rows.dtype.newbyteorder(">"))
    return f"{header}end_header\n".encode() + (
        _encode_ascii_rows(rows) if encoding == "ascii" else rows.tobytes()
    )


def write_las(path, points):
    """Write `points` in millimetres with integer intensity; compressed if `path` ends in .laz."""
    laspy = pytest.importorskip("laspy")
    pytest.importorskip("lazrs")
    header = laspy.LasHeader(point_format=1, version="1.2")
    header.scales = np.full(3, 0.001)
    header.offsets = np.floor(points[0, :3]) if len(points) else np.zeros(3)
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = points[:, :3].T
    cloud.intensity = points[:, 3].astype(np.uint16)
    cloud.write(path, laz_backend=laspy.LazBackend.Lazrs if path.suffix == ".laz" else None)
    return path


def _encode_ascii_rows(rows):
    return "".join(" ".join(map(repr, row)) + "\n" for row in rows.tolist()).encode()


def format_object_line(image_box, name="Car", depth=20):
    """Return a KITTI label line for an object with `image_box`, `depth` metres ahead."""
    return f"{name} 0 0 0 {' '.join(map(str, image_box))} 1.5 1.75 4 2 1.75 {depth} 0.5\n"


def write_object_frames(root, frame_count):
    """Write `frame_count` KITTI object frames in `root`; frame i has i objects."""
    for index in range(frame_count):
        lines = (
            format_object_line([100 * i, 50, 100 * i + 80, 120], ("Car", "Van")[i % 2], 10 + 5 * i)
            for i in range(index)
        )
        write_file(root / f"velodyne/{index:06}.bin", make_scan(seed=index))
        write_file(root / f"calib/{index:06}.txt", CALIBRATION)
        write_file(root / f"label_2/{index:06}.txt", "".join(lines))
    return root
