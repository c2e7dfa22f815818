"""Selection of regions with no model: a selector of frames picks the scans to sample from."""

import math
from collections.abc import Callable
from typing import Any, Concatenate

import numpy as np

from dal3d.selection.regions.basket import RegionBasket, get_point_counts
from dal3d.selection.state import Basket
from dal3d.selection.strategies.ranking import sample_gumbel

_SHARE_PER_SCAN = 0.02  # Of each picked scan's cost, on average.
_PICKED_SCAN_OFFSET = (
    1000.0  # Other scans come last, in case the picked ones do not fill the budget.
)

type Choose = Callable[Concatenate[Basket, ...], None]


def select_by_scan(choose_frames: Choose) -> Choose:
    """Return a selector of random regions from the scans that `choose_frames` picks."""

    def choose_regions(basket: Basket, /, **options: Any) -> None:
        assert isinstance(basket, RegionBasket)
        frames, frame_indices = (
            basket.scores.get_frame_scores(),
            basket.regions.frame_indices.numpy(),
        )
        costs = np.bincount(frame_indices, basket.costs * basket.is_candidate, len(frames))
        scan_count = math.ceil(
            basket.remaining_budget / (_SHARE_PER_SCAN * costs[costs > 0].mean())
        )
        assert basket.labelled.regions is not None
        labelled = basket.labelled.get_frame_scores()
        labelled = labelled.take(basket.labelled.regions.frame_indices.unique())
        ones = np.ones(len(frames))
        scans = Basket(frames, labelled, costs > 0, ones, True, scan_count, basket.seed, ())
        choose_frames(scans, **options)
        reasons = {pick.id: pick.reason for pick in scans.picks}
        is_picked = np.array([frame_id in reasons for frame_id in frames.ids])
        # Most columns hold a few points, which are not worth opening. The weight has a maximum
        # because the densest, on the road beside the sensor, would use up a budget in points.
        points = get_point_counts(basket.scores)
        log_weights = np.log(points.clip(1, points[basket.is_candidate].mean()))
        basket.take_by(
            log_weights + sample_gumbel(basket) + _PICKED_SCAN_OFFSET * is_picked[frame_indices],
            lambda row: " ".join(
                filter(None, ["Sampled at random.", reasons.get(frames.ids[frame_indices[row]])])
            ),
        )

    return choose_regions
