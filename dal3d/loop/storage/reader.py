"""Read access to a results directory."""

import itertools
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from dal3d.common.config import validate_choice
from dal3d.common.paths import PathLike, check_format_version
from dal3d.data.region import is_region_id
from dal3d.learners import Model, load_checkpoint
from dal3d.loop.oracle import FrameState
from dal3d.loop.storage.schema import (
    DATABASE_FILENAME,
    FORMAT_VERSION,
    MIGRATIONS,
    BatchRecord,
    EventRecord,
    PickRecord,
    RoundRecord,
    RunRecord,
)
from dal3d.loop.units import sort_unit_ids
from dal3d.scoring import Scores


class StoreReader:
    """Reads the results in `directory`, also while other processes write to it."""

    def __init__(self, directory: PathLike) -> None:
        self.directory = Path(directory).expanduser().absolute()
        self._database_path = self.directory / DATABASE_FILENAME
        if not self._database_path.is_file():
            raise FileNotFoundError(
                f"{directory} holds no dal3d results: it has no {DATABASE_FILENAME}"
            )
        with self._translate_errors():
            # mode=ro could not roll back the transaction of a killed process.
            uri = f"{self._database_path.as_uri()}?mode=rw"
            self._db = sqlite3.connect(uri, uri=True, timeout=600, isolation_level=None)
        try:
            self._initialize_database()
        except BaseException:
            self.close()
            raise

    def _initialize_database(self) -> None:
        if (version := self._read_version()) == 0:
            raise ValueError(f"{self.directory} holds no dal3d results yet")
        # Later versions only add tables, so empty temporary ones spare a reader the migration.
        for statement in itertools.chain(*MIGRATIONS[version:]):
            self._execute(statement.replace("CREATE TABLE", "CREATE TEMP TABLE"))
        self._execute("PRAGMA query_only = ON")

    def _read_version(self) -> int:
        version: int = self._execute("PRAGMA user_version")[0][0]
        check_format_version(self.directory, version, FORMAT_VERSION)
        return version

    def close(self) -> None:
        self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:  # A full disk, or a corrupt file.
            raise OSError(f"{self._database_path}: {error}") from error

    def _execute(self, query: str, *values: Any) -> list[Any]:
        with self._translate_errors():
            return self._db.execute(query, values).fetchall()

    def get_note(self, name: str) -> Any:
        """Return the JSON value that `Store.set_note` stored under `name`, or None."""
        rows = self._execute("SELECT value FROM notes WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def get_frame_drives(self) -> dict[str, str]:
        """Return the drive of every frame by id, in insertion order."""
        return dict(self._execute("SELECT id, drive FROM frames ORDER BY rowid"))

    def get_held_out(self, seed: int) -> dict[str, str]:
        """Return "test", "validation" or "unused" for each frame outside the pool of `seed`."""
        query = "SELECT frame, part FROM held_out WHERE seed = ? ORDER BY rowid"
        return dict(self._execute(query, seed))

    def get_runs(self) -> list[RunRecord]:
        query = "SELECT number, name, seed, settings, stopped, full FROM runs ORDER BY 1"
        return [
            RunRecord(number, name, seed, json.loads(settings), stopped, _parse_round(full))
            for number, name, seed, settings, stopped, full in self._execute(query)
        ]

    def run(self, name: str, seed: int = 0) -> RunRecord:
        """Return the run of the strategy `name` with `seed`."""
        runs = self.get_runs()
        validate_choice("strategy", name, dict.fromkeys(run.name for run in runs))
        runs_by_seed = {str(run.seed): run for run in runs if run.name == name}
        validate_choice("seed", str(seed), runs_by_seed)
        return runs_by_seed[str(seed)]

    def rounds(self, run: RunRecord) -> list[RoundRecord]:
        """Return the rounds of `run`, in order."""
        query = """SELECT number, frames, boxes, metrics, models, seen, IFNULL(regions, 0), points,
            segments FROM rounds LEFT JOIN round_costs USING (run, number)
            WHERE run = ? ORDER BY 1"""
        return [
            RoundRecord(number, frames, boxes, json.loads(metrics), tuple(models.split()), *rest)
            for number, frames, boxes, metrics, models, *rest in self._execute(query, run.number)
        ]

    def get_batches(self, run: RunRecord) -> list[BatchRecord]:
        query = "SELECT number, round, budget, scored FROM batches WHERE run = ? ORDER BY 1"
        return [BatchRecord(*row) for row in self._execute(query, run.number)]

    def picks(self, run: RunRecord, batch: int | None = None) -> list[PickRecord]:
        """Return the picks of `run` in batch number `batch` (by default all), best first."""
        query = """SELECT batch, rank, frame, score, cost, reason, clip
            FROM picks LEFT JOIN clips USING (run, batch, frame)
            WHERE run = ? AND batch BETWEEN ? AND ? ORDER BY 1, 2"""
        bounds = (0, 2**62) if batch is None else (batch, batch)
        return list(map(PickRecord._make, self._execute(query, run.number, *bounds)))

    def get_events(self, run: RunRecord, after: int = 0) -> list[EventRecord]:
        """Return the append-only event log of `run` past event number `after`, oldest first."""
        query = """SELECT number, frame, state, boxes, version, time, points, segments
            FROM events LEFT JOIN event_costs USING (run, number)
            WHERE run = ? AND number > ? ORDER BY 1"""
        return list(map(EventRecord._make, self._execute(query, run.number, after)))

    def get_states(self, run: RunRecord) -> dict[str, FrameState]:
        """Return the state in `run` of each frame that is not held out."""
        held_out = self.get_held_out(run.seed)
        states = {event.id: event.state for event in self.get_events(run)}
        return {i: states.get(i, "pool") for i in self.get_frame_drives() if i not in held_out}

    def get_region_states(self, run: RunRecord) -> dict[str, FrameState]:
        """Return the state in `run` of each region that was ever sent or labelled."""
        return {event.id: event.state for event in self.get_events(run) if is_region_id(event.id)}

    def get_training_ids(self, run: RunRecord, record: RoundRecord) -> list[str]:
        """Return the unit ids that the round `record` of `run` trained on, in data set order."""
        states = {e.id: e.state for e in self.get_events(run) if e.number <= record.seen}
        indices = {
            frame_id: index
            for index, frame_id in enumerate(self.get_frame_drives())
            if states.get(frame_id) != "rejected"
        }
        return sort_unit_ids((i for i, state in states.items() if state == "labelled"), indices)

    def get_fingerprints(self) -> dict[tuple[str, str], str]:
        """Return scan fingerprints by frame id and a label version or an exported file's stem."""
        rows = self._execute("SELECT frame, key, fingerprint FROM fingerprints")
        return {(frame_id, key): fingerprint for frame_id, key, fingerprint in rows}

    def load_scores(self, run: RunRecord, batch: int) -> Scores | None:
        """Load the sample of scores stored for `batch` of `run`; None if no model scored it."""
        query = "SELECT 1 FROM batches WHERE run = ? AND number = ? AND scored"
        is_scored = self._execute(query, run.number, batch)
        return Scores.load(self.get_scores_path(run, batch)) if is_scored else None

    def models(self, keys: Sequence[str], device: Any = None) -> list[Model]:
        """Load the checkpoints `keys`, from `RoundRecord.models`, onto `device`."""
        return [load_checkpoint(self.get_model_path(key), device) for key in keys]

    def get_model_path(self, key: str) -> Path:
        return self.directory / "models" / f"{key}.safetensors"

    def get_scores_path(self, run: RunRecord, batch: int) -> Path:
        return self.directory / "scores" / f"{run.number}-{batch}.safetensors"


def _parse_round(text: str | None) -> RoundRecord | None:
    if text is None:
        return None
    fields = json.loads(text)
    return RoundRecord(**fields | {"models": tuple(fields["models"])})
