"""Plots of the picks' positions within drives."""

import itertools
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from dal3d.report.plots.style import (
    BLUE,
    GREEN,
    GRID_COLOUR,
    LIGHT_GREY,
    ORANGE,
    ArtistOptions,
    add_legend,
    prepare_axes,
    set_integer_ticks,
    truncate_label,
)

_COLOURS = (ORANGE, BLUE, GREEN)
_MAX_MARKERS_PER_ROW = 400  # More would overlap.


def plot_trajectory(
    path: ArrayLike, groups: Mapping[str, ArrayLike], *, ax: Axes | None = None
) -> Axes:
    """Plot a drive's trajectory in bird's-eye view, with markers on it.

    Args:
        path: The drive's x and y in metres, [N, 2].
        groups: By legend label, marker positions [K, 2]. The first group is drawn on top.
        ax: The axes to draw on; by default a new figure's.
    """
    with prepare_axes(ax, grid=False) as ax:
        route, handles = np.asarray(path, np.float64), {}
        ax.plot(*(route - route[0]).T, color=LIGHT_GREY, linewidth=4, solid_capstyle="round")
        for index, (name, colour) in enumerate(zip(groups, itertools.cycle(_COLOURS))):
            if len(points := np.reshape(groups[name], (-1, 2)) - route[0]):
                size = 6.5 if len(points) < 50 else 4
                style: ArtistOptions = {
                    "markersize": size,
                    "markeredgecolor": "w",
                    "markeredgewidth": 0.5,
                }
                (handles[name],) = ax.plot(*points.T, "o", color=colour, zorder=9 - index, **style)
        ax.update_datalim([(-5, -5), (5, 5)])  # Avoids magnifying pose noise at a standstill.
        ax.set_aspect("equal", "datalim")
        ax.set_xlabel("metres from the start")
        for axis in ax.xaxis, ax.yaxis:
            axis.set_major_locator(MaxNLocator(4))
        add_legend(ax, handles)
        return ax


def plot_timeline(
    lengths: Mapping[str, int],
    groups: Mapping[str, Mapping[str, ArrayLike]],
    *,
    xlabel: str = "frame of the drive",
    ax: Axes | None = None,
) -> Axes:
    """Plot one bar per drive, with markers at frame indices.

    Args:
        lengths: The frame count of each drive.
        groups: By legend label and then by drive, the indices to mark.
        xlabel: The label of the index axis.
        ax: The axes to draw on; by default a new figure's.
    """
    step = max(1, max(lengths.values()) // _MAX_MARKERS_PER_ROW)
    with prepare_axes(ax, grid=False) as ax:
        rows, handles = np.arange(len(lengths)), {}
        ax.barh(rows, list(lengths.values()), 0.64, left=-0.5, color=GRID_COLOUR)
        for index, (name, colour) in enumerate(zip(groups, itertools.cycle(_COLOURS))):
            segments = [
                [(x, row - 0.32), (x, row + 0.32), (np.nan, np.nan)]
                for row, drive in enumerate(lengths)
                for x in np.unique(np.asarray(groups[name].get(drive, ())) // step) * step
            ]
            if segments:
                style: ArtistOptions = {
                    "linewidth": 2 if step == 1 else 0.7,
                    "solid_capstyle": "butt",
                }
                line = np.concatenate(segments).T
                (handles[name],) = ax.plot(*line, color=colour, zorder=9 - index, **style)
        ax.set_yticks(rows, [truncate_label(drive or "(no drive)") for drive in lengths])
        ax.set(xlabel=xlabel, ylim=(len(lengths) - 0.4, -0.6))
        ax.spines["left"].set_visible(False)
        ax.tick_params("y", length=0)
        set_integer_ticks(ax.xaxis)
        add_legend(ax, handles)
        return ax
