"""The content of a report, before rendering."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from matplotlib.axes import Axes

type PlotFunction = Callable[..., Axes]
type ColumnType = Literal["number", "name", "text"]


@dataclass(frozen=True)
class Chart:
    """A figure that `plot(ax=None)` draws. `width` and `height` are in inches."""

    name: str
    title: str
    caption: str
    plot: PlotFunction = field(repr=False)
    width: float = 4.6
    height: float = 3.2


@dataclass(frozen=True)
class Table:
    """Formatted cells. `row_groups` has a heading per row, which is shown where it changes."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    column_types: Sequence[ColumnType]
    caption: str = ""
    row_groups: Sequence[str] = ()


@dataclass(frozen=True)
class Download:
    """A CSV file embedded in the page."""

    name: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]] = field(repr=False)


@dataclass(frozen=True)
class GalleryCard:
    """A picked frame. `legend` maps each class in its `images` to a colour."""

    title: str
    reason: str
    images: Sequence[Chart]
    legend: dict[str, str]


@dataclass(frozen=True)
class Section:
    """A part of the page. With a `column_count` of 1, it takes half the page's width."""

    title: str
    text: str = ""
    charts: Sequence[Chart] = ()
    table: Table | None = None
    cards: Sequence[GalleryCard] = ()
    downloads: Sequence[Download] = ()
    column_count: Literal[1, 2, 3, 6] = 2


@dataclass(frozen=True)
class ReportSummary:
    """The page's header. `statistics` are pairs of a formatted value and its label."""

    headline: str
    text: str
    statistics: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Report:
    """The result of `read_report`. `left_out` maps each omitted part to the reason."""

    title: str
    tags: Sequence[str]
    answer: ReportSummary
    sections: dict[str, Section]
    left_out: dict[str, str]

    @property
    def charts(self) -> dict[str, Chart]:
        """The charts of all sections, by name."""
        return {chart.name: chart for section in self.sections.values() for chart in section.charts}


class PartUnavailableError(Exception):
    """A part of the report has no data. The message appears in `Report.left_out`."""
