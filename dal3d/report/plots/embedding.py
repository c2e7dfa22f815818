"""t-SNE of the pool, the picks and augmented samples (Duong et al., 3.4)."""

import itertools
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from dal3d.data.scan import Array
from dal3d.report.plots.style import (
    BLUE,
    GREEN,
    ORANGE,
    TEXT_COLOUR,
    ArtistOptions,
    add_legend,
    prepare_axes,
)

_GROUP_STYLES = ((ORANGE, "o"), (BLUE, "s"), (GREEN, "^"), (TEXT_COLOUR, "D"))


def plot_tsne(
    pool: ArrayLike,
    groups: Mapping[str, ArrayLike],
    *,
    scores: ArrayLike | None = None,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot a t-SNE of the pool's embeddings, with groups of other embeddings on top.

    Args:
        pool: Embeddings [N, K].
        groups: By legend label, embeddings [M, K].
        scores: The pool's scores [N]. A higher rank is drawn darker.
        seed: The random seed of t-SNE.
        ax: The axes to draw on; by default a new figure's.
    """
    parts = [np.asarray(part, np.float32) for part in (pool, *groups.values())]
    offsets = np.cumsum([len(part) for part in parts])
    pool_xy, *groups_xy = np.split(_compute_tsne(np.concatenate(parts), seed), offsets[:-1])
    shade = np.full(len(pool_xy), 0.4)
    if scores is not None:
        shade = np.argsort(np.argsort(scores)) / max(len(pool_xy) - 1, 1)
    with prepare_axes(ax, grid=False) as ax:
        handles = {}
        if len(pool_xy):
            x, y = pool_xy.T
            ax.scatter(x, y, s=16, c=shade, cmap="Greys", vmin=-0.45, vmax=1.5, linewidths=0)
            (handles["pool"],) = ax.plot([], [], "o", color="#a8a8a8", markersize=4)
        for name, points, (colour, marker) in zip(
            groups, groups_xy, itertools.cycle(_GROUP_STYLES)
        ):
            style: ArtistOptions = {"color": colour, "markersize": 5, "markeredgecolor": "w"}
            (handles[name],) = ax.plot(*points.T, marker, markeredgewidth=0.5, **style)
        ax.set_axis_off()
        add_legend(ax, handles)
        return ax


def _compute_tsne(rows: Array, seed: int) -> Array:
    from sklearn.manifold import TSNE

    if rows.ndim != 2 or rows.shape[1] < 2 or len(np.unique(rows, axis=0)) < 3:
        raise ValueError(
            "t-SNE requires 3 distinct embeddings of 2 or more dimensions; pool and groups have "
            f"the combined shape {list(rows.shape)}"
        )
    perplexity = min(30, max(1, (len(rows) - 1) / 4))
    tsne = TSNE(perplexity=perplexity, max_iter=500, angle=0.7, random_state=seed)
    xy: Array = tsne.fit_transform(rows)
    return xy
