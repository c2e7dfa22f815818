"""Write a finished study's curves to studies/results, from which `make_docs.py` reads them.

    python studies/export_curves.py runs/NAME [METRIC]

NAME.csv has each seed's curve. NAME-jackknife.csv has the curves pooled over the first `seeds`
seeds, and their `deviations`, in millionths, without each seed, then each drive, then each cell.
With METRIC, the files' names start with NAME-METRIC.
"""

import csv
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dal3d.loop import Results

RESULTS_DIRECTORY = Path(__file__).with_name("results")


def export_curves(results: Results, name: str) -> None:
    runs_by_strategy = results.get_runs_by_strategy()
    if not all(run.stopped for runs in runs_by_strategy.values() for run in runs):
        raise ValueError(f"{results.directory} has unfinished runs")
    longest_runs = max(runs_by_strategy.values(), key=len)
    rounds = {name: list(map(results.rounds, runs)) for name, runs in runs_by_strategy.items()}
    rounds["full"] = [[run.full] for run in longest_runs if run.full]
    curve_rows = [
        {"strategy": strategy, "seed": run.seed, "round": number}
        | {cost: getattr(record, cost) for cost in results.cost_units}
        | {"value": f"{results.measure.get_value(record.metrics):.5f}"}
        for strategy, rounds_by_seed in rounds.items()
        for run, records in zip(longest_runs, rounds_by_seed, strict=False)
        for number, record in enumerate(records)
    ]
    write_rows(RESULTS_DIRECTORY / f"{name}.csv", curve_rows)
    write_rows(RESULTS_DIRECTORY / f"{name}-jackknife.csv", list(iter_pooled_rows(results, rounds)))


def iter_pooled_rows(results: Results, rounds: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each strategy's pooled rounds, over as many seeds as any strategy has."""
    seed_counts = sorted({len(rounds_by_seed) for rounds_by_seed in rounds.values()} - {0})
    for strategy, rounds_by_seed in rounds.items():
        for seed_count in (count for count in seed_counts if count <= len(rounds_by_seed)):
            curve = results.compute_mean_curve(rounds_by_seed[:seed_count])
            for number, (value, *replicates) in enumerate(curve.values.T):
                yield {
                    "strategy": strategy,
                    "seeds": seed_count,
                    "drives": curve.jackknife.drive_count,
                    "round": number,
                    "value": f"{value:.6f}",
                    "deviations": " ".join(str(round(1e6 * (r - value))) for r in replicates),
                }


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    directory, *metrics = sys.argv[1:]
    with Results(directory, **({"metric": metrics[0]} if metrics else {})) as study_results:
        export_curves(study_results, "-".join([Path(directory).name, *metrics]))
