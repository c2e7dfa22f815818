"""The states of a run's frames and regions."""

from collections.abc import Mapping

from dal3d.loop.oracle import LabelStatus
from dal3d.loop.storage.schema import RunRecord
from dal3d.loop.storage.writer import Store
from dal3d.loop.units import get_frame_id

_IN_POOL = LabelStatus("pool")


class FrameStateTracker:
    """The latest `LabelStatus` of each unit of `run`, replayed from the event log in `store`."""

    def __init__(self, store: Store, run: RunRecord) -> None:
        self._store, self._run = store, run
        self.statuses: dict[str, LabelStatus] = {}
        self.last_event = 0
        self.last_label_event = 0  # The last event that changed the training set.
        self.last_rejection_event = 0  # The last that rejected a unit, or released a rejected one.
        self._partial_ids: set[str] = set()  # The frames that ever had a labelled region.

    def apply_new_events(self) -> None:
        for event in self._store.get_events(self._run, self.last_event):
            states = event.state, self.get_status(event.id).state
            # Rejecting a frame also removes its labelled regions from the training set.
            if "labelled" in states or ("rejected" in states and event.id in self._partial_ids):
                self.last_label_event = event.number
            if "rejected" in states:
                self.last_rejection_event = event.number
            if event.state == "labelled" and (frame_id := get_frame_id(event.id)) != event.id:
                self._partial_ids.add(frame_id)
            self.statuses[event.id] = event.to_status()
            self.last_event = event.number

    def get_status(self, unit_id: str) -> LabelStatus:
        return self.statuses.get(unit_id, _IN_POOL)

    def record(self, statuses: Mapping[str, LabelStatus]) -> dict[str, LabelStatus]:
        """Store `statuses`, by unit id, in one transaction, and return those that are new."""
        if not statuses:
            return {}
        with self._store.transaction():
            self.apply_new_events()
            changed = {i: status for i, status in statuses.items() if status != self.get_status(i)}
            self._store.add_events(self._run, changed)
        return changed
