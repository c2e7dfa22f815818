import numpy as np
import pytest
import torch

from dal3d.data import open_dataset
from tests.data.data_fixtures import (
    P2,
    TEXT_VARIANTS,
    TO_CAMERA,
    format_object_line,
    make_scan,
    write_file,
)
from tests.data.layouts.layout_fixtures import write_image

# The published spelling, without colons.
CALIBRATION = (
    f"P2: {P2}\nR_rect 1 0 0 0 1 0 0 0 1\nTr_velo_cam {TO_CAMERA}\n"
    "Tr_imu_velo 1 0 0 -1 0 1 0 0 0 0 1 0\n"
)
LABELS = (
    "1 -1 DontCare -1 -1 -10 1 2 3 4 -1000 -1000 -1000 -10 -1 -1 -1\n"
    f"1 7 {format_object_line([0, 0, 9, 9], 'Person').replace('Person 0', 'Person 1')}"
)


@pytest.fixture
def root(tmp_path):
    for subset in "training", "testing":
        write_file(tmp_path / subset / "calib/0001.txt", CALIBRATION)
        for index in range(2):
            write_file(tmp_path / subset / f"velodyne/0001/{index:06}.bin", make_scan(4))
    write_file(tmp_path / "training/label_02/0001.txt", LABELS)
    return tmp_path


def test_ids_independent_of_opened_level(root):
    ids = ["0001/000000", "0001/000001"]
    assert open_dataset(root).ids == ids + [f"testing/{frame_id}" for frame_id in ids]
    for directory in "training", "training/velodyne", "training/velodyne/0001":
        assert open_dataset(root / directory).ids == ids
    assert [frame.labelled for frame in open_dataset(root, split="test")] == [False, False]


@pytest.mark.parametrize("transform_text", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_boxes_follow_frame_number(root, transform_text):
    write_file(root / "training/label_02/0001.txt", transform_text(LABELS))
    first, second = (frame.boxes for frame in open_dataset(root, split="train"))
    assert (len(first), second.names, second.tracks.tolist()) == (0, ("Person_sitting",), [7])
    assert second.values[0, :6].tolist() == [21, -2, -1, 4, 1.75, 1.5]
    assert (second.truncation.tolist(), second.dont_care.tolist()) == ([0.5], [[1, 2, 3, 4]])


def test_pose_and_camera(root):
    fixes = "".join(f"49 8 {altitude}{' 0' * 27}\n" for altitude in (100, 103))
    write_file(root / "training/oxts/0001.txt", fixes)
    write_image(root / "training/image_02/0001/000001.png")
    frame = open_dataset(root)[1]
    assert (frame.time, frame.pose[:3, 3].tolist()) == (0.1, [1, 0, 3])
    (camera,) = frame.cameras
    assert camera.name == "image_02"
    projection = camera.intrinsics @ camera.lidar_to_camera[:3]
    assert torch.allclose(projection, frame.calibration.lidar_to_image)


def test_real_sequences_open_without_scans(sample_data):
    frames = open_dataset(sample_data / "kitti-tracking")
    assert (len(frames), len(set(frames.drives))) == (8008, 21)
    # Most cars of sequence 0001 are parked, so their world positions hardly change.
    first, second = (
        {
            track: frame.pose[:3, :3] @ box[:3].double() + frame.pose[:3, 3]
            for track, box in zip(frame.boxes.tracks.tolist(), frame.boxes.values, strict=True)
        }
        for frame in (frames["0001/000000"], frames["0001/000010"])
    )
    assert np.median([(first[key] - second[key]).norm() for key in first.keys() & second]) < 0.6
    assert frames["0001/000010"].pose[0, 3] > 10
