"""One atomic change of a campaign's labels and states."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from dal3d.data import Annotation
from dal3d.loop.campaign.labels.history import EventHistory
from dal3d.loop.campaign.labels.store import (
    compute_version,
    get_labels_path,
    load_annotation,
    save_annotation,
)
from dal3d.loop.campaign.reader import RUN_NAME, TEST_RUN_NAME
from dal3d.loop.oracle import FrameState, LabelStatus
from dal3d.loop.storage.writer import Store
from dal3d.loop.units import get_frame_id


class LabelUpdate:
    """Collects changes on top of `history`. Its getters include them; `commit` records them.

    Label files are written at once. If the `with` block fails, the new ones are deleted.

    Attributes:
        statuses: The new status of each changed unit.
        notes: The notes of `store` to set.
    """

    def __init__(self, store: Store, history: EventHistory) -> None:
        self.store, self.history = store, history
        self.statuses: dict[str, LabelStatus] = {}
        self.notes: dict[str, Any] = {}
        self._new_unit_ids: dict[str, list[str]] = {}
        self._new_fingerprints: dict[tuple[str, str], str] = {}
        self._written_paths: list[Path] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, OSError | ValueError):  # An interrupt may follow the commit.
            for path in self._written_paths:
                path.unlink(missing_ok=True)
            if self._written_paths and isinstance(error, OSError):
                error.add_note(f"(No labels were stored in {self.store.directory}.)")

    def get_state(self, unit_id: str) -> FrameState:
        status = self.statuses.get(unit_id)
        return status.state if status else self.history.get_state(unit_id)

    def get_labels(self, frame_id: str) -> dict[str, LabelStatus]:
        """Return the status of each labelled unit of `frame_id`."""
        ids = *self.history.unit_ids.get(frame_id, ()), *self._new_unit_ids.get(frame_id, ())
        return {
            i: self.statuses.get(i) or self.get_last_labels(i)
            for i in ids
            if self.get_state(i) == "labelled"
        }

    def get_last_labels(self, unit_id: str) -> LabelStatus:
        """Return the last recorded status of `unit_id` with labels, which must exist."""
        event = self.history.get_last_labels(unit_id)
        assert event is not None
        return event.to_status()

    def get_version(self, frame_id: str) -> str | None:
        """Return the version of the annotation of `frame_id`; None if no unit is labelled."""
        return next((status.version for status in self.get_labels(frame_id).values()), None)

    def get_fingerprint(self, frame_id: str, key: str) -> str | None:
        """Return the fingerprint of the scan under `key`: a label version or an exported name."""
        return self._new_fingerprints.get((frame_id, key)) or self._fingerprints.get(
            (frame_id, key)
        )

    def set_fingerprint(self, frame_id: str, version: str, fingerprint: str | None) -> None:
        if fingerprint:
            self._new_fingerprints[frame_id, version] = fingerprint

    def load(self, version: str) -> Annotation:
        return load_annotation(get_labels_path(self.store.directory, version))

    def save(self, annotation: Annotation) -> str:
        """Write `annotation` unless its file exists, and return its version."""
        version = compute_version(annotation)
        if not (path := get_labels_path(self.store.directory, version)).exists():
            self._written_paths.append(path)
            save_annotation(annotation, path)
        return version

    def set_labels(
        self, frame_id: str, annotation: Annotation, statuses: Mapping[str, LabelStatus]
    ) -> str:
        """Store `annotation` for `frame_id`, with new `statuses` of its units; return its version.

        Every labelled unit of the frame gets that version, so that the next round retrains.
        """
        version = self.save(annotation)
        for unit_id, status in {**self.get_labels(frame_id), **statuses}.items():
            self.set_status(unit_id, replace(status, version=version))
        return version

    def set_status(self, unit_id: str, status: LabelStatus) -> None:
        if unit_id not in self.statuses and unit_id not in self.history.events:
            self._new_unit_ids.setdefault(get_frame_id(unit_id), []).append(unit_id)
        self.statuses[unit_id] = status

    def commit(self, seed: int) -> None:
        """Record the changes in the loop's run with `seed`, or the test run for held-out frames."""
        store, changed = self.store, {}
        for unit_id, status in self.statuses.items():
            event = self.history.get_event(unit_id)
            if status != (event.to_status() if event else LabelStatus("pool")):
                changed[unit_id] = status
        with store.transaction():
            held_out = store.get_held_out(seed)
            for run_name, is_held_out in (RUN_NAME, False), (TEST_RUN_NAME, True):
                statuses = {
                    unit_id: status
                    for unit_id, status in changed.items()
                    if (get_frame_id(unit_id) in held_out) == is_held_out
                }
                store.add_events(store.run(run_name, seed), statuses)
            store.set_fingerprints(self._new_fingerprints)
            for name, value in self.notes.items():
                store.set_note(name, value)

    @cached_property
    def _fingerprints(self) -> dict[tuple[str, str], str]:
        return self.store.get_fingerprints()
