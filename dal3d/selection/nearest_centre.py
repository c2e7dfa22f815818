"""Each frame's distance to the nearest of a growing set of centres, in embedding space.

It uses NumPy because a pick takes many small operations, and torch synchronises its threads after
each one, which is over 20 times slower when other processes compete for the cores.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dal3d.data.scan import Array
from dal3d.selection.numerics import FloatArray, RowIndices, subsample_evenly
from dal3d.selection.state import Basket

_TILE_SIZE = 512  # Centres per product, so that their distances to a chunk stay in the cache.
_CHUNK_SIZE = 1024
_SAMPLE_SIZE = 1024


class NearestCentreIndex:
    """Squared distances, updated on demand against the centres added since a row's last update.

    A frame's vector is the outer product of its rows of `factors`, each [N, D], and is never
    materialised. A frame with a non-finite vector has distance 0 and never becomes a centre.
    """

    def __init__(self, *factors: Tensor) -> None:
        self._factors = list(map(_to_array, factors))
        self._origin, self._scale = _estimate_normalisation(self._factors)
        # The first factor is stored times -2, as in |a - b|^2 = |a|^2 - 2ab + |b|^2.
        self._centres = [np.zeros((_TILE_SIZE, factor.shape[1]), np.float32) for factor in factors]
        self._norms = np.zeros(_TILE_SIZE, np.float32)
        self.centre_count = 0
        self._squared_distances = np.full(len(factors[0]), math.inf)
        self._applied_counts = np.zeros(len(factors[0]), np.int64)

    @classmethod
    def from_labelled(cls, basket: Basket, embedding: Tensor) -> Self:
        """Index the pool's `embedding` [N, D], with `basket.labelled` as the initial centres."""
        index, labelled = cls(embedding), basket.labelled.embedding
        if len(basket.labelled):
            if labelled is None or labelled.shape[1] != embedding.shape[1]:
                raise ValueError(
                    f"labelled must have embeddings of size {embedding.shape[1]} like the pool, "
                    f"got {'none' if labelled is None else labelled.shape[1]}; score both with the "
                    "same model and options"
                )
            index._append_centres([_to_array(labelled)])
        return index

    def add_centre(self, row: int) -> None:
        self._append_centres([factor[row : row + 1] for factor in self._factors])

    def compute_squared_distances(self, rows: RowIndices) -> FloatArray:
        """Return the squared distance of each of `rows` to its nearest centre; inf with none."""
        pending_counts = self.centre_count - self._applied_counts[rows]
        # Rows with similar pending counts share a product; applying a centre twice has no effect.
        groups = (np.frexp(pending_counts)[1] + 1) // 2
        for group in np.flatnonzero(np.bincount(groups)[1:]) + 1:
            stale_rows = rows[groups == group]
            for start in range(0, len(stale_rows), _CHUNK_SIZE):
                self._update_rows(stale_rows[start : start + _CHUNK_SIZE])
        return self._squared_distances[rows]

    def estimate_squared_spacing(self, rows: RowIndices, quantile: float = 0.5) -> float:
        """Return a `quantile` of the squared distances to distinct neighbours among `rows`."""
        sample = self._factors[0][subsample_evenly(rows, _SAMPLE_SIZE)]
        (vectors,), norms = self._normalise_factors([sample])
        vectors = vectors[np.isfinite(norms)].astype(np.float64)
        dots = vectors @ vectors.T
        squared = dots.diagonal() + dots.diagonal()[:, None] - 2 * dots
        nearest = squared.min(1, where=squared > 1e-9, initial=math.inf)
        nearest = nearest[np.isfinite(nearest)]
        return float(np.quantile(nearest, quantile)) * self._scale**2 if len(nearest) else 1.0

    @np.errstate(all="ignore")
    def _normalise_factors(self, factors: Sequence[Array]) -> tuple[list[Array], Array]:
        """Return `factors` normalised as float32, and the squared norm of each outer product."""
        first = factors[0] - self._origin
        first /= self._scale
        factors = [factor.astype(np.float32, copy=False) for factor in (first, *factors[1:])]
        return factors, np.prod([np.einsum("nk,nk->n", factor, factor) for factor in factors], 0)

    def _append_centres(self, raw_factors: Sequence[Array]) -> None:
        factors, norms = self._normalise_factors(raw_factors)
        is_finite = np.isfinite(norms)
        end = self.centre_count + int(is_finite.sum())
        if end > len(self._norms):
            self._norms, *self._centres = (
                np.resize(old, (2 * end, *old.shape[1:])) for old in (self._norms, *self._centres)
            )
        factors[0] = -2 * factors[0]
        for stored, new in zip((self._norms, *self._centres), (norms, *factors), strict=True):
            stored[self.centre_count : end] = new[is_finite]
        self.centre_count = end

    @np.errstate(all="ignore")
    def _update_rows(self, rows: RowIndices) -> None:
        factors, norms = self._normalise_factors([factor.take(rows, 0) for factor in self._factors])
        minima = np.full_like(norms, math.inf)
        for start in range(int(self._applied_counts[rows].min()), self.centre_count, _TILE_SIZE):
            tile = slice(start, min(start + _TILE_SIZE, self.centre_count))
            dots = self._centres[0][tile] @ factors[0].T
            for centres, factor in zip(self._centres[1:], factors[1:], strict=True):
                dots *= centres[tile] @ factor.T
            dots += self._norms[tile, None]
            np.minimum(minima, dots.min(0), out=minima)
        squared = (minima + norms).astype(np.float64)
        squared = np.where((squared > 0) & (squared < math.inf), squared * self._scale**2, 0)
        self._squared_distances[rows] = np.minimum(self._squared_distances[rows], squared)
        self._applied_counts[rows] = self.centre_count


def _to_array(vectors: Tensor) -> Array:
    return vectors.to(torch.promote_types(vectors.dtype, torch.float32)).numpy()


def _estimate_normalisation(factors: Sequence[Array]) -> tuple[Array, float]:
    """Return an origin and a scale for `factors[0]` that keep float32 dot products accurate."""
    first = factors[0]
    sample = first[subsample_evenly(np.arange(len(first)), _SAMPLE_SIZE)].astype(np.float64)
    sample = sample[np.isfinite(sample).all(1)]
    can_shift = len(factors) == 1 and len(sample) > 0
    origin = (np.median(sample, 0) if can_shift else np.zeros(first.shape[1])).astype(first.dtype)
    norms = np.linalg.norm(sample - origin, axis=1)
    return origin, float(np.median(norms[norms > 0])) if norms.any() else 1.0
