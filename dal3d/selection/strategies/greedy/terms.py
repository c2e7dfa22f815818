"""The factors of the greedy selector's gain. A builder returns None if its inputs are missing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from dal3d.selection.drive_distances import DriveDistances, DriveTable
from dal3d.selection.nearest_centre import NearestCentreIndex
from dal3d.selection.numerics import FloatArray, RowIndices, format_magnitude, to_float_array
from dal3d.selection.state import Basket
from dal3d.selection.strategies.greedy.class_utility import ClassUtility
from dal3d.selection.strategies.ranking import compute_non_negative_scores

# Added to a term that is scaled to about 1, so that a zero does not cancel the other terms.
_TERM_OFFSET = 0.01
_NOVELTY_OFFSET = 1e-6  # Smaller, so that a duplicate comes last whatever its score.
_SAMPLE_QUANTILE = 0.9
_MIN_SAMPLE_SIZE = 8  # For a median distance between embeddings.
_DEFAULT_FRAME_INTERVAL = 0.1  # In seconds, if no drive has times: most LiDARs scan at 10 Hz.


@dataclass(frozen=True)
class GainTerm:
    """One factor of the gain.

    Attributes:
        compute_values: Maps rows to positive values, which no pick increases.
        record_pick: Updates the term for a picked row, and returns its clause of the reason.
    """

    compute_values: Callable[[RowIndices], FloatArray]
    record_pick: Callable[[int], str]


def build_utility_term(
    basket: Basket, drives: DriveTable, uncertainty: float, balance: float, variety: float
) -> GainTerm | None:
    """Build the `ClassUtility` term, or use the scores alone if `basket` predicts no classes."""
    utility = None
    if uncertainty or balance or variety:
        utility = ClassUtility.from_basket(basket, drives, uncertainty, balance, variety)
    if not uncertainty or not (scores := compute_non_negative_scores(basket)).any():
        return GainTerm(utility.compute_values, utility.record_pick) if utility else None
    sorted_scores = np.sort(basket.values[basket.is_candidate])

    def format_rank(row: int) -> str:
        lower_count = sorted_scores.searchsorted(basket.values[row])
        return f"scores above {100 * lower_count // len(sorted_scores)}% of the pool"

    if utility:
        return GainTerm(
            utility.compute_values, lambda row: f"{format_rank(row)}; {utility.record_pick(row)}"
        )
    values = (scores / np.quantile(scores[scores > 0], 0.9) + _TERM_OFFSET) ** uncertainty
    return GainTerm(values.__getitem__, format_rank)


def build_novelty_term(basket: Basket, separates_duplicates: bool) -> GainTerm | None:
    """Build the embedding-distance term. It saturates, so outliers in `basket` gain little.

    The term is 0.5 at the median distance between neighbours in the pool. Among consecutive scans
    that is the distance between near-duplicates, so if `separates_duplicates`, it is taken in a
    random sample as large as the labelled frames and the budget together. Most of that sample may
    still have a near-duplicate in it, so `_SAMPLE_QUANTILE` replaces the median.
    """
    if basket.scores.embedding is None:
        return None
    index = NearestCentreIndex.from_labelled(basket, basket.scores.embedding)
    rows = basket.candidate_rows
    if separates_duplicates:
        final_count = len(basket.labelled) + basket.remaining_budget / basket.costs[rows].mean()
        rows = basket.rng.permutation(rows)[: max(_MIN_SAMPLE_SIZE, int(final_count))]
    squared_spacing = index.estimate_squared_spacing(
        rows, _SAMPLE_QUANTILE if separates_duplicates else 0.5
    )

    def record_pick(row: int) -> str:
        ratio = math.sqrt(index.compute_squared_distances(np.array([row]))[0] / squared_spacing)
        index.add_centre(row)
        if math.isinf(ratio):
            return "no labelled or picked embedding to compare with"
        return f"{format_magnitude(ratio)} times the typical distance from the most similar frame"

    def compute_values(rows: RowIndices) -> FloatArray:
        squared_distances = index.compute_squared_distances(rows)
        return _saturate_distances(squared_distances, squared_spacing, _NOVELTY_OFFSET)

    return GainTerm(compute_values, record_pick)


def build_spacing_term(
    drives: DriveTable, frame_indices: FloatArray | None, seconds: float, metres: float
) -> GainTerm | None:
    """Build the geometric mean of two factors, which are 0.5 at `seconds` and at `metres`.

    Stops and revisits repeat a position, while the traffic around a moving car repeats in time.
    `frame_indices`, from `compute_frame_indices`, replace both factors where they are finite.
    """
    frame_interval = _DEFAULT_FRAME_INTERVAL
    if frame_indices is not None:
        has_times = drives.compute_complete_mask(drives.times)
        frame_interval = drives.compute_mean_step(drives.times, has_times) or frame_interval
    axes = [
        (DriveDistances(drives, np.atleast_2d(coordinates)), midpoint, unit)
        for coordinates, midpoint, unit in (
            (drives.times, seconds, "s"),
            (drives.positions, metres, "m"),
            (frame_indices, seconds / frame_interval, "frames"),
        )
        if coordinates is not None
    ]
    if not axes:
        return None

    def compute_values(rows: RowIndices) -> FloatArray:
        factors = [_saturate_distances(axis(rows), midpoint) for axis, midpoint, _ in axes]
        # At most two factors of a frame are finite, and fmin and fmax skip the others.
        values: FloatArray = np.sqrt(reduce(np.fmin, factors) * reduce(np.fmax, factors))
        return np.where(np.isnan(values), 0.5, values)

    def record_pick(row: int) -> str:
        gaps = [(axis(np.array([row]))[0], unit) for axis, _, unit in axes]
        for axis, _, _ in axes:
            axis.add_frame(row)
        if texts := [f"{format_magnitude(gap)} {unit}" for gap, unit in gaps if math.isfinite(gap)]:
            return f"{' and '.join(texts)} from its drive's other picks and labels"
        is_first = any(math.isinf(gap) for gap, _ in gaps)
        return "the first pick of its drive" if is_first else "unknown time and position"

    return GainTerm(compute_values, record_pick)


def build_cost_term(basket: Basket, counts_boxes: bool) -> GainTerm | None:
    """Build the term 1 / cost for `basket`.

    With a budget in frames and `counts_boxes`, a frame costs 1 + boxes / mean boxes.
    """
    costs = basket.costs

    def format_cost(row: int) -> str:
        return f"costs {costs[row]:g}"

    if not basket.is_frame_budget:
        return GainTerm((1 / costs).__getitem__, format_cost)
    if basket.scores.box_count is None or not counts_boxes:
        return None if (costs == 1).all() else GainTerm((1 / costs).__getitem__, format_cost)
    box_counts = to_float_array(basket.scores.box_count).clip(min=0)
    mean_count = box_counts[basket.is_candidate].sum() / costs[basket.is_candidate].sum()
    values = 1 / (costs + box_counts / (mean_count or 1))
    return GainTerm(
        values.__getitem__,
        lambda row: f"{box_counts[row]:g} box{'' if box_counts[row] == 1 else 'es'} predicted",
    )


def _saturate_distances(
    distances: FloatArray, midpoint: float, offset: float = _TERM_OFFSET
) -> FloatArray:
    """Map `distances` of 0, `midpoint` and inf to 0, 0.5 and 1, plus `offset`."""
    return 1 + offset - midpoint / (distances + midpoint)
