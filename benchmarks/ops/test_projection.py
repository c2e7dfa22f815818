"""Spherical projection to 64x1024. Every implementation returns image, index and pixel map."""

import functools
import math

import numpy as np
import pytest
import torch

from benchmarks.scans import SIZES, resized
from dal3d import ops

numba = pytest.importorskip("numba")

HEIGHT, WIDTH, DOWN, FOV = 64, 1024, math.radians(-25), math.radians(28)


@numba.njit
def run_numba(points):
    image = np.full((5, HEIGHT * WIDTH), -1, np.float32)
    index = np.full(HEIGHT * WIDTH, -1, np.int32)
    pixel = np.full(len(points), -1, np.int32)
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        distance = math.sqrt(x * x + y * y + z * z)
        if not 0 < distance < math.inf:
            continue
        column = int(WIDTH * (1 - math.atan2(y, x) / math.pi) / 2)
        row = int(HEIGHT * (1 - (math.asin(z / distance) - DOWN) / FOV))
        offset = pixel[i] = min(max(row, 0), HEIGHT - 1) * WIDTH + min(max(column, 0), WIDTH - 1)
        if index[offset] < 0 or distance < image[0, offset]:
            index[offset], image[0, offset] = i, distance
            for c in range(4):
                image[c + 1, offset] = points[i, c]
    return image, index, pixel


def run_numpy(points):
    distance = np.linalg.norm(points[:, :3], axis=1)
    column = WIDTH * (1 - np.arctan2(points[:, 1], points[:, 0]) / np.pi) / 2
    row = HEIGHT * (1 - (np.arcsin(points[:, 2] / distance) - DOWN) / FOV)
    pixel = row.clip(0, HEIGHT - 1).astype(np.int32) * WIDTH
    pixel += column.clip(0, WIDTH - 1).astype(np.int32)
    far_first = np.argsort(distance)[::-1]
    index = np.full(HEIGHT * WIDTH, -1, np.int32)
    index[pixel[far_first]] = far_first
    image = np.where(index >= 0, np.vstack([distance[index], points[index].T]), np.float32(-1))
    return image, index, pixel


def run_torch(points, scan_indices, scans):
    """Project concatenated `points` by a deterministic scatter of (range, index) keys."""
    x, y, z, _ = points.unbind(1)
    distance = (x * x + y * y + z * z).sqrt()
    column = (WIDTH * (1 - torch.atan2(y, x) / math.pi) / 2).clamp(0, WIDTH - 1).long()
    row = (HEIGHT * (1 - ((z / distance).asin() - DOWN) / FOV)).clamp(0, HEIGHT - 1).long()
    pixel = row * WIDTH + column
    keys = distance.view(torch.int32).long() << 32 | torch.arange(len(x), device=x.device)
    best = keys.new_full((scans * HEIGHT * WIDTH,), 2**63 - 1)
    index = best.scatter_reduce_(0, scan_indices * HEIGHT * WIDTH + pixel, keys, "amin").int()
    image = torch.cat([distance[None, index], points[index].T]).where(index >= 0, -1)
    return image, index, pixel


def run_dal3d(points):
    result = ops.spherical_projection(points)
    return result.image, result.index, result.pixel


@pytest.mark.parametrize("implementation", ["dal3d", "numba", "numpy"])
@pytest.mark.parametrize("size", SIZES)
def test_projection(timed, scan, size, implementation):
    points = resized(scan, size).numpy()
    function = {"dal3d": run_dal3d, "numba": run_numba, "numpy": run_numpy}[implementation]
    _, index, _ = timed(function, points, group=f"projection, {size}, cpu")
    assert (np.asarray(index).ravel() != run_numba(points)[1]).mean() < 1e-3


@pytest.mark.parametrize("grid", ["uniform", "table", "table and sector"])
def test_projection_grid(timed, scan, grid):
    """A table of evenly spaced elevations, against the uniform rows that it reproduces."""
    elevations = (
        None if grid == "uniform" else tuple((3 - (np.arange(64) + 0.5) * 28 / 64).tolist())
    )
    azimuth_range = (-180, 180) if "sector" in grid else None
    project = functools.partial(
        ops.spherical_projection, elevations=elevations, azimuth_range=azimuth_range
    )
    result = timed(project, scan, group="projection grids, cpu")
    assert (result.pixel != run_dal3d(scan)[2]).float().mean() < 0.01


@pytest.mark.parametrize("implementation", ["dal3d", "torch"])
def test_projection_batch(timed, device, scan, implementation):
    scans = [scan.to(device, copy=True) for _ in range(16)]
    scan_indices = torch.arange(16, device=device).repeat_interleave(len(scan))
    call = (
        (run_dal3d, scans)
        if implementation == "dal3d"
        else (run_torch, torch.cat(scans), scan_indices, 16)
    )
    _, index, _ = timed(*call, group=f"projection, 16 scans, {device}", device=device)
    assert (
        index.flatten()[: HEIGHT * WIDTH].cpu() != run_dal3d(scan)[1].flatten()
    ).float().mean() < 1e-3
