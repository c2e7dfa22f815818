"""A simulated scan, for machines without the sample data, and scans of other sizes."""

import math

import torch

SIZES = ("1,000 points", "a scan", "a shuffled scan", "ten times a scan")


def simulated_scan(beams=64, steps=1937, seed=0):
    """A spinning sensor 1.7 m above flat ground, inside a ring of walls; one beam after another."""
    generator = torch.Generator().manual_seed(seed)
    pitch = torch.linspace(2, -24.3, beams).deg2rad()[:, None]
    yaw = torch.linspace(-math.pi, math.pi, steps + 1)[:-1]
    walls = 6 + 45 * torch.rand(40, generator=generator)
    walls = walls[torch.arange(steps) * 40 // steps]
    reach = torch.minimum(walls, 1.7 / (-pitch).tan().clamp(min=1e-3))
    reach = reach + 0.02 * torch.randn(beams, steps, generator=generator)
    intensity = torch.rand(beams, steps, generator=generator)
    columns = reach * yaw.cos(), reach * yaw.sin(), reach * pitch.tan(), intensity
    return torch.stack(columns, -1).view(-1, 4)


def resized(scan, size):
    """The scan at one of SIZES."""
    torch.manual_seed(0)
    return {
        "1,000 points": scan[::124].clone(),
        "a scan": scan,
        "a shuffled scan": scan[torch.randperm(len(scan))],
        "ten times a scan": scan.repeat(10, 1) + 0.02 * torch.randn(10 * len(scan), 4),
    }[size]
