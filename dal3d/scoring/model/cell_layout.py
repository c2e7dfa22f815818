"""Convert between the cell layouts of a `Prediction` and the layout that the kernels take."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dal3d import ops
from dal3d.scoring.model.prediction import Prediction, make_frame_indices
from dal3d.scoring.model.wrapper import get_model_input


@dataclass(frozen=True)
class CellLayout:
    """The arrangement of a batch's cells.

    The last three fields are set only for the row layout, whose R rows go through the kernels as
    one frame and are then scattered to their frames.
    """

    frame_count: int
    cell_shape: tuple[int, ...]  # Per frame, or (R,).
    class_axis: int
    frame_indices: Tensor | None = None  # [R]
    row_counts: list[int] | None = None  # Per frame.
    padded_indices: Tensor | None = None  # [R], into a flattened [frame_count, max(row_counts)].

    @property
    def shape(self) -> tuple[int, ...]:
        """The kernels' [B, *cells]."""
        return self.frame_count if self.frame_indices is None else 1, *self.cell_shape

    def reshape_logits(self, passes: Tensor) -> Tensor:
        """Return a view [t, B, C, *cells] of the logits `passes` [t, ...]."""
        if passes.ndim == 2:
            passes = passes[..., None]
        if self.frame_indices is not None:
            return passes.transpose(1, 2)[:, None]
        return passes if self.class_axis == 1 else passes.movedim(-1, 2)

    def reshape_boxes(self, passes: Tensor) -> Tensor:
        """Reshape the boxes `passes` [t, ...] to [t, B, N, D]."""
        cell_count = math.prod(self.cell_shape)
        return passes.reshape(len(passes), self.shape[0], cell_count, passes.shape[-1])

    def group_by_frame(self, values: Tensor, fill: float = 0) -> Tensor:
        """Convert per-cell `values` [B, N, ...] to [frame_count, N, ...], padded with `fill`."""
        if self.padded_indices is None or self.row_counts is None:
            return values
        item_shape = values.shape[2:]
        padded = values.new_full((self.frame_count * max(1, *self.row_counts), *item_shape), fill)
        padded[self.padded_indices] = values[0]
        return padded.view(self.frame_count, -1, *item_shape)

    def flatten_cells(self, cells: ops.Cells) -> ops.Cells:
        """Return `cells` as [frame_count, N], with the padding masked."""
        shape = self.shape[0], math.prod(self.cell_shape)
        scores, labels = cells.scores.reshape(shape), cells.labels.reshape(shape)
        return ops.Cells(
            self.group_by_frame(scores), self.group_by_frame(labels, -1), cells.class_count
        )

    def unflatten_cells(self, values: Tensor) -> Tensor:
        """Convert `values` [frame_count, N] back to [B, *cells], or to rows [R]."""
        if self.padded_indices is None:
            return values.reshape(self.shape)
        return values.flatten()[self.padded_indices]

    def split_score_maps(self, scores: Tensor) -> list[Tensor]:
        """Split `scores` [frame_count, N] into one unpadded CPU tensor per frame."""
        scores = scores.cpu()
        if self.row_counts is None:
            return list(scores.view(self.shape))
        return [rows[:count].clone() for rows, count in zip(scores, self.row_counts, strict=True)]

    def average_valid_cells(self, features: Tensor, mask: Tensor) -> Tensor | None:
        """Return each frame's mean of `features` where `mask` [B, N] is True.

        Return None unless `features` is [B, K, N] or has a row for each cell.
        """
        if features.ndim == 2 and len(features) == mask.numel():
            features = features.unflatten(0, mask.shape)
        elif features.ndim == 3 and features.shape[::2] == mask.shape:
            features = features.mT
        else:
            return None
        sums = self.group_by_frame(features.where(mask[..., None], 0)).sum(1, dtype=torch.float32)
        return sums / self.group_by_frame(mask).sum(1, keepdim=True).clamp(min=1)

    def average_by_frame(self, features: Tensor) -> Tensor | None:
        """Return [frame_count, K] for `features` with a row per cell or per frame, else None."""
        if self.row_counts is not None and len(features) == self.cell_shape[0]:
            counts = features.new_tensor(self.row_counts).clamp_(min=1)
            return self.group_by_frame(features[None]).sum(1) / counts[:, None]
        if len(features) == self.frame_count:
            return features
        if self.row_counts is None and len(features) == math.prod(self.shape) > 0:
            return features.reshape(self.frame_count, -1, features.shape[1]).mean(1)
        return None


def infer_cell_layout(
    prediction: Prediction, batch: Any, frame_count: int, row_frames: Tensor | None
) -> CellLayout:
    """Validate the shapes of `prediction` for a `batch` of `frame_count` frames.

    `row_frames` [R] is the frame of each row of `batch`, if it concatenates them.
    """
    logits, boxes = prediction.logits, prediction.boxes
    if prediction._ragged_length not in (None, frame_count):
        raise ValueError(
            f"a list of outputs must have one item for each of the batch's {frame_count} frames, "
            f"got {prediction._ragged_length}; to score one of several heads, pass "
            "read=lambda out, _: out[0]"
        )
    if logits is not None and logits.ndim:
        class_axis = prediction.class_axis % logits.ndim if logits.ndim > 1 else None
        shape = [length for axis, length in enumerate(logits.shape) if axis != class_axis]
    elif boxes is not None and boxes.ndim > 1:
        shape = list(boxes.shape[:-1])
    else:
        raise ValueError("a prediction needs logits [B, C, *cells] or boxes [B, *cells, D]")
    if boxes is not None and list(boxes.shape[:-1]) != shape:
        raise ValueError(
            f"boxes must be {[*shape, 'D']} to match logits {list(logits.shape)}, got "
            f"{list(boxes.shape)}; if the classes are last, pass Prediction(class_axis=-1)"
        )
    mask = prediction.mask
    if mask is not None and [n for n in mask.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(f"mask must be {shape}, one value for each cell, got {list(mask.shape)}")

    indices = prediction.frame
    if indices is None and len(shape) == 1:
        indices = _infer_frame_indices(get_model_input(batch), frame_count, shape[0], row_frames)
    if indices is None:
        if shape[0] != frame_count:
            raise ValueError(
                f"the output has {shape[0]} rows for a batch of {frame_count} frames; give each "
                "row's frame, with read=lambda output, batch: Prediction(logits=..., frame=...)"
            )
        return CellLayout(frame_count, tuple(shape[1:]), prediction.class_axis)
    if list(indices.shape) != shape:
        raise ValueError(
            "rows must be logits [R, C] or boxes [R, D] with frame [R], "
            f"got cells {shape} and frame {list(indices.shape)}"
        )
    indices = indices.to((boxes if logits is None else logits).device, torch.int64)
    if len(indices) and not 0 <= int(indices.min()) <= int(indices.max()) < frame_count:
        raise ValueError(
            f"frame must hold positions in the batch, 0 to {frame_count - 1}, "
            f"got {int(indices.min())} to {int(indices.max())}"
        )
    counts = torch.bincount(indices, minlength=frame_count)
    sorted_indices, order = indices.sort(stable=True)
    padding = sorted_indices * counts.max() - (counts.cumsum(0) - counts)[sorted_indices]
    padded_indices = torch.empty_like(indices)
    padded_indices[order] = padding + torch.arange(len(indices), device=indices.device)
    return CellLayout(frame_count, tuple(shape), 1, indices, counts.tolist(), padded_indices)


def _infer_frame_indices(
    inputs: Any, frame_count: int, row_count: int, row_frames: Tensor | None
) -> Tensor | None:
    """Return each row's frame index if the output has one row per point of `inputs`."""
    cpu = torch.device("cpu")
    if isinstance(inputs, list) and all(isinstance(scan, Tensor) for scan in inputs):
        if sum(lengths := [len(scan) for scan in inputs]) == row_count:
            return make_frame_indices(lengths, cpu)
    elif row_frames is not None and len(row_frames) == row_count:
        return row_frames
    return make_frame_indices([row_count], cpu) if frame_count == 1 != row_count else None
