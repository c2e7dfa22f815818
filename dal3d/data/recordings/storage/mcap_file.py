"""The records of an MCAP file."""

import io
import struct
from collections.abc import Callable

import numpy as np
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.records import Channel, Schema, Statistics

from dal3d.data.recordings.storage.parser import ByteSource, Chunk, Parser

_PREFIX_BYTES = 9  # A record's opcode and size.
_MESSAGE_HEADER_BYTES = 22
_FOOTER_BYTES = 20


def _decode_record[T](read: Callable[[ReadDataStream], T], data: memoryview) -> T:
    try:
        return read(ReadDataStream(io.BytesIO(data)))
    except (McapError, struct.error) as error:
        raise ValueError(f"is corrupt: a record of {len(data)} bytes is incomplete") from error


class McapParser(Parser):
    magic = b"\x89MCAP0\r\n"

    def parse_summary(self) -> bool:
        footer_position = self.file.size - len(self.magic) - _FOOTER_BYTES
        if self.file.read(footer_position + _FOOTER_BYTES, len(self.magic)) != self.magic:
            return False
        (position,) = self.file.unpack(footer_position, "<Q")
        while 0 < position < footer_position:
            opcode, size = self.file.unpack(position, "<BQ")
            if opcode == Opcode.STATISTICS:
                data = self.file.read(position + _PREFIX_BYTES, size)
                statistics = _decode_record(Statistics.read, data)
                self.counts.update(statistics.channel_message_counts)
                self.add_time_range(statistics.message_start_time, statistics.message_end_time)
            elif opcode in (Opcode.SCHEMA, Opcode.CHANNEL):
                self.parse_record(self.file, position)
            position += _PREFIX_BYTES + size
        # Every part of the summary is optional.
        return bool(self.counts) and self.counts.keys() <= self.get_topics().keys()

    def parse_record(self, source: ByteSource, position: int) -> int | None:
        opcode, size = source.unpack(position, "<BQ")
        start = position + _PREFIX_BYTES
        if opcode == Opcode.CHUNK and source is self.file:
            chunk_size, crc, name_size = source.unpack(start + 16, "<QII")
            compression = str(source.read(start + 32, name_size), "utf-8")
            (stored_size,) = source.unpack(start + 32 + name_size, "<Q")
            self.add_chunk(Chunk(start + 40 + name_size, stored_size, compression, chunk_size, crc))
        source.check_range(start, size)
        match opcode:
            case Opcode.MESSAGE_INDEX:
                channel, index_size = source.unpack(start, "<HI")
                rows = np.frombuffer(source.read(start + 6, index_size), "<i8").reshape(-1, 2)
                self.add_index(channel, rows[:, 0], rows[:, 1])
            case Opcode.MESSAGE:
                channel, _, time = source.unpack(start, "<HIQ")
                self.add_message(channel, time, position)
            case Opcode.SCHEMA:
                schema = _decode_record(Schema.read, source.read(start, size))
                self.schemas[schema.id] = schema.name
            case Opcode.CHANNEL:
                record = _decode_record(Channel.read, source.read(start, size))
                self.schemas[0] = ""  # The id of a channel without a schema.
                self.channels[record.id] = record.topic, record.schema_id, record.message_encoding
            case Opcode.DATA_END | Opcode.FOOTER:
                return None
            case 0:
                raise ValueError(f"is corrupt: got opcode 0 at offset {position}")
        return start + size

    @staticmethod
    def locate_payload(source: ByteSource, position: int) -> tuple[int, int]:
        opcode, size = source.unpack(position, "<BQ")
        if opcode != Opcode.MESSAGE:
            raise ValueError(f"is corrupt: expected a message record, got opcode {opcode}")
        return position + _PREFIX_BYTES + _MESSAGE_HEADER_BYTES, size - _MESSAGE_HEADER_BYTES
