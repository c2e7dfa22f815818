"""The interface through which sections read a study or a campaign."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, wraps
from typing import Any

import torch
from torch import Tensor

from dal3d.data.frame_sequence import FrameSequence
from dal3d.data.scan import Array
from dal3d.learners import Model, score_frames
from dal3d.loop import SCORING_OPTIONS, BatchRecord, PickRecord, Results, RoundRecord, RunRecord
from dal3d.loop.units import get_frame_id
from dal3d.report.document import PartUnavailableError, ReportSummary
from dal3d.scoring import Scores

type RoundsBySeed = dict[int, list[RoundRecord]]

# Reports are shared with others, so their messages keep only the last component of a path.
_PARENT_DIRECTORIES = re.compile(r"""(?<![^\s'"(])/(?:[^/\n:'"]+/)+""")
_EXPECTED_ERRORS = PartUnavailableError, OSError, ValueError


def cache_result[S: "ReportSource", T, *A](
    function: Callable[[S, *A], T],
) -> Callable[[S, *A], T]:
    """Cache the result of `function` on its source, or its error, which can be equally slow."""

    @wraps(function)
    def call_cached(source: S, *arguments: *A) -> T:
        if (key := (function, arguments)) not in source.cache:
            try:
                source.cache[key] = function(source, *arguments)
            except _EXPECTED_ERRORS as error:
                source.cache[key] = error
        result: T | Exception = source.cache[key]
        if isinstance(result, Exception):
            raise result
        return result

    return call_cached


class ReportSource(ABC):
    """A study or a campaign, with one run selected for detailed analysis.

    Attributes:
        runs_by_strategy: All runs, by strategy name.
        rounds_by_run: The rounds of each run, by run number.
        strategy: The name of the selected strategy.
        run: The selected run, which belongs to `strategy`.
        metric: The key of the learning curves' metric; None before the first evaluation.
        unit: What is picked: "frames" or "objects".
        omitted_parts: The reason for each part that `omit_on_error` omitted.
    """

    runs_by_strategy: dict[str, list[RunRecord]]
    rounds_by_run: dict[int, list[RoundRecord]]
    strategy: str
    run: RunRecord
    metric: str | None

    def __init__(self, results: Results, device: torch.device) -> None:
        self.results, self._device, self.unit = results, device, results.unit
        self.omitted_parts: dict[str, str] = {}
        self.cache: dict[object, Any] = {}

    @abstractmethod
    def build_summary(self) -> ReportSummary:
        """Build the page's header."""

    @abstractmethod
    def open_frames(self) -> FrameSequence:
        """Return every frame whose scan exists."""

    @abstractmethod
    def open_labelled_frames(self, ids: Sequence[str]) -> FrameSequence:
        """Return the frames `ids` with their labels."""

    @property
    @abstractmethod
    def has_pending_picks(self) -> bool:
        """Whether picks await annotation."""

    @property
    def is_simulated(self) -> bool:
        return self.results.simulated

    @property
    def strategy_scoring_options(self) -> Mapping[str, Any]:
        """The options of `score_pool` that the strategy sets."""
        return dict(self.run.settings.get("strategy.scoring", {}))

    def get_display_number(self, batch_number: int) -> int:
        """Return the number that the user sees for the stored batch `batch_number`."""
        return batch_number

    def get_baseline(self, strategy: str) -> str | None:
        """Return the baseline of `strategy`, unless that is `strategy` itself or has no runs."""
        baseline = self.results.get_baseline(strategy)
        return baseline if baseline != strategy and baseline in self.runs_by_strategy else None

    @property
    def baseline(self) -> str | None:
        return self.get_baseline(self.strategy)

    def get_evaluated_rounds(self, strategy: str) -> RoundsBySeed:
        """Return the rounds with metrics of the finished runs of `strategy`.

        If no run has finished, all runs are used, truncated to the shortest.
        """
        runs = self.runs_by_strategy[strategy]
        finished_runs = [run for run in runs if run.stopped]
        rounds_by_seed = {
            run.seed: rounds
            for run in finished_runs or runs
            if (rounds := [record for record in self.rounds_by_run[run.number] if record.metrics])
        }
        round_count = None if finished_runs else min(map(len, rounds_by_seed.values()), default=0)
        return {seed: rounds[:round_count] for seed, rounds in rounds_by_seed.items()}

    @cached_property
    def cost_units(self) -> dict[str, str]:
        """The display name of each cost field of `RoundRecord` that applies."""
        return {"frames": self.unit} | ({"boxes": "boxes"} if self.results.counts_boxes else {})

    @property
    def main_cost(self) -> str:
        return next(iter(self.cost_units))

    @cached_property
    def frame_drives(self) -> dict[str, str]:
        return self.results.get_frame_drives()

    @cached_property
    def frame_states(self) -> Mapping[str, str]:
        return self.results.get_states(self.run)

    @cached_property
    def unit_states(self) -> Mapping[str, str]:
        """`frame_states`, and the state of each region that was picked."""
        return {**self.frame_states, **self.results.get_region_states(self.run)}

    @cached_property
    def labelled_frame_ids(self) -> set[str]:
        """The frames of the pool that are labelled whole or in part."""
        return {get_frame_id(i) for i, state in self.unit_states.items() if state == "labelled"}

    def get_unit_name(self, pick: PickRecord) -> str:
        """Return what `pick` is, in the singular."""
        return "region" if pick.region else self.unit.removesuffix("s")

    @cached_property
    def batches(self) -> dict[int, BatchRecord]:
        return {batch.number: batch for batch in self.results.get_batches(self.run)}

    @cache_result
    def get_current_picks(self) -> list[PickRecord]:
        """Return the picks that await annotation, oldest batch first, or else the last batch."""
        if not self.batches:
            raise PartUnavailableError("nothing has been picked yet")
        if not self.has_pending_picks:
            return self.results.picks(self.run, max(self.batches))
        # A frame that was released and picked again is represented by its latest pick.
        latest = {pick.id: pick for pick in self.results.picks(self.run)}
        return sorted(pick for pick in latest.values() if self.unit_states.get(pick.id) == "sent")

    @cache_result
    def load_scores(self, batch_number: int) -> Scores:
        if (scores := self.results.load_scores(self.run, batch_number)) is None:
            raise PartUnavailableError("no model scored these picks")
        return scores

    @cache_result
    def load_models(self, round_number: int) -> list[Model]:
        record = self.rounds_by_run[self.run.number][round_number]
        if not record.models:
            raise PartUnavailableError("the model was trained outside dal3d")
        return self.results.models(record.models, self._device)

    def get_scoring_options(self, batch_number: int) -> dict[str, Any]:
        """Return the options of `score_pool` that reproduce the scores of `batch_number`."""
        stored = self.load_scores(batch_number).settings
        options = {k: v for k, v in self.strategy_scoring_options.items() if k != "workers"}
        # A campaign's options may have changed since, so those stored with the scores override.
        options |= {name: stored[name] for name in (*SCORING_OPTIONS, "seed") if name in stored}
        return options | {"shard": False, "progress": False, "on_error": "raise"}

    @cache_result
    def rescore_pick(self, pick: PickRecord) -> tuple[Model, Array]:
        """Return the model that scored `pick` (an ensemble's first), and its score of each cell."""
        stored, round_number = self.load_scores(pick.batch), self.batches[pick.batch].round
        if not any(record.models for record in self.rounds_by_run[self.run.number]):
            raise PartUnavailableError("the model was trained outside dal3d")
        if round_number is not None:
            models = self.load_models(round_number)
            options = self.get_scoring_options(pick.batch) | {"maps": True}
            if region := pick.region:
                options["region_size"] = region.size
            frames = self.open_frames().without_labels().subset([pick.frame_id])
            rescored, row = score_frames(models, frames, **options), stored.ids.index(pick.id)
            # Only this comparison detects an external checkpoint, or a change to an option that
            # is not stored with the scores.
            actual, maps = rescored.to_columns(), rescored.get_frame_scores().maps
            if maps and all(
                name in actual
                and _is_close(actual[name][rescored.ids.index(pick.id)], expected[row])
                for name, expected in stored.to_columns().items()
                if name.startswith(("components/", "embedding"))
            ):
                return models[0], maps[0].float().numpy()
        raise PartUnavailableError(
            "the stored scores cannot be reproduced; the model, options or scans have changed"
        )

    @contextmanager
    def omit_on_error(self, part_name: str) -> Iterator[None]:
        """Suppress any exception, and record it as the reason for omitting `part_name`.

        A custom learner may raise anything. With DAL3D_TRACEBACK set, unexpected types propagate.
        """
        try:
            yield
        except Exception as error:
            is_expected = isinstance(error, _EXPECTED_ERRORS)
            if not is_expected and os.environ.get("DAL3D_TRACEBACK"):
                raise
            message = str(error) if is_expected else repr(error)
            self.omitted_parts[part_name] = _PARENT_DIRECTORIES.sub("", message)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    actual, expected = actual.double(), expected.double()
    tolerance = 0.05 * expected.norm() + 1e-6
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance)
