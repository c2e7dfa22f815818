"""Read access to a campaign. Its directory is a `Store`, with more subdirectories:

labels/VERSION.npz    every version of every frame's labels, and every returned point label file
predictions/KEY.npz   an outside model's boxes on the test frames
batches/NUMBER/       the default batch directories, which the user may move, edit or delete

It has these notes:

campaign    the `CampaignConfig`
sources     each `ScanDirectory`
shipments   each `ExportedBatch`
batch-N     the manifest of batch N, for `read_return`
sent NAME   the `ManifestEntry.sent` of the file NAME, which its manifest omits
returns KEY the VERSION of each return of a point label file; see `PointReturn`
staging     the destination, number and test frame count of the batch being exported
curve       each round's metrics on the test frames
predictions the KEY of each outside model, by round
propagated  the size of the propagated labels, and a digest of what they derive from
export      the number of the last event before the last export
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from dal3d.common.config import build_config
from dal3d.common.paths import PathLike
from dal3d.data import Frame
from dal3d.data.frame_sequence import FrameSequence
from dal3d.data.labelling import Batch, ClassNames, ManifestEntry, get_tool_class
from dal3d.loop.campaign.config import CampaignConfig
from dal3d.loop.campaign.labels.history import EventHistory
from dal3d.loop.campaign.labels.store import (
    AnnotationFile,
    LabelledFrame,
    get_labels_path,
    is_exported_scan,
    make_changed_scan_error,
)
from dal3d.loop.campaign.oracle import HumanOracle
from dal3d.loop.data_source import VERSION_1_FIELDS, ScanDirectory, open_sources
from dal3d.loop.oracle import FrameState, LabelStatus
from dal3d.loop.splits import HeldOut, get_drive_frame_ids
from dal3d.loop.storage.reader import StoreReader
from dal3d.loop.storage.schema import EventRecord, PickRecord, RoundRecord
from dal3d.loop.training_set import TrainingSet
from dal3d.loop.units import get_frame_id, group_by_frame
from dal3d.scoring.acquisition.registry import defer_function_lookup

# The loop's run, and a second run that only holds the events of held-out frames.
RUN_NAME, TEST_RUN_NAME = "campaign", "test frames"


@dataclass(frozen=True)
class ExportedBatch:
    """A batch as exported for the annotation tool.

    number: counts from 1.
    folder: its directory.
    picked: the number of the loop's `BatchRecord` that it contains.
    ids: the picked frames or regions, best first, followed by `tests` test frames.
    """

    number: int
    folder: str
    picked: int
    ids: tuple[str, ...]
    tests: int


class CampaignView:
    """Reads the campaign in `folder`. It takes no lock, so another process may be writing."""

    store: StoreReader
    config: CampaignConfig

    def __init__(self, folder: PathLike) -> None:
        self.store = StoreReader(folder)
        self.directory = self.store.directory
        if self.store.get_note("campaign") is None:
            self.close()
            raise ValueError(f"{folder} holds no campaign; `dal3d campaign start` creates one")
        self._reload_config()
        self.run = self.store.run(RUN_NAME, self.config.seed)
        self.test_run = self.store.run(TEST_RUN_NAME, self.config.seed)
        self._history, self._last_events = EventHistory(), dict[int, int]()

    def _reload_config(self) -> None:
        with defer_function_lookup():
            self.config = build_config(CampaignConfig, self.store.get_note("campaign"))

    def close(self) -> None:
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def get_sources(self) -> list[ScanDirectory]:
        notes = self.store.get_note("sources")
        return [build_config(ScanDirectory, VERSION_1_FIELDS | fields) for fields in notes]

    def get_held_out(self) -> HeldOut:
        """Return "test" for each id that test frames are sampled from, and "unused" for a gap."""
        return self.store.get_held_out(self.config.seed)

    def load_history(self) -> EventHistory:
        """Return the event log. Only new events are read, into the object returned before."""
        for run in self.run, self.test_run:
            if events := self.store.get_events(run, self._last_events.get(run.number, 0)):
                self._history.extend(events)
                self._last_events[run.number] = events[-1].number
        return self._history

    def get_history(self) -> dict[str, list[EventRecord]]:
        """Return the events, oldest first, of each frame and region that has any."""
        return dict(self.load_history().events)

    def get_states(self) -> dict[str, FrameState]:
        """Return the state of every frame, held out or not. One with regions stays in the pool."""
        history = self.load_history()
        return {frame_id: history.get_state(frame_id) for frame_id in self.store.get_frame_drives()}

    def get_labelled_frame_ids(self) -> list[str]:
        """Return the frames that are labelled whole or in part, in data set order."""
        return list(filter(self.load_history().get_labelled_ids, self.store.get_frame_drives()))

    def open_frames(self) -> FrameSequence:
        """Return the frames whose scans exist. `labelled` attaches the imported labels."""
        sources, ids = self.get_sources(), self.store.get_frame_drives()
        frames_by_source = open_sources(sources, self.directory, self.config.token, ids)
        available = {frame.id: frame for frames in frames_by_source.values() for frame in frames}
        if missing := [source for source in sources if source.name not in frames_by_source]:
            states = self.get_states()
            if any(i not in available and states[i] != "rejected" for i in ids):
                raise FileNotFoundError(
                    f"{missing[0].path}: the data directory is missing; set its new path with "
                    "`dal3d campaign move`, or reject its drives"
                )
        return FrameSequence((available[i] for i in ids if i in available), self.config.class_names)

    def labelled(
        self, ids: Iterable[str] | None = None, frames: FrameSequence | None = None
    ) -> FrameSequence:
        """Return the frames `ids` with their latest labels; by default all, with test frames.

        A region's id gives its frame, once, whose `point_labels` are -1 where nobody labelled it.
        Pass the result of `open_frames` as `frames` to avoid listing the directories again.
        """
        frames, history = self.open_frames() if frames is None else frames, self.load_history()
        frame_ids = self.get_labelled_frame_ids() if ids is None else map(get_frame_id, ids)
        label_events = []
        for frame_id in dict.fromkeys(frame_ids):
            if not (events := history.get_versions(frame_id)):
                raise ValueError(f"the frame {frame_id!r} has no labels")
            label_events.append(events[-1])
        return FrameSequence(self._attach_labels(frames, label_events), self.config.class_names)

    def training_set(self) -> FrameSequence:
        """Return the labelled frames that are not held out, with any propagated labels.

        Each is an `AnnotatedFrame`, whose `annotation.origins` tell these from a person's.
        """
        frames, history, ids = self.open_frames(), self.load_history(), self.get_trainable_ids()
        unit_ids = [unit_id for frame_id in ids for unit_id in history.get_labelled_ids(frame_id)]
        pool = frames.subset(filter(frames.__contains__, ids) if self.config.propagate else ())
        oracle = HumanOracle(partial(self.labelled, frames=frames))
        training_frames = TrainingSet(oracle, unit_ids, pool.without_labels()).frames
        return FrameSequence(training_frames, self.config.class_names)

    def get_trainable_ids(self) -> list[str]:
        """Return the frames that are neither held out nor rejected, in data set order."""
        held_out, states = self.get_held_out(), self.get_states()
        return [i for i, state in states.items() if state != "rejected" and i not in held_out]

    def versions(self, name: str) -> list[Frame]:
        """Return the frame `name` (an id or file name) with each label version, oldest first."""
        frame_id = get_frame_id(self.resolve_frame_ids([name])[0])
        return self._attach_labels(self.open_frames(), self.load_history().get_versions(frame_id))

    def _attach_labels(self, frames: FrameSequence, events: list[EventRecord]) -> list[Frame]:
        fingerprints, available_ids = self.store.get_fingerprints(), set(frames.ids)
        for event in events:
            if event.id not in available_ids:
                raise FileNotFoundError(
                    f"the scan of the labelled frame {event.id!r} is missing from the data "
                    "directory; restore it, or reject the frame"
                )
        if unknown := [event for event in events if (event.id, event.version) not in fingerprints]:
            fingerprints |= self._derive_fingerprints(frames, unknown)
        return [
            LabelledFrame.wrap(
                frames[event.id],
                labels=AnnotationFile(get_labels_path(self.directory, event.version)),
                fingerprint=fingerprints[event.id, event.version],
            )
            for event in events
        ]

    def _derive_fingerprints(
        self, frames: FrameSequence, events: list[EventRecord]
    ) -> dict[tuple[str, str], str]:
        """Fingerprint the scans of label `events` from format version 1, which stored none.

        A scan that was exported must still match its manifest.
        """
        entries = {entry.id: entry for batch in self.get_manifests() for entry in batch.frames}
        tool = get_tool_class(self.config.tool)(ClassNames(self.config.class_names))
        for frame in frames.subset(event.id for event in events if event.id in entries):
            if not is_exported_scan(frame, entries[frame.id], tool):
                raise make_changed_scan_error(frame)
        return {(e.id, e.version): frames[e.id].scan_ref.compute_fingerprint() for e in events}

    def get_training_labels(self, last_event: int | None = None) -> dict[str, LabelStatus]:
        """Return the labels outside the held-out frames, now or after the event `last_event`."""
        held_out, history = self.get_held_out(), self.load_history()
        events = (history.get_event(unit_id, last_event) for unit_id in history.events)
        return {
            event.id: event.to_status()
            for event in events
            if event and event.state == "labelled" and get_frame_id(event.id) not in held_out
        }

    def get_last_event(self) -> int:
        """Return the number of the last event outside the held-out frames; 0 if there is none."""
        self.load_history()
        return self._last_events.get(self.run.number, 0)

    def get_prediction_keys(self) -> dict[int, str]:
        """Return the key of each outside model's predictions, by round number."""
        return {int(n): key for n, key in (self.store.get_note("predictions") or {}).items()}

    def get_curve(self) -> dict[str, Any]:
        """Return the note that `update_curve` last stored."""
        return self.store.get_note("curve") or {}

    def get_rounds(self) -> list[RoundRecord]:
        """Return the learning curve: rounds whose computed `metrics` share one test set.

        An outside model's round also has the metrics that the user supplied.
        """
        computed = dict(enumerate(self.get_curve().get("metrics", ())))
        rounds = self.store.rounds(self.run)
        return [replace(r, metrics=computed.get(r.number, {}) | r.metrics) for r in rounds]

    def get_test_versions(self) -> dict[str, str]:
        """Return the label version of each labelled test frame, by id."""
        held_out, history = self.get_held_out(), self.load_history().events
        events = (history[i][-1] for i, part in held_out.items() if part == "test" and i in history)
        return {event.id: event.version for event in events if event.state == "labelled"}

    def get_exported_batches(self) -> list[ExportedBatch]:
        root = self.directory.resolve()
        return [
            ExportedBatch(
                **note | {"folder": str(root / note["folder"]), "ids": tuple(note["ids"])}
            )
            for note in self.store.get_note("shipments") or ()
        ]

    def get_manifests(self) -> list[Batch]:
        """Return the manifest of each exported batch, with any classes that were added since."""
        notes = (self.store.get_note(f"batch-{b.number}") for b in self.get_exported_batches())
        return [replace(Batch.from_json(n), class_names=self.config.class_names) for n in notes]

    def attach_sent_labels(self, entry: ManifestEntry) -> ManifestEntry:
        """Return `entry` with its field `sent`, which is stored apart because of its size."""
        return replace(entry, sent=self.store.get_note(f"sent {entry.name}") or "")

    def get_unexported_picks(self) -> list[PickRecord]:
        """Return the picks whose export was interrupted, which form the next batch."""
        last_batch = len(self.store.get_batches(self.run)) - 1
        if last_batch < 0 or any(b.picked == last_batch for b in self.get_exported_batches()):
            return []
        history, picks = self.load_history().events, self.store.picks(self.run, last_batch)
        return [pick for pick in picks if history[pick.id][-1].state == "sent"]

    def get_pending_ids(self) -> dict[int, list[str]]:
        """Return the ids that still await labels, by the number of their exported batch."""
        history, batches = self.load_history().events, self.get_exported_batches()
        latest = {unit_id: batch.number for batch in batches for unit_id in batch.ids}
        latest |= {pick.id: 0 for pick in self.get_unexported_picks()}
        return {
            b.number: [i for i in b.ids if latest[i] == b.number and history[i][-1].state == "sent"]
            for b in batches
        }

    def resolve_frame_ids(self, names: Iterable[str]) -> list[str]:
        """Convert `names`, which are frame ids, region ids or exported files' names, to ids."""
        if isinstance(names, str):
            raise TypeError(f"expected a list of frames, got the string {names!r}")
        known_ids, ids = self.store.get_frame_drives(), list(names)
        if not known_ids.keys() >= {*map(get_frame_id, ids)}:
            by_stem = {e.name: e.id for batch in self.get_manifests() for e in batch.frames}
            ids = [
                i
                if get_frame_id(i) in known_ids
                else by_stem.get(Path(i).name.partition(".")[0].lower(), i)
                for i in ids
            ]
        for frame_id in group_by_frame(ids):
            if frame_id not in known_ids:
                raise ValueError(
                    f"the campaign has no frame {frame_id!r}; expected an id like "
                    f"{next(iter(known_ids))}, or the name of an exported file"
                )
        return list(dict.fromkeys(ids))

    def get_drive_frame_ids(self, drives: Iterable[str]) -> list[str]:
        return get_drive_frame_ids(self.store.get_frame_drives(), drives)
