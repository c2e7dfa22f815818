"""Bird's-eye view (BEV) encoding of scans."""

from torch import Tensor

from dal3d.ops import _native
from dal3d.ops._internal.checks import as_count
from dal3d.ops._internal.grids import MAX_AXIS_CELLS, Numbers, as_bounds, as_sizes, count_cells
from dal3d.ops._internal.grouping import split_voxels
from dal3d.ops._internal.memory import allocate_checked
from dal3d.ops._internal.origins import compute_bounds_origin, localise_scans
from dal3d.ops._internal.scans import Scans, as_scans, is_batch, pack_scans
from dal3d.ops.downsample import average_voxels

MAX_MAP_CELLS = 2**31 - 1  # per channel: indices are int32
_SIZE_HINT = "use a coarser resolution or tighter bounds"


def bev_encode(
    points: Scans,
    bounds: Numbers,
    resolution: float | Numbers = 0.1,
    slices: int = 5,
    *,
    downsample: float | Numbers | None = None,
) -> Tensor:
    """Encode a scan as a float32 [slices + 2, X, Y] map, or a list of S scans as [S, ...].

    The channels are each slice's maximum height above zmin, the density min(1, ln(n + 1) / ln 64)
    and the intensity of the cell's highest point (the first on ties). Empty cells are 0.

    points: [N, 3 or more], or a list of such scans.
    bounds: (xmin, ymin, zmin, xmax, ymax, zmax) in metres, each [min, max).
    resolution: the cell size in metres, as one length or (x, y).
    slices: the number of height slices.
    downsample: a voxel size; the points within bounds are first replaced by voxel centroids.
    """
    scans, limits = as_scans(points), as_bounds(bounds)
    sizes = as_sizes("resolution", resolution, axis_count=2)
    slices = as_count("slices", slices, MAX_AXIS_CELLS)
    sizes = [*sizes, (limits[5] - limits[2]) / slices]
    voxel_size = None if downsample is None else as_sizes("downsample", downsample)
    if origin := compute_bounds_origin(points, limits, voxel_size or sizes):
        scans, limits = localise_scans(points, limits, origin)
    x, y, _ = (count_cells(limits[i], limits[i + 3], sizes[i]) for i in range(3))
    if x * y > MAX_MAP_CELLS:
        raise ValueError(
            f"a map may have up to {MAX_MAP_CELLS:,} cells, got {x:,} x {y:,}, which would take "
            f"{x * y * (slices + 2) / 2**28:,.1f} GiB; {_SIZE_HINT}"
        )
    maps = _encode(scans, limits, sizes, [x, y, slices], voxel_size)
    return maps if is_batch(points) else maps[0]


def _get_maps_shape(scans: list[Tensor], grid_shape: list[int]) -> tuple[int, int, int, int]:
    return len(scans), grid_shape[2] + 2, grid_shape[0], grid_shape[1]


def _make_fake_outputs(
    scans: list[Tensor], bounds: list[float], size: list[float], grid_shape: list[int], *_: object
) -> Tensor:
    return scans[0].new_empty(_get_maps_shape(scans, grid_shape))


@_native.register_operator("bev", _make_fake_outputs)
def _encode(
    scans: list[Tensor],
    bounds: list[float],
    size: list[float],
    grid_shape: list[int],
    voxel_size: list[float] | None,
) -> Tensor:
    device = scans[0].device
    maps = allocate_checked("maps", _get_maps_shape(scans, grid_shape), device, _SIZE_HINT)
    if voxel_size is not None:
        centroids, _, starts = average_voxels(scans, voxel_size, bounds, 4)
        (scans,) = split_voxels(starts, centroids)
    axes = [(bounds[i], bounds[i + 3], size[i], grid_shape[i]) for i in range(3)]
    _native.launch("bev", device, pack_scans(scans), *axes, maps)
    return maps
