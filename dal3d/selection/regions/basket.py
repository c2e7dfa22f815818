"""The state of one selection of regions."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from dal3d.scoring import Scores
from dal3d.selection.numerics import BoolArray, FloatArray, to_float_array
from dal3d.selection.regions.places import PlaceIndex, PlaceTable
from dal3d.selection.state import Basket, Pick, hash_ids


class RegionBasket(Basket):
    """A `Basket` whose rows are regions. It takes no place that is labelled or picked already.

    Attributes:
        regions: `scores.regions`.
        cost_unit: "points" or "regions"; None for user-defined costs.
        class_counts: [C], the labelled points of each class; None if the scores have no classes.
    """

    def __init__(
        self,
        scores: Scores,
        labelled: Scores,
        is_candidate: BoolArray,
        costs: FloatArray,
        cost_unit: str | None,
        budget: float,
        seed: int,
        class_names: Sequence[str],
        class_counts: FloatArray | None,
        distinct_places: bool,
    ) -> None:
        super().__init__(scores, labelled, is_candidate, costs, False, budget, seed, class_names)
        assert scores.regions is not None
        self.regions, self.cost_unit, self.class_counts = scores.regions, cost_unit, class_counts
        self._places, self._taken_places = PlaceTable(scores), None
        if distinct_places and self.regions.size is not None:
            self._taken_places = PlaceIndex(self.regions.size)
            self._taken_places.add(map(PlaceTable(labelled).get_place, range(len(labelled))))

    def drop_if_place_taken(self, row: int) -> bool:
        """Return whether the candidate `row` is at a taken place, and if so remove it."""
        if self._taken_places is None or self._places.get_place(row) not in self._taken_places:
            return False
        self.is_candidate[row] = False
        self._candidate_count -= 1
        return True

    def take(self, row: int, reason: str) -> bool:
        if not self.is_candidate[row] or self.drop_if_place_taken(row):
            return False
        if self._taken_places is not None:
            self._taken_places.add([self._places.get_place(row)])
        return super().take(row, reason)

    def keep_candidates(self, is_kept: BoolArray) -> None:
        """Remove the candidates outside `is_kept` [N]."""
        self.is_candidate &= is_kept
        self._candidate_count = int(self.is_candidate.sum())

    def compute_mean_scores(self) -> FloatArray:
        """Return [N]: each region's score per cell, whichever aggregate `values` has."""
        if self.scores.settings.get("aggregate") != "sum" or self.scores.histogram is None:
            return self.values
        means: FloatArray = self.values / self.scores.histogram.numpy().sum(1).clip(min=1)
        return means

    def _make_pick(self, row: int, reason: str) -> Pick:
        region = self.regions.get_region(row)
        return Pick(
            region.id, float(self.values[row]), float(self.costs[row]), reason, None, region
        )

    def _hash_rows(self) -> npt.NDArray[np.uint64]:
        bits: npt.NDArray[np.uint64] = hash_ids(self.regions.frame_ids)[
            self.regions.frame_indices.numpy()
        ]
        for column in self.regions.cells.numpy().T:
            bits = bits * np.uint64(0x9E3779B97F4A7C15) + column.astype(np.uint64)
        return bits


def get_point_counts(scores: Scores) -> FloatArray:
    """Return [N]: the points of each region in `scores`; else its scored cells, or 1."""
    if scores.point_counts is not None:
        return to_float_array(scores.point_counts)
    if scores.histogram is None:
        return np.ones(len(scores))
    counts: FloatArray = scores.histogram.numpy().sum(1, np.float64)
    return counts
