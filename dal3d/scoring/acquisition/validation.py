"""Check that a model's outputs match the `kind` argument of `score_pool`."""

import torch
from torch import Tensor

from dal3d.scoring.model.prediction import Prediction

_MIN_VALUES_FOR_RANGE_CHECK = 256  # This many logits are never all in [0, 1] by chance.
_PROBS_TOLERANCE = 0.02  # Equal to the kernels' tolerance.
_OUTPUTS_HINT = "Read the layer before it, with outputs='module.name'"


def validate_class_count(prediction: Prediction, kind: str) -> None:
    """Raise if `prediction` has a single class and `kind` implies a softmax."""
    logits = prediction.logits
    if prediction.channel_count == 1 and kind != "sigmoid":
        raise ValueError(
            f"the output {list(logits.shape)} has one class, so a softmax is always 1; "
            "pass kind='sigmoid' if it is the logit of a binary prediction"
        )


def validate_output_values(rows: Tensor, kind: str, has_activation: bool | None) -> None:
    """Raise unless the finite outputs `rows` [R, C] are plausible for `kind`.

    "logits" is the default here; an explicit kind="logits" is never checked. `has_activation`
    says whether the outputs come from a sigmoid or softmax, and is None if unknown.
    """
    min_value, max_value = map(float, rows.aminmax())
    sum_error = float((rows.float().sum(1) - 1).abs().max())
    tolerance = max(1e-4, 4 * torch.finfo(rows.dtype).eps)
    if kind == "probs":
        if min_value < 0 or sum_error > _PROBS_TOLERANCE:
            raise ValueError(
                "kind='probs' needs outputs that are non-negative and sum to 1 over the classes; "
                f"these range from {min_value:.3g} to {max_value:.3g}, and a sum is off by "
                f"{sum_error:.3g}. For logits, omit kind. Does the model end in a sigmoid? "
                f"{_OUTPUTS_HINT}, and pass kind='sigmoid'"
            )
    elif kind == "logits" and min_value >= 0 and sum_error < tolerance:
        raise ValueError(
            "the model's outputs are non-negative and sum to 1, like probabilities; pass "
            "kind='probs', or kind='logits' if they really come before a softmax"
        )
    elif has_activation and min_value < max_value <= 0:
        raise ValueError(
            "the model's outputs are the logarithm of a sigmoid, but scoring needs its input "
            f"logits. {_OUTPUTS_HINT}, and pass kind='sigmoid'"
        )
    elif 0 <= min_value <= max_value <= 1:
        is_large_sample = rows.numel() >= _MIN_VALUES_FOR_RANGE_CHECK and min_value < max_value
        if has_activation or (has_activation is None and kind == "sigmoid" and is_large_sample):
            raise ValueError(
                "the model's outputs are between 0 and 1, from a sigmoid or softmax, but scoring "
                f"needs its input logits. {_OUTPUTS_HINT}; for a sigmoid, pass kind='sigmoid'"
            )
