import pytest
from pyarrow import feather

from dal3d.data import open_dataset
from tests.data.data_fixtures import write_file
from tests.data.layouts.layout_fixtures import (
    count_points_in_boxes,
    make_transform_columns,
    write_argoverse_log,
    write_feather,
    write_image,
)


@pytest.fixture
def log(tmp_path):
    return write_argoverse_log(tmp_path / "sensor/val/log")


def test_log_opens_at_any_level(log):
    for directory in (*log.parents[:3], log, log / "sensors/lidar"):
        frames = open_dataset(directory, split="val")
        assert frames.ids == ["log/1000000000", "log/1100000000"]
    assert [(frame.time, frame.pose[0, 3]) for frame in frames] == [(1, 5), (1.1, 6)]
    assert [frame.boxes.values.tolist() for frame in frames] == [[[9, 0, 0, 4, 2, 1.5, 0]], []]
    assert frames[0].points.shape == (9, 4)
    (log / "annotations.feather").unlink()
    assert (frames[0].labelled, frames[0].boxes) == (False, None)


def test_cameras_are_nearest_in_time(log):
    for timestamp, width in (960_000_000, 3), (1_010_000_000, 4):
        write_image(log / f"sensors/cameras/front/{timestamp}.jpg", (width, 2))
    intrinsics = {"fx_px": [7.0], "fy_px": [8.0], "cx_px": [2.0], "cy_px": [1.0]}
    write_feather(log / "calibration/intrinsics.feather", sensor_name=["front"], **intrinsics)
    mounting = make_transform_columns([2.0])
    write_feather(
        log / "calibration/egovehicle_SE3_sensor.feather", sensor_name=["front"], **mounting
    )
    first, second = open_dataset(log)
    (camera,) = first.cameras
    assert (camera.name, camera.size, camera.lidar_to_camera[0, 3]) == ("front", (4, 2), -2)
    assert camera.intrinsics.tolist() == [[7, 0, 2], [0, 8, 1], [0, 0, 1]]
    assert second.cameras == ()


def test_invalid_annotations_report_path(log):
    path, frame = log / "annotations.feather", open_dataset(log)[0]
    write_file(path, path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"annotations\.feather: is truncated"):
        _ = frame.boxes
    write_feather(path, timestamp_ns=[1])
    with pytest.raises(ValueError, match=r"annotations\.feather: expected a column tx_m"):
        _ = frame.boxes


def test_real_boxes_reproduce_published_counts(sample_data):
    frames = open_dataset(sample_data / "argoverse2")
    assert [len(frame.points) for frame in frames] == [99_229, 99_466]
    rows = feather.read_table(frames[0].path.parents[2] / "annotations.feather").to_pylist()
    for frame in frames:
        timestamp = int(frame.path.stem)
        expected = [row["num_interior_pts"] for row in rows if row["timestamp_ns"] == timestamp]
        assert len(expected) == 81
        assert count_points_in_boxes(frame) == expected
        assert {*frame.boxes.names} <= {*frames.class_names}
