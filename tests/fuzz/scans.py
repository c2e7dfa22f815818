"""Scan files: a valid one must round-trip; a corrupt one must give no wrong count or shift."""

import functools
import io
import random
import re
import struct

import laspy
import numpy as np

from dal3d.data import read_points
from tests.data.data_fixtures import encode_pcd, to_records
from tests.fuzz.corruption import corrupt_bytes, corrupt_text, try_read, vary_text_format

_PLY_TYPES = {"f4": "float", "f8": "double", "i2": "short", "u1": "uchar", "u4": "uint32"}
_VALID_FILE_COUNT = 512  # per format, shared by all inputs


def make_records(rng):
    """Draw points from `rng` that every dtype represents exactly, and records that contain them."""
    numpy = np.random.default_rng(rng.getrandbits(32))
    points = numpy.integers(1, 100, (rng.choice((0, 1, 2, 3, 9)), 4)).astype(np.float32)
    if rng.random() < 0.3:
        return points, np.asarray(to_records(points))
    columns = dict(zip(("x", "y", "z", rng.choice(("intensity", "I"))), points.T, strict=True))
    names = [*columns, *["ring", "t"][: rng.randrange(3)]]
    rng.shuffle(names)
    rows = np.zeros(len(points), [(name, rng.choice(list(_PLY_TYPES))) for name in names])
    for name in names:
        rows[name] = columns.get(name, 7)
    return points, rows


def make_pcd(rng):
    points, rows = make_records(rng)
    content = encode_pcd(rows, encoding := rng.choice(("ascii", "binary", "binary_compressed")))
    return points, content, content.index(b"\n", content.index(b"DATA")) + 1, encoding


def make_ply(rng):
    points, rows = make_records(rng)
    order, faces = rng.choice(("", "<", ">")), rng.choice((0, 0, 2))
    encoding = {"": "ascii", "<": "binary_little_endian", ">": "binary_big_endian"}[order]
    header = f"ply\nformat {encoding} 1.0\ncomment made up\nelement vertex {len(rows)}\n"
    for name in rows.dtype.names:
        header += f"property {_PLY_TYPES[rows.dtype[name].str[1:]]} {name}\n"
    header += f"element face {faces}\nproperty list uchar int vertex_indices\nend_header\n"
    if order:
        body = rows.astype(rows.dtype.newbyteorder(order)).tobytes()
        body += struct.pack(f"{order}B3i", 3, 0, 1, 2) * faces
    else:
        lines = [*rows.tolist(), *[(3, 0, 1, 2)] * faces]
        body = "".join(" ".join(map(str, line)) + "\n" for line in lines).encode()
    return points, header.encode() + body, len(header), "binary" if order else "ascii"


def make_npy(rng):
    points, rows = make_records(rng)
    array = rng.choice((rows, points, points.astype(">f8"), points[None], points.astype("i2")))
    np.save(file := io.BytesIO(), array)
    return points, file.getvalue(), file.tell() - array.nbytes, "binary"


def make_bin(rng):
    points = np.random.default_rng(rng.getrandbits(32)).random((rng.choice((0, 1, 5, 99)), 4), "f4")
    return points, points.tobytes(), 0, "bare"


def make_las(rng, compress=False):
    points, _ = make_records(rng)
    header = laspy.LasHeader(point_format=rng.choice((0, 1, 3, 6, 7, 8)))
    header.scales = np.full(3, 0.25)
    if rng.random() < 0.2:
        header.add_extra_dim(laspy.ExtraBytesParams("ring", "u2"))
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z, cloud.intensity = points.T.astype(np.uint16)
    cloud.write(file := io.BytesIO(), compress, laspy.LazBackend.Lazrs)
    (start,) = struct.unpack_from("<I", file.getvalue(), 96)
    return points, file.getvalue(), start, "compressed" if compress else "binary"


GENERATORS = {
    "bin": make_bin,
    "pcd": make_pcd,
    "ply": make_ply,
    "npy": make_npy,
    "las": make_las,
    "laz": functools.partial(make_las, compress=True),
}


@functools.cache
def make_valid_file(suffix, number):
    """Return (points, content, body offset, encoding) of valid file `number` of type `suffix`."""
    return GENERATORS[suffix](random.Random(number))


def set_point_count(suffix, content, count):
    """Return `content` with `count` as the point count in its header."""
    if suffix in ("las", "laz"):
        offset, size = (247, 8) if content[25] == 4 else (107, 4)
        return content[:offset] + count.to_bytes(size, "little") + content[offset + size :]
    if suffix == "npy":
        match = re.search(rb"(\d+)(, 4|,)\), } {10}", content)
        return content.replace(match[0], (b"%d%s), }" % (count, match[2])).ljust(len(match[0])))
    return re.sub(rb"(?<=POINTS |vertex )\d+", b"%d" % count, content)


def fuzz_scan_file(suffix, rng, directory):
    points, content, start, encoding = make_valid_file(suffix, rng.randrange(_VALID_FILE_COUNT))
    path = directory / f"scan.{suffix}"
    read = functools.partial(try_read, lambda: read_points(path).numpy(), path)
    header, body = content[:start], content[start:]
    match rng.randrange(10):
        case 0:
            saved = vary_text_format(rng, content.decode()) if encoding == "ascii" else content
            assert np.array_equal(read(saved), points)
        case 1 if suffix != "bin":
            count = rng.choice((0, len(points) + 1, abs(len(points) - 1), 10**8, 10**9))
            actual = read(set_point_count(suffix, content, count))
            # Before LAS 1.4's formats, nothing else in a LAZ file counts its last chunk's points.
            if suffix == "laz" and content[104] < 128 + 6 and actual is not None and count:
                assert np.array_equal(actual[: len(points)], points[:count])
            else:
                assert (actual is None) == (count != len(points))
        case 2:
            actual = read(content[: rng.randrange(len(content) + 1)])
            if actual is not None:
                # Truncation between headerless points, or in the last number, is undetectable.
                assert len(actual) == len(points) or encoding == "bare"
                intact_count = max(len(actual) - (encoding == "ascii"), 0)
                assert np.array_equal(actual[:intact_count], points[:intact_count])
        case 3 | 4 if body and "compressed" not in encoding:
            offset = start + rng.randrange(len(body))
            actual = read(content[:offset] + rng.randbytes(1) + content[offset + 1 :])
            assert actual is None or actual.shape == points.shape
            if actual is not None and np.abs(actual).max(initial=0) < 1000 and len(points) > 2:
                assert (actual != points).any(1).sum() <= 1
        case 5 if encoding == "ascii":
            actual = read(header + corrupt_text(rng, body.decode()).encode())
            assert actual is None or actual.shape == points.shape
        case 5 | 6 if suffix in ("pcd", "ply", "npy"):
            corrupted = corrupt_text(rng, header.decode("latin-1")).encode("latin-1", "replace")
            actual = read(corrupted + body)
            # Only the intensity can be renamed and leave a valid file.
            assert actual is None or np.array_equal(actual[:, :3], points[:, :3])
        case _:
            actual = read(corrupt_bytes(rng, content))
            assert actual is None or (actual.dtype, actual.shape[1]) == (np.float32, 4)


TARGETS = {suffix: functools.partial(fuzz_scan_file, suffix) for suffix in GENERATORS}
