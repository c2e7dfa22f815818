"""Indexing of ROS 1 bags and MCAP files, which have the same structure.

Both are a sequence of chunks, each followed by index records, and then a summary. The readers of
`rosbags` and `mcap` iterate by time only, and need the summary, which a truncated file lacks.
"""

import os
import struct
import zlib
from abc import ABC, abstractmethod
from array import array
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from dal3d.data.limits import check_record_size
from dal3d.data.recordings.storage.base import INDEXED_TYPES, Topic
from dal3d.data.recordings.storage.compression import decompress
from dal3d.data.scan import Array

UNCOMPRESSED = -1  # The chunk index of a message that is located by its position in the file.


class ByteSource:
    """Bounds-checked reads from an open file or from bytes."""

    def __init__(self, content: BinaryIO | bytes) -> None:
        self._content: memoryview | int
        if isinstance(content, bytes):
            self._content, self.size = memoryview(content), len(content)
        else:
            self._content, self.size = content.fileno(), os.fstat(content.fileno()).st_size

    def check_range(self, position: int, size: int) -> None:
        """Raise ValueError unless there are `size` bytes at `position`."""
        if not 0 <= position <= position + size <= self.size:
            raise ValueError(
                f"is truncated or corrupt: expected {size} bytes at offset {position}, "
                f"got {self.size} bytes in all"
            )

    def read(self, position: int, size: int) -> memoryview:
        self.check_range(position, size)
        if isinstance(self._content, memoryview):
            return self._content[position : position + size]
        check_record_size(size)
        return memoryview(os.pread(self._content, size, position))

    def unpack(self, position: int, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self.read(position, struct.calcsize(layout)))


@dataclass(frozen=True, slots=True)
class Chunk:
    """`stored_size` bytes at `position` that decompress to `size`. A `crc` of 0 is unknown."""

    position: int
    stored_size: int
    compression: str
    size: int
    crc: int = 0

    def read(self, file: ByteSource) -> bytes:
        """Read and decompress the chunk, or the part of it that a truncated `file` has."""
        stored = file.read(self.position, min(self.stored_size, file.size - self.position))
        if not self.compression:
            return bytes(stored)
        data = decompress(stored, self.compression, self.size)
        if self.crc and len(stored) == self.stored_size and zlib.crc32(data) != self.crc:
            raise ValueError(f"is corrupt: the chunk at offset {self.position} has a wrong CRC")
        return data


class Parser(ABC):
    """Collects the channels, message counts and message locations of `file`.

    A subclass parses one format's records, and reports them to the `add_` methods.
    """

    magic: bytes

    def __init__(self, file: ByteSource) -> None:
        start = bytes(file.read(0, min(file.size, len(self.magic))))
        if not self.magic.startswith(start):
            raise ValueError(f"expected a file that starts with {self.magic!r}, got {start!r}")
        self.file = file
        self.counts = Counter[int]()
        self.time_range: tuple[int, int] | None = None
        self.chunks: list[Chunk] = []
        # Each channel's topic name, schema and encoding, and each schema's message type.
        self.channels: dict[int, tuple[str, int, str]] = {}
        self.schemas: dict[int, str] = {}
        self._entries = defaultdict[int, array[int]](lambda: array("q"))
        self._unindexed: set[int] = set()
        self._first_chunks: dict[int, int] = {}
        # The index records of the last chunk, which may be incomplete until the next record.
        self._pending_index: list[tuple[int, Array, Array]] | None = None
        self._chunk_index, self._chunk_start = UNCOMPRESSED, 0

    @abstractmethod
    def parse_summary(self) -> bool:
        """Fill the topics, `counts` and `time_range` from the summary. Return whether it did."""

    @abstractmethod
    def parse_record(self, source: ByteSource, position: int) -> int | None:
        """Parse the record at `position`. Return its end, or None if it ends the messages."""

    @staticmethod
    @abstractmethod
    def locate_payload(source: ByteSource, position: int) -> tuple[int, int]:
        """Return the position and size of the content of the message record at `position`."""

    def get_topics(self) -> dict[int, Topic]:
        """Return the topic of each channel seen so far."""
        return {
            channel: Topic(name, self.schemas[schema], encoding)
            for channel, (name, schema, encoding) in self.channels.items()
            if schema in self.schemas
        }

    def parse_messages(self, topics: dict[int, Topic]) -> bool:
        """Locate all messages, given any known `topics`. Return whether the file is complete.

        Only a chunk without index records, or with a channel's definition, is decompressed.
        """
        self._unindexed = {key for key, topic in topics.items() if topic.type not in INDEXED_TYPES}
        is_complete = self._parse_records(self.file, len(self.magic))
        self._finish_chunk(is_index_complete=is_complete)
        # A channel is defined in the chunk of its first message, or else in an earlier one.
        for chunk_index in dict.fromkeys([*self._first_chunks.values(), *range(len(self.chunks))]):
            if topics or self.counts.keys() <= self.get_topics().keys():
                break
            self._parse_definitions(self.chunks[chunk_index])
        return is_complete

    def build_index(self, topics: dict[int, Topic]) -> dict[Topic, Array]:
        """Return the result of `Storage.get_index` for those `topics` that have an indexed type."""
        parts = defaultdict[Topic, list[Array]](list)
        for channel, topic in topics.items():
            if topic.type in INDEXED_TYPES:
                parts[topic].append(np.array(self._entries[channel], np.int64).reshape(-1, 3))
        indices = {topic: np.concatenate(arrays) for topic, arrays in parts.items()}
        return {topic: rows[np.lexsort(rows.T[::-1])] for topic, rows in indices.items()}

    def add_time_range(self, start: int, end: int) -> None:
        first, last = self.time_range or (start, end)
        self.time_range = min(first, start), max(last, end)

    def add_chunk(self, chunk: Chunk) -> None:
        self._finish_chunk(is_index_complete=True)
        self.chunks.append(chunk)
        self._pending_index = []

    def add_index(self, channel: int, times: Array, offsets: Array) -> None:
        """Add the int64 log `times` and `offsets` of `channel`'s messages in the last chunk."""
        if self._pending_index is not None and len(times):
            self._pending_index.append((channel, times, offsets))

    def add_message(self, channel: int, time: int, position: int) -> None:
        if time >= 1 << 63:
            raise ValueError(f"is corrupt: expected a log time under 2^63 ns, got {time}")
        self.counts[channel] += 1
        self.add_time_range(time, time)
        self._entries[channel].extend((time, self._chunk_index, self._chunk_start + position))

    def _parse_records(self, source: ByteSource, start: int) -> bool:
        """Parse up to the first invalid record. Return whether the end marker was reached."""
        position: int | None = start
        with suppress(ValueError):
            while position is not None:
                position = self.parse_record(source, position)
        return position is None

    def _parse_definitions(self, chunk: Chunk) -> None:
        parser = type(self)(self.file)
        parser.channels, parser.schemas = self.channels, self.schemas
        parser._parse_records(ByteSource(chunk.read(self.file)), 0)

    def _finish_chunk(self, is_index_complete: bool) -> None:
        pending, self._pending_index = self._pending_index, None
        if pending is None:
            return
        chunk = self.chunks[-1]
        location = (
            (len(self.chunks) - 1, 0) if chunk.compression else (UNCOMPRESSED, chunk.position)
        )
        if not (pending and is_index_complete):
            self._chunk_index, self._chunk_start = location
            with suppress(ValueError) if not is_index_complete else nullcontext():
                self._parse_records(ByteSource(chunk.read(self.file)), 0)
            self._chunk_index, self._chunk_start = UNCOMPRESSED, 0
            return
        for channel, times, offsets in pending:
            self.counts[channel] += len(times)
            self._first_chunks.setdefault(channel, len(self.chunks) - 1)
            self.add_time_range(int(times[0]), int(times[-1]))
            if channel not in self._unindexed:
                rows = np.full((len(times), 3), location[0], np.int64)
                rows[:, 0], rows[:, 2] = times, offsets + location[1]
                self._entries[channel].frombytes(rows.tobytes())
