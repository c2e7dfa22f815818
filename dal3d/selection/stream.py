"""Stream-based selection: one pass over incoming frames, in bounded memory."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dal3d.scoring import FrameId, Scores, concatenate_scores
from dal3d.selection import registry
from dal3d.selection.api import (
    find_rows,
    pick,
    validate_budget,
    validate_scores,
)
from dal3d.selection.costs import CostSpec
from dal3d.selection.numerics import validate_number
from dal3d.selection.state import Pick, has_positional_ids


class Stream:
    """Retains the frames that can still be picked. The arguments are those of `pick`.

    Whenever the retained set has doubled, the strategy selects `reserve` times `budget` from it,
    and the rest is evicted. With a budget in frames, "top_k", "power" and "random" give exactly the
    result of `pick` on the whole pool; the other strategies approximate it.
    """

    def __init__(
        self,
        budget: float,
        strategy: str | None = None,
        *,
        labelled: Scores | None = None,
        cost: CostSpec = "frames",
        seed: int = 0,
        exclude: Iterable[FrameId] = (),
        reserve: int = 4,
        class_names: Sequence[str] = (),
        **options: Any,
    ) -> None:
        validate_budget(budget, cost)
        validate_number("reserve", reserve)
        if reserve < 1 or reserve != int(reserve):
            raise ValueError(f"reserve must be an integer of at least 1, got {reserve}")
        if not registry.get_selector(
            strategy or registry.DEFAULT_STRATEGY, options
        ).supports_streaming:
            raise ValueError(f"strategy {strategy!r} requires the whole pool; use 'spread'")
        if options.get("outliers"):
            raise ValueError("outliers requires the whole pool, which a stream never has; omit it")
        if not (isinstance(cost, str | Mapping) or callable(cost)):
            raise TypeError("a stream's cost must be 'frames', 'boxes', a dict by id or a function")
        if not isinstance(labelled, Scores | None):
            raise TypeError(
                f"a stream's labelled must be Scores, got a {type(labelled).__name__}; "
                "pass ids as exclude"
            )
        exclude = exclude if isinstance(exclude, str) else list(exclude)
        options |= {"labelled": labelled, "cost": cost, "seed": seed, "exclude": exclude}
        self._options: dict[str, Any] = options | {"strategy": strategy, "class_names": class_names}
        self._budget, self._reserve = budget, reserve
        self._parts: list[Scores] = []
        self._retained_ids: set[FrameId] = set()
        self._capacity = 0

    def __len__(self) -> int:
        """Return the number of retained frames."""
        return len(self._retained_ids)

    def add(self, scores: Scores) -> list[FrameId]:
        """Add the frames of `scores`, and return the ids of frames that can no longer be picked.

        A frame that is already retained is ignored.
        """
        validate_scores(scores)
        if scores.regions is not None:
            raise ValueError("a stream requires scores of whole frames; select regions with pick")
        new_rows = [
            row for row, frame_id in enumerate(scores.ids) if frame_id not in self._retained_ids
        ]
        if len(new_rows) < len(scores) and has_positional_ids(scores):
            raise ValueError(
                "scores has positions as ids, and they collide with those of earlier scores; "
                "pass unique ids with score_pool(..., ids=...)"
            )
        usable_rows = [row for row in new_rows if scores.ids[row] not in scores.failed]
        part = dataclasses.replace(scores, maps=None, failed={}).take(usable_rows)
        parts = [*self._parts, part]
        evicted_ids = [frame_id for frame_id in scores.failed if frame_id not in self._retained_ids]
        if len(self._retained_ids) + len(part) > self._capacity:
            combined = concatenate_scores(parts)
            picks = self._pick(combined, self._budget * self._reserve)
            self._retained_ids = {picked.id for picked in picks}
            parts = [combined.take(find_rows(self._retained_ids, combined))]
            evicted_ids += [
                frame_id for frame_id in combined.ids if frame_id not in self._retained_ids
            ]
            self._capacity = 2 * len(self._retained_ids)
        else:
            self._retained_ids.update(part.ids)
        self._parts = parts
        return evicted_ids

    def picks(self) -> list[Pick]:
        """Return the picks among all frames so far. More frames may be added afterwards."""
        return self._pick(concatenate_scores(self._parts), self._budget)

    def _pick(self, scores: Scores, budget: float) -> list[Pick]:
        options = self._options
        is_greedy = (options["strategy"] or registry.DEFAULT_STRATEGY) == "greedy"
        has_metadata = scores.times is not None or scores.poses is not None
        if is_greedy and scores.embedding is not None and not has_metadata:
            # Eviction makes distant frames adjacent, so spacing by order would favour recent ones.
            options = {"spacing": 0} | options
        return pick(scores, budget, **options)
