"""The order of scans as a substitute for their times."""

import math

import numpy as np
from torch import Tensor

from dal3d.selection.drive_distances import DriveTable
from dal3d.selection.numerics import FloatArray, RowIndices, subsample_evenly, to_float_array
from dal3d.selection.state import Basket, has_positional_ids

_MIN_PAIR_COUNT = 16
_MAX_PAIR_COUNT = 1024
# In recording order, the median squared embedding distance between consecutive frames is at most
# this fraction of that between random frames. In a shuffled pool the two are equal.
_MAX_DISTANCE_RATIO = 0.5


def compute_frame_indices(basket: Basket, drives: DriveTable) -> FloatArray | None:
    """Return [N + L] indices in recording order, for the drives with neither times nor poses.

    Other frames get NaN. Returns None if there is no such drive, or if the pool's order is not
    that of a recording. The embeddings show this; without them, a named drive implies it.
    """
    has_metadata = np.zeros(len(drives.drive_indices), bool)
    for values in drives.times, drives.positions:
        if values is not None:
            has_metadata |= np.isfinite(np.atleast_2d(values)).all(0)
    uses_order = (np.bincount(drives.drive_indices, has_metadata) == 0)[drives.drive_indices]
    rows, scores = np.flatnonzero(uses_order[: drives.pool_size]), basket.scores
    if not len(rows) or not (scores.drives or scores.embedding is not None):
        return None
    rows = rows[drives.ranks[rows].argsort()]
    if scores.embedding is not None and not _is_recording_order(scores.embedding, rows):
        return None
    if has_positional_ids(basket.labelled):
        # Positions in another pool say nothing about the order in this one.
        excluded_ids = {scores.ids[row] for row in np.flatnonzero(~basket.is_candidate).tolist()}
        is_in_pool = [frame_id in excluded_ids for frame_id in basket.labelled.ids]
        uses_order[drives.pool_size :] &= np.array(is_in_pool, bool)
    return np.where(uses_order, drives.ranks, math.nan)


def _is_recording_order(embedding: Tensor, rows: RowIndices) -> bool:
    """Return whether consecutive `rows` of `embedding` [N, D] are closer than random ones."""
    indices = subsample_evenly(np.arange(len(rows) - 1), _MAX_PAIR_COUNT)
    first, second = (to_float_array(embedding[rows[indices + offset]]) for offset in (0, 1))
    is_finite = np.isfinite(first).all(1) & np.isfinite(second).all(1)
    first, second = first[is_finite], second[is_finite]
    if len(first) < _MIN_PAIR_COUNT:
        return False
    consecutive_distance, random_distance = (
        np.median(np.square(first - other).sum(1))
        for other in (second, np.random.default_rng(0).permutation(second))
    )
    return bool(consecutive_distance <= _MAX_DISTANCE_RATIO * random_distance)
