"""Reading a recording's scans against a plain `rosbags` loop, and opening it."""

import numpy as np
import pytest
from rosbags.highlevel import AnyReader

from dal3d.data import open_dataset
from dal3d.data.recordings.storage import STORAGE_FORMATS
from dal3d.data.recordings.storage.compression import CHUNK_CACHE
from tests.data.recordings.recording_fixtures import (
    load_typestore,
    make_cloud,
    make_drive,
    write_recording,
)

REAL_RECORDINGS = ["husky/husky_benches_fragment.mcap", "livox", "ouster-ros1/test.bag"]
REAL_RECORDINGS += ["ouster-ros2-sqlite"]
# 40 copies of a KITTI scan with 50 Hz /tf, in chunks of the recorders' default size.
GENERATED_RECORDINGS = {"plain.bag": 768 << 10, "lz4.bag": 768 << 10, "zstd.mcap": 768 << 10}


@pytest.fixture(scope="module", params=[*REAL_RECORDINGS, *GENERATED_RECORDINGS])
def path(request, scan, tmp_path_factory):
    if request.param in REAL_RECORDINGS:
        return request.getfixturevalue("sample_data") / "recordings" / request.param
    messages = [message for message in make_drive(40) if message.topic != "/points"]
    messages += [make_cloud(index / 10, scan.numpy()) for index in range(40)]
    path = tmp_path_factory.mktemp("recording") / request.param
    return write_recording(path, messages, chunk_size=GENERATED_RECORDINGS[request.param])


def read_scans(frames):
    CHUNK_CACHE.clear()
    return sum(len(frame.points) for frame in frames)


def read_scans_and_poses(frames):
    CHUNK_CACHE.clear()
    return [(len(frame.points), frame.time, frame.pose) for frame in frames]


def read_with_rosbags(reader):
    """Decode each cloud to float32 [N, 4], as a user's own loop would."""
    point_count, names = 0, ["x", "y", "z", "intensity"]
    clouds = [each for each in reader.connections if each.msgtype.endswith("PointCloud2")]
    for connection, _, data in reader.messages(clouds):
        cloud = reader.deserialize(data, connection.msgtype)
        offsets = [field.offset for field in cloud.fields if field.name in names]
        layout = {"names": names, "formats": ["<f4"] * 4, "offsets": offsets}
        records = np.frombuffer(cloud.data, np.dtype(layout | {"itemsize": cloud.point_step}))
        point_count += len(np.stack([records[name] for name in names], axis=1))
    return point_count


def test_read_with_dal3d(path, timed):
    assert timed(read_scans, open_dataset(path), group=f"read {path.name}")


def test_read_with_poses(path, timed):
    assert timed(read_scans_and_poses, open_dataset(path), group=f"read {path.name}")


def test_read_with_rosbags(path, timed):
    with AnyReader([path], default_typestore=load_typestore("cdr")) as reader:
        point_count = timed(read_with_rosbags, reader, group=f"read {path.name}")
    assert point_count == read_scans(open_dataset(path))


def open_with_dal3d(path):
    (file,) = [*path.glob("*.mcap"), *path.glob("*.db3")] if path.is_dir() else [path]
    return STORAGE_FORMATS[file.suffix](file).message_counts


def open_with_rosbags(path):
    with AnyReader([path], default_typestore=load_typestore("cdr")) as reader:
        return reader.message_count


@pytest.mark.parametrize("open_file", [open_with_dal3d, open_with_rosbags])
def test_open_recording(open_file, path, timed):
    assert timed(open_file, path, group=f"open {path.name}")
