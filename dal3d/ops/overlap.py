"""Rotated box IoU and non-maximum suppression (NMS).

A box is (x, y, z, length, width, height, yaw) at its centre, with yaw in radians; further columns
are ignored. A box that is not finite, or has a side <= 0, overlaps nothing.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dal3d.common.config import validate_choice
from dal3d.ops import _native
from dal3d.ops._internal.boxes import as_boxes, as_reals, pack_boxes
from dal3d.ops._internal.checks import TensorLike, as_number
from dal3d.ops._internal.memory import allocate_checked, upload

MODES = ("3d", "bev")
MAX_NMS_BOXES = 2**20
_SORTED_BY_KERNEL = "cpu", torch.float32  # torch sorts all other scores


def box_iou(a: TensorLike, b: TensorLike, mode: str = "3d") -> Tensor:
    """Compute the intersection over union of `a` [N, 7] and `b` [M, 7], as float32 [N, M].

    `mode` is "3d", or "bev" to ignore z and height. A batch is [B, N, 7] and [B, M, 7], padded with
    zeros, and returns [B, N, M].
    """
    validate_choice("mode", mode, MODES)
    first, second = as_boxes("a", a, stacked=True), as_boxes("b", b, stacked=True)
    if first.shape[:-2] != second.shape[:-2]:
        raise ValueError(
            f"a and b must have the same number of frames, got {list(first.shape)} and "
            f"{list(second.shape)}"
        )
    if first.device != second.device:
        raise ValueError(f"a and b must be on one device, got {first.device} and {second.device}")
    return _compute_iou(first, second, mode == "bev")


def nms(boxes: TensorLike, scores: TensorLike, threshold: float, mode: str = "bev") -> Any:
    """Return the int64 indices of the boxes kept by greedy NMS, by descending score.

    boxes: [N, 7], or [B, N, 7], which returns a list of tensors.
    scores: [N] or [B, N]. Ties go to the lower index; boxes scoring NaN or -inf are dropped.
    threshold: a box is suppressed if its IoU with a kept box is strictly above this.
    mode: as for `box_iou`.
    """
    validate_choice("mode", mode, MODES)
    table, values = as_boxes("boxes", boxes, stacked=True), as_reals("scores", scores)
    if values.shape != table.shape[:-1]:
        raise ValueError(
            f"scores must have one entry for each box, {list(table.shape[:-1])}, "
            f"got {list(values.shape)}"
        )
    if not 0 <= (threshold := as_number("threshold", threshold)) <= 1:
        raise ValueError(f"threshold must be an IoU from 0 to 1, got {threshold!r}")
    if table.shape[-2] > MAX_NMS_BOXES:
        raise ValueError(
            f"nms takes up to {MAX_NMS_BOXES:,} boxes per frame, got {table.shape[-2]:,}; "
            "filter them with scores.topk first"
        )
    kept, kept_counts = _suppress(table, upload(values, table.device), threshold, mode == "bev")
    if table.dim() == 2:
        return kept[: kept_counts.tolist()]
    return [frame[:count] for frame, count in zip(kept, kept_counts.tolist(), strict=True)]


def _allocate_iou(a: Tensor, b: Tensor, *_: object) -> Tensor:
    return allocate_checked(
        "IoU", (*a.shape[:-1], b.shape[-2]), a.device, "compare fewer boxes at a time"
    )


@_native.register_operator("box_iou", _allocate_iou)
def _compute_iou(a: Tensor, b: Tensor, is_bev: bool) -> Tensor:
    iou = _allocate_iou(a, b)
    sizes = math.prod(a.shape[:-2]), a.shape[-2], b.shape[-2]
    _native.launch("box_iou", a.device, pack_boxes(a, is_bev), pack_boxes(b, is_bev), *sizes, iou)
    return iou


def _allocate_kept(boxes: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return (
        _native.allocate(boxes.shape[:-1], torch.int64, boxes.device),
        _native.allocate(boxes.shape[:-2], torch.int64, boxes.device),
    )


@_native.register_operator("nms", _allocate_kept)
def _suppress(
    boxes: Tensor, scores: Tensor, threshold: float, is_bev: bool
) -> tuple[Tensor, Tensor]:
    outputs = _allocate_kept(boxes)
    order = None
    if (scores.device.type, scores.dtype) != _SORTED_BY_KERNEL:
        scores = scores.nan_to_num(-math.inf, math.inf, -math.inf).contiguous()
        scores, order = scores.sort(descending=True, stable=True)
    sizes = math.prod(boxes.shape[:-2]), boxes.shape[-2]
    fields = pack_boxes(boxes, is_bev), order, scores.float().contiguous(), *sizes, threshold
    _native.launch("nms", boxes.device, *fields, *outputs)
    return outputs
