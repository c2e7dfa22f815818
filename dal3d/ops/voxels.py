"""Voxelisation of scans into the padded voxels that voxel and pillar networks take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor

from dal3d.ops import _native
from dal3d.ops._internal.checks import TensorLike, as_count
from dal3d.ops._internal.grids import Numbers, as_bounds, as_sizes, count_cells
from dal3d.ops._internal.grouping import (
    get_common_width,
    group_points,
    make_fake_groups,
    split_voxels,
)
from dal3d.ops._internal.memory import allocate_checked
from dal3d.ops._internal.origins import compute_bounds_origin, localise_scans, translate_points
from dal3d.ops._internal.scans import MAX_POINTS, Scans, as_scans, is_batch, split_points


@dataclass(frozen=True)
class Voxels[PerScan: (Tensor, list[Tensor])]:
    """A voxelised scan. For a list of scans, all fields but `shape` are lists.

    voxels: float32 [M, max_points, F]: each voxel's first points, padded with 0. Float64
        points far from the origin, such as UTM, stay float64.
    coords: int32 [M, 3]: each voxel's cell as z, y, x.
    counts: int32 [M]: the points that each voxel keeps.
    inverse: int32 [N]: each point's voxel, even if it is full; -1 if it has none.
    shape: the grid's cells along z, y and x.
    """

    voxels: PerScan
    coords: PerScan
    counts: PerScan
    inverse: PerScan
    shape: tuple[int, int, int]

    def to_sparse(self, features: Tensor | None = None, shape: Sequence[int] | None = None) -> Any:
        """Convert all scans to one spconv `SparseConvTensor`.

        features: [M, C] for the voxels of all scans in order; by default each voxel's mean point.
        shape: a larger (z, y, x) grid, such as SECOND's with one more cell along z.
        """
        try:
            from spconv.pytorch import SparseConvTensor  # type: ignore[import-not-found]
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "to_sparse needs spconv; run `pip install spconv`, or install the spconv-cu* "
                "build for your CUDA version"
            ) from error
        voxels, coords, counts = (
            [field] if isinstance(field, Tensor) else field
            for field in (self.voxels, self.coords, self.counts)
        )
        indices = torch.cat(
            [torch.nn.functional.pad(zyx, (1, 0), value=i) for i, zyx in enumerate(coords)]
        )
        if features is None:
            features = torch.cat([scan.sum(1) for scan in voxels]) / torch.cat(counts)[:, None]
        if features.dim() != 2 or len(features) != len(indices):
            raise ValueError(
                f"features must be [{len(indices)}, C], a row for each voxel, "
                f"got {list(features.shape)}"
            )
        shape = [int(length) for length in (self.shape if shape is None else shape)]
        if len(shape) != 3 or any(a < b for a, b in zip(shape, self.shape, strict=True)):
            raise ValueError(f"shape must be (z, y, x) and at least {self.shape}, got {shape}")
        return SparseConvTensor(features, indices, shape, len(coords))


@overload
def voxelize(
    points: TensorLike, size: float | Numbers, bounds: Numbers, max_points: int, max_voxels: int
) -> Voxels[Tensor]: ...
@overload
def voxelize(
    points: Sequence[TensorLike],
    size: float | Numbers,
    bounds: Numbers,
    max_points: int,
    max_voxels: int,
) -> Voxels[list[Tensor]]: ...
def voxelize(
    points: Scans, size: float | Numbers, bounds: Numbers, max_points: int, max_voxels: int
) -> Voxels[Tensor] | Voxels[list[Tensor]]:
    """Voxelise a scan as spconv's CPU `PointToVoxel` does, in order of first appearance.

    points: [N, 3 or more], or a list of scans with the same columns.
    size: the voxel size in metres, as one length or (x, y, z).
    bounds: (xmin, ymin, zmin, xmax, ymax, zmax) in metres.
    max_points: the points kept per voxel.
    max_voxels: the voxels kept per scan. Once it is reached, only those receive points.
    """
    scans, sizes, limits = as_scans(points), as_sizes("size", size), as_bounds(bounds)
    max_points = as_count("max_points", max_points, MAX_POINTS)
    max_voxels = as_count("max_voxels", max_voxels, MAX_POINTS)
    if origin := compute_bounds_origin(points, limits, sizes):
        scans, limits = localise_scans(points, limits, origin)
    x, y, z = (count_cells(limits[i], limits[i + 3], sizes[i]) for i in range(3))
    voxels, coords, counts, inverse, starts = _voxelize(
        scans, sizes, limits[:3], [x, y, z], get_common_width(scans), max_points, max_voxels
    )
    if origin:
        filled = torch.arange(max_points, device=counts.device) < counts[:, None]
        voxels = translate_points(voxels, origin, 1).where(filled[..., None], 0)
    if is_batch(points):
        scan_voxels, scan_coords, scan_counts = split_voxels(starts, voxels, coords, counts)
        return Voxels(
            scan_voxels, scan_coords, scan_counts, split_points(scans, inverse), (z, y, x)
        )
    return Voxels(voxels, coords, counts, inverse, (z, y, x))


def _make_fake_outputs(
    scans: list[Tensor],
    size: list[float],
    origin: list[float],
    grid_shape: list[int],
    width: int,
    max_points: int,
    max_voxels: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    voxel_count, inverse, starts = make_fake_groups(scans)
    voxels = scans[0].new_empty((voxel_count, max_points, width))
    coords, counts = inverse.new_empty((voxel_count, 3)), inverse.new_empty((voxel_count,))
    return voxels, coords, counts, inverse, starts


@_native.register_operator("voxelize", _make_fake_outputs)
def _voxelize(
    scans: list[Tensor],
    size: list[float],
    origin: list[float],
    grid_shape: list[int],
    width: int,
    max_points: int,
    max_voxels: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    grid = (*[(origin[i], size[i], 0.0, float(grid_shape[i])) for i in range(3)], True)
    groups = group_points(scans, grid, max_voxels)
    device, voxel_count = scans[0].device, groups.voxel_count
    voxels = allocate_checked(
        "voxels", (voxel_count, max_points, width), device, "lower max_points"
    )
    coords = _native.allocate((voxel_count, 3), torch.int32, device)
    counts = _native.allocate((voxel_count,), torch.int32, device)
    _native.launch(
        "voxelize", device, groups.fields, grid, width, max_points, voxels, coords, counts
    )
    return voxels, coords, counts, groups.inverse, groups.starts
