"""Pick one batch from the pool: by a model's scores, without a model, or from a list."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dal3d import selection
from dal3d.data.frame_sequence import FrameSequence
from dal3d.loop.config import QueryConfig, Strategy
from dal3d.loop.scorers import Scorer, validate_scored_ids
from dal3d.loop.seeds import derive_seed, shuffle_items
from dal3d.scoring import FrameId, FrameMetadata, Scores, concatenate_scores
from dal3d.selection import Pick
from dal3d.selection.drive_distances import DriveTable

_MIN_ACQUIRED_SAMPLE_SIZE = 256


@dataclass(frozen=True, kw_only=True)
class PoolQuery:
    """The state that a batch is picked from.

    frames: every available frame, without labels.
    pool_ids: the ids that may be picked, in data set order.
    acquired_ids: the labelled and sent ids. Diversity selectors avoid frames similar to either.
    mean_boxes: boxes per labelled frame, the assumed cost where no model predicts one.
    """

    config: QueryConfig
    frames: FrameSequence
    pool_ids: list[str]
    acquired_ids: list[str]
    mean_boxes: float
    seed: int
    progress: bool

    def pick_by_strategy(
        self, budget: int, strategy: Strategy, scorer: Scorer | None
    ) -> tuple[list[Pick], Scores | None]:
        """Return the picks of `strategy`, and the scores of `scorer` if it needed them."""
        scorer = scorer if strategy.needs_model else None
        scoring_options = strategy.scoring_options | {"seed": self.seed, "progress": self.progress}

        options = dict(strategy.options) | ({"class_names": scorer.class_names} if scorer else {})

        def score_ids(ids: list[str], **budget_options: Any) -> Scores:
            frames = self.frames.subset(ids)
            if scorer is None:
                return selection.unscored(frames)
            scores = scorer.score(frames, scoring_options | budget_options)
            validate_scored_ids(scorer, scores, ids)
            return complete_metadata(scores)

        def complete_metadata(scores: Scores) -> Scores:
            has_metadata = scores.drives or scores.times is not None or scores.poses is not None
            return scores if has_metadata else self._attach_metadata(scores)

        is_sampled = scorer and not scorer.is_precomputed and self.config.candidates

        @functools.cache
        def score_acquired() -> Scores | None:
            if not selection.SELECTORS[strategy.select].needs_labelled or not self.acquired_ids:
                return None
            ids = self._sample_acquired() if is_sampled else self.acquired_ids
            return self._extend_to_acquired(score_ids(ids, budget=0), ids) or None

        def pick_batch(scores: Scores, budget: float) -> list[Pick]:
            labelled = score_acquired()
            return self._pick(scores, int(budget), strategy.select, labelled=labelled, **options)

        def select_ids(scores: Scores, budget: float) -> list[FrameId]:
            picks = pick_batch(complete_metadata(scores), budget)
            return [frame_id for pick in picks for frame_id in pick.unit.frame_ids]

        pool_ids = self._sample_candidates() if is_sampled else self.pool_ids
        scores = score_ids(pool_ids, budget=budget, select=select_ids)
        return pick_batch(scores, budget), scores if scorer else None

    def pick_listed(self, budget: int, ids: Sequence[str]) -> list[Pick]:
        """Pick the pool frames among `ids`, first to last."""
        ranks = {frame_id: rank for rank, frame_id in enumerate(ids)}
        listed_ids: list[Any] = [frame_id for frame_id in self.pool_ids if frame_id in ranks]
        values = torch.tensor([len(ids) - ranks[i] for i in listed_ids], dtype=torch.float64)
        scores = Scores(listed_ids, values, settings={"aggregate": "mean"})
        picks = self._pick(self._attach_metadata(scores), budget, "top_k")
        reason = "Number {} in the list of frames."
        return [replace(p, reason=reason.format(ranks[str(p.id)] + 1)) for p in picks]

    def _pick(self, scores: Scores, budget: int, select: str, **options: Any) -> list[Pick]:
        cost, clip_frames = self.config.cost, self.config.clip_frames
        if cost == "boxes" and scores.box_count is None:
            budget, cost = max(clip_frames or 1, round(budget / self.mean_boxes)), "frames"
        if clip_frames and len(scores):
            scores = self._mark_skipped_frames(scores)
        options |= {"cost": cost, "seed": self.seed, "clip_frames": clip_frames}
        return selection.pick(scores, budget, select, **options)

    def _sample_candidates(self) -> list[str]:
        """Sample about `candidates` pool frames, in runs that are as long as a clip."""
        length, pool_ids = self.config.clip_frames or 1, self.pool_ids
        starts = list(range(0, len(pool_ids), length))
        starts = shuffle_items(starts, derive_seed(self.seed, "candidates"))
        run_count = max(1, (self.config.candidates or 0) // length)
        return [i for start in sorted(starts[:run_count]) for i in pool_ids[start : start + length]]

    def _sample_acquired(self) -> list[str]:
        """Sample as many of `acquired_ids` as `candidates`, so that scoring time is bounded."""
        count = max(_MIN_ACQUIRED_SAMPLE_SIZE, self.config.candidates or 0)
        sample = set(shuffle_items(self.acquired_ids, derive_seed(self.seed, "acquired"))[:count])
        return list(filter(sample.__contains__, self.acquired_ids))

    def _extend_to_acquired(self, scores: Scores, sample_ids: list[str]) -> Scores:
        """Add rows for the acquired frames outside `sample_ids`, which `scores` is for.

        They have their own drives, times and poses, the sample's mean class counts, and NaN as
        their embedding, which selectors skip.
        """
        other_ids = sorted(set(self.acquired_ids).difference(sample_ids))
        if not (other_ids and len(scores)):
            return scores
        columns = {
            name: column.float().mean(0).expand(len(other_ids), *column.shape[1:])
            for name in ("values", "histogram", "box_histogram", "embedding")
            if (column := getattr(scores, name)) is not None
        }
        if "embedding" in columns:
            columns["embedding"] = torch.full_like(columns["embedding"], torch.nan)
        others = self._attach_metadata(Scores.from_columns(other_ids, columns))
        return concatenate_scores([scores, others])

    def _mark_skipped_frames(self, scores: Scores) -> Scores:
        """List the frames that `scores` lacks as skipped, so that no clip spans one."""
        all_frames = selection.unscored(self.frames)
        ranks = DriveTable(all_frames, all_frames.take([])).ranks.tolist()
        rank_by_id = dict(zip(all_frames.ids, ranks, strict=True))
        positions = torch.tensor([rank_by_id.pop(frame_id) for frame_id in scores.ids])
        failed = dict.fromkeys(rank_by_id, "not scored") | scores.failed
        return replace(scores, positions=positions, failed=failed)

    def _attach_metadata(self, scores: Scores) -> Scores:
        metadata = FrameMetadata.from_frames(self.frames.subset(map(str, scores.ids)), skip=True)
        return replace(scores, **vars(metadata))
