"""Find the objects that a detector's mean prediction would report."""

import functools
import math
from collections import Counter

import torch
from torch import Tensor

from dal3d import ops
from dal3d.scoring.model.cell_layout import CellLayout
from dal3d.scoring.sampling.fusion.head import FusedHead

_MAX_BOXES_BEFORE_NMS = 4096  # Per frame, by confidence, as in OpenPCDet.
_MAX_LISTED_BOXES = 500  # Per frame, by confidence, as in nuScenes.


class DetectionAccumulator:
    """Averages a batch's passes, and finds the detections in the mean.

    If a fused `head` has a decoder, boxes come from it, and only for the candidate cells.
    """

    def __init__(
        self,
        layout: CellLayout,
        kind: str,
        background: int | None,
        head: FusedHead | None,
        *,
        has_yaw: bool,
    ) -> None:
        self._layout, self._kind, self._background = layout, kind, background
        self._uses_nms = has_yaw and bool(layout.cell_shape)
        self._box_head = head if head and head.decoder else None
        self._sums: dict[str, Tensor] = {}
        self._pass_counts: Counter[str] = Counter()  # A field without dropout is added only once.

    def add_chunk(self, chunk: dict[str, Tensor]) -> None:
        """Add `chunk`, the prediction fields of t passes, each [t, ...]."""
        sums = {}
        if "logits" in chunk:
            logits = self._layout.reshape_logits(chunk["logits"])
            sums["logits"] = convert_to_probabilities(logits, self._kind).sum(0)
        if "boxes" in chunk and self._uses_nms:
            sums["boxes"] = _encode_boxes(self._layout.reshape_boxes(chunk["boxes"])).sum(0)
        for name, total in sums.items():
            self._sums[name] = self._sums[name] + total if name in self._sums else total
            self._pass_counts[name] += len(chunk[name])

    def set_mean_probabilities(self, probabilities: Tensor) -> None:
        """Take the mean `probabilities` [B, C, *cells] from a fused head, which has no logits."""
        self._sums["logits"], self._pass_counts["logits"] = probabilities, 1

    @functools.cached_property
    def confidence(self) -> Tensor:
        """Each cell's highest mean probability of an object class, [B, N], after all chunks."""
        sums = _compute_confidence(self._sums["logits"], self._background)
        return (
            self._layout.group_by_frame(sums.reshape(len(sums), -1)) / self._pass_counts["logits"]
        )

    def find_detections(
        self, is_valid: Tensor, min_confidence: float, nms_iou: float
    ) -> tuple[Tensor, Tensor]:
        """Return each cell's confidence and whether it is a detection, both [B, N].

        A detection is a cell of `is_valid` that reaches `min_confidence` and survives NMS.
        """
        confidence = torch.where(is_valid, self.confidence, 0)
        is_detection = is_valid & (confidence >= min_confidence)
        if not self._uses_nms:
            return confidence, is_detection
        frames, cells = is_detection.nonzero(as_tuple=True)
        boxes = self._compute_mean_boxes(frames, cells)
        # A confident non-finite box must make its frame fail, and not be suppressed.
        is_finite, scores = boxes.isfinite().all(1), confidence[frames, cells]
        is_detection[frames, cells] = ~is_finite
        confidence[frames, cells] = scores.where(is_finite, torch.nan)
        for frame in range(len(confidence)):
            (rows,) = (is_finite & (frames == frame)).nonzero(as_tuple=True)
            if len(rows) > _MAX_BOXES_BEFORE_NMS:
                rows = rows[scores[rows].topk(_MAX_BOXES_BEFORE_NMS).indices]
            kept_rows = rows[ops.nms(_decode_boxes(boxes[rows]), scores[rows], nms_iou)]
            is_detection[frame, cells[kept_rows]] = True
        return confidence, is_detection

    def _compute_mean_boxes(self, frames: Tensor, cells: Tensor) -> Tensor:
        """Return the encoded mean boxes [n, 8] of the n `cells` of `frames`."""
        if self._box_head:
            indices = frames * math.prod(self._layout.cell_shape) + cells
            return self._box_head.reduce_boxes(indices, lambda boxes: _encode_boxes(boxes).mean(0))
        sums = self._layout.group_by_frame(self._sums["boxes"])
        return sums[frames, cells] / self._pass_counts["boxes"]

    def list_boxes(
        self, labels: Tensor, min_confidence: float, nms_iou: float, *, has_classes: bool
    ) -> Tensor:
        """Return the detections as `Scores.detections` [B, K, 9].

        `labels` [B, N] is negative for invalid cells, and with `has_classes` gives the classes.
        """
        if not self._uses_nms:
            raise ValueError(
                "score='temporal' needs a detector's boxes (x, y, z, length, width, height, yaw); "
                "pass read=lambda output, batch: Prediction(logits=..., boxes=...)"
            )
        confidence, is_detection = self.find_detections(labels >= 0, min_confidence, nms_iou)
        count = min(_MAX_LISTED_BOXES, int(is_detection.sum(1).max()))
        confidence, cells = torch.where(is_detection, confidence, 0).topk(count)
        index = torch.arange(len(cells), device=cells.device)[:, None], cells
        frames = index[0].expand_as(cells).flatten()
        boxes = self._compute_mean_boxes(frames, cells.flatten()).unflatten(0, cells.shape)
        sums = self._layout.group_by_frame(_move_classes_last(self._sums["logits"]))[index]
        if self._background is not None:
            sums[..., self._background] = 0
        classes = labels[index] if has_classes else sums.argmax(2)
        rows = torch.cat([_decode_boxes(boxes), confidence[..., None], classes[..., None]], 2)
        return torch.where(confidence[..., None] > 0, rows, 0)

    def sum_by_class(self, *cell_values: Tensor) -> list[Tensor]:
        """Sum each of `cell_values` [B, N] to [B, C], split by the object class probabilities."""
        sums = self._layout.group_by_frame(_move_classes_last(self._sums["logits"]))
        fractions = sums.mT.contiguous().nan_to_num(0, 0, 0)  # Few classes fill no vector.
        if self._background is not None:
            fractions[:, self._background] = 0
        fractions /= fractions.sum(1, keepdim=True).clamp(min=1e-30)
        return [(fractions * values[:, None]).sum(2) for values in cell_values]


def compute_frame_probabilities(logits: Tensor, layout: CellLayout, kind: str) -> Tensor:
    """Convert `logits` [t, B, C, *cells], with one cell per frame, to probabilities [B, t, C].

    A frame without a cell gets zeros.
    """
    row_counts = layout.row_counts
    cell_count = math.prod(layout.cell_shape) if row_counts is None else max(row_counts)
    if cell_count > 1:
        raise ValueError(
            "probabilities=True, which the strategies 'badge' and 'batch_bald' need, is for "
            f"classifiers, with one prediction per frame; this model makes {cell_count}"
        )
    probabilities = convert_to_probabilities(logits, kind).transpose(0, 1).flatten(1, 2)
    by_frame = layout.group_by_frame(_move_classes_last(probabilities)).sum(1)
    return by_frame.view(len(by_frame), len(logits), -1)


def _move_classes_last(values: Tensor) -> Tensor:
    """Reshape `values` [B, C, *cells] to [B, N, C]."""
    return values.reshape(*values.shape[:2], math.prod(values.shape[2:])).mT


def convert_to_probabilities(outputs: Tensor, kind: str) -> Tensor:
    """Convert `outputs` [t, B, C, *cells] of type `kind` to float32 probabilities."""
    outputs = outputs.float()
    if kind == "sigmoid":
        return outputs.sigmoid()
    return outputs if kind == "probs" else outputs.softmax(2)


def _compute_confidence(probabilities: Tensor, background: int | None) -> Tensor:
    """Return the maximum of `probabilities` [B, C, *cells] over all classes but `background`."""
    if background is None:
        return probabilities.amax(1)
    class_count = probabilities.shape[1]
    if not -class_count <= background < class_count:
        raise ValueError(f"background must be one of the {class_count} classes, got {background}")
    foreground = probabilities.clone()
    foreground[:, background] = 0
    return foreground.amax(1)


def _encode_boxes(boxes: Tensor) -> Tensor:
    """Encode `boxes` [..., 7 or more] for averaging: centre, size, sin(yaw) and cos(yaw)."""
    boxes = boxes.float()
    return torch.cat([boxes[..., :6], boxes[..., 6:7].sin(), boxes[..., 6:7].cos()], -1)


def _decode_boxes(encoded: Tensor) -> Tensor:
    yaw = torch.atan2(encoded[..., 6:7], encoded[..., 7:8])
    return torch.cat([encoded[..., :3], encoded[..., 3:6].clamp(min=0), yaw], -1)
