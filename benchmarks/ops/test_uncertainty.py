"""BALD of simulated logits. On a GPU each input is at least ten times the L2 cache."""

import pytest
import torch

from benchmarks import peers
from dal3d import ops

# [T, B, C, *cells] on the CPU, the multiple of B on a GPU, the precision, channels last.
CASES = {
    "frame": ((20, 1, 20, 64, 1024), 16, torch.float32, False),
    "frame channels-last": ((20, 1, 20, 64, 1024), 16, torch.float32, True),
    "frame float16": ((20, 1, 20, 64, 1024), 16, torch.float16, False),
    "frame bfloat16 channels-last": ((20, 1, 20, 64, 1024), 16, torch.bfloat16, True),
    "points, 13 classes": ((10, 1, 13, 100_003), 32, torch.float32, True),
    "2 classes, T=100": ((100, 1, 2, 32, 2048), 32, torch.float32, False),
    "200 classes, T=2": ((2, 1, 200, 32, 1024), 32, torch.float32, False),
    "samples, 1000 classes": ((20, 500, 1000), 32, torch.float32, False),
}


def make_logits(case, device):
    (pass_count, frame_count, *rest), gpu_multiplier, dtype, channels_last = CASES[case]
    frame_count *= gpu_multiplier if device.type == "cuda" else 1
    torch.manual_seed(0)
    logits = (3 * torch.randn(pass_count, frame_count, *rest, device=device)).to(dtype)
    return logits.movedim(2, -1).contiguous().movedim(-1, 2) if channels_last else logits


@pytest.mark.parametrize("implementation", ["dal3d", "torch.compile", "eager", "floor"])
@pytest.mark.parametrize("case", CASES)
def test_bald(timed, device, case, implementation):
    logits = make_logits(case, device)
    group = f"BALD, {case}, {device}"
    if implementation == "floor":
        # A GPU copy moves the bytes twice, so a reader at its bandwidth takes half its time.
        flat = logits.as_strided([logits.numel()], [1]).view(torch.float32)
        copy = torch.empty_like(flat).copy_ if device.type == "cuda" else torch.sum
        timed(copy, flat, group=group, device=device)
        return
    implementations = {"dal3d": ops.uncertainty, "eager": peers.bald}
    actual = timed(
        implementations.get(implementation) or peers.compiled(peers.bald),
        logits,
        group=group,
        device=device,
    )
    torch.testing.assert_close(actual, ops.uncertainty(logits), atol=1e-4, rtol=0)


def test_bald_baal(timed):
    heuristics = pytest.importorskip("baal.active.heuristics")
    logits = make_logits("frame", torch.device("cpu"))
    passes_last = logits.movedim(0, -1).contiguous().numpy()
    actual = timed(heuristics.BALD().compute_score, passes_last, group="BALD, frame, cpu")
    torch.testing.assert_close(torch.from_numpy(actual), ops.uncertainty(logits), atol=1e-4, rtol=0)


@pytest.mark.parametrize("implementation", ["dal3d", "eager"])
def test_bald_small_batch(timed, device, implementation):
    logits = torch.randn(20, 4, 10, device=device)
    function = ops.uncertainty if implementation == "dal3d" else peers.bald
    timed(function, logits, group=f"BALD, 4 samples, {device}", device=device)


@pytest.mark.parametrize("implementation", ["dal3d-sum", "dal3d-class_mean", "torch-sum"])
def test_aggregate(timed, device, implementation):
    cells = ops.score_cells(make_logits("frame", device))
    group = f"aggregate, {device}"
    if implementation == "torch-sum":
        timed(cells.scores.sum, (1, 2), group=group, device=device)
    else:
        timed(cells.aggregate, implementation.removeprefix("dal3d-"), group=group, device=device)
