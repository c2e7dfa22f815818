"""Voxel grid downsampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import torch
from torch import Tensor

from dal3d.ops import _native
from dal3d.ops._internal.checks import TensorLike
from dal3d.ops._internal.grids import Numbers, as_sizes
from dal3d.ops._internal.grouping import (
    get_common_width,
    group_points,
    make_fake_groups,
    split_voxels,
)
from dal3d.ops._internal.origins import (
    compute_scan_origin,
    get_original_scans,
    localise_points,
    translate_points,
)
from dal3d.ops._internal.scans import MAX_POINTS, Scans, as_scans, is_batch, split_points

_ALL_FINITE = [torch.finfo(torch.float32).min] * 3 + [math.inf] * 3


@dataclass(frozen=True)
class Centroids[PerScan: (Tensor, list[Tensor])]:
    """A downsampled scan. For a list of scans, both fields are lists.

    points: float32 [M, F]: the mean of each voxel's points, in order of first appearance.
        Float64 points far from the origin, such as UTM, stay float64.
    inverse: int32 [N]: each point's row in `points`; -1 if its x, y or z is not finite.
    """

    points: PerScan
    inverse: PerScan


@overload
def voxel_downsample(points: TensorLike, size: float | Numbers) -> Centroids[Tensor]: ...
@overload
def voxel_downsample(
    points: Sequence[TensorLike], size: float | Numbers
) -> Centroids[list[Tensor]]: ...
def voxel_downsample(
    points: Scans, size: float | Numbers
) -> Centroids[Tensor] | Centroids[list[Tensor]]:
    """Replace the points in each voxel by the mean of all their columns.

    points: [N, 3 or more], or a list of scans with the same columns.
    size: the voxel size in metres, as one length or (x, y, z). The grid is unbounded: a point p is
        in voxel floor(p / size).
    """
    scans, sizes, originals = as_scans(points), as_sizes("size", size), get_original_scans(points)
    origins = [compute_scan_origin(scan, sizes) for scan in originals]
    for i, origin in enumerate(origins):
        if origin:
            scans[i] = localise_points(originals[i], origin)
    centroids, inverse, starts = average_voxels(scans, sizes, _ALL_FINITE, get_common_width(scans))
    if is_batch(points):
        pairs = zip(split_voxels(starts, centroids)[0], origins, strict=True)
        return Centroids(
            [translate_points(*pair, 1) for pair in pairs], split_points(scans, inverse)
        )
    return Centroids(translate_points(centroids, origins[0], 1), inverse)


def _make_fake_outputs(
    scans: list[Tensor], size: list[float], bounds: list[float], width: int
) -> tuple[Tensor, Tensor, Tensor]:
    voxel_count, inverse, starts = make_fake_groups(scans)
    return scans[0].new_empty((voxel_count, width)), inverse, starts


@_native.register_operator("centroids", _make_fake_outputs)
def average_voxels(
    scans: list[Tensor], size: list[float], bounds: list[float], width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (centroids, inverse, starts) for the first `width` columns within `bounds`."""
    axes = [(0.0, size[i], bounds[i], bounds[i + 3]) for i in range(3)]
    groups = group_points(scans, (*axes, False), MAX_POINTS)
    device = scans[0].device
    centroids = _native.allocate((groups.voxel_count, width), torch.float32, device)
    _native.launch("centroids", device, groups.fields, width, centroids)
    return centroids, groups.inverse, groups.starts
