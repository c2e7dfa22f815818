"""A study's results: learning curves, label savings, and the smallest sufficient subset."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from dal3d.common.atomic_io import write_atomically
from dal3d.common.config import build_config, validate_choice
from dal3d.common.paths import PathLike, check_overwrite
from dal3d.data.frame_sequence import FrameSequence
from dal3d.loop.data_source import VERSION_1_FIELDS, DataConfig
from dal3d.loop.evaluation import OUTCOMES_KEY, MetricConfig, TargetLevel
from dal3d.loop.storage.reader import StoreReader
from dal3d.loop.storage.schema import RoundRecord, RunRecord
from dal3d.metrics import CurveArea, LabelSavings, MeanCurve, area_between, labels_saved
from dal3d.metrics.outcomes import OutcomeCounts

_COST_UNITS = ("frames", "boxes", "points", "segments")
_LEVEL_KEYS = ("points", "shares", "levels")
_MAX_CACHED_OUTCOMES = 256
_FULL_LEVEL = TargetLevel("full", 1, 0)


@dataclass(frozen=True)
class SavingsRow:
    """The savings of `strategy` over `baseline` at `level`, whose metric value is `value`.

    `points` and `segments` are None unless the study labels regions.
    """

    strategy: str
    baseline: str | None
    level: str
    value: float
    frames: LabelSavings
    boxes: LabelSavings
    points: LabelSavings | None = None
    segments: LabelSavings | None = None


@dataclass(frozen=True)
class AreaRow:
    """The area between the curves of `strategy` and `baseline`, by cost unit."""

    strategy: str
    baseline: str
    areas: dict[str, CurveArea]


@dataclass(frozen=True)
class DistilledSubset:
    """The `ids` that `round` trained on, with its metric `value` and the full model's, `full`."""

    ids: list[str]
    run: RunRecord
    round: RoundRecord
    value: float
    full: float

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one id per line to `path`, like the lists in KITTI's ImageSets."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("".join(f"{i}\n" for i in self.ids), encoding="utf-8")
            check_overwrite(path, overwrite)


class Results(StoreReader):
    """The results of the study that last ran in `folder`.

    `overrides` replace fields of its `MetricConfig`.
    """

    def __init__(self, folder: PathLike, **overrides: Any) -> None:
        super().__init__(folder)
        self._study = self.get_note("study") or {}
        self._load_outcomes = functools.lru_cache(_MAX_CACHED_OUTCOMES)(self._read_outcomes)
        stored = self._study.get("measure", {})
        if "metric" in overrides:
            stored |= {"lower_is_better": None}
        if not overrides.keys().isdisjoint(_LEVEL_KEYS):
            stored |= dict.fromkeys(_LEVEL_KEYS, ())
        try:
            self.measure = build_config(MetricConfig, stored | overrides)
            self.measure = replace(self.measure, metric=self.metric)
        except ValueError:
            self.close()
            raise

    def get_runs_by_strategy(self) -> dict[str, list[RunRecord]]:
        """Return each strategy's runs by seed, except those removed from the study file."""
        runs = sorted(self.get_runs(), key=lambda run: run.seed)
        names = self._study.get("baselines") or dict.fromkeys(run.name for run in runs)
        seeds = self._study.get("seeds") or [run.seed for run in runs]
        counts = self._study.get("seed_counts", {})
        return {
            n: [r for r in runs if r.name == n and r.seed in seeds[: counts.get(n)]] for n in names
        }

    def get_baseline(self, strategy: str) -> str | None:
        name: str | None = self._study.get("baselines", {}).get(strategy)
        return name

    def get_extra_baselines(self) -> list[str]:
        """Return the strategies that the others are compared with, besides their own baseline."""
        runs_by_strategy = self.get_runs_by_strategy()
        for name in self.measure.against:
            validate_choice("strategy", name, runs_by_strategy)
        evenly_spaced = [
            name
            for name, runs in runs_by_strategy.items()
            if runs and runs[0].settings.get("strategy.select") == "even"
        ]
        return list(self.measure.against) or evenly_spaced[:1]

    @property
    def metric(self) -> str | None:
        """The name of the metric of curves and savings; None before the first evaluation."""
        runs = (run for runs in self.get_runs_by_strategy().values() for run in runs)
        metrics = next((r.metrics for run in runs for r in self.rounds(run) if r.metrics), None)
        return self.measure.resolve_name(metrics) if metrics else None

    @property
    def unit(self) -> str:
        """What is picked: "frames" or "objects"."""
        return str((self.get_note("source") or {}).get("unit", "frames"))

    @property
    def simulated(self) -> bool:
        return bool(self.get_note("simulated"))

    @property
    def counts_boxes(self) -> bool:
        """Whether boxes are a separate cost, which they are not for single objects."""
        return bool(self._execute("SELECT 1 FROM rounds WHERE boxes NOT IN (0, frames) LIMIT 1"))

    @property
    def cost_units(self) -> dict[str, str]:
        """The display name of each cost of `RoundRecord` that applies."""
        settings = [run.settings for run in self.get_runs()]
        if any("query.region_size" in item for item in settings):
            return {"points": "points", "segments": "segments"}
        return {"frames": self.unit} | ({"boxes": "boxes"} if self.counts_boxes else {})

    @functools.cached_property
    def is_pooled(self) -> bool:
        """Whether every model has counts of outcomes that give the metric.

        Otherwise curves average the seeds' metrics, and intervals cover only seeds.
        """
        rows = self._execute("SELECT model FROM frame_statistics WHERE frame = ?", OUTCOMES_KEY)
        runs = [run for runs in self.get_runs_by_strategy().values() for run in runs]
        records = [r for run in runs for r in (*self.rounds(run), run.full) if r and r.metrics]
        keys = {key for record in records for key in record.models[:1]}
        return (
            bool(keys)
            and keys <= {key for (key,) in rows}
            and self._load_outcomes(min(keys)).select_columns(self.metric or "") is not None
        )

    def curve(self, run: RunRecord, cost: str = "frames") -> tuple[list[int], list[float]]:
        """Return the learning curve of `run`: each round's total labels in `cost`, and metric."""
        return self._make_curve(self._get_evaluated_rounds(run), cost)

    def compute_mean_curve(
        self, rounds_by_seed: Sequence[Sequence[RoundRecord]], cost: str = "frames"
    ) -> MeanCurve:
        """Combine the evaluated rounds of one strategy's seeds; see `is_pooled`."""
        curves = [self._make_curve(rounds, cost) for rounds in rounds_by_seed]
        if not self.is_pooled:
            return MeanCurve.from_curves(curves)
        outcomes = [[self._load_outcomes(r.models[0]) for r in rounds] for rounds in rounds_by_seed]
        return MeanCurve.from_outcomes(curves, outcomes, self.measure.metric or self.metric or "")

    def savings(self, against: str | None = None) -> list[SavingsRow]:
        """Return a row per level and strategy, over the seeds that it and its baseline finished.

        The baseline is the strategy `against`, or else the closest random one. Levels relative to
        the full model are omitted if the study trained none.
        """
        levels, costs = (
            self.measure.get_levels(),
            dict.fromkeys([*_COST_UNITS[:2], *self.cost_units]),
        )
        rows_by_level: dict[TargetLevel, list[SavingsRow]] = {level: [] for level in levels}
        for name, baseline, runs, baseline_runs in self._iter_pairs(against) if levels else ():
            full_rounds = [[run.full] for run in runs if run.full]
            has_full = len(full_rounds) == len(runs)
            curves = {
                cost: (
                    self._compute_run_curve(runs, cost),
                    self._compute_run_curve(baseline_runs, cost) if baseline_runs else None,
                    self.compute_mean_curve(full_rounds, cost) if has_full else None,
                )
                for cost in costs
            }
            for level in (level for level in levels if has_full or not level.share):
                savings = {
                    cost: compute_savings(*curves[cost], level, self.measure.sign) for cost in costs
                }
                full = curves["frames"][2]
                value = level.offset + (level.share * full.values.item(0) if full else 0)
                rows_by_level[level].append(
                    SavingsRow(name, baseline, level.name, value, **savings)
                )
        return [row for rows in rows_by_level.values() for row in rows]

    def compute_extra_savings(self) -> list[SavingsRow]:
        """Return the savings over each extra baseline, of the strategies that are no baseline."""
        baselines = self.get_extra_baselines()
        return [
            row
            for baseline in baselines
            for row in self.savings(baseline)
            if row.strategy != baseline
            and self.get_baseline(row.strategy) not in (baseline, row.strategy)
        ]

    def compute_areas(self) -> list[AreaRow]:
        """Compare each strategy's curves with its baseline's, and with each extra baseline's."""
        rows, costs = {}, self.cost_units
        for against in None, *self.get_extra_baselines():
            for name, baseline, runs, baseline_runs in self._iter_pairs(against):
                if baseline and baseline_runs and (baseline, name) not in rows:
                    areas = {
                        cost: area_between(
                            self._compute_run_curve(runs, cost),
                            self._compute_run_curve(baseline_runs, cost),
                            higher_is_better=self.measure.sign > 0,
                        )
                        for cost in costs
                    }
                    rows[name, baseline] = AreaRow(name, baseline, areas)
        return list(rows.values())

    def distil(
        self, share: float = 0.95, strategy: str | None = None, seed: int | None = None
    ) -> DistilledSubset:
        """Return the smallest training set whose model reached `share` of full performance.

        `strategy` and `seed` restrict the finished runs that are searched.
        """
        if not 0 < share < 10:
            raise ValueError(f"share must be in (0, 10), such as 0.95, got {share}")
        runs_by_strategy = self.get_runs_by_strategy()
        if strategy is not None:
            validate_choice("strategy", strategy, runs_by_strategy)
        runs = [
            run
            for name, strategy_runs in runs_by_strategy.items()
            for run in strategy_runs
            if strategy in (None, name) and seed in (None, run.seed) and run.stopped
        ]
        if not runs:
            raise ValueError(f"{self.directory} has no such finished run ({strategy=}, {seed=})")
        get_value, sign = self.measure.get_value, self.measure.sign
        subsets = [
            DistilledSubset([], run, r, get_value(r.metrics), self._compute_level(run, _FULL_LEVEL))
            for run in runs
            for r in self.rounds(run)
        ]

        def compute_margin(subset: DistilledSubset) -> float:
            return sign * (subset.value - share * subset.full)

        if not (sufficient := [subset for subset in subsets if compute_margin(subset) >= -1e-12]):
            best = max(subsets, key=compute_margin)
            hint = "a lower share" if sign > 0 else "a higher share, such as 1.05 of an error"
            raise ValueError(
                f"no round reached {share:g} of full performance: the nearest has {best.value:.3f} "
                f"against {best.full:.3f}; run more rounds, or pass {hint}"
            )
        units = self.cost_units
        smallest = min(sufficient, key=lambda subset: list(map(subset.round.get_cost, units)))
        return replace(smallest, ids=self.get_training_ids(smallest.run, smallest.round))

    def open_frames(self, data_directory: PathLike | None = None) -> FrameSequence:
        """Return the study's labelled frames, from `data_directory` or else their stored path."""
        if (source := self.get_note("source")) is None:
            raise ValueError(f"{self.directory} does not record where its data is")
        if data_directory is not None:
            source["folder"] = str(Path(data_directory))
        return build_config(DataConfig, VERSION_1_FIELDS | source).open_frames(self.directory)

    def _compute_level(self, run: RunRecord, level: TargetLevel) -> float:
        if not level.share:
            return level.offset
        if run.full is None:
            raise ValueError(
                f"{self.directory} has no full model; run it with [measure] full = true"
            )
        return level.share * self.measure.get_value(run.full.metrics) + level.offset

    def _iter_pairs(
        self, against: str | None
    ) -> Iterator[tuple[str, str | None, list[RunRecord], list[RunRecord]]]:
        """Yield each strategy, its baseline, and both their runs on the seeds that both finished.

        A strategy that is its own baseline, or has none, gets no baseline runs.
        """
        finished = {
            name: {run.seed: run for run in runs if run.stopped}
            for name, runs in self.get_runs_by_strategy().items()
        }
        if against is not None:
            validate_choice("strategy", against, finished)
        for name, runs_by_seed in finished.items():
            baseline = against or self.get_baseline(name)
            runs, baseline_runs = list(runs_by_seed.values()), []
            if baseline and baseline != name:
                runs = [run for run in runs if run.seed in finished[baseline]]
                baseline_runs = [finished[baseline][run.seed] for run in runs]
            if runs:
                yield name, baseline, runs, baseline_runs

    def _get_evaluated_rounds(self, run: RunRecord) -> list[RoundRecord]:
        return [record for record in self.rounds(run) if record.metrics]

    def _make_curve(
        self, rounds: Sequence[RoundRecord], cost: str
    ) -> tuple[list[int], list[float]]:
        validate_choice("cost", cost, _COST_UNITS)
        if None in (labels := [getattr(record, cost, None) for record in rounds]):
            raise ValueError(f"{self.directory} has rounds with no count of {cost}")
        return cast(list[int], labels), [self.measure.get_value(r.metrics) for r in rounds]

    def _compute_run_curve(self, runs: list[RunRecord], cost: str) -> MeanCurve:
        return self.compute_mean_curve(list(map(self._get_evaluated_rounds, runs)), cost)

    def _read_outcomes(self, model_key: str) -> OutcomeCounts:
        query = "SELECT statistics FROM frame_statistics WHERE model = ? AND frame = ?"
        return OutcomeCounts.from_bytes(self._execute(query, model_key, OUTCOMES_KEY)[0][0])


def compute_savings(
    method: MeanCurve,
    baseline: MeanCurve | None,
    full: MeanCurve | None,
    level: TargetLevel,
    sign: int = 1,
) -> LabelSavings:
    """Run `labels_saved` at `level`, given the `full` model's curve of one round, if any."""
    target = full.transform_values(level.share, level.offset) if full else level.offset
    max_labels = math.inf
    if full and sign * ((1 - level.share) * full.values.item(0) - level.offset) >= 0:
        max_labels = full.labels.item(0)
    return labels_saved(method, baseline, target, higher_is_better=sign > 0, max_labels=max_labels)
