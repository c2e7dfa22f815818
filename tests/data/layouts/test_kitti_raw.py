import math

import numpy as np
import pytest

from dal3d.data import open_dataset
from tests.data.data_fixtures import (
    P2,
    TEXT_VARIANTS,
    make_scan,
    write_file,
)
from tests.data.layouts.layout_fixtures import write_image

DRIVE = "2011_09_26_drive_0001_sync"
IDENTITY = "1 0 0 0 1 0 0 0 1"
TRACKLETS = """<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE boost_serialization>
<boost_serialization><tracklets><count>1</count><item>
<objectType>Person (sitting)</objectType><h>1.5</h><w>0.5</w><l>1</l><first_frame>1</first_frame>
<poses><count>1</count><item><tx>10</tx><ty>2</ty><tz>-1.75</tz><rz>4</rz>
<occlusion>-1</occlusion><truncation>1</truncation></item></poses>
</item></tracklets></boost_serialization>
"""
# The second fix is a ten-thousandth of a degree further north, 1 m higher, and faces north.
TEXTS = {
    "calib_imu_to_velo.txt": f"R: {IDENTITY}\nT: -1 0 0\n",
    "calib_velo_to_cam.txt": "R: 0 -1 0 0 0 -1 1 0 0\nT: 0 0 -1\n",
    "calib_cam_to_cam.txt": f"R_rect_00: {IDENTITY}\nP_rect_02: {P2}\n",
    f"{DRIVE}/oxts/data/0000000000.txt": "49 8 100" + " 0" * 27 + "\n",
    f"{DRIVE}/oxts/data/0000000001.txt": f"49.0001 8 101 0 0 {math.pi / 2}" + " 0" * 24 + "\n",
    f"{DRIVE}/velodyne_points/timestamps.txt": (
        "1970-01-02 00:00:00\n1970-01-02 00:00:00.250000000\n"
    ),
    f"{DRIVE}/tracklet_labels.xml": TRACKLETS,
}


@pytest.fixture
def day(tmp_path):
    directory = tmp_path / "2011_09_26"
    for index in range(2):
        write_file(directory / DRIVE / f"velodyne_points/data/{index:010}.bin", make_scan(4))
    for name, text in TEXTS.items():
        write_file(directory / name, text)
    return directory


def test_ids_independent_of_opened_level(day):
    scans = day / DRIVE / "velodyne_points/data"
    for directory in (scans, *scans.parents[:4]):
        assert open_dataset(directory).ids == [f"{DRIVE}/0000000000", f"{DRIVE}/0000000001"]


@pytest.mark.parametrize("transform_text", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_raw_frame_properties(day, transform_text):
    for name, text in TEXTS.items():
        write_file(day / name, transform_text(text))
    first, second = open_dataset(day)
    assert (second.drive, second.time) == (DRIVE, 86400.25)
    pose = [[0, -1, 0, 0], [1, 0, 0, 11.132 + 1], [0, 0, 1, 1], [0, 0, 0, 1]]
    np.testing.assert_allclose(second.pose, pose, atol=1e-3)
    assert second.calibration.lidar_to_image[2].tolist() == [1, 0, 0, -1]
    assert (first.labelled, len(first.boxes)) == (True, 0)
    boxes = second.boxes
    assert boxes.names == ("Person_sitting",)
    np.testing.assert_allclose(boxes.values, [[10, 2, -1, 1, 0.5, 1.5, 4 - math.tau]])
    assert (boxes.truncation.item(), boxes.occlusion.item(), boxes.tracks.item()) == (0.5, 3, 0)


def test_dropped_scan_keeps_times(day):
    (day / DRIVE / "velodyne_points/data/0000000000.bin").unlink()
    write_file(day / DRIVE / "velodyne_points/timestamps.txt", "\n1970-01-01 00:00:02\n")
    write_file(day / DRIVE / "oxts/timestamps.txt", "1970-01-01 00:00:01\n1970-01-01 00:00:02\n")
    assert open_dataset(day)[0].time == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TRACKLETS[:300], "truncated"),
        (TRACKLETS.replace("1.5", "1,5"), "<h>, got '1,5'"),
        (TRACKLETS.replace("<rz>4</rz>", ""), "<rz>"),
        ('<!DOCTYPE a [<!ENTITY b "c"><!ENTITY d "&b;&b;">]><a>&d;</a>', "entities"),
        ("<a/>", "<tracklets>"),
    ],
)
def test_invalid_tracklets_report_path(day, text, message):
    write_file(day / DRIVE / "tracklet_labels.xml", text)
    with pytest.raises(ValueError, match=rf"tracklet_labels\.xml.*{message}"):
        _ = open_dataset(day)[0].boxes


def test_real_poses_keep_parked_cars_static(sample_data):
    positions = {}
    frames = open_dataset(sample_data / "kitti-raw/2011_09_26" / DRIVE)
    for frame in frames:
        boxes, pose = frame.boxes, frame.pose.numpy()
        for name, track, box in zip(boxes.names, boxes.tracks, boxes.values.numpy(), strict=True):
            if name == "Car":
                positions.setdefault(int(track), []).append(pose[:3] @ [*box[:3], 1])
    assert frames[-1].pose[:3, 3].norm() > 100
    assert np.median([np.ptp(track, axis=0).max() for track in positions.values()]) < 0.6


def test_constant_fixes_count_as_no_pose(tmp_path):
    for index in range(2):
        write_file(tmp_path / f"velodyne_points/data/{index}.bin", make_scan(4))
        write_file(tmp_path / f"oxts/data/{index}.txt", "0 " * 30)
    assert [frame.pose for frame in open_dataset(tmp_path)] == [None, None]


def test_real_calibration_describes_cameras(sample_data, tmp_path):
    for path in sample_data.glob("kitti-raw/2011_09_26/calib_*.txt"):
        write_file(tmp_path / path.name, path.read_bytes())
    write_file(tmp_path / "velodyne_points/data/0.bin", make_scan(4))
    for number in 2, 3:
        write_image(tmp_path / f"image_0{number}/data/0.png")
    left, right = open_dataset(tmp_path)[0].cameras
    baseline = left.lidar_to_camera[0, 3] - right.lidar_to_camera[0, 3]
    assert baseline == pytest.approx(0.54, abs=0.01)
