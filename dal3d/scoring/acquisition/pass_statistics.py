"""Stream a batch's passes into cell scores, a mean embedding and per-pass probabilities."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dal3d import ops
from dal3d.scoring.acquisition.detections import (
    DetectionAccumulator,
    compute_frame_probabilities,
    convert_to_probabilities,
)
from dal3d.scoring.acquisition.registry import LEAST_CONFIDENCE, TOTAL_VARIANCE, TensorFunction
from dal3d.scoring.model.cell_layout import CellLayout
from dal3d.scoring.model.pooling import average_over_cells
from dal3d.scoring.model.prediction import Prediction
from dal3d.scoring.model.pytree import describe_tree
from dal3d.scoring.sampling.executor import PassOutputs
from dal3d.scoring.sampling.fusion.head import FusedHead

_MAX_EMBEDDING_SIZE = 1024  # A flattened feature map would take gigabytes over a large pool.
_YAW_COLUMN = 6


class PassStatistics:
    """Running statistics over the passes of one batch, so that they are never all in memory.

    `scores` has the scores to compute from logits, each with its function unless it is built in.
    Only a function makes all passes stay in memory. The flags request the boxes' `variance`,
    the `detections`, and the `probabilities` of each pass.
    """

    def __init__(
        self,
        outputs: PassOutputs,
        layout: CellLayout,
        scores: Mapping[str, TensorFunction | None],
        kind: str,
        *,
        variance: bool,
        detections: bool,
        probabilities: bool,
    ) -> None:
        self._outputs, self._layout = outputs, layout
        self._functions = {name: function for name, function in scores.items() if function}
        self._passes: list[Tensor] = []  # Probabilities [t, B, C, *cells], for the functions.
        self._has_least_confidence = LEAST_CONFIDENCE in scores
        self._probability_sum: Any = 0
        self._pass_count = 0
        score_names = [name for name in scores if name in ops.SCORES]
        if outputs.first.logits is not None and not score_names:
            score_names = ["entropy"]  # Computed only for its predicted classes.
        self._score_names, self._kind = score_names, kind
        angle_columns = _get_angle_columns(outputs.first)
        streamed_names = [] if outputs.head else score_names
        self._streams = {name: ops.PassStream(name, kind=kind) for name in streamed_names}
        self._angle_columns, self._has_variance = angle_columns, variance
        has_decoder = outputs.head and outputs.head.decoder
        self._variance = ops.VarianceStream(angle_columns) if variance and not has_decoder else None
        self.detections = None
        if detections:
            self.detections = DetectionAccumulator(
                layout,
                kind,
                outputs.first.background,
                outputs.head,
                has_yaw=_YAW_COLUMN in angle_columns,
            )
        self._keeps_probabilities = probabilities
        self.probabilities: list[Tensor] = []  # [B, t, C] for each chunk.
        self._embedding_sum: Any = 0
        self._embedding_count = 0

    def add_chunk(self, chunk: dict[str, Tensor]) -> None:
        """Add `chunk`, the prediction fields of t passes, each [t, ...]."""
        layout = self._layout
        if "logits" in chunk:
            logits = layout.reshape_logits(chunk["logits"])
            for stream in self._streams.values():
                stream.add(logits)
            if self._functions:
                self._passes.append(convert_to_probabilities(logits, self._kind).clone())
            if self._has_least_confidence:
                self._probability_sum += convert_to_probabilities(logits, self._kind).sum(0)
                self._pass_count += len(logits)
            if self._keeps_probabilities:
                self.probabilities.append(compute_frame_probabilities(logits, layout, self._kind))
        if self._variance and "boxes" in chunk:
            self._variance.add(layout.reshape_boxes(chunk["boxes"]))
        if self.detections:
            self.detections.add_chunk(chunk)
        if "embedding" in chunk:
            embedding_sum = chunk["embedding"].sum(0, dtype=torch.float32)
            self._embedding_sum = self._embedding_sum + embedding_sum
            self._embedding_count += len(chunk["embedding"])

    def compute_cell_scores(
        self, mask: Tensor | None, min_confidence: float
    ) -> dict[str, ops.Cells]:
        """Return each score's cells as [B, N], logit scores first. Cells outside `mask` score 0.

        The variance of cells below `min_confidence` is not needed, and may be 0.
        """
        cells = {name: stream.cells(mask) for name, stream in self._streams.items()}
        if head := self._outputs.head:
            cells = self._score_head(head, mask)
        for name, scores in self._compute_probability_scores().items():
            predicted = next(iter(cells.values()))
            # An invalid output gives NaN in the kernels' scores, which a function may hide.
            scores = torch.where(predicted.scores.isnan(), torch.nan, scores.float())
            scores = torch.where(predicted.labels >= 0, scores, 0)
            cells[name] = ops.Cells(scores, predicted.labels, predicted.class_count)
        if self._variance:
            flat_mask = None if mask is None else mask.reshape(len(mask), -1)
            cells[TOTAL_VARIANCE] = self._variance.cells(flat_mask)
        cells = {name: self._layout.flatten_cells(scores) for name, scores in cells.items()}
        if head and head.decoder and self._has_variance:
            predicted = next(iter(cells.values()))
            cells[TOTAL_VARIANCE] = self._compute_head_variance(head, predicted, min_confidence)
        return cells

    def _score_head(self, head: FusedHead, mask: Tensor | None) -> dict[str, ops.Cells]:
        """Return the scores of the fused `head`, and give its mean prediction to the detections."""
        first, shape = self._outputs.first, self._layout.shape
        score = functools.partial(
            head.compute_scores, shape, first.channel_count, kind=self._kind, mask=mask
        )
        cells = {}
        if self.detections:
            mean = first.logits.new_empty(*shape, first.channel_count, dtype=torch.float32)
            # The variation ratio sums votes, where the other scores sum probabilities.
            name = next((n for n in self._score_names if n != "variation_ratio"), "entropy")
            cells[name] = score(name, probabilities=mean)
            self.detections.set_mean_probabilities(mean.movedim(-1, 1))
        return {name: cells[name] if name in cells else score(name) for name in self._score_names}

    def _compute_head_variance(
        self, head: FusedHead, predicted: ops.Cells, min_confidence: float
    ) -> ops.Cells:
        """Return the boxes' variance at the valid cells of `predicted` with `min_confidence`."""
        is_needed = predicted.labels >= 0
        if self.detections and min_confidence:
            is_needed &= self.detections.confidence >= min_confidence
        (indices,) = is_needed.flatten().nonzero(as_tuple=True)
        scores = torch.zeros_like(predicted.scores)
        scores.view(-1)[indices] = head.reduce_boxes(
            indices, lambda boxes: ops.total_variance(boxes[:, None], angles=self._angle_columns)[0]
        )
        return ops.Cells(scores, predicted.labels, predicted.class_count)

    def _compute_probability_scores(self) -> dict[str, Tensor]:
        """Return the scores [B, *cells] that have no kernel."""
        scores = {}
        if self._has_least_confidence:
            mean = self._probability_sum / self._pass_count
            is_sigmoid = self._kind == "sigmoid"
            scores[LEAST_CONFIDENCE] = (
                mean.minimum(1 - mean).sum(1) if is_sigmoid else 1 - mean.amax(1)
            )
        for name, function in self._functions.items():
            passes = torch.cat(self._passes)
            result = scores[name] = function(passes)
            if not isinstance(result, Tensor) or result.shape != self._layout.shape:
                raise ValueError(
                    f"score {name!r} must return a tensor {list(self._layout.shape)} for "
                    f"probabilities {list(passes.shape)}, got {describe_tree(result)}"
                )
        return scores

    def compute_cell_features(self) -> Tensor | None:
        """Return the embedding before it is averaged, [B, K, *cells] or [R, K], if there is one."""
        outputs, total = self._outputs, self._embedding_sum
        if not self._embedding_count:
            return outputs.cell_features
        if total.ndim > 2 or len(total) != self._layout.frame_count:
            return torch.div(total, self._embedding_count)
        # Only a named module, which leaves no default features, is the source of an average.
        return outputs.cell_features if outputs.features is None else None

    def lacks_cell_features(self) -> bool:
        """Return whether there is an embedding, but only its average."""
        has_embedding = self._embedding_count or self._outputs.features is not None
        return bool(has_embedding) and self.compute_cell_features() is None

    def compute_embedding(self, mask: Tensor | None) -> Tensor | None:
        """Return each frame's mean embedding [B, K], or None if there is none.

        The mean over a frame's points or ROIs leaves out the padding, where `mask` is False.
        """
        embedding: Tensor | None
        if self._embedding_count:
            embedding = average_over_cells(self._embedding_sum / self._embedding_count)
        else:
            embedding = self._outputs.features
        if embedding is None:
            return None
        mean = None
        if mask is not None and mask.ndim == 2:
            features = self.compute_cell_features()
            if features is not None and features.shape[1] == embedding.shape[1]:
                mean = self._layout.average_valid_cells(features, mask)
        embedding = embedding if mean is None else mean
        embedding = embedding if self._embedding_count else limit_embedding_size(embedding)
        return self._layout.average_by_frame(embedding) if mean is None else embedding


def _get_angle_columns(prediction: Prediction) -> tuple[int, ...]:
    if prediction.boxes is None:
        return ()
    width = prediction.boxes.shape[-1]
    if prediction.angles is None:
        return (_YAW_COLUMN,) if width in (7, 9) else ()
    return tuple(column + width if column < 0 else column for column in prediction.angles)


def limit_embedding_size(features: Tensor) -> Tensor:
    """Return `features` [B, K], averaged over neighbouring columns if K is too large."""
    if features.shape[1] <= _MAX_EMBEDDING_SIZE:
        return features
    return F.avg_pool1d(features[:, None], -(-features.shape[1] // _MAX_EMBEDDING_SIZE))[:, 0]
