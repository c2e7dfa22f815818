"""Plots of per-class label counts and metrics."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullLocator
from numpy.typing import ArrayLike

from dal3d.report.plots.style import (
    GREY,
    LIGHT_GREY,
    TEXT_COLOUR,
    ArtistOptions,
    add_legend,
    assign_colours,
    prepare_axes,
    set_integer_ticks,
    truncate_label,
)

_MAX_HIGHLIGHTED_CLASSES = 8
_MAX_ANNOTATED_ROUNDS = 9


def plot_class_counts(
    counts: Mapping[str, ArrayLike],
    classes: Sequence[str],
    *,
    baseline: str | None = None,
    xlabel: str = "objects",
    ax: Axes | None = None,
) -> Axes:
    """Plot each strategy's label count per class, on a log scale.

    Args:
        counts: By strategy, the counts [C]. A count of 0 has no marker.
        classes: The C class names.
        baseline: The strategy to draw in grey.
        xlabel: The unit of the counts.
        ax: The axes to draw on; by default a new figure's.
    """
    with prepare_axes(ax) as ax:
        rows, handles = np.arange(len(classes)), {}
        values = np.ma.masked_less_equal(np.array(list(counts.values()), np.float64), 0)
        low, high = (values.min(), values.max()) if values.count() else (1, 10)
        ax.hlines(rows, values.min(0), values.max(0), color=LIGHT_GREY, linewidth=3)
        colours = assign_colours(counts, baseline)
        for index, (name, row) in enumerate(zip(counts, values, strict=True)):
            style: ArtistOptions = {"markersize": 5.5 + 2 * index, "zorder": 9 - index}
            (handles[name],) = ax.plot(row, rows, "o", color=colours[name], **style)
        ax.set(xscale="log", xlim=(low / 2.5, high * 2.5))
        ax.set(xlabel=f"{xlabel} (log scale)", ylim=(len(classes) - 0.5, -0.5))
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
        format_si = EngFormatter(sep="")
        ax.xaxis.set_major_formatter(lambda x, _: format_si(x) if x >= 1 else f"{x:g}")
        ax.xaxis.set_minor_locator(NullLocator())
        ax.set_yticks(rows, list(map(truncate_label, classes)))
        add_legend(ax, handles if len(handles) > 1 else {})
        return ax


def plot_class_queries(
    queried: ArrayLike,
    baseline: ArrayLike,
    pool: ArrayLike,
    classes: Sequence[str],
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot the cumulative labels per class in excess of the baseline's (thesis fig. 4.9).

    The 8 classes with the largest final difference are coloured.

    Args:
        queried: The counts that each round of the strategy added, [rounds, C].
        baseline: The same for its baseline.
        pool: The pool's counts [C], which the differences are divided by.
        classes: The C class names.
        ax: The axes to draw on; by default a new figure's.
    """
    totals = np.asarray(pool, np.float64)
    surplus = np.cumsum(np.subtract(queried, baseline), 0) / np.where(totals > 0, totals, np.nan)
    present = np.flatnonzero(totals > 0)
    largest = present[np.argsort(-np.abs(surplus[-1, present]), kind="stable")][
        :_MAX_HIGHLIGHTED_CLASSES
    ]
    highlighted = sorted(largest, key=lambda column: -surplus[-1, column])
    with prepare_axes(ax) as ax:
        ax.axhline(0, color=GREY, linewidth=1)
        for column in np.setdiff1d(present, highlighted):
            ax.plot(surplus[:, column], color=GREY, alpha=0.3, linewidth=0.8)
        colours = assign_colours(classes[column] for column in highlighted)
        lines = {
            classes[i]: ax.plot(surplus[:, i], color=colours[classes[i]])[0] for i in highlighted
        }
        ax.set(xlabel="round", ylabel="fraction labelled, minus random's")
        set_integer_ticks(ax.xaxis)
        ax.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{round(100 * y, 6):zg}%"))
        add_legend(ax, lines)
        return ax


def plot_class_rounds(
    values: ArrayLike,
    classes: Sequence[str],
    labels: Sequence[float],
    *,
    centre: float | None = None,
    xlabel: str = "labelled frames",
    ax: Axes | None = None,
) -> Axes:
    """Plot a per-class metric in each round as a heat map, in percent.

    Args:
        values: The metric as fractions, [rounds, C].
        classes: The C class names.
        labels: The label count of each round.
        centre: A value to subtract, such as the full model's mIoU (Duong et al., eq. 2).
        xlabel: The unit of `labels`.
        ax: The axes to draw on; by default a new figure's.
    """
    table = 100 * (np.asarray(values, np.float64).T - (centre or 0))
    limit = max(float(np.nanmax(np.abs(table), initial=0)), 1)
    cmap, low, high = ("Blues", 0, max(100, limit)) if centre is None else ("RdBu", -limit, limit)
    with prepare_axes(ax, grid=False) as ax:
        mesh = ax.pcolormesh(table, cmap=cmap, vmin=low, vmax=high)
        if len(labels) <= _MAX_ANNOTATED_ROUNDS:
            mesh.set(edgecolor="w", linewidth=0.4)
            for (row, column), value in np.ndenumerate(table):
                if np.isfinite(value):
                    text = format(value, "z.0f" if centre is None else "+z.0f")
                    text = text.replace("-", "\N{MINUS SIGN}")
                    colour = "w" if abs(value) > 0.6 * high else TEXT_COLOUR
                    x, y = column + 0.5, row + 0.5
                    ax.text(x, y, text, color=colour, ha="center", va="center", in_layout=False)
        else:
            mesh.set_rasterized(True)
            ax.figure.colorbar(mesh, ax=ax, aspect=30, pad=0.02).outline.set_visible(False)
        ticks = np.arange(0, len(labels), -(-len(labels) // 6))
        ax.set_xticks(ticks + 0.5, [f"{labels[i]:,.0f}" for i in ticks.tolist()])
        ax.set_yticks(np.arange(len(classes)) + 0.5, list(map(truncate_label, classes)))
        ax.set(xlabel=xlabel, ylim=(len(classes), 0))
        ax.spines[:].set_visible(False)
        ax.tick_params(length=0)
        return ax
