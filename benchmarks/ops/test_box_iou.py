"""BEV IoU of simulated cars. Every implementation skips pairs with disjoint bounding circles."""

import numba
import numpy as np
import pytest
import torch

from benchmarks.ops.boxes import (
    compute_clipped_area,
    compute_corners,
    compute_torch_iou,
    make_boxes,
)
from dal3d import ops

CASES = {  # rows, columns, spread in metres
    "30x30": (30, 30, 40),
    "1000x1000": (1000, 1000, 40),
    "1000x1000, all overlapping": (1000, 1000, 0.5),
    "3162x3162": (3162, 3162, 40),
    "100000x20": (100_000, 20, 40),
}


def run_loop(a, b):
    (a_corners, a_radii), (b_corners, b_radii) = compute_corners(a), compute_corners(b)
    iou = np.empty((len(a), len(b)), np.float32)
    for band in numba.prange((len(a) + 31) // 32):
        workspace = np.empty((2, 16, 2), np.float32)
        for i in range(band * 32, min(band * 32 + 32, len(a))):
            x, y, radius, area = a[i, 0], a[i, 1], a_radii[i], a[i, 3] * a[i, 4]
            for j in range(len(b)):
                iou[i, j] = 0
                if (b[j, 0] - x) ** 2 + (b[j, 1] - y) ** 2 < (b_radii[j] + radius) ** 2:
                    intersection = compute_clipped_area(a_corners, i, b_corners, j, workspace)
                    iou[i, j] = intersection / (area + b[j, 3] * b[j, 4] - intersection)
    return iou


def run_dal3d(a, b):
    return ops.box_iou(a, b, "bev")


IMPLEMENTATIONS = {
    "dal3d": run_dal3d,
    "numba": numba.njit(run_loop),
    "numba-threads": numba.njit(run_loop, parallel=True),
}


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("case", CASES)
def test_box_iou(timed, case, implementation):
    rows, columns, spread = CASES[case]
    a, b = make_boxes(rows, spread).numpy(), make_boxes(columns, spread, 1).numpy()
    iou = timed(IMPLEMENTATIONS[implementation], a, b, group=f"box IoU, {case}, cpu")
    assert np.abs(np.asarray(iou) - IMPLEMENTATIONS["numba"](a, b)).max() < 1e-4


@pytest.mark.parametrize("implementation", ["dal3d", "torch"])
def test_box_iou_batch(timed, device, implementation):
    a, b = make_boxes(32_000).view(2, 16, 1000, 7).to(device)
    function = run_dal3d if implementation == "dal3d" else compute_torch_iou
    iou = timed(function, a, b, group=f"box IoU, 16 of 1000x1000, {device}", device=device)
    torch.testing.assert_close(
        iou[:2].cpu(), compute_torch_iou(a[:2].cpu(), b[:2].cpu()), atol=1e-3, rtol=0
    )
