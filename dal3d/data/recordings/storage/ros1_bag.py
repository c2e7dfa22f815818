"""The records of a ROS 1 bag, format 2.0."""

from enum import IntEnum

import numpy as np

from dal3d.data.recordings.storage.parser import ByteSource, Chunk, Parser

_NANOSECONDS = 1_000_000_000
_MAX_HEADER_FIELDS = 256
_BAG_HEADER_BYTES = 4096


class _Opcode(IntEnum):
    MESSAGE = 2
    INDEX = 4
    CHUNK = 5
    CHUNK_INFO = 6
    CONNECTION = 7


class _Header(dict[bytes, bytes]):
    """The fields in `data`, each a length followed by name=value."""

    def __init__(self, data: bytes) -> None:
        position = 0
        for _ in range(_MAX_HEADER_FIELDS):
            if position >= len(data):
                break
            end = position + 4 + int.from_bytes(data[position : position + 4], "little")
            name, _, value = data[position + 4 : end].partition(b"=")
            self[name], position = value, end

    def __missing__(self, name: bytes) -> bytes:
        raise ValueError(f"is corrupt: expected a record with the field {name.decode()!r}")

    def get_integer(self, name: bytes, max_bytes: int = 4) -> int:
        return int.from_bytes(self[name][:max_bytes], "little")

    def get_time(self, name: bytes) -> int:
        nanoseconds, seconds = divmod(self.get_integer(name, 8), 1 << 32)
        return seconds * _NANOSECONDS + nanoseconds


def _read_record(source: ByteSource, position: int) -> tuple[int, _Header, int, int]:
    """Return the opcode, header, data position and data size of the record at `position`."""
    (header_size,) = source.unpack(position, "<I")
    data = bytes(source.read(position + 4, header_size + 4))
    header, size = _Header(data[:-4]), int.from_bytes(data[-4:], "little")
    return header.get_integer(b"op"), header, position + header_size + 8, size


class BagParser(Parser):
    magic = b"#ROSBAG V2.0\n"

    def __init__(self, file: ByteSource) -> None:
        super().__init__(file)
        if b"encryptor=rosbag/Aes" in bytes(file.read(0, min(file.size, _BAG_HEADER_BYTES))):
            raise ValueError("is encrypted; run `rosbag decrypt`")

    def parse_summary(self) -> bool:
        _, bag_header, _, _ = _read_record(self.file, len(self.magic))
        position = bag_header.get_integer(b"index_pos", 8)
        if not position:
            return False
        for _ in range(sum(map(bag_header.get_integer, (b"conn_count", b"chunk_count")))):
            opcode, header, start, size = _read_record(self.file, position)
            data, position = self.file.read(start, size), start + size
            if opcode == _Opcode.CONNECTION:
                self._add_connection(header, data)
                continue
            self.add_time_range(header.get_time(b"start_time"), header.get_time(b"end_time"))
            for channel, count in np.frombuffer(data, "<u4").reshape(-1, 2).tolist():
                self.counts[channel] += count
        return True

    def parse_record(self, source: ByteSource, position: int) -> int | None:
        opcode, header, start, size = _read_record(source, position)
        if opcode == _Opcode.CHUNK and source is self.file:
            compression = header[b"compression"].decode().replace("none", "")
            self.add_chunk(Chunk(start, size, compression, header.get_integer(b"size")))
        source.check_range(start, size)
        match opcode:
            case _Opcode.INDEX:
                rows = np.frombuffer(source.read(start, size), "<u4").reshape(-1, 3)
                seconds, nanoseconds, offsets = rows.T.astype(np.int64)
                times = seconds * _NANOSECONDS + nanoseconds
                self.add_index(header.get_integer(b"conn"), times, offsets)
            case _Opcode.MESSAGE:
                self.add_message(header.get_integer(b"conn"), header.get_time(b"time"), position)
            case _Opcode.CONNECTION:
                self._add_connection(header, source.read(start, size))
            case _Opcode.CHUNK_INFO:
                return None
        return start + size

    @staticmethod
    def locate_payload(source: ByteSource, position: int) -> tuple[int, int]:
        opcode, _, start, size = _read_record(source, position)
        if opcode == _Opcode.CONNECTION:  # Some writers index a first message at its connection.
            opcode, _, start, size = _read_record(source, start + size)
        if opcode != _Opcode.MESSAGE:
            raise ValueError(f"is corrupt: expected a message record, got opcode {opcode}")
        return start, size

    def _add_connection(self, header: _Header, data: memoryview) -> None:
        channel = header.get_integer(b"conn")
        self.schemas[channel] = _Header(bytes(data))[b"type"].decode()
        self.channels[channel] = header[b"topic"].decode(), channel, "ros1"
