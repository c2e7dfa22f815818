"""Counts of a model's outcomes by drive, which add up over drives, folds and seeds."""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dal3d.data import Boxes
from dal3d.data.scan import Array
from dal3d.metrics.average_precision import DEFAULT_IOU_THRESHOLDS, integrate_ap, match_detections

_CLASS_METRICS = ("accuracy", "balanced_accuracy", "miou", "miou_present", "recall", "iou")
_CLASS_COLUMN_COUNT = 4
_MATCH_CRITERIA = [(mode, iou) for mode in ("bev", "3d") for iou in DEFAULT_IOU_THRESHOLDS]
# Descending confidences, uniform in the logit. Detections are counted in the bins between them.
_CONFIDENCE_EDGES = 1 / (1 + np.exp(np.linspace(-10, 5, 255)))
_BIN_COUNT = len(_CONFIDENCE_EDGES) + 1
_match_ap_name = re.compile(r"(?:class_)?ap_(3d_)?(0\.\d)(?:\.(.+))?").fullmatch

type ClassCounts = tuple[Sequence[str], NDArray[np.int64]]


@dataclass(frozen=True, eq=False)
class OutcomeCounts:
    """One model's `counts` [drives, classes, columns].

    For classes, the columns are true positives, ground truth, predictions, and the true positives
    that recall counts. For boxes, they are the ground truth, and then confidence histograms: of all
    detections, and of the matched ones by each criterion.
    """

    drives: Sequence[str]
    class_names: Sequence[str]
    counts: NDArray[np.int64]

    def to_bytes(self) -> bytes:
        np.savez_compressed(buffer := io.BytesIO(), **vars(self))
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return cls(arrays["drives"].tolist(), arrays["class_names"].tolist(), arrays["counts"])

    def select_columns(self, metric: str) -> NDArray[np.int64] | None:
        """Return the counts that `compute_metric` needs; None if `metric` is not among them."""
        if self.counts.shape[-1] == _CLASS_COLUMN_COUNT:
            return self.counts if metric.partition(".")[0] in _CLASS_METRICS else None
        match = _match_ap_name(metric)
        criterion = match and ("3d" if match[1] else "bev", float(match[2]))
        if criterion not in _MATCH_CRITERIA:
            return None
        start = 1 + _BIN_COUNT * (1 + _MATCH_CRITERIA.index(criterion))
        return self.counts[..., np.r_[: 1 + _BIN_COUNT, start : start + _BIN_COUNT]]


def summarise_counts(counts: Array, metric: str) -> Array:
    """Convert one model's sums of `select_columns` to columns that add up over models.

    Confidences of different models are not comparable, so histograms become the ground-truth count
    and AP times that count.
    """
    if not _match_ap_name(metric):
        return counts
    detections, matches = np.split(counts[..., 1:], 2, -1)
    return np.stack([counts[..., 0], integrate_ap(matches, detections)], -1)


def compute_metric(counts: Array, class_names: Sequence[str], metric: str) -> Array:
    """Compute `metric` from `summarise_counts` [..., classes, columns]; NaN if undefined."""
    with np.errstate(invalid="ignore", divide="ignore"):
        if match := _match_ap_name(metric):
            name, class_name, support = "ap", match[3], counts[..., 0]
            values = counts[..., 1] / support
        else:
            name, _, class_name = metric.partition(".")
            matches, support, predictions, recalled = np.moveaxis(counts, -1, 0)
            if name == "accuracy":
                return np.asarray(matches.sum(-1) / support.sum(-1))
            is_iou = "iou" in name
            values = matches / (support + predictions - matches) if is_iou else recalled / support
        is_counted = support > 0
        if class_name:
            is_counted &= np.array(class_names) == class_name
        class_count = len(class_names) if name == "miou" else is_counted.sum(-1)
        return np.asarray(values.sum(-1, where=is_counted) / class_count)


class Evaluation(dict[str, Any]):
    """A learner's metrics, with the outcomes behind them, which a study pools over its folds."""

    # Not an argument of the constructor, which `dataclasses.asdict` calls as that of a dict.
    _count: Callable[[Array], ClassCounts]

    @classmethod
    def _attach(cls, metrics: Mapping[str, Any], count: Callable[[Array], ClassCounts]) -> Self:
        evaluation = cls(metrics)
        evaluation._count = count
        return evaluation

    def count_outcomes(self, drives: Sequence[str]) -> OutcomeCounts:
        """Sum the outcomes by drive, given the `drives` of the evaluated frames."""
        names, drive_indices = np.unique(drives, return_inverse=True)
        return OutcomeCounts(names.tolist(), *self._count(drive_indices))

    @classmethod
    def from_classes(
        cls,
        metrics: Mapping[str, Any],
        class_names: Sequence[str],
        truth: ArrayLike,
        predicted: ArrayLike,
        frame_indices: ArrayLike,
        balanced: ArrayLike | None = None,
    ) -> Self:
        """Attach each item's class indices `truth` and `predicted`, and the index of its frame.

        `balanced` replaces `predicted` in recall and balanced accuracy.
        """
        predictions = [predicted, predicted if balanced is None else balanced]
        columns = np.asarray(truth), np.stack(predictions), np.asarray(frame_indices)
        return cls._attach(metrics, partial(_count_classes, class_names, *columns))

    @classmethod
    def from_confusions(
        cls,
        metrics: Mapping[str, Any],
        class_names: Sequence[str],
        confusions: ArrayLike,
        balanced: ArrayLike | None = None,
    ) -> Self:
        """Attach each frame's `Confusion.counts` [frames, classes, classes]; class 0 is ignored.

        `balanced` replaces `confusions` in recall and balanced accuracy.
        """
        pairs = np.stack([confusions, confusions if balanced is None else balanced], 1)
        return cls._attach(metrics, partial(_count_confusions, class_names, pairs))

    @classmethod
    def from_boxes(
        cls, metrics: Mapping[str, Any], labels: Sequence[Boxes], detections: Sequence[Boxes]
    ) -> Self:
        """Attach each frame's ground-truth `labels` and scored `detections`."""
        return cls._attach(metrics, partial(_count_detections, labels, detections))


def _reduce_confusions(plain: Array, balanced: Array) -> NDArray[np.int64]:
    columns = plain.diagonal(0, 1, 2), plain.sum(2), plain.sum(1), balanced.diagonal(0, 1, 2)
    return np.stack(columns, -1)


def _count_classes(
    class_names: Sequence[str], truth: Array, predicted: Array, frame_indices: Array, drives: Array
) -> ClassCounts:
    confusions = np.zeros((2, drives.max() + 1, len(class_names), len(class_names)), np.int64)
    indices: Any = [[0], [1]], drives[frame_indices], truth, predicted
    np.add.at(confusions, indices, 1)
    return class_names, _reduce_confusions(*confusions)


def _count_confusions(class_names: Sequence[str], confusions: Array, drives: Array) -> ClassCounts:
    sums = np.zeros((drives.max() + 1, *confusions.shape[1:]), np.int64)
    np.add.at(sums, drives, confusions)
    sums[:, :, 0] = 0
    return class_names[1:], _reduce_confusions(sums[:, 0], sums[:, 1])[:, 1:]


def _count_detections(
    labels: Sequence[Boxes], detections: Sequence[Boxes], drives: Array
) -> ClassCounts:
    class_names = sorted({name for boxes in (*labels, *detections) for name in boxes.names})
    shape = drives.max() + 1, len(class_names), 1 + _BIN_COUNT * (1 + len(_MATCH_CRITERIA))
    counts = np.zeros(shape, np.int64)
    for index, name in enumerate(class_names):
        truth = [take_class(boxes, "values", name) for boxes in labels]
        values, scores = (
            [take_class(b, f, name) for b in detections] for f in ("values", "scores")
        )
        np.add.at(counts[:, index, 0], drives, list(map(len, truth)))
        masks = [np.ones(sum(map(len, scores)), bool)]
        for mode in ("bev", "3d"):
            masks += list(match_detections(truth, values, scores, DEFAULT_IOU_THRESHOLDS, mode))
        histograms, rows = np.argwhere(masks).T
        bins = np.digitize(np.concatenate(scores), _CONFIDENCE_EDGES)[rows]
        row_drives = drives.repeat(list(map(len, scores)))[rows]
        indices: Any = row_drives, index, 1 + _BIN_COUNT * histograms + bins
        np.add.at(counts, indices, 1)
    return class_names, counts


def take_class(boxes: Boxes, field: str, class_name: str) -> Array:
    """Return the rows of the attribute `field` of `boxes` that have `class_name`."""
    column: Array = getattr(boxes, field).numpy(force=True)
    return column.compress([name == class_name for name in boxes.names], axis=0)
