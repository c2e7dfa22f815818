"""Generate the docs' study tables and plots from studies/results: `python studies/make_docs.py`.

A page's lines between `<!-- results: KIND NAME -->` and `<!-- end -->` are replaced by the table
`TABLES[KIND]` of the entry NAME in studies/results/index.toml.
"""

import csv
import functools
import math
import re
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dal3d.common.formatting import format_percent
from dal3d.loop import MetricConfig
from dal3d.loop.study.results import compute_savings
from dal3d.metrics import LabelSavings, MeanCurve, area_between
from dal3d.metrics.jackknife import Jackknife

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "studies/results"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- results: (\S+) ?(\S*) -->\n).*?(<!-- end -->)", re.S)

type Rows = Iterator[list[str]]


@dataclass(frozen=True, kw_only=True)
class PublishedStudy:
    """An entry of index.toml, which explains the fields."""

    name: str
    metric: str
    units: dict[str, str]
    summary: str = ""
    file: str = ""
    method: str = "default"
    baselines: list[str] = field(default_factory=lambda: ["random", "even"])

    @functools.cached_property
    def measure(self) -> MetricConfig:
        path = ROOT / "studies" / f"{self.file or self.name}.toml"
        return MetricConfig(**tomllib.loads(path.read_text("utf-8")).get("measure", {}))

    @functools.cached_property
    def seed_counts(self) -> dict[str, int]:
        """The number of seeds of each strategy."""
        rows = read_rows(f"{self.name}-jackknife")
        return {row["strategy"]: int(row["seeds"]) for row in rows if row["strategy"] != "full"}

    def read_curve(self, strategy: str, cost: str, seed_count: int) -> MeanCurve | None:
        """Read the curve of `strategy` over its first `seed_count` seeds; None if it has none."""
        curves: dict[str, list[tuple[float, float]]] = {}
        for row in read_rows(self.name):
            if row["strategy"] == strategy:
                curves.setdefault(row["seed"], []).append((float(row[cost]), float(row["value"])))
        if not curves:
            return None
        by_seed = MeanCurve.from_curves([np.transpose(c) for c in curves.values()][:seed_count])
        rows = [
            row
            for row in read_rows(f"{self.name}-jackknife")
            if (row["strategy"], int(row["seeds"])) == (strategy, seed_count)
        ]
        deviations = np.array([[0, *row["deviations"].split()] for row in rows], float).T / 1e6
        drive_count = int(rows[0]["drives"])
        cell_count = len(deviations) - 1 - seed_count - drive_count
        values = deviations + [float(row["value"]) for row in rows]
        jackknife = Jackknife(seed_count, drive_count, cell_count)
        return MeanCurve(by_seed.seed_labels, by_seed.seed_values, values, jackknife)

    def read_pair(self, strategy: str, baseline: str, cost: str) -> list[MeanCurve]:
        """Read the curves of `strategy`, `baseline` and the full model, over their common seeds."""
        seed_count = min(self.seed_counts[strategy], self.seed_counts[baseline])
        return [self.read_curve(name, cost, seed_count) for name in (strategy, baseline, "full")]

    @property
    def level_name(self) -> str:
        return self.measure.get_levels()[0].name

    def compute_savings(self, strategy: str, baseline: str, cost: str) -> LabelSavings:
        method, reference, full = self.read_pair(strategy, baseline, cost)
        return compute_savings(method, reference, full, self.measure.get_levels()[0])

    def format_saving(self, strategy: str, baseline: str, cost: str) -> str:
        if not self.is_compared(strategy, baseline):
            return ""
        savings = self.compute_savings(strategy, baseline, cost)
        _, text, interval = savings.format_cells()
        if not text:
            text = "Not reached"
            interval = (
                f"up to {format_percent(savings.high)}" if -math.inf < savings.high < 1 else ""
            )
        text = text.replace(">", "over ") + f" ({interval.replace('% to', ' to')})" * bool(interval)
        return f"**{text}**" if savings.low > 0 or savings.high < 0 else text

    def format_gain(self, strategy: str, baseline: str, cost: str) -> str:
        if not self.is_compared(strategy, baseline):
            return ""
        return self.format_area(strategy, baseline, cost)

    def format_area(self, strategy: str, baseline: str, cost: str) -> str:
        area = area_between(*self.read_pair(strategy, baseline, cost)[:2])
        if math.isnan(area.gain):
            return ""
        gain, interval = area.format_cells()
        text = gain + f" ({interval})" * bool(interval)
        return f"**{text}**" if area.low > 0 or area.high < 0 else text

    def is_compared(self, strategy: str, baseline: str) -> bool:
        """Return whether `baseline` ran, and precedes `strategy` if both are baselines."""
        order = [*self.baselines, strategy]
        return baseline in self.baselines and order.index(baseline) < order.index(strategy)


@functools.cache
def read_rows(name: str) -> list[dict[str, str]]:
    with (RESULTS_DIRECTORY / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@functools.cache
def read_index() -> dict[str, PublishedStudy]:
    tables = tomllib.loads((RESULTS_DIRECTORY / "index.toml").read_text("utf-8"))
    return {name: PublishedStudy(name=name, **table) for name, table in tables.items()}


def iter_summary_rows(_: str) -> Rows:
    """The method's savings in each study that has a `summary` and results."""
    yield [
        "study",
        "seeds",
        "level",
        "saved over random",
        "over even spacing",
        "mean gain over random",
    ]
    for study in read_index().values():
        if not (study.summary and (RESULTS_DIRECTORY / f"{study.name}.csv").exists()):
            continue
        cost, random = next(iter(study.units)), study.baselines[0]
        yield [
            study.summary,
            str(study.seed_counts[study.method]),
            study.level_name,
            *(study.format_saving(study.method, name, cost) for name in (random, "even")),
            study.format_gain(study.method, random, cost),
        ]


def iter_strategy_rows(name: str) -> Rows:
    """The method and the baselines, in each cost."""
    study = read_index()[name]
    yield [
        *("strategy", "seeds", f"needs, for {study.level_name}"),
        *(f"{what} over `{b}`" for what in ("saved", "mean gain") for b in study.baselines),
    ]
    for cost, unit in study.units.items():
        for strategy, seed_count in study.seed_counts.items():
            if strategy in (study.method, *study.baselines):
                needed = study.compute_savings(strategy, strategy, cost).format_cells()[0]
                yield [
                    *(f"`{strategy}`", str(seed_count), f"{needed.replace('>', 'over ')} {unit}"),
                    *(study.format_saving(strategy, b, cost) for b in study.baselines),
                    *(study.format_gain(strategy, b, cost) for b in study.baselines),
                ]


def iter_other_rows(name: str) -> Rows:
    """The remaining strategies, on the seeds that they ran with."""
    study = read_index()[name]
    method, baseline = study.method, study.baselines[0]
    yield [
        "strategy",
        "seeds",
        "cost",
        f"mean gain over `{baseline}`",
        f"mean gain of `{method}` over it",
    ]
    for strategy, seed_count in study.seed_counts.items():
        for cost, unit in study.units.items() if strategy not in (method, *study.baselines) else ():
            pairs = (strategy, baseline), (method, strategy)
            yield [
                f"`{strategy}`",
                str(seed_count),
                unit,
                *(study.format_area(*p, cost) for p in pairs),
            ]


def iter_round_rows(name: str) -> Rows:
    """The first baseline's curve, and the method's lead over it in each round."""
    study = read_index()[name]
    (cost, unit), baseline_name = next(iter(study.units.items())), study.baselines[0]
    method, baseline, full = study.read_pair(study.method, baseline_name, cost)
    differences = 100 * (method.values - baseline.values)
    radii = method.jackknife.compute_interval(differences)[1] - differences[0]
    rounds = zip(baseline.labels[0], baseline.values[0], differences[0], radii, strict=True)
    columns = [[unit, f"`{baseline_name}`, {study.metric} in %", f"`{study.method}`"]]
    for count, value, difference, radius in rounds:
        lead = f"{difference:+z.1f}" + f" ± {radius:.1f}" * math.isfinite(radius)
        columns.append([f"{count:,.0f}", f"{100 * value:.1f}", lead])
    if full:
        columns.append(
            [f"full: {full.labels.item(0):,.0f}", f"{100 * full.values.item(0):.1f}", ""]
        )
    yield from map(list, zip(*columns, strict=True))


def iter_share_rows(name: str) -> Rows:
    """Each strategy's last round, as a share of the full model's costs and value."""
    study = read_index()[name]
    costs = (f"share of {unit}" for unit in study.units.values())
    yield ["last round of", "seeds", *costs, study.metric, f"share of full {study.metric}"]
    for strategy, seed_count in study.seed_counts.items():
        pairs = [study.read_pair(strategy, strategy, cost)[1:] for cost in study.units]
        value, full_value = (curve.values[0, -1] for curve in pairs[0])
        yield [
            *(f"`{strategy}`", str(seed_count)),
            *(f"{curve.labels[0, -1] / full.labels.item(0):.1%}" for curve, full in pairs),
            *(f"{100 * value:.1f}", f"{value / full_value:.0%}"),
        ]


TABLES: dict[str, Callable[[str], Rows]] = {
    "shares": iter_share_rows,
    "summary": iter_summary_rows,
    "strategies": iter_strategy_rows,
    "others": iter_other_rows,
    "rounds": iter_round_rows,
}


def fill_tables(text: str) -> str:
    """Return the page `text` with each results block generated anew."""

    def format_block(match: re.Match[str]) -> str:
        header, *rows = TABLES[match[2]](match[3])
        lines = (f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
        return match[1] + "".join(lines).replace("|  ", "| ") + match[4]

    return BLOCK.sub(format_block, text)


def draw_curves(study: PublishedStudy, path: Path) -> None:
    """Plot the strategies of `study` that ran with all seeds."""
    from matplotlib import pyplot as plt
    from matplotlib.ticker import NullFormatter, StrMethodFormatter
    from PIL import Image

    from dal3d.report.plots import plot_curves

    seed_count = max(study.seed_counts.values())
    names = [name for name, count in study.seed_counts.items() if count == seed_count]
    figure = plt.figure(figsize=(5 * len(study.units), 4), layout="constrained")
    axes = figure.subplots(1, len(study.units), squeeze=False)[0]
    for (cost, unit), ax in zip(study.units.items(), axes, strict=True):
        full = study.read_curve("full", cost, seed_count)
        plot_curves(
            {name: study.read_curve(name, cost, seed_count) for name in names},
            baseline=study.baselines[0],
            bands=(),  # They would mostly show the variance between drives, which pairing removes.
            full=full and full.values.item(0),
            xlabel=f"labelled {unit}",
            ylabel=study.metric,
            ax=ax,
        )
        ax.set_xscale("log", base=10 if cost == "points" else 2)
        ax.xaxis.set(
            major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter()
        )
    figure.savefig(path, dpi=100)
    plt.close(figure)
    Image.open(path).convert("RGB").quantize(128).save(path, optimize=True)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(text := fill_tables(page.read_text("utf-8")), "utf-8")
        for study_name in read_index().keys() & re.findall(r"\(images/([\w-]+)\.png\)", text):
            draw_curves(read_index()[study_name], ROOT / f"docs/images/{study_name}.png")
