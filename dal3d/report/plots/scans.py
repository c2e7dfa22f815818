"""Images of one frame: a 2D array, or rasterised points with boxes."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.patheffects import withStroke
from numpy.typing import ArrayLike

from dal3d.data.scan import Array
from dal3d.report.plots.style import PALETTE, prepare_axes

BACKGROUND_COLOUR = "#10151d"
SCORE_COLOURMAP = ListedColormap(colormaps["inferno"](np.linspace(0.1, 1, 64)))
CLASS_COLOURMAP = ListedColormap(PALETTE)
_POINT_COLOURMAP = ListedColormap(colormaps["bone"](np.linspace(0.3, 0.8, 32)))


def plot_image(
    values: ArrayLike,
    *,
    cmap: str | Colormap = SCORE_COLOURMAP,
    limits: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a range image, a class map or a score map.

    Args:
        values: Pixels [H, W]. NaN marks an empty pixel.
        cmap: A Matplotlib colour map.
        limits: The values at both ends of `cmap`; by default the minimum and maximum.
        ax: The axes to draw on; by default a new figure's.
    """
    low, high = limits or (None, None)
    with prepare_axes(ax, grid=False) as ax:
        colourmap = colormaps.get_cmap(cmap).with_extremes(bad=BACKGROUND_COLOUR)
        image = ax.imshow(np.asarray(values), colourmap, aspect="auto", interpolation="nearest")
        image.set_clim(low, high)
        ax.set_axis_off()
        return ax


def plot_points(
    points: ArrayLike,
    extent: tuple[float, float, float, float],
    *,
    cmap: str | Colormap = _POINT_COLOURMAP,
    limits: tuple[float, float] | None = None,
    outlines: ArrayLike = (),
    colours: Sequence[str] | ArrayLike = (),
    filled: bool = False,
    width: int = 360,
    dilation: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Rasterise points, keeping the maximum value per pixel, and draw polygons over them.

    Args:
        points: x, y and a value, [N, 3].
        extent: The visible (left, right, bottom, top), in the unit of x and y.
        cmap: A Matplotlib colour map.
        limits: The values at both ends of `cmap`; by default the 5th and 95th percentiles.
        outlines: The polygons' corners, [K, 4, 2].
        colours: The colour of each polygon.
        filled: Whether to fill the polygons.
        width: The image width in pixels.
        dilation: The number of empty pixels, rightward and downward, that a point also fills.
        ax: The axes to draw on; by default a new figure's.
    """
    x, y, values = np.asarray(points, np.float64).T
    left, right, bottom, top = extent
    grid = np.full((max(1, round(width * (top - bottom) / (right - left))), width), np.nan)
    is_inside = (x >= left) & (x < right) & (y > bottom) & (y <= top)
    rows = ((top - y[is_inside]) / (top - bottom) * len(grid)).astype(int)
    columns = ((x[is_inside] - left) / (right - left) * width).astype(int)
    np.fmax.at(grid, (rows.clip(max=len(grid) - 1), columns.clip(max=width - 1)), values[is_inside])
    for _ in range(dilation):
        for view in grid, grid.T:
            view[:, 1:] = np.where(np.isnan(view[:, 1:]), view[:, :-1], view[:, 1:])
    if limits is None and np.isfinite(grid).any():
        low, high = np.nanquantile(grid, [0.05, 0.95])
        limits = low, high
    ax = plot_image(grid, cmap=cmap, limits=limits, ax=ax)
    ax.images[-1].set_extent(extent)
    polygons = PolyCollection(list(np.reshape(outlines, (-1, 4, 2))), linewidth=1.3)
    ax.add_collection(polygons, autolim=False)
    polygons.set(edgecolor=colours, facecolor=colours if filled else "none")
    polygons.set_alpha(0.7 if filled else None)
    if not filled:
        polygons.set_path_effects([withStroke(linewidth=2.8, foreground=BACKGROUND_COLOUR)])
    ax.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
    return ax


def compute_bev_corners(boxes: ArrayLike) -> Array:
    """Return the bird's-eye view corners [K, 4, 2] of `boxes` [K, 7]."""
    x, y, _, length, width, _, yaw = np.asarray(boxes, np.float64)[:, :7, None].swapaxes(0, 1)
    corners = length * [0.5, 0.5, -0.5, -0.5] + 1j * width * [0.5, -0.5, -0.5, 0.5]
    transformed = x + 1j * y + corners * np.exp(1j * yaw)
    return np.stack([transformed.real, transformed.imag], -1)
