"""Random access to the messages of a ROS 1 bag or an MCAP file."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from dal3d.data.recordings.storage.base import Storage, Topic
from dal3d.data.recordings.storage.compression import CHUNK_CACHE
from dal3d.data.recordings.storage.parser import UNCOMPRESSED, ByteSource, Chunk, Parser
from dal3d.data.scan import Array


class ChunkedStorage(Storage):
    """Opening reads the summary, if there is one. The first message read loads the index."""

    def __init__(self, parser_type: type[Parser], path: Path) -> None:
        self._parser_type, self._path = parser_type, path
        self._cache_key = object()
        self._index: dict[Topic, Array] | None = None
        self._chunks: list[Chunk] = []
        with path.open("rb", buffering=0) as file:
            parser, has_summary = parser_type(ByteSource(file)), False
            with suppress(ValueError):
                has_summary = parser.parse_summary()
            if not has_summary:
                parser = parser_type(ByteSource(file))
                self.is_truncated = not parser.parse_messages({})
                self._chunks, self._index = parser.chunks, parser.build_index(parser.get_topics())
        self._topics = parser.get_topics()
        self.time_range = parser.time_range or (0, 0)
        counts = Counter[Topic]()
        for channel, topic in self._topics.items():
            counts[topic] += parser.counts[channel]
        self.message_counts = +counts

    def get_index(self, topic: Topic) -> Array:
        if self._index is None:
            with self._path.open("rb", buffering=0) as file:
                parser = self._parser_type(ByteSource(file))
                parser.parse_messages(self._topics)
            self._chunks, self._index = parser.chunks, parser.build_index(self._topics)
        index = self._index[topic]
        if len(index) != self.message_counts[topic]:
            raise ValueError(
                f"is corrupt: its summary lists {self.message_counts[topic]} messages of "
                f"{topic.name}, got {len(index)}; run `mcap recover` or `rosbag reindex`"
            )
        return index

    def read_messages(self, entries: Array, max_bytes: int | None = None) -> Iterator[memoryview]:
        with self._path.open("rb", buffering=0) as handle:
            file = ByteSource(handle)
            for _, chunk_index, position in entries.tolist():
                source = file
                if chunk_index != UNCOMPRESSED:
                    load = partial(self._chunks[chunk_index].read, file)
                    source = ByteSource(CHUNK_CACHE.get_chunk((self._cache_key, chunk_index), load))
                start, size = self._parser_type.locate_payload(source, position)
                yield source.read(start, min(size, max_bytes or size))
