"""Confusion matrices and metrics of point classes. Class 0 is ignored."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dal3d.metrics import Confusion, Evaluation


def count_confusions(labels: Tensor, predicted: Tensor, class_count: int) -> Tensor:
    """Return the confusion matrix without the `labels` of -1. A GPU is not synchronised."""
    cells = predicted.add(labels + 1, alpha=class_count).flatten()
    counts = cells.new_zeros(class_count + 1, class_count)
    counts.view(-1).scatter_add_(0, cells, cells.new_ones(1).expand_as(cells))
    return counts[1:]


def predict_classes(logits: Tensor) -> Tensor:
    """Return the argmax of `logits` over the class axis, excluding the ignored class 0."""
    return logits[:, 1:].max(1).indices + 1


def correct_prior(logits: Tensor, class_weights: Sequence[float], strength: float) -> Tensor:
    """Return `logits` [B, C, H, W] for equally frequent classes, if `strength` is 1.

    With `class_weights` of 1 / sqrt(frequency), the prior that training saw is 1 / weight.
    """
    offsets = strength * torch.tensor(class_weights).log()
    return logits + offsets.to(logits.device, non_blocking=True)[:, None, None]


def compute_segmentation_metrics(
    statistics: Sequence[dict[str, Tensor]], class_names: Sequence[str]
) -> Evaluation:
    """Compute accuracy and IoU from each frame's confusion matrix, "counts" in `statistics`.

    Balanced accuracy uses "balanced_counts" where present.
    """
    counts, balanced_counts = (
        torch.stack([frame.get(key, frame["counts"]) for frame in statistics])
        for key in ("counts", "balanced_counts")
    )
    confusion, balanced = Confusion(counts.sum(0), 0), Confusion(balanced_counts.sum(0), 0)
    metrics = {
        "accuracy": confusion.accuracy,
        "balanced_accuracy": balanced.balanced_accuracy,
        "miou": confusion.miou,
        "miou_present": confusion.miou_present,
        "iou": dict(zip(class_names[1:], confusion.iou[1:].tolist(), strict=True)),
    }
    return Evaluation.from_confusions(metrics, class_names, counts, balanced_counts)
