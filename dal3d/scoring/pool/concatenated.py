"""Batches whose frames are concatenated along the first axis of their tensors."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dal3d.scoring.defaults import BatchFormat
from dal3d.scoring.model.prediction import make_frame_indices
from dal3d.scoring.model.wrapper import get_model_input
from dal3d.scoring.pool.collate import find_frame_index, slice_batch


def find_row_frames(batch: Any, batch_format: BatchFormat) -> Tensor | None:
    """Return the frame [R] of each row of `batch`, or None if it does not state them."""
    inputs = get_model_input(batch)
    if isinstance(inputs, Tensor | list):
        return None
    if (row_counts := batch_format.get_row_counts(inputs)) is not None:
        return make_frame_indices(row_counts, torch.device("cpu"))
    return find_frame_index(inputs)


def split_frames(batch: Any, frame_count: int, batch_format: BatchFormat) -> list[Any]:
    """Return one batch for each frame of `batch`; raise LookupError for an unknown field."""
    row_frames = find_row_frames(batch, batch_format)
    if row_frames is None:
        return [slice_batch(batch, frame_count, slice(i, i + 1)) for i in range(frame_count)]
    return [_select_frame(batch, row_frames.cpu(), frame_count, i) for i in range(frame_count)]


def _select_frame(field: Any, row_frames: Tensor, frame_count: int, index: int) -> Any:
    if isinstance(field, tuple):
        items = [_select_frame(item, row_frames, frame_count, index) for item in field]
        return type(field)(*items) if hasattr(field, "_fields") else tuple(items)
    if isinstance(field, Mapping):
        selected: Any = copy.copy(field) if isinstance(field, dict) else {}
        for key, item in field.items():
            is_count = key == "batch_size"
            selected[key] = 1 if is_count else _select_frame(item, row_frames, frame_count, index)
        return selected
    if isinstance(field, str | float | int | None):
        return field
    if isinstance(field, Tensor) and field.ndim:
        ends = row_frames.bincount(minlength=frame_count).cumsum(0)
        if field.shape == ends.shape and (field.cpu() == ends).all():
            return field.new_tensor([int((row_frames == index).sum())])
        if len(field) == len(row_frames):
            rows = field[row_frames == index]
            if field.ndim < 3 and (field.reshape(len(field), -1)[:, 0].cpu() == row_frames).all():
                rows.view(len(rows), *(field.shape[1:] or [1]))[:, 0] = 0  # The frame index.
            return rows
    return slice_batch(field, frame_count, slice(index, index + 1))
