"""A campaign as a report source. Its summary states what to label next."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from dal3d.common.formatting import format_count
from dal3d.data.frame_sequence import FrameSequence
from dal3d.data.simulation.output_directory import SIMULATION_FILENAME
from dal3d.loop import MetricConfig, Results, flatten_metrics
from dal3d.loop.campaign import CampaignView, compute_status
from dal3d.report.document import ReportSummary
from dal3d.report.formatting import format_metric
from dal3d.report.sources.base import ReportSource, cache_result


class CampaignSource(ReportSource):
    """Presents the campaign's single run as one strategy with one seed."""

    def __init__(self, results: Results, device: torch.device, view: CampaignView) -> None:
        super().__init__(results, device)
        self._view, self._status = view, compute_status(view)
        self.run, self.strategy, rounds = view.run, view.run.name, view.get_rounds()
        self.runs_by_strategy = {self.strategy: [self.run]}
        merged = {name: value for record in rounds for name, value in record.metrics.items()}
        self.metric = MetricConfig().resolve_name(merged) if merged else None
        results.measure = MetricConfig(metric=self.metric)
        # An outside model's round may have other metrics than the curve's.
        self.rounds_by_run = {
            self.run.number: [
                record
                if self.metric in flatten_metrics(record.metrics)
                else replace(record, metrics={})
                for record in rounds
            ]
        }

    @cache_result
    def open_frames(self) -> FrameSequence:
        return self._view.open_frames()

    def open_labelled_frames(self, ids: Sequence[str]) -> FrameSequence:
        return self._view.labelled(ids, self.open_frames())

    @cached_property
    def has_pending_picks(self) -> bool:
        return "sent" in self.unit_states.values()

    @cached_property
    def cost_units(self) -> dict[str, str]:
        rounds = self.rounds_by_run[self.run.number]
        if any(r.regions for r in rounds) and all(r.points is not None for r in rounds):
            return {"points": "points"}
        return super().cost_units

    @property
    def is_simulated(self) -> bool:
        return any(
            (ancestor / SIMULATION_FILENAME).is_file()
            for source in self._view.get_sources()
            if (directory := source.find_directory(self._view.directory))
            for ancestor in (directory, *directory.parents)
        )

    @property
    def strategy_scoring_options(self) -> Mapping[str, Any]:
        return self._view.config.strategy.scoring

    def get_display_number(self, batch_number: int) -> int:
        return self._export_numbers.get(batch_number, len(self._export_numbers) + 1)

    @cached_property
    def _export_numbers(self) -> dict[int, int]:
        return {batch.picked: batch.number for batch in self._view.get_exported_batches()}

    def build_summary(self) -> ReportSummary:
        status, counts, sentences = self._status, self._status.counts, []
        pending = {"region": status.region_counts["sent"], "frame": counts["sent"]}
        if any(pending.values()):
            sizes = (format_count(count, unit) for unit, count in pending.items() if count)
            headline = f"Label {' and '.join(sizes)} next"
            picks = self.get_current_picks() if self.has_pending_picks else []
            headline += f", starting with {picks[0].frame_id}" if picks else ""
            if test_count := sum(pending.values()) - len(picks):
                test_frames = format_count(test_count, "test frame")
                sentences.append(f"That includes {test_frames} for the learning curve.")
        elif counts["pool"]:
            headline = "No labels are pending: request the next batch"
        else:
            headline = "No unlabelled frames remain"
        sentences.append(
            "A campaign has no random baseline, so it cannot measure the labels saved; a study can."
        )
        sentences += ["The curve does not include the latest labels yet."] * status.behind
        sentences += ["The newest test frames are not evaluated yet."] * bool(
            status.deferred_test_frames
        )
        sentences += ["The data is simulated."] * self.is_simulated
        box_count = sum(cost.boxes for cost in status.costs.values())
        rejected = f"; {counts['rejected']:,} rejected" * bool(counts["rejected"])
        statistics = [
            (f"{counts['labelled']:,}", "labelled"),
            (f"{box_count:,}", "boxes so far"),
            (f"{sum(pending.values()):,}", "awaiting annotation"),
            (f"{counts['pool']:,}", f"in the pool{rejected}"),
        ]
        if any(status.region_counts.values()):
            point_count = sum(cost.points or 0 for cost in status.costs.values())
            statistics[:2] = [
                (f"{status.region_counts['labelled']:,}", "regions labelled"),
                (f"{point_count:,}", "points so far"),
            ]
        if status.propagated:
            statistics.append((f"{status.propagated.points:,}", "points with propagated labels"))
        if self.metric and (rounds_by_seed := self.get_evaluated_rounds(self.strategy)):
            with self.omit_on_error("The last model's metric"):
                value = self.results.measure.get_value(rounds_by_seed[self.run.seed][-1].metrics)
                test_frames = format_count(status.test_frames, "test frame")
                label = f"{format_metric(self.metric)} on {test_frames}"
                if self.metric in status.user_metric_names:
                    label = f"{self.metric}, from your own evaluation"
                statistics.append((f"{value:.3f}", label))
            if not status.whole_drives:
                sentences.append(
                    "The test frames share a drive with the pool, so the curve is optimistic."
                )
        return ReportSummary(headline, " ".join(sentences), statistics)
