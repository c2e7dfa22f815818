import numpy as np
import pytest

from dal3d.data import open_dataset
from tests.data.recordings.recording_fixtures import (
    LATENCY,
    START,
    make_cloud,
    make_points,
    write_recording,
)

POINTS = make_points(0, 12).round()


def open_cloud(directory, points, **overrides):
    cloud = make_cloud(0, points, **overrides)
    return open_dataset(write_recording(directory / "a.mcap", [cloud]))[0]


def make_records(dtype, intensity_name="intensity"):
    records = np.zeros(len(POINTS), dtype)
    for name, column in zip(("x", "y", "z", intensity_name), POINTS.T, strict=True):
        records[name] = column
    return records


@pytest.mark.parametrize(
    ("dtype", "intensity_name"),
    [
        ([("x", ">f4"), ("y", ">f4"), ("z", ">f4"), ("intensity", ">u2")], "intensity"),
        ([("signal", "u1"), ("z", "f8"), ("y", "f8"), ("x", "f8")], "signal"),
        (
            {"names": ["x", "y", "z", "i"], "formats": ["f4"] * 4, "offsets": [0, 4, 8, 17]},
            "i",
        ),
    ],
)
def test_field_layouts_give_same_points(dtype, intensity_name, tmp_path):
    frame = open_cloud(tmp_path, make_records(dtype, intensity_name))
    np.testing.assert_array_equal(frame.points, POINTS)


def test_time_and_ring_are_kept(tmp_path):
    names = "x", "y", "z", "intensity"
    records = make_records([*((name, "f4") for name in names), ("t", "u4"), ("ring", "u2")])
    records["ring"], records["t"] = np.arange(12), np.arange(12) * 8_000_000
    scan = open_cloud(tmp_path, records).scan
    np.testing.assert_array_equal(scan.ring, np.arange(12))
    np.testing.assert_allclose(scan.time, np.arange(12) * 0.008, atol=1e-6)


def test_row_padding_is_skipped(tmp_path):
    data = np.pad(POINTS.view(np.uint8).reshape(3, 64), ((0, 0), (0, 7)), constant_values=255)
    frame = open_cloud(tmp_path, POINTS, height=3, width=4, row_step=71, data=data)
    np.testing.assert_array_equal(frame.points, POINTS)


def test_empty_cloud_has_no_points(tmp_path):
    assert open_cloud(tmp_path, POINTS[:0], fields=[]).points.shape == (0, 4)


def test_points_are_writable_copies(tmp_path):
    frame = open_cloud(tmp_path, POINTS)
    frame.points.zero_()
    np.testing.assert_array_equal(frame.points, POINTS)


def test_zero_stamp_gives_log_time(tmp_path):
    assert open_cloud(tmp_path, POINTS, header={}).time == pytest.approx(START + LATENCY, abs=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"width": 13}, "expected 1 x 13 points of 16 bytes, got 192"),
        ({"point_step": 15}, "'intensity' within point_step=15"),
        ({"fields": [{"name": "range", "datatype": 7}]}, "fields x, y and z, got range"),
        ({"height": 1 << 30}, "up to 250,000,000 points"),
    ],
)
def test_invalid_cloud_is_rejected(overrides, message, tmp_path):
    with pytest.raises(ValueError, match=f"a.mcap, /points message 0: .*{message}"):
        open_cloud(tmp_path, POINTS, **overrides).points  # noqa: B018
