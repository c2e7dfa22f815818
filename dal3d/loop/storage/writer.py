"""Write access to a results directory. Each method is one transaction; `transaction` joins them."""

import dataclasses
import itertools
import json
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock

from dal3d.common.hashing import describe_differences
from dal3d.common.paths import PathLike
from dal3d.data import Frame
from dal3d.data.region import is_region_id
from dal3d.loop.oracle import LabelStatus
from dal3d.loop.storage.reader import StoreReader
from dal3d.loop.storage.schema import (
    DATABASE_FILENAME,
    FORMAT_VERSION,
    MIGRATIONS,
    BatchRecord,
    RoundRecord,
    RunRecord,
)
from dal3d.loop.stored_settings import diff_settings
from dal3d.selection import Pick

_RUN_TABLES = ("events", "event_costs", "picks", "clips", "batches", "rounds", "round_costs")


class LockBusyError(OSError):
    """Another process holds the lock."""


class Store(StoreReader):
    """Opens the results in `directory` for writing, or creates them if it is new or empty."""

    def __init__(self, directory: PathLike) -> None:
        path = Path(directory).expanduser()
        if path.is_file():
            raise NotADirectoryError(f"{directory}: expected a results directory, got a file")
        path.mkdir(parents=True, exist_ok=True)
        names = sorted(entry.name for entry in path.iterdir() if entry.name[0] != ".")
        if not names:
            (path / DATABASE_FILENAME).touch()
        elif not (path / DATABASE_FILENAME).exists():
            raise FileExistsError(
                f"{directory} holds {names[0]!r}; choose a new or empty directory"
            )
        self._locks: dict[str, filelock.BaseFileLock] = {}
        super().__init__(path)

    def _initialize_database(self) -> None:
        with self.transaction():
            version = self._read_version()
            if version == 0 and self._execute("SELECT 1 FROM sqlite_master"):
                raise ValueError(f"{self._database_path} is another program's database")
            if version < FORMAT_VERSION:
                for statement in itertools.chain(*MIGRATIONS[version:]):
                    self._execute(statement)
                self._execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit all writes in the block atomically. It is reentrant, and blocks other writers."""
        if self._db.in_transaction:
            yield
            return
        self._execute("BEGIN IMMEDIATE")
        with self._translate_errors(), self._db:
            yield

    @contextmanager
    def lock(self, name: str, *, wait: bool = True) -> Iterator[None]:
        """Hold the interprocess lock `name`. Unless `wait`, raise `LockBusyError` if it is held."""
        lock = self._locks.setdefault(name, filelock.FileLock(self.directory / "locks" / name))
        try:
            lock.acquire(blocking=wait)
        except filelock.Timeout:
            raise LockBusyError(
                f"cannot acquire lock {name!r} in {self.directory}: another process holds it"
            ) from None
        try:
            yield
        finally:
            lock.release()

    def lock_seed(self, seed: int, *, wait: bool = False) -> AbstractContextManager[None]:
        return self.lock(f"seed-{seed}", wait=wait)

    def clear_if_unused(self) -> bool:
        """Delete everything unless a round exists, so that wrong data can be replaced."""
        with ExitStack() as stack:
            stack.enter_context(self.transaction())
            if self._execute("SELECT 1 FROM rounds LIMIT 1"):
                return False
            for seed in {run.seed for run in self.get_runs()}:
                stack.enter_context(self.lock_seed(seed))
            # A model key covers frame ids but not their content, so it is invalid for other data.
            if (model_directory := self.get_model_path("any").parent).exists():
                shutil.rmtree(model_directory)
            for (table,) in self._execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
                self._execute(f"DELETE FROM {table}")
        return True

    def _insert(self, table: str, rows: Iterable[Sequence[Any]], conflict: str = "ABORT") -> None:
        if values := list(rows):
            query = f"INSERT OR {conflict} INTO {table} VALUES ({', '.join('?' * len(values[0]))})"
            with self.transaction():
                self._db.executemany(query, values)

    def set_note(self, name: str, value: Any) -> None:
        """Store any JSON `value` under `name`."""
        self._insert("notes", [(name, json.dumps(value))], "REPLACE")

    def pin_note(self, name: str, value: dict[str, Any]) -> None:
        """Store `value` under `name`, or raise ValueError if a different one is stored."""
        with self.transaction():
            if (stored := self.get_note(name)) is None:
                self.set_note(name, value)
            elif differences := describe_differences(stored, value):
                raise ValueError(
                    f"{self.directory} holds results for another {name} ({differences}); "
                    "undo the change, or choose a new directory"
                )

    def add_frames(self, frames: Iterable[Frame]) -> None:
        """Append the unknown ones among `frames` to the pool."""
        rows = [(frame.id, frame.drive) for frame in frames]
        if frame_id := next((frame_id for frame_id, _ in rows if is_region_id(frame_id)), None):
            raise ValueError(f"the frame id {frame_id!r} has the form of a region id; rename it")
        self._insert("frames", rows, "IGNORE")

    def add_held_out(self, seed: int, parts: Mapping[str, str]) -> None:
        """Remove frames from the pool of `seed`. `parts` is as `get_held_out` returns it."""
        self._insert("held_out", ((seed, *item) for item in parts.items()), "IGNORE")

    def add_run(
        self, name: str, seed: int, settings: dict[str, Any], stop: Any = None
    ) -> RunRecord:
        """Create or find the run of `name` with `seed`. All its seeds must have equal `settings`.

        `stop` is any JSON value. When it changes, a finished run is marked unfinished.
        """
        stop_json = json.dumps(stop, sort_keys=True)
        with self.transaction():
            query = "SELECT DISTINCT settings FROM runs WHERE name = ?"
            for (stored,) in self._execute(query, name):
                if differences := diff_settings(json.loads(stored), settings):
                    raise self.make_mismatch_error(name, differences)
                settings = json.loads(stored)  # A new seed has the defaults of the others.
            row = None, name, seed, json.dumps(settings), stop_json, None, None
            self._insert("runs", [row], "IGNORE")
            query = "UPDATE runs SET stop = ?, stopped = NULL WHERE number = ? AND stop != ?"
            self._execute(query, stop_json, self.run(name, seed).number, stop_json)
            return self.run(name, seed)

    def make_mismatch_error(self, name: str, differences: str) -> ValueError:
        return ValueError(
            f"{self.directory} holds results of {name!r} with other settings ({differences}); "
            "undo the change, rename the strategy, or choose a new directory"
        )

    def delete_run(self, run: RunRecord) -> None:
        """Delete `run` with its picks and events. Its checkpoints stay cached."""
        with self.transaction():
            for table in _RUN_TABLES:
                self._execute(f"DELETE FROM {table} WHERE run = ?", run.number)
            self._execute("DELETE FROM runs WHERE number = ?", run.number)

    def finish_run(self, run: RunRecord, stopped: str, full: RoundRecord | None) -> None:
        query = "UPDATE runs SET stopped = ?, full = ? WHERE number = ?"
        self._execute(query, stopped, full and json.dumps(dataclasses.asdict(full)), run.number)

    def set_round(self, run: RunRecord, record: RoundRecord) -> None:
        """Add `record` to `run`, or replace the round of the same number."""
        numbers = run.number, record.number, record.frames, record.boxes
        row = *numbers, json.dumps(record.metrics), " ".join(record.models), record.seen
        costs = run.number, record.number, record.regions, record.points, record.segments
        with self.transaction():
            self._insert("rounds", [row], "REPLACE")
            self._insert("round_costs", [costs], "REPLACE")

    def add_batch(self, run: RunRecord, batch: BatchRecord, picks: Sequence[Pick]) -> None:
        """Store `batch` with its `picks`, one per frame or region, and mark those as sent."""
        rows = [
            (run.number, batch.number, rank, pick.id, pick.score, pick.cost, pick.reason)
            for rank, pick in enumerate(picks, 1)
        ]
        with self.transaction():
            self._insert("batches", [(run.number, *dataclasses.astuple(batch))])
            self._insert("picks", rows)
            clips = ((run.number, batch.number, p.id, p.clip.id) for p in picks if p.clip)
            self._insert("clips", clips)
            self.add_events(run, {str(pick.id): LabelStatus("sent") for pick in picks})

    def add_events(self, run: RunRecord, statuses: Mapping[str, LabelStatus]) -> None:
        timestamp = time.time()
        with self.transaction():
            first_number = self._execute("SELECT IFNULL(MAX(number), 0) + 1 FROM events")[0][0]
            events, costs = [], []
            for number, (unit_id, status) in enumerate(statuses.items(), first_number):
                fields = status.state, status.boxes, status.version, timestamp
                events.append((number, run.number, unit_id, *fields))
                if status.points is not None or status.segments is not None:
                    costs.append((run.number, number, status.points, status.segments))
            self._insert("events", events)
            self._insert("event_costs", costs)

    def set_fingerprints(self, fingerprints: Mapping[tuple[str, str], str]) -> None:
        """Store `fingerprints`, which are keyed as `get_fingerprints` returns them."""
        rows = ((*key, fingerprint) for key, fingerprint in fingerprints.items())
        self._insert("fingerprints", rows, "REPLACE")

    def get_frame_statistics(self, model_key: str) -> dict[str, bytes]:
        query = "SELECT frame, statistics FROM frame_statistics WHERE model = ?"
        return dict(self._execute(query, model_key))

    def cache_frame_statistics(self, model_key: str, statistics: Mapping[str, bytes]) -> None:
        self._insert("frame_statistics", ((model_key, *i) for i in statistics.items()), "IGNORE")

    def get_cached_metrics(self, model_key: str, frames_digest: str) -> dict[str, Any] | None:
        query = "SELECT metrics FROM measured WHERE model = ? AND frames = ?"
        rows = self._execute(query, model_key, frames_digest)
        return json.loads(rows[0][0]) if rows else None

    def cache_metrics(self, model_key: str, frames_digest: str, metrics: dict[str, Any]) -> None:
        self._insert("measured", [(model_key, frames_digest, json.dumps(metrics))], "IGNORE")
