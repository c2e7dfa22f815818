"""Creating a campaign, and changing its data and settings. Each operation is atomic."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from dal3d.common.paths import PathLike, normalise_path
from dal3d.data import Region
from dal3d.data.frame_sequence import FrameSequence
from dal3d.learners import Learner
from dal3d.loop.campaign import source_registration
from dal3d.loop.campaign.config import CampaignConfig, make_config
from dal3d.loop.campaign.labels.history import EventHistory
from dal3d.loop.campaign.reader import RUN_NAME, TEST_RUN_NAME, CampaignView
from dal3d.loop.campaign.updates.importer import ImportSummary, LabelImporter
from dal3d.loop.campaign.updates.update import LabelUpdate
from dal3d.loop.config import Strategy, validate_counts
from dal3d.loop.data_source import ScanDirectory, open_sources
from dal3d.loop.splits import exclude_copies, hold_out_drives
from dal3d.loop.storage.schema import EventRecord
from dal3d.loop.storage.writer import Store
from dal3d.loop.units import get_frame_id

# Separate locks let labels be imported while a batch is being picked.
PICKING_LOCK, LABELS_LOCK = "picking", "labels"


class CampaignEditor(CampaignView):
    """Opens the campaign in `folder` for writing. `Campaign` adds the steps of a round."""

    store: Store

    def __init__(self, folder: PathLike) -> None:
        super().__init__(folder)
        self.store.close()
        self.store = Store(folder)

    @classmethod
    def start(
        cls,
        folder: PathLike,
        data: PathLike,
        tool: str,
        learner: str | Learner | None = None,
        *,
        classes: Sequence[str] | None = None,
        strategy: str | Strategy | None = None,
        candidates: int | None = None,
        test_frames: int = 100,
        test_drives: Sequence[str] = (),
        labels: bool = True,
        clip_frames: int | None = None,
        region_size: float | None = None,
        propagate: bool = False,
        columns: int | None = None,
        topic: str | None = None,
        sweeps: int | None = None,
        label_map: PathLike | None = None,
        seed: int = 0,
    ) -> Self:
        """Create a campaign in the new or empty directory `folder`, on the scans in `data`.

        tool: the annotation tool's name.
        learner: the built-in or registered learner, or "none" for a model trained outside dal3d.
        classes: the classes to annotate; by default the data's own, or else (Semantic)KITTI's.
        candidates: score only this many frames, resampled for each batch.
        test_frames: the number of held-out frames to annotate for the learning curve; 0 for none.
        test_drives: the drives to hold out; by default they are drawn at random.
        labels: whether to import the labels that `data` has.
        clip_frames: pick clips of up to this many consecutive frames.
        region_size: pick ground-plane columns with sides of this many metres, instead of frames.
        propagate: also train on labels that are propagated to neighbouring scans, by their poses.
        columns, topic, sweeps, label_map: as for `open_dataset`, where the last is `classes`.
        """
        directory = Path(folder).expanduser().absolute()
        source = _make_source("", labels, columns, topic, sweeps, label_map).with_path(
            data, directory
        )
        frames = source.open_frames(Path(source.path))
        fields = {
            "candidates": candidates,
            "test_frames": test_frames,
            "seed": seed,
            "clip_frames": clip_frames,
            "region_size": region_size,
            "propagate": propagate,
        }
        config = make_config(tool, learner, classes, strategy, frames, **fields)
        if propagate:
            source_registration.validate_poses(frames)
        config = config.with_fitted_sensor(frames)
        loop_config, drives = config.to_loop_config(), {frame.id: frame.drive for frame in frames}
        source_registration.validate_learner_input(loop_config.learner, frames)
        with (
            Store(directory) as store,
            store.lock(LABELS_LOCK),
            LabelUpdate(store, EventHistory()) as update,
        ):
            if store.get_frame_drives():
                raise FileExistsError(f"{folder} holds results; choose a new or empty directory")
            if labels:
                LabelImporter(update).add_from_dataset(frames, config)
            labelled_ids = set(map(get_frame_id, update.statuses))
            partial_ids = labelled_ids - update.statuses.keys()
            held_out = hold_out_drives(
                drives, labelled_ids, test_drives, test_frames, seed, partial_ids
            )
            if held_out:
                exclude_copies(frames, [held_out])
            with store.transaction():
                store.set_note("campaign", asdict(config))
                source_registration.save_sources(store, [source.with_checksums(frames)])
                store.add_frames(frames)
                store.add_held_out(seed, held_out)
                store.add_run(RUN_NAME, seed, loop_config.to_settings())
                store.add_run(TEST_RUN_NAME, seed, {})
                update.commit(seed)
        return cls(directory)

    def add(
        self,
        data: PathLike | None = None,
        *,
        name: str = "",
        labels: bool = True,
        columns: int | None = None,
        topic: str | None = None,
        sweeps: int | None = None,
        label_map: PathLike | None = None,
        test_drives: Sequence[str] = (),
        test_frames: int = 20,
    ) -> tuple[list[str], ImportSummary]:
        """Register new scans and labels, and return the new ids and the import's summary.

        data: a further directory. Its ids start with `name`, by default its own, and a colon.
        test_drives: drives to hold out, each for `test_frames` test frames. Others join the pool.
        labels, columns, topic, sweeps, label_map: as for `start`.
        """
        validate_counts(test_frames=test_frames)
        store, directory = self.store, self.directory
        with self._lock(LABELS_LOCK), LabelUpdate(store, self.load_history()) as update:
            importer = LabelImporter(update)
            config, sources, frame_drives = (
                self.config,
                self.get_sources(),
                store.get_frame_drives(),
            )
            if data is not None:
                source = _make_source(name, labels, columns, topic, sweeps, label_map)
                sources = source_registration.append_source(self, source.with_path(data, directory))
            self.open_frames()  # Raises if a data directory is missing.
            opened = open_sources(sources, directory, config.token, frame_drives)
            frames = [frame for source_frames in opened.values() for frame in source_frames]
            new_frames = [frame for frame in frames if frame.id not in frame_drives]
            if new_frames:
                learner = config.to_loop_config().learner
                source_registration.validate_learner_input(learner, new_frames)
            source_registration.validate_test_drives(self, new_frames, test_drives)
            for source in sources:
                if source.labels and labels and source.name in opened:
                    importer.add_from_dataset(source.filter_importable(opened[source.name]), config)
            new_ids = dict.fromkeys(frame.id for frame in new_frames)
            held_out = source_registration.hold_out_new_frames(self, frames, new_ids, test_drives)
            later_tests = config.later_tests | dict.fromkeys(test_drives, test_frames)
            sources = [s.with_checksums(opened[s.name]) if s.name in opened else s for s in sources]
            summary = importer.summarise()
            with store.transaction():
                source_registration.save_sources(store, sources)
                store.add_frames(new_frames)
                store.add_held_out(config.seed, held_out)
                update.commit(config.seed)
                self._save_config(replace(config, later_tests=later_tests))
        return list(new_ids), summary

    def add_classes(self, names: Sequence[str]) -> None:
        """Add the classes `names`, also to batches that were already exported.

        Labelled frames count as containing none of them until they are corrected.
        """
        with self._lock(PICKING_LOCK), self._lock(LABELS_LOCK):
            self._save_config(self.config.with_overrides({}, None, names))

    def change(
        self,
        strategy: str | Strategy | None = None,
        *,
        region_size: float | None = None,
        propagate: bool | None = None,
        **settings: Any,
    ) -> None:
        """Set `strategy` from the next batch on, and learner `settings` from the next training.

        region_size: the size of the regions of later batches; 0 returns to whole frames.
        propagate: whether later rounds also train on propagated labels.
        """
        with self._lock(PICKING_LOCK), self._lock(LABELS_LOCK):
            fields: dict[str, Any] = {} if propagate is None else {"propagate": propagate}
            if region_size is not None:
                fields["region_size"] = region_size or None
            config = self.config.with_overrides(settings, strategy, (), **fields)
            if region_size:
                self._validate_region_size(region_size)
            if propagate:
                source_registration.validate_poses(self.open_frames())
            self._save_config(config)

    def move(self, data: PathLike) -> None:
        """Record `data` as the new path of the data directory whose scans it contains."""
        with self._lock(LABELS_LOCK):
            sources = source_registration.move_source(self, data)
            source_registration.save_sources(self.store, sources)

    @contextmanager
    def _lock(self, name: str) -> Iterator[None]:
        with self.store.lock(name, wait=name == LABELS_LOCK):
            self._reload_config()  # Another process may have changed it.
            yield

    def _validate_region_size(self, size: float) -> None:
        """Check that columns of `size` cannot overlap those that are sent or labelled."""
        for unit_id, state in self.store.get_region_states(self.run).items():
            if state in ("sent", "labelled") and Region.parse_id(unit_id).size != size:
                raise ValueError(
                    f"region_size must stay that of the {state} region {unit_id!r}, got {size:g}"
                )

    def _save_config(self, config: CampaignConfig) -> None:
        self.store.set_note("campaign", asdict(config))
        self._reload_config()

    def _derive_fingerprints(
        self, frames: FrameSequence, events: list[EventRecord]
    ) -> dict[tuple[str, str], str]:
        self.store.set_fingerprints(fingerprints := super()._derive_fingerprints(frames, events))
        return fingerprints


def _make_source(
    name: str,
    labels: bool,
    columns: int | None,
    topic: str | None,
    sweeps: int | None,
    label_map: PathLike | None,
) -> ScanDirectory:
    return ScanDirectory(
        name=name,
        labels=labels,
        columns=columns,
        topic=topic,
        sweeps=sweeps,
        label_map=None if label_map is None else str(normalise_path(label_map)),
        recordings=None,
        path_id_labels=True,
    )
