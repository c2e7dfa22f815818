"""A strategy's learning curve over all seeds, with its jackknife replicates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dal3d.data.scan import Array
from dal3d.metrics.jackknife import Jackknife
from dal3d.metrics.outcomes import OutcomeCounts, compute_metric, summarise_counts

type LearningCurve = tuple[ArrayLike, ArrayLike]


def stack_curves(curves: Sequence[LearningCurve]) -> NDArray[np.float64]:
    """Stack `curves` as [seeds, 2, rounds] of labels and values; short runs repeat their end."""
    arrays = [np.array(curve, np.float64) for curve in curves]
    round_count = max(array.shape[1] for array in arrays)
    return np.stack([_pad_rounds(array, round_count) for array in arrays])


@dataclass(frozen=True, eq=False)
class MeanCurve:
    """A learning curve over several seeds.

    Attributes:
        seed_labels, seed_values: [seeds, rounds], each seed's own curve.
        values: [rows, rounds], the replicates of the metric. Row 0 is the curve itself.
        jackknife: The meaning of the other rows.
    """

    seed_labels: Array
    seed_values: Array
    values: Array
    jackknife: Jackknife

    @classmethod
    def from_curves(cls, curves: Sequence[LearningCurve]) -> Self:
        """Average `curves`, which are (labels, values) for each seed."""
        stacked, jackknife = stack_curves(curves), Jackknife(len(curves))
        labels, values = stacked.swapaxes(0, 1)
        if not np.isfinite(stacked).all():
            raise ValueError("labels and values must be finite; omit failed rounds")
        if (np.diff(labels) < 0).any():
            raise ValueError("labels must be cumulative totals, but they decrease between rounds")
        return cls(labels, values, jackknife.average_seeds(values), jackknife)

    @classmethod
    def from_outcomes(
        cls,
        curves: Sequence[LearningCurve],
        outcomes: Sequence[Sequence[OutcomeCounts]],
        metric: str,
    ) -> Self:
        """Compute `metric` in each round from the sum of all seeds' `outcomes` [seed][round].

        A class then has the same weight whichever fold its objects are in.
        """
        curve = cls.from_curves(curves)
        seeds = np.repeat(range(len(outcomes)), [len(rounds[0].drives) for rounds in outcomes])
        drives = np.concatenate([rounds[0].drives for rounds in outcomes])
        keys = seeds, drives, np.arange(len(seeds))
        clusters = [np.unique(key)[:, None] != key for key in keys]
        is_kept = np.vstack([np.ones(len(seeds), bool), *clusters])  # [rows, cells]
        # Most rows keep all of a seed's cells, so each distinct subset is summed once.
        subsets = [
            np.unique(is_kept[:, ~mask], axis=0, return_inverse=True) for mask in clusters[0]
        ]
        columns = []
        for number in range(curve.values.shape[1]):
            blocks, names = _align_classes([r[min(number, len(r) - 1)] for r in outcomes], metric)
            totals = sum(
                summarise_counts(np.tensordot(kept, block, 1), metric)[rows.ravel()]
                for block, (kept, rows) in zip(blocks, subsets, strict=True)
            )
            columns.append(compute_metric(np.asarray(totals), names, metric))
        values, jackknife = np.stack(columns, 1), Jackknife(*map(len, clusters))
        if len(outcomes) == 1:
            return replace(curve, values=curve.jackknife.average_seeds(values[:1]))
        # The metric is undefined without the only drive that has its class.
        return replace(
            curve, values=np.where(np.isnan(values), values[0], values), jackknife=jackknife
        )

    @cached_property
    def labels(self) -> Array:
        """[rows, rounds], the replicates of the mean label count."""
        return self.jackknife.average_seeds(self.seed_labels)

    def pad_rounds(self, round_count: int) -> Self:
        """Repeat the last round until there are `round_count`."""
        names = "seed_labels", "seed_values", "values"
        labels, seed_values, values = (_pad_rounds(getattr(self, n), round_count) for n in names)
        return replace(self, seed_labels=labels, seed_values=seed_values, values=values)

    def transform_values(self, factor: float, offset: float) -> Self:
        """Return the curve of `factor` * value + `offset`."""
        seed_values, values = factor * self.seed_values + offset, factor * self.values + offset
        return replace(self, seed_values=seed_values, values=values)


def _pad_rounds(array: Array, round_count: int) -> Array:
    return array[:, np.minimum(np.arange(round_count), array.shape[1] - 1)]


def _align_classes(outcomes: Sequence[OutcomeCounts], metric: str) -> tuple[list[Array], list[str]]:
    """Return the counts [drives, classes, columns] of each of `outcomes`, and all class names."""
    names = list(dict.fromkeys(name for item in outcomes for name in item.class_names))
    blocks = []
    for item in outcomes:
        if (counts := item.select_columns(metric)) is None:
            raise ValueError(f"metric {metric!r} cannot be computed from counts of outcomes")
        blocks.append(np.zeros((len(counts), len(names), counts.shape[2])))
        blocks[-1][:, list(map(names.index, item.class_names))] = counts
    return blocks, names
