"""Point-in-box tests."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from dal3d.ops import _native
from dal3d.ops._internal.boxes import as_boxes, concatenate_tables, pack_boxes, pack_row_ranges
from dal3d.ops._internal.checks import TensorLike, as_tensor
from dal3d.ops._internal.memory import upload
from dal3d.ops._internal.origins import get_original_scans, is_float64, localise_with_boxes
from dal3d.ops._internal.scans import (
    Scans,
    as_scans,
    count_points,
    is_batch,
    pack_scans,
    split_points,
)


@overload
def points_in_boxes(points: TensorLike, boxes: TensorLike) -> Tensor: ...
@overload
def points_in_boxes(
    points: Sequence[TensorLike], boxes: Sequence[TensorLike] | TensorLike
) -> list[Tensor]: ...
def points_in_boxes(
    points: Scans, boxes: Sequence[TensorLike] | TensorLike
) -> Tensor | list[Tensor]:
    """Find the first box that contains each point. Returns int32 [N], with -1 for none.

    points: [N, 3 or more], or a list of scans, which returns a list.
    boxes: [K, 7 or more] as (x, y, z, length, width, height, yaw), or one such table per scan. A
        point on a face is inside.
    """
    scans, is_batched = as_scans(points), is_batch(points)
    scan_count = len(scans) if is_batched else None
    rows, counts = concatenate_tables("boxes", boxes, scan_count, as_boxes, 7)
    rows = upload(rows, scans[0].device).contiguous()
    originals = get_original_scans(points)
    float64_indices = [i for i, scan in enumerate(originals) if is_float64(scan) and counts[i]]
    if float64_indices:
        tables = list(rows.split(counts))
        for i in float64_indices:
            scans[i], tables[i] = localise_with_boxes(as_tensor("points", originals[i]), tables[i])
        rows = torch.cat(tables)
    box_indices = _assign_points(scans, rows, counts)
    return split_points(scans, box_indices) if is_batched else box_indices


def _allocate_outputs(scans: list[Tensor], *_: object) -> Tensor:
    return _native.allocate((count_points(scans),), torch.int32, scans[0].device)


@_native.register_operator("points_in_boxes", _allocate_outputs)
def _assign_points(scans: list[Tensor], boxes: Tensor, counts: list[int]) -> Tensor:
    box_indices, device = _allocate_outputs(scans), boxes.device
    tables = pack_boxes(boxes, False), pack_row_ranges(counts, device)
    _native.launch("points_in_boxes", device, pack_scans(scans), *tables, box_indices)
    return box_indices
