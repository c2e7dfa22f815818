"""The steps of a campaign's round that need the scans: train, evaluate and pick."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dal3d import ops
from dal3d.data.labelling import ClassNames
from dal3d.learners import Model, choose_device, load_checkpoint
from dal3d.loop.campaign.batches import staging
from dal3d.loop.campaign.batches.budget import split_budget
from dal3d.loop.campaign.batches.export import sample_test_ids
from dal3d.loop.campaign.config import map_prelabel_classes, validate_learner_kind
from dal3d.loop.campaign.curve import update_curve
from dal3d.loop.campaign.oracle import HumanOracle
from dal3d.loop.campaign.propagated import record_propagated_labels
from dal3d.loop.campaign.reader import CampaignView
from dal3d.loop.config import LoopConfig
from dal3d.loop.loop import Loop
from dal3d.loop.scorers import ModuleScorer, Scorer
from dal3d.loop.splits import TEST_FRACTION
from dal3d.loop.storage.schema import RoundRecord
from dal3d.loop.storage.writer import Store
from dal3d.loop.units import get_frame_id

type DeviceSpec = str | torch.device | None

_COST_SAMPLE_SIZE = 8


class RoundRunner:
    """Runs the `Loop` of the campaign `view`, and writes to `store`. The caller holds the lock."""

    def __init__(
        self,
        view: CampaignView,
        store: Store,
        device: DeviceSpec = None,
        progress: bool = False,
        loop_config: LoopConfig | None = None,
    ) -> None:
        self._view, self._store, self._device = view, store, device
        self.frames = view.open_frames()
        config = loop_config or view.config.to_loop_config()
        oracle = HumanOracle(partial(view.labelled, frames=self.frames))
        # The test set changes between rounds, so `update_curve` evaluates them.
        options: dict[str, Any] = {"measure_on": None, "device": device, "progress": progress}
        self._loop = Loop(store, view.run, config, self.frames, oracle, **options)

    def has_checkpoints(self) -> bool:
        return any(record.models for record in self._store.rounds(self._view.run))

    def train_round(self, max_models: int | None = None) -> RoundRecord | None:
        """Train a round if there are new labels and a learner, and update the learning curve.

        `max_models` is as in `update_curve`.
        """
        config, history, new_round = self._view.config, self._view.load_history().events, None
        # A detector cannot be trained on empty frames alone.
        has_labels = config.labels == "points" or any(
            history[i][-1].boxes for i in self._loop.get_frame_ids("labelled")
        )
        if has_labels and config.has_learner:
            try:
                new_round = self._loop.learn()
            except ValueError as error:
                error.add_note(
                    "(`dal3d campaign set` changes a setting, and `next --no-train` picks a "
                    "batch without training.)"
                )
                raise
        record_propagated_labels(self._view, self._store, self._loop.get_training_frames)
        self.update_curve(max_models)
        return new_round

    def update_curve(self, max_models: int | None = None) -> None:
        device, restore_models = choose_device(self._device), self._loop.restore_models
        update_curve(self._view, self._store, self.frames, device, restore_models, max_models)

    def load_models(self, models: Sequence[Any] | Scorer) -> list[Model] | Scorer:
        """Load and validate the argument `models` of `Campaign.next_batch`."""
        if isinstance(models, Scorer):
            return models
        if not isinstance(models, list | tuple):
            raise TypeError(
                f"models must be a list of models or checkpoints, or a Scorer, got {models!r}"
            )
        if models and all(isinstance(model, nn.Module) for model in models):
            return ModuleScorer(models if len(models) > 1 else models[0])
        loaded = [m if isinstance(m, Model) else load_checkpoint(m, self._device) for m in models]
        config = self._view.config
        for model in loaded:
            validate_learner_kind(model.learner, config.tool)
            map_prelabel_classes(model.learner, ClassNames(config.class_names), config.labels)
        return loaded

    def prepare_batch(self, destination: Path) -> None:
        """Raise, before any training, if the pool is empty or `destination` is not writable."""
        if not self._loop.get_frame_ids("pool"):
            raise ValueError(
                "the pool is empty; add drives, or release frames that will not be labelled"
            )
        staging.begin_staging(self._view, self._store, destination, 0)

    def pick_batch(
        self,
        destination: Path,
        budget: int | None,
        test_count: int | None,
        model: list[Model] | Scorer,
        listed_ids: list[str] | None,
    ) -> None:
        """Record picks for `budget`, by `listed_ids` or `model`, to export to `destination`.

        The batch gets `test_count` test frames; by default those that a share of `budget` buys.
        """
        loop, test_ids = self._loop, sample_test_ids(self._view, self.frames)
        query, mean_boxes = loop.config.query, loop.compute_mean_boxes()
        if query.cost == "boxes" and not (model or mean_boxes or self.has_checkpoints()):
            raise ValueError(
                "cost='boxes' requires a model, but the campaign has 0 trained rounds; "
                "pass cost='frames'"
            )
        test_cost = self._estimate_frame_cost(test_ids[:_COST_SAMPLE_SIZE], mean_boxes)
        if budget is None:
            pool_ids = set(loop.get_frame_ids("pool"))
            budget = sum(get_frame_id(unit_id) in pool_ids for unit_id in listed_ids or ())
            default_count = round(budget * TEST_FRACTION / (1 - TEST_FRACTION) / (test_cost or 1))
            test_count = default_count if test_count is None else test_count
        elif test_count is None:
            test_count, budget = split_budget(budget, query, test_cost, len(test_ids))
        staging.begin_staging(self._view, self._store, destination, min(test_count, len(test_ids)))
        if not loop.ask(budget, model, listed_ids):
            unit = f"clip of up to {query.clip_frames} frames" if query.clip_frames else "frame"
            unit = "region" if query.region_size else unit
            condition = "can be scored" if listed_ids is None else "is listed"
            raise ValueError(f"no {unit} of the pool {condition} and fits {budget} {query.cost}")

    def _estimate_frame_cost(self, ids: list[str], mean_boxes: float | None) -> float | None:
        """Return the cost of labelling a whole frame like `ids`; None if it is unknown."""
        query = self._loop.config.query
        if query.region_size is None:
            return mean_boxes if query.cost == "boxes" else 1
        costs = [
            len(
                points
                if query.cost == "points"
                else ops.find_regions(points, query.region_size).cell
            )
            for points in (frame.points for frame in self.frames.subset(ids))
        ]
        return sum(costs) / len(costs) if costs else None

    def choose_labeller(self, model: list[Model] | Scorer) -> Model | Scorer | None:
        """Return what predicts the pre-labels: `model`, or else the last round's checkpoint."""
        if not model and self.has_checkpoints():
            model = self._loop.load_models(self._store.rounds(self._view.run)[-1])
        return model if isinstance(model, Scorer) else next(iter(model), None)
