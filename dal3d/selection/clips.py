"""Group a pool's frames into clips, which the selectors then treat as single rows."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dal3d.scoring import Scores
from dal3d.selection.drive_distances import DriveTable
from dal3d.selection.numerics import BoolArray, FloatArray, RowIndices
from dal3d.selection.state import Pick
from dal3d.selection.units import QueryUnit

# A clip ends where the time between frames exceeds this multiple of the drive's median.
_MAX_INTERVAL_RATIO = 1.6
_SUMMED_COLUMNS = ("values", "histogram", "box_count", "box_histogram", "class_scores")


class ClipTable:
    """A partition of the candidate frames into K clips of at most `clip_frames` frames.

    A clip stays within a drive, and spans neither a gap in time nor a frame that is no candidate.
    The frames in `scores.failed` have no row, and leave gaps in `scores.positions`.
    """

    def __init__(
        self, scores: Scores, labelled: Scores, is_candidate: BoolArray, clip_frames: int
    ) -> None:
        self._scores = scores
        drives = DriveTable(scores, labelled)
        ranks = drives.ranks[: len(scores)]
        order = ranks.argsort(kind="stable")
        is_run_start = _find_run_starts(drives, order) | ~np.roll(is_candidate[order], 1)
        is_run_start[1:] |= np.diff(ranks[order]) > 1  # A labelled frame lies between.
        if scores.failed and scores.positions is not None:
            positions = scores.positions.numpy()
            skipped_counts = positions - np.sort(positions).searchsorted(positions)
            is_run_start[1:] |= np.diff(skipped_counts[order]) != 0
        is_run_start = is_run_start[is_candidate[order]]
        self._rows = order[is_candidate[order]]
        indices = np.arange(len(self._rows))
        offsets = indices - np.maximum.accumulate(np.where(is_run_start, indices, 0))
        self._starts = np.flatnonzero(offsets % clip_frames == 0)
        self._lengths = np.diff(self._starts, append=len(self._rows))
        self._clip_indices = np.repeat(np.arange(len(self._starts)), self._lengths)
        self._ids = [scores.ids[row] for row in self._rows[self._starts].tolist()]

    def sum_costs(self, frame_costs: FloatArray) -> FloatArray:
        """Return each clip's cost [K], from `frame_costs` [N]."""
        return np.bincount(self._clip_indices, frame_costs[self._rows]).astype(np.float64)

    def aggregate_scores(self) -> Scores:
        """Return a row for each clip: summed counts, the mean embedding, the middle's metadata."""
        middles = self._scores.take(torch.from_numpy(self._rows[self._starts + self._lengths // 2]))
        columns = {
            name: self._sum_column(column)
            for name in _SUMMED_COLUMNS
            if (column := getattr(self._scores, name)) is not None
        }
        if self._scores.settings.get("aggregate") == "mean":
            columns["values"] /= torch.from_numpy(self._lengths)
        if self._scores.embedding is not None:
            lengths = torch.from_numpy(self._lengths)[:, None]
            columns["embedding"] = self._sum_column(self._scores.embedding) / lengths
        fields: dict[str, Any] = {"ids": self._ids, "components": {}, **columns}
        if reasons := self._scores.reasons:  # Those of each clip's highest-scoring frame.
            order = np.lexsort((-self._scores.values.numpy()[self._rows], self._clip_indices))
            fields["reasons"] = [reasons[row] for row in self._rows[order[self._starts]].tolist()]
        return dataclasses.replace(middles, **fields)

    def attach_frames(self, picks: list[Pick]) -> list[Pick]:
        """Return `picks` of aggregated rows, each with the frames of its clip as its `unit`."""
        index_by_id = {clip_id: index for index, clip_id in enumerate(self._ids)}

        def get_unit(index: int) -> QueryUnit:
            rows = self._rows[self._starts[index] :][: self._lengths[index]].tolist()
            return QueryUnit(self._ids[index], tuple(self._scores.ids[row] for row in rows))

        return [dataclasses.replace(pick, clip=get_unit(index_by_id[pick.id])) for pick in picks]

    def _sum_column(self, column: Tensor) -> Tensor:
        dtype = torch.promote_types(column.dtype, torch.float32)
        sums = torch.zeros(len(self._starts), *column.shape[1:], dtype=dtype)
        return sums.index_add_(
            0, torch.from_numpy(self._clip_indices), column[self._rows].to(dtype)
        )


def _find_run_starts(drives: DriveTable, order: RowIndices) -> BoolArray:
    """Return whether each row of `order` starts a drive or follows a gap in time."""
    is_start: BoolArray = np.diff(drives.drive_indices[order], prepend=-1) != 0
    if drives.times is not None:
        intervals = np.where(is_start, 0, np.diff(drives.times[order], prepend=np.nan))
        is_positive, drive_indices = intervals > 0, drives.drive_indices[order]
        positive_intervals, positive_drives = intervals[is_positive], drive_indices[is_positive]
        ordered = positive_intervals[np.lexsort((positive_intervals, positive_drives))]
        counts = np.bincount(positive_drives, minlength=drives.drive_count)
        middles = counts.cumsum() - counts + (counts - 1) // 2
        medians = np.append(ordered, np.nan)[middles]  # Unused for a drive with no such interval.
        is_start |= is_positive & (intervals > _MAX_INTERVAL_RATIO * medians[drive_indices])
    return is_start
