"""Spherical projection of scans to range images, and transfer of labels between the two."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np
import torch
from torch import Tensor

from dal3d.ops import _native
from dal3d.ops._internal.checks import TensorLike, as_count, as_number, as_tensor
from dal3d.ops._internal.memory import allocate_checked, upload
from dal3d.ops._internal.scans import (
    Scans,
    as_scans,
    count_points,
    is_batch,
    pack_scans,
    split_points,
)

MAX_ROWS = 4096
MAX_COLUMNS = 65536
MIN_ELEVATION_GAP = 0.01  # Degrees.
_BINS_PER_DEGREE = 256  # A row's edge is within half a bin of the midpoint between two beams.


@dataclass(frozen=True)
class RangeImage[PerPoint: (Tensor, list[Tensor])]:
    """A projected scan. For a list of scans, `image` and `index` gain a batch dimension and `pixel`
    is a list.

    image: float32 [5, H, W]: range, x, y, z, intensity; -1 in empty pixels.
    index: int32 [H, W]: each pixel's nearest point; -1 if empty.
    pixel: int32 [N]: row * W + column of each point; -1 if not finite, at the origin, or outside
        the azimuth range.
    """

    image: Tensor
    index: Tensor
    pixel: PerPoint

    def to_points(self, per_pixel: TensorLike, fill: float = 0) -> PerPoint:
        """Gather `per_pixel` [..., H, W] to [..., N], including occluded points.

        Points without a pixel get `fill`.
        """
        values = as_tensor("per_pixel", per_pixel).to(self.index.device)
        batch: tuple[int, ...] = self.index.shape[:-2]
        if (
            values.dim() < self.index.dim()
            or values.shape[: len(batch)] + values.shape[-2:] != self.index.shape
        ):
            expected = ", ".join(map(str, (*batch, "...", *self.index.shape[-2:])))
            raise ValueError(f"per_pixel must be [{expected}], got {list(values.shape)}")
        if isinstance(self.pixel, Tensor):
            return _gather_with_fill(values.flatten(-2), self.pixel, fill)
        return [
            _gather_with_fill(v.flatten(-2), p, fill)
            for v, p in zip(values, self.pixel, strict=True)
        ]

    def to_image(self, per_point: Scans, fill: float = 0) -> Tensor:
        """Gather `per_point` [..., N] to [..., H, W] by nearest point. Empty pixels get `fill`."""
        if isinstance(self.pixel, Tensor):
            return _gather_images([per_point], self.index[None], [self.pixel], fill)[0]  # type: ignore[list-item]
        if len(per_point) != len(self.pixel):
            raise ValueError(
                f"per_point must have an entry for each of {len(self.pixel)} scans, "
                f"got {len(per_point)}"
            )
        return _gather_images(per_point, self.index, self.pixel, fill)


@overload
def spherical_projection(
    points: TensorLike,
    height: int = ...,
    width: int = ...,
    fov_up: float = ...,
    fov_down: float = ...,
    *,
    elevations: Sequence[float] | None = ...,
    azimuth_range: Sequence[float] | None = ...,
) -> RangeImage[Tensor]: ...
@overload
def spherical_projection(
    points: Sequence[TensorLike],
    height: int = ...,
    width: int = ...,
    fov_up: float = ...,
    fov_down: float = ...,
    *,
    elevations: Sequence[float] | None = ...,
    azimuth_range: Sequence[float] | None = ...,
) -> RangeImage[list[Tensor]]: ...
def spherical_projection(
    points: Scans,
    height: int = 64,
    width: int = 1024,
    fov_up: float = 3.0,
    fov_down: float = -25.0,
    *,
    elevations: Sequence[float] | None = None,
    azimuth_range: Sequence[float] | None = None,
) -> RangeImage[Tensor] | RangeImage[list[Tensor]]:
    """Project a scan onto a range image. A pixel takes its nearest point, the first on ties.

    points: [N, 3 or more], or a list of scans.
    height, width: the image size in pixels.
    fov_up, fov_down: the vertical field of view in degrees above the horizon. Points outside it are
        clamped to the first or last row.
    elevations: each beam's angle in degrees, in any order. They replace `height`, `fov_up` and
        `fov_down`: the image has a row per beam from the highest, and a point takes the nearest.
    azimuth_range: the (min, max) of atan2(y, x) that the columns cover, in degrees; by default the
        full circle. (135, 225) faces backwards. Points outside it get no pixel.
    """
    scans = as_scans(points)
    beams = [] if elevations is None else _as_angles("elevations", elevations)
    sector = [] if azimuth_range is None else _as_angles("azimuth_range", azimuth_range)
    if sector:
        validate_azimuth_range(sector)
    height = as_count("height", len(beams) or height, MAX_ROWS)
    width = as_count("width", width, MAX_COLUMNS)
    fov_up, fov_down = as_number("fov_up", fov_up), as_number("fov_down", fov_down)
    if not -90 <= fov_down <= fov_up - 1e-3 <= 90:
        raise ValueError(
            f"the field of view must have -90 <= fov_down < fov_up <= 90 degrees, got fov_up="
            f"{fov_up} and fov_down={fov_down}; below the horizon is negative"
        )
    image, index, pixel = _project(scans, height, width, fov_up, fov_down, beams, sector)
    if is_batch(points):
        return RangeImage(image, index, split_points(scans, pixel))
    return RangeImage(image[0], index[0], pixel)


def validate_azimuth_range(azimuth_range: Sequence[float]) -> None:
    """Check that `azimuth_range` is (min, max) in degrees, and spans at most the full circle."""
    if len(azimuth_range) != 2 or not (
        -360 <= azimuth_range[0] <= 360 and 0.1 <= azimuth_range[1] - azimuth_range[0] <= 360
    ):
        raise ValueError(
            "azimuth_range must be (min, max) degrees, 0.1 to 360 apart, such as (-45, 45) or "
            f"(135, 225), got {list(azimuth_range)}"
        )


def validate_elevations(elevations: Sequence[float]) -> None:
    """Check that `elevations` are distinct angles in degrees."""
    if not all(-90 <= elevation <= 90 for elevation in elevations):
        raise ValueError(f"elevations must be from -90 to 90 degrees, got {list(elevations)}")
    if (gap := np.diff(np.sort(elevations)).min(initial=90)) < MIN_ELEVATION_GAP - 1e-6:
        raise ValueError(
            f"elevations must be at least {MIN_ELEVATION_GAP} degrees apart, got two that are "
            f"{gap:.3g} apart; list each beam once, in degrees"
        )


def _as_angles(name: str, angles: Sequence[float]) -> list[float]:
    try:
        values = list(map(float, angles))
    except (TypeError, ValueError):
        values = []
    if not values:
        raise ValueError(f"{name} must be a list of angles in degrees, got {angles!r}")
    return values


@functools.lru_cache(16)
def _compute_bin_rows(elevations: tuple[float, ...]) -> tuple[Tensor, float]:
    """Return the nearest beam's row for each bin of elevation, and the first bin's upper edge."""
    validate_elevations(elevations)
    beams = np.sort(elevations)[::-1]
    depths = (beams[0] - beams) * _BINS_PER_DEGREE
    edges = (depths[:-1] + depths[1:]) / 2
    rows = edges.searchsorted(np.arange(int(depths[-1]) + 1) + 0.5)
    return torch.from_numpy(rows.astype(np.int32)), float(beams[0])


def _make_fill_column(values: Tensor, fill: float) -> Tensor:
    if fill < 0 and not values.dtype.is_signed:
        raise ValueError(
            f"fill={fill} does not fit {values.dtype}; convert the values with .long()"
        )
    return values.new_full((*values.shape[:-1], 1), fill)


def _gather_with_fill(values: Tensor, indices: Tensor, fill: float) -> Tensor:
    return _join_with_fill([values], fill).index_select(-1, indices + 1)


def _join_with_fill(scans: list[Tensor], fill: float) -> Tensor:
    """Concatenate `scans` [..., N] along the last axis, each after one column of `fill`."""
    column = _make_fill_column(scans[0], fill)
    # Under autocast to one half-precision dtype, `cat` rejects the other.
    with torch.autocast(column.device.type, enabled=False):
        return torch.cat([part for values in scans for part in (column, values)], -1)


def _gather_images(per_point: Scans, index: Tensor, pixels: list[Tensor], fill: float) -> Tensor:
    """Gather all scans at once. Each follows a `fill` column, which its index -1 selects."""
    scans = [as_tensor("per_point", values).to(index.device) for values in per_point]
    for values, pixel in zip(scans, pixels, strict=True):
        if values.shape[-1:] != pixel.shape:
            raise ValueError(f"per_point must be [..., {len(pixel)}], got {list(values.shape)}")
    if len(scans) == 1:  # needs no upload, so a CUDA graph can capture it
        images = _gather_with_fill(scans[0], index.flatten(), fill)
        return torch.unflatten(images, -1, index.shape[1:])[None]
    joined = _join_with_fill(scans, fill)
    starts = itertools.accumulate((pixel.shape[0] + 1 for pixel in pixels[:-1]), initial=1)
    offsets = upload(torch.tensor(list(starts), device="cpu"), index.device)
    images = joined.index_select(-1, (index + offsets[:, None, None]).flatten())
    return torch.unflatten(images, -1, index.shape).movedim(-3, 0).contiguous()


def _allocate_outputs(
    scans: list[Tensor], height: int, width: int, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    device = scans[0].device
    return (
        allocate_checked(
            "images", (len(scans), 5, height, width), device, "project fewer scans at a time"
        ),
        _native.allocate((len(scans), height, width), torch.int32, device),
        _native.allocate((count_points(scans),), torch.int32, device),
    )


@_native.register_operator("projection", _allocate_outputs)
def _project(
    scans: list[Tensor],
    height: int,
    width: int,
    fov_up: float,
    fov_down: float,
    elevations: list[float],
    azimuth_range: list[float],
) -> tuple[Tensor, Tensor, Tensor]:
    device, outputs = scans[0].device, _allocate_outputs(scans, height, width)
    bins_per_degree = height / (fov_up - fov_down)
    if elevations:
        bin_rows, fov_up = _compute_bin_rows(tuple(elevations))
        bins_per_degree = _BINS_PER_DEGREE
    elif azimuth_range:
        bin_rows = torch.arange(height, dtype=torch.int32, device="cpu")
    grid = height, width, fov_up * bins_per_degree, 360.0 * bins_per_degree
    projection = pack_scans(scans), *grid, *outputs
    if not (elevations or azimuth_range):
        _native.launch("projection", device, *projection)
        return outputs
    sector = 0.0, 0.0
    if azimuth_range:
        low, high = azimuth_range
        sector = math.remainder((low + high) / 720, 1), width * 360 / (high - low)
    table = upload(bin_rows, device), len(bin_rows)
    _native.launch("table_projection", device, projection, *table, *sector)
    return outputs
