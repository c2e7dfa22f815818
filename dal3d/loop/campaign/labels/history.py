"""A campaign's event log, indexed by unit and by frame."""

from collections.abc import Iterable

from dal3d.loop.oracle import FrameState
from dal3d.loop.storage.schema import EventRecord
from dal3d.loop.units import get_frame_id


class EventHistory:
    """The events of frames and regions.

    A frame has one annotation, which all its units share: the `version` of a "labelled" event names
    the whole frame's labels at that time.

    Attributes:
        events: Each unit's events, oldest first.
        unit_ids: The ids in `events`, by frame id.
    """

    def __init__(self) -> None:
        self.events: dict[str, list[EventRecord]] = {}
        self.unit_ids: dict[str, list[str]] = {}
        self._label_events: dict[str, list[EventRecord]] = {}

    def extend(self, events: Iterable[EventRecord]) -> None:
        """Append `events`, which are newer than those of the same frames so far."""
        for event in events:
            frame_id = get_frame_id(event.id)
            if event.id not in self.events:
                self.unit_ids.setdefault(frame_id, []).append(event.id)
            self.events[event.id] = [*self.events.get(event.id, ()), event]
            if event.state == "labelled":
                earlier = self._label_events.setdefault(frame_id, [])
                if not earlier or earlier[-1].version != event.version:
                    earlier.append(event._replace(id=frame_id))

    def get_event(self, unit_id: str, last_event: int | None = None) -> EventRecord | None:
        """Return the latest event of `unit_id`, up to the number `last_event` if given."""
        for event in reversed(self.events.get(unit_id, ())):
            if last_event is None or event.number <= last_event:
                return event
        return None

    def get_state(self, unit_id: str, last_event: int | None = None) -> FrameState:
        return event.state if (event := self.get_event(unit_id, last_event)) else "pool"

    def get_last_labels(self, unit_id: str) -> EventRecord | None:
        """Return the last "labelled" event of `unit_id`, whatever its state is now."""
        events = reversed(self.events.get(unit_id, ()))
        return next((event for event in events if event.state == "labelled"), None)

    def get_versions(self, frame_id: str) -> list[EventRecord]:
        """Return an event under `frame_id` for each version of its labels, oldest first."""
        return self._label_events.get(frame_id, [])

    def get_labelled_ids(self, frame_id: str) -> list[str]:
        """Return the units of `frame_id` that are labelled now."""
        return [i for i in self.unit_ids.get(frame_id, ()) if self.get_state(i) == "labelled"]
