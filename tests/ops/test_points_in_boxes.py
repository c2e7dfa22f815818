import math

import pytest
import torch

from dal3d import ops
from tests.ops.boxes import (
    SIZES,
    UTM,
    make_boxes,
    make_empty_boxes,
    run_single_threaded,
    translate_rows,
)


def compute_reference_indices(points, boxes, margin):
    points, box_indices = points.cpu().double(), torch.full((len(points),), -1, dtype=torch.int32)
    for k, box in enumerate(boxes.cpu().double()):
        x, y, z = (points[:, :3] - box[:3]).T
        cos, sin = box[6].cos(), box[6].sin()
        local = torch.stack([x * cos + y * sin, y * cos - x * sin, z], 1)
        box_indices[(local.abs() <= box[3:6] / 2 + margin).all(1) & (box_indices < 0)] = k
    return box_indices


def check_against_reference(points, boxes, device):
    """Compare box indices of `points`, allowing either result within 10 micrometres of a face."""
    box_indices = ops.points_in_boxes(points.to(device), boxes.to(device)).cpu()
    assert (box_indices.dtype, box_indices.shape) == (torch.int32, (len(points),))
    inner, outer = (
        compute_reference_indices(points, boxes, -1e-5),
        compute_reference_indices(points, boxes, 1e-5),
    )
    assert bool(((box_indices == inner) | (box_indices == outer)).all())
    return box_indices


def make_scan(count, columns=4):
    """Return `count` points on a spiral, so that consecutive points are close, as in a scan."""
    points, angle = torch.randn(count, columns) * 0.5, torch.arange(count) / 200
    points[:, :2] += (
        torch.stack([angle.cos(), angle.sin()], 1) * torch.linspace(2, 9, count)[:, None]
    )
    return points


def test_containment_point_and_column_counts(backend):
    counts = (*SIZES, 255, 256, 257, 4095, 4096, 4097)
    for i, count in enumerate(counts):
        check_against_reference(
            make_scan(count, 3 + i % 3), make_boxes(SIZES[(i + 9) % 14], 5), backend
        )


def test_containment_identical_across_backends_and_threads(request, backend):
    points, boxes = make_scan(20_000), make_boxes(70)
    box_indices = check_against_reference(points, boxes, backend)
    assert len(box_indices.unique()) > 30
    assert torch.equal(
        box_indices, run_single_threaded(request, lambda: ops.points_in_boxes(points, boxes))
    )


def test_containment_includes_faces_and_prefers_first_box(backend):
    boxes = torch.tensor([[8, 0, 0, 4, 2, 6, 0], [8, 0, 0, 4, 2, 8, 0]], device=backend)
    points = [[10, 1, 3], [6, -1, -3], [8, 0, 4], [10.00001, 0, 0], [8, -1.00001, 0], [8, 0, 4.01]]
    box_indices = ops.points_in_boxes(torch.tensor(points, device=backend), boxes)
    assert box_indices.tolist() == [0, 0, 1, -1, -1, -1]


def test_containment_non_finite_points_and_empty_boxes(backend):
    points = torch.zeros(40, 4, device=backend)
    for i, invalid_value in enumerate([math.nan, math.inf, -math.inf, 3e38] * 3):
        points[i, i // 4] = invalid_value
    points[20, 3] = math.nan
    boxes = torch.cat([make_empty_boxes(), torch.tensor([[0, 0, 0, 1, 1, 1, 0.0]])])
    assert ops.points_in_boxes(points, boxes).tolist() == [-1] * 12 + [len(boxes) - 1] * 28
    assert ops.points_in_boxes(points * math.nan, boxes).tolist() == [-1] * 40


@pytest.mark.parametrize("scale", [2.0**100, 2.0**-100])
def test_containment_is_scale_invariant(backend, scale):
    points, boxes = make_scan(500).to(backend), make_boxes(20, 5)
    scaled = ops.points_in_boxes(points * scale, boxes * torch.tensor([scale] * 6 + [1]))
    assert torch.equal(scaled, ops.points_in_boxes(points, boxes))


def test_containment_float64_world_coordinates(backend):
    points, boxes = translate_rows(make_scan(1500), UTM), translate_rows(make_boxes(20, 5), UTM)
    assert (check_against_reference(points, boxes, backend) >= 0).sum() > 100
    check_against_reference(points.float(), boxes, backend)
    check_against_reference(points, torch.cat([boxes, torch.zeros(30, 7)]), backend)


def test_containment_strided_input_and_extra_columns(backend):
    check_against_reference(
        make_scan(900, 6).to(backend)[::2, :5], make_boxes(40, 5).repeat(1, 2)[::2], backend
    )


def test_containment_batch_matches_single_scans(backend):
    scans = [make_scan(n, 4 + n % 2).to(backend) for n in (17_000, 0, 1, 700, 256)]
    boxes = [make_boxes(k, 5).repeat(1, 1 + k % 2) for k in (21, 3, 40, 0, 35)]
    for tables in (boxes, make_boxes(50, 5).view(5, 10, 7)):
        for box_indices, *arguments in zip(
            ops.points_in_boxes(scans, tables), scans, tables, strict=True
        ):
            assert torch.equal(box_indices, ops.points_in_boxes(*arguments))


def test_containment_under_torch_compile(device):
    points, boxes = make_scan(300).to(device), make_boxes(9, 3).to(device)
    torch.library.opcheck(torch.ops.dal3d.points_in_boxes, ([points, points[:9]], boxes, [4, 5]))
    compiled = torch.compile(ops.points_in_boxes, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(points, boxes), ops.points_in_boxes(points, boxes))


@pytest.mark.parametrize(
    ("points", "boxes", "message"),
    [
        (torch.ones(9, 4), torch.ones(2, 3, 7), r"boxes must be \[N, 7 or more\] "),
        ([torch.ones(9, 4)], torch.ones(1, 7), "a list with an entry for each scan"),
        ([torch.ones(9, 4)] * 2, [torch.ones(1, 7)], "each of 2 scans, got 1"),
        ([torch.ones(9, 4)] * 2, [torch.ones(1, 7), torch.ones(1, 6)], r"boxes\[1\]"),
    ],
)
def test_invalid_arguments_raise(points, boxes, message):
    with pytest.raises(ValueError, match=message):
        ops.points_in_boxes(points, boxes)
