"""The default selector of regions: class-balanced coverage of the pool, per unit of cost.

It greedily maximises the sum over strata of weight * log(constant + labelled mass). A region's mass
is the square root of its points, since points in one column largely repeat each other.
"""

import heapq
import math

import numpy as np

from dal3d.common.formatting import format_count
from dal3d.selection.numerics import FloatArray, format_magnitude, validate_number
from dal3d.selection.regions.basket import RegionBasket, get_point_counts
from dal3d.selection.regions.strata import Strata
from dal3d.selection.state import Basket
from dal3d.selection.strategies.ranking import compute_non_negative_scores

_MIN_RELATIVE_SCORE, _MAX_RELATIVE_SCORE = 0.05, 20.0


def select_balanced(
    basket: Basket,
    *,
    balance: float = 0.75,
    uncertainty: float = 0.5,
    region_cost: float | None = None,
    scan_cost: float | None = None,
) -> None:
    """Fill `basket` with the regions that add the most coverage for their cost.

    Args:
        basket: A `RegionBasket`.
        balance: 1 gives each predicted class the same weight, and 0 each point.
        uncertainty: The exponent of a region's mean score in its weight.
        region_cost: Added to each region's cost in the ranking, and not charged to the budget.
            For cost="points" it defaults to the mean region's points, and otherwise to 0.
        scan_cost: Added likewise to the cost of the first region of each scan. It defaults to the
            mean region's cost, with `region_cost`.
    """
    assert isinstance(basket, RegionBasket)
    mean_cost = float(basket.costs.mean())
    if region_cost is None:
        region_cost = mean_cost if basket.cost_unit == "points" else 0.0
    if scan_cost is None:
        scan_cost = mean_cost + region_cost
    options = {"balance": balance, "uncertainty": uncertainty}
    for name, value in (options | {"region_cost": region_cost, "scan_cost": scan_cost}).items():
        validate_number(name, value)

    means = basket.compute_mean_scores()
    relative_scores = compute_non_negative_scores(basket, means)
    relative_scores /= relative_scores[basket.is_candidate].mean() or 1
    score_weights = relative_scores.clip(_MIN_RELATIVE_SCORE, _MAX_RELATIVE_SCORE) ** uncertainty
    strata = Strata.from_basket(basket, score_weights, balance)
    points = get_point_counts(basket.scores)
    masses = np.sqrt(points)
    # Within a stratum the score matters less than between strata: the highest are outliers.
    values = masses * np.sqrt(score_weights)
    queues = _StratumQueues(basket, strata, values, basket.costs + region_cost, scan_cost)
    mean_points = float(points.mean())  # Each stratum starts with the mass of one such region.
    labelled_masses = (mean_points + strata.labelled_points) / math.sqrt(mean_points)
    while not basket.is_full:
        gains = queues.upper_bounds * strata.weights / labelled_masses
        if (row := queues.pop_if_best(stratum := int(gains.argmax()))) is not None:
            basket.take(row, _format_reason(basket, strata, row, points[row], means[row]))
            labelled_masses[stratum] += masses[row]


class _StratumQueues:
    """The candidates of each stratum by `values` per cost, which falls when their scan is opened.

    upper_bounds: [K], at least the best ratio in each stratum; negative once it has no candidate.
    """

    def __init__(
        self,
        basket: RegionBasket,
        strata: Strata,
        values: FloatArray,
        costs: FloatArray,
        scan_cost: float,
    ) -> None:
        self._basket, self._stratum_indices = basket, strata.indices
        self._frame_indices = basket.regions.frame_indices.numpy()
        self._is_open = np.zeros(len(basket.regions.frame_ids), bool)
        self._open_ratios, self._closed_ratios = values / costs, values / (costs + scan_cost)
        stratum_count, rows = len(strata.weights), basket.candidate_rows
        # The rows of closed scans are in sorted arrays. Those of open scans are in heaps, as ranks.
        rows = rows[np.lexsort((-self._closed_ratios[rows], strata.indices[rows]))]
        starts = strata.indices[rows].searchsorted(np.arange(1, stratum_count))
        self._closed_rows = np.split(rows, starts)
        self._row_by_rank = rows[np.argsort(-self._open_ratios[rows], kind="stable")]
        self._heaps: list[list[int]] = [[] for _ in range(stratum_count)]
        self._ranks_by_frame: list[np.typing.NDArray[np.int64]] = np.split(
            np.argsort(self._frame_indices[self._row_by_rank], kind="stable"),
            np.bincount(self._frame_indices[rows], minlength=len(self._is_open)).cumsum()[:-1],
        )
        self.upper_bounds = np.full(stratum_count, self._open_ratios[rows].max())

    def pop_if_best(self, stratum: int) -> int | None:
        """Return the best row of `stratum` if it attains its upper bound; else lower that bound."""
        ratio, row = max(self._peek_open(stratum), self._peek_closed(stratum))
        if ratio < self.upper_bounds[stratum]:
            self.upper_bounds[stratum] = ratio
            return None
        if not self._is_open[frame_index := self._frame_indices[row]]:
            self._open_scan(frame_index)
        return row

    def _open_scan(self, frame_index: int) -> None:
        self._is_open[frame_index] = True
        ranks = self._ranks_by_frame[frame_index]
        rows = self._row_by_rank[ranks]
        stratum_indices = self._stratum_indices[rows]
        np.maximum.at(self.upper_bounds, stratum_indices, self._open_ratios[rows])
        for stratum, rank in zip(stratum_indices.tolist(), ranks.tolist(), strict=True):
            heapq.heappush(self._heaps[stratum], rank)

    def _peek_open(self, stratum: int) -> tuple[float, int]:
        heap, basket = self._heaps[stratum], self._basket
        while heap:
            row = int(self._row_by_rank[heap[0]])
            if basket.is_candidate[row] and not basket.drop_if_place_taken(row):
                return self._open_ratios[row], row
            heapq.heappop(heap)
        return -1.0, -1

    def _peek_closed(self, stratum: int) -> tuple[float, int]:
        rows, basket = self._closed_rows[stratum], self._basket
        for index, row in enumerate(map(int, rows)):
            is_closed = basket.is_candidate[row] and not self._is_open[self._frame_indices[row]]
            if is_closed and not basket.drop_if_place_taken(row):
                self._closed_rows[stratum] = rows[index:]
                return self._closed_ratios[row], row
        self._closed_rows[stratum] = rows[:0]
        return -1.0, -1


def _format_reason(
    basket: RegionBasket, strata: Strata, row: int, points: float, mean_score: float
) -> str:
    reason = format_count(points, "point")
    reason += f" with a mean score of {format_magnitude(mean_score)}"
    if basket.scores.histogram is None or basket.class_counts is None:
        return f"{reason}; few similar regions are labelled."
    counts = basket.scores.histogram.numpy()[row]
    index = int((counts * strata.class_weights).argmax())
    name = basket.class_names[index] if index < len(basket.class_names) else f"class {index}"
    return (
        f"{reason}; {counts[index] / max(counts.sum(), 1):.0%} predicted as {name}, which has "
        f"{basket.class_counts[index]:,.0f} labelled points."
    )
