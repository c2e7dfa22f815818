"""Strata: clusters of regions with similar classes, embeddings and ranges, and their weights."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from dal3d.scoring import Scores
from dal3d.selection.numerics import FloatArray, RowIndices, subsample_evenly
from dal3d.selection.regions.basket import RegionBasket, get_point_counts
from dal3d.selection.regions.clusters import Features, assign_clusters, iter_chunks

_STRATUM_COUNT = 200
# Added to each class's share of the pool, so that a few mispredicted points do not dominate.
_MIN_CLASS_SHARE = 1e-3
# The scales of the features, relative to an embedding with a total variance of 1.
_CLASS_SCALE, _LOG_RANGE_SCALE = 0.75, 0.5


@dataclass(frozen=True)
class Strata:
    """A partition of N regions into K strata.

    Attributes:
        indices: [N], each region's stratum.
        weights: [K], the sum of its points' class weights and scores.
        labelled_points: [K], the labelled points of each class, divided as its predicted ones are.
        class_weights: [C], which fall with a class's share of the pool.
    """

    indices: npt.NDArray[np.int32]
    weights: FloatArray
    labelled_points: FloatArray
    class_weights: FloatArray

    @classmethod
    def from_basket(cls, basket: RegionBasket, score_weights: FloatArray, balance: float) -> Self:
        """Cluster the regions of `basket`; a class's points weigh its share to the -`balance`.

        `score_weights` [N] multiply the weights of each region's points.
        """
        scores, points = basket.scores, get_point_counts(basket.scores)
        class_points = count_predicted_points(scores)
        class_weights = (class_points / max(class_points.sum(), 1) + _MIN_CLASS_SHARE) ** -balance
        weight_vector = torch.from_numpy(class_weights).float()
        chunks = list(iter_chunks(len(scores)))
        mean_weights = torch.cat([_get_shares(scores, chunk) @ weight_vector for chunk in chunks])
        row_weights = points * score_weights * mean_weights.numpy().clip(min=class_weights.min())
        get_features = _FeatureBuilder(scores, weight_vector)
        indices = assign_clusters(get_features, row_weights, _STRATUM_COUNT, basket.rng)
        labelled_points = np.zeros(len(scores))
        if basket.class_counts is not None:
            fractions = torch.from_numpy(basket.class_counts / class_points.clip(min=1)).float()
            for chunk in chunks:
                labelled_points[chunk] = _get_shares(scores, chunk).mv(fractions).numpy()
        weights, labelled_points = (
            np.bincount(indices, column, _STRATUM_COUNT).astype(np.float64)
            for column in (row_weights, labelled_points * points)
        )
        return cls(indices, weights / weights.sum(), labelled_points, class_weights)


def count_predicted_points(scores: Scores) -> FloatArray:
    """Return [C]: the points of the region `scores` by predicted class; [1] with no histogram."""
    points = torch.from_numpy(get_point_counts(scores))
    totals = torch.zeros(_get_shares(scores, slice(0)).shape[1], dtype=torch.float64)
    for chunk in iter_chunks(len(scores)):
        totals += points[chunk].float() @ _get_shares(scores, chunk)
    counts: FloatArray = totals.numpy()
    return counts


def _get_shares(scores: Scores, rows: RowIndices | slice) -> Tensor:
    """Return float32 [rows, C]: the share of each predicted class in the regions `rows`."""
    if scores.histogram is None:
        return torch.ones(len(scores.values[rows]), 1)
    counts = scores.histogram[rows].float()
    return counts / counts.sum(1, keepdim=True).clamp(min=1)


class _FeatureBuilder:
    """Computes the features by which the rows of `scores` are clustered."""

    def __init__(self, scores: Scores, class_weights: Tensor) -> None:
        self._scores, self._class_weights, self._embedding_scale = scores, class_weights, 0.0
        if scores.embedding is not None:
            sample = scores.embedding[subsample_evenly(np.arange(len(scores)), 4096)]
            deviation = float(sample.float().nan_to_num(0, 0, 0).std(0, correction=0).norm())
            self._embedding_scale = 1 / deviation if deviation else 0.0

    def __call__(self, rows: RowIndices | slice) -> Features:
        scores, regions = self._scores, self._scores.regions
        shares = _get_shares(scores, rows) * self._class_weights.sqrt()
        columns = [_CLASS_SCALE * shares / shares.sum(1, keepdim=True).clamp(min=1e-9)]
        if scores.embedding is not None:
            columns.append(
                scores.embedding[rows].float().nan_to_num(0, 0, 0) * self._embedding_scale
            )
        if regions is not None and regions.size is not None:
            ranges = (regions.cells[rows] + 0.5).norm(dim=1, keepdim=True)
            columns.append(_LOG_RANGE_SCALE * ranges.log())
        features: Features = torch.cat(columns, 1).numpy()
        return features
