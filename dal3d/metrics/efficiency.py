"""Label efficiency: the labels that a strategy requires, relative to a baseline."""

import math

import numpy as np
from numpy.typing import ArrayLike

from dal3d.data.scan import Array


def labels_needed(
    labels: ArrayLike,
    values: ArrayLike,
    level: float,
    *,
    higher_is_better: bool = True,
    interpolate: bool = False,
    tolerance: ArrayLike = 0.0,
) -> float:
    """Return the label count from which a learning curve stays at `level`; inf if it never does.

    Args:
        labels: [rounds], cumulative label counts, including the initial set.
        values: [rounds], the metric after each round.
        level: The target value of the metric.
        higher_is_better: False for an error metric.
        interpolate: Interpolate linearly from the previous round.
        tolerance: How far the curve may fall back from `level` as noise: a value, or one per
            round. With inf, the first crossing counts.
    """
    counts, curve = np.asarray(labels, np.float64), np.asarray(values, np.float64)
    if counts.ndim != 1 or counts.shape != curve.shape:
        raise ValueError(
            "labels and values must be 1-D with one entry per round, "
            f"got {list(counts.shape)} and {list(curve.shape)}"
        )
    if not (np.isfinite(counts).all() and np.isfinite(curve).all() and math.isfinite(level)):
        raise ValueError("labels, values and level must be finite; omit failed rounds")
    if (np.diff(counts) < 0).any():
        raise ValueError("labels must be cumulative totals, but they decrease between rounds")
    margins = curve - level if higher_is_better else level - curve
    return float(find_lasting_crossings(counts, margins, tolerance, interpolate, abs(level)))


def find_lasting_crossings(
    labels: Array, margins: Array, tolerance: ArrayLike, interpolate: bool, scale: float
) -> Array:
    """Compute `labels_needed` for many curves [..., rounds], given their `margins` over the level.

    `scale` is the magnitude of the level.
    """
    if not margins.shape[-1]:
        return np.full(margins.shape[:-1], math.inf)
    # A level is often a difference, such as 0.9567 - 0.02: rounding must not hide an exact hit.
    rounding = 1e-12 * scale
    is_within_noise = margins + np.asarray(tolerance, np.float64) >= -rounding
    is_lasting = np.logical_and.accumulate(is_within_noise[..., ::-1], -1)[..., ::-1]
    is_reached = (margins >= -rounding) & is_lasting
    first = is_reached.argmax(-1, keepdims=True)
    previous = np.maximum(first - interpolate, 0)
    start, end = (np.take_along_axis(labels, i, -1)[..., 0] for i in (previous, first))
    below, above = (np.take_along_axis(margins, i, -1)[..., 0] for i in (previous, first))
    excess = np.divide(above, above - below, out=np.zeros_like(above), where=above > below)
    return np.where(is_reached.any(-1), end - excess.clip(0, 1) * (end - start), math.inf)


def labelling_efficiency(method: float, baseline: float) -> float:
    """Return `method / baseline` of two `labels_needed` (Duong et al., eq. 1): lower is better.

    The result is NaN if `baseline` is infinite.
    """
    if not (method >= 0 and baseline > 0):
        raise ValueError(
            f"method must be 0 or more labels and baseline more than 0, got {method} and {baseline}"
        )
    return method / baseline if math.isfinite(baseline) else math.nan


def share_saved(method: float, baseline: float) -> float:
    """Return `1 - method / baseline`, the fraction of the baseline's labels that is saved."""
    return 1 - labelling_efficiency(method, baseline)
