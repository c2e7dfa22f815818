"""`Region`, a part of one frame: a ground-plane column, or a user-defined group of points."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

_INTEGER = r"0|-?[1-9][0-9]{0,17}"
_REGION_ID = re.compile(
    rf"(?P<frame_id>.+)@(?:region:(?P<index>0|[1-9][0-9]{{0,17}})"
    rf"|(?P<size>[0-9]+(?:\.[0-9]+)?)m:(?P<x>{_INTEGER}):(?P<y>{_INTEGER}))",
    re.DOTALL,
)
_MIN_SIZE, _MAX_SIZE = 0.01, 1e6  # Metres.


@dataclass(frozen=True)
class Region:
    """A part of the frame `frame_id`, in the coordinates of that frame's points.

    Attributes:
        frame_id: The frame's id.
        cell: (ix, iy) = floor((x, y) / size) for a column; (index,) for a user-defined region.
        size: The column's side in metres; None for a user-defined region.
    """

    frame_id: str | int
    cell: tuple[int, ...]
    size: float | None = None

    def __post_init__(self) -> None:
        cell = tuple(map(int, self.cell))
        if len(cell) != (1 if self.size is None else 2) or (self.size is None and cell[0] < 0):
            raise ValueError(
                "cell must be (ix, iy) with a size, or (index,) with size=None and index >= 0, "
                f"got cell={cell} and size={self.size}"
            )
        size = None if self.size is None else validate_region_size(self.size)
        vars(self).update(cell=cell, size=size)

    @property
    def id(self) -> str:
        """Such as "08/000012@2m:3:-4" for a column, or "08/000012@region:17"."""
        return ":".join([f"{self.frame_id}@{format_grid_name(self.size)}", *map(str, self.cell)])

    @classmethod
    def parse_id(cls, region_id: str) -> Self:
        """Return the region whose `id` is `region_id`. Its `frame_id` is always a string."""
        if not isinstance(region_id, str) or not (match := _REGION_ID.fullmatch(region_id)):
            raise ValueError(
                "a region id must be like 'FRAME@2m:3:-4' (size and grid cell) or "
                f"'FRAME@region:17', got {region_id!r}"
            )
        if match["index"]:
            return cls(match["frame_id"], (int(match["index"]),))
        return cls(match["frame_id"], (int(match["x"]), int(match["y"])), float(match["size"]))

    @property
    def bounds(self) -> tuple[float, float, float, float] | None:
        """(xmin, ymin, xmax, ymax), each [min, max); None for a user-defined region."""
        if self.size is None:
            return None
        x, y = self.cell
        return x * self.size, y * self.size, (x + 1) * self.size, (y + 1) * self.size

    def contains(self, points: Any, region_indices: Any = None) -> Tensor:
        """Return which of `points` [N, 2 or more] are in the region, as bool [N].

        A user-defined region needs `region_indices` [N], each point's region.
        """
        return compute_region_mask([self], points, region_indices)


def is_region_id(value: object) -> bool:
    """Return whether `value` has the form of `Region.id`."""
    return isinstance(value, str) and _REGION_ID.fullmatch(value) is not None


def format_grid_name(size: float | None) -> str:
    """Return the part of a region id that states its `size`."""
    return "region" if size is None else f"{float(size)!r}".removesuffix(".0") + "m"


def validate_region_size(size: Any) -> float:
    """Return `size` as a float, or raise if it is no valid side of a column."""
    if (
        isinstance(size, bool)
        or not isinstance(size, Real)
        or not _MIN_SIZE <= float(size) <= _MAX_SIZE
    ):
        raise ValueError(
            f"region_size must be a number of metres from {_MIN_SIZE} to {_MAX_SIZE:,.0f}, "
            f"got {size!r}"
        )
    return float(size)


def compute_region_mask(
    regions: Iterable[Region], points: Any, region_indices: Any = None
) -> Tensor:
    """Return which of one frame's `points` [N, 2 or more] are in any of `regions`, as bool [N].

    User-defined regions need `region_indices` [N], each point's region. A point whose x or y is
    not finite is in no column.
    """
    points = torch.as_tensor(points)
    if points.ndim != 2 or points.shape[1] < 2:
        raise ValueError(f"points must be [N, 2 or more], got {list(points.shape)}")
    cells_by_size: dict[float | None, list[tuple[int, ...]]] = {}
    for region in regions:
        cells_by_size.setdefault(region.size, []).append(region.cell)
    mask = np.zeros(len(points), bool)
    for size, cells in cells_by_size.items():
        if size is not None:
            mask |= _compute_column_mask(points[:, :2].float().numpy(force=True), size, cells)
        elif region_indices is not None and len(region_indices) == len(points):
            mask |= np.isin(torch.as_tensor(region_indices).numpy(force=True), cells)
        else:
            raise ValueError(
                f"a user-defined region needs region_indices [{len(points)}], each point's region"
            )
    return torch.from_numpy(mask).to(points.device)


def _compute_column_mask(xy: Any, size: float, cells: list[tuple[int, ...]]) -> Any:
    x, y = np.floor(xy.T / np.float32(size))  # In float32, as `ops.find_regions` divides.
    table = np.array(cells, np.int64)
    (x_min, y_min), (x_max, y_max) = table.min(0), table.max(0)
    mask = (x >= x_min) & (x <= x_max) & (y >= y_min) & (y <= y_max)
    keys = (x[mask].astype(np.int64) << 32) + y[mask].astype(np.int64)
    mask[mask] = np.isin(keys, (table[:, 0] << 32) + table[:, 1])
    return mask
