"""The layout of a results directory, and the records that it stores.

state.sqlite                    the tables below; its user_version is FORMAT_VERSION
models/KEY.safetensors          checkpoints, keyed by a digest of their training inputs
scores/RUN-BATCH.safetensors    the scores that a batch was picked by
locks/                          empty lock files

The column `frame` of picks and events holds a unit id: a frame's, or a region's.
The column `model` of frame_statistics holds a checkpoint's key, or the name of a label summary.
A file is complete and flushed before the transaction that refers to it commits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from dal3d.data.region import Region
from dal3d.loop.oracle import FrameState, LabelStatus
from dal3d.loop.units import get_frame_id, group_unit_ids, parse_region

FORMAT_VERSION = 3
DATABASE_FILENAME = "state.sqlite"
# The statements that take a database to each version from the previous one, the first from empty.
_VERSION_1 = """
CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE frames (id TEXT PRIMARY KEY, drive TEXT NOT NULL);
CREATE TABLE held_out (seed INTEGER, frame TEXT, part TEXT NOT NULL, PRIMARY KEY (seed, frame));
CREATE TABLE runs (number INTEGER PRIMARY KEY, name TEXT NOT NULL, seed INTEGER NOT NULL,
    settings TEXT NOT NULL, stop TEXT NOT NULL, stopped TEXT, full TEXT, UNIQUE (name, seed));
CREATE TABLE rounds (run INTEGER, number INTEGER, frames INTEGER NOT NULL, boxes INTEGER NOT NULL,
    metrics TEXT NOT NULL, models TEXT NOT NULL, seen INTEGER NOT NULL, PRIMARY KEY (run, number));
CREATE TABLE batches (run INTEGER, number INTEGER, round INTEGER, budget INTEGER NOT NULL,
    scored INTEGER NOT NULL, PRIMARY KEY (run, number));
CREATE TABLE picks (run INTEGER, batch INTEGER, rank INTEGER, frame TEXT NOT NULL, score REAL,
    cost REAL, reason TEXT NOT NULL, PRIMARY KEY (run, batch, rank)) WITHOUT ROWID;
CREATE TABLE events (number INTEGER PRIMARY KEY, run INTEGER NOT NULL, frame TEXT NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('pool', 'sent', 'labelled', 'rejected')),
    boxes INTEGER NOT NULL, version TEXT NOT NULL, time REAL NOT NULL);
CREATE INDEX events_of_run ON events (run, number);
CREATE TABLE measured (model TEXT, frames TEXT, metrics TEXT NOT NULL, PRIMARY KEY (model, frames))
"""
_VERSION_2 = """
CREATE TABLE clips (run INTEGER, batch INTEGER, frame TEXT, clip TEXT NOT NULL,
    PRIMARY KEY (run, batch, frame)) WITHOUT ROWID;
CREATE TABLE fingerprints (frame TEXT, key TEXT, fingerprint TEXT NOT NULL,
    PRIMARY KEY (frame, key)) WITHOUT ROWID;
CREATE TABLE frame_statistics (model TEXT, frame TEXT, statistics BLOB NOT NULL,
    PRIMARY KEY (model, frame))
"""
_VERSION_3 = """
CREATE TABLE event_costs (run INTEGER, number INTEGER, points INTEGER, segments INTEGER,
    PRIMARY KEY (run, number)) WITHOUT ROWID;
CREATE TABLE round_costs (run INTEGER, number INTEGER, regions INTEGER NOT NULL, points INTEGER,
    segments INTEGER, PRIMARY KEY (run, number)) WITHOUT ROWID
"""
MIGRATIONS = tuple(script.split(";") for script in (_VERSION_1, _VERSION_2, _VERSION_3))


@dataclass(frozen=True)
class RoundRecord:
    """One training round.

    frames, boxes: the size of its labelled set. A partly labelled frame counts as one.
    metrics: the first model's, on the held-out frames; empty if there are none.
    models: the key of the checkpoint, or of each ensemble member's; none for an outside model.
    seen: the number of the last event before the training began.
    regions: the number of labelled regions of partly labelled frames.
    points, segments: the sums of `LabelStatus`; None if one is unknown, as without point labels.
    """

    number: int
    frames: int
    boxes: int
    metrics: dict[str, Any]
    models: tuple[str, ...]
    seen: int = 0
    regions: int = 0
    points: int | None = None
    segments: int | None = None

    @classmethod
    def from_labels(
        cls,
        number: int,
        labels: Mapping[str, LabelStatus],
        metrics: dict[str, Any],
        models: Sequence[str],
        seen: int,
    ) -> Self:
        """Return the round `number`, with the costs of `labels`, which are keyed by unit id."""
        groups = group_unit_ids(labels)
        # The regions of a frame that was later labelled whole are part of that frame's cost.
        region_ids = [i for frame_id, ids in groups.items() if frame_id not in labels for i in ids]
        statuses = [labels[i] for i in (*filter(labels.__contains__, groups), *region_ids)]

        def sum_costs(name: str) -> int | None:
            costs = [getattr(status, name) for status in statuses]
            return None if None in costs or not costs else sum(costs)

        counts = len(groups), sum(status.boxes for status in statuses)
        points, segments = sum_costs("points"), sum_costs("segments")
        return cls(number, *counts, metrics, tuple(models), seen, len(region_ids), points, segments)

    def get_cost(self, unit: str) -> int:
        """Return the size of the labelled set in `unit`, which names a field. Clips are frames."""
        cost: int | None = getattr(self, "frames" if unit == "clips" else unit)
        if cost is None:
            raise ValueError(
                f"round {self.number} has no cost in {unit}: it needs point labels, and an oracle "
                f"that sets LabelStatus.{unit}"
            )
        return cost


@dataclass(frozen=True)
class RunRecord:
    """One strategy with one seed.

    stopped: "rounds", "budget", "target" or "pool"; None until the run has finished.
    full: the same learner, trained on the entire pool.
    """

    number: int
    name: str
    seed: int
    settings: dict[str, Any]
    stopped: str | None
    full: RoundRecord | None


@dataclass(frozen=True)
class BatchRecord:
    """Units picked together. In a study, batch n is added by round n; 0 is the initial set.

    round: the number of the preceding round, if any.
    scored: the number of frames or regions that a model scored for it.
    """

    number: int
    round: int | None
    budget: int
    scored: int


class PickRecord(NamedTuple):
    """One picked frame or region. `rank` counts from 1 within its batch.

    A frame of a clip has the clip's id as `clip`, its score and reason, and a share of its cost.
    """

    batch: int
    rank: int
    id: str
    score: float | None
    cost: float | None
    reason: str
    clip: str | None = None

    @property
    def frame_id(self) -> str:
        return get_frame_id(self.id)

    @property
    def region(self) -> Region | None:
        return parse_region(self.id)


class EventRecord(NamedTuple):
    """A change of a frame's or a region's state, at the Unix time `time`."""

    number: int
    id: str
    state: FrameState
    boxes: int
    version: str
    time: float
    points: int | None = None
    segments: int | None = None

    def to_status(self) -> LabelStatus:
        return LabelStatus(self.state, self.boxes, self.version, self.points, self.segments)
