"""Regression tests for fuzzer findings: misread inputs, and errors that named no argument."""

import math

import numpy as np
import pytest
import torch

from dal3d import ops
from dal3d.data import open_dataset, read_calibration, read_kitti_boxes
from dal3d.data.label_files.tracklets import read_tracklets
from tests.data.data_fixtures import CALIBRATION, TO_CAMERA, make_scan, write_file
from tests.data.layouts.test_kitti_raw import TRACKLETS

POINTS, BOXES, KEEP = torch.ones(2, 4), torch.ones(2, 7), torch.ones(1, 7, dtype=torch.bool)


def test_lazily_negated_view_keeps_sign():
    points = torch.complex(POINTS, POINTS).conj().imag
    outputs = torch.tensor([[[3j, 0, 0]]]).conj().imag
    assert ops.voxel_downsample(points, 1).points.tolist() == [[-1] * 4]
    assert ops.uncertainty(outputs, "margin").item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("scale", lambda: ops.LinearHead(BOXES, None, KEEP, np.ones((2, 7)))),
        ("scale", lambda: ops.LinearHead(BOXES, None, KEEP, math.nan)),
        ("size", lambda: ops.voxel_downsample(POINTS, 10**400)),
        ("size", lambda: ops.voxel_downsample(POINTS, torch.ones(3, device="meta"))),
        ("fov_up", lambda: ops.spherical_projection(POINTS, fov_up=10**400)),
        ("threshold", lambda: ops.nms(BOXES, BOXES[:, 0], torch.ones(2))),
        ("weights", lambda: ops.score_cells(POINTS[None]).aggregate("sum", POINTS[0].cfloat())),
    ],
)
def test_ops_errors_name_argument(name, call):
    with pytest.raises((ValueError, TypeError), match=f"{name} must"):
        call()


def test_truncated_bom_rejected(tmp_path):
    calibration = read_calibration(write_file(tmp_path / "calib.txt", CALIBRATION))
    with pytest.raises(ValueError, match="expected UTF-8"):
        read_kitti_boxes(write_file(tmp_path / "0.txt", b"\xef"), calibration)


def test_sheared_calibration_rejected(tmp_path):
    text = CALIBRATION.replace("R0_rect: 1 0", "R0_rect: 1 7")
    with pytest.raises(ValueError, match="R0_rect is not a rotation matrix"):
        read_calibration(write_file(tmp_path / "calib.txt", text))


@pytest.mark.parametrize(
    "pose", ["1 0 0 0 0 1 0 0 0 0 1 0 5 6 7 1", "1 0 0 0 1 0 0 0 1 5 6 7", "0 " * 12]
)
def test_transposed_pose_rejected(tmp_path, pose):
    write_file(tmp_path / "velodyne/0.bin", make_scan(4))
    write_file(tmp_path / "calib.txt", f"Tr: {TO_CAMERA}")
    write_file(tmp_path / "poses.txt", pose)
    with pytest.raises(ValueError, match="is not rigid"):
        _ = open_dataset(tmp_path)[0].pose


def test_label_count_uses_scan_columns(tmp_path):
    write_file(tmp_path / "velodyne/0.bin", np.ones((4, 5), np.float32))
    write_file(tmp_path / "labels/0.label", np.zeros(5, np.uint32))
    with pytest.raises(ValueError, match="for the 4 points"):
        _ = open_dataset(tmp_path, columns=5)[0].point_labels


def test_truncated_timestamp_rejected(tmp_path):
    write_file(tmp_path / "velodyne_points/data/0.bin", make_scan(4))
    write_file(tmp_path / "velodyne_points/timestamps.txt", "2011-09-26 13")
    with pytest.raises(ValueError, match="line 1: expected a time"):
        _ = open_dataset(tmp_path)[0].time


@pytest.mark.parametrize(
    ("start", "message"), [("0 -1.57 0 0", "a column missing"), ("0 0 0 1e39", "under 1e")]
)
def test_out_of_range_labels_rejected(tmp_path, start, message):
    calibration = read_calibration(write_file(tmp_path / "calib.txt", CALIBRATION))
    with pytest.raises(ValueError, match=message):
        read_kitti_boxes(write_file(tmp_path / "0.txt", f"Car {start}{' 1' * 10}"), calibration)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<h>", "<h>-", "sizes"),
        ("</first_frame>", ".5</first_frame>", "integer <first_frame>"),
        ("<poses>", "<poses><count>9</count>", "<count> of 9"),
    ],
)
def test_inconsistent_tracklets_rejected(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        read_tracklets(write_file(tmp_path / "tracklets.xml", TRACKLETS.replace(old, new)), 0)
