"""Learning curves and labelling efficiency."""

from functools import partial

from dal3d.report.document import Chart, Download, PartUnavailableError, Section
from dal3d.report.formatting import format_metric, format_strategy
from dal3d.report.plots import plot_curves, plot_efficiency
from dal3d.report.plots.style import assign_colours
from dal3d.report.sources.base import ReportSource, RoundsBySeed
from dal3d.report.sources.study import StudySource

_MAX_BANDS = 4  # More confidence bands would hide each other.


def build_learning_curves(source: ReportSource) -> Section:
    names = dict.fromkeys([source.strategy, *source.runs_by_strategy])
    evaluated = {name: rounds for name in names if (rounds := source.get_evaluated_rounds(name))}
    if not evaluated or source.metric is None:
        raise PartUnavailableError("no model has been evaluated on held-out frames yet")
    # Test frames differ between seeds, so means are comparable only over the same seeds.
    if seeds := sorted(set.intersection(*map(set, evaluated.values()))):
        evaluated = {name: {s: rounds[s] for s in seeds} for name, rounds in evaluated.items()}
    metric, get_value = format_metric(source.metric), source.results.measure.get_value
    # Only the selected strategy's full models: another strategy may use another learner.
    runs = [r for r in source.runs_by_strategy[source.strategy] if not seeds or r.seed in seeds]
    make_curve, full_rounds = source.results.compute_mean_curve, [[r.full] for r in runs if r.full]
    full_value = make_curve(full_rounds).values.item(0) if full_rounds else None
    baseline, height = source.results.get_baseline(source.strategy), 3.1 + 0.1 * len(evaluated)
    bands = None
    if len(evaluated) > _MAX_BANDS:
        bands = [name for name in evaluated if name in (source.strategy, baseline)]
    charts = [
        Chart(
            f"curve-{cost}",
            f"By {unit}",
            "Frames with more objects cost more to label." * (cost == "boxes"),
            partial(
                plot_curves,
                {k: make_curve([*rounds.values()], cost) for k, rounds in evaluated.items()},
                baseline=baseline,
                bands=bands,
                full=full_value,
                xlabel=f"labelled {unit}",
                ylabel=metric,
            ),
            height=height,
        )
        for cost, unit in source.cost_units.items()
    ]
    charts += _build_efficiency_charts(source, evaluated, metric, baseline, height)
    seed_counts = set(map(len, evaluated.values()))
    text = f"Held-out {metric} after each round"
    if max(seed_counts) > 1:
        count_range = " to ".join(map(str, sorted({min(seed_counts), max(seed_counts)})))
        text += ": pooled over" if source.results.is_pooled else ": the mean of"
        text += f" {count_range} seeds, with its 95% interval"
        text += f" for {' and '.join(map(format_strategy, bands))}." if bands else "."
    else:
        text += ", from one run, so with no interval." if isinstance(source, StudySource) else "."
    costs = {"frames": source.unit, "boxes": "boxes"} | source.cost_units
    rows = [
        (name, seed, r.number, *(getattr(r, cost) for cost in costs), get_value(r.metrics))
        for name, rounds_by_seed in evaluated.items()
        for seed, rounds in rounds_by_seed.items()
        for r in rounds
    ]
    header = "strategy", "seed", "round", *costs.values(), source.metric
    download = Download("curves.csv", header, rows)
    return Section("Learning curves", text, charts, downloads=[download])


def _build_efficiency_charts(
    source: ReportSource,
    evaluated: dict[str, RoundsBySeed],
    metric: str,
    baseline: str | None,
    height: float,
) -> list[Chart]:
    method_runs, baseline_runs, make_curve = {}, {}, source.results.compute_mean_curve
    for name, rounds in evaluated.items():
        baseline_rounds = evaluated.get(source.get_baseline(name) or "", {})
        if seeds := [s for s in rounds if min(len(rounds[s]), len(baseline_rounds.get(s, ()))) > 1]:
            method_runs[name] = [rounds[seed] for seed in seeds]
            baseline_runs[name] = [baseline_rounds[seed] for seed in seeds]
    return [
        Chart(
            f"efficiency-{cost}",
            f"Labelling efficiency in {unit}",
            "Under 1 is better than random. Computed from the mean curves.",
            partial(
                plot_efficiency,
                {name: make_curve(runs, cost) for name, runs in method_runs.items()},
                {name: make_curve(runs, cost) for name, runs in baseline_runs.items()},
                higher_is_better=source.results.measure.sign > 0,
                colours=assign_colours(evaluated, baseline),
                xlabel=f"{metric} reached",
            ),
            height=height,
        )
        for cost, unit in source.cost_units.items()
        if method_runs
    ]
