"""Paired comparisons of two strategies: the labels saved, and the area between their curves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dal3d.common.formatting import format_percent
from dal3d.data.scan import Array
from dal3d.metrics.efficiency import find_lasting_crossings, share_saved
from dal3d.metrics.mean_curve import LearningCurve, MeanCurve

type SeedCurves = Sequence[LearningCurve] | MeanCurve

_NOISE_MULTIPLE = 2  # Standard errors.
_MAX_LOG_DEVIATION = 30  # Bounds the resampled label counts; two seeds give a Cauchy distribution.


@dataclass(frozen=True)
class LabelSavings:
    """The result of `labels_saved`. The field names are keys in JSON output.

    Attributes:
        needed: The label count at which the seeds' mean curve reaches the level to stay; inf if
            it never does.
        most: The label count at the end of that curve.
        reached: The number of seeds whose own curve reaches the level.
        seeds: The number of seeds.
        saved: The fraction of the baseline's labels saved: -inf if only the baseline reaches the
            level, and NaN if neither does or the baseline needs no labels.
        low: The lower end of the 95% interval of `saved`; -inf if open, NaN with one seed.
        high: Its upper end; 1 if open, NaN with one seed.
        at_least: Whether only the method reaches the level. `saved` is then a lower bound, computed
            from the baseline's last label count.
    """

    needed: float
    most: float
    reached: int
    seeds: int
    saved: float = math.nan
    low: float = math.nan
    high: float = math.nan
    at_least: bool = False

    @property
    def efficiency(self) -> float:
        """`needed` divided by the baseline's (Duong et al., eq. 1): lower is better."""
        return 1 - self.saved

    def format_cells(self) -> tuple[str, str, str]:
        """Format `needed`, `saved` and its interval for a table; "" where there is no value."""
        needed = f"{self.needed:,.0f}" if math.isfinite(self.needed) else f">{self.most:,.0f}"
        if not math.isfinite(self.saved):
            return needed, "", ""
        saved, low, high = map(format_percent, (self.saved, self.low, self.high))
        if math.isnan(self.low):
            interval = ""
        elif -math.inf < self.high < 1:
            interval = f"up to {high}" if math.isinf(self.low) else f"{low} to {high}"
        else:
            interval = "unbounded" if math.isinf(self.low) else f"{low} or more"
        return needed, ">" * self.at_least + saved, interval


@dataclass(frozen=True)
class CurveArea:
    """The result of `area_between`: the mean `gain` in the metric, and its 95% interval."""

    gain: float
    low: float
    high: float

    def format_cells(self) -> tuple[str, str]:
        """Format `gain` and its interval in points, which are hundredths; "" for NaN."""
        gain, low, high = (f"{100 * value:+z.1f}" for value in (self.gain, self.low, self.high))
        return gain * math.isfinite(self.gain), f"{low} to {high}" * math.isfinite(self.low)


def labels_saved(
    method: SeedCurves,
    baseline: SeedCurves | None,
    levels: ArrayLike | MeanCurve,
    *,
    higher_is_better: bool = True,
    resamples: int = 2000,
    max_labels: float = math.inf,
) -> LabelSavings:
    """Compute the fraction of labels that `method` saves over `baseline`, with its interval.

    Curves are averaged round by round and interpolated linearly. A level counts as reached only if
    the mean curve never falls back from it by more than twice its standard error. The interval is
    paired between the two strategies; see `Jackknife`.

    Args:
        method: One curve (labels, values) per seed, or their `MeanCurve`.
        baseline: The same for the baseline, or None to skip the comparison.
        levels: The target value, or one per seed, or a `MeanCurve` of one round.
        higher_is_better: False for an error metric.
        resamples: The number of draws from the jackknife distribution.
        max_labels: A label count at which any strategy reaches the level, such as the pool's size
            for a level under the full model's. It closes the interval.
    """
    curves = _pair_curves(method, baseline)
    curve, sign = curves[0], 1 if higher_is_better else -1
    jackknife, seed_count = curve.jackknife, curve.jackknife.seed_count
    if isinstance(levels, MeanCurve):
        seed_levels, level = levels.seed_values, levels.values
    else:
        seed_levels = np.broadcast_to(np.asarray(levels, np.float64), seed_count)[:, None]
        level = jackknife.average_seeds(seed_levels)
    if not np.isfinite(level).all():
        raise ValueError(f"levels must be finite, got {levels!r}")
    margins = [sign * (item.values - level) for item in curves]
    tolerances = [_compute_tolerance(jackknife.compute_standard_error(item)) for item in margins]

    def find_crossings(labels: Array, margin: Array, tolerance: Array) -> Array:
        return find_lasting_crossings(labels, margin, tolerance, True, abs(level.item(0)))

    seed_margins = sign * (curve.seed_values - seed_levels)
    seed_tolerance = _compute_tolerance(seed_margins.std(0, ddof=int(seed_count > 1)))
    seed_crossings = find_crossings(curve.seed_labels, seed_margins, seed_tolerance)
    needed = [
        float(find_crossings(item.labels[0], margin[0], tolerance))
        for item, margin, tolerance in zip(curves, margins, tolerances, strict=True)
    ]
    last_labels = [float(item.labels[0, -1]) for item in curves]
    fields = needed[0], last_labels[0], int(np.isfinite(seed_crossings).sum()), seed_count
    if baseline is None:
        return LabelSavings(*fields)

    low = high = math.nan
    if seed_count > 1:
        # The drives' share of the variance differs between the difference and the mean.
        difference, mean = (
            jackknife.draw(rows, resamples) / 2
            for rows in (margins[0] - margins[1], margins[0] + margins[1])
        )
        ranges = []
        for item, margin, tolerance in zip(
            curves, (mean + difference, mean - difference), tolerances, strict=True
        ):
            labels = _draw_labels(item, resamples)
            crossings, last = find_crossings(labels, margin, tolerance), labels[:, -1]
            # A curve that misses the level needs between its last count and `max_labels`.
            ranges.append(np.minimum(crossings, [last, np.maximum(last, max_labels)]))
        with np.errstate(invalid="ignore", divide="ignore"):
            highest, lowest = 1 - ranges[0] / ranges[1][::-1]
        lowest[np.isnan(lowest)], highest[np.isnan(highest)] = -math.inf, 1
        low = float(np.quantile(lowest, 0.025, method="inverted_cdf"))
        high = float(np.quantile(highest, 0.975, method="inverted_cdf"))
    baseline_labels = min(needed[1], last_labels[1])
    if min(needed) == math.inf or baseline_labels == 0:
        return LabelSavings(*fields, math.nan, low, high)
    saved = share_saved(needed[0], baseline_labels)
    return LabelSavings(*fields, saved, low, high, needed[1] == math.inf)


def area_between(
    method: SeedCurves,
    baseline: SeedCurves,
    *,
    higher_is_better: bool = True,
    resamples: int = 2000,
) -> CurveArea:
    """Compute how far the mean curve of `method` is ahead of that of `baseline`, with its interval.

    The difference is averaged over the logarithm of the label count, in the range that both curves
    cover, so each doubling has the same weight. It is NaN if that range is empty. The arguments are
    those of `labels_saved`.
    """
    curves = _pair_curves(method, baseline)
    positions = np.log(np.maximum([curve.labels for curve in curves], 1))
    start, end = positions[:, 0, 0].max(), positions[:, 0, -1].min()
    if not start < end:
        return CurveArea(math.nan, math.nan, math.nan)
    knots = np.unique(positions[:, 0].clip(start, end))
    method_values, baseline_values = (
        np.array([np.interp(knots, *row) for row in zip(rows, curve.values, strict=True)])
        for rows, curve in zip(positions, curves, strict=True)
    )
    gains = np.trapezoid(method_values - baseline_values, knots)[:, None] / (end - start)
    gains *= 1 if higher_is_better else -1
    low, high = curves[0].jackknife.compute_interval(gains, resamples)
    return CurveArea(gains.item(0), low.item(), high.item())


def to_mean_curve(curves: SeedCurves) -> MeanCurve:
    return curves if isinstance(curves, MeanCurve) else MeanCurve.from_curves(curves)


def _pair_curves(method: SeedCurves, baseline: SeedCurves | None) -> list[MeanCurve]:
    """Return the mean curve of `method` and of any `baseline`, padded to equally many rounds."""
    strategies = [method] if baseline is None else [method, baseline]
    counts = [len(s.seed_labels if isinstance(s, MeanCurve) else s) for s in strategies]
    if not counts[0] or counts[0] != counts[-1]:
        got = f"{counts[0]} and {'none' if baseline is None else counts[1]}"
        raise ValueError(f"method and baseline must have a curve for each seed, got {got}")
    curves = list(map(to_mean_curve, strategies))
    if curves[0].jackknife != curves[-1].jackknife:
        raise ValueError(
            "method and baseline must be evaluated on the same drives, got "
            f"{curves[0].jackknife} and {curves[-1].jackknife}"
        )
    round_count = max(curve.values.shape[1] for curve in curves)
    return [curve.pad_rounds(round_count) for curve in curves]


def _compute_tolerance(errors: Array) -> Array:
    """Cap the rounds' `errors` at their median, since a collapse inflates that of its own round."""
    return np.asarray(_NOISE_MULTIPLE * np.minimum(errors, np.median(errors)))


def _draw_labels(curve: MeanCurve, resamples: int) -> Array:
    """Draw label counts [resamples, rounds] on a logarithmic scale, which keeps them positive."""
    mean = curve.labels[0]
    relative = np.divide(curve.labels - mean, mean, out=np.zeros_like(curve.labels), where=mean > 0)
    deviations = curve.jackknife.draw(relative, resamples)
    labels = mean * np.exp(deviations.clip(-_MAX_LOG_DEVIATION, _MAX_LOG_DEVIATION))
    return np.maximum.accumulate(labels, 1)
