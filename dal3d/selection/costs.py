"""The annotation cost of each frame."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dal3d.scoring import Scores
from dal3d.selection.numerics import BoolArray, FloatArray, to_float_array

# "frames", "boxes", a cost for each row or id, or a function from the scores to each row's cost.
type CostSpec = (
    str | Sequence[float] | Tensor | FloatArray | Mapping[Any, float] | Callable[[Scores], Any]
)


def resolve_costs(cost: CostSpec, scores: Scores, is_candidate: BoolArray) -> FloatArray:
    """Convert `cost` to [N] costs, positive where `is_candidate`."""
    if isinstance(cost, str):
        if cost not in ("frames", "boxes"):
            raise ValueError(
                "cost must be 'frames', 'boxes' or each frame's cost, or 'clips' with clip_frames; "
                f"got {cost!r}"
            )
        return np.ones(len(scores)) if cost == "frames" else _compute_box_costs(scores)
    if isinstance(cost, Mapping):
        for row in np.flatnonzero(is_candidate).tolist():
            if scores.ids[row] not in cost:
                raise ValueError(f"cost has no entry for the frame {scores.ids[row]!r}")
        cost = [cost.get(frame_id, 1.0) for frame_id in scores.ids]
    values = cost(scores) if callable(cost) else cost
    costs = to_float_array(torch.as_tensor(values, dtype=torch.float64))
    if costs.shape != (len(scores),):
        raise ValueError(f"cost must be [{len(scores)}], one per frame, got {list(costs.shape)}")
    if (is_invalid := is_candidate & ~((costs > 0) & np.isfinite(costs))).any():
        row = int(is_invalid.argmax())
        raise ValueError(f"cost must be above 0, got {costs[row]} for {scores.ids[row]!r}")
    return np.where(is_candidate, costs, 1.0)


def _compute_box_costs(scores: Scores) -> FloatArray:
    if scores.box_count is None:
        if not len(scores):
            return np.ones(0)
        raise ValueError(
            "cost='boxes' requires a detector's scores, but these have no box_count; "
            "pass cost='frames' or each frame's cost"
        )
    return to_float_array(scores.box_count).clip(min=1)  # An empty frame also needs a review.
