"""BatchBALD (Kirsch et al.): maximise the mutual information of the joint labels and weights."""

import math

import numpy as np
import torch
from torch import Tensor

from dal3d.selection.numerics import BoolArray, validate_number
from dal3d.selection.state import Basket

_MIN_ENTROPY_FRACTION = 0.1  # A batch ends when less than this fraction of ln T nats remains.
_MIN_GAIN = 1e-5  # Nats; smaller gains are rounding error.
_CHUNK_SIZE = 4096


def select_batch_bald(basket: Basket, *, samples: int = 128, shortlist: int = 1024) -> None:
    """Fill `basket` in batches: T passes carry at most ln T nats, which a few picks exhaust.

    Each batch considers the `shortlist` remaining frames with the highest BALD. Its joint labels
    are enumerated while there are at most `samples` of them, and sampled after that.
    """
    validate_number("samples", samples, positive=True)
    validate_number("shortlist", shortlist, positive=True)
    probabilities = basket.require_column("probabilities").float()  # [N, T, C]
    pass_count = probabilities.shape[1]
    if pass_count < 2:
        raise ValueError(f"batch_bald requires 2 or more passes or models, got {pass_count}")
    mean_entropy = torch.cat(
        [_compute_entropy(chunk).mean(1) for chunk in probabilities.split(_CHUNK_SIZE)]
    )
    bald = (_compute_entropy(probabilities.mean(1)) - mean_entropy).nan_to_num(0).numpy()
    is_distinct = _find_distinct_rows(basket, probabilities)
    order = np.argsort(-bald, kind="stable")
    order = order[(bald[order] > _MIN_GAIN) & is_distinct[order]]
    while len(order := order[basket.is_candidate[order]]):
        rows = order[: math.ceil(shortlist)]
        shortlisted, shortlisted_entropy = probabilities[rows], mean_entropy[rows]
        # For M joint labels: their probabilities [M], and each one's posterior over passes [M, T].
        weights, posteriors = torch.ones(1), torch.full((1, pass_count), 1 / pass_count)
        while basket.is_candidate[rows].any():
            entropy = _compute_entropy(posteriors @ shortlisted) @ weights
            gains = (entropy - shortlisted_entropy).numpy()
            best = int(np.where(basket.is_candidate[rows], gains, -math.inf).argmax())
            if len(weights) > 1 and gains[best] <= _MIN_GAIN:
                break
            reason = f"Its label adds {gains[best]:.3g} nats of mutual information to its batch."
            basket.take(int(rows[best]), reason)
            joint = (posteriors[:, None] * shortlisted[best].T).flatten(0, 1)
            likelihoods = joint.sum(1)
            weights = weights.repeat_interleave(probabilities.shape[2]) * likelihoods
            indices, weights = _resample_outcomes(weights, math.ceil(samples), basket.rng.random())
            posteriors = joint[indices] / likelihoods[indices, None]
            remaining_entropy = _compute_entropy(posteriors) @ weights
            if remaining_entropy < _MIN_ENTROPY_FRACTION * math.log(pass_count):
                break
    basket.take_by(
        basket.sample_uniform() + is_distinct,
        lambda _: "Sampled at random: no remaining frame adds mutual information.",
    )


def _find_distinct_rows(basket: Basket, probabilities: Tensor) -> BoolArray:
    """Return [N]: whether a row is the first candidate of `basket` with its `probabilities`.

    The mutual information treats a copy's label as an independent sample, although an annotator
    gives it the same label. Rows are compared by a random projection of their log-probabilities.
    """
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(probabilities.shape[1:], generator=generator, dtype=torch.float64)
    keys = torch.cat(
        [
            (chunk.clamp(min=1e-30).log().double() * direction).sum((1, 2))
            for chunk in probabilities.split(_CHUNK_SIZE)
        ]
    )
    rows, is_distinct = basket.candidate_rows, np.zeros(len(keys), bool)
    is_distinct[rows[np.unique(keys.numpy()[rows], return_index=True)[1]]] = True
    return is_distinct


def _compute_entropy(probabilities: Tensor) -> Tensor:
    return -probabilities.clamp(min=1e-30).log_().mul_(probabilities).sum(-1)


def _resample_outcomes(weights: Tensor, max_count: int, phase: float) -> tuple[Tensor, Tensor]:
    """Return indices and weights of non-zero `weights`; a systematic sample above `max_count`."""
    (support,) = (weights > 1e-20).nonzero(as_tuple=True)
    if len(support) <= max_count:
        return support, weights[support]
    cumulative = weights[support].double().cumsum(0)
    quantiles = (torch.arange(max_count, dtype=torch.float64) + phase) / max_count * cumulative[-1]
    sampled = torch.searchsorted(cumulative, quantiles).clamp_(max=len(support) - 1)
    sampled, counts = sampled.unique(return_counts=True)
    return support[sampled], counts / max_count
