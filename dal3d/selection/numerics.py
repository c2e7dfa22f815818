"""Array types and number helpers that the selectors share."""

import math
from numbers import Real
from typing import Any

import numpy as np
import numpy.typing as npt
from torch import Tensor

type FloatArray = npt.NDArray[np.float64]
type BoolArray = npt.NDArray[np.bool_]
type RowIndices = npt.NDArray[np.int64]  # Into the scores.


def to_float_array(column: Tensor) -> FloatArray:
    values: FloatArray = column.detach().cpu().double().numpy()
    return values


def format_magnitude(value: float) -> str:
    """Format `value` for a pick's reason, such as 0.0123, 12.3 or 1,236."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def subsample_evenly(rows: RowIndices, max_count: int) -> RowIndices:
    """Return at most `max_count` evenly spaced elements of `rows`."""
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), max_count), dtype=np.int64)]


def validate_number(name: str, value: Any, *, positive: bool = False) -> None:
    """Raise unless the argument `name` has a finite `value` >= 0, or > 0 if `positive`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= float(value) < math.inf or (positive and value == 0):
        raise ValueError(f"{name} must be {'above 0' if positive else '0 or more'}, got {value}")
