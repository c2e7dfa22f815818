import functools
import itertools
import math
from fractions import Fraction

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


def compute_corners(box):
    x, y, _, length, width, _, yaw = box
    x, y, length, width, cos, sin = map(
        Fraction, (x, y, length / 2, width / 2, math.cos(yaw), math.sin(yaw))
    )
    steps = (length, width), (-length, width), (-length, -width), (length, -width)
    return [(x + u * cos - v * sin, y + u * sin + v * cos) for u, v in steps]


def iterate_edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


@functools.cache
def compute_intersection_area(a, b):
    """Clip the footprint of box `a` by that of box `b`, in exact arithmetic."""
    if math.dist(a[:2], b[:2]) > (math.hypot(*a[3:5]) + math.hypot(*b[3:5])) / 2:
        return 0
    polygon = compute_corners(a)
    for (x0, y0), (x1, y1) in iterate_edges(compute_corners(b)):
        points = [(x, y, (x1 - x0) * (y - y0) - (y1 - y0) * (x - x0)) for x, y in polygon]
        polygon = []
        for (x, y, side), (next_x, next_y, next_side) in iterate_edges(points):
            if side >= 0:
                polygon.append((x, y))
            if side * next_side < 0:
                t = side / (side - next_side)
                polygon.append((x + t * (next_x - x), y + t * (next_y - y)))
    return float(sum(p[0] * q[1] - p[1] * q[0] for p, q in iterate_edges(polygon)) / 2)


def compute_reference_iou(a, b, mode):
    a, b = a[:, :7].cpu().double(), b[:, :7].cpu().double()
    pairs = itertools.product(map(tuple, a.tolist()), map(tuple, b.tolist()))
    intersection = a.new_tensor([compute_intersection_area(*pair) for pair in pairs]).view(
        len(a), len(b)
    )
    a, sides = a[:, None], slice(3, 5)
    if mode == "3d":
        top = torch.minimum(a[..., 2] + a[..., 5] / 2, b[:, 2] + b[:, 5] / 2)
        bottom = torch.maximum(a[..., 2] - a[..., 5] / 2, b[:, 2] - b[:, 5] / 2)
        intersection, sides = intersection * (top - bottom).clamp(min=0), slice(3, 6)
    return intersection / (a[..., sides].prod(-1) + b[:, sides].prod(-1) - intersection)


def check_against_reference(a, b, device, atol=2e-6):
    for mode in ("bev", "3d"):
        actual, expected = (
            ops.box_iou(a.to(device), b.to(device), mode).cpu(),
            compute_reference_iou(a, b, mode),
        )
        assert actual.dtype == torch.float32
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=atol)


@pytest.mark.parametrize(("count", "spread"), [(30, 1), (100, 20)])
def test_iou_matches_exact_clipping(backend, count, spread):
    a, b = make_boxes(count, spread), make_boxes(count + 3, spread)
    check_against_reference(a, b, backend)
    disjoint = compute_reference_iou(a, b, "3d") == 0
    assert not ops.box_iou(a.to(backend), b.to(backend)).cpu()[disjoint].any()


def test_iou_submatrices_match_full_matrix(backend):
    a, b = make_boxes(129, 4).to(backend), make_boxes(2100, 4).to(backend)
    full = ops.box_iou(a, b)
    for rows, columns in [*zip(SIZES, SIZES[::-1], strict=True), (2, 1023), (2, 1024), (2, 1025)]:
        assert torch.equal(ops.box_iou(a[:rows], b[:columns]), full[:rows, :columns])
    assert torch.equal(ops.box_iou(a[-3:], b[-60:]), full[-3:, -60:])


@pytest.mark.parametrize("spread", [2, 40])
def test_iou_identical_across_backends_and_threads(request, backend, spread):
    a, b = make_boxes(200, spread), make_boxes(1100, spread)
    actual = ops.box_iou(a.to(backend), b.to(backend)).cpu()
    assert torch.equal(actual, run_single_threaded(request, lambda: ops.box_iou(a, b)))


@pytest.mark.parametrize("mode", ["bev", "3d"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_self_iou_is_exactly_one(backend, mode, dtype):
    boxes = make_boxes(300).to(dtype)
    boxes[:, :3] *= 10 ** torch.empty(300, 1).uniform_(-3, 35)
    boxes[:, 3:6] *= 10 ** torch.empty(300, 1).uniform_(-30, 30)
    boxes[:, 3:6] *= 10 ** torch.empty(300, 3).uniform_(-3, 3)
    boxes[:17, 6] = torch.arange(-8, 9) * math.pi / 4
    boxes[17:60, 6] *= 10 ** torch.empty(43).uniform_(-30, 30)
    iou = ops.box_iou(boxes.to(backend), boxes.to(backend), mode)
    assert iou.diagonal().tolist() == [1] * 300
    assert bool(((iou >= 0) & (iou <= 1)).all())


@pytest.mark.parametrize("yaw", [0, 0.3, math.pi / 4, math.pi / 2, -math.pi])
def test_iou_shared_edges_touching_corners_and_nested_boxes(backend, yaw):
    cos, sin = math.cos(yaw), math.sin(yaw)
    grid = itertools.product((0, 1, 3, 4), (0, 1, 2), (2, 4), (0, math.pi / 2, math.pi))
    b = [
        (30 + u * cos - v * sin, u * sin + v * cos, v, length, 2, 2, yaw + rotation)
        for u, v, length, rotation in grid
    ]
    check_against_reference(torch.tensor([[30, 0, 0, 4, 2, 2, yaw]]), torch.tensor(b), backend)


def test_iou_known_values(backend):
    box = torch.tensor([[0, 0, 0, 2, 2, 2, 0]], device=backend)  # integers are accepted
    others = [[1, 0, 0, 2, 2, 2, 0], [2, 0, 0, 2, 2, 2, 0], [2, 2, 0, 2, 2, 2, 0]]
    others += [[0, 0, 2, 2, 2, 2, 0], [0, 0, 0, 1, 1, 1, 0], [0, 0, 0, 2, 2, 2, math.pi / 4]]
    others = torch.tensor(others, device=backend)
    approx = functools.partial(pytest.approx, rel=1e-6, abs=0)
    assert ops.box_iou(box, others)[0].tolist() == approx([1 / 3, 0, 0, 0, 1 / 8, 0.5**0.5])
    assert ops.box_iou(box, others, "bev")[0].tolist() == approx([1 / 3, 0, 0, 1, 1 / 4, 0.5**0.5])


def test_iou_nearly_equal_boxes(backend):
    a = make_boxes(120, 500)
    b = a + torch.randn(120, 7) * 10 ** torch.empty(120, 7).uniform_(-8, -2)
    b[::2, 6] += math.pi
    b[::3, 3:5], b[::3, 6] = b[::3, 3:5].flip(1), b[::3, 6] + math.pi / 2
    check_against_reference(a, b, backend)


def test_iou_thin_boxes_and_large_yaws(backend):
    a, b = make_boxes(15, 1), make_boxes(15, 1)
    a[:, 4] *= 1e-3
    b[::2, 3] *= 100
    b[:, 6] *= 1e4
    check_against_reference(a, b, backend)
    check_against_reference(b, a, backend)


def test_iou_float64_world_coordinates(backend):
    a, b = make_boxes(12, 2), make_boxes(12, 2)
    check_against_reference(translate_rows(a, UTM), translate_rows(b, UTM), backend)
    check_against_reference(translate_rows(a, UTM).float(), translate_rows(b, UTM), backend)


@pytest.mark.parametrize("scale", [2.0**100, 2.0**-100])
def test_iou_is_scale_invariant(backend, scale):
    boxes = make_boxes(40, 3).to(backend)
    scaled = boxes * boxes.new_tensor([scale] * 6 + [1])
    assert torch.equal(ops.box_iou(scaled, scaled), ops.box_iou(boxes, boxes))


def test_empty_boxes_have_zero_iou(backend):
    empty = make_empty_boxes().to(backend)
    boxes = torch.cat([empty, make_boxes(40, 0.1).to(backend)])
    assert not ops.box_iou(empty, boxes).any()
    assert not ops.box_iou(boxes, empty).any()
    footprint = empty.new_tensor([[0, 0, 0, 4, 2, 2, 0]])
    intact = (empty == footprint)[:, [0, 1, 3, 4, 6]].all(1)
    assert torch.equal(ops.box_iou(empty, footprint, "bev")[:, 0], intact.float())


def test_iou_batch_matches_single_frames(backend):
    a = make_boxes(3 * 70).view(3, 70, 7).to(backend)
    b = make_boxes(3 * 131).view(3, 131, 7).to(backend)
    assert torch.equal(ops.box_iou(a, b), torch.stack(list(map(ops.box_iou, a, b))))
    assert ops.box_iou(a[:0], b[:0]).shape == (0, 70, 131)


def test_iou_layouts_and_extra_columns(backend):
    boxes = make_boxes(20, 2).half().float().to(backend)
    wide = torch.cat([boxes, boxes], 1)
    expected = ops.box_iou(boxes, boxes)
    for variant in (wide, wide[:, 7:], boxes.T.contiguous().T, boxes.half(), boxes.double()):
        assert torch.equal(ops.box_iou(variant, boxes), expected)
        assert torch.equal(ops.box_iou(boxes, variant), expected)
    assert torch.equal(ops.box_iou(boxes.cpu().numpy(), boxes.cpu().numpy()), expected.cpu())


def test_iou_under_torch_compile(device):
    a, b = make_boxes(9, 2).to(device), make_boxes(5, 2).to(device)
    torch.library.opcheck(torch.ops.dal3d.box_iou, (a, b, False))
    compiled = torch.compile(ops.box_iou, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(a, b), ops.box_iou(a, b))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"a": torch.ones(3, 5)}, r"a must be \[N, 7 or more\].*got \[3, 5\]"),
        ({"b": torch.ones(7, 1000)}, r"did you mean b.mT\?"),
        ({"a": torch.ones(7)}, r"pass a\[None\]"),
        ({"a": torch.ones(2, 3, 7)}, "same number of frames"),
        ({"a": torch.ones(3, 7, device="meta")}, "got meta"),
        ({"mode": "2d"}, "no mode '2d'.* 3d, bev"),
        ({"a": torch.empty(2**21, 7), "b": torch.empty(2**21, 7)}, "would take 16,384.0 GiB"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        ops.box_iou(**{"a": torch.ones(3, 7), "b": torch.ones(4, 7), **arguments})


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_mixed_devices_raise(device):
    with pytest.raises(ValueError, match="one device"):
        ops.box_iou(make_boxes(2), make_boxes(2).to(device))
