"""Rendering of a `Report` as one HTML page, with its images and CSV files as data URIs."""

import base64
import csv
import io
import warnings
from importlib import resources
from pathlib import Path

import jinja2
from matplotlib import style
from matplotlib.figure import Figure

from dal3d.common.csv_io import escape_csv_formula
from dal3d.report.document import Chart, Download, Report
from dal3d.report.plots.scans import BACKGROUND_COLOUR
from dal3d.report.plots.style import LIGHT_GREY, TEXT_COLOUR

_GENERATOR_TAG = b'<meta name="generator" content="dal3d">'
_LABEL_COLOUR = "#566172"
_RC_PARAMS = {
    "font.size": 9,
    "font.sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"],
    "svg.fonttype": "none",  # The browser renders the text, so every writing system works.
    "svg.hashsalt": "dal3d",
    "text.color": TEXT_COLOUR,
    "axes.edgecolor": LIGHT_GREY,
    "axes.labelcolor": _LABEL_COLOUR,
    "lines.linewidth": 1.6,
    **{f"{axis}tick.color": LIGHT_GREY for axis in "xy"},
    **{f"{axis}tick.labelcolor": _LABEL_COLOUR for axis in "xy"},
}


def render_html(report: Report) -> str:
    """Draw the charts of `report` and return the page."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"svg_uri": _encode_svg, "png_uri": _encode_png, "csv_uri": _encode_csv}
    template = (resources.files(__package__) / "page.html").read_text("utf-8")
    omitted_by_reason: dict[str, list[str]] = {}
    for part_name, reason in report.left_out.items():
        omitted_by_reason.setdefault(reason, []).append(part_name)
    with style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        return environment.from_string(template).render(
            report=report, omitted_by_reason=omitted_by_reason
        )


def is_report_file(path: Path) -> bool:
    """Return whether the file at `path` is a page from `render_html`."""
    with path.open("rb") as file:
        return _GENERATOR_TAG in file.read(1024)


def _make_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _encode_svg(chart: Chart) -> str:
    figure, buffer = Figure((chart.width, chart.height), layout="constrained"), io.BytesIO()
    chart.plot(ax=figure.add_subplot())
    metadata = dict.fromkeys(("Date", "Creator", "Type", "Format"))
    figure.savefig(buffer, format="svg", dpi=200, metadata=metadata)
    return _make_data_uri("image/svg+xml", buffer.getvalue())


def _encode_png(chart: Chart) -> str:
    figure, buffer = Figure((chart.width, chart.height), facecolor=BACKGROUND_COLOUR), io.BytesIO()
    chart.plot(ax=figure.add_axes((0, 0, 1, 1)))
    figure.savefig(buffer, format="png", dpi=200, metadata={"Software": None})
    return _make_data_uri("image/png", buffer.getvalue())


def _encode_csv(download: Download) -> str:
    buffer, rows = io.StringIO(), (download.header, *download.rows)
    csv.writer(buffer).writerows(map(escape_csv_formula, row) for row in rows)
    # Without a byte order mark, Excel assumes a legacy encoding.
    return _make_data_uri("text/csv", buffer.getvalue().encode("utf-8-sig", "replace"))
