"""A study as a report source. Its summary states the labels saved over the baseline."""

import dataclasses
import math
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context
from functools import cached_property

import torch

from dal3d.common.config import validate_choice
from dal3d.common.formatting import format_count, format_percent
from dal3d.common.paths import PathLike
from dal3d.data.frame_sequence import FrameSequence
from dal3d.loop import Results, SavingsRow, compute_data_fingerprint
from dal3d.metrics import LabelSavings
from dal3d.report.document import ReportSummary
from dal3d.report.formatting import format_level, format_metric, format_strategy
from dal3d.report.sources.base import ReportSource, cache_result

_NO_RESULT = "No saving could be measured"


class StudySource(ReportSource):
    """Selects `strategy`, or else the one with the highest saving, and its longest run."""

    def __init__(
        self,
        results: Results,
        device: torch.device,
        strategy: str | None,
        data_directory: PathLike | None,
    ) -> None:
        super().__init__(results, device)
        self._data_directory, self.metric = data_directory, results.metric
        runs_by_strategy = {k: runs for k, runs in results.get_runs_by_strategy().items() if runs}
        self.runs_by_strategy = runs_by_strategy
        if not runs_by_strategy:
            raise ValueError(f"{results.directory} contains no run yet")
        if strategy is not None:
            validate_choice("strategy", strategy, runs_by_strategy)
        if data_directory is not None:
            self.open_frames()  # An invalid argument must raise instead of omitting sections.
        self.rounds_by_run = {run.number: results.rounds(run) for run in results.get_runs()}
        self._default_level = None if results.measure.get_levels() else self._choose_default_level()
        if self._default_level is not None:
            results.measure = dataclasses.replace(results.measure, levels=(self._default_level,))
        self.savings = results.savings() if self.metric else []
        self.extra_savings = results.compute_extra_savings() if self.metric else []
        started = [k for k, runs in runs_by_strategy.items() if any(map(results.get_batches, runs))]
        non_baselines = [name for name in started if results.get_baseline(name) != name]
        candidates = [strategy] if strategy else non_baselines or started or list(runs_by_strategy)
        self._candidate_count = len(candidates)
        self.strategy = max(candidates, key=self._compute_sort_key)
        self.run = max(runs_by_strategy[self.strategy], key=lambda r: len(results.get_batches(r)))

    @cache_result
    def open_frames(self) -> FrameSequence:
        try:
            frames = self.results.open_frames(self._data_directory).subset(self.frame_drives)
            if self.results.get_note("data") not in (None, compute_data_fingerprint(frames)):
                raise ValueError("they differ from those that the study ran on")
        except (OSError, ValueError) as error:
            hint = "if they have moved, pass --data"
            raise OSError(f"the scans cannot be used ({error}); {hint}") from error
        return frames

    def open_labelled_frames(self, ids: Sequence[str]) -> FrameSequence:
        return self.open_frames().subset(ids)

    @cached_property
    def cost_units(self) -> dict[str, str]:
        return self.results.cost_units

    def _get_main_savings(self, row: SavingsRow) -> LabelSavings:
        savings: LabelSavings = getattr(row, self.main_cost)
        return savings

    @cached_property
    def has_pending_picks(self) -> bool:
        return bool(self.run.stopped) and "sent" in self.unit_states.values()

    def _choose_default_level(self) -> float | None:
        """Return the worst baseline's final metric, rounded so that this baseline reaches it."""
        final_values = [
            self._compute_final_metric(name)
            for name, runs in self.runs_by_strategy.items()
            if any(run.stopped for run in runs) and self.results.get_baseline(name) == name
        ]
        if not math.isfinite(worst := min(final_values, default=math.inf)):
            return None
        rounded = Context(3, ROUND_FLOOR).create_decimal(f"{worst:.12g}")
        return self.results.measure.sign * float(rounded)

    def _compute_final_metric(self, strategy: str) -> float:
        """Return the last round's mean metric for `strategy`, signed so that higher is better."""
        if not (rounds := list(self.get_evaluated_rounds(strategy).values())):
            return -math.inf
        curve = self.results.compute_mean_curve(rounds)
        return self.results.measure.sign * float(curve.values[0, -1])

    @cached_property
    def _headline_rows(self) -> dict[str, SavingsRow]:
        """Each strategy's row at the first level reached, since the best level would be biased."""
        compared = [row for row in self.savings if row.baseline not in (None, row.strategy)]
        reached_levels = (
            row.level for row in compared if not math.isnan(self._get_main_savings(row).saved)
        )
        level = next(reached_levels, compared[0].level if compared else None)
        return {row.strategy: row for row in self.savings if row.level == level}

    def _compute_sort_key(self, strategy: str) -> tuple[float, float]:
        row = self._headline_rows.get(strategy)
        saved = self._get_main_savings(row).saved if row else math.nan
        return -math.inf if math.isnan(saved) else saved, self._compute_final_metric(strategy)

    def build_summary(self) -> ReportSummary:
        runs = [run for runs in self.runs_by_strategy.values() for run in runs]
        finished_count = sum(bool(run.stopped) for run in runs)
        statistics = []
        if (row := self._headline_rows.get(self.strategy)) and self.baseline:
            headline, text = self._describe_savings(row, self.baseline)
            if self._default_level is not None:
                text += " The study sets no level, so random's final value is used."
            for cost, unit in self.cost_units.items():
                if headline != _NO_RESULT and math.isfinite((savings := getattr(row, cost)).saved):
                    _, saved, interval = savings.format_cells()
                    label = f"of the {unit} saved" + f" (95%: {interval})" * bool(interval)
                    statistics.append((saved, label))
        elif finished_count < len(runs):
            headline, text = "The study is unfinished, so no saving is known yet", ""
        elif self.baseline:
            headline, text = _NO_RESULT, "No model was evaluated on held-out frames."
        else:
            headline, text = _NO_RESULT, "That requires a random baseline and another strategy."
        if finished_count < len(runs):
            text += f" Finished: {finished_count} of {format_count(len(runs), 'run')}."
        if self.is_simulated:
            text += " The data is simulated, so this does not show what you would save on yours."
        statistics.append((f"{len(self.frame_states):,}", f"{self.unit} to pick from"))
        if self.has_pending_picks:
            picks = self.get_current_picks()
            statistics.append((f"{len(picks):,}", f"to label next; first {picks[0].id}"))
        return ReportSummary(headline, text.strip(), statistics)

    def _describe_savings(self, row: SavingsRow, baseline: str) -> tuple[str, str]:
        """Return the headline and the text that compare `row` with `baseline`."""
        name, baseline = format_strategy(row.strategy), format_strategy(baseline)
        unit, savings = self.cost_units[self.main_cost], self._get_main_savings(row)
        level = f"{format_metric(self.metric or '')} {format_level(row)}"
        initial_size = max(
            getattr(r[0], self.main_cost) for r in self.get_evaluated_rounds(row.strategy).values()
        )
        if math.isnan(savings.saved):
            return _NO_RESULT, f"Neither {name} nor {baseline} reached {level}; run more rounds."
        if savings.saved == 0 and savings.needed <= initial_size:
            return _NO_RESULT, f"The initial set alone reached {level}; use a smaller one."
        if math.isinf(savings.saved) or (savings.at_least and savings.saved <= 0):
            better, worse = (name, baseline) if savings.at_least else (baseline, name)
            headline = _NO_RESULT if savings.at_least else f"{name} saved no labels over {baseline}"
            return headline, f"Only {better} reached {level}; {worse} did not in its rounds."
        text = "It" if savings.seeds == 1 else f"Averaged over {savings.seeds} seeds, it"
        needed = format_count(savings.needed, unit.removesuffix("s"))
        text += f" reached {level} with {needed}; {baseline} "
        text += "did not reach it with" if savings.at_least else "needed"
        text += f" {savings.needed / savings.efficiency:,.0f}."
        is_significant = savings.low > 0 or savings.high < 0
        if (percent := format_percent(abs(savings.saved))) == "0%":
            return f"{name} and {baseline} needed about as many labelled {unit}", text
        amount = "at least " * (savings.at_least and is_significant) + percent
        amount += " fewer" if savings.saved > 0 else " more"
        headline = f"{name} needed {amount} labelled {unit} than {baseline}"
        if savings.seeds == 1:
            headline += ", in one run"
            text += " One seed gives no interval, and another may differ widely."
        elif not is_significant:
            headline += ", but that may be chance"
            text += " The 95% interval includes zero."
        if "boxes" in self.cost_units:
            if savings.saved > 0 > round(row.boxes.saved, 2) > -math.inf:
                text += f" Counted in boxes, it cost {format_percent(-row.boxes.saved)} more."
            elif savings.low > 0 and not row.boxes.low > 0:
                text += " Counted in boxes, the saving may be chance."
        for other in self.extra_savings:
            _, saved, interval = self._get_main_savings(other).format_cells()
            if saved and (other.strategy, other.level) == (row.strategy, row.level):
                text += f" Against {format_strategy(other.baseline or '')}, it saved {saved}"
                text += f" (95%: {interval})." if interval else "."
        if (count := self._candidate_count) > 1:
            text += f" It is the best of {count} strategies, so the estimate is biased upward."
        return headline, text
