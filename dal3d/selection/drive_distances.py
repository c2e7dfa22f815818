"""Each frame's distance to the labelled and picked frames of its own drive."""

import math
from functools import cached_property

import numpy as np

from dal3d.scoring import Scores
from dal3d.selection.numerics import BoolArray, FloatArray, RowIndices, to_float_array

_BLOCK_SIZE = 1024
_MAX_SHORT_DRIVE_SIZE = 8 * _BLOCK_SIZE
_MIN_TREE_SIZE = 256  # Labelled frames in a long drive.


class DriveTable:
    """The drives, times and positions of the N pool frames, followed by the L labelled frames.

    Attributes:
        drive_indices: [N + L], below `drive_count`. Frames without a drive form one drive.
        times: [N + L] in seconds, or None if no frame has a time.
        positions: [3, N + L] in metres, or None if no frame has a pose.
    """

    def __init__(self, pool: Scores, labelled: Scores) -> None:
        self._pool, self._labelled = parts = pool, labelled
        self.pool_size = len(pool)
        names = [drive for part in parts for drive in part.drives or [""] * len(part)]
        index_by_name = {name: index for index, name in enumerate(dict.fromkeys(names))}
        self.drive_count = len(index_by_name)
        self.drive_indices = np.fromiter(
            map(index_by_name.__getitem__, names), np.int64, len(names)
        )
        times = np.concatenate([_get_times(part) for part in parts])
        positions = np.concatenate([_get_positions(part) for part in parts], axis=1)
        self._discard_constant_positions(positions)
        self.times = times if np.isfinite(times).any() else None
        self.positions = positions if np.isfinite(positions).any() else None

    def _discard_constant_positions(self, positions: FloatArray) -> None:
        """Set `positions` [3, N + L] to NaN in each drive whose frames all have the same one.

        Such poses are placeholders, or a fixed sensor's; either way only time separates frames.
        """
        first_rows = np.unique(self.drive_indices, return_index=True)[1]
        has_moved = (positions != positions[:, first_rows[self.drive_indices]]).any(0)
        is_constant = np.bincount(self.drive_indices, has_moved) == 0
        is_constant &= np.bincount(self.drive_indices) > 1
        positions[:, is_constant[self.drive_indices]] = math.nan

    def compute_complete_mask(self, values: FloatArray | None) -> BoolArray:
        """Return [N + L]: whether `values` (times or positions) are finite in the whole drive."""
        if values is None:
            return np.zeros(len(self.drive_indices), bool)
        is_missing = ~np.isfinite(np.atleast_2d(values)).all(0)
        mask: BoolArray = (np.bincount(self.drive_indices, is_missing) == 0)[self.drive_indices]
        return mask

    def compute_mean_step(self, values: FloatArray | None, mask: BoolArray) -> float | None:
        """Return the mean change of `values` (times or positions) from one frame to the next.

        Only the frames in `mask` [N + L] count. Returns None if their values never change.
        """
        if values is None or not mask.any():
            return None
        rows = np.unique(self.ranks, return_index=True)[1]
        rows = rows[mask[rows]]
        steps = np.linalg.norm(np.diff(np.atleast_2d(values)[:, rows]), axis=0)
        steps = steps[(np.diff(self.drive_indices[rows]) == 0) & np.isfinite(steps)]
        return float(steps.mean()) if steps.any() else None

    @cached_property
    def ranks(self) -> RowIndices:
        """[N + L] ranks by drive, then time. A labelled frame shares its pool row's rank.

        A drive without times uses pool order, or id order if it has labelled frames that are
        not in the pool.
        """
        drives, ids = self.drive_indices, [*self._pool.ids, *self._labelled.ids]
        canonical_rows = np.arange(len(drives))
        labelled_rows = {name: row for row, name in enumerate(self._labelled.ids, self.pool_size)}
        for row, frame_id in enumerate(self._pool.ids if labelled_rows else ()):
            if frame_id in labelled_rows and drives[labelled_rows[frame_id]] == drives[row]:
                canonical_rows[labelled_rows[frame_id]] = row
        has_times, keys = self.compute_complete_mask(self.times), canonical_rows.astype(np.float64)
        rows = np.flatnonzero(
            ~has_times & np.isin(drives, drives[canonical_rows >= self.pool_size])
        )
        if len(rows):
            id_strings = np.array([str(ids[row]) for row in rows.tolist()])
            id_order = np.lexsort((id_strings, np.strings.str_len(id_strings)))
            keys[rows[id_order]] = np.arange(len(rows))
        if self.times is not None:
            keys[has_times] = self.times[has_times]
        order, ranks = np.lexsort((canonical_rows, keys, drives)), np.empty_like(canonical_rows)
        ranks[order] = (np.diff(canonical_rows[order], prepend=-1) != 0).cumsum()
        return ranks


class DriveDistances:
    """Distances over `coordinates` [D, N + L] to the drive's nearest labelled or added frame.

    A distance is inf while the drive has no such frame, and NaN if a coordinate is NaN. In a long
    drive, an update skips each block whose bounding box is farther than its largest distance.
    """

    def __init__(self, drives: DriveTable, coordinates: FloatArray) -> None:
        self._drive_indices, self._coordinates = drives.drive_indices, coordinates
        order = np.argsort(drives.drive_indices[: drives.pool_size], kind="stable")
        self._drive_starts = np.searchsorted(
            drives.drive_indices[order], np.arange(drives.drive_count + 1)
        )
        self._is_finite = np.isfinite(coordinates).all(0)
        self._sorted = np.ascontiguousarray(coordinates[:, order])
        self._squared_distances = np.where(self._is_finite[order], math.inf, math.nan)
        self._sorted_indices = np.empty_like(order)
        self._sorted_indices[order] = np.arange(len(order))
        block_starts = np.arange(0, len(order), _BLOCK_SIZE)
        self._block_min = np.fmin.reduceat(self._sorted, block_starts, 1)
        self._block_max = np.fmax.reduceat(self._sorted, block_starts, 1)
        rows = drives.pool_size + np.flatnonzero(self._is_finite[drives.pool_size :])
        labelled_drives = drives.drive_indices[rows]
        uses_tree = np.bincount(labelled_drives, minlength=drives.drive_count) >= _MIN_TREE_SIZE
        uses_tree &= np.diff(self._drive_starts) > _MAX_SHORT_DRIVE_SIZE
        for drive in np.flatnonzero(uses_tree).tolist():
            self._add_frames_by_tree(drive, rows[labelled_drives == drive])
        self._block_bounds = np.fmax.reduceat(self._squared_distances, block_starts)
        # A random order lowers all block bounds early, and does not affect the result.
        for row in np.random.default_rng(0).permutation(rows[~uses_tree[labelled_drives]]):
            self.add_frame(row)

    def __call__(self, rows: RowIndices) -> FloatArray:
        return np.sqrt(self._squared_distances[self._sorted_indices[rows]])

    def add_frame(self, row: int) -> None:
        """Update the distances in the drive of `row` for a pick of that frame."""
        if not self._is_finite[row]:
            return
        start, end = self._drive_starts[self._drive_indices[row] :][:2]
        point = self._coordinates[:, row, None]
        if end - start <= _MAX_SHORT_DRIVE_SIZE:
            return self._update_span(slice(start, end), point)
        blocks = slice(start // _BLOCK_SIZE, (end - 1) // _BLOCK_SIZE + 1)
        offsets = point - point.clip(self._block_min[:, blocks], self._block_max[:, blocks])
        is_affected = (offsets**2).sum(0) < self._block_bounds[blocks]
        for block in blocks.start + np.flatnonzero(is_affected):
            first, last = block * _BLOCK_SIZE, (block + 1) * _BLOCK_SIZE
            self._update_span(slice(max(start, first), min(end, last)), point)
            self._block_bounds[block] = np.fmax.reduce(self._squared_distances[first:last])

    def _add_frames_by_tree(self, drive: int, rows: RowIndices) -> None:
        """Do what `add_frame` does for each of `rows`. If adjacent, each affects every block."""
        from scipy.spatial import KDTree

        span, points = slice(*self._drive_starts[drive : drive + 2]), self._coordinates[:, rows]
        _, nearest = KDTree(points.T).query(
            np.nan_to_num(self._sorted[:, span].T, posinf=0, neginf=0)
        )
        self._update_span(span, points[:, nearest])

    def _update_span(self, span: slice, point: FloatArray) -> None:
        offsets, squared = self._sorted[:, span] - point, self._squared_distances[span]
        np.minimum(squared, np.einsum("dn,dn->n", offsets, offsets), out=squared)


def _get_times(scores: Scores) -> FloatArray:
    return np.full(len(scores), math.nan) if scores.times is None else to_float_array(scores.times)


def _get_positions(scores: Scores) -> FloatArray:
    if scores.poses is None:
        return np.broadcast_to(math.nan, (3, len(scores)))
    return to_float_array(scores.poses)[:, :3, 3].T
