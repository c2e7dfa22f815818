"""BEV maps of 7x704x800. Zeroing the output is the lower bound."""

import functools
import math

import numpy as np
import pytest
import torch

from benchmarks.ops.voxel_cases import BATCH_SIZE, SIZES, make_batch, make_scan_variant
from dal3d import ops

LOW, HIGH, CELL = (0.0, -40.0, -2.5), (70.4, 40.0, 1.0), (0.1, 0.1, 0.7)
X, Y, SLICES = 704, 800, 5


def run_loop(points, low, high, size):
    maps = np.zeros((SLICES + 2, X, Y), np.float32)
    max_z = np.empty((X, Y), np.float32)
    filled, count = np.empty((len(points), 2), np.int32), 0
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        if not (low[0] <= x < high[0] and low[1] <= y < high[1] and low[2] <= z < high[2]):
            continue
        row = min(int((x - low[0]) / size[0]), X - 1)
        column = min(int((y - low[1]) / size[1]), Y - 1)
        k = min(int((z - low[2]) / size[2]), SLICES - 1)
        maps[k, row, column] = max(maps[k, row, column], z - low[2])
        first = maps[SLICES, row, column] == 0
        if first:
            filled[count, 0], filled[count, 1] = row, column
            count += 1
        if first or z > max_z[row, column]:
            max_z[row, column], maps[SLICES + 1, row, column] = z, points[i, 3]
        maps[SLICES, row, column] += 1
    for i in range(count):
        row, column = filled[i, 0], filled[i, 1]
        maps[SLICES, row, column] = min(1, math.log(maps[SLICES, row, column] + 1) / math.log(64))
    return maps


@functools.cache
def compile_numba_loop():
    return pytest.importorskip("numba").njit(run_loop)


def run_torch(points, scan_indices, low, high, size, last):
    """Encode concatenated `points` with order-independent scatters."""
    inside = ((points[:, :3] >= low) & (points[:, :3] < high)).all(1).nonzero()[:, 0]
    points, scan_indices = points[inside], scan_indices[inside]
    offsets = points[:, :3] - low
    row, column, k = torch.minimum((offsets / size).long(), last).unbind(1)
    cell, height = row * Y + column, offsets[:, 2]
    map_offsets, key_offsets = (
        cell + scan_indices * ((SLICES + 2) * X * Y),
        cell + scan_indices * (X * Y),
    )
    maps = points.new_zeros(BATCH_SIZE * (SLICES + 2) * X * Y)
    maps.scatter_reduce_(0, map_offsets + k * (X * Y), height, "amax")
    density = map_offsets + SLICES * X * Y
    maps.scatter_add_(0, density, torch.ones_like(height))
    maps[density] = (maps[density].log1p_() / math.log(64)).clamp_(max=1)
    keys = height.view(torch.int32).long() << 32 | (
        2**31 - 1 - torch.arange(len(k), device=k.device)
    )
    best = keys.new_zeros(BATCH_SIZE * X * Y).scatter_reduce_(0, key_offsets, keys, "amax")
    maps[density + X * Y] = points[2**31 - 1 - best[key_offsets].int(), 3]
    return maps.view(BATCH_SIZE, SLICES + 2, X, Y)


def run_dal3d(points, **options):
    return ops.bev_encode(points, LOW + HIGH, 0.1, SLICES, **options)


def assert_agrees(actual, expected):
    assert ((torch.as_tensor(actual).cpu() - expected).abs() > 1e-6).sum() < 1e-3 * X * Y


@pytest.mark.parametrize("implementation", ["dal3d", "numba"])
@pytest.mark.parametrize("size", SIZES)
def test_bev(timed, scan, size, implementation):
    points = make_scan_variant(scan, size).numpy()
    call = (
        (run_dal3d, points)
        if implementation == "dal3d"
        else (compile_numba_loop(), points, *np.float32([LOW, HIGH, CELL]))
    )
    assert_agrees(timed(*call, group=f"bev, {size}, cpu"), run_dal3d(points))


def test_bev_after_downsampling(timed, scan):
    maps = timed(functools.partial(run_dal3d, downsample=0.1), scan, group="bev, a scan, cpu")
    assert 0 < maps[SLICES].sum() < run_dal3d(scan)[SLICES].sum()


def test_zero_fill_baseline(timed):
    assert not timed(torch.zeros, SLICES + 2, X, Y, group="bev, a scan, cpu").any()


@pytest.mark.parametrize("implementation", ["dal3d", "torch"])
def test_bev_batch(timed, device, scan, implementation):
    scans, *joined = make_batch(scan, device)
    grid = [torch.tensor(v, device=device) for v in (LOW, HIGH, CELL, (X - 1, Y - 1, SLICES - 1))]
    call = (run_dal3d, scans) if implementation == "dal3d" else (run_torch, *joined, *grid)
    maps = timed(*call, group=f"bev, {BATCH_SIZE} scans, {device}", device=device)
    assert_agrees(maps[-1], run_dal3d(scans[-1].cpu()))
