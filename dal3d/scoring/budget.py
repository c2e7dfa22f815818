"""Spend dropout passes where they decide a pick: a few on every frame, all on a shortlist."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from numbers import Real

import torch
from torch import Tensor

from dal3d.scoring.frame_ids import FrameId
from dal3d.scoring.job import ScoringJob
from dal3d.scoring.results.calibration import ScoreCalibrator
from dal3d.scoring.results.scores import Scores, get_frame_positions, merge_scores

type SelectFunction = Callable[[Scores, float], Sequence[FrameId]]

_MIN_POOL_SIZE = 32
_MIN_ROUND_SIZE = 4
_CALIBRATION_FRAME_COUNT = 6
_MIN_ROUND_COUNT = 2
_ERROR_MARGIN = 1.0  # In standard errors of a calibrated score.
# The shortlist grows until its latest frames are at most this fraction of the picks.
_MAX_NEW_PICK_FRACTION = 0.25


def validate_budget(budget: object, select: object, screening_passes: object) -> None:
    """Check these arguments of `score_pool`."""
    if type(screening_passes) is not int or screening_passes < 0 or screening_passes == 1:
        raise ValueError(
            f"screening_passes must be an integer of at least 2, or 0, got {screening_passes!r}"
        )
    if budget is None:
        if select is not None:
            raise ValueError("select chooses the frames that get all passes, so it needs budget")
    elif (
        isinstance(budget, bool)
        or not isinstance(budget, Real)
        or not 0 <= float(budget) < math.inf
    ):
        raise ValueError(f"budget must be a number of at least 0, or None, got {budget!r}")
    elif select is not None and not callable(select):
        raise TypeError(f"select must be a function, such as dal3d.select, got {select!r}")


def score_within_budget(
    job: ScoringJob, screening: ScoringJob, budget: float, select: SelectFunction | None
) -> Scores:
    """Run `screening` on the pool and `job` on a shortlist, or only `job` if that is faster."""
    with job.open(is_screened=True):
        frame_count = job.count_screenable_frames()
        # Another `select` may count the budget in other units.
        min_count = _MIN_POOL_SIZE if select or job.has_regions else max(_MIN_POOL_SIZE, 4 * budget)
        if frame_count < min_count:
            return job.save_result(job.score_frames())
        with screening.open(parent=job):
            screened = None if screening.is_head_fused() else screening.score_frames()
            if screened is not None:
                screening.save_result(screened)
        if screened is None:
            return job.save_result(job.score_frames())
        shortlist = Shortlist(screened, budget, select or _select_top_rows, job.combine_components)
        try:
            while len(positions := job.run_on_first_rank(shortlist.choose_positions)):
                shortlist.add_scores(positions, job.score_frames(positions))
        except BaseException as error:
            vars(error)["scores"] = shortlist.scores  # Not only the frames of one round.
            raise
        settings = shortlist.scores.settings | {"budget": budget}
        return job.save_result(dataclasses.replace(shortlist.scores, settings=settings))


class Shortlist:
    """Chooses, in rounds, the frames of `screened` that get all passes.

    Round r adds the frames that `select` picks with r times the `budget`, if each score is at
    the top of its error margin. Once a round hardly changes the picks, only picks that lack passes
    are added.

    Attributes:
        scores: All frames, on the scale of all passes; `combine` computes their `values`.
    """

    def __init__(
        self,
        screened: Scores,
        budget: float,
        select: SelectFunction,
        combine: Callable[[Scores], Scores],
    ) -> None:
        self.scores, self._calibrator = screened, ScoreCalibrator(screened)
        self._budget, self._select, self._combine = budget, select, combine
        self._refined = merge_scores([])
        self._attempted = self._latest = torch.empty(0, dtype=torch.int64)
        self._upper_bounds = screened
        self._round_count, self._is_growing = 0, True

    def choose_positions(self) -> Tensor:
        """Return the sorted pool positions of the next round; none once the picks are decided."""
        picks = self._pick_positions(self.scores, self._budget)
        if self._round_count >= _MIN_ROUND_COUNT:
            new_count = int(torch.isin(picks, self._latest).sum())
            self._is_growing &= new_count > _MAX_NEW_PICK_FRACTION * len(picks)
        frames = self._upper_bounds.get_frame_scores()
        ranked = get_frame_positions(frames)[frames.values.argsort(descending=True, stable=True)]
        if self._is_growing and not self._round_count:  # The calibration needs low scores too.
            count = min(len(ranked), _CALIBRATION_FRAME_COUNT + 1)
            picks = torch.cat([picks, ranked[torch.linspace(0, len(ranked) - 1, count).long()]])
        elif self._is_growing:
            budget = self._budget * (self._round_count + 1)
            budget = min(budget, 1.0) if _is_share(self.scores, self._budget) else budget
            picks = torch.cat([picks, self._pick_positions(self._upper_bounds, budget)])
            best = self._drop_attempted(ranked)
            missing_count = _MIN_ROUND_SIZE - len(self._drop_attempted(picks.unique()))
            picks = torch.cat([picks, best[: max(0, missing_count)]])
        return self._drop_attempted(picks.unique())

    def add_scores(self, positions: Tensor, refined: Scores) -> None:
        """Add `refined`, the scores from all passes of the frames at `positions` that had any."""
        self._round_count += 1
        self._attempted, self._latest = torch.cat([self._attempted, positions]), positions
        self._refined = merge_scores([self._refined, refined])
        self.scores, self._upper_bounds = map(self._estimate_scores, (0, _ERROR_MARGIN))

    def _estimate_scores(self, margin: float) -> Scores:
        scores = self._calibrator.merge_refined(self._refined, margin)
        failed_positions = self._attempted[
            ~torch.isin(self._attempted, get_frame_positions(self._refined))
        ]
        rows = (~torch.isin(get_frame_positions(scores), failed_positions)).nonzero()[:, 0]
        scores = dataclasses.replace(scores, failed=scores.failed | self._refined.failed)
        return self._combine(scores.take_frames(rows))

    def _drop_attempted(self, positions: Tensor) -> Tensor:
        return positions[~torch.isin(positions, self._attempted)]

    def _pick_positions(self, scores: Scores, budget: float) -> Tensor:
        """Return the pool position of the frame of each pick from `scores` within `budget`."""
        ids = list(self._select(scores, budget)) if len(scores) else []
        if (regions := scores.regions) is not None:
            rows = regions.find_rows(ids)
        else:
            row_by_id = dict.fromkeys(ids, -1)
            row_by_id |= {i: row for row, i in enumerate(scores.ids) if i in row_by_id}
            rows = torch.tensor([row_by_id[i] for i in ids], dtype=torch.int64)
        if (rows < 0).any():
            raise ValueError(f"select must return ids of its scores, got {ids[rows.argmin()]!r}")
        return get_frame_positions(scores)[rows if regions is None else regions.frame_indices[rows]]


def _select_top_rows(scores: Scores, budget: float) -> list[FrameId]:
    count = math.ceil(budget * len(scores) if _is_share(scores, budget) else budget)
    rows = scores.values.argsort(descending=True, stable=True)[:count]
    return [scores.ids[row] for row in rows.tolist()]


def _is_share(scores: Scores, budget: float) -> bool:
    """Return whether `budget` is a fraction of the pool, as `dal3d.select` reads it."""
    return scores.regions is not None and isinstance(budget, float) and budget <= 1
