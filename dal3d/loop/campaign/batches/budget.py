"""Divide a batch's budget between test frames and picks."""

import math

from dal3d.loop.config import QueryConfig
from dal3d.loop.splits import TEST_FRACTION


def split_budget(
    budget: int, query: QueryConfig, frame_cost: float | None, max_test_count: int
) -> tuple[int, int]:
    """Return a number of test frames, and what remains of `budget` for picks.

    `frame_cost` is that of a test frame, in the unit of `budget`; None if it is unknown.
    """
    clip_frames = query.clip_frames or 1
    if query.cost == "clips":  # Test frames are single, and `clip_frames` of them cost one clip.
        test_count = min(round(TEST_FRACTION * budget) * clip_frames, max_test_count)
        return test_count, budget - math.ceil(test_count / clip_frames)
    if frame_cost is None:
        return 0, budget
    frame_cost = max(1.0, frame_cost)
    test_count = round(TEST_FRACTION * budget / frame_cost)
    if query.region_size and budget >= 2 * frame_cost:  # Test frames are whole, and so are costly.
        test_count = max(1, test_count)
    test_count = min(test_count, max_test_count)
    query_budget = budget - math.ceil(test_count * frame_cost)
    if query.cost == "frames" and 1 < clip_frames <= budget:  # Leave no fraction of a clip.
        query_budget = max(1, query_budget // clip_frames) * clip_frames
        test_count = min(budget - query_budget, max_test_count)
    return test_count, query_budget
