"""Pick one batch of regions from the pool: by a model's scores, without a model, or from a list."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from dal3d import selection
from dal3d.data.region import format_grid_name
from dal3d.learners.class_mapping import build_class_indices
from dal3d.loop.config import Strategy
from dal3d.loop.query.frame_summaries import FrameSummaries
from dal3d.loop.query.frames import PoolQuery
from dal3d.loop.scorers import CheckpointScorer, Scorer, validate_scored_ids
from dal3d.loop.units import get_frame_id, group_by_frame
from dal3d.scoring import Scores
from dal3d.selection import Pick


@dataclass(frozen=True, kw_only=True)
class RegionQuery(PoolQuery):
    """A `PoolQuery` whose `acquired_ids` are those of frames and regions.

    rejected_ids: the units that are never picked again.
    summaries: the columns and class counts of the acquired frames.
    """

    rejected_ids: list[str]
    summaries: FrameSummaries

    def pick_by_strategy(
        self, budget: int, strategy: Strategy, scorer: Scorer | None
    ) -> tuple[list[Pick], Scores | None]:
        is_sampled = self.config.candidates and not (scorer and scorer.is_precomputed)
        ids = self._sample_candidates() if is_sampled else self.pool_ids
        options = dict(strategy.options)
        if scorer is None or not strategy.needs_model:
            return self._pick(self._find_columns(ids), budget, strategy.select, **options), None
        scores = self._score_regions(scorer, ids, strategy)
        names = scorer.class_names or scores.class_names or ()
        options |= {"class_names": names, "class_counts": self._count_classes(scorer, names)}
        return self._pick(scores, budget, strategy.select, **options), scores

    def pick_listed(self, budget: int, ids: Sequence[str]) -> list[Pick]:
        """Pick the regions among `ids`, and all those of the frames among them, first to last."""
        ranks = {unit_id: rank for rank, unit_id in enumerate(ids)}
        groups = group_by_frame(ids)
        scores = self._find_columns([frame_id for frame_id in self.pool_ids if frame_id in groups])

        def get_rank(region_id: Any) -> float:
            return ranks.get(region_id, ranks.get(get_frame_id(region_id), torch.inf))

        values = -torch.tensor(list(map(get_rank, scores.ids)), dtype=torch.float64)
        scores = replace(scores, values=values, plan="")
        picks = self._pick(scores, budget, "top_k", distinct_places=False)
        return [replace(p, reason=f"Number {get_rank(p.id) + 1} in the list.") for p in picks]

    def _pick(self, scores: Scores, budget: int, select: str, **options: Any) -> list[Pick]:
        options |= {"labelled": self._find_acquired_columns(), "exclude": self.rejected_ids}
        options |= {"cost": self.config.cost, "seed": self.seed}
        return selection.pick(scores, budget, select, **options)

    def _find_columns(self, frame_ids: Sequence[str]) -> Scores:
        return selection.unscored(self.frames.subset(frame_ids), self.config.region_size)

    def _find_acquired_columns(self) -> Scores:
        """Return the labelled and sent columns with their poses."""
        size, groups = self.config.region_size, group_by_frame(self.acquired_ids)
        assert size is not None
        if other := next((r for group in groups.values() for r in group if r.size != size), None):
            raise ValueError(
                f"region_size must stay that of the earlier regions, such as {other.id!r}, "
                f"got {format_grid_name(size)}"
            )
        whole_cells = self.summaries.find_cells([i for i in groups if not groups[i]], size)
        cells = [
            np.array([region.cell for region in regions]) if regions else whole_cells[frame_id]
            for frame_id, regions in groups.items()
        ]
        frame_indices = torch.repeat_interleave(torch.tensor(list(map(len, cells))).long())
        table = {"frame_indices": frame_indices, "values": torch.zeros(len(frame_indices))}
        table["cells"] = torch.from_numpy(np.concatenate([np.empty((0, 2), np.int64), *cells]))
        return selection.unscored(self.frames.subset(groups)).attach_regions(table, size)

    def _score_regions(self, scorer: Scorer, ids: list[str], strategy: Strategy) -> Scores:
        size, name = self.config.region_size, type(scorer).__name__
        options = {"seed": self.seed, "progress": self.progress, "region_size": size}
        scores = scorer.score(self.frames.subset(ids), strategy.scoring_options | options)
        if scores.regions is None or scores.regions.size != size:
            raise ValueError(
                f"{name}.score must return scores of columns with region_size={size}, got "
                f"{scores!r}; pass its options to score_pool"
            )
        validate_scored_ids(scorer, scores, ids)
        return replace(scores, frames=self._attach_metadata(scores.get_frame_scores()))

    def _count_classes(self, scorer: Scorer, class_names: Sequence[str]) -> list[int] | None:
        """Return the labelled points of each of `class_names`; None if there are no names."""
        if not class_names:
            return None
        learner = scorer.models[0].learner if isinstance(scorer, CheckpointScorer) else None
        indices = {name.casefold(): index for index, name in enumerate(class_names)}
        if classes := getattr(learner, "classes", None):
            indices = build_class_indices(classes, 1)
        counts = [0] * len(class_names)
        for name, count in self.summaries.count_labels().items():
            if (index := indices.get(name.casefold())) is not None:
                counts[index] += count
        return counts
