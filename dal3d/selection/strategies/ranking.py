"""Selectors that rank frames independently of each other."""

import numpy as np

from dal3d.selection.numerics import FloatArray, format_magnitude, validate_number
from dal3d.selection.state import Basket

_NEGATIVE_TOLERANCE = 1e-3  # Rounding can make BALD slightly negative.
_MIN_WEIGHT = np.finfo(np.float64).tiny


def select_random(basket: Basket) -> None:
    """Fill `basket` by uniform sampling without replacement."""
    basket.take_by(basket.sample_uniform(), lambda _: "Sampled at random.")


def select_top_k(basket: Basket) -> None:
    """Fill `basket` with the highest scores, regardless of cost."""

    def format_reason(row: int) -> str:
        scope = "remaining" if basket.picks else "in the pool"
        return f"Its score, {format_magnitude(basket.values[row])}, is the highest {scope}."

    basket.take_by(basket.values, format_reason)


def select_power(basket: Basket, *, beta: float = 1.0) -> None:
    """Fill `basket` by sampling without replacement, in proportion to score ** `beta`."""
    validate_number("beta", beta)
    log_weights = np.log(compute_non_negative_scores(basket).clip(min=_MIN_WEIGHT))
    basket.take_by(
        beta * log_weights + sample_gumbel(basket),
        lambda row: (
            f"Sampled with a weight from its score, {format_magnitude(basket.values[row])}."
        ),
    )


def sample_gumbel(basket: Basket) -> FloatArray:
    """Return [N] standard Gumbel samples, one for each frame of `basket`."""
    noise: FloatArray = -np.log(-np.log(basket.sample_uniform()))
    return noise


def compute_non_negative_scores(basket: Basket, scores: FloatArray | None = None) -> FloatArray:
    """Return [N]: the candidates' `scores` (by default `basket.values`), or ranks if negative."""
    rows, result = basket.candidate_rows, np.zeros(len(basket.values))
    values = (basket.values if scores is None else scores)[rows]
    if values.min() < -_NEGATIVE_TOLERANCE * np.quantile(values, 0.99):
        values = np.searchsorted(np.sort(values), values).astype(np.float64) + 1
    result[rows] = values.clip(min=0)
    return result
