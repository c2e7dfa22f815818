"""Real boxes, converted to LiDAR coordinates, must contain their objects' points."""

import numpy as np
import pytest

from dal3d.data import open_dataset


def count_points_in_boxes(points, boxes):
    offset = points[None, :, :3] - boxes[:, None, :3]
    cos, sin = np.cos(boxes[:, 6:]), np.sin(boxes[:, 6:])
    along = offset[..., 0] * cos + offset[..., 1] * sin
    across = offset[..., 1] * cos - offset[..., 0] * sin
    local = np.stack([along, across, offset[..., 2]], axis=-1)
    return (np.abs(local) <= boxes[:, None, 3:6] / 2).all(axis=-1).sum(axis=1)


@pytest.mark.parametrize(("name", "total"), [("kitti-object", 1084), ("kitti-raw", 1538)])
def test_real_boxes_contain_points(sample_data, name, total):
    frames = open_dataset(sample_data / name)
    counts = np.concatenate(
        [
            count_points_in_boxes(frame.points.numpy(), frame.boxes.values.numpy())
            for frame in frames
        ]
    )
    assert len(counts) == total
    assert np.mean(counts >= 5) >= 0.98


def test_real_boxes_cover_cropped_scans(sample_data):
    # A wrong yaw or height still leaves five points in most boxes, but would fail here.
    frames = open_dataset(sample_data / "kitti-objects-only")[::20]
    inside = sum(
        count_points_in_boxes(f.points.numpy(), f.boxes.values.numpy()).sum() for f in frames
    )
    assert inside / sum(len(frame.points) for frame in frames) > 0.95


def test_tracklets_match_object_labels(sample_data):
    raw = open_dataset(sample_data / "kitti-raw")
    errors = []
    for frame in open_dataset(sample_data / "kitti-object"):
        name = f"{frame.drive}/{round(frame.time * 10):010}"
        if name in raw:
            tracked = raw[name].boxes.values.numpy()
            for box in frame.boxes.values.numpy():
                errors.append(box - tracked[np.abs(tracked - box)[:, :2].sum(axis=1).argmin()])
    errors = np.array(errors)
    errors[:, 6] = np.angle(np.exp(1j * errors[:, 6]))
    assert len(errors) > 20
    assert np.median(np.abs(errors), axis=0).max() < 0.05
