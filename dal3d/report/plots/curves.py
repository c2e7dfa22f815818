"""Plots of learning curves and labelling efficiency."""

import math
from collections.abc import Container, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator

from dal3d.metrics import labelling_efficiency, labels_saved
from dal3d.metrics.savings import SeedCurves, to_mean_curve
from dal3d.report.plots.style import (
    GREY,
    TEXT_COLOUR,
    add_legend,
    assign_colours,
    prepare_axes,
    set_integer_ticks,
    truncate_label,
)

_LEVEL_COUNT = 60


def plot_curves(
    curves: Mapping[str, SeedCurves],
    *,
    baseline: str | None = None,
    bands: Container[str] | None = None,
    full: float | None = None,
    xlabel: str = "labelled frames",
    ylabel: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Plot each strategy's mean learning curve with its 95% confidence band.

    Args:
        curves: By strategy, (label counts, metric values) for each seed, or their `MeanCurve`.
        baseline: The strategy to draw in grey.
        bands: The strategies that get a band; by default all.
        full: The metric with the whole pool labelled, drawn as a dashed line.
        xlabel, ylabel: The axis labels.
        ax: The axes to draw on; by default a new figure's.
    """
    with prepare_axes(ax) as ax:
        handles = {}
        for name, colour in assign_colours(curves, baseline).items():
            curve = to_mean_curve(curves[name])
            labels, values = curve.labels[0], curve.values[0]
            marker = "o" if len(labels) <= 20 else None
            (handles[name],) = ax.plot(labels, values, color=colour, marker=marker, markersize=3.5)
            if curve.jackknife.seed_count > 1 and (bands is None or name in bands):
                low, high = curve.jackknife.compute_interval(curve.values)
                if 0 <= curve.seed_values.min() <= curve.seed_values.max() <= 1:
                    low, high = low.clip(min=0), high.clip(max=1)
                ax.fill_between(labels, low, high, color=colour, alpha=0.14, linewidth=0)
        if full is not None:
            line = ax.axhline(full, color=TEXT_COLOUR, linestyle=(0, (4, 3)), linewidth=0.9)
            handles["whole pool"] = line
        ax.set(xlabel=xlabel, ylabel=truncate_label(ylabel))
        set_integer_ticks(ax.xaxis)
        add_legend(ax, handles)
        return ax


def plot_efficiency(
    curves: Mapping[str, SeedCurves],
    baselines: Mapping[str, SeedCurves],
    *,
    higher_is_better: bool = True,
    colours: Mapping[str, str] | None = None,
    xlabel: str = "level reached",
    ax: Axes | None = None,
) -> Axes:
    """Plot the labels that each strategy needs, divided by its baseline's (Duong et al., eq. 1).

    The ratio is computed from the mean curves, at each level that both reach.

    Args:
        curves: By strategy, (label counts, metric values) for each seed, or their `MeanCurve`.
        baselines: The curves of each strategy's baseline, under the strategy's name.
        higher_is_better: False for an error metric.
        colours: Colours by strategy, which override the palette.
        xlabel: The label of the metric's axis.
        ax: The axes to draw on; by default a new figure's.
    """
    sign = 1 if higher_is_better else -1
    with prepare_axes(ax) as ax:
        handles = {}
        for name, colour in (assign_colours(curves) | dict(colours or {})).items():
            if name not in curves:
                continue
            pair = to_mean_curve(curves[name]), to_mean_curve(baselines[name])
            initial = max(sign * curve.values[0, 0] for curve in pair)
            best = min((sign * curve.values[0]).max() for curve in pair)
            levels = np.linspace(min(initial, best), best, _LEVEL_COUNT)
            label_counts = (
                [
                    labels_saved(seeds, None, level, higher_is_better=higher_is_better).needed
                    for seeds in pair
                ]
                for level in sign * levels
            )
            ratios = [labelling_efficiency(a, b) if b else math.nan for a, b in label_counts]
            (handles[name],) = ax.plot(sign * levels, ratios, color=colour)
        ax.axhline(1, color=GREY)
        ax.set(xlabel=xlabel, ylabel="labels needed, relative to random", yscale="log")
        low, high = ax.get_ylim()
        ax.set_ylim(min(low, 0.45), max(high, 1.6))
        tick_multiples = (1, 1.5, 2, 3, 5, 7) if high < 20 * low else (1, 2, 5)
        ax.yaxis.set(major_locator=LogLocator(subs=tick_multiples), minor_locator=NullLocator())
        ax.yaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_inverted(not higher_is_better)
        add_legend(ax, handles)
        return ax
