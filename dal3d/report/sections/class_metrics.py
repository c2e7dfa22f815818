"""The per-class metric in each round (Duong et al., 3.2)."""

import re
from collections.abc import Mapping
from functools import partial

import numpy as np

from dal3d.data.scan import Array
from dal3d.loop import RoundRecord
from dal3d.report.document import Chart, PartUnavailableError, Section
from dal3d.report.formatting import format_metric, format_strategy
from dal3d.report.plots import plot_class_rounds
from dal3d.report.sources.base import ReportSource

MAX_CLASSES = 40


def build_class_metrics(source: ReportSource) -> Section:
    rounds_by_seed = source.get_evaluated_rounds(source.strategy)
    if not rounds_by_seed:
        raise PartUnavailableError("no model has been evaluated on held-out frames yet")
    rounds = list(zip(*rounds_by_seed.values(), strict=False))  # [round][seed]
    latest_metrics = rounds[-1][0].metrics  # A campaign may have started with a single class.
    per_class_keys = [k for k, v in latest_metrics.items() if isinstance(v, Mapping) and len(v) > 1]
    if not per_class_keys:
        raise PartUnavailableError("the learner has no per-class metric")
    base_key = re.sub(r"\.(?!\d).*", "", source.metric or "")  # "iou.car" becomes "iou".
    key = next((key for key in per_class_keys if key.endswith(base_key)), per_class_keys[0])
    names = list({n: None for records in rounds for r in records for n in r.metrics.get(key, ())})

    def compute_mean(records: tuple[RoundRecord, ...]) -> Array:
        rows = [[r.metrics.get(key, {}).get(name, np.nan) for name in names] for r in records]
        mean: Array = np.ma.masked_invalid(np.array(rows, np.float64)).mean(0).filled(np.nan)
        return mean

    values = np.stack([compute_mean(records) for records in rounds])
    full_records = tuple(run.full for run in source.runs_by_strategy[source.strategy] if run.full)
    reference = compute_mean(full_records) if full_records else values[-1]
    present = np.flatnonzero(np.isfinite(values).any(0))
    if not np.isfinite(reference).any():
        raise PartUnavailableError("the held-out frames contain none of the classes")
    centre, metric = float(np.nanmean(reference)), format_metric(key.removeprefix("class_"))
    columns = present[np.argsort(-values[-1, present], kind="stable")][-MAX_CLASSES:]
    plot = partial(
        plot_class_rounds,
        values[:, columns],
        [names[column] for column in columns],
        [float(np.mean([r.get_cost(source.main_cost) for r in records])) for records in rounds],
        xlabel=f"labelled {source.cost_units[source.main_cost]}",
    )
    reference_name = "the model trained on the whole pool" if full_records else "the last model"
    height = 0.9 + 0.2 * max(len(columns), 6)
    charts = [
        Chart("class-metric", f"Class {metric} by round", "In percent.", plot, height=height),
        Chart(
            "class-deviation",
            "Deviation from the mean",
            f"Percentage points from {centre:.0%}, the mean over classes for {reference_name}.",
            partial(plot, centre=centre),
            height=height,
        ),
    ]
    text = f"For {format_strategy(source.strategy)}, averaged over seeds. " * (len(rounds[0]) > 1)
    text += f"The {MAX_CLASSES} classes with the lowest values. " * (len(present) > MAX_CLASSES)
    text += "A class that stays low may need more labels, or better ones."
    return Section("Classes learnt", text, charts)
