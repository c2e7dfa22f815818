"""Reference implementations of the scores, in float64."""

import math

import torch
from torch.special import entr


def compute_distributions(outputs, kind):
    """Convert `outputs` to [T, B, groups, outcomes, *cells]: one group per softmax or sigmoid."""
    x = outputs.double().cpu()
    if kind == "sigmoid":
        return torch.stack([(-x).sigmoid(), x.sigmoid()], 3)
    return (x if kind == "probs" else x.softmax(2)).unsqueeze(2)


def compute_uncertainty(outputs, score, kind="logits"):
    p = compute_distributions(outputs, kind)
    mean = p.mean(0)
    if score == "entropy":
        per_group = entr(mean).sum(2)
    elif score == "bald":
        per_group = entr(mean).sum(2) - entr(p).sum(3).mean(0)
    elif score == "margin":
        top_two = torch.cat([mean, torch.zeros_like(mean[:, :, :1])], 2).topk(2, 2).values
        per_group = 1 - (top_two[:, :, 0] - top_two[:, :, 1])
    else:
        votes = torch.zeros_like(p).scatter_(3, p.argmax(3, keepdim=True), 1)
        per_group = 1 - votes.mean(0).amax(2)
    return per_group.sum(1).clamp(min=0)


def compute_total_variance(boxes, angles=()):
    x = boxes.double().cpu()
    deviations = x - x.mean(0)
    for d in angles:
        mean = torch.atan2(x[..., d].sin().sum(0), x[..., d].cos().sum(0))
        deviations[..., d] = (x[..., d] - mean + math.pi) % math.tau - math.pi
    return deviations.square().mean(0).sum(-1)


def assert_close(actual, expected, atol=1e-5, rtol=0.0):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(
        actual.double().cpu(), expected.double().cpu(), atol=atol, rtol=rtol, equal_nan=True
    )
