"""Recordings: a corrupt one is read or rejected by path; a truncated one must give a prefix."""

import functools
import io
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

from dal3d.data import open_dataset
from tests.data.recordings import recording_fixtures as fixtures
from tests.fuzz.corruption import corrupt_bytes, try_read

_SCAN_COUNT = 3
_POINT_COUNT = 4
_CONTAINERS = {
    "bag": ("plain.bag", "plain.bag", "lz4.bag", "bz2.bag"),
    "mcap": ("plain.mcap", "zstd.mcap", "lz4.mcap", "unchunked.mcap", "no_summary.mcap"),
    "db3": ("sqlite", "sqlite_message", "sqlite_file"),
}


def make_messages(make_motion):
    Image.new("RGB", (2, 2)).save(png := io.BytesIO(), "PNG")
    header = fixtures.make_header(0, "lidar")
    info = {"header": header, "k": np.eye(3), "d": [0.1]}
    compressed = {"header": header, "data": list(png.getvalue())}
    return [
        *fixtures.make_drive(_SCAN_COUNT, make_motion, point_count=_POINT_COUNT),
        fixtures.make_image(0.1, np.ones((2, 4), np.uint8), "bayer_rggb8"),
        fixtures.Message("/front/camera_info", "sensor_msgs/msg/CameraInfo", 0, info),
        fixtures.Message("/rear/compressed", "sensor_msgs/msg/CompressedImage", 0, compressed),
    ]


@functools.cache
def encode_recording(name, make_motion):
    """Return the file name and content of a valid recording in the container `name`."""
    with tempfile.TemporaryDirectory() as directory:
        path = fixtures.write_recording(Path(directory, name), make_messages(make_motion))
        (path,) = path.glob("*.db3*") if path.is_dir() else [path]
        return path.name, path.read_bytes()


def read_frames(path):
    """Read every property of every frame at `path`, and return the points."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        frames = open_dataset(path)
    for frame in frames:
        assert np.isfinite(frame.time)
        assert (pose := frame.pose) is None or pose.isfinite().all()
        assert all(camera.read_image() for camera in frame.cameras)
    return [frame.points for frame in frames]


def overwrite_bytes(rng, data):
    """Corrupt `data` without changing its size, so that its offsets stay valid."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 3, 10))):
        data[rng.randrange(len(data))] = rng.choice((0, 1, 127, 255, rng.randrange(256)))
    return bytes(data)


def fuzz_recording(names, rng: random.Random, directory):
    make_motion = rng.choice((fixtures.make_transform, fixtures.make_odometry))
    name, content = encode_recording(rng.choice(names), make_motion)
    path = directory / name
    read = functools.partial(read_frames, path)
    if (choice := rng.random()) < 0.8:
        try_read(read, path, (corrupt_bytes if choice < 0.3 else overwrite_bytes)(rng, content))
        return
    for index, points in enumerate(
        try_read(read, path, content[: rng.randrange(len(content))]) or ()
    ):
        np.testing.assert_array_equal(points, fixtures.make_points(index, _POINT_COUNT))


TARGETS = {key: functools.partial(fuzz_recording, names) for key, names in _CONTAINERS.items()}
