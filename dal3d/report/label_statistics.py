"""Class counts and boxes of the picked frames, computed from all of them or from a sample."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from dal3d.data import Boxes, Frame
from dal3d.data.region import is_region_id
from dal3d.data.scan import Array
from dal3d.learners.class_mapping import build_class_indices
from dal3d.loop.oracle import count_region_classes
from dal3d.loop.units import get_frame_id, group_by_frame
from dal3d.report.document import PartUnavailableError
from dal3d.report.limits import subsample_items
from dal3d.report.sources.base import ReportSource, cache_result
from dal3d.report.sources.study import StudySource

type FrameIds = list[str]

# The number of frames whose labels take a few seconds to read, by label unit.
MAX_FRAMES = {"points": 1500, "objects": 12_000, "samples": 100_000}


@dataclass(frozen=True)
class LabelStatistics:
    """The labels of the selected strategy and of its baseline, in that order.

    Attributes:
        label_unit: What is counted: "points", "objects" or "samples".
        round_counts: By strategy, the class counts that each round added, averaged over seeds.
        pool_counts: The class counts of the entire pool; empty without a baseline.
        boxes: By strategy, the boxes of each queried frame.
        sample_size: The number of frames read, or None if all were.
    """

    label_unit: str
    round_counts: dict[str, list[Counter[str]]]
    pool_counts: Counter[str]
    boxes: dict[str, list[Boxes]]
    sample_size: int | None


@cache_result
def compute_label_statistics(source: ReportSource) -> LabelStatistics:
    """Read the labels of `source`. Above `MAX_FRAMES`, counts are extrapolated from a sample."""
    batch_ids, pool_ids = _collect_frame_ids(source)
    picked_ids = [i for runs in batch_ids.values() for run in runs for batch in run for i in batch]
    all_ids = list(dict.fromkeys(i for ids in (*pool_ids, picked_ids) for i in ids))
    if not all_ids:
        raise PartUnavailableError("no picked frame has been labelled yet")
    frames = source.open_labelled_frames(list(group_by_frame(all_ids)))
    label_unit, class_map = _infer_label_unit(frames[0]), _load_class_map(source)
    # The picks and the pools each get half of the sample.
    max_frames = MAX_FRAMES[label_unit]
    is_sampled, sampling_rate = len(frames) > max_frames, max_frames / 2 / max(1, len(picked_ids))
    regions_by_frame = group_by_frame(filter(is_region_id, all_ids))

    @cache
    def count_regions(frame_id: str) -> dict[str, Array]:
        regions = regions_by_frame[frame_id]
        counts = count_region_classes(frames[frame_id], regions)
        return {region.id: row for region, row in zip(regions, counts, strict=True)}

    @cache
    def read_labels(unit_id: str) -> tuple[Counter[str], Boxes | None]:
        if (frame_id := get_frame_id(unit_id)) == unit_id:
            boxes = frames[unit_id].boxes if label_unit == "objects" else None
            label_counts = _count_labels(frames[unit_id], boxes, frames.class_names)
        else:
            boxes = None
            label_counts = _name_counts(count_regions(frame_id)[unit_id], frames.class_names)
        counts = Counter[str]()
        for label, count in label_counts.items():
            if (name := class_map.get(label.casefold()) if class_map else label) is not None:
                counts[name] += count
        return counts, boxes

    def sample_ids(ids: FrameIds, max_count: float | None = None) -> FrameIds:
        sample_size = max(1, int(max_count or sampling_rate * len(ids)))
        return subsample_items(ids, sample_size) if is_sampled else ids

    def estimate_counts(
        seed_ids: Sequence[FrameIds], max_count: float | None = None
    ) -> Counter[str]:
        mean: Counter[str] = Counter()
        for ids in seed_ids:
            for frame_id in (sample := sample_ids(ids, max_count)):
                for name, count in read_labels(frame_id)[0].items():
                    mean[name] += count * len(ids) / len(sample) / len(seed_ids)  # type: ignore[assignment]
        return mean

    round_counts = {
        strategy: list(map(estimate_counts, zip(*runs, strict=True)))
        for strategy, runs in batch_ids.items()
    }
    pool_counts = estimate_counts(pool_ids, max_frames / 2 / max(1, len(pool_ids)))
    first_query = 1 if isinstance(source, StudySource) else 0  # Skip a study's initial set.
    boxes = {
        strategy: [
            frame_boxes
            for run in runs
            for batch in run[first_query:]
            for frame_id in sample_ids(batch)
            if (frame_boxes := read_labels(frame_id)[1])
        ]
        for strategy, runs in batch_ids.items()
    }
    sample_size = read_labels.cache_info().currsize if is_sampled else None
    return LabelStatistics(label_unit, round_counts, pool_counts, boxes, sample_size)


def _collect_frame_ids(
    source: ReportSource,
) -> tuple[dict[str, list[list[FrameIds]]], list[FrameIds]]:
    """Return the picked ids of `source` as [strategy][seed][batch], and the pool's as [seed].

    Only the seeds and batches common to the selected strategy and its baseline are included.
    """
    results = source.results
    if not isinstance(source, StudySource):
        picked_ids = dict.fromkeys(pick.frame_id for pick in results.picks(source.run))
        labelled_ids = [i for i in picked_ids if i in source.labelled_frame_ids]
        return {source.strategy: [[labelled_ids]]}, []
    strategies = [name for name in (source.strategy, source.baseline) if name]
    evaluated = list(map(source.get_evaluated_rounds, strategies))
    seeds = [seed for seed in evaluated[0] if seed in evaluated[-1]]
    round_count = min((len(rounds[seed]) for rounds in evaluated for seed in seeds), default=0)
    if round_count < 2:
        raise PartUnavailableError("no query has been labelled yet")
    batch_ids = {
        strategy: [
            [[pick.id for pick in results.picks(run, number)] for number in range(round_count)]
            for run in source.runs_by_strategy[strategy]
            if run.seed in seeds
        ]
        for strategy in strategies
    }
    held_out_sets = map(results.get_held_out, seeds if source.baseline else ())
    return batch_ids, [[i for i in source.frame_drives if i not in ids] for ids in held_out_sets]


def _infer_label_unit(frame: Frame) -> str:
    if frame.boxes is not None:
        return "objects"
    return "points" if frame.label is None else "samples"


def _load_class_map(source: ReportSource) -> dict[str, str]:
    """Map each label name to its merged class; empty if the learner of `source` merges none."""
    try:
        model = source.load_models(len(source.rounds_by_run[source.run.number]) - 1)[0]
    except (IndexError, OSError, ValueError, PartUnavailableError):
        return {}
    groups = getattr(model.learner, "classes", None)
    if not isinstance(groups, Mapping):
        return {}
    return {label: list(groups)[index] for label, index in build_class_indices(groups, 0).items()}


def _count_labels(frame: Frame, boxes: Boxes | None, names: Sequence[str]) -> Mapping[str, int]:
    if boxes is not None:
        return Counter(boxes.names)
    if (label := frame.label) is not None:
        return {names[label]: 1}
    labels = frame.point_labels
    return {} if labels is None else _name_counts(np.bincount(labels.numpy().clip(min=0)), names)


def _name_counts(counts: Array, names: Sequence[str]) -> dict[str, int]:
    """Key the non-zero `counts` of point classes by `names`, without the ignored class 0."""
    return {names[index]: count for index, count in enumerate(counts.tolist()) if index and count}
