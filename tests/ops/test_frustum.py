import math

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from dal3d import ops
from tests.ops.boxes import SIZES, run_single_threaded

# Looks along x, from a little behind the LiDAR; the image is about 1200 by 400 pixels.
CAMERA = torch.tensor([[600.0, -700, 3, 45], [180, 2, -700, 9], [1, 0.01, 0.02, 0.3]])
UNIT_CAMERA = torch.tensor([[0.0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0]])  # u = y / x, v = z / x


def compute_reference_crops(points, projection, boxes, size):
    points = points.cpu().numpy().astype(np.float32)
    depth = np.sqrt(points[:, 0] ** 2 + points[:, 1] ** 2)
    intensity = points[:, 3] if points.shape[1] > 3 else np.zeros_like(depth)
    order = np.argsort(depth, kind="stable")
    matrix = projection.double().numpy()
    u, v, w = (points[order, :3] @ matrix[:, :3].T + matrix[:, 3]).T
    visible = (w > 0) & (depth[order] > 0)
    u, v, order = u[visible] / w[visible], v[visible] / w[visible], order[visible]
    crops = np.zeros((len(boxes), 2, size * size), np.float32)
    for crop, (left, top, right, bottom) in zip(crops, boxes.tolist(), strict=True):
        inside = (left <= u) & (u < right) & (top <= v) & (v < bottom)
        column = np.floor((u[inside] - left) * size / (right - left)).astype(int)
        row = np.floor((v[inside] - top) * size / (bottom - top)).astype(int)
        cells, first = np.unique(row * size + column, return_index=True)
        crop[:, cells] = depth[order[inside][first]], intensity[order[inside][first]]
    return torch.from_numpy(crops).view(len(boxes), 2, size, size)


def check_against_reference(points, boxes, size, device, projection=CAMERA):
    """Compare crops of `points`, allowing for rounding within 1e-4 pixels of a cell edge."""
    crops = ops.frustum_crop(points.to(device), projection, boxes, size).cpu()
    expected = compute_reference_crops(points, projection, boxes, size)
    assert (crops.dtype, crops.shape) == (expected.dtype, expected.shape)
    assert (crops != expected).sum() <= expected.count_nonzero() // 500
    return crops


def make_scan(count, columns=4):
    points = torch.randn(count, columns)
    points[:, :3] = points[:, :3] * torch.tensor([15, 8, 2]) + torch.tensor([15, 0, 0])
    return points


def make_image_boxes(count):
    corner = torch.rand(count, 2) * torch.tensor([1000, 250]) - 50
    return torch.cat([corner, corner + torch.rand(count, 2) * torch.tensor([500, 200]) + 5], 1)


def test_frustum_point_and_column_counts(backend):
    for i, count in enumerate((*SIZES, 255, 256, 257, 2047, 2048, 2049)):
        check_against_reference(
            make_scan(count, 3 + i % 4), make_image_boxes(SIZES[(i + 9) % 14]), 1 + i % 7, backend
        )


def test_frustum_ignores_point_at_origin(backend):
    points = torch.tensor([[0, 0, 0, 0.9], [5, 0, 0, 0.4]])
    crops = check_against_reference(points, torch.tensor([[0.0, 0, 1200, 400]]), 1, backend)
    assert crops.flatten().tolist() == pytest.approx([5, 0.4])


def test_frustum_identical_across_backends_and_threads(request, backend):
    points, boxes = make_scan(17_000), make_image_boxes(12)
    crops = check_against_reference(points, boxes, 100, backend)
    assert crops.count_nonzero() > 5000
    expected = run_single_threaded(request, lambda: ops.frustum_crop(points, CAMERA, boxes))
    assert torch.equal(crops, expected)


def test_frustum_real_scan(backend, sample_data):
    scan = np.fromfile(sample_data / "formats" / "kitti-untouched.bin", np.float32).reshape(-1, 4)
    assert (
        check_against_reference(
            torch.from_numpy(scan), make_image_boxes(8), 100, backend
        ).count_nonzero()
        > 5000
    )


def test_frustum_cells_are_half_open(backend):
    steps = torch.arange(-1.0, 51)
    points = torch.cartesian_prod(torch.ones(1), steps, steps)
    points = torch.cat([points, 1 + points[:, 1:2] + 100 * points[:, 2:]], 1)
    crops = ops.frustum_crop(points.to(backend), UNIT_CAMERA, torch.tensor([[0, 0, 49, 49]]), 49)
    assert torch.equal(crops[0, 1].cpu(), 1 + steps[1:50] + 100 * steps[1:50, None])


def test_frustum_keeps_nearest_point_and_first_on_ties(backend):
    points = torch.tensor([4.0, 3, 1, 0]).repeat(5000, 1)
    points[:, 3] = torch.arange(5000)
    points[:70, :3] *= 2
    points[100, 2] = 0  # nearer in space, but not on the ground
    crop = ops.frustum_crop(points.to(backend), UNIT_CAMERA, torch.tensor([[0, 0, 1, 1]]), 1)
    assert crop.flatten().tolist() == [5, 70]


def test_frustum_copies_intensity_bits(backend):
    points = torch.tensor([4.0, 3, 1, 0]).repeat(64, 1)
    points.view(torch.int32)[0, 3] = ~40  # a NaN
    crop = ops.frustum_crop(points.to(backend), UNIT_CAMERA, torch.tensor([[0, 0, 1, 1]]), 1)
    assert crop.view(torch.int32)[0, 1].item() == ~40


def test_frustum_invalid_points_and_boxes_give_empty_crops(backend):
    points = torch.tensor([9.0, 0, 0, 1]).repeat(11, 1)
    for i, invalid_value in enumerate([math.nan, math.inf, -math.inf] * 3):
        points[i, i // 3] = invalid_value
    points[9:, 0] = torch.tensor([-9, 0])  # behind the camera, and no return
    for camera in (CAMERA, UNIT_CAMERA):
        unbounded_box = torch.tensor([[-1e6, -1e6, 1e6, 1e6]])
        assert not ops.frustum_crop(points.to(backend), camera, unbounded_box, 3).any()
    boxes = [[0, 0, 0, 400], [900, 0, 0, 400], [0, math.nan, 900, 400], [0, 0, math.inf, 400]]
    boxes = torch.tensor([*boxes, [0, 0, 900, 400]])
    crops = ops.frustum_crop(make_scan(100).to(backend), CAMERA, boxes, 4)
    assert crops.flatten(1).any(1).tolist() == [False] * 4 + [True]


def test_frustum_huge_coordinates(backend):
    points, boxes = make_scan(300).to(backend), torch.tensor([[-1, -1, 1, 1]])
    unscaled = ops.frustum_crop(points, UNIT_CAMERA * 700, boxes, 9)
    assert torch.equal(
        ops.frustum_crop(points * 2.0**118, UNIT_CAMERA * 700, boxes, 9), unscaled * 2.0**118
    )


def test_frustum_float64_strided_and_unaligned_input(backend):
    points, boxes = make_scan(500, 6).to(backend), make_image_boxes(6).double()[::2]
    for view in (points.double(), points[::2, :5], points.flatten()[1:401].view(-1, 4)):
        check_against_reference(view, boxes, 8, backend, CAMERA.T.contiguous().T)


def test_frustum_batch_matches_single_scans(backend):
    scans = [make_scan(n, 4 + n % 2).to(backend) for n in (2048, 0, 4100, 700, 1, 2500)]
    boxes = [make_image_boxes(k) for k in (0, 3, 33, 0, 2, 5)]
    cameras = CAMERA + torch.rand(6, 3, 4) * 0.1
    for projection, scan_cameras in (
        (list(cameras), cameras),
        (cameras, cameras),
        (CAMERA, [CAMERA] * 6),
    ):
        batch = ops.frustum_crop(scans, projection, boxes, 10)
        for crops, *arguments in zip(batch, scans, scan_cameras, boxes, strict=True):
            assert torch.equal(crops, ops.frustum_crop(*arguments, 10))
    stacked = make_image_boxes(12).view(6, 2, 4)
    for crops, scan, scan_boxes in zip(
        ops.frustum_crop(scans, CAMERA, stacked), scans, stacked, strict=True
    ):
        assert torch.equal(crops, ops.frustum_crop(scan, CAMERA, scan_boxes))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_frustum_in_forked_worker():
    points, boxes = make_scan(40_000), make_image_boxes(4)

    def crop(scan):
        return ops.frustum_crop(scan, CAMERA, boxes)

    expected = crop(points)  # starts the threads that the child will lack
    loader = DataLoader(
        [points], None, num_workers=1, collate_fn=crop, multiprocessing_context="fork", timeout=60
    )
    assert torch.equal(next(iter(loader)), expected)


def test_frustum_under_torch_compile(device):
    points, boxes, camera = (
        make_scan(300).to(device),
        make_image_boxes(3).to(device),
        CAMERA.to(device),
    )
    torch.library.opcheck(torch.ops.dal3d.frustum, ([points], camera, boxes, [3], 5))
    compiled = torch.compile(ops.frustum_crop, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(points, camera, boxes), ops.frustum_crop(points, camera, boxes))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"projection": torch.eye(4)}, r"projection must be a \[3, 4\] map.*got \[4, 4\]"),
        ({"boxes": torch.ones(2, 7)}, r"left, top, right, bottom, in pixels\), got \[2, 7\]"),
        ({"size": 0}, "size must be an integer from 1"),
        ({"size": 4096, "boxes": torch.ones(10**5, 4)}, "would take 12,500.0 GiB"),
        ({"points": [torch.ones(9, 4)]}, "boxes must be a list"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    defaults = {"points": torch.ones(9, 4), "projection": CAMERA, "boxes": torch.ones(2, 4)}
    with pytest.raises(ValueError, match=message):
        ops.frustum_crop(**{**defaults, **arguments})
