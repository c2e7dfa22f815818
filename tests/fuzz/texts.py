"""Files that accompany scans. What a reader accepts must match a naive reference parser."""

import csv
import functools
import gzip
import math
import re
import struct
from datetime import UTC, datetime

import numpy as np
import torch
import yaml

from dal3d.data import Calibration, open_dataset, read_calibration, read_kitti_boxes
from dal3d.data.label_files.kitti import read_tracking_rows
from dal3d.data.label_files.label_map import read_label_map
from dal3d.data.label_files.lidar_text import read_lidar_boxes
from dal3d.data.label_files.tracklets import read_tracklets
from dal3d.data.layouts.kitti_raw import KittiRawFrame
from dal3d.data.layouts.semantic_kitti import RAW_IDS, SemanticKittiFrame
from dal3d.metrics import read_curves
from dal3d.metrics.kitti_files import KittiObjectTable
from tests.data.data_fixtures import write_file
from tests.data.layouts.layout_fixtures import write_argoverse_log, write_nuscenes
from tests.fuzz.corruption import (
    corrupt_bytes,
    corrupt_json,
    corrupt_text,
    try_read,
    vary_text_format,
)

_LIDAR_TO_CAMERA = torch.tensor([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]).double()
_CLASS_BY_RAW_ID = {raw: index for index, ids in enumerate(RAW_IDS.values()) for raw in ids}
_write_nuscenes_once = functools.cache(write_nuscenes)
_write_argoverse_once = functools.cache(write_argoverse_log)


def read_variant(rng, path, text, read):
    """Write a variant or corruption of `text`; return `read()` and that text, or two Nones."""
    if (choice := rng.random()) < 0.2:
        content = vary_text_format(rng, text).encode()
    else:
        content = (
            corrupt_text(rng, text).encode() if choice < 0.7 else corrupt_bytes(rng, text.encode())
        )
    actual = try_read(read, path, content)
    assert actual is not None or choice >= 0.2, "a valid file was rejected"
    return (None, None) if actual is None else (actual, content.decode("utf-8-sig"))


def tokenise_lines(text):
    return [line.split() for line in text.splitlines() if line.strip()[:1] not in ("", "#")]


def parse_floats(tokens):
    return [float(token) for token in tokens]


def make_numbers(rng, count, low=-50):
    return " ".join(f"{rng.uniform(low, 50):.2f}" for _ in range(count))


def make_transform_text(rng, translated=True):
    angle = rng.uniform(-3, 3)
    rows = (math.cos(angle), -math.sin(angle), 0), (math.sin(angle), math.cos(angle), 0), (0, 0, 1)
    return " ".join(
        f"{a:.6e} {b:.6f} {c} {make_numbers(rng, translated)}".strip() for a, b, c in rows
    )


def to_homogeneous(values):
    matrix = np.eye(4)
    matrix[:3, : 3 + (len(values) > 9)] = np.reshape(values[:12], (3, -1))
    return matrix


def assert_close(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, (actual, expected)
    assert (abs(actual - expected) <= 1e-5 * (1 + abs(expected).max(initial=0))).all(), actual


def assert_rigid(matrix):
    assert abs(np.linalg.svd(np.asarray(matrix)[:3, :3], compute_uv=False) - 1).max() < 0.1


@functools.cache
def create_frames(directory):
    """Create a SemanticKITTI and a KITTI raw frame in `directory`, with their valid files."""
    write_file(directory / "00/calib.txt", "Tr: 1 0 0 0 0 1 0 0 0 0 1 0")
    write_file(directory / "raw/calib_imu_to_velo.txt", "R: 1 0 0 0 1 0 0 0 1\nT: 0 0 0")
    write_file(directory / "raw/oxts/data/0.txt", "0 " * 30)
    scans = "00/velodyne/1.bin", "raw/velodyne_points/data/1.bin"
    semantic, raw = (write_file(directory / scan, np.ones((3, 4), np.float32)) for scan in scans)
    (directory / "00/labels").mkdir(exist_ok=True)
    for scan in semantic, raw:
        write_file(scan.with_stem("0"), b"")
    return SemanticKittiFrame("", "", semantic), KittiRawFrame("", "", raw)


def fuzz_calibration(rng, directory):
    path, colon = directory / "calib.txt", rng.choice((":", ""))
    entries = {
        "P2": make_numbers(rng, 12),
        "R0_rect": make_transform_text(rng, False),
        "Tr_velo_to_cam": make_transform_text(rng),
    }
    text = "".join(f"{key}{colon} {value}\n" for key, value in entries.items())
    actual, text = read_variant(rng, path, text, lambda: read_calibration(path))
    if actual:
        keyed = {key.lower(): rest for key, *rest in tokenise_lines(text.replace(":", " "))}
        keyed.setdefault("r0_rect", keyed.get("r_rect"))
        image, rectify, extrinsics = (parse_floats(keyed[key.lower()]) for key in entries)
        assert_close(actual.camera_to_image.ravel(), image)
        assert_close(actual.lidar_to_camera, to_homogeneous(rectify) @ to_homogeneous(extrinsics))
        assert_rigid(actual.lidar_to_camera)


def make_label_text(rng, scored):
    return "".join(
        f"{rng.choice(('Car', 'van', 'DontCare'))} 0.5 {rng.randrange(4)} {make_numbers(rng, 5)} "
        f"{make_numbers(rng, 4, low=0)} {rng.uniform(0, 3):.2f} {make_numbers(rng, 2 + scored)}\n"
        for _ in range(rng.randrange(4))
    )


def fuzz_labels(rng, directory):
    path, camera = directory / "labels.txt", Calibration(_LIDAR_TO_CAMERA, _LIDAR_TO_CAMERA[:3])
    text = make_label_text(rng, rng.randrange(2))
    actual, text = read_variant(rng, path, text, lambda: read_kitti_boxes(path, camera))
    if actual is not None:
        rows = [
            parse_floats(rest) for name, *rest in tokenise_lines(text) if name.lower() != "dontcare"
        ]
        assert actual.occlusion.tolist() == [row[1] for row in rows]
        for box, row in zip(actual.values.tolist(), rows, strict=True):
            height, width, length, x, y, z, angle = row[7:14]
            assert_close(box[:6], [z, -x, height / 2 - y, length, width, height])
            assert_close([math.cos(box[6]), math.sin(box[6])], [-math.sin(angle), -math.cos(angle)])


def fuzz_results(rng, directory):
    path, scored = directory / "results.txt", rng.random() < 0.7
    actual, text = read_variant(
        rng,
        path,
        make_label_text(rng, scored),
        lambda: KittiObjectTable.read([path], scored=scored),
    )
    if actual is not None:
        assert actual.table.tolist() == [
            parse_floats(tokens[1 : 15 + scored]) for tokens in tokenise_lines(text)
        ]
        assert actual.name.tolist() == [tokens[0].lower() for tokens in tokenise_lines(text)]


def fuzz_poses(rng, directory):
    frame, last = create_frames(directory)[0], rng.choice(("", " 0 0 0 1"))
    text = "".join(f"{make_transform_text(rng)}{last}\n" for _ in range(rng.randint(2, 3)))
    actual, text = read_variant(rng, directory / "00/poses.txt", text, lambda: frame.pose)
    if actual is not None:
        assert_close(actual[:3], to_homogeneous(parse_floats(tokenise_lines(text)[1]))[:3])
        assert_rigid(actual)


def fuzz_oxts(rng, directory):
    frame = create_frames(directory)[1]
    actual, text = read_variant(
        rng, directory / "raw/oxts/data/1.txt", make_numbers(rng, 30), lambda: frame.pose
    )
    if actual is not None:
        north, east, up, _, pitch, yaw = parse_floats(tokenise_lines(text)[0][:6])
        mercator = math.radians(east), math.log(math.tan(math.radians(90 + north) / 2))
        assert_close(actual[:3, 3], [*(6378137 * angle for angle in mercator), up])
        flat = math.cos(pitch)
        assert_close(actual[:3, 0], [flat * math.cos(yaw), flat * math.sin(yaw), -math.sin(pitch)])


def fuzz_times(rng, directory):
    semantic, raw = create_frames(directory)
    if rng.randrange(2):
        text = make_numbers(rng, 3).replace(" ", "\n")
        actual, text = read_variant(rng, directory / "00/times.txt", text, lambda: semantic.time)
        assert actual is None or [actual] == parse_floats(tokenise_lines(text)[1])
        return
    text = "".join(f"2011-09-26 13:02:{rng.uniform(10, 59):.9f}\n" for _ in range(3))
    path = directory / "raw/velodyne_points/timestamps.txt"
    actual, text = read_variant(rng, path, text, lambda: raw.time)
    if actual is not None:
        match = re.fullmatch(
            r"(\d+)-(\d+)-(\d\d).(\d+):(\d+):([\d.]+)", " ".join(tokenise_lines(text)[1])
        )
        if match:  # ISO 8601 has other forms too
            minute = datetime(*map(int, match.groups()[:5]), tzinfo=UTC).timestamp()
            assert abs(actual - minute - float(match[6])) < 1e-4


def fuzz_point_labels(rng, directory):
    frame = create_frames(directory)[0]
    content = struct.pack("<3I", *(rng.choice(list(_CLASS_BY_RAW_ID)) | 5 << 16 for _ in range(3)))
    content = corrupt_bytes(rng, content) if rng.random() < 0.8 else content
    actual = try_read(lambda: frame.point_labels.tolist(), directory / "00/labels/1.label", content)
    raws = struct.unpack("<3I", content) if len(content) == 12 else [-1]
    expected = [_CLASS_BY_RAW_ID.get(raw & 0xFFFF) for raw in raws]
    assert actual == (None if None in expected else expected)


def fuzz_tracklets(rng, directory):
    def make_tags(*names):
        return "".join(f"<{name}>{make_numbers(rng, 1, low=0)}</{name}>" for name in names)

    def make_list(tag, items):
        return f"<{tag}><count>{len(items)}</count>\n{''.join(items)}</{tag}>\n"

    fixed = "<truncation>0</truncation><occlusion>1</occlusion>"
    observations = [f"<item>{make_tags('tx', 'ty', 'tz', 'rz')}{fixed}</item>\n" for _ in range(3)]
    track = f"<item><objectType>Car</objectType>{make_tags(*'hwl')}<first_frame>0</first_frame>\n"
    track += f"{make_list('poses', observations)}</item>\n"
    path = directory / "tracklets.xml"
    text = f'<?xml version="1.0"?>\n<root>\n{make_list("tracklets", [track])}</root>\n'
    actual, text = read_variant(rng, path, text, lambda: read_tracklets(path, 1))
    if actual is not None and text.count("<tx") <= 3:  # A pose outside <poses> is ignored.

        def get_value(tag, index=0):
            return float(re.findall(rf"<{tag}\s*>([^<]*)", text)[index])

        if count_match := re.search(r"<poses>\s*<count>([^<]*)", text):
            assert len(re.findall(r"<tx\s*>", text)) == float(count_match[1])
        assert len(actual) == (get_value("first_frame") in (0, 1))
        for box in actual.values.tolist():
            x, y, z = (
                get_value(tag, 1 - int(get_value("first_frame"))) for tag in ("tx", "ty", "tz")
            )
            assert_close(box[:6], [x, y, z + get_value("h") / 2, *map(get_value, "lwh")])
            assert min(box[3:6]) >= 0


def fuzz_lidar_boxes(rng, directory):
    path = directory / "boxes.txt"
    text = "".join(
        f"{make_numbers(rng, 3)} {make_numbers(rng, 4, low=0)} {rng.choice(('Car', '3'))}\n"
        for _ in range(rng.randrange(4))
    )
    actual, text = read_variant(rng, path, text, lambda: read_lidar_boxes(path))
    if actual is not None:
        lines = tokenise_lines(text)
        assert list(actual.names) == [tokens[7] for tokens in lines]
        assert_close(actual.values.ravel(), [float(t) for tokens in lines for t in tokens[:-1]])


def fuzz_tracking_labels(rng, directory):
    path = directory / "tracking.txt"
    lines = make_label_text(rng, rng.randrange(2)).splitlines()
    text = "".join(f"{rng.randrange(3)} {rng.randrange(-1, 9)} {line}\n" for line in lines)
    actual, text = read_variant(rng, path, text, lambda: read_tracking_rows(path))
    if actual is not None:
        expected = [parse_floats(tokens[:2] + tokens[3:17]) for tokens in tokenise_lines(text)]
        assert np.column_stack([*actual[:2], actual[2].table[:, :14]]).tolist() == expected


def fuzz_learning_map(rng, directory):
    path, raw_ids = directory / "classes.yaml", rng.sample(range(1, 99), 4)
    text = "labels:\n" + "".join(f"  {raw}: class{raw}\n" for raw in raw_ids)
    text += "learning_map:\n" + "".join(f"  {raw}: {rng.randint(1, 3)}\n" for raw in raw_ids)
    content = (corrupt_text(rng, text) if rng.random() < 0.8 else text).encode()
    content = corrupt_bytes(rng, content) if rng.random() < 0.2 else content
    actual = try_read(lambda: read_label_map(path), path, content)
    assert actual is not None or content != text.encode()
    if actual is not None:
        pairs = yaml.load(content.decode("utf-8-sig"), yaml.BaseLoader)["learning_map"].items()
        groups = {int(i): {int(raw) for raw, j in pairs if int(j) == int(i)} for _, i in pairs}
        expected = [group for index, group in sorted(groups.items()) if index not in (0, 255)]
        assert [set(group) for group in actual.raw_ids][
            -len(expected) :
        ] == expected or not expected


def read_all_properties(root, **options):
    return [
        (frame.time, frame.pose, frame.labelled, frame.cameras, frame.points, frame.boxes)
        for frame in open_dataset(root, **options)[:1]
    ]


def check_data_set_file(path, content, read):
    """Replace `path` with `content` during `read`, which must fail cleanly or give finite boxes."""
    original = path.read_bytes()
    try:
        path.unlink()
        write_file(path, content)
        for *_, boxes in read():
            assert boxes is None or boxes.values.isfinite().all()
    except (ValueError, OSError) as error:  # The message may name another table, or a sweep.
        if str(path.parents[1]) not in str(error):
            raise
    finally:
        path.unlink()
        path.write_bytes(original)


def fuzz_nuscenes_tables(rng, directory):
    root = _write_nuscenes_once(directory / "nuscenes")
    path = rng.choice(sorted(root.glob("v1.0-mini/*.json")))
    text = path.read_text()
    content = corrupt_json(rng, text) if rng.random() < 0.7 else corrupt_bytes(rng, text.encode())
    check_data_set_file(path, content, lambda: read_all_properties(root, sweeps=2))


def fuzz_argoverse_tables(rng, directory):
    log = _write_argoverse_once(directory / "log")
    path = rng.choice(sorted(log.glob("*.feather")))
    content = corrupt_bytes(rng, path.read_bytes())
    check_data_set_file(path, content, lambda: read_all_properties(log))


def fuzz_idx(rng, directory):
    shape, zipped = [rng.randint(1, 3) for _ in range(3)], rng.random() < 0.4
    valid = struct.pack(">4I", 0x803, *shape) + rng.randbytes(math.prod(shape))
    raw = corrupt_bytes(rng, valid) if rng.random() < 0.6 else valid
    stored = content = gzip.compress(raw, 1, mtime=0) if zipped else raw
    if zipped and rng.random() < 0.5:
        content = corrupt_bytes(rng, stored)
    (directory := directory / f"idx{zipped}").mkdir(exist_ok=True)
    path = directory / f"train-images-idx3-ubyte{'.gz' * zipped}"
    actual = try_read(
        lambda: [frame.image.numpy() for frame in open_dataset(directory)], path, content
    )
    assert actual is not None or (raw, content) != (valid, stored)
    if actual is not None:
        images = np.concatenate(actual)
        assert struct.pack(">4I", 0x803, *images.shape) + images.tobytes() == raw


def fuzz_curves(rng, directory):
    path, delimiter = directory / "curves.csv", rng.choice(",;")
    text = "seed,strategy,labels,value,note\n" + "".join(
        f"{seed},{rng.choice(('bald', 'Random'))},{rng.choice((10, 20))},{make_numbers(rng, 1)}"
        ",ok\n"
        for seed in range(4)
    )
    actual, text = read_variant(rng, path, text.replace(",", delimiter), lambda: read_curves(path))
    if actual is not None:
        rounds = {}
        non_blank_lines = [
            line for line in text.splitlines() if line.replace(delimiter, "").strip()
        ]
        header, *rows = (
            next(csv.reader([line.lower()], delimiter=delimiter)) for line in non_blank_lines
        )
        for row in rows:
            cells = dict(zip(map(str.strip, header), map(str.strip, row), strict=False))
            key = cells["strategy"], float(cells["labels"])
            rounds.setdefault(key, []).append(float(cells["value"]))
        assert "total" not in actual
        means = sorted((key[1], sum(values) / len(values)) for key, values in rounds.items())
        assert means == sorted(pair for c in actual.values() for pair in zip(*c, strict=True))


_CHECKS = (
    fuzz_calibration,
    fuzz_labels,
    fuzz_results,
    fuzz_poses,
    fuzz_oxts,
    fuzz_times,
    fuzz_point_labels,
    fuzz_tracklets,
    fuzz_lidar_boxes,
    fuzz_tracking_labels,
    fuzz_learning_map,
    fuzz_nuscenes_tables,
    fuzz_argoverse_tables,
    fuzz_idx,
    fuzz_curves,
)
TARGETS = {check.__name__.removeprefix("fuzz_"): check for check in _CHECKS}
