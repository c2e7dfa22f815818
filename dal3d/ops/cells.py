"""Per-cell scores, and their aggregation into per-frame scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dal3d.common.config import validate_choice
from dal3d.ops import _native
from dal3d.ops._internal.checks import TensorLike, as_count, as_numbers, as_tensor
from dal3d.ops._internal.memory import upload

# In the order of Reduction in csrc/aggregate/contract.h.
AGGREGATES = ("sum", "mean", "max", "class_mean")
MAX_CLASSES = 2**24  # the kernels store class indices in float32

type ClassWeights = TensorLike | Sequence[float]


@dataclass(frozen=True)
class Cells:
    """A score for each cell: a pixel, point, ROI or sample.

    scores: float32 [B, *cells]; 0 where masked out, NaN where the input was not a distribution.
    labels: int32 [B, *cells], the class of the mean prediction; -1 where masked out.
    class_count: the number of classes, C.
    """

    scores: Tensor
    labels: Tensor
    class_count: int

    def aggregate(self, method: str, class_weights: ClassWeights | None = None) -> Tensor:
        """Reduce each frame's valid cells to one score, or 0 if it has none. Returns float32 [B].

        method: "sum", "mean", "max", or "class_mean" for the mean of the per-class means.
        class_weights: [C]; each score is first multiplied by the weight of its predicted class.
        """
        validate_choice("aggregate", method, AGGREGATES)
        weights = None
        if class_weights is not None:
            weights = upload(as_class_weights(class_weights, self.class_count), self.scores.device)
        return self._reduce(AGGREGATES.index(method), weights, method == "class_mean")[0]

    def histogram(self) -> Tensor:
        """Count each frame's valid cells by predicted class. Returns int32 [B, C]."""
        return self._reduce(0, None, True)[1]

    def _reduce(
        self, reduction: int, weights: Tensor | None, with_counts: bool
    ) -> tuple[Tensor, Tensor]:
        scores, labels = as_tensor("scores", self.scores), as_tensor("labels", self.labels)
        if scores.shape != labels.shape or scores.device != labels.device or scores.dim() == 0:
            raise ValueError(
                f"scores and labels must both be [B, *cells] on one device, got "
                f"{list(scores.shape)} on {scores.device} and "
                f"{list(labels.shape)} on {labels.device}"
            )
        class_count = as_count("class_count", self.class_count, MAX_CLASSES)
        scores, labels = scores.float().contiguous(), labels.int().contiguous()
        return _aggregate(scores, labels, weights, class_count, reduction, with_counts)


def aggregate_if_requested(
    cells: Cells, aggregate: str | None, class_weights: ClassWeights | None = None
) -> Tensor:
    if aggregate is not None:
        return cells.aggregate(aggregate, class_weights)
    if class_weights is not None:
        raise ValueError(
            "class_weights apply when aggregating; also pass aggregate, such as 'mean'"
        )
    return cells.scores


def allocate_cells(shape: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    scores = _native.allocate(shape, torch.float32, device)
    return scores, _native.allocate(shape, torch.int32, device)


def as_class_weights(class_weights: ClassWeights, class_count: int) -> Tensor:
    if isinstance(class_weights, Sequence):
        class_weights = torch.tensor(as_numbers(list(class_weights)), dtype=torch.float32)
    weights = as_tensor("class_weights", class_weights).float().contiguous()
    if weights.shape != (class_count,):
        raise ValueError(
            f"class_weights must have one weight for each of {class_count} classes, "
            f"got shape {list(weights.shape)}"
        )
    # Reading a GPU tensor would synchronise its stream.
    is_host_tensor = weights.device.type == "cpu" and not torch.compiler.is_compiling()
    if is_host_tensor and not bool(((weights >= 0) & weights.isfinite()).all()):
        raise ValueError(f"class_weights must be finite and at least 0, got {weights.tolist()}")
    return weights


def _allocate_outputs(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    class_count: int,
    reduction: int,
    with_counts: bool,
) -> tuple[Tensor, Tensor]:
    frame_count, device = scores.shape[0], scores.device
    counts = _native.allocate((frame_count, class_count if with_counts else 0), torch.int32, device)
    return _native.allocate((frame_count,), torch.float32, device), counts


@_native.register_operator("aggregate", _allocate_outputs)
def _aggregate(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    class_count: int,
    reduction: int,
    with_counts: bool,
) -> tuple[Tensor, Tensor]:
    values, counts = _allocate_outputs(scores, labels, weights, class_count, reduction, with_counts)
    frame_count, *cell_shape = scores.shape
    sizes = frame_count, math.prod(cell_shape), class_count
    results = values, counts if with_counts else None
    _native.launch("aggregate", scores.device, scores, labels, weights, *sizes, reduction, *results)
    return values, counts
