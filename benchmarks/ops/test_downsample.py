"""Downsampling at 0.1 m. Open3D's cloud is built before timing, and has only x, y and z."""

import pytest
import torch

from benchmarks.ops.voxel_cases import (
    SIZES,
    make_batch,
    make_scan_variant,
    rank_by_first_appearance,
    sort_groups,
)
from dal3d import ops

SIZE = 0.1


def run_torch(points, scan_indices, size, shifts):
    """Downsample concatenated `points`, with keys of 16 bits per axis."""
    cells = (points[:, :3] / size).floor_().long() + 2**15
    order, group, counts, starts = sort_groups((cells << shifts).sum(1) + (scan_indices << 48))
    means = torch.segment_reduce(points[order], "mean", lengths=counts, unsafe=True)
    voxel_index = rank_by_first_appearance(order[starts], len(points))
    inverse = torch.empty_like(order).scatter_(0, order, voxel_index[group])
    return torch.empty_like(means).index_copy_(0, voxel_index, means), inverse


@pytest.mark.parametrize("implementation", ["dal3d", "open3d", "open3d-tensor"])
@pytest.mark.parametrize("size", SIZES)
def test_downsample(timed, scan, size, implementation):
    points, group = make_scan_variant(scan, size), f"downsample, {size}, cpu"
    if implementation == "dal3d":
        actual = timed(ops.voxel_downsample, points, SIZE, group=group).points
    else:
        open3d = pytest.importorskip("open3d", exc_type=ImportError)
        cloud = open3d.t.geometry.PointCloud(points[:, :3].contiguous().numpy())
        if implementation == "open3d":
            actual = timed(cloud.to_legacy().voxel_down_sample, SIZE, group=group).points
        else:
            actual = timed(cloud.voxel_down_sample, SIZE, group=group).point.positions
    # Open3D's legacy grid starts at the cloud's corner.
    assert len(actual) == pytest.approx(len(ops.voxel_downsample(points, SIZE).points), rel=0.03)


@pytest.mark.parametrize("implementation", ["dal3d", "torch"])
def test_downsample_batch(timed, device, scan, implementation):
    scans, *joined = make_batch(scan, device)
    group = f"downsample, 16 scans, {device}"
    if implementation == "dal3d":
        actual = torch.cat(
            timed(ops.voxel_downsample, scans, SIZE, group=group, device=device).points
        )
    else:
        constants = torch.tensor([SIZE] * 3, device=device), torch.tensor([32, 16, 0]).to(device)
        actual, _ = timed(run_torch, *joined, *constants, group=group, device=device)
    expected = ops.voxel_downsample([scan.cpu() for scan in scans], SIZE).points
    torch.testing.assert_close(actual.cpu(), torch.cat(expected), atol=1e-4, rtol=0)
