"""Assignment of points to voxels: the first step of downsampling and of voxelisation."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dal3d.ops import _native
from dal3d.ops._internal.scans import count_points, pack_scans


class VoxelGroups(NamedTuple):
    inverse: Tensor  # int32 [points]
    starts: Tensor  # int64 [scans + 1], on the CPU: the voxel count of all preceding scans
    voxel_count: int
    fields: tuple[object, ...]  # the Groups struct of csrc/grouping/contract.h


def group_points(scans: Sequence[Tensor], grid: tuple[object, ...], max_voxels: int) -> VoxelGroups:
    """Assign the points of `scans` to voxels of `grid`, a packed Grid struct.

    Synchronises with the GPU, since the voxel count determines the size of later outputs.
    """
    device, batch = scans[0].device, pack_scans(scans)
    inverse = _native.allocate((count_points(scans),), torch.int32, device)
    starts = _native.allocate((len(scans) + 1,), torch.int64, device)
    _native.launch("grouping", device, batch, grid, max_voxels, inverse, starts)
    cpu_starts = starts.cpu()
    counts = _count_voxels_per_scan(cpu_starts)
    fields = batch, inverse, starts, sum(counts), max(counts)
    return VoxelGroups(inverse, cpu_starts, sum(counts), fields)


def make_fake_groups(scans: Sequence[Tensor]) -> tuple[int, Tensor, Tensor]:
    """Return a symbolic voxel count, inverse and starts for `scans`, for torch.compile."""
    return (
        torch.library.get_ctx().new_dynamic_size(),  # type: ignore[return-value]
        scans[0].new_empty(count_points(scans), dtype=torch.int32),
        torch.empty(len(scans) + 1, dtype=torch.int64, device="cpu"),
    )


def get_common_width(scans: Sequence[Tensor]) -> int:
    width = scans[0].shape[1]
    for i, scan in enumerate(scans):
        if scan.shape[1] != width:
            raise ValueError(
                f"all scans must have the same columns, but points[0] has {width} and points[{i}] "
                f"has {scan.shape[1]}; slice them to their common columns"
            )
    return width


def split_voxels(starts: Tensor, *per_voxel: Tensor) -> list[list[Tensor]]:
    counts = _count_voxels_per_scan(starts)
    return [list(values.split_with_sizes(counts)) for values in per_voxel]


def _count_voxels_per_scan(starts: Tensor) -> list[int]:
    return [end - begin for begin, end in itertools.pairwise(starts.tolist())]
