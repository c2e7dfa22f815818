import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from dal3d import ops
from dal3d.data import SENSORS
from dal3d.learners.detector import geometry
from dal3d.learners.detector.region import FRONT_COVERAGE, SURROUND_COVERAGE, infer_coverage
from tests.learners.detector.detector_fixtures import make_frame, make_tiny_detector


@pytest.mark.parametrize("as_corners", [False, True])
def test_encode_decode_round_trip(as_corners):
    generator = torch.Generator().manual_seed(0)
    boxes, proposals = torch.rand(2, 50, 7, generator=generator) * 6 + 0.3
    residuals = geometry.encode_boxes(boxes, proposals, as_corners)
    assert residuals.shape == (50, 24 if as_corners else 7)
    decoded = geometry.decode_boxes(residuals, proposals)
    torch.testing.assert_close(decoded[:, :6], boxes[:, :6], atol=1e-4, rtol=0)
    assert geometry.wrap_angle(decoded[:, 6] - boxes[:, 6], math.pi).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("degrees", "inside"), [(80, [0, 35]), (200, [0, 35, -45, 95]), (360, [0, 35, -45, 95, 180])]
)
def test_view_distance_sign_matches_field_of_view(degrees, inside):
    azimuths = torch.tensor([0, 35, -45, 95, 180])
    x, y = 70 * azimuths.deg2rad().cos(), 70 * azimuths.deg2rad().sin()
    assert azimuths[geometry.compute_view_distance(x, y, degrees) <= 0].tolist() == inside


def test_infer_coverage_distinguishes_front_and_surround():
    in_front, kitti = torch.tensor([[20.0, 3, -1], [40, -25, -1], [0.5, 4, -1]]), SENSORS["kitti"]
    assert infer_coverage(in_front, kitti) == FRONT_COVERAGE
    assert infer_coverage(torch.cat([in_front, -in_front[:1]]), kitti) == SURROUND_COVERAGE


@pytest.mark.parametrize(
    ("settings", "z", "height", "expected"),
    [
        ({"mounting_height": 1.73}, -1, 1.5, (-3, 1)),
        ({"mounting_height": 0.7}, 0, 1.5, (-2, 2)),
        ({"mounting_height": 2, "position": (1, 0, 1.7)}, 0.4, 1.5, (-1.5, 2.5)),
        ({"mounting_height": 1.73}, 5, 13, (-3, 12)),
        ({}, -5.25, 1.5, (-7.25, -3.25)),
    ],
    ids=["car roof", "robot", "vehicle coordinates", "tall objects", "preset on a pole"],
)
def test_infer_coverage_follows_ground_and_boxes(settings, z, height, expected):
    boxes = torch.tensor([[20.0, 3, z, 4, 2, height, 0]])
    bounds, _ = infer_coverage(boxes, replace(SENSORS["kitti"], **settings))
    assert (bounds[2], bounds[5]) == expected


@pytest.mark.parametrize(("distance", "expected"), [(30, 51.2), (60, 64), (900, 102.4)])
def test_infer_coverage_reaches_distant_boxes(distance, expected):
    boxes = torch.tensor([[-distance, 3, -1, 4, 2, 1.5, 0]])
    bounds, _ = infer_coverage(boxes, replace(SENSORS["kitti"], mounting_height=1.73))
    assert bounds == (-expected, -51.2, -3, expected, 51.2, 1)


@pytest.mark.parametrize("seed", range(6))
def test_window_transforms_points_and_boxes_consistently(seed):
    frames = [make_frame(seed)]
    examples = make_tiny_detector(augmentation=4).fitted(frames).examples(frames)
    scan, source_index = examples._load_scan(0, torch.device("cpu")), 1 - seed % 2
    points, matrix, (boxes, classes), (x, y, _) = examples._sample_window(
        scan, scan.targets.boxes[source_index, :2].numpy(), np.random.default_rng(seed)
    )
    before = ops.points_in_boxes(scan.points, scan.targets.boxes)
    after = ops.points_in_boxes(
        points.numpy() @ matrix[:4] + matrix[4] + np.float32([x, y, 0, 0]), boxes
    )
    window_index = classes.tolist().index(scan.targets.classes[source_index])
    assert (after == window_index).sum() == (before == source_index).sum() > 100
