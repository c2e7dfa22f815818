import math

import pytest
import torch

from dal3d import ops
from tests.ops import reference
from tests.ops.reference import assert_close


def make_box_passes(pass_count, frame_count, count, parameter_count):
    return 3 * torch.randn(frame_count, count, parameter_count) + 0.4 * torch.randn(
        pass_count, frame_count, count, parameter_count
    )


def test_variance_sizes_dtypes_and_layouts(backend):
    for count in (0, 1, 15, 16, 17, 35, 36, 37, 257):
        for parameter_count in (1, 3, 7, 24, 63):
            boxes = make_box_passes(5, 2, count, parameter_count).to(backend)
            channels_first = boxes.transpose(2, 3).contiguous().transpose(2, 3)
            for variant in (boxes, channels_first, boxes.half(), boxes.bfloat16()):
                expected = reference.compute_total_variance(variant, [-1])
                assert_close(ops.total_variance(variant, angles=[-1]), expected, 1e-6, 1e-6)


def test_variance_wraps_yaw_at_pi(backend):
    boxes = torch.tensor([3.13, -3.13], device=backend).view(2, 1, 1, 1)
    assert ops.total_variance(boxes, angles=[0]).item() == pytest.approx(
        (math.pi - 3.13) ** 2, 1e-3
    )
    assert ops.total_variance(boxes).item() == pytest.approx(3.13**2)


def test_variance_widely_spread_angles(backend):
    boxes = (torch.randn(30, 1, 200, 2) + 10 * torch.randn(1, 200, 2)).to(backend)
    assert_close(
        ops.total_variance(boxes, angles=[0, 1]), reference.compute_total_variance(boxes, [0, 1])
    )


def test_variance_avoids_cancellation_far_from_origin(backend):
    boxes = (1e4 + 0.01 * torch.randn(20, 1, 40, 7)).to(backend)
    assert_close(ops.total_variance(boxes), reference.compute_total_variance(boxes), 0, 1e-5)


def test_variance_float64_world_coordinates(backend):
    boxes = (5_428_120 + 0.05 * torch.randn(6, 1, 40, 3, dtype=torch.float64)).to(backend)
    stream = ops.VarianceStream()
    with torch.inference_mode():
        stream.add(boxes[:2])
    stream.add(boxes[2:])
    for actual in (ops.total_variance(boxes), stream.cells().scores):
        assert_close(actual, reference.compute_total_variance(boxes), 0, 1e-5)


def test_identical_passes_have_zero_variance(backend):
    boxes = make_box_passes(1, 2, 20, 7).to(backend)
    assert not ops.total_variance(boxes, angles=[6]).any()
    assert not ops.total_variance(boxes.expand(7, -1, -1, -1), angles=[6]).any()


@pytest.mark.parametrize("invalid_value", [math.nan, math.inf])
def test_variance_non_finite_input_mask_and_aggregation(backend, invalid_value):
    boxes = make_box_passes(3, 2, 8, 2).to(backend)
    for box in range(6):
        boxes[box // 2, 0, box, box % 2] = invalid_value
    mask = torch.ones(2, 8, dtype=torch.bool, device=backend)
    mask[0, :6] = False
    stream = ops.VarianceStream([1])
    stream.add(boxes)
    assert torch.equal(ops.total_variance(boxes, angles=[1]).isnan(), ~mask)
    assert torch.equal(stream.cells().scores.isnan(), ~mask)
    expected = reference.compute_total_variance(boxes, [1]).where(mask.cpu(), 0).sum(
        1
    ) / mask.cpu().sum(1)
    assert_close(ops.total_variance(boxes, angles=[1], aggregate="mean", mask=mask), expected)
    assert_close(stream.cells(mask).aggregate("mean"), expected)


@pytest.mark.parametrize("angles", [(), (6,), (0, -1)])
def test_variance_stream_matches_reference(backend, angles):
    boxes = (50 + make_box_passes(7, 2, 21, 7)).to(backend)
    stream = ops.VarianceStream(angles)
    for part in boxes.split([1, 4, 2]):
        stream.add(part)
    assert_close(stream.cells().scores, reference.compute_total_variance(boxes, angles))


@pytest.mark.parametrize(
    ("shape", "angles", "message"),
    [
        ((2, 3, 7), (), r"boxes\[:, :, None\]"),
        ((2, 1, 3, 64), (), "D <= 63"),
        ((2, 1, 3, 7), (7,), "of a box's 7 parameters"),
        ((2, 1, 3, 7), iter([6]), "must list indices"),
        ((2, 1, 3, 2), [False, True], "must list indices"),
        ((2, 1, 3, 7), [5.7], "must list indices"),
        ((2, 1, 3, 7), 6, r"such as \(6,\)"),
    ],
)
def test_invalid_arguments_raise(shape, angles, message):
    with pytest.raises(ValueError, match=message):
        ops.total_variance(torch.ones(shape), angles=angles)
