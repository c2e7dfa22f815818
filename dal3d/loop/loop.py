"""The active learning loop (thesis algorithms 1 to 3), shared by studies and campaigns."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dal3d.data import Frame
from dal3d.data.frame_sequence import as_frame_sequence
from dal3d.learners import Model, choose_device
from dal3d.loop.config import LoopConfig, StopConfig, Strategy
from dal3d.loop.evaluation import evaluate_checkpoint
from dal3d.loop.frame_states import FrameStateTracker
from dal3d.loop.model_cache import ModelCache
from dal3d.loop.oracle import FrameState, LabelStatus, Oracle
from dal3d.loop.query.balanced_start import pick_balanced
from dal3d.loop.query.frame_summaries import FrameSummaries
from dal3d.loop.query.frames import PoolQuery
from dal3d.loop.query.regions import RegionQuery
from dal3d.loop.scorers import CheckpointScorer, Scorer
from dal3d.loop.seeds import derive_seed
from dal3d.loop.storage.schema import BatchRecord, RoundRecord, RunRecord
from dal3d.loop.storage.score_sample import subsample_scores
from dal3d.loop.storage.writer import Store
from dal3d.loop.stored_settings import is_version_1
from dal3d.loop.training_set import TrainingSet
from dal3d.loop.units import get_frame_id, group_by_frame, sort_unit_ids
from dal3d.selection import Pick


class Loop:
    """One run: `ask` for a batch, `collect` its labels, and `learn` from them.

    Each step reads only `store` and ends with one transaction, so a new `Loop` resumes a killed
    `run`. The labels of `frames` are hidden; only `oracle` provides labels. Each round is evaluated
    on the held-out part `measure_on`, or not at all if that is None.
    """

    def __init__(
        self,
        store: Store,
        run: RunRecord,
        config: LoopConfig,
        frames: Iterable[Frame],
        oracle: Oracle,
        *,
        measure_on: str | None = "test",
        device: str | torch.device | None = None,
        progress: bool = False,
    ) -> None:
        self.store, self.run, self.config, self.oracle = store, run, config, oracle
        self._frames = as_frame_sequence(frames).without_labels()
        self._device, self._progress = choose_device(device), progress
        self._tracker = FrameStateTracker(store, run)
        self._training_set: tuple[object, TrainingSet] | None = None
        held_out = store.get_held_out(run.seed)
        self._evaluation_ids = [i for i, part in held_out.items() if part == measure_on]
        self._indices = {
            frame_id: index
            for index, frame_id in enumerate(store.get_frame_drives())
            if frame_id not in held_out
        }

    def get_frame_ids(self, state: FrameState) -> list[str]:
        """Return the ids of the whole frames in `state`, in data set order.

        The pool includes partly labelled frames, and omits frames with no scan.
        """
        self._tracker.apply_new_events()
        statuses = self._tracker.statuses
        if state == "pool":
            available = set(self._frames.ids)
            available -= {i for i, status in statuses.items() if status.state != "pool"}
            return list(filter(available.__contains__, self._indices))
        ids = (i for i, status in statuses.items() if status.state == state and i in self._indices)
        return sorted(ids, key=self._indices.__getitem__)

    def get_unit_ids(self, state: FrameState) -> list[str]:
        """Return the ids of the frames and regions in `state`, in data set order.

        The regions of a rejected frame are omitted, and the pool is given as frames.
        """
        if state == "pool":
            return self.get_frame_ids(state)
        self._tracker.apply_new_events()
        statuses = self._tracker.statuses
        excluded_ids = set(self.get_frame_ids("rejected") if state != "rejected" else ())
        ids = sort_unit_ids((i for i in statuses if statuses[i].state == state), self._indices)
        return [i for i in ids if get_frame_id(i) not in excluded_ids] if excluded_ids else ids

    def get_training_frames(self) -> Sequence[Frame]:
        """Return the labelled frames, and with `propagate` their neighbours, for training."""
        return self._get_training_set(self.get_unit_ids("labelled")).frames

    def ask(
        self,
        budget: int | None = None,
        models: Sequence[Model] | Scorer = (),
        listed_ids: Sequence[str] | None = None,
    ) -> list[Pick]:
        """Pick a batch and record it as sent; return a pick per frame or region, if any fits.

        `budget` is in the query's cost unit, and `models` replace the last round's. With no model
        at all, this picks as for the initial set. `listed_ids` replace the strategy.
        """
        with self._lock_run():
            rounds = self.store.rounds(self.run)
            last_round = rounds[-1] if rounds else None
            batch_number = len(self.store.get_batches(self.run))
            if not (pool_ids := self.get_frame_ids("pool")):
                return []
            # Each batch has its own dropout masks and draws, the same for all strategies.
            seed = derive_seed(self.run.seed, "batch", batch_number)
            query, strategy, scores = self._make_query(pool_ids, seed), self._get_strategy(), None
            if listed_ids is not None:
                budget = len(listed_ids) if budget is None else budget
                picks = query.pick_listed(budget, listed_ids)
            elif not (models or (last_round and (last_round.models or not strategy.needs_model))):
                picks = self._pick_initial_set(query, budget)
                budget = len(picks)
            else:
                budget = self._get_budget(batch_number, last_round) if budget is None else budget
                if strategy.needs_model and last_round and not models:
                    models = self.load_models(last_round)
                scorer = models if isinstance(models, Scorer) else None
                if models and not isinstance(models, Scorer):
                    scorer = CheckpointScorer(models)
                picks, scores = query.pick_by_strategy(budget, strategy, scorer)
            picks = [
                replace(pick, id=unit_id, cost=pick.cost / len(pick.unit.member_ids))
                for pick in picks
                for unit_id in pick.unit.member_ids
            ]
            if picks and scores is not None:
                path = self.store.get_scores_path(self.run, batch_number)
                subsample_scores(scores, picks, seed).save(path)
            round_number = last_round.number if last_round else None
            batch = BatchRecord(batch_number, round_number, budget, len(scores or ()))
            with self.store.transaction():
                self._tracker.apply_new_events()  # Another process may have imported labels.
                picks = [p for p in picks if self._is_in_pool(str(p.id))]
                if picks:
                    self.store.add_batch(self.run, batch, picks)
            return picks

    def record(self, statuses: Mapping[str, LabelStatus]) -> dict[str, LabelStatus]:
        """Store `statuses` atomically, for units in any state, and return those that are new."""
        for frame_id in group_by_frame(statuses):
            if frame_id not in self._indices:
                raise ValueError(f"{frame_id!r} is not a frame of this run, or is held out")
        return self._tracker.record(statuses)

    def collect(self) -> dict[str, LabelStatus]:
        """Record the oracle's answers for the sent frames and regions."""
        sent_ids = self.get_unit_ids("sent")
        return self.record(self.oracle.answers(sent_ids)) if sent_ids else {}

    def learn(self) -> RoundRecord | None:
        """Train and evaluate a new round, or return None if the training set is the last one's."""
        with self._lock_run():
            rounds, tracker = self.store.rounds(self.run), self._tracker
            labels = {i: tracker.get_status(i) for i in self.get_unit_ids("labelled")}
            seen = rounds[-1].seen if rounds else -1
            has_same_labels = seen >= tracker.last_label_event
            # A rejected frame receives no propagated labels.
            has_same_targets = seen >= tracker.last_rejection_event * self.config.query.propagate
            if not labels or (
                has_same_labels and has_same_targets and self.restore_models(rounds[-1])
            ):
                return None
            parent_keys = self._restore_parent_keys(len(rounds))
            members, cache = range(self.config.strategy.members), self._make_model_cache(labels)
            keys = [
                cache.ensure_trained(member, key)
                for member, key in itertools.zip_longest(members, parent_keys[: len(members)])
            ]
            if has_same_labels and tuple(keys) == rounds[-1].models:  # It had received none.
                self.store.set_round(self.run, replace(rounds[-1], seen=tracker.last_event))
                return None
            new_round = self._evaluate_round(len(rounds), labels, keys, tracker.last_event)
            self.store.set_round(self.run, new_round)
            return new_round

    def restore_models(self, record: RoundRecord) -> bool:
        """Train the deleted checkpoints of the round `record` again; return whether all exist.

        That is impossible once the round's labels or the learner's settings have changed.
        """
        paths = list(map(self.store.get_model_path, record.models))
        if all(map(Path.is_file, paths)):
            return bool(paths)
        self._tracker.apply_new_events()
        ids = self.store.get_training_ids(self.run, record)
        cache = self._make_model_cache({i: self._tracker.get_status(i) for i in ids})
        parent_keys = self._restore_parent_keys(record.number) or [None] * len(paths)
        for member, (key, parent_key) in enumerate(zip(record.models, parent_keys, strict=True)):
            if cache.compute_key(member, parent_key) != key:
                return False
            cache.ensure_trained(member, parent_key)
        return True

    def load_models(self, record: RoundRecord) -> list[Model]:
        """Load the models of the round `record`, restoring any that were deleted."""
        self.restore_models(record)
        return self.store.models(record.models, self._device)

    def compute_mean_boxes(self) -> float | None:
        """Return the mean number of boxes in a labelled frame; None if there is no box."""
        counts = [self._tracker.get_status(i).boxes for i in self.get_frame_ids("labelled")]
        return sum(counts) / len(counts) if any(counts) else None

    def train_full_model(self) -> RoundRecord:
        """Train and evaluate on the entire pool, which the oracle must be able to label."""
        with self._lock_run():
            labels = self.oracle.answers(list(self._indices))
            key = self._make_model_cache(labels).ensure_trained()
            return self._evaluate_round(-1, labels, [key], 0)

    def run_until(
        self,
        stop: StopConfig,
        is_target_reached: Callable[[RoundRecord], bool] = lambda _: False,
        on_round: Callable[[RoundRecord], None] = lambda _: None,
    ) -> str:
        """Run rounds until `stop` is met, calling `on_round` with each new one.

        `is_target_reached` tests a round against `stop.target`. Returns the reason for stopping:
        "rounds", "budget", "target", "pool" (it is empty) or "waiting" (for labels).
        """
        with self._lock_run():
            while True:
                self.collect()
                if self.get_unit_ids("sent"):
                    return "waiting"
                if new_round := self.learn():
                    on_round(new_round)
                if rounds := self.store.rounds(self.run):
                    last_round = rounds[-1]
                    if any(map(is_target_reached, rounds)):
                        return "target"
                    if stop.rounds is not None and last_round.number >= stop.rounds:
                        return "rounds"
                    if stop.budget:
                        budget = self._get_budget(len(self.store.get_batches(self.run)), last_round)
                        if last_round.get_cost(self.config.query.cost) + budget > stop.budget:
                            return "budget"
                if not self.ask():
                    return "pool"

    def _lock_run(self) -> AbstractContextManager[None]:
        return self.store.lock_seed(self.run.seed)

    def _is_in_pool(self, unit_id: str) -> bool:
        ids = unit_id, get_frame_id(unit_id)
        return all(self._tracker.get_status(i).state == "pool" for i in ids)

    def _get_training_set(self, unit_ids: list[str]) -> TrainingSet:
        """Return the training set of `unit_ids`. The last is kept, since propagation is slow."""
        key = self._tracker.last_event, unit_ids
        if self._training_set and self._training_set[0] == key:
            return self._training_set[1]
        target_ids = []
        if self.config.query.propagate:
            rejected_ids = set(self.get_frame_ids("rejected"))
            available_ids = set(self._frames.ids) - rejected_ids
            target_ids = [i for i in self._indices if i in available_ids]
        training_set = TrainingSet(self.oracle, unit_ids, self._frames.subset(target_ids))
        self._training_set = key, training_set
        return training_set

    def _make_model_cache(self, labels: Mapping[str, LabelStatus]) -> ModelCache:
        training_set = self._get_training_set(list(labels))
        options = self._device, self._progress
        return ModelCache(self.store, self.config, self.run.seed, labels, training_set, *options)

    def _get_budget(self, batch_number: int, last_round: RoundRecord | None) -> int:
        query = self.config.query
        labelled_cost = last_round.get_cost(query.cost) if last_round and query.growth else 0
        return query.get_budget(batch_number, labelled_cost)

    def _evaluate_round(
        self, number: int, labels: Mapping[str, LabelStatus], keys: list[str], last_event: int
    ) -> RoundRecord:
        ids = self._evaluation_ids
        metrics = evaluate_checkpoint(
            self.store, keys[0], ids, lambda _: self.oracle.labelled(ids), self._device
        )
        return RoundRecord.from_labels(number, labels, metrics, keys, last_event)

    def _restore_parent_keys(self, round_number: int) -> Sequence[str | None]:
        """Return the keys of the models that round `round_number` fine-tunes, if any."""
        if not (round_number and self.config.query.incremental):
            return ()
        self.restore_models(parent := self.store.rounds(self.run)[round_number - 1])
        return parent.models

    def _get_strategy(self) -> Strategy:
        """Return the strategy with the run's defaults. Version 1 summed variance over all ROIs."""
        settings = self.run.settings
        strategy = self.config.strategy.with_stored_defaults(settings)
        if is_version_1(settings) and "total_variance" in str(strategy.scoring.get("score")):
            return replace(strategy, scoring={"variance_over": "all", **strategy.scoring})
        return strategy

    def _make_query(self, pool_ids: list[str], seed: int) -> PoolQuery:
        fields: dict[str, Any] = {
            "config": self.config.query,
            "frames": self._frames,
            "pool_ids": pool_ids,
            "mean_boxes": self.compute_mean_boxes() or 1,
            "seed": seed,
            "progress": self._progress,
        }
        get_ids = self.get_unit_ids if self.config.query.region_size else self.get_frame_ids
        available_ids = set(self._frames.ids)
        labelled_ids, sent_ids = (
            [i for i in get_ids(state) if get_frame_id(i) in available_ids]
            for state in ("labelled", "sent")
        )
        fields["acquired_ids"] = labelled_ids + sent_ids
        if self.config.query.region_size is None:
            return PoolQuery(**fields)
        labels = {unit_id: self._tracker.get_status(unit_id) for unit_id in labelled_ids}
        summaries = FrameSummaries(self.store, self.run, self._frames, self.oracle, labels)
        rejected_ids = self.get_unit_ids("rejected")
        return RegionQuery(rejected_ids=rejected_ids, summaries=summaries, **fields)

    def _pick_initial_set(self, query: PoolQuery, budget: int | None) -> list[Pick]:
        start = self.config.start
        if budget is None:
            if start.per_class:
                learner = self.config.get_learner()
                return pick_balanced(
                    query.pool_ids, start.per_class, learner, self.oracle, query.seed
                )
            if start.size is None:
                raise ValueError("the initial set has no size; set size or per_class")
            budget = start.size
            if query.config.region_size is None:
                query = replace(query, config=replace(query.config, cost="frames"))
        return query.pick_by_strategy(budget, Strategy(select=start.select), None)[0]
