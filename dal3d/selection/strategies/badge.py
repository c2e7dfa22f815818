"""BADGE (Ash et al.): k-means++ over the last layer's gradients under the predicted labels."""

import math

import numpy as np
import torch

from dal3d.selection.nearest_centre import NearestCentreIndex
from dal3d.selection.numerics import format_magnitude
from dal3d.selection.state import Basket

_PROPOSAL_COUNT = 64


def select_badge(basket: Basket) -> None:
    """Fill `basket` by k-means++ over outer products of the embedding and p - onehot(argmax p).

    Rejection sampling proposes from stale distances, which is exact because distances only
    decrease. All distances are updated only when every proposal of a set is rejected.
    """
    errors = basket.require_column("probabilities").float().mean(1)
    embedding = basket.require_column("embedding")
    errors[torch.arange(len(errors)), errors.argmax(1)] -= errors.sum(1)
    norms = (errors.norm(dim=1) * embedding.norm(dim=1)).nan_to_num(0, 0, 0).double().numpy()
    index = NearestCentreIndex(embedding, errors)

    def take_centre(row: int, reason: str) -> None:
        basket.take(row, reason)
        index.add_centre(row)

    first_row = int(np.where(basket.is_candidate, norms, -1).argmax())
    take_centre(first_row, "Its gradient norm is the largest.")
    while not basket.is_full:
        rows = basket.candidate_rows
        bounds = (
            index.compute_squared_distances(rows) if index.centre_count else np.zeros(len(rows))
        )
        cumulative = bounds.cumsum()
        if cumulative[-1] == 0:
            basket.take_by(
                basket.sample_uniform(),
                lambda _: "Sampled at random: no distinct gradient remains.",
            )
        while not basket.is_full:
            proposals = cumulative.searchsorted(basket.rng.random(_PROPOSAL_COUNT) * cumulative[-1])
            proposed_rows = rows[proposals]
            squared = index.compute_squared_distances(proposed_rows)
            squared *= basket.is_candidate[proposed_rows]
            is_accepted = basket.rng.random(_PROPOSAL_COUNT) * bounds[proposals] < squared
            if not is_accepted.any():
                break
            distance = format_magnitude(math.sqrt(squared[is_accepted][0]))
            take_centre(
                int(proposed_rows[is_accepted][0]),
                f"Sampled by its gradient's distance to the nearest pick's, {distance}.",
            )
