"""`RegionIds`, the ids of many regions, stored as columns and formatted on demand."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, overload

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from dal3d.data.region import Region, format_grid_name, is_region_id, validate_region_size
from dal3d.scoring.frame_ids import FrameId

_CHUNK_SIZE = 1 << 16


@dataclass(frozen=True, eq=False, repr=False)
class RegionIds(Sequence[str]):
    """A sequence of M values of `Region.id`.

    Attributes:
        frame_ids: The ids of the frames, including any that have no region.
        frame_indices: int32 [M]; each region's index in `frame_ids`.
        cells: int32 [M, 2] for columns, or [M, 1] for user-defined regions.
        size: The side of a column in metres; None for user-defined regions.
    """

    frame_ids: Sequence[FrameId]
    frame_indices: Tensor
    cells: Tensor
    size: float | None

    def __post_init__(self) -> None:
        indices, cells = (
            torch.as_tensor(column, device="cpu").int()
            for column in (self.frame_indices, self.cells)
        )
        size = None if self.size is None else validate_region_size(self.size)
        vars(self).update(frame_indices=indices, cells=cells, size=size)
        width = 1 if size is None else 2
        if indices.ndim != 1 or cells.shape != (len(indices), width):
            raise ValueError(
                f"frame_indices must be [M] and cells [M, {width}] for size={size}, got "
                f"{list(indices.shape)} and {list(cells.shape)}"
            )
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self.frame_ids):
            raise ValueError(
                f"frame_indices must be from 0 to {len(self.frame_ids) - 1}, got "
                f"{int(indices.min())} to {int(indices.max())}"
            )

    @classmethod
    def from_strings(cls, ids: Iterable[str]) -> Self:
        """Parse `ids`, which must have the same size. Frames are listed as they first occur."""
        regions = list(map(Region.parse_id, ids))
        if len(sizes := {region.size for region in regions}) != 1:
            raise ValueError(f"regions must have one size, got {sorted(map(str, sizes))}")
        index_by_id: dict[FrameId, int] = {}
        indices = [index_by_id.setdefault(r.frame_id, len(index_by_id)) for r in regions]
        cells = torch.tensor([region.cell for region in regions])
        return cls(list(index_by_id), torch.tensor(indices), cells, sizes.pop())

    def __len__(self) -> int:
        return len(self.frame_indices)

    @overload
    def __getitem__(self, row: int) -> str: ...
    @overload
    def __getitem__(self, row: slice) -> list[str]: ...
    def __getitem__(self, row: int | slice) -> str | list[str]:
        if not isinstance(row, slice):
            return self.get_region(row).id
        template = f"{{}}@{format_grid_name(self.size)}" + ":{}" * self.cells.shape[1]
        frame_ids = map(self.frame_ids.__getitem__, self.frame_indices.numpy()[row].tolist())
        return list(map(template.format, frame_ids, *self.cells.numpy()[row].T.tolist()))

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _CHUNK_SIZE):
            yield from self[start : start + _CHUNK_SIZE]

    def __contains__(self, region_id: object) -> bool:
        return bool(self.find_rows([region_id])[0] >= 0)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RegionIds | list):
            return NotImplemented
        return len(self) == len(other) and all(map(str.__eq__, self, map(str, other)))

    def __repr__(self) -> str:
        return f"RegionIds({self[:3]}{'...' if len(self) > 3 else ''}, {len(self)} regions)"

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        row = int(self.find_rows([value])[0])
        if row not in range(len(self))[start:stop]:
            raise ValueError(f"{value!r} is not among the {len(self)} scored regions")
        return row

    def get_region(self, row: int) -> Region:
        """Return the region at the index `row`."""
        frame_id = self.frame_ids[self.frame_indices.numpy()[row]]
        return Region(frame_id, tuple(self.cells.numpy()[row]), self.size)

    def take(self, rows: Tensor) -> Self:
        """Return the regions at the indices `rows`, with all `frame_ids`."""
        return type(self)(self.frame_ids, self.frame_indices[rows], self.cells[rows], self.size)

    def find_rows(self, ids: Iterable[Any]) -> Tensor:
        """Return the row of each of `ids`, as int64; -1 for an id that is not in the sequence."""
        ids = list(ids)
        queries: defaultdict[int, list[tuple[int, tuple[int, ...]]]] = defaultdict(list)
        for position, region_id in enumerate(ids):
            if is_region_id(region_id) and (region := Region.parse_id(region_id)).size == self.size:
                frame_index = self._index_by_frame_id.get(str(region.frame_id))
                if frame_index is not None:
                    queries[frame_index].append((position, region.cell))
        rows = np.full(len(ids), -1)
        for frame_index, frame_queries in queries.items():
            positions, cells = map(np.array, zip(*frame_queries, strict=True))
            frame_rows = self._get_frame_rows(frame_index)
            if len(frame_rows):
                frame_cells = self.cells.numpy()[frame_rows]
                keys = _compute_keys(frame_cells)
                order = keys.argsort()
                matches = order[keys.searchsorted(_compute_keys(cells), sorter=order) % len(keys)]
                is_found = (frame_cells[matches] == cells).all(1)
                rows[positions[is_found]] = frame_rows[matches[is_found]]
        return torch.from_numpy(rows)

    def _get_frame_rows(self, frame_index: int) -> npt.NDArray[np.int64]:
        order, starts = self._rows_by_frame
        rows = np.arange(starts[frame_index], starts[frame_index + 1])
        return rows if order is None else order[rows]

    @cached_property
    def _index_by_frame_id(self) -> dict[str, int]:
        return {str(frame_id): index for index, frame_id in enumerate(self.frame_ids)}

    @cached_property
    def _rows_by_frame(self) -> tuple[npt.NDArray[np.int64] | None, npt.NDArray[np.int64]]:
        """The rows sorted by frame, or None if they are sorted; and each frame's first of those."""
        indices = self.frame_indices.numpy()
        order = None if (indices[1:] >= indices[:-1]).all() else indices.argsort(kind="stable")
        frame_indices = np.arange(len(self.frame_ids) + 1, dtype=np.int32)
        return order, indices.searchsorted(frame_indices, sorter=order)


def _compute_keys(cells: npt.NDArray[Any]) -> npt.NDArray[np.int64]:
    """Return a distinct integer for each distinct row of the int32 `cells` [M, 1 or 2]."""
    keys: npt.NDArray[np.int64] = (cells[:, 0].astype(np.int64) << 32) + cells[:, -1]
    return keys
