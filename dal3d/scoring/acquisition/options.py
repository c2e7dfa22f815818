"""The acquisition options of `score_pool`: their validation, and what follows from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dal3d import ops
from dal3d.common.config import validate_choice
from dal3d.data.region import validate_region_size
from dal3d.scoring.acquisition.registry import (
    AGGREGATES,
    SCORES,
    TEMPORAL,
    TOTAL_VARIANCE,
    TensorFunction,
)
from dal3d.scoring.model.prediction import Prediction

DEFAULT_NMS_IOU = 0.1
# The prediction field that must differ between passes for each of these scores to be non-zero.
_VARYING_FIELD_BY_SCORE = {"bald": "logits", "variation_ratio": "logits", TOTAL_VARIANCE: "boxes"}


type ScoreOption = str | TensorFunction | Mapping[Any, float]


class ScoreOptions:
    """The validated parameters of `score_pool` that have these names.

    Attributes:
        weights: The weight of each score, by name.
        cell_scores: The scores that each cell gets, with the function of each that is not built in.
        needs_logits: Whether the scores and classes of a fused linear head are insufficient.
        required_varying_fields: The prediction's fields that must differ between passes.
        allows_screening: Whether frames may have different numbers of passes.
        settings: What score files and resume fingerprints store.
        functions: The caller's. They may capture a rank's device, so only a resume compares them.
    """

    def __init__(
        self,
        score: ScoreOption,
        aggregate: str | TensorFunction,
        kind: str | None,
        class_weights: Sequence[float] | Tensor | None,
        empty: float | str | None,
        min_confidence: float,
        nms_iou: float | None,
        probabilities: bool = False,
        variance_over: str = "objects",
        ignore_index: int | None = None,
        class_names: Sequence[str] | None = None,
        region_size: float | None = None,
    ) -> None:
        self.region_size = None if region_size is None else validate_region_size(region_size)
        self.weights, functions = _resolve_scores(score)
        self.is_temporal = TEMPORAL in self.weights
        self.cell_scores = {n: f for n, f in functions.items() if n != TEMPORAL} or {
            "entropy": None
        }
        if self.is_temporal and not 0 < min_confidence < 1:
            raise ValueError(f"score='temporal' needs 0 < min_confidence < 1, got {min_confidence}")
        aggregate, self.aggregate_function = AGGREGATES.resolve(aggregate)
        validate_choice("variance_over", str(variance_over), ("objects", "all"))
        if isinstance(empty, str) and empty != "auto":
            raise ValueError(f"empty must be a number, None or 'auto', got {empty!r}")
        if ignore_index is not None and not hasattr(ignore_index, "__index__"):
            raise ValueError(f"ignore_index must be a class index, got {ignore_index!r}")
        if kind is not None:
            validate_choice("kind", str(kind), ops.KINDS)
        nms_iou = DEFAULT_NMS_IOU if nms_iou is None else nms_iou
        for name, value in (("min_confidence", min_confidence), ("nms_iou", nms_iou)):
            if not 0 <= value <= 1:
                raise ValueError(f"{name} must be between 0 and 1, got {value}")
        if isinstance(class_weights, Mapping | str):
            raise TypeError(
                f"class_weights must be a list with a number for each class, got {class_weights!r}"
            )
        self.class_weights = None
        if class_weights is not None:
            self.class_weights = torch.as_tensor(class_weights, dtype=torch.float32)
        self._score, self.aggregate, self.kind, self.empty = score, aggregate, kind, empty
        self.min_confidence, self.nms_iou = min_confidence, nms_iou
        self.variance_over, self.ignore_index = variance_over, ignore_index
        self.keeps_probabilities = probabilities
        self.name_count = len(class_names) if class_names else None
        self.needs_logits = kind == "probs" or probabilities
        self.needs_logits |= not self.cell_scores.keys() <= {*ops.SCORES, TOTAL_VARIANCE}
        self.required_varying_fields = {
            field for name, field in _VARYING_FIELD_BY_SCORE.items() if name in self.weights
        }
        self.allows_screening = not (probabilities or self.is_temporal)
        self.settings = {
            "score": {name: float(weight) for name, weight in self.weights.items()},
            "aggregate": aggregate,
            "kind": kind,
            "class_weights": None if self.class_weights is None else self.class_weights.tolist(),
            "empty": empty,
            "min_confidence": min_confidence,
            "nms_iou": nms_iou,
            "variance_over": variance_over,
            "ignore_index": None if ignore_index is None else int(ignore_index),
        }
        if self.region_size is not None:
            self.settings["region_size"] = self.region_size
        self.functions = [f for f in (*self.cell_scores.values(), self.aggregate_function) if f]

    def validate_pass_count(self, pass_count: int) -> None:
        """Raise if a score compares passes and `pass_count` is below 2."""
        if self.required_varying_fields and pass_count < 2:
            raise ValueError(
                f"score={self._score!r} compares passes and needs at least 2 passes or models, got "
                f"{pass_count}; 'entropy' and 'margin' work from one"
            )

    def validate_fields(self, prediction: Prediction) -> None:
        """Raise unless `prediction` has the fields that these options need."""
        required = {"boxes" if name == TOTAL_VARIANCE else "logits" for name in self.cell_scores}
        uses_classes = self.aggregate in ("class_mean", "confidence") or self.keeps_probabilities
        uses_classes |= self.ignore_index is not None
        if uses_classes or self.class_weights is not None:
            required.add("logits")
        if self.is_temporal:
            required |= {"logits", "boxes"}
            if self.region_size is not None or prediction.regions is not None:
                raise ValueError("score='temporal' compares whole frames, so it has no regions")
        for field in required:
            if getattr(prediction, field) is None:
                raise ValueError(
                    f"score {list(self.weights)} with aggregate {self.aggregate!r} needs "
                    f"{field}, and the prediction has only {list(prediction.get_tensors())}; pass "
                    f"read=lambda output, batch: Prediction({field}=...)"
                )

    def combine_scores(self, components: dict[str, Tensor]) -> Tensor:
        """Return the weighted sum [N] of `components`, which must cover the whole pool.

        If there are several, each is first divided by its standard deviation.
        """
        if len(self.weights) == 1:
            ((name, weight),) = self.weights.items()
            return components[name] * weight
        total = torch.zeros((), dtype=torch.float64)
        for name, weight in self.weights.items():
            values = components[name].double()
            total = total + weight * values / (float(values.std(correction=0)) or 1.0)
        return total.float()


def _resolve_scores(
    score: ScoreOption,
) -> tuple[dict[str, float], dict[str, TensorFunction | None]]:
    """Return the weight and the function of each score in `score`, by name."""
    weights, functions = {}, {}
    for key, weight in score.items() if isinstance(score, Mapping) else [(score, 1.0)]:
        name, function = SCORES.resolve(key)
        if name in weights:
            raise ValueError(f"score has two functions named {name!r}; rename one")
        weights[name], functions[name] = weight, function
    if not weights:
        raise ValueError("score must be one of the scores' names or a dict of them, got {}")
    if not all(map(math.isfinite, weights.values())):
        raise ValueError(f"the weights in score must be finite, got {weights}")
    return weights, functions
