"""Regression error of predicted boxes."""

import math
from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def box_mse(
    truth: Tensor | ArrayLike, predicted: Tensor | ArrayLike, *, angles: Sequence[int] = ()
) -> float:
    """Return the mean squared error over all elements of the boxes `truth` and `predicted`.

    Both are [N, D]. The columns `angles` are in radians, and their errors wrap to [-pi, pi).
    """
    predicted = torch.as_tensor(predicted, dtype=torch.float64).detach()
    truth = torch.as_tensor(truth, dtype=torch.float64, device=predicted.device).detach()
    if truth.ndim != 2 or truth.shape != predicted.shape:
        raise ValueError(
            "truth and predicted must both be [N, D], "
            f"got {list(truth.shape)} and {list(predicted.shape)}"
        )
    errors = predicted - truth
    for column in angles:
        if not -errors.shape[1] <= column < errors.shape[1]:
            raise ValueError(f"angles must index the {errors.shape[1]} columns, got {column}")
        errors[:, column] = (errors[:, column] + math.pi).remainder(math.tau) - math.pi
    return float(errors.square().mean())
