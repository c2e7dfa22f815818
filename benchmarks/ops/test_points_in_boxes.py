"""The first of 50 simulated cars that contains each point."""

import math

import numba
import numpy as np
import pytest
import torch

from benchmarks.ops.boxes import make_boxes
from benchmarks.scans import SIZES, resized
from dal3d import ops

BOXES = make_boxes(50)


def run_loop(points, boxes):
    cos, sin, half = np.cos(boxes[:, 6]), np.sin(boxes[:, 6]), boxes[:, 3:6] / np.float32(2)
    radii = np.hypot(half[:, 0], half[:, 1])
    box_indices = np.full(len(points), -1, np.int32)
    for i in numba.prange(len(points)):
        for k in range(len(boxes)):
            x = points[i, 0] - boxes[k, 0]
            if math.fabs(x) > radii[k]:
                continue
            y, z = points[i, 1] - boxes[k, 1], points[i, 2] - boxes[k, 2]
            along, across = x * cos[k] + y * sin[k], y * cos[k] - x * sin[k]
            if abs(across) <= half[k, 1] and abs(along) <= half[k, 0] and abs(z) <= half[k, 2]:
                box_indices[i] = k
                break
    return box_indices


def run_torch(points, boxes):
    """Transform `points` [B, N, 4] into the local frame of all `boxes` with one matrix product."""
    cos, sin, zero = boxes[..., 6].cos(), boxes[..., 6].sin(), torch.zeros_like(boxes[..., 6])
    axes = torch.stack([cos, sin, zero, -sin, cos, zero, zero, zero, zero + 1], -1)
    axes = axes.unflatten(-1, (3, 3)) * (2 / boxes[..., 3:6, None])
    offsets = -(axes @ boxes[..., :3, None]).flatten(1, 2)
    local = torch.baddbmm(offsets, axes.flatten(1, 2), points[..., :3].mT)
    inside, first = (local.abs_().unflatten(1, (-1, 3)).amax(2) <= 1).max(1)
    return first.where(inside, -1)


IMPLEMENTATIONS = {
    "dal3d": ops.points_in_boxes,
    "numba": numba.njit(run_loop),
    "numba-threads": numba.njit(run_loop, parallel=True),
}


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("size", SIZES)
def test_points_in_boxes(timed, scan, size, implementation):
    points, boxes = resized(scan, size).numpy(), BOXES.numpy()
    box_indices = timed(
        IMPLEMENTATIONS[implementation], points, boxes, group=f"points in 50 boxes, {size}, cpu"
    )
    assert (np.asarray(box_indices) != IMPLEMENTATIONS["numba"](points, boxes)).mean() < 1e-4


@pytest.mark.parametrize("implementation", ["dal3d", "torch"])
def test_points_in_boxes_batch(timed, device, scan, implementation):
    scans, boxes = scan.to(device).repeat(16, 1, 1), BOXES.to(device).repeat(16, 1, 1)
    call = (ops.points_in_boxes, list(scans)) if implementation == "dal3d" else (run_torch, scans)
    box_indices = timed(
        *call, boxes, group=f"points in 50 boxes, 16 scans, {device}", device=device
    )
    assert (box_indices[15].cpu() != ops.points_in_boxes(scan, BOXES)).float().mean() < 1e-3
