"""Collate, count, slice and transfer batches.

A tuple holds fields, such as (input, label). A list holds one item for each frame.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dal3d.scoring.defaults import BatchFormat
from dal3d.scoring.model.pytree import describe_tree, list_tensors, map_leaves, map_tensors
from dal3d.scoring.model.wrapper import get_model_input


def convert_batch(batch: Any) -> Any:
    """Convert the arrays in `batch` to tensors, and a list of dissimilar fields to a tuple."""
    batch = map_leaves(_convert_array, batch)
    if isinstance(batch, list) and len({_get_item_type(item) for item in batch}) > 1:
        return tuple(batch)
    return batch


def _convert_array(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        return torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
    return leaf


def _get_item_type(item: Any) -> Any:
    return (item.dtype, item.ndim, item.shape[-1:]) if isinstance(item, Tensor) else type(item)


def contains_point_cloud(sample: Any) -> bool:
    """Return whether `sample` has a 2-D tensor, which may be a scan of varying length."""
    return any(tensor.ndim == 2 for tensor in list_tensors(convert_batch(sample)))


def collate_samples(samples: Sequence[Any], ragged_fields: set[str], path: str = "") -> Any:
    """Stack each field of `samples`, or list it if its shapes have ever differed.

    `ragged_fields` holds the `path` of each such field, and is updated in place.
    """
    first = samples[0]
    if isinstance(first, Mapping):
        return {
            key: collate_samples([item[key] for item in samples], ragged_fields, f"{path}/{key}")
            for key in first
        }
    if isinstance(first, tuple) or (isinstance(first, list) and not path):
        columns = enumerate(zip(*samples, strict=True))
        fields = [collate_samples(column, ragged_fields, f"{path}/{i}") for i, column in columns]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if isinstance(first, int | float | np.number):
        return torch.from_numpy(np.array(samples))
    items = [_convert_array(sample) for sample in samples]
    if not all(isinstance(item, Tensor) and item.shape == items[0].shape for item in items):
        ragged_fields.add(path)
    return items if path in ragged_fields else torch.stack(items)


def count_frames(batch: Any, batch_format: BatchFormat) -> int:
    """Return the number of frames in `batch`; raise ValueError if it is ambiguous."""
    batch = get_model_input(batch)
    if isinstance(batch, Tensor | list):
        return len(batch)
    if isinstance(batch, tuple):
        return count_frames(batch, batch_format)
    fields = batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})
    if "batch_size" in fields:
        return int(fields["batch_size"])
    if (row_counts := batch_format.get_row_counts(batch)) is not None:
        return len(row_counts)
    if (index := find_frame_index(batch)) is not None:
        frame_count, ids = int(index.max()) + 1, batch_format.get_ids(fields)
        # The last frames may have no rows.
        return max(frame_count, len(ids)) if isinstance(ids, list) else frame_count
    lengths = {len(value) for value in fields.values() if _has_length(value)}
    if len(lengths) != 1:
        raise ValueError(
            f"cannot infer the frame count of a batch that is {describe_tree(batch)}; "
            "give each batch a 'batch_size' key, or pass a Dataset or a DataLoader"
        )
    return lengths.pop()


def find_frame_index(batch: Any) -> Tensor | None:
    """Return the field of the dict or object `batch` that holds each row's frame, if any."""
    fields = batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})
    for name in ("batch", "batch_idx", "batch_index"):
        index = fields.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)
        if isinstance(index, Tensor) and _is_frame_index(index, fields):
            return index
    return None


def _is_frame_index(index: Tensor, fields: Any) -> bool:
    """Return whether `index` gives the frame of each row of `fields`. An image is never a row."""
    if index.ndim != 1 or not len(index) or index.is_floating_point():
        return False
    return all(t.ndim < 4 for t in list_tensors(fields) if t.shape[:1] == index.shape)


def stack_single_frame(batch: Any) -> Any:
    """Replace each list of one tensor in `batch` with a tensor [1, ...]."""
    return _map_fields(
        lambda f: f[0][None] if isinstance(f, list) and isinstance(f[0], Tensor) else f, batch
    )


def slice_batch(batch: Any, frame_count: int, frames: slice) -> Any:
    """Select `frames` of `batch`; raise LookupError unless every field has `frame_count` items."""

    def slice_field(field: Any) -> Any:
        if _has_length(field) and len(field) == frame_count:
            return field[frames]
        raise LookupError

    return _map_fields(slice_field, batch)


def _map_fields(function: Callable[[Any], Any], batch: Any) -> Any:
    if isinstance(batch, tuple):
        fields = [_map_fields(function, field) for field in batch]
        return type(batch)(*fields) if hasattr(batch, "_fields") else tuple(fields)
    if isinstance(batch, Mapping):
        return {key: _map_fields(function, field) for key, field in batch.items()}
    return function(batch)


def _has_length(field: Any) -> bool:
    return isinstance(field, list) or (isinstance(field, Tensor | np.ndarray) and field.ndim > 0)


def pin_batch(batch: Any, device: torch.device | None) -> Any:
    """Copy the CPU tensors of `batch` to pinned memory if `device` is a GPU."""
    if device is None or device.type != "cuda" or not any(map(_can_pin, list_tensors(batch))):
        return batch
    with torch.cuda.device(device):
        return map_tensors(lambda t: t.pin_memory() if _can_pin(t) else t, batch)


def _can_pin(tensor: Tensor) -> bool:
    # Pinning keeps the strides, and torch cannot copy into an expanded tensor.
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.is_cpu and is_dense and 0 not in tensor.stride()


def move_to_device(batch: Any, device: torch.device | None) -> Any:
    """Move every leaf of `batch` that has a `to` method to `device`, unless that is None."""
    if device is None:
        return batch

    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=device.type == "cuda")
        is_movable = hasattr(leaf, "to") and not isinstance(leaf, type)
        return leaf.to(device) if is_movable else leaf  # Such as PyTorch Geometric's.

    return map_leaves(move_leaf, batch)
