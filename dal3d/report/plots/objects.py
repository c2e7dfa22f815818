"""Histograms of the queried objects' properties (thesis 5.2.4)."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike

from dal3d.common.config import validate_choice
from dal3d.report.plots.style import add_legend, assign_colours, prepare_axes

type ObjectFeature = Literal["distance", "orientation", "occlusion"]

_DISTANCE_EDGES = range(0, 70, 10)
# By feature: the axis label, the inner bin edges, and the tick labels of all edges or of the bins.
_BINS = {
    "distance": ("distance (m)", _DISTANCE_EDGES[1:], [*map(str, _DISTANCE_EDGES), "\N{INFINITY}"]),
    "orientation": (
        "heading relative to sensor (degrees)",
        range(30, 180, 30),
        [*map(str, range(0, 181, 30))],
    ),
    "occlusion": ("occlusion", [1, 2, 3], ["visible", "partly", "largely", "unknown"]),
}


def plot_objects(
    values: Mapping[str, ArrayLike],
    feature: ObjectFeature,
    *,
    baseline: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a normalised histogram of one feature of each strategy's objects.

    Args:
        values: By strategy, the feature of each object. Non-finite values are ignored.
        feature: "distance" in metres, "orientation" as yaw in radians (its sign is ignored), or
            "occlusion" as KITTI's level, 0 to 3.
        baseline: The strategy to draw in grey.
        ax: The axes to draw on; by default a new figure's.
    """
    validate_choice("feature", feature, _BINS)
    label, edges, tick_labels = _BINS[feature]
    with prepare_axes(ax) as ax:
        columns, width, handles = np.arange(len(edges) + 1), 0.8 / len(values), {}
        for index, (name, colour) in enumerate(assign_colours(values, baseline).items()):
            samples = np.asarray(values[name], np.float64)
            samples = samples[np.isfinite(samples)]
            if feature == "orientation":
                samples = np.degrees(np.arccos(np.cos(samples)))
            counts = np.bincount(np.digitize(samples, edges), minlength=len(columns))
            centres = columns - 0.4 + (index + 0.5) * width
            handles[name] = ax.bar(centres, counts / max(len(samples), 1), width, color=colour)
        ax.set_xticks(
            np.arange(len(tick_labels)) - 0.5 * (len(tick_labels) - len(columns)), tick_labels
        )
        ax.set(xlabel=label, ylabel="fraction of objects")
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        add_legend(ax, handles if len(handles) > 1 else {})
        return ax
