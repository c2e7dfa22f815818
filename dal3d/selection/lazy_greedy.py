"""Lazy greedy selection, which re-evaluates only the frames that can still have the highest gain.

A frame's gain never increases as others are picked, so its last computed gain is an upper bound.
Selection recurses into the frames with the highest bounds, for as long as their best gain exceeds
every bound outside, down to a group that is small enough to re-evaluate after every pick. The picks
equal those of a full re-evaluation after every pick.
"""

import math
from collections.abc import Callable

import numpy as np

from dal3d.selection.numerics import FloatArray, RowIndices
from dal3d.selection.state import Basket

_LEAF_SIZE = 1024
_REDUCTION_FACTOR = 8
_CHUNK_SIZE = 16384


def fill_greedily(
    basket: Basket,
    compute_gains: Callable[[RowIndices], FloatArray],
    record_pick: Callable[[int], str],
) -> None:
    """Pick the frame with the highest gain until `basket` is full.

    `compute_gains(rows)` returns the current gains, all above -inf. `record_pick(row)` updates
    them for a pick, and returns its reason.
    """
    bounds = np.full(len(basket.values), -math.inf)

    def select_among(rows: RowIndices, min_gain: float) -> None:
        while not basket.is_full:
            rows = rows[basket.is_candidate[rows] & (bounds[rows] >= min_gain)]
            if not len(rows):
                return
            if len(rows) <= _LEAF_SIZE:
                bounds[rows] = compute_gains(rows)
                best_row = int(rows[bounds[rows].argmax()])
                if bounds[best_row] >= min_gain:
                    basket.take(best_row, record_pick(best_row))
            else:
                group_size = max(_LEAF_SIZE, len(rows) // _REDUCTION_FACTOR)
                order = np.argpartition(-bounds[rows], group_size)
                select_among(np.sort(rows[order[:group_size]]), bounds[rows[order[group_size]]])

    candidate_rows = basket.candidate_rows
    for start in range(0, len(candidate_rows), _CHUNK_SIZE):
        chunk = candidate_rows[start : start + _CHUNK_SIZE]
        bounds[chunk] = compute_gains(chunk)
    select_among(candidate_rows, -math.inf)
