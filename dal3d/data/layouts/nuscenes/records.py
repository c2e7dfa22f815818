"""The rows of nuScenes' JSON tables, decoded in chunks so that memory is independent of size."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from dal3d.data.limits import MAX_TABLE_BYTES, check_file_size

CHUNK_BYTES = 4 << 20
_MAX_BUFFER_BYTES = 64 << 20
_search_row_boundary = re.compile(rb"\}\s*(,)\s*\{").search

type Vector = tuple[float, float, float]
type Quaternion = tuple[float, float, float, float]


class Record(msgspec.Struct, gc=False):
    token: str


class Category(Record):
    name: str
    index: int | None = None


class Scene(Record):
    name: str


class SensorRecord(Record):
    channel: str
    modality: str


class Sample(Record):
    scene_token: str


class Instance(Record):
    category_token: str


class TransformRecord(Record):
    translation: Vector
    rotation: Quaternion


class CalibratedSensor(TransformRecord):
    sensor_token: str
    camera_intrinsic: list[Vector] | None = None


class SampleData(Record):
    sample_token: str
    ego_pose_token: str
    calibrated_sensor_token: str
    timestamp: float
    is_key_frame: bool
    filename: str
    prev: str = ""


class Annotation(msgspec.Struct, gc=False):
    sample_token: str
    instance_token: str
    translation: Vector
    size: Vector
    rotation: Quaternion


class Lidarseg(msgspec.Struct, gc=False):
    sample_data_token: str
    filename: str


def read_chunks[T](path: Path, row_type: type[T]) -> Iterator[list[T]]:
    """Yield the rows of the JSON array in `path` as lists of `row_type`."""
    check_file_size(path, MAX_TABLE_BYTES)
    decoder = msgspec.json.Decoder(list[row_type])  # type: ignore[valid-type]
    with path.open("rb") as file:
        buffer = bytearray(file.read(3).removeprefix(b"\xef\xbb\xbf"))
        while True:
            buffer += (block := file.read(CHUNK_BYTES))
            is_last = len(block) < CHUNK_BYTES
            boundary = _search_row_boundary(buffer, len(buffer) - len(block) // 2)
            try:
                if is_last:
                    yield decoder.decode(buffer)
                    return
                if boundary:
                    # A match inside a string or a nested value leaves invalid JSON before it.
                    yield decoder.decode(buffer[: boundary.start(1)] + b"]")
                    buffer[: boundary.end(1)] = b"["
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                if is_last or isinstance(error, msgspec.ValidationError):
                    # The row index in the message counts from the start of the chunk.
                    cause = re.sub(r"\$\[\d+\]", "row", str(error))
                    raise ValueError(f"{path}: is truncated, or not a table: {cause}") from error
            if len(buffer) > _MAX_BUFFER_BYTES:
                raise ValueError(
                    f"{path}: is not valid JSON, or has a row of over {_MAX_BUFFER_BYTES >> 20} MiB"
                )


def read_rows[T](path: Path, row_type: type[T]) -> Iterator[T]:
    """Yield each row of the table `path` as a `row_type`."""
    for chunk in read_chunks(path, row_type):
        yield from chunk
