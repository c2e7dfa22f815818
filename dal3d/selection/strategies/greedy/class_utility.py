"""The utility of a frame's objects, each weighted by its uncertainty and the rarity of its class.

Objects are weighted before they are summed, so an uncertain tram has the same utility among ten
confident cars as alone. In semantic segmentation, the objects are pixels.
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from dal3d.scoring import Scores
from dal3d.selection.drive_distances import DriveTable
from dal3d.selection.numerics import FloatArray, RowIndices, subsample_evenly, to_float_array
from dal3d.selection.state import Basket
from dal3d.selection.strategies.ranking import compute_non_negative_scores

_REFERENCE_QUANTILE = 0.99  # Per-object scores are divided by this quantile of them.
_UNCERTAINTY_OFFSET = 0.01  # On that scale; a confident prediction can still be wrong.
_UNDETECTED_FRACTION = 0.01  # Of the mean object counts, assumed undetected in every frame.
_EPSILON = 1e-30


class ClassUtility:
    """The sum over classes of objects * score ** uncertainty * rarity ** balance * d ** variety.

    Rarity is the increase per object in log(labelled and picked objects of the class), so doubling
    any class has equal utility. d is 1 / (1 + those objects from the frame's drive, in units of a
    typical frame), since a drive shows the same objects repeatedly.
    """

    @classmethod
    def from_basket(
        cls, basket: Basket, drives: DriveTable, uncertainty: float, balance: float, variety: float
    ) -> Self | None:
        """Build the utility, or return None if no candidate of `basket` has a predicted object."""
        field = "histogram" if basket.scores.box_histogram is None else "box_histogram"
        if getattr(basket.scores, field) is None:
            return None
        counts = _get_class_table(basket.scores, field)
        if not counts.any(1)[basket.is_candidate].any():
            return None
        labelled_counts = counts[:0]
        if len(basket.labelled) and (balance or variety):
            column = getattr(basket.labelled, field)
            if column is None or column.shape[1] != counts.shape[1]:
                raise ValueError(
                    f"labelled must have a {field} of {counts.shape[1]} classes like the pool; "
                    "score both with the same model and options"
                )
            labelled_counts = _get_class_table(basket.labelled, field)
        return cls(basket, drives, counts, labelled_counts, uncertainty, balance, variety)

    def __init__(
        self,
        basket: Basket,
        drives: DriveTable,
        counts: FloatArray,
        labelled_counts: FloatArray,
        uncertainty: float,
        balance: float,
        variety: float,
    ) -> None:
        self._counts, self._drive_indices = counts, drives.drive_indices
        self._uncertainty, self._balance = uncertainty, balance
        self._variety = variety if drives.drive_count > 1 else 0
        classes = range(counts.shape[1])
        self._names = basket.class_names if len(basket.class_names) == len(classes) else classes
        self._totals = _compute_score_sums(basket) if uncertainty else np.zeros(len(counts))
        self._class_weights = counts
        if basket.scores.class_scores is not None:
            self._class_weights = _get_class_table(basket.scores, "class_scores")

        is_candidate = basket.is_candidate
        sums = counts.sum(0, np.float64, where=is_candidate[:, None])
        square_sums = np.einsum("nc,nc,n->c", counts, counts, is_candidate.astype(counts.dtype))
        mean_counts = sums / is_candidate.sum()
        self._undetected_counts = _UNDETECTED_FRACTION * mean_counts + _EPSILON
        # The size-biased mean, so that frames without the class do not lower it.
        self._typical_counts = square_sums / (sums + _EPSILON) + self._undetected_counts
        # The prior is one labelled frame with equal class counts.
        self._acquired_counts = labelled_counts.sum(0, np.float64) + mean_counts.mean()
        self._acquired_by_drive = np.zeros((drives.drive_count, len(mean_counts)))
        labelled_drives = self._drive_indices[len(counts) :][: len(labelled_counts)]
        np.add.at(self._acquired_by_drive, labelled_drives, labelled_counts)

        rows = np.flatnonzero(is_candidate & (self._totals > 0) & counts.any(1))
        rows = subsample_evenly(rows, 16384)
        is_present = counts[rows] >= min(0.5, counts[rows].max(initial=0))
        object_scores = self._compute_class_scores(rows)[is_present] / counts[rows][is_present]
        object_scores = object_scores[object_scores > 0]
        self._reference_score = (
            float(np.quantile(object_scores, _REFERENCE_QUANTILE))
            if len(object_scores)
            else self._totals.max() or 1.0
        )

    def compute_values(self, rows: RowIndices) -> FloatArray:
        """Return the current utility of each of `rows`."""
        total: FloatArray = self._compute_class_utilities(rows).sum(1)
        return total

    def record_pick(self, row: int) -> str:
        """Count the objects of `row` as acquired, and return the reason's clause."""
        counts = self._counts[row]
        best_class = int(self._compute_class_utilities(np.array([row]))[0].argmax())
        increase = counts[best_class] / self._acquired_counts[best_class]
        self._acquired_counts += counts
        self._acquired_by_drive[self._drive_indices[row]] += counts
        if not counts.any():
            return "no objects predicted"
        effect = f"raises by {increase:.1%}" if increase < 1 else "at least doubles"
        return f"highest utility for class {self._names[best_class]}, whose label count it {effect}"

    def _compute_class_scores(self, rows: RowIndices) -> FloatArray:
        """Return [R, C]: the total score of each of `rows`, split among the classes."""
        weights = self._class_weights[rows] + self._undetected_counts * _EPSILON
        scores: FloatArray = weights * (self._totals[rows] / weights.sum(1))[:, None]
        return scores

    def _compute_class_utilities(self, rows: RowIndices) -> FloatArray:
        scores = self._compute_class_scores(rows) / self._reference_score
        # A score too high for the predicted objects is attributed to undetected objects.
        objects = np.maximum(self._counts[rows], scores) + self._undetected_counts
        utility: FloatArray = (
            objects * (scores / objects + _UNCERTAINTY_OFFSET) ** self._uncertainty
        )
        if self._balance:
            utility *= (np.log1p(objects / self._acquired_counts) / objects) ** self._balance
        if self._variety:
            acquired = self._acquired_by_drive[self._drive_indices[rows]] / self._typical_counts
            utility /= (1 + acquired) ** self._variety
        return utility


def _compute_score_sums(basket: Basket) -> FloatArray:
    """Return the scores of `basket` as sums, because confident objects dilute a mean."""
    scores, totals = basket.scores, compute_non_negative_scores(basket)
    if scores.settings.get("aggregate") == "mean" and scores.histogram is not None:
        totals *= np.nan_to_num(to_float_array(scores.histogram.sum(1)))
    return totals


def _get_class_table(scores: Scores, field: str) -> FloatArray:
    """Return `field` of `scores` as [N, C], with negative and non-finite values set to 0."""
    column: Tensor = getattr(scores, field).detach().cpu()
    column = column if column.dtype == torch.float64 else column.float()
    low, high = column.aminmax() if column.numel() else (0, 0)
    if not 0 <= low <= high < np.inf:  # The check avoids a copy of valid data.
        column = column.nan_to_num(0, 0, 0).clamp_(min=0)
    table: FloatArray = column.numpy()
    return table
