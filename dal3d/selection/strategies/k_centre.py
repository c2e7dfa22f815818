"""CoreSet: greedy k-centre selection in embedding space."""

import math

import numpy as np

from dal3d.selection.lazy_greedy import fill_greedily
from dal3d.selection.nearest_centre import NearestCentreIndex
from dal3d.selection.numerics import format_magnitude
from dal3d.selection.state import Basket


def select_k_centre(basket: Basket) -> None:
    """Fill `basket` with the frames farthest from every labelled or picked frame."""
    index = NearestCentreIndex.from_labelled(basket, basket.require_column("embedding"))
    while not index.centre_count and not basket.is_full:
        first_row = int(basket.rng.choice(basket.candidate_rows))
        basket.take(first_row, "Sampled at random as the first centre.")
        index.add_centre(first_row)

    def record_pick(row: int) -> str:
        distance = format_magnitude(math.sqrt(index.compute_squared_distances(np.array([row]))[0]))
        index.add_centre(row)
        return f"The largest embedding distance to any labelled or picked frame, {distance}."

    fill_greedily(basket, index.compute_squared_distances, record_pick)
