"""`dal3d results` and `dal3d distil`, which read what `dal3d run` stores."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dal3d.cli.options import general
from dal3d.cli.output import log_message, print_json, print_table, validate_output_path
from dal3d.common.formatting import format_count

if TYPE_CHECKING:
    from dal3d.loop import Results

ResultsArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="The output directory of `dal3d run`.")
]
MetricOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The metric; by default the study's.")
]


def show_results(
    directory: ResultsArgument,
    metric: MetricOption = None,
    points: Annotated[
        list[float] | None,
        typer.Option(metavar="N", help="Target N points under the full model. Repeatable."),
    ] = None,
    shares: Annotated[
        list[float] | None,
        typer.Option(
            "--share",
            metavar="X",
            help="Target this fraction of the full model's metric, such as 0.95. Repeatable.",
        ),
    ] = None,
    levels: Annotated[
        list[float] | None,
        typer.Option("--level", metavar="X", help="Target this metric value. Repeatable."),
    ] = None,
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Compare with this strategy too. Repeatable."),
    ] = None,
    curves: Annotated[
        bool, typer.Option("--curves", help="Print the learning curves over all seeds.")
    ] = False,
    rounds: Annotated[
        bool, typer.Option("--rounds", help="Print each seed's rounds and their checkpoints.")
    ] = False,
    as_json: general.JsonFlag = False,
) -> None:
    """Print a study's label savings, for any metric and level."""
    overrides = {"metric": metric, "points": points, "shares": shares, "levels": levels}
    with _open_results(directory, against=against, **overrides) as results:
        if curves or rounds:
            _print_rows(_iter_round_rows(results) if rounds else _iter_curve_rows(results), as_json)
        elif as_json:
            rows = results.savings() + results.compute_extra_savings()
            print_json([dataclasses.asdict(row) for row in rows])
        else:
            print_savings(results)


def distil_subset(
    directory: ResultsArgument,
    share: Annotated[
        float, typer.Option(metavar="X", help="The fraction of the full model's metric to reach.")
    ] = 0.95,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The id list to write.")] = Path(
        "distilled.txt"
    ),
    strategy: Annotated[
        str | None, typer.Option(metavar="NAME", help="Search only this strategy's rounds.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Search only this seed's rounds.")
    ] = None,
    metric: MetricOption = None,
    overwrite: general.OverwriteFlag = False,
) -> None:
    """List a study's smallest training set that reached a target."""
    validate_output_path(out, overwrite)
    with _open_results(directory, metric=metric) as results:
        subset = results.distil(share, strategy, seed)
        subset.save(out, overwrite=overwrite)
        assert subset.run.full is not None
        cost, unit = next(iter(results.cost_units.items()))
        size, full_size = subset.round.get_cost(cost), subset.run.full.get_cost(cost)
        print(
            f"Wrote {out}: {size:,} of {full_size:,} {unit}, from "
            f"{subset.run.name}, seed {subset.run.seed}, round {subset.round.number}; "
            f"{results.metric} {subset.value:.3f} against {subset.full:.3f} for the full model."
        )


def print_savings(results: "Results") -> None:
    """Print the savings at each level of `results` and the areas, or else the curves."""
    rows, extra_rows = results.savings(), results.compute_extra_savings()
    cost_titles, first_cost = results.cost_units, next(iter(results.cost_units))
    show_baseline = len({row.baseline for row in rows + extra_rows}) > 1
    header = ["strategy", *["against"] * show_baseline, "level", "reached"]
    header += [cell for title in cost_titles.values() for cell in (title, "saved", "95% interval")]
    for index, level in enumerate(dict.fromkeys(row.level for row in rows)):
        table = [
            [
                row.strategy,
                *[row.baseline or ""] * show_baseline,
                f"{row.value:.3f}",
                "{0.reached}/{0.seeds}".format(getattr(row, first_cost)),
                *(
                    cell or "-"
                    for cost in cost_titles
                    for cell in getattr(row, cost).format_cells()
                ),
            ]
            for row in rows + extra_rows
            if row.level == level
        ]
        print("\n" * (index > 0) + f"Labels needed for {results.metric} at {level}:")
        print_table([header, *table], left_columns=1 + show_baseline)
    if rows:
        _print_areas(results)
    runs = list(itertools.chain(*results.get_runs_by_strategy().values()))
    if not results.measure.get_levels():
        _print_rows(_iter_curve_rows(results), as_json=False)
        log_message("To compute savings, set [measure] levels, or run `dal3d results --level`.")
    if results.simulated and any(run.stopped for run in runs):
        print("\nThe data is simulated.")
    if rows and not any(row.baseline for row in rows):
        log_message("Savings require a random baseline: add [strategies.random] to the study.")
    if unfinished_count := sum(not run.stopped for run in runs):
        total = format_count(len(runs), "run")
        log_message(f"{unfinished_count:,} of {total} are unfinished, and excluded.")


def _print_areas(results: "Results") -> None:
    table = [
        [
            row.strategy,
            row.baseline,
            *(c or "-" for a in row.areas.values() for c in a.format_cells()),
        ]
        for row in results.compute_areas()
    ]
    if table:
        header = [c for unit in results.cost_units.values() for c in (f"by {unit}", "95% interval")]
        print(f"\nMean gain in {results.metric} over the whole curve, in hundredths:")
        print_table([["strategy", "against", *header], *table], left_columns=2)


def _open_results(directory: Path, **overrides: Any) -> "Results":
    from dal3d.loop import Results

    results = Results(directory, **{name: value for name, value in overrides.items() if value})
    if results.get_note("campaign") is not None:
        results.close()
        raise ValueError(
            f"{directory} contains a campaign, not a study; use `dal3d campaign status`"
        )
    return results


def _get_cost_columns(results: "Results") -> dict[str, str]:
    return {"frames": results.unit, "boxes": "boxes"} | results.cost_units


def _iter_round_rows(results: "Results") -> Iterator[dict[str, Any]]:
    columns = _get_cost_columns(results)
    for run in itertools.chain(*results.get_runs_by_strategy().values()):
        for record in filter(None, [*results.rounds(run), run.full]):
            yield {
                "strategy": run.name,
                "seed": run.seed,
                "round": "full" if record.number < 0 else record.number,
                **{title: getattr(record, cost) for cost, title in columns.items()},
                "value": results.measure.get_value(record.metrics),
                "checkpoint": str(results.get_model_path(record.models[0])),
            }


def _iter_curve_rows(results: "Results") -> Iterator[dict[str, Any]]:
    """Yield a row per strategy and round of `results`, over the finished seeds."""
    columns = _get_cost_columns(results)
    for name, strategy_runs in results.get_runs_by_strategy().items():
        runs = [run for run in strategy_runs if run.stopped]
        full_rounds = [[run.full] for run in runs if run.full]
        for rounds_by_seed in filter(None, [list(map(results.rounds, runs)), full_rounds]):
            curves = {t: results.compute_mean_curve(rounds_by_seed, c) for c, t in columns.items()}
            for number, value in enumerate(curves["boxes"].values[0].tolist()):
                yield {
                    "strategy": name,
                    "seeds": len(runs),
                    "round": "full" if rounds_by_seed is full_rounds else number,
                    **{title: round(curve.labels[0, number]) for title, curve in curves.items()},
                    "value": value,
                }


def _print_rows(rows: Iterable[dict[str, Any]], as_json: bool) -> None:
    rows = list(rows)
    if as_json:
        print_json(rows)
    elif rows:
        table = [[format(v, ".4f" if k == "value" else "") for k, v in row.items()] for row in rows]
        print_table([list(rows[0]), *table])
