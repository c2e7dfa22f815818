"""Accuracy and IoU from a confusion matrix."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def _to_class_ids(name: str, values: Tensor | ArrayLike, class_count: int) -> Tensor:
    ids = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    if ids.numel() == 0:
        return ids.long()
    if ids.is_floating_point():
        raise TypeError(
            f"{name} must hold integer class ids, got {ids.dtype}; take an argmax first"
        )
    ids = ids.long()
    low, high = torch.stack(ids.aminmax()).tolist()
    if low < 0 or high >= class_count:
        raise ValueError(
            f"{name} must hold class ids from 0 to {class_count - 1}, "
            f"got {low if low < 0 else high}"
        )
    return ids


@dataclass(frozen=True, eq=False)
class Confusion:
    """A confusion matrix: `counts[t, p]` items of true class t were predicted as class p.

    Matrices add with `+`. Items whose ground truth is `ignore` are not counted, and predicting
    `ignore` is a false negative. Metrics are fractions, and NaN where undefined.
    """

    counts: Tensor
    ignore: int | None = None

    @classmethod
    def of(
        cls,
        truth: Tensor | ArrayLike,
        predicted: Tensor | ArrayLike,
        classes: int,
        ignore: int | None = None,
    ) -> Self:
        """Count the class ids in `truth` and `predicted`, on the device of `predicted`.

        Both have the same shape, and ids from 0 to `classes` - 1.
        """
        if ignore is not None and not 0 <= ignore < classes:
            raise ValueError(f"ignore must be a class id from 0 to {classes - 1}, got {ignore}")
        truth = _to_class_ids("truth", truth, classes)
        predicted = _to_class_ids("predicted", predicted, classes)
        if truth.shape != predicted.shape:
            raise ValueError(
                "truth and predicted must have the same shape, "
                f"got {list(truth.shape)} and {list(predicted.shape)}"
            )
        cell_indices = predicted.add(truth.to(predicted.device), alpha=classes).flatten()
        return cls(
            cell_indices.bincount(minlength=classes * classes).view(classes, classes), ignore
        )

    def __add__(self, other: "Confusion") -> "Confusion":
        if (other.counts.shape, other.ignore) != (self.counts.shape, self.ignore):
            raise ValueError(
                "added matrices must have the same classes and ignore, got "
                f"{len(self.counts)}, {self.ignore} and {len(other.counts)}, {other.ignore}"
            )
        return Confusion(self.counts + other.counts, self.ignore)

    def _get_evaluated_counts(self) -> Tensor:
        counts = self.counts.to("cpu", torch.float64, copy=True)
        if self.ignore is not None:
            counts[self.ignore] = 0
        return counts

    @property
    def accuracy(self) -> float:
        counts = self._get_evaluated_counts()
        return float(counts.trace() / counts.sum())

    @property
    def recall(self) -> Tensor:
        """[classes]; NaN for a class absent from the ground truth."""
        counts = self._get_evaluated_counts()
        return counts.diagonal() / counts.sum(1)

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes present in the ground truth."""
        return float(self.recall.nanmean())

    @property
    def iou(self) -> Tensor:
        """[classes]; NaN for a class absent from the ground truth."""
        counts = self._get_evaluated_counts()
        true_positives, support = counts.diagonal(), counts.sum(1)
        return torch.where(
            support > 0, true_positives / (support + counts.sum(0) - true_positives), torch.nan
        )

    @property
    def miou(self) -> float:
        """The SemanticKITTI benchmark's mean IoU, in which an absent class counts as 0."""
        return float(self.iou.nansum() / (len(self.counts) - (self.ignore is not None)))

    @property
    def miou_present(self) -> float:
        """The mean IoU of the classes present in the ground truth, which suits a small sample."""
        return float(self.iou.nanmean())

    def iou_deviation(self, full: "Confusion") -> Tensor:
        """Return each class's IoU minus the fully supervised `full.miou` (Duong et al., eq. 2)."""
        return self.iou - full.miou
