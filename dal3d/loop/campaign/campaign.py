"""The steps of a campaign's round, and changes of its frames' states. Each one is atomic."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from dal3d.common.paths import PathLike, check_empty_directory
from dal3d.data.frame_sequence import FrameSequence
from dal3d.data.labelling import read_return
from dal3d.learners import Model
from dal3d.loop.campaign.batches import staging
from dal3d.loop.campaign.batches.export import export_batch
from dal3d.loop.campaign.curve import MAX_EVALUATED_MODELS
from dal3d.loop.campaign.dataset_export import export_dataset
from dal3d.loop.campaign.editor import LABELS_LOCK, PICKING_LOCK, CampaignEditor
from dal3d.loop.campaign.file_scorer import PredictionSource, open_file_scorer
from dal3d.loop.campaign.outside_rounds import record_round
from dal3d.loop.campaign.propagated import record_propagated_labels
from dal3d.loop.campaign.reader import ExportedBatch
from dal3d.loop.campaign.round_runner import DeviceSpec, RoundRunner
from dal3d.loop.campaign.status import CampaignStatus, compute_status
from dal3d.loop.campaign.updates.importer import ImportSummary, LabelImporter
from dal3d.loop.campaign.updates.point_merge import MergeMode
from dal3d.loop.campaign.updates.state_changes import StateEditor
from dal3d.loop.campaign.updates.update import LabelUpdate
from dal3d.loop.config import CostUnit, validate_counts
from dal3d.loop.data_source import validate_outside_data
from dal3d.loop.scorers import Scorer, Trainer
from dal3d.loop.storage.schema import RoundRecord
from dal3d.scoring import Scores


class Campaign(CampaignEditor):
    """Opens the campaign in the directory `folder` for writing; `Campaign.start` creates one."""

    def train(self, *, device: DeviceSpec = None, progress: bool = False) -> RoundRecord | None:
        """Train a round on `device` if there are new labels, and update the learning curve."""
        with self._lock(PICKING_LOCK):
            return RoundRunner(self, self.store, device, progress).train_round()

    def evaluate(
        self,
        predictions: PredictionSource | Scorer | None = None,
        metrics: Mapping[str, Any] | None = None,
        *,
        round_number: int | None = None,
    ) -> RoundRecord:
        """Add an outside model to the learning curve, and return its round.

        predictions: its prediction files for the held-out frames, or the model itself.
        metrics: its metrics from another evaluation, by name.
        round_number: the round to update. By default that is the round of the same model, or the
            last one if its labels are the same; otherwise a round is added.
        """
        with self._lock(PICKING_LOCK):
            runner = RoundRunner(self, self.store)
            if round_number is None and runner.has_checkpoints():
                raise ValueError(
                    "the campaign's curve is that of its learner; an outside model's requires a "
                    "campaign that was started with learner 'none'"
                )
            if isinstance(predictions, Scorer):
                scorer: Scorer | None = predictions
            else:
                scorer = open_file_scorer(self.config, runner.frames, None, predictions)
            record = record_round(self, self.store, runner.frames, scorer, metrics, round_number)
            if record is None:
                raise ValueError(
                    "expected metrics, or predictions for the held-out frames, got neither; "
                    "`dal3d campaign status` lists the test drives"
                )
            runner.update_curve()
            return self.get_rounds()[record.number]

    def next_batch(
        self,
        budget: int | None = None,
        out: PathLike | None = None,
        *,
        cost: CostUnit | None = None,
        clip_frames: int | None = None,
        test_frames: int | None = None,
        models: Sequence[Model | PathLike | nn.Module] | Scorer = (),
        trainer: Trainer | None = None,
        scores: Scores | PathLike | None = None,
        predictions: PredictionSource | None = None,
        frames: Iterable[str] | None = None,
        train: bool = True,
        prelabels: bool = True,
        device: DeviceSpec = None,
        progress: bool = False,
    ) -> ExportedBatch:
        """Pick frames or regions for `budget`, and export them to the directory `out`.

        If the last export was interrupted, this finishes it and picks nothing new.

        cost: the unit of `budget`; by default "frames", or "points" for regions.
        clip_frames: overrides the campaign's clip length; 1 picks single frames.
        test_frames: send this many test frames beyond `budget`, instead of a share of it.
        models: what picks and pre-labels instead of the campaign's own model: a `Scorer`, or a
            list of models, checkpoints or modules that take a frame's points.
        trainer: fits such a `Scorer` on the training set.
        scores: saved scores to pick by, under the campaign's frame ids.
        predictions: a detector's files, which give pre-labels, the curve and by default the scores.
            With `scores` or `frames`, it may be a dict of `Boxes` by id.
        frames: the frame or region ids to pick, best first. Without `budget`, all are picked.
        train: whether to train first, if there are new labels and none of the above.
        prelabels: whether to export the model's predictions with the scans.
        """
        if budget is None and (frames is None or cost not in (None, "frames", "regions")):
            raise ValueError("budget is required, unless frames lists the picks")
        validate_counts(budget=budget, test_frames=test_frames or None)
        if sum(map(bool, (models, trainer, scores is not None or predictions is not None))) > 1:
            raise ValueError("pass only one of models, trainer, and scores or predictions")
        if scores is not None and frames is not None:
            raise ValueError("pass scores or frames, not both")
        store = self.store
        with self._lock(PICKING_LOCK):
            batches = self.get_exported_batches()
            if staging_path := staging.find_unpublished_batch(self):
                destination = self._resolve_destination(out or batches[-1].folder)
                return staging.publish_batch(self, store, staging_path, destination)
            default_directory = self.directory / "batches" / f"{len(batches) + 1:03}"
            destination = self._resolve_destination(out or default_directory)
            listed_ids = None if frames is None else self.resolve_frame_ids(frames)
            config = self.config.with_listed_units(listed_ids or ())
            if budget is None and config.region_size:
                cost = cost or "regions"
            loop_config = config.to_loop_config(cost, clip_frames)
            runner = RoundRunner(self, store, device, progress, loop_config)
            file_scorer = open_file_scorer(self.config, runner.frames, scores, predictions)
            model = file_scorer or runner.load_models(models)
            if not (is_resumed := bool(self.get_unexported_picks())):
                runner.prepare_batch(destination)
            if trainer and (training_set := self.training_set()):
                self._record_export_event(self.get_last_event(), lambda: training_set)
                model = trainer.fit(training_set)
            if not is_resumed:
                if isinstance(model, Scorer) and not runner.has_checkpoints():
                    record_round(self, store, runner.frames, model)
                if train and not model and listed_ids is None:
                    runner.train_round(MAX_EVALUATED_MODELS)
                elif self.get_prediction_keys():
                    runner.update_curve()
                runner.pick_batch(destination, budget, test_frames, model, listed_ids)
            labeller = runner.choose_labeller(model) if prelabels else None
            return export_batch(self, store, destination, runner.frames, labeller, progress)

    def import_labels(
        self,
        path: PathLike,
        *,
        accept_untouched: bool = False,
        accept: Iterable[str] = (),
        earlier: bool = False,
        overwrite: bool = False,
        merge: bool = False,
        renames: Mapping[str, str] | None = None,
    ) -> ImportSummary:
        """Import the labels of any batches from the tool's directory or zip file at `path`.

        accept_untouched: confirm that annotators checked all pending frames and regions.
        accept: confirm that they checked these frames or regions.
        earlier: accept labels that were replaced or rejected before.
        overwrite: let each point label file replace its earlier returns, instead of merging.
        merge: take each as a separate copy, even a known one: it reverts and erases no label.
        renames: maps a box's class name to a campaign class, such as {"Bus": "Truck"}.
        """
        if merge and (overwrite or earlier):
            raise ValueError("merge cannot be combined with overwrite or earlier")
        mode: MergeMode = "overwrite" if overwrite else "merge" if merge else None
        with self._lock(LABELS_LOCK), LabelUpdate(self.store, self.load_history()) as update:
            if not (manifests := self.get_manifests()):
                raise ValueError(f"{self.directory} has sent no batch yet, so it expects no labels")
            imported = [
                replace(item, entry=self.attach_sent_labels(item.entry))
                for item in read_return(Path(path).expanduser(), manifests, renames)
            ]
            accepted_ids = set(self.resolve_frame_ids(accept))
            returned_ids = (i for item in imported for i in (item.id, *item.entry.regions))
            if missing := accepted_ids.difference(returned_ids):
                raise ValueError(f"{path}: has no labels to accept for the frame {min(missing)!r}")
            batches = zip(manifests, self.get_pending_ids().values(), strict=True)
            confirmed_ids = {batch.name: set(ids) for batch, ids in batches if accept_untouched}
            importer = LabelImporter(update, earlier)
            importer.add_from_tool(imported, accepted_ids, confirmed_ids, mode)
            summary = importer.summarise()
            update.commit(self.config.seed)
        return summary

    def release(self, frames: Iterable[str]) -> list[str]:
        """Return the sent or rejected ones among `frames` to the pool, and return their ids.

        Here and in `reject` and `restore`, an id may be a region's, and a frame includes its own.
        """
        with self._edit_states() as editor:
            return editor.release(self.resolve_frame_ids(frames))

    def reject(self, frames: Iterable[str]) -> list[str]:
        """Exclude `frames` from picking, training and testing, and return the ids that changed."""
        with self._edit_states() as editor:
            return editor.reject(self.resolve_frame_ids(frames))

    def restore(self, frames: Iterable[str]) -> list[str]:
        """Restore the last labels of rejected `frames`, and return the ids that had any."""
        with self._edit_states() as editor:
            return editor.restore(self.resolve_frame_ids(frames))

    def export(
        self,
        out: PathLike,
        *,
        layout: str | None = None,
        unlabelled: bool = False,
        progress: bool = False,
    ) -> dict[str, int]:
        """Write all labelled frames to the new directory `out`, and return the count per use.

        The uses are "train", "test", "unused" (the gap between them, and partly labelled held-out
        frames), "unlabelled", and "propagated" for the frames that have propagated labels alone.

        layout: "openpcdet" or "kitti" for boxes; by default the former around an outside model.
        unlabelled: whether to write the other frames too, for that model to predict on.
        """
        last_event, destination = self.get_last_event(), self._resolve_destination(out)
        get_training_set = cache(self.training_set)
        counts = export_dataset(self, get_training_set, destination, layout, unlabelled, progress)
        self._record_export_event(last_event, get_training_set)
        return counts

    def status(self) -> CampaignStatus:
        return compute_status(self)

    @contextmanager
    def _edit_states(self) -> Iterator[StateEditor]:
        store = self.store
        with (
            self._lock(LABELS_LOCK),
            store.transaction(),
            LabelUpdate(store, self.load_history()) as update,
        ):
            yield StateEditor(self, update)
            update.commit(self.config.seed)

    def _record_export_event(
        self, last_event: int, get_training_set: Callable[[], FrameSequence]
    ) -> None:
        """Note that the next outside model trains on the labels up to `last_event`."""
        self.store.set_note("export", last_event)
        record_propagated_labels(self, self.store, get_training_set)

    def _resolve_destination(self, path: PathLike) -> Path:
        destination = check_empty_directory(path)
        for source in self.get_sources():
            if data_directory := source.find_directory(self.directory):
                validate_outside_data(destination, data_directory)
        return destination
