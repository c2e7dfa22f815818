"""Total variance of simulated boxes, with yaw as an angle."""

import math

import pytest
import torch

from benchmarks import peers
from dal3d import ops


def run_torch(boxes):
    yaw = boxes[..., 6]
    mean = torch.atan2(yaw.sin().sum(0), yaw.cos().sum(0))
    wrapped = (yaw - mean + math.pi) % math.tau - math.pi
    return boxes[..., :6].var(0, correction=0).sum(-1) + wrapped.square().mean(0)


def run_dal3d(boxes):
    return ops.total_variance(boxes, angles=(6,))


@pytest.mark.parametrize("implementation", ["dal3d", "torch.compile", "eager"])
@pytest.mark.parametrize("count", [300, 70_400])
def test_total_variance(timed, device, count, implementation):
    frame_count = 32 if device.type == "cuda" else 1
    boxes = 0.3 * torch.randn(20, frame_count, count, 7, device=device)
    function = {"dal3d": run_dal3d, "eager": run_torch}.get(implementation) or peers.compiled(
        run_torch
    )
    actual = timed(function, boxes, group=f"variance, {count} boxes, {device}", device=device)
    torch.testing.assert_close(actual, run_dal3d(boxes), atol=1e-4, rtol=0)
