"""The KITTI object benchmark's average precision."""

import math
import os
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dal3d import ops
from dal3d.data.image_boxes import compute_image_overlap
from dal3d.data.scan import Array
from dal3d.metrics.kitti_files import KittiObjectTable, read_labels_and_results
from dal3d.metrics.matching import OverlapPairs, find_overlapping_pairs, match_greedily

_RECALL_POINT_COUNT = 41


class _ClassRule(NamedTuple):
    iou: float
    neighbour: str | None  # A match with this class is ignored.


class _Difficulty(NamedTuple):
    height: float
    occlusion: int
    truncation: float


_CLASSES = {
    "Car": _ClassRule(0.7, "van"),
    "Pedestrian": _ClassRule(0.5, "person_sitting"),
    "Cyclist": _ClassRule(0.5, None),
}
_DIFFICULTIES = {
    "easy": _Difficulty(40, 0, 0.15),
    "moderate": _Difficulty(25, 1, 0.3),
    "hard": _Difficulty(25, 2, 0.5),
}

type ByClass[T] = dict[str, dict[str, dict[str, T]]]


def kitti_ap(
    label_dir: str | os.PathLike[str],
    result_dir: str | os.PathLike[str],
    recall_points: int = 40,
    *,
    frames: Iterable[str] | None = None,
) -> ByClass[float]:
    """Compute KITTI's AP in percent, indexed as `ap["Car"]["3d"]["moderate"]`.

    The views are "2d", "bev" and "3d". AP is NaN where the labels have no such object. With fewer
    than 41 objects it cannot reach 100, and a warning says so.

    Args:
        label_dir: The directory of ground-truth files, such as training/label_2.
        result_dir: The directory of result files, or the parent of their `data` directory.
        recall_points: 40 or 11.
        frames: The frames to evaluate, such as "000123"; by default, those with a result file.
    """
    if recall_points not in (11, 40):
        raise ValueError(f"recall_points must be 11 or 40, got {recall_points!r}")
    recall_indices = slice(0, None, 4) if recall_points == 11 else slice(1, None)
    return {
        name: {
            view: {
                level: 100 * float(curve[recall_indices].mean()) for level, curve in curves.items()
            }
            for view, curves in views.items()
        }
        for name, views in kitti_precision(label_dir, result_dir, frames=frames).items()
    }


def kitti_precision(
    label_dir: str | os.PathLike[str],
    result_dir: str | os.PathLike[str],
    *,
    frames: Iterable[str] | None = None,
) -> ByClass[Array]:
    """Compute precision at the recalls 0, 1/40, ..., 1, for `label_dir` and `result_dir`.

    The arguments and the keys are those of `kitti_ap`.
    """
    labels, results = read_labels_and_results(label_dir, result_dir, frames)
    dont_care_regions = labels[labels.name == "dontcare"]
    truth = labels[labels.name != "dontcare"]
    _warn_of_few_objects(truth)
    min_iou = min(rule.iou for rule in _CLASSES.values())

    def find_pairs(
        objects: KittiObjectTable, field: str, overlap: Callable[[Array, Array], Any]
    ) -> OverlapPairs:
        object_rows, result_rows = (
            table.split_by_frame(getattr(table, field)) for table in (objects, results)
        )
        return find_overlapping_pairs(object_rows, result_rows, overlap, min_iou)

    views = {
        "2d": find_pairs(truth, "image_boxes", compute_image_overlap),
        "bev": find_pairs(truth, "boxes", partial(ops.box_iou, mode="bev")),
        "3d": find_pairs(truth, "boxes", partial(ops.box_iou, mode="3d")),
    }
    dont_care_pairs = find_pairs(
        dont_care_regions, "image_boxes", partial(compute_image_overlap, union=False)
    )
    curves: ByClass[Array] = {name: {} for name in _CLASSES}
    for name, rule in _CLASSES.items():
        for view, view_pairs in views.items():
            is_in_dont_care = np.zeros(len(results), bool)
            if view == "2d":
                is_in_dont_care[dont_care_pairs.detection[dont_care_pairs.overlap > rule.iou]] = (
                    True
                )
            curves[name][view] = {
                level: _compute_precision_curve(
                    name.lower(), rule, difficulty, truth, results, view_pairs, is_in_dont_care
                )
                for level, difficulty in _DIFFICULTIES.items()
            }
    return curves


def _find_targets(truth: KittiObjectTable, name: str, difficulty: _Difficulty) -> Array:
    """Return a mask of the objects in `truth` that count for the class `name` at `difficulty`."""
    return np.asarray(
        (truth.name == name)
        & (truth.image_height >= difficulty.height)
        & (truth.table[:, 0] <= difficulty.truncation)
        & (truth.table[:, 1] <= difficulty.occlusion)
    )


def _warn_of_few_objects(truth: KittiObjectTable) -> None:
    descriptions = []
    for name in _CLASSES:
        counts = {
            level: int(_find_targets(truth, name.lower(), difficulty).sum())
            for level, difficulty in _DIFFICULTIES.items()
        }
        if few := [f"{n} {level}" for level, n in counts.items() if 0 < n < _RECALL_POINT_COUNT]:
            descriptions.append(f"{name} has {', '.join(few)}")
    if descriptions:
        warnings.warn(
            f"KITTI's AP cannot reach 100 with fewer than {_RECALL_POINT_COUNT} objects, because "
            "each object fills at most one recall point: perfect detections of N objects score "
            f"2.5 (N - 1) at 40 points. {'; '.join(descriptions)}. Evaluate more frames, or use "
            "plain_ap (`dal3d evaluate ap`)",
            stacklevel=3,
        )


def _compute_precision_curve(
    name: str,
    rule: _ClassRule,
    difficulty: _Difficulty,
    truth: KittiObjectTable,
    results: KittiObjectTable,
    pairs: OverlapPairs,
    is_in_dont_care: Array,
) -> Array:
    is_target = _find_targets(truth, name, difficulty)
    if not is_target.any():
        return np.full(_RECALL_POINT_COUNT, math.nan)
    # As in the benchmark's program, a small detection of any class can make an object ignored.
    is_small = results.image_height < difficulty.height
    is_evaluated = (results.name == name) & ~is_small
    is_related = np.isin(truth.name, [name, rule.neighbour or name])
    pairs = pairs[
        (pairs.overlap > rule.iou)
        & is_related[pairs.truth]
        & (is_evaluated | is_small)[pairs.detection]
    ]
    scores = results.scores

    def match_pairs(preference: Array, is_available: Array) -> tuple[OverlapPairs, Array]:
        ranked = pairs[np.lexsort((pairs.detection, -preference, pairs.truth))]
        return ranked, match_greedily(ranked.frame, ranked.truth, ranked.detection, is_available)

    ranked, (is_matched,) = match_pairs(scores[pairs.detection], np.ones((1, len(results)), bool))
    matched_detections = ranked.detection[
        is_matched & is_target[ranked.truth] & is_evaluated[ranked.detection]
    ]
    is_available = (
        scores
        >= _compute_score_thresholds(scores[matched_detections], int(is_target.sum()))[:, None]
    )

    ranked, is_matched = match_pairs(
        np.where(is_evaluated[pairs.detection], pairs.overlap, 0), is_available
    )
    true_positives = (is_matched & (is_target[ranked.truth] & is_evaluated[ranked.detection])).sum(
        1
    )
    is_penalised = is_evaluated & ~is_in_dont_care
    false_positives = (is_available & is_penalised).sum(1) - (
        is_matched & is_penalised[ranked.detection]
    ).sum(1)
    precision = np.zeros(_RECALL_POINT_COUNT)
    precision[: len(true_positives)] = true_positives / np.maximum(
        true_positives + false_positives, 1
    )
    return np.maximum.accumulate(precision[::-1])[::-1]


def _compute_score_thresholds(scores: Array, object_count: int) -> Array:
    """Return the true positives' `scores` that are closest to each step of 1/40 in recall."""
    thresholds, recall = [], 0.0
    for count, score in enumerate(np.sort(scores)[::-1].tolist(), 1):
        if (
            count == len(scores)
            or (count + 1) / object_count - recall >= recall - count / object_count
        ):
            thresholds.append(score)
            recall += 1 / (_RECALL_POINT_COUNT - 1)
    return np.array(thresholds)
