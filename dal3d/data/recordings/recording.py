"""The messages of a recording, across its files."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.recordings.messages import (
    NANOSECONDS,
    STAMP_BYTES,
    deserialise_message,
    parse_stamp,
)
from dal3d.data.recordings.storage import open_storage
from dal3d.data.recordings.storage.base import Storage, Topic
from dal3d.data.recordings.storage.compression import ZSTD_MAGIC, decompress_message

# Stamps further apart than this come from different clocks, such as a sensor's uptime and UTC.
MAX_CLOCK_DIFFERENCE = 10 * NANOSECONDS


@dataclass(frozen=True)
class MessageRange:
    """The messages of `topic` at `indices` in the file `path`, in order of log time."""

    path: Path
    storage: Storage
    topic: Topic
    indices: range

    @classmethod
    def open(cls, path: Path, topic: Topic, index: int) -> "MessageRange":
        """Return the range of the one message at `index`."""
        storage = open_storage(path)
        if index >= (count := storage.message_counts.get(topic, 0)):
            raise ValueError(
                f"{path}: has changed since it was opened: expected over {index} messages of "
                f"{topic.name}, got {count}"
            )
        return cls(path, storage, topic, range(index, index + 1))

    def __str__(self) -> str:
        return f"{self.path}, {self.topic.name} message {self.indices.start}"

    def __iter__(self) -> Iterator["MessageRange"]:
        """Yield a range for each message."""
        return (self.select(index, index + 1) for index in self.indices)

    def select(self, start: int, stop: int) -> "MessageRange":
        """Return the topic's messages from the index `start` up to `stop`."""
        return MessageRange(self.path, self.storage, self.topic, range(start, stop))

    def get_log_times(self) -> list[int]:
        with prefix_errors_with_path(self.path):
            index = self.storage.get_index(self.topic)
        return list(index[self.indices.start : self.indices.stop, 0].tolist())

    def read_bytes(self, max_bytes: int | None = None) -> list[memoryview]:
        """Read each serialised message, or at least its first `max_bytes`."""
        with prefix_errors_with_path(self):
            entries = self.storage.get_index(self.topic)[self.indices.start : self.indices.stop]
            messages = list(self.storage.read_messages(entries, max_bytes))
            if self.topic.encoding == "cdr" and any(data[:4] == ZSTD_MAGIC for data in messages):
                messages = list(self.storage.read_messages(entries)) if max_bytes else messages
                return list(map(decompress_message, messages))
            return messages

    def read(self) -> list[Any]:
        """Read and deserialise each message."""
        messages = self.read_bytes()
        with prefix_errors_with_path(self):
            return [deserialise_message(data, self.topic) for data in messages]

    def read_stamps(self) -> list[int]:
        """Read each header's stamp in nanoseconds; where it is 0, the log time."""
        pairs = zip(self.read_bytes(STAMP_BYTES), self.get_log_times(), strict=True)
        with prefix_errors_with_path(self):
            return [parse_stamp(data, self.topic) or log_time for data, log_time in pairs]


class Recording:
    """The files at `paths`, which are the consecutive parts of one recording."""

    def __init__(self, *paths: Path) -> None:
        self.name, self.is_truncated = str(paths[0]), False
        # The storages are not kept, so that their indices can be evicted.
        self._time_ranges: dict[Topic, dict[Path, tuple[int, int]]] = {}
        for path in paths:
            storage = open_storage(path)
            self.is_truncated |= storage.is_truncated
            for topic in storage.message_counts:
                self._time_ranges.setdefault(topic, {})[path] = storage.time_range
        self.topics = sorted(self._time_ranges)

    def find_topics(self, *types: str) -> list[Topic]:
        """Return the topics with one of the message `types`, in order of name."""
        return [topic for topic in self.topics if topic.type in types]

    def find_first_messages(self, topic: Topic, count: int = 1) -> Iterator[MessageRange]:
        """Yield the first `count` messages of `topic`, in a range for each file."""
        for path in self._time_ranges[topic]:
            if count > 0:
                first = MessageRange.open(path, topic, 0)
                available = first.storage.message_counts[topic]
                yield first.select(0, min(count, available))
                count -= available

    def find_messages(self, topic: Topic, start: int, end: int) -> Iterator[MessageRange]:
        """Yield the messages of `topic` logged from `start` to `end`, in a range for each file."""
        for path, (file_start, file_end) in self._time_ranges[topic].items():
            if file_start <= end and start <= file_end:
                first = MessageRange.open(path, topic, 0)
                with prefix_errors_with_path(path):
                    log_times = first.storage.get_index(topic)[:, 0]
                yield first.select(bisect_left(log_times, start), bisect_right(log_times, end))
