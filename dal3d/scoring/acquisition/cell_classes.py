"""Label cells with their classes, and aggregate them where no kernel does."""

import math

import torch
from torch import Tensor

from dal3d import ops
from dal3d.scoring.acquisition.registry import TensorFunction
from dal3d.scoring.model.cell_layout import CellLayout


def get_stated_classes(
    classes: Tensor, class_count: int, labels: Tensor, layout: CellLayout
) -> Tensor:
    """Return `Prediction.classes` in the shape of `labels` [B, N], with -1 for masked cells."""
    if not class_count:
        raise ValueError("Prediction.classes needs Prediction.class_count, or class_names")
    if classes.is_floating_point() or classes.numel() != math.prod(layout.shape):
        raise ValueError(
            f"classes must be integers {list(layout.shape)}, one for each cell, got "
            f"{classes.dtype} {list(classes.shape)}"
        )
    stated = layout.group_by_frame(
        classes.to(labels).reshape(layout.shape[0], math.prod(layout.cell_shape))
    )
    is_invalid = (labels >= 0) & ((stated < 0) | (stated >= class_count))
    if is_invalid.any():
        raise ValueError(
            f"classes must be between 0 and {class_count - 1}, got {int(stated[is_invalid][0])}"
        )
    return stated.masked_fill(labels < 0, -1)


def apply_aggregate(function: TensorFunction, cells: ops.Cells, weights: Tensor | None) -> Tensor:
    """Return `function` of each frame's valid `cells` [B, N], scaled by the class `weights`."""
    values = cells.aggregate("sum", weights)  # 0 for a frame with no cell; NaN for a failed one.
    scores = cells.scores
    if weights is not None:
        scores = scores * weights.to(scores.device)[cells.labels.clamp(min=0).long()]
    for frame, is_valid in enumerate(cells.labels >= 0):
        if is_valid.any() and values[frame].isfinite():
            values[frame] = call_aggregate(function, scores[frame, is_valid])
    return values


def call_aggregate(function: TensorFunction, scores: Tensor) -> Tensor:
    """Return `function` of the `scores` [N] of one frame or region, as a scalar."""
    value = torch.as_tensor(function(scores))
    if value.numel() != 1:
        raise ValueError(
            f"aggregate must return one number for a frame's cells, got {list(value.shape)}"
        )
    return value.reshape(())


def sum_by_predicted_class(scores: Tensor, predicted: ops.Cells) -> Tensor:
    """Sum `scores` [B, N] by the labels of `predicted`, giving [B, C]."""
    frame_count, cell_count = scores.shape
    # Neighbouring cells share a class, so they add to separate tables to avoid contention.
    table_count = math.gcd(cell_count, 64) if cell_count >= 4096 else 1
    shape = frame_count, cell_count // table_count, table_count
    sums = scores.new_zeros(frame_count, predicted.class_count, table_count, dtype=torch.float64)
    labels = predicted.labels.clamp(min=0).long()  # A masked cell scores 0.
    return sums.scatter_add_(1, labels.view(shape), scores.double().view(shape)).sum(2).float()
