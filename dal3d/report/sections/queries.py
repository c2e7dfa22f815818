"""The queried classes and objects, compared with random (thesis fig. 4.9 and 5.2.4)."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

from dal3d.data import Boxes
from dal3d.data.scan import Array
from dal3d.report.document import Chart, PartUnavailableError, Section
from dal3d.report.formatting import format_strategy
from dal3d.report.label_statistics import compute_label_statistics
from dal3d.report.plots import plot_class_counts, plot_class_queries, plot_objects
from dal3d.report.plots.objects import ObjectFeature
from dal3d.report.sections.class_metrics import MAX_CLASSES
from dal3d.report.sources.base import ReportSource
from dal3d.report.sources.study import StudySource

_FEATURES: tuple[ObjectFeature, ...] = ("distance", "orientation", "occlusion")


def build_queried_classes(source: ReportSource) -> Section:
    statistics = compute_label_statistics(source)
    round_counts, pool_counts = statistics.round_counts, statistics.pool_counts
    totals = {strategy: sum(rounds, Counter[str]()) for strategy, rounds in round_counts.items()}
    classes = [name for name, _ in sum(totals.values(), pool_counts).most_common(MAX_CLASSES)]
    if not classes:
        raise PartUnavailableError("the labelled frames contain no object")

    def make_row(counts: Counter[str]) -> list[int]:
        return [counts[name] for name in classes]

    height, unit = max(3.3, 1 + 0.2 * len(classes)), statistics.label_unit
    rows = {strategy: make_row(counts) for strategy, counts in totals.items()}
    plot = partial(plot_class_counts, rows, classes, baseline=source.baseline, xlabel=unit)
    charts = [Chart("class-counts", f"Labelled {unit} by class", "", plot, height=height)]
    if source.baseline:
        queried, baseline = (list(map(make_row, rounds)) for rounds in round_counts.values())
        caption = (
            f"The fraction of each class's {unit} in the pool that "
            f"{format_strategy(source.strategy)} had labelled, minus that for "
            f"{format_strategy(source.baseline)}. Picking frames with many objects raises all "
            "classes, and a small difference may be chance."
        )
        plot = partial(plot_class_queries, queried, baseline, make_row(pool_counts), classes)
        charts.append(Chart("class-queries", "Compared with random", caption, plot, height=height))
    return Section("Classes queried", _describe_sample(source, statistics.sample_size), charts)


def build_queried_objects(source: ReportSource) -> Section:
    statistics = compute_label_statistics(source)
    if not any(statistics.boxes.values()):
        raise PartUnavailableError("distance, orientation and occlusion require box labels")
    charts = []
    for feature in _FEATURES:
        values = {
            strategy: np.concatenate([np.empty(0), *_extract_feature(boxes, feature)])
            for strategy, boxes in statistics.boxes.items()
        }
        if any(map(len, values.values())):
            plot = partial(plot_objects, values, feature, baseline=source.baseline)
            charts.append(Chart(feature, feature.capitalize(), "", plot, 3.7, 2.8))
    text = "All classes combined. " + "The labels record no occlusion. " * (len(charts) < 3)
    text += _describe_sample(source, statistics.sample_size)
    return Section("Objects queried", text, charts, column_count=3)


def _extract_feature(frame_boxes: list[Boxes], feature: ObjectFeature) -> Iterator[Array]:
    for boxes in frame_boxes:
        values = boxes.values.numpy()
        if feature == "distance":
            yield np.hypot(values[:, 0], values[:, 1])
        elif feature == "orientation":
            yield values[:, 6]
        elif boxes.occlusion is not None:
            yield np.where(boxes.occlusion.numpy() < 0, 3, boxes.occlusion.numpy())


def _describe_sample(source: ReportSource, sample_size: int | None) -> str:
    is_study = isinstance(source, StudySource)
    text = "From the ground truth, over all seeds." if is_study else "From the labelled picks."
    if sample_size:
        text += f" Estimated from {sample_size:,} {source.unit}, so rare classes are imprecise."
    return text
