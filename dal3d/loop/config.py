"""The configuration of one run: initial set, query size, strategy and stopping criteria.

Field names are keys of study files and of stored settings.
"""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dal3d import selection
from dal3d.common.config import validate_choice
from dal3d.common.hashing import to_json_value
from dal3d.data.region import validate_region_size
from dal3d.learners import Learner
from dal3d.loop.stored_settings import (
    DEFAULT_PREFIX,
    compute_checkpoint_digest,
    get_learner_settings,
    get_non_default_fields,
)
from dal3d.scoring import score_pool
from dal3d.scoring.acquisition.options import DEFAULT_NMS_IOU, ScoreOptions

CostUnit = Literal["frames", "boxes", "clips", "points", "regions"]

# The options of `score_pool` that a strategy may set, and that change its scores.
SCORING_OPTIONS = (
    *("score", "passes", "screening_passes", "aggregate", "dropout", "embedding"),
    *("class_weights", "min_confidence", "nms_iou", "variance_over", "ignore_index"),
)
_DROPOUT_OPTIONS = ("passes", "dropout")


def validate_counts(**counts: Any) -> None:
    """Raise ValueError unless each of `counts` is None or a positive integer."""
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < 1):
            raise ValueError(f"{name} must be an integer, 1 or more, got {count!r}")


@dataclass(frozen=True, kw_only=True)
class StartConfig:
    """The initial set, which is picked before there is a model.

    size: its number of frames; with `QueryConfig.region_size`, its cost in the query's unit.
    per_class: instead of `size`, draw frames until each class appears in this many.
    select: a selector that needs no model.
    weights: the path of a pretrained checkpoint that every training starts from.
    """

    size: int | None = None
    per_class: int | None = None
    select: str = "random"
    weights: str | None = None

    def __post_init__(self) -> None:
        validate_counts(size=self.size, per_class=self.per_class)
        if self.size and self.per_class:
            raise ValueError("set size or per_class, not both")
        choices = [name for name, entry in selection.SELECTORS.items() if not entry.needs_model]
        validate_choice("selector without a model", self.select, choices)
        if self.per_class and self.select != "random":
            raise ValueError(f"per_class requires select = 'random', got {self.select!r}")


@dataclass(frozen=True, kw_only=True)
class QueryConfig:
    """The batch that each round requests.

    size: its budget, or one budget per round, of which the last repeats.
    growth: instead of `size`, the factor by which the labelled set grows each round.
    cost: the unit of the budget.
    candidates: score only this many pool frames, resampled each round.
    incremental: fine-tune the previous round's model instead of the initial weights.
    clip_frames: pick clips of up to this many consecutive frames.
    region_size: pick ground-plane columns with sides of this many metres, instead of frames.
    propagate: also train on labels that are propagated to neighbouring pool frames, by their poses.
    """

    size: int | tuple[int, ...] | None = None
    growth: float | None = None
    cost: CostUnit = "frames"
    candidates: int | None = None
    incremental: bool = False
    clip_frames: int | None = None
    region_size: float | None = None
    propagate: bool = False

    def __post_init__(self) -> None:
        if self.size is not None and self.growth is not None:
            raise ValueError("set size or growth, not both")
        if self.size is not None:
            for size in self._sizes or [self.size]:
                validate_counts(size=size)
        if self.growth is not None and not self.growth > 1:
            raise ValueError(f"growth must be above 1, such as 1.5, got {self.growth}")
        validate_counts(candidates=self.candidates, clip_frames=self.clip_frames)
        units: tuple[str, ...] = ("frames", "boxes", *["clips"] * bool(self.clip_frames))
        if self.region_size is not None:
            validate_region_size(self.region_size)
            if self.clip_frames:
                raise ValueError("set region_size or clip_frames, not both")
            units = selection.REGION_COST_UNITS
        if self.cost not in units:
            raise ValueError(
                "cost must be 'frames' or 'boxes', or 'clips' with clip_frames; with region_size, "
                f"it must be 'points' or 'regions'; got {self.cost!r}"
            )

    @property
    def _sizes(self) -> list[Any]:
        return list(self.size) if isinstance(self.size, list | tuple) else [self.size]

    def get_budget(self, batch_number: int, labelled_cost: int) -> int:
        """Return the budget of batch `batch_number` (1 is the first query) at `labelled_cost`."""
        if self.growth is not None:
            return max(1, math.ceil(round(labelled_cost * (self.growth - 1), 6)))
        if self.size is None:
            raise ValueError("the query has no size; set size or growth")
        return int(self._sizes[min(max(batch_number, 1), len(self._sizes)) - 1])


@dataclass(frozen=True, kw_only=True)
class StopConfig:
    """Stopping criteria. A run ends at the first that is met, or when the pool is empty.

    rounds: the number of rounds after round 0, which trains on the initial set.
    budget: the total cost, in the query's unit, that no batch may exceed.
    target: a value of the study's metric.
    """

    rounds: int | None = None
    budget: int | None = None
    target: float | None = None

    def __post_init__(self) -> None:
        validate_counts(budget=self.budget)
        if self.rounds is not None and self.rounds < 0:
            raise ValueError(f"rounds must be 0 or more, got {self.rounds}")


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """An acquisition function and a selector.

    select: the selector's name.
    options: the selector's options.
    scoring: options of `score_pool`.
    members: the ensemble size; 1 uses Monte Carlo dropout.
    """

    select: str = field(default_factory=lambda: selection.DEFAULT_STRATEGY)
    options: Mapping[str, Any] = field(default_factory=dict)
    scoring: Mapping[str, Any] = field(default_factory=dict)
    members: int = 1

    def __post_init__(self) -> None:
        validate_choice("selector", self.select, selection.SELECTORS)
        validate_counts(members=self.members)
        if not self.needs_model and (self.scoring or self.members > 1):
            unused = next(iter(self.scoring), "members")
            raise ValueError(f"{self.select} runs no model, so {unused} would have no effect")
        for unused in _DROPOUT_OPTIONS:
            if self.members > 1 and unused in self.scoring:
                raise ValueError(
                    f"an ensemble's members run once each with dropout off, so {unused} would have "
                    f"no effect; set members or {unused}, not both"
                )
        if self.needs_model:  # Validate the scoring options before any training time is spent.
            options: dict[str, Any] = {"kind": None, "empty": None}
            options |= self.defaults | self.scoring_options
            validate_counts(passes=options["passes"])
            parameters = inspect.signature(ScoreOptions).parameters
            ScoreOptions(**{name: options[name] for name in parameters if name in options})
        for name, default in selection.SELECTORS[self.select].options.items():
            value = self.options.get(name)
            if isinstance(default, float | None) and isinstance(value, str):
                raise ValueError(f"{name} must be a number, got {value!r}")

    def with_overrides(
        self, select: str | None, passes: int | None, members: int | None
    ) -> "Strategy":
        """Return a copy with `select`, `passes` and `members` set where they are not None.

        Existing settings that conflict with the new values are dropped.
        """
        base = self
        if select and select != self.select:
            base = Strategy(select=select)
            if base.needs_model:
                base = replace(base, scoring=self.scoring, members=self.members)
        scoring = dict(base.scoring)
        if members is None:
            members = base.members if passes is None else 1
        elif members > 1:
            scoring = {key: value for key, value in scoring.items() if key not in _DROPOUT_OPTIONS}
        if passes is not None:
            scoring["passes"] = passes
        return replace(base, scoring=scoring, members=members)

    def with_stored_defaults(self, settings: Mapping[str, Any]) -> "Strategy":
        """Return a copy whose unset options have the defaults in a run's stored `settings`."""
        if settings.get("strategy.select") != self.select:
            return self
        options, scoring = dict(self.options), dict(self.scoring)
        for name, default in self.defaults.items():
            # A run without this key gave all passes to every frame.
            absent = 0 if name == "screening_passes" else to_json_value(default)
            stored = settings.get(DEFAULT_PREFIX + name, absent)
            is_unused = self.members > 1 and name in _DROPOUT_OPTIONS
            if stored != to_json_value(default) and not is_unused:
                is_selector_option = name in selection.SELECTORS[self.select].options
                (options if is_selector_option else scoring)[name] = stored
        return replace(self, options=options, scoring=scoring)

    @property
    def needs_model(self) -> bool:
        return selection.SELECTORS[self.select].needs_model

    @property
    def scoring_options(self) -> dict[str, Any]:
        return {**selection.SELECTORS[self.select].scoring, **self.scoring}

    @property
    def defaults(self) -> dict[str, Any]:
        """This release's default for every option that is not set."""
        selector = selection.SELECTORS[self.select]
        values = selector.options
        if self.needs_model:
            parameters = inspect.signature(score_pool).parameters
            values |= {name: parameters[name].default for name in SCORING_OPTIONS}
            values["nms_iou"] = DEFAULT_NMS_IOU
            values |= selector.scoring
        return {k: v for k, v in values.items() if k not in self.options and k not in self.scoring}


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    """What a `Loop` trains and how it picks. Studies and campaigns both reduce to this.

    learner: None if the models are trained outside dal3d.
    """

    learner: Learner | None
    start: StartConfig = field(default_factory=StartConfig)
    query: QueryConfig = field(default_factory=QueryConfig)
    strategy: Strategy = field(default_factory=Strategy)

    def __post_init__(self) -> None:
        unit = "frames" if self.query.region_size is None else "regions"
        if unit == "regions":
            if self.start.per_class:
                raise ValueError("per_class draws whole frames; with region_size, set size")
            if self.strategy.select == selection.DEFAULT_STRATEGY and not self.strategy.options:
                vars(self)["strategy"] = replace(self.strategy, select=selection.REGION_STRATEGY)
        selection.validate_unit(self.strategy.select, unit)

    def get_learner(self) -> Learner:
        if self.learner is None:
            raise ValueError("training requires a learner, got learner=None")
        return self.learner

    def to_settings(self) -> dict[str, Any]:
        """Return what the rounds depend on as flat JSON, except sizes, which batches record."""
        query = replace(self.query, size=None, growth=None)
        weights = self.start.weights
        start = replace(self.start, weights=weights and compute_checkpoint_digest(weights))
        settings = get_learner_settings(self.learner) if self.learner else {}
        settings["strategy.select"] = self.strategy.select
        for prefix, config in ("start", start), ("query", query), ("strategy", self.strategy):
            settings |= get_non_default_fields(config, prefix)
        defaults = self.strategy.defaults  # A `Loop` runs with these, as its run stored them.
        learner_score = selection.SELECTORS[self.strategy.select].learner_score
        if learner_score and "score" in defaults and self.learner:
            defaults["score"] = learner_score
        return settings | {DEFAULT_PREFIX + k: to_json_value(v) for k, v in defaults.items()}
