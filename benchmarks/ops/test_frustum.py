"""Crops of 100x100 by simulated image boxes. Every implementation projects the scan once."""

import math

import numba
import numpy as np
import pytest
import torch

from benchmarks.scans import SIZES, resized
from dal3d import ops

SIZE, WIDTH, HEIGHT = 100, 1242, 375
CAMERA = torch.tensor(
    [[609.7, -721.4, -1.3, -123], [180.4, 7.6, -719.7, -101], [1, 0, 0.01, -0.27]]
)


def make_image_boxes(count):
    """Return image boxes of `count` cars 8 to 50 m away."""
    across, near = torch.rand(2, count, generator=torch.Generator().manual_seed(0))
    distance = 8 + 42 * near
    width, height, bottom = 2200 / distance, 1100 / distance, 175 + 1200 / distance
    left = across * (WIDTH - width)
    return torch.stack([left, bottom - height, left + width, bottom], 1)


def run_loop(points, m, boxes):
    visible, count = np.empty((4, len(points)), np.float32), 0
    hull = boxes[:, 0].min(), boxes[:, 1].min(), boxes[:, 2].max(), boxes[:, 3].max()
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        w = m[2, 0] * x + m[2, 1] * y + m[2, 2] * z + m[2, 3]
        if w <= 0:
            continue
        u = (m[0, 0] * x + m[0, 1] * y + m[0, 2] * z + m[0, 3]) / w
        v = (m[1, 0] * x + m[1, 1] * y + m[1, 2] * z + m[1, 3]) / w
        if hull[0] <= u < hull[2] and hull[1] <= v < hull[3]:
            visible[0, count], visible[1, count] = u, v
            visible[2, count], visible[3, count] = math.sqrt(x * x + y * y), points[i, 3]
            count += 1
    crops = np.empty((len(boxes), 2, SIZE, SIZE), np.float32)
    for k in numba.prange(len(boxes)):
        crops[k] = 0
        left, top, right, bottom = boxes[k]
        across, down = SIZE / (right - left), SIZE / (bottom - top)
        for i in range(count):
            if left <= visible[0, i] < right and top <= visible[1, i] < bottom:
                row = min(int((visible[1, i] - top) * down), SIZE - 1)
                column = min(int((visible[0, i] - left) * across), SIZE - 1)
                if crops[k, 0, row, column] == 0 or visible[2, i] < crops[k, 0, row, column]:
                    crops[k, 0, row, column], crops[k, 1, row, column] = (
                        visible[2, i],
                        visible[3, i],
                    )
    return crops


def run_torch(points, camera, boxes):
    """Crop `points` [B, N, 4] by a deterministic scatter of (depth, index) keys."""
    u, v, w = (points[..., :3] @ camera[:, :3].T + camera[:, 3]).unbind(-1)
    u, v = u / w, v / w
    frame, point = ((w > 0) & (u >= 0) & (u < WIDTH) & (v >= 0) & (v < HEIGHT)).nonzero().unbind(1)
    uv, points = torch.stack([u[frame, point], v[frame, point]], 1), points[frame, point]
    point_boxes = boxes[frame]
    i, k = (
        ((uv[:, None] >= point_boxes[..., :2]) & (uv[:, None] < point_boxes[..., 2:]))
        .all(-1)
        .nonzero()
        .unbind(1)
    )
    box = point_boxes[i, k]
    cell = ((uv[i] - box[:, :2]) * SIZE / (box[:, 2:] - box[:, :2])).long().clamp(max=SIZE - 1)
    offset = ((frame[i] * boxes.shape[1] + k) * 2 * SIZE + cell[:, 1]) * SIZE + cell[:, 0]
    depth = points[:, :2].square().sum(1).sqrt()
    keys = depth[i].view(torch.int32).long() << 32 | i
    offset, inverse = offset.unique(return_inverse=True)
    nearest = keys.new_full(offset.shape, 2**63 - 1).scatter_reduce_(0, inverse, keys, "amin").int()
    crops = points.new_zeros(*boxes.shape[:2], 2, SIZE, SIZE)
    crops.view(-1)[offset], crops.view(-1)[offset + SIZE * SIZE] = (
        depth[nearest],
        points[nearest, 3],
    )
    return crops


IMPLEMENTATIONS = {
    "dal3d": ops.frustum_crop,
    "numba": numba.njit(run_loop, error_model="numpy"),
    "numba-threads": numba.njit(run_loop, error_model="numpy", parallel=True),
}


def assert_agrees(actual, expected):
    mismatched = ~np.isclose(actual, expected, rtol=1e-5)
    assert mismatched.sum() <= np.count_nonzero(expected) / 100


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(("count", "size"), [*((10, size) for size in SIZES), (100, "a scan")])
def test_frustum_crop(timed, scan, count, size, implementation):
    arguments = resized(scan, size).numpy(), CAMERA.numpy(), make_image_boxes(count).numpy()
    crops = timed(
        IMPLEMENTATIONS[implementation], *arguments, group=f"{count} frustums, {size}, cpu"
    )
    assert_agrees(np.asarray(crops), IMPLEMENTATIONS["numba"](*arguments))


@pytest.mark.parametrize("implementation", ["dal3d", "torch"])
@pytest.mark.parametrize("count", [10, 100])
def test_frustum_crop_batch(timed, device, scan, count, implementation):
    scans, boxes = (
        scan.to(device).repeat(16, 1, 1),
        make_image_boxes(count).to(device).repeat(16, 1, 1),
    )
    call = (ops.frustum_crop, list(scans)) if implementation == "dal3d" else (run_torch, scans)
    group = f"{count} frustums, 16 scans, {device}"
    crops = timed(*call, CAMERA.to(device), boxes, group=group, device=device)
    assert_agrees(
        crops[15].cpu().numpy(), ops.frustum_crop(scan, CAMERA, make_image_boxes(count)).numpy()
    )
