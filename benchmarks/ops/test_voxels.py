"""Voxelisation with SECOND's and PointPillars' settings for KITTI. spconv is set up beforehand."""

import pytest
import torch

from benchmarks.ops.voxel_cases import (
    BATCH_SIZE,
    SIZES,
    make_batch,
    make_scan_variant,
    rank_by_first_appearance,
    sort_groups,
)
from dal3d import ops

SETTINGS = {
    "SECOND": ((0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1), 5, 40_000),
    "PointPillars": ((0.16, 0.16, 4), (0, -39.68, -3, 69.12, 39.68, 1), 32, 40_000),
}


def run_torch(points, scan_indices, low, size, shape, strides, max_points, max_voxels):
    """Voxelise concatenated `points`, and return voxels, coords and counts."""
    cells = ((points[:, :3] - low) / size).floor_()
    inside = ((cells >= 0) & (cells < shape)).all(1).nonzero()[:, 0]
    cells, scan_indices = cells[inside].int(), scan_indices[inside]
    order, group, counts, starts = sort_groups(
        (cells * strides).sum(1) + scan_indices * shape.prod()
    )
    firsts = order[starts]
    voxel_index = rank_by_first_appearance(firsts, len(order))
    groups_by_index = torch.empty_like(voxel_index).scatter_(
        0, voxel_index, torch.arange(len(voxel_index), device=low.device)
    )

    scans = scan_indices[firsts]  # sorted, and the same in order of voxel_index
    is_kept = voxel_index - torch.searchsorted(scans, scans) < max_voxels
    kept = groups_by_index[is_kept[groups_by_index]]
    rows = torch.full_like(voxel_index, len(kept))
    rows.scatter_(0, kept, torch.arange(len(kept), device=low.device))
    slot = torch.arange(len(order), device=low.device) - starts[group]
    voxels = points.new_zeros(len(kept) + 1, max_points, 4)  # the last row receives dropped points
    row = rows[group].where(slot < max_points, len(kept))
    voxels[row, slot.clamp_(max=max_points - 1)] = points[inside[order]]
    return voxels[:-1], cells[firsts[kept]].flip(1), counts[kept].clamp_(max=max_points).int()


def run_dal3d(points, settings):
    result = ops.voxelize(points, *settings)
    return result.voxels, result.coords, result.counts


@pytest.mark.parametrize("implementation", ["dal3d", "spconv"])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("model", SETTINGS)
def test_voxelize(timed, scan, model, size, implementation):
    points, settings = make_scan_variant(scan, size), SETTINGS[model]
    call = run_dal3d, points, settings
    if implementation == "spconv":
        utils = pytest.importorskip("spconv.pytorch.utils")
        call = utils.PointToVoxel(*settings[:2], 4, settings[3], settings[2]), points
    actual = timed(*call, group=f"voxelize for {model}, {size}, cpu")
    assert all(map(torch.equal, actual, run_dal3d(points, settings)))


@pytest.mark.parametrize("implementation", ["dal3d", "torch"])
@pytest.mark.parametrize("model", SETTINGS)
def test_voxelize_batch(timed, device, scan, model, implementation):
    scans, *joined = make_batch(scan, device)
    size, bounds, *limits = settings = SETTINGS[model]
    z, y, x = ops.voxelize(scan, *settings).shape
    grid = [torch.tensor(v, device=device) for v in (bounds[:3], size, (x, y, z), (1, x, x * y))]
    call = (
        (run_dal3d, scans, settings)
        if implementation == "dal3d"
        else (run_torch, *joined, *grid, *limits)
    )
    actual = timed(
        *call, group=f"voxelize for {model}, {BATCH_SIZE} scans, {device}", device=device
    )
    for field, expected in zip(actual, run_dal3d([s.cpu() for s in scans], settings), strict=True):
        assert torch.equal(
            (torch.cat(field) if implementation == "dal3d" else field).cpu(), torch.cat(expected)
        )
