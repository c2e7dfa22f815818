"""Accumulate a rank's results without synchronising the device after every batch."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dal3d.scoring.frame_ids import FrameId
from dal3d.scoring.results.batch_scores import BatchScores, FinishFunction
from dal3d.scoring.results.resume import ResumeDirectory
from dal3d.scoring.results.scores import Scores, concatenate_columns, merge_scores

_FETCH_INTERVAL_SECONDS = 0.5
_MAX_SAVE_INTERVAL_SECONDS = 60.0
_MAX_DEFERRED_BYTES = 1 << 19  # More would leave the CPU cache before they are finished.


class FrameError(ValueError):
    """A frame could not be scored.

    Attributes:
        frame: The frame's id.
        reason: The cause, without the id.
        scores: The frames that were finished.
    """

    frame: FrameId
    reason: str
    scores: Scores


class ScoreAccumulator:
    """Buffers batch results on the device, and periodically saves them to `directory`."""

    def __init__(
        self,
        ids: Sequence[FrameId] | None,
        directory: ResumeDirectory | None,
        *,
        region_size: float | None,
        skip_errors: bool,
    ) -> None:
        self._region_size = region_size
        self.frame_count = 0
        self.skip_errors = skip_errors
        self.input_digests: dict[int, int] = {}  # By position, of the frames loaded so far.
        self.reused_positions: list[int] = []  # Frames whose stored scores are still valid.
        self.settings: dict[str, Any] = {}  # Those that are known only once a batch is scored.
        self._pool_ids, self._directory = ids, directory
        self._clear_pending()
        self._deferred_columns: list[dict[str, Tensor]] = []  # They await `_finish`.
        self._deferred_bytes = 0
        self._finish: FinishFunction | None = None
        self._plan_names: dict[str, None] = {}  # An ordered set.
        self._parts: list[Scores] = []
        self._saved_part_count = 0
        self._failed: dict[FrameId, str] = {}
        self._started_at = self._fetched_at = self._saved_at = time.monotonic()

    def _clear_pending(self) -> None:
        self._pending_columns: list[dict[str, Tensor]] = []
        self._pending_regions: list[dict[str, Tensor]] = []
        self._pending_positions: list[int] = []
        self._pending_ids: list[FrameId] = []
        self._pending_maps: list[Tensor] = []

    def get_ids(self, positions: list[int]) -> list[FrameId]:
        """Return the ids of the frames at the sorted `positions`."""
        if self._pool_ids is None:
            return list(positions)
        if positions and positions[-1] >= len(self._pool_ids):
            raise ValueError(f"ids has {len(self._pool_ids)} names, but the pool has more frames")
        return [self._pool_ids[position] for position in positions]

    def add_batch(
        self, positions: list[int], ids: list[FrameId], batch: BatchScores, plan_name: str
    ) -> None:
        """Buffer the results of the frames at `positions` until `fetch_results`."""
        columns, maps, regions, finish = batch
        if finish is not self._finish or self._deferred_bytes >= _MAX_DEFERRED_BYTES:
            self._finish_deferred()
            self._finish = finish
        if regions is not None:
            regions["frame_indices"] += len(self._pending_positions)
            self._pending_regions.append(regions)
        if finish:
            self._deferred_bytes += sum(column.nbytes for column in columns.values())
        (self._deferred_columns if finish else self._pending_columns).append(columns)
        self._pending_positions += positions
        self._pending_ids += ids
        self._pending_maps += maps
        self._plan_names[plan_name] = None
        self.frame_count += len(positions)

    def _finish_deferred(self) -> None:
        if self._finish and self._deferred_columns:
            self._pending_columns.append(self._finish(concatenate_columns(self._deferred_columns)))
            self._deferred_columns, self._deferred_bytes = [], 0

    def record_failure(self, frame_id: FrameId, reason: str, details: str = "") -> None:
        """Record `reason` for `frame_id` if errors are skipped; else raise `FrameError`."""
        reason = reason.rstrip(".")
        if self.skip_errors:
            self._failed[frame_id] = reason
            return
        error = FrameError(
            f"frame {frame_id!r}: {reason}. Pass on_error='skip' to continue without it"
        )
        error.frame, error.reason = frame_id, reason
        if details:
            error.add_note(details)
        raise error

    def is_fetch_due(self) -> bool:
        return time.monotonic() - self._fetched_at > _FETCH_INTERVAL_SECONDS

    def fetch_results(self) -> None:
        """Copy the pending results to the host, and fail frames whose scores are not finite."""
        self._fetched_at = time.monotonic()
        self._finish_deferred()
        if not self._pending_columns:
            return
        columns = _fetch_columns(self._pending_columns)
        columns["positions"] = torch.from_numpy(np.fromiter(self._pending_positions, np.int64))
        ids, maps, regions = self._pending_ids, self._pending_maps, self._pending_regions
        digests = None
        if self._directory:
            digests = [self.input_digests.pop(p, None) for p in self._pending_positions]
        self._clear_pending()
        part = Scores.from_columns(
            ids,
            columns,
            maps=maps or None,
            input_digests=digests,
            settings=self.settings,
            plan="; ".join(self._plan_names),
        )
        is_finite = torch.stack(list(part.components.values())).isfinite().all(0)
        if regions:
            columns = _fetch_columns(regions)
            if "histogram" in columns:
                columns["histogram"] = _narrow_counts(columns["histogram"])
            part = part.attach_regions(columns, self._region_size)
        if is_finite.any():
            self._parts.append(part.take_frames(is_finite.nonzero()[:, 0]))
        for row in (~is_finite).nonzero()[:, 0].tolist():
            self.record_failure(ids[row], "the model's output is not finite")

    def save_results(self, *, force: bool = False) -> None:
        """Write fetched results to the directory if `force` is set or the save interval is over.

        The interval grows with the elapsed time, to limit the number of files.
        """
        if not self._directory:
            return
        now = time.monotonic()
        interval = min((now - self._started_at) / 50, _MAX_SAVE_INTERVAL_SECONDS)
        unsaved_parts = self._parts[self._saved_part_count :]
        if unsaved_parts and (force or now - self._saved_at > interval):
            self._directory.save_part(merge_scores(unsaved_parts))
            self._saved_part_count, self._saved_at = len(self._parts), now

    def get_scores(self) -> Scores:
        """Return the fetched results and the skipped frames."""
        scores = merge_scores(self._parts)
        self._parts, self._saved_part_count = [scores], 1  # Frees the parts' memory.
        return dataclasses.replace(scores, failed=self._failed)


def _fetch_columns(tables: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    columns = {name: column.cpu() for name, column in concatenate_columns(tables).items()}
    # Several components are combined once the pool is complete.
    columns["values"] = next(c for name, c in columns.items() if name.startswith("components/"))
    return columns


def _narrow_counts(counts: Tensor) -> Tensor:
    """Convert `counts` to int16 if they fit. Concatenation promotes all parts to the widest."""
    return counts.short() if not counts.numel() or counts.max() < 1 << 15 else counts


def format_placeholder_id(position: int) -> str:
    """Name an unreadable frame whose id is unknown. The bare `position` may be another's id."""
    return f"position {position}"


def restore_position_ids(scores: Scores) -> Scores:
    """Replace placeholder ids in `scores.failed` with positions, if all other ids are positions."""
    frames = scores.get_frame_scores()
    if not scores.failed or frames.positions is None or frames.ids != frames.positions.tolist():
        return scores
    failed: dict[FrameId, str] = {}
    for frame_id, reason in scores.failed.items():
        suffix = str(frame_id).rpartition(" ")[2]
        is_placeholder = suffix.isdecimal() and frame_id == format_placeholder_id(int(suffix))
        is_replaceable = is_placeholder and int(suffix) not in scores.failed
        failed[int(suffix) if is_replaceable else frame_id] = reason
    return dataclasses.replace(scores, failed=failed)
