"""Average precision of 3D boxes, without difficulty levels or ignored objects."""

import math
import os
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from dal3d import ops
from dal3d.data.scan import Array
from dal3d.metrics.kitti_files import read_labels_and_results
from dal3d.metrics.matching import find_overlapping_pairs, match_greedily

DEFAULT_IOU_THRESHOLDS = (0.1, 0.3, 0.5, 0.7)


def _to_frame_arrays(
    name: str, frames: Sequence[Tensor | ArrayLike], *row_shape: int
) -> list[Array]:
    arrays = []
    for index, values in enumerate(frames):
        array = np.asarray(
            values.detach().double().cpu() if isinstance(values, Tensor) else values, np.float64
        )
        if array.size == 0:
            array = array.reshape(0, *row_shape)
        if array.ndim == 0 or array.shape[1:] != row_shape:
            expected = ", ".join(map(str, ("N", *row_shape)))
            raise ValueError(f"{name}[{index}] must be [{expected}], got {list(array.shape)}")
        if not np.isfinite(array).all():
            raise ValueError(f"{name}[{index}] must be finite, got NaN or inf")
        arrays.append(array)
    return arrays


def average_precision(
    truth: Sequence[Tensor | ArrayLike],
    boxes: Sequence[Tensor | ArrayLike],
    scores: Sequence[Tensor | ArrayLike],
    ious: Sequence[float] = DEFAULT_IOU_THRESHOLDS,
    mode: str = "3d",
) -> dict[float, float]:
    """Compute one class's AP at each threshold in `ious`, as a fraction; NaN without `truth`.

    In descending score order, each detection matches the unmatched ground-truth box with the
    highest IoU above the threshold. AP is the area under the interpolated precision-recall curve.
    Detections with equal scores form one point of it.

    Args:
        truth: Ground-truth boxes [N, 7] for each frame.
        boxes: Detected boxes [M, 7] for each frame.
        scores: Their confidences [M] for each frame.
        ious: IoU thresholds in [0, 1).
        mode: "3d", or "bev" to ignore height.
    """
    truths, detections = _to_frame_arrays("truth", truth, 7), _to_frame_arrays("boxes", boxes, 7)
    confidences = _to_frame_arrays("scores", scores)
    if len(truths) != len(detections) or [*map(len, detections)] != [*map(len, confidences)]:
        raise ValueError(
            "truth, boxes and scores must have one entry per frame and one score per box, got "
            f"{len(truths)}, {len(detections)} and {len(confidences)} frames, with "
            f"{sum(map(len, detections))} boxes and {sum(map(len, confidences))} scores"
        )
    if not ious or not all(0 <= iou < 1 for iou in ious):
        raise ValueError(f"ious must each be at least 0 and under 1, got {list(ious)}")
    truth_count = sum(map(len, truths))
    if truth_count == 0:
        return dict.fromkeys(ious, math.nan)

    _, score_groups, group_sizes = np.unique(
        -np.concatenate(confidences), return_inverse=True, return_counts=True
    )
    match_counts = [
        np.bincount(score_groups[is_matched], minlength=len(group_sizes))
        for is_matched in match_detections(truths, detections, confidences, ious, mode)
    ]
    areas = integrate_ap(np.array(match_counts), group_sizes) / truth_count
    return dict(zip(ious, areas.tolist(), strict=True))


def match_detections(
    truth: Sequence[Array],
    boxes: Sequence[Array],
    scores: Sequence[Array],
    ious: Sequence[float],
    mode: str,
) -> Array:
    """Return whether each of all frames' `boxes` is a true positive: [`ious`, detections]."""
    score, truth_count = np.concatenate(scores), sum(map(len, truth))
    is_true_positive = np.zeros((len(ious), len(score)), bool)
    if not truth_count:
        return is_true_positive
    pairs = find_overlapping_pairs(truth, boxes, partial(ops.box_iou, mode=mode), min(ious))
    pairs = pairs[
        np.lexsort((-pairs.overlap, pairs.detection, -score[pairs.detection], pairs.frame))
    ]
    for row, iou in zip(is_true_positive, ious, strict=True):
        eligible = pairs[pairs.overlap > iou]
        (is_matched,) = match_greedily(
            eligible.frame, eligible.detection, eligible.truth, np.ones((1, truth_count), bool)
        )
        row[eligible.detection[is_matched]] = True
    return is_true_positive


def integrate_ap(match_counts: Array, detection_counts: Array) -> Array:
    """Return AP times the ground-truth count, from counts [..., scores] by descending score."""
    precision = match_counts.cumsum(-1) / np.maximum(detection_counts.cumsum(-1), 1)
    envelope = np.maximum.accumulate(precision[..., ::-1], -1)[..., ::-1]
    return np.asarray((envelope * match_counts).sum(-1))


def plain_ap(
    label_dir: str | os.PathLike[str],
    result_dir: str | os.PathLike[str],
    ious: Sequence[float] = DEFAULT_IOU_THRESHOLDS,
    mode: str = "3d",
    *,
    frames: Iterable[str] | None = None,
) -> dict[str, dict[float, float]]:
    """Compute `average_precision` for each class in KITTI files, indexed as `ap["Car"][0.7]`.

    `label_dir`, `result_dir` and `frames` are as in `kitti_ap`.
    """
    labels, results = read_labels_and_results(label_dir, result_dir, frames)
    ap_by_class = {}
    for name in np.unique(labels.name[labels.name != "dontcare"]).tolist():
        truth, detections = labels[labels.name == name], results[results.name == name]
        boxes, scores = (
            detections.split_by_frame(detections.boxes),
            detections.split_by_frame(detections.scores),
        )
        ap_by_class[name.capitalize()] = average_precision(
            truth.split_by_frame(truth.boxes), boxes, scores, ious, mode
        )
    if not ap_by_class:
        raise ValueError(f"{label_dir}: the evaluated frames have no labelled object")
    return ap_by_class
