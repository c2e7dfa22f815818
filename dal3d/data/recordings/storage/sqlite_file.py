"""The SQLite storage of ROS 2 bags."""

import os
import sqlite3
import threading
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from dal3d.data.limits import check_record_size
from dal3d.data.recordings.storage.base import INDEXED_TYPES, Storage, Topic
from dal3d.data.scan import Array

_ROW = np.dtype((np.int64, 3))


class _Connection(sqlite3.Connection):
    """A read-only connection to `uri`, which closes when its last reference is dropped."""

    def __init__(self, uri: str) -> None:
        super().__init__(uri, uri=True, check_same_thread=False)

    def __del__(self) -> None:
        with suppress(sqlite3.Error):  # It failed to open.
            self.close()


@lru_cache(maxsize=32)
def _get_cached_connection(uri: str, key: Hashable) -> _Connection:
    """Reuse a connection to `uri` for equal `key`s: opening one costs more than reading a pose."""
    return _Connection(uri)


class SqliteStorage(Storage):
    """Opening reads the columns before `data` in each row of the table `messages`."""

    def __init__(self, path: Path) -> None:
        # An interrupted recorder leaves its last messages in a journal. Without one, `immutable`
        # keeps SQLite from creating files beside the recording.
        self._has_journal = Path(f"{path.resolve()}-wal").exists()
        mode = "mode=ro" if self._has_journal else "immutable=1"
        self._uri, self._cache_key = f"{path.resolve().as_uri()}?{mode}", object()
        with self._connect() as connection:
            channels = connection.execute("SELECT id, name, type, serialization_format FROM topics")
            topics = {row[0]: Topic(*map(str, row[1:])) for row in channels}
            messages = connection.execute("SELECT timestamp, topic_id, rowid FROM messages")
            rows = np.fromiter(messages, _ROW)
        rows = rows[np.lexsort(rows.T[::-1])]
        self.time_range = (int(rows[0, 0]), int(rows[-1, 0])) if len(rows) else (0, 0)
        self.message_counts, self._index = {}, {}
        for topic in set(topics.values()):
            mask = np.isin(rows[:, 1], [key for key in topics if topics[key] == topic])
            if mask.any():
                self.message_counts[topic] = int(mask.sum())
            if topic.type in INDEXED_TYPES:
                self._index[topic] = rows[mask]

    def get_index(self, topic: Topic) -> Array:
        return self._index[topic]

    def read_messages(self, entries: Array, max_bytes: int | None = None) -> Iterator[memoryview]:
        with self._connect() as connection:
            for row_id in entries[:, 2].tolist():
                with connection.blobopen("messages", "data", row_id, readonly=True) as blob:
                    check_record_size(len(blob))
                    yield memoryview(blob.read(max_bytes or -1))

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._has_journal:  # Its locks must not outlive the read, or cross a fork.
                with closing(_Connection(self._uri)) as connection:
                    yield connection
            else:
                key = self._cache_key, os.getpid(), threading.get_ident()
                yield _get_cached_connection(self._uri, key)
        except (sqlite3.Error, TypeError, OverflowError) as error:
            raise ValueError(
                f"expected the SQLite database of a ROS 2 bag, got {str(error)!r}; "
                "if it is truncated, `sqlite3 FILE .recover` extracts its complete messages"
            ) from error
