"""Suppression at a footprint IoU of 0.1, of simulated proposals: 20 for each car."""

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

THRESHOLD = 0.1


def make_proposals(count, seed=0):
    scores = torch.rand(count, generator=torch.Generator().manual_seed(seed + 100))
    return make_boxes(count, count**0.5, seed, objects=count // 20), scores


@numba.njit
def run_numba(boxes, scores):
    order = np.argsort(-scores, kind="mergesort")
    boxes = boxes[order]
    (corners, radii), workspace = compute_corners(boxes), np.empty((2, 16, 2), np.float32)
    alive = np.ones(len(boxes), np.bool_)
    for i in range(len(boxes)):
        if not alive[i]:
            continue
        x, y, radius, area = boxes[i, 0], boxes[i, 1], radii[i], boxes[i, 3] * boxes[i, 4]
        for j in range(i + 1, len(boxes)):
            near = (boxes[j, 0] - x) ** 2 + (boxes[j, 1] - y) ** 2 < (radii[j] + radius) ** 2
            if near and alive[j]:
                intersection = compute_clipped_area(corners, i, corners, j, workspace)
                alive[j] = intersection <= THRESHOLD * (
                    area + boxes[j, 3] * boxes[j, 4] - intersection
                )
    return order[alive]


def run_torch(boxes, scores):
    """Iterate to the greedy NMS fixed point of `boxes` on the device, in a few rounds."""
    order = scores.argsort(descending=True, stable=True)
    boxes = boxes.take_along_dim(order[..., None], 1)
    suppresses = (compute_torch_iou(boxes, boxes) > THRESHOLD).triu(1).float()
    kept, previous = torch.ones_like(scores, dtype=torch.bool), None
    while previous is None or not torch.equal(kept, previous):
        kept, previous = (kept[:, None].float() @ suppresses)[:, 0] == 0, kept
    return order[kept].split(kept.sum(1).tolist())


def run_dal3d(boxes, scores):
    return ops.nms(boxes, scores, THRESHOLD)


@pytest.mark.parametrize("implementation", ["dal3d", "numba"])
@pytest.mark.parametrize("count", [100, 1000, 4096, 40_000])
def test_nms(timed, count, implementation):
    boxes, scores = (x.numpy() for x in make_proposals(count))
    function = run_dal3d if implementation == "dal3d" else run_numba
    kept = timed(function, boxes, scores, group=f"NMS, {count:,} boxes, cpu")
    assert len(np.setxor1d(kept, run_numba(boxes, scores))) <= count // 4000


@pytest.mark.parametrize("implementation", ["dal3d", "torch"])
def test_nms_batch(timed, device, implementation):
    frames = [make_proposals(1000, seed) for seed in range(16)]
    boxes, scores = (torch.stack(x).to(device) for x in zip(*frames, strict=True))
    function = run_dal3d if implementation == "dal3d" else run_torch
    kept = timed(function, boxes, scores, group=f"NMS, 16 of 1,000 boxes, {device}", device=device)
    assert kept[0].tolist() == run_numba(*(x.numpy() for x in frames[0])).tolist()
