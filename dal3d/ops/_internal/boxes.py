"""Validation of box tables, and their packing into the structs of csrc/common/boxes.h."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dal3d.ops._internal.checks import TensorLike, as_tensor
from dal3d.ops._internal.memory import upload
from dal3d.ops._internal.scans import is_batch

MAX_BOXES = 2**24  # per frame


def as_reals(name: str, value: TensorLike) -> Tensor:
    """Convert `value` to float32, or to float64 if it is float64 or has an integer dtype."""
    tensor = as_tensor(name, value)
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    if tensor.dtype == torch.bool:
        raise TypeError(f"{name} must contain real numbers, got {tensor.dtype}")
    return tensor.float() if tensor.is_floating_point() else tensor.double()


def as_boxes(name: str, value: TensorLike, *, stacked: bool = False) -> Tensor:
    """Convert `value` to a contiguous [N, 7 or more] tensor, or [B, N, 7 or more] if `stacked`."""
    boxes = as_reals(name, value)
    shape = boxes.shape
    # No box has 256 fields, so 7 to 10 rows of that length are a transposed table.
    has_valid_rank = len(shape) == 2 or (stacked and len(shape) == 3)
    if not has_valid_rank or shape[-1] < 7 or (shape[-1] > 256 and 7 <= shape[-2] <= 10):
        expected_shapes = "[N, 7 or more] or [B, N, 7 or more]" if stacked else "[N, 7 or more]"
        hint = f"; did you mean {name}.mT?" if has_valid_rank and 7 <= shape[-2] <= 10 else ""
        if shape == (7,):
            hint = f"; for one box, pass {name}[None]"
        raise ValueError(
            f"{name} must be {expected_shapes} (x, y, z, length, width, height, yaw), "
            f"got {list(shape)}{hint}"
        )
    if shape[-2] > MAX_BOXES:
        raise ValueError(f"{name} may have up to {MAX_BOXES:,} boxes, got {shape[-2]:,}")
    return boxes.contiguous()


def concatenate_tables(
    name: str,
    value: Any,
    scan_count: int | None,
    convert: Callable[[str, TensorLike], Tensor],
    column_count: int,
) -> tuple[Tensor, list[int]]:
    """Concatenate the per-scan tables in `value`, validating each with `convert`.

    `scan_count` is None for an unbatched scan, whose `value` is one table. Returns the rows, with
    at least their first `column_count` columns, and each scan's row count.
    """
    if scan_count is None:
        rows = convert(name, value)
        return rows, [rows.shape[0]]
    if not is_batch(value) and as_tensor(name, value).dim() != 3:
        raise ValueError(
            f"{name} must be a list with an entry for each scan, got one table {list(value.shape)}"
        )
    if len(value) != scan_count:
        raise ValueError(
            f"{name} must have an entry for each of {scan_count} scans, got {len(value)}"
        )
    if not is_batch(value):
        convert(f"{name}[0]", value[0])  # all entries have this shape
        return as_reals(name, value).flatten(0, 1), [value.shape[1]] * scan_count
    tables = [convert(f"{name}[{i}]", entry) for i, entry in enumerate(value)]
    if len({(table.shape[1], table.device) for table in tables}) > 1:
        tables = [table[:, :column_count].to(tables[0].device) for table in tables]
    return torch.cat(tables), [table.shape[0] for table in tables]


def pack_boxes(boxes: Tensor, is_bev: bool) -> tuple[object, ...]:
    return boxes, boxes.shape[-1], boxes.dtype == torch.float64, is_bev


def pack_row_ranges(counts: Sequence[int], device: torch.device) -> tuple[object, ...]:
    if min(counts) == max(counts):
        return None, counts[0], sum(counts)
    offsets = list(itertools.accumulate(counts, initial=0))
    table = torch.tensor(offsets, dtype=torch.int64, device="cpu")
    return upload(table, device), 0, offsets[-1]
