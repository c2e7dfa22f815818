"""Reduce a batch's passes to one row of results for each frame."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dal3d import ops
from dal3d.scoring.acquisition.anchors import split_anchors
from dal3d.scoring.acquisition.cell_classes import (
    apply_aggregate,
    get_stated_classes,
    sum_by_predicted_class,
)
from dal3d.scoring.acquisition.options import ScoreOptions
from dal3d.scoring.acquisition.pass_statistics import PassStatistics, limit_embedding_size
from dal3d.scoring.acquisition.regions import RegionReducer
from dal3d.scoring.acquisition.registry import (
    TOTAL_VARIANCE,
)
from dal3d.scoring.acquisition.valid_mask import compute_valid_mask, validate_empty_value
from dal3d.scoring.acquisition.validation import validate_class_count, validate_output_values
from dal3d.scoring.model.cell_layout import CellLayout, infer_cell_layout
from dal3d.scoring.model.prediction import Prediction
from dal3d.scoring.predictions.boxes import WEAK_FRACTION
from dal3d.scoring.results.batch_scores import BatchScores, FinishFunction
from dal3d.scoring.sampling.executor import PassOutputs
from dal3d.scoring.sampling.fusion.masked_layer import MaskedLayer

_HEAD_INPUT = "head input"  # The column that stands for the scores until they are computed.
_MAX_DEFERRED_BATCH_BYTES = 1 << 17  # Copying more costs as much as a call of the kernel.


class ScoreReducer:
    """Applies `options` to the batches of one pool.

    Attributes:
        kind: `options.kind`, or else what the first batch has shown.
        last_batch_had_cells: Whether the latest batch had any cell to score.
        needs_cell_features: Whether that batch's embedding lacked them.
    """

    def __init__(self, options: ScoreOptions) -> None:
        self.options, self.kind = options, options.kind
        self.last_batch_had_cells = self.needs_cell_features = False
        self._class_weights = options.class_weights  # Moves to the model's device.
        self._first_name = next(iter(options.cell_scores))
        self._cell_aggregate = "sum" if options.aggregate == "confidence" else options.aggregate
        self._has_plain_aggregate = options.class_weights is None and not options.aggregate_function
        self._is_kind_validated = options.kind in ("logits", "log_probs")
        self._is_empty_validated, self._has_scored_batch = options.empty != "auto", False
        self._finish_functions: dict[MaskedLayer, FinishFunction] = {}  # Of the latest layer.

    @property
    def _kind(self) -> str:
        return self.kind or "logits"

    def reduce_passes(
        self,
        outputs: PassOutputs,
        batch: Any,
        frame_count: int,
        row_frames: Tensor | None,
        infer_kind: Callable[[Prediction], str],
        *,
        maps: bool,
        scans: Any = None,
    ) -> BatchScores:
        """Reduce the `outputs` for a `batch` of `frame_count` frames; `maps` keeps cell scores.

        `infer_kind` is called once, if neither `kind` nor the prediction states the kind. `scans`
        has each frame's points, to count in its regions.
        """
        options = self.options
        options.validate_fields(outputs.first)
        self._resolve_kind(outputs.first, infer_kind)
        outputs = split_anchors(outputs, options.name_count, self._kind)
        prediction = outputs.first
        layout = infer_cell_layout(prediction, batch, frame_count, row_frames)
        self.last_batch_had_cells = math.prod(layout.shape) > 0
        mask = compute_valid_mask(prediction, layout, batch, options.empty)
        if prediction.logits is not None:
            self._validate_kind(outputs, layout, mask)
        # A detector finds objects in empty cells too.
        if not (self._is_empty_validated or self._is_detector(prediction)):
            is_first, self._has_scored_batch = not self._has_scored_batch, True
            self._is_empty_validated = prediction.mask is not None or validate_empty_value(
                layout, batch, is_first_batch=is_first
            )
        if not maps and (deferred := self._defer_head(outputs, layout)):
            return deferred
        statistics = self._accumulate_passes(outputs, layout)
        min_confidence = options.min_confidence if self._masks_variance(prediction) else 0
        cells = statistics.compute_cell_scores(mask, min_confidence)
        cells = self._assign_classes(cells, prediction, layout)
        is_classifier = not layout.cell_shape and prediction.logits is not None
        if is_classifier and self._has_plain_aggregate and not statistics.detections:
            columns, components = self._copy_single_cells(cells), cells
        else:
            columns, components = self._compute_score_columns(prediction, statistics, cells)
        is_padded = prediction.mask is not None and len(layout.cell_shape) == 1
        self.needs_cell_features = (
            prediction.regions is not None or (is_padded and not self._is_detector(prediction))
        ) and statistics.lacks_cell_features()
        regions = None
        if options.region_size is not None or prediction.regions is not None:
            predicted = next(iter(cells.values()))
            regions = RegionReducer(
                prediction, layout, options.region_size, predicted
            ).compute_columns(
                components,
                options.aggregate_function or self._cell_aggregate,
                None if self._class_weights is None else self._class_weights.to(predicted.scores),
                statistics.compute_cell_features(),
                scans,
            )
        first_scores = cells[self._first_name].scores
        if statistics.probabilities:
            columns["probabilities"] = torch.cat(statistics.probabilities, 1)
        if (embedding := statistics.compute_embedding(mask)) is not None:
            columns["embedding"] = embedding
        if not self.last_batch_had_cells and layout.row_counts is not None:
            columns["embedding"] = first_scores[:, :0]  # The model may have skipped its head.
        return BatchScores(columns, layout.split_score_maps(first_scores) if maps else [], regions)

    def _resolve_kind(
        self, prediction: Prediction, infer_kind: Callable[[Prediction], str]
    ) -> None:
        if prediction.kind is not None:
            if self.options.kind not in (None, prediction.kind):
                raise ValueError(
                    f"kind={self.options.kind!r}, but the prediction's kind is "
                    f"{prediction.kind!r}; omit kind"
                )
            self.kind = prediction.kind
            self._is_kind_validated |= prediction.kind in ("logits", "log_probs")
        elif self.kind is None and prediction.logits is not None:
            self.kind = infer_kind(prediction)
        if self.options.keeps_probabilities and self.kind == "sigmoid":
            raise ValueError("probabilities=True is for a softmax over classes, not kind='sigmoid'")

    def _is_detector(self, prediction: Prediction) -> bool:
        """Return whether the logits of `prediction` tell objects from background."""
        has_background = self.kind == "sigmoid" or prediction.background is not None
        return prediction.logits is not None and has_background

    def _masks_variance(self, prediction: Prediction) -> bool:
        """Return whether only the detections of `prediction` have a box variance."""
        return self.options.variance_over == "objects" and self._is_detector(prediction)

    def _assign_classes(
        self, cells: dict[str, ops.Cells], prediction: Prediction, layout: CellLayout
    ) -> dict[str, ops.Cells]:
        """Label `cells` with the classes that `prediction` states, and mask `ignore_index`."""
        ignore_index = self.options.ignore_index
        if prediction.classes is None and ignore_index is None:
            return cells
        predicted = next(iter(cells.values()))
        labels, class_count = predicted.labels, predicted.class_count
        if prediction.classes is not None:
            class_count = prediction.class_count or self.options.name_count or 0
            labels = get_stated_classes(prediction.classes, class_count, labels, layout)
        if ignore_index is not None:
            if not 0 <= ignore_index < class_count:
                raise ValueError(
                    f"ignore_index must be one of the {class_count} predicted classes, got "
                    f"{ignore_index}; omit it if the model has no output for that class"
                )
            labels = labels.masked_fill(labels == ignore_index, -1)
        is_ignored = labels < 0
        return {
            name: ops.Cells(
                c.scores.masked_fill(is_ignored & ~c.scores.isnan(), 0), labels, class_count
            )
            for name, c in cells.items()
        }

    def _defer_head(self, outputs: PassOutputs, layout: CellLayout) -> BatchScores | None:
        """Return the input of a classifier's fused head, to be scored with later batches' inputs.

        One call of the kernel costs as much as a small model. Return None for any other output.
        """
        head, options, embedding = outputs.head, self.options, outputs.features
        if not head or layout.cell_shape or not self._has_plain_aggregate:
            return None
        features = head.values[head.features_key]
        if not (
            features.shape[:-1] == layout.shape
            and features.nbytes < _MAX_DEFERRED_BATCH_BYTES
            and outputs.first.get_tensors().keys() == {"logits"}
            and options.aggregate != "confidence"
            and options.ignore_index is options.region_size is None
            and (embedding is None or embedding.shape == features.shape)
        ):
            return None
        if (layer := head.layer) not in self._finish_functions:
            self._finish_functions = {layer: functools.partial(self._score_head_inputs, layer)}
        columns = {_HEAD_INPUT: features.clone()}  # The model may reuse that memory.
        if embedding is not None:
            columns["embedding"] = limit_embedding_size(embedding)
        return BatchScores(columns, [], None, self._finish_functions[layer])

    def _score_head_inputs(
        self, layer: MaskedLayer, columns: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        features, class_count = columns.pop(_HEAD_INPUT), len(layer.weight)
        cells = {
            name: layer.compute_scores(features, class_count, name, self._kind, None, None)
            for name in self.options.cell_scores
        }
        return self._copy_single_cells(cells) | columns

    def _accumulate_passes(self, outputs: PassOutputs, layout: CellLayout) -> PassStatistics:
        has_logits, has_boxes = outputs.first.logits is not None, outputs.first.boxes is not None
        scores = {n: f for n, f in self.options.cell_scores.items() if n != TOTAL_VARIANCE}
        statistics = PassStatistics(
            outputs,
            layout,
            scores,
            self._kind,
            variance=TOTAL_VARIANCE in self.options.cell_scores,
            detections=has_logits and (has_boxes or self.options.aggregate == "confidence"),
            probabilities=self.options.keeps_probabilities,
        )
        for chunk in outputs.chunks:
            statistics.add_chunk(chunk)
        return statistics

    def _copy_single_cells(self, cells: dict[str, ops.Cells]) -> dict[str, Tensor]:
        """Return the columns for `cells` [B, 1], whose aggregates all equal the cell's score."""
        predicted = next(iter(cells.values()))
        labels, scores = predicted.labels, cells[self._first_name].scores
        indices, shape = labels.clamp(min=0).long(), (len(labels), predicted.class_count)
        return {f"components/{n}": cells[n].scores.view(-1) for n in self.options.cell_scores} | {
            "histogram": labels.new_zeros(shape).scatter_(1, indices, (labels >= 0).int()),
            "class_scores": scores.new_zeros(shape).scatter_(1, indices, scores),
        }

    def _compute_score_columns(
        self,
        prediction: Prediction,
        statistics: PassStatistics,
        cells: dict[str, ops.Cells],
    ) -> tuple[dict[str, Tensor], dict[str, ops.Cells]]:
        """Aggregate `cells` to each frame's score components, class scores and counts.

        Also return the cells of each component as aggregated, before `class_weights`.
        The variance of a detector's background cells is masked in `cells`.
        """
        options, first_name = self.options, self._first_name
        labels = dict.fromkeys(cells, next(iter(cells.values())).labels)
        predicted = next(iter(cells.values()))  # Its labels are the predicted classes.
        columns = {} if prediction.logits is None else {"histogram": predicted.histogram()}
        cell_weights = None
        if detections := statistics.detections:
            confidence, is_detection = detections.find_detections(
                predicted.labels >= 0, options.min_confidence, options.nms_iou
            )
            cell_weights = confidence * is_detection if options.aggregate == "confidence" else None
            if TOTAL_VARIANCE in cells and self._masks_variance(prediction):
                # A background anchor's yaw is untrained, and its variance would dominate.
                variance = cells[TOTAL_VARIANCE]
                labels[TOTAL_VARIANCE] = predicted.labels.masked_fill(
                    ~is_detection & ~confidence.isnan(), -1
                )
                scores = torch.where(is_detection, variance.scores, confidence * 0)  # Keeps NaN.
                cells[TOTAL_VARIANCE] = ops.Cells(scores, variance.labels, variance.class_count)
            weighted = cells[first_name].scores
            weighted = weighted if cell_weights is None else weighted * cell_weights
            if prediction.classes is None:
                sums = detections.sum_by_class(weighted, is_detection)
            else:
                sums = [sum_by_predicted_class(v, predicted) for v in (weighted, is_detection)]
            columns["class_scores"], box_histogram = sums
            if prediction.boxes is not None:
                columns["box_count"] = is_detection.sum(1, dtype=torch.int32)
                columns["box_histogram"] = box_histogram
            if options.is_temporal:
                columns["detections"] = detections.list_boxes(
                    predicted.labels,
                    WEAK_FRACTION * options.min_confidence,
                    options.nms_iou,
                    has_classes=prediction.classes is not None,
                )
        elif prediction.logits is not None:
            columns["class_scores"] = sum_by_predicted_class(cells[first_name].scores, predicted)
        components = {}
        for name in options.cell_scores:
            scores = cells[name].scores
            scores = scores if cell_weights is None else scores * cell_weights
            components[name] = ops.Cells(scores, labels[name], predicted.class_count)
            columns[f"components/{name}"] = self._aggregate_cells(components[name])
        if self._class_weights is not None:
            columns["class_scores"] *= self._class_weights.to(predicted.scores.device)
        return columns, components

    def _aggregate_cells(self, cells: ops.Cells) -> Tensor:
        if self.options.aggregate_function:
            return apply_aggregate(self.options.aggregate_function, cells, self._class_weights)
        values = cells.aggregate(self._cell_aggregate, self._class_weights)
        if self._class_weights is not None:  # Moved after the kernel has checked them on the host.
            self._class_weights = self._class_weights.to(values.device)
        return values

    def _validate_kind(self, outputs: PassOutputs, layout: CellLayout, mask: Tensor | None) -> None:
        """Check `outputs` against `kind`. Values are checked once, on the first valid cells."""
        validate_class_count(outputs.first, self._kind)
        if self._is_kind_validated or outputs.head:
            return
        rows = layout.reshape_logits(outputs.first.logits[None])[0].movedim(1, -1)
        rows = rows[rows.isfinite().all(-1) & (True if mask is None else mask)]
        if len(rows):
            validate_output_values(rows, self._kind, outputs.first._has_activation)
            self._is_kind_validated = True
