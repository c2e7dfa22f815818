"""The colours and axis styling that all plots share."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

type ArtistOptions = dict[str, Any]

BLUE, ORANGE, GREEN = "#1f6fd0", "#e8710a", "#0f9d78"
GREY, LIGHT_GREY, GRID_COLOUR, TEXT_COLOUR = "#737d8c", "#ccd2db", "#e8ebf0", "#1c2430"
PALETTE = (
    *(BLUE, ORANGE, GREEN, "#c2409a", "#7a5bd6", "#c9a200", "#d43d3d", "#2bb3d6", "#8a5a36"),
    *("#76a81e", "#ff9db1", "#0d4a80", "#ffc47a", "#86d8b8", "#b9a5f2", "#7d1f4e", "#e6e05a"),
    *("#a3c6f0", "#2f6140", "#c7a98c"),
)
_MAX_LABEL_LENGTH = 24


@contextmanager
def prepare_axes(ax: Axes | None, *, grid: bool = True) -> Iterator[Axes]:
    """Yield `ax`, or new pyplot axes, in the shared style; `grid` adds horizontal lines.

    On exit it disables mathtext, so that a name with dollar signs is drawn literally.
    """
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    if grid:
        ax.yaxis.grid(color=GRID_COLOUR)
    yield ax
    for text in ax.findobj(Text):
        text.set(parse_math=False, usetex=False)


def truncate_label(label: str) -> str:
    """Shorten `label` to one line by eliding its middle, since drive names differ at the end."""
    label = "".join(character if character.isprintable() else " " for character in label)
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    return f"{label[:8]}…{label[9 - _MAX_LABEL_LENGTH :]}"


def assign_colours(names: Iterable[str], baseline: str | None = None) -> dict[str, str]:
    """Map `names` to successive palette colours, and `baseline` to grey."""
    palette = itertools.cycle(PALETTE)
    return {name: GREY if name == baseline else next(palette) for name in names}


def add_legend(ax: Axes, handles: Mapping[str, Any]) -> None:
    """Add a legend of `handles`, by label, above `ax`, where it covers no data."""
    if not handles:
        return
    labels = list(map(truncate_label, handles))
    widths = [len(label) + 6 for label in labels]  # In characters.
    ax.legend(
        list(handles.values()),
        labels,
        ncols=len(labels) if sum(widths) <= 60 else max(1, 60 // max(widths)),
        frameon=False,
        loc="lower left",
        bbox_to_anchor=(0, 1.03),
        borderaxespad=0,
        borderpad=0,
        handlelength=1.3,
        handletextpad=0.5,
        columnspacing=1.2,
    )


def set_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
