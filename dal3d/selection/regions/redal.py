"""The selection rule of ReDAL (Wu et al., 2021), as a baseline."""

import math

import numpy as np

from dal3d.selection.numerics import format_magnitude, validate_number
from dal3d.selection.regions.basket import RegionBasket
from dal3d.selection.regions.clusters import assign_clusters
from dal3d.selection.state import Basket


def select_redal(
    basket: Basket, *, clusters: int = 150, decay: float = 0.95, trim_rate: float = 0.1
) -> None:
    """Fill `basket` by mean score, times `decay` for each higher one in its embedding cluster.

    Only the fraction `trim_rate` of the candidates with the highest mean scores is clustered; the
    others follow by mean score. The defaults are the authors' settings for SemanticKITTI.
    """
    assert isinstance(basket, RegionBasket)
    if type(clusters) is not int or not 1 <= clusters <= 10_000:
        raise ValueError(f"clusters must be an integer from 1 to 10,000, got {clusters!r}")
    validate_number("decay", decay, positive=True)
    if type(trim_rate) not in (int, float) or not 0 < trim_rate <= 1:
        raise ValueError(f"trim_rate must be above 0 and at most 1, got {trim_rate!r}")
    embedding, means = basket.require_column("embedding"), basket.compute_mean_scores()
    rows = basket.candidate_rows
    is_clustered = basket.is_candidate & (means >= np.quantile(means[rows], 1 - trim_rate))
    labels = assign_clusters(
        lambda rows: embedding[rows].float().nan_to_num(0, 0, 0).numpy(),
        is_clustered.astype(np.float64),
        clusters,
        basket.rng,
    )
    rows = rows[np.lexsort((-means[rows], labels[rows]))]
    ranks = np.zeros(len(means), np.int64)
    ranks[rows] = np.arange(len(rows)) - labels[rows].searchsorted(labels[rows])
    priorities = np.log(means.clip(min=np.finfo(np.float64).tiny))
    decayed = priorities + ranks * math.log(decay)
    offset = decayed[rows].min() - priorities[rows].max() - 1
    basket.take_by(
        np.where(is_clustered, decayed, priorities + offset),
        lambda row: (
            f"Its mean score, {format_magnitude(means[row])}, is number {ranks[row] + 1:,} in its "
            "cluster of similar regions."
        ),
    )
