"""LAZ decompression, through lazrs.

lazrs allocates whatever a file declares, and aborts the process if that fails. So every size is
first checked against the file size.
"""

import os
import struct
from typing import Any, BinaryIO

import lazrs  # type: ignore[import-untyped]
import numpy as np
import torch

import dal3d
from dal3d.data.scan import Array

# A chunk's layers in each of LAS 1.4's point formats, without one for each extra byte.
_LAYER_COUNTS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}
# x and y are always decompressed.
_SELECTED_FIELDS = lazrs.SELECTIVE_DECOMPRESS_Z | lazrs.SELECTIVE_DECOMPRESS_INTENSITY
_ITEMS_OFFSET = 32  # in the LASzip record: a count, then each item's type, size and version

type Chunks = list[tuple[int, int]]  # (point count, byte count)


def decompress(file: BinaryIO, header: Any, file_size: int) -> Array:
    """Return the bytes of the point records. `file` is positioned at the start of the points."""
    try:
        laszip_record, start = _get_laszip_record(header), file.tell()
        chunks = _read_chunk_table(file, header, lazrs.LazVlr(laszip_record), file_size)
        compressed = file.read(sum(length for _, length in chunks))
        if header.point_format.id in _LAYER_COUNTS:
            _check_layers(compressed, chunks, header.point_format)
        data = np.zeros(header.point_count * header.point_format.size, np.uint8)
        selection = lazrs.DecompressionSelection(_SELECTED_FIELDS)
        # lazrs's threads do not survive a fork, such as that of a DataLoader worker.
        if (
            len(chunks) > 1
            and torch.get_num_threads() > 1
            and os.getpid() == dal3d._IMPORTING_PROCESS
        ):
            lazrs.decompress_points_with_chunk_table(
                compressed, laszip_record, data, chunks, selection
            )
        elif chunks:
            file.seek(start)
            lazrs.LasZipDecompressor(file, laszip_record, selection).decompress_many(data)
    except BaseException as error:
        # A panic in Rust has a class that cannot be imported.
        is_corrupt = isinstance(error, lazrs.LazrsError | ValueError | struct.error)
        if is_corrupt or type(error).__name__ == "PanicException":
            raise ValueError(f"the file is truncated or corrupt: {error}") from error
        raise
    return data


def _get_laszip_record(header: Any) -> bytes:
    if not (records := header.vlrs.get("LasZipVlr")):
        raise ValueError("it has no LASzip record")
    laszip_record, point_format = bytes(records[0].record_data), header.point_format
    default_record = lazrs.LazVlr.new_for_compression(
        point_format.id, point_format.num_extra_bytes
    ).record_data()
    actual, expected = (
        [item[:2] for item in struct.iter_unpack("<3H", record[_ITEMS_OFFSET + 2 :])]
        for record in (laszip_record, default_record)
    )
    if laszip_record[:2] == b"\1\0":
        raise ValueError("it is not in chunks, as LASzip has written since 2.0; save it again")
    if actual != expected or any(
        laszip_record[offset : offset + 2] != default_record[offset : offset + 2]
        for offset in (0, _ITEMS_OFFSET)
    ):
        raise ValueError(f"its LASzip record does not fit point format {point_format.id}")
    return laszip_record


def _read_chunk_table(file: BinaryIO, header: Any, laszip_record: Any, file_size: int) -> Chunks:
    """Read and validate the chunk table, and position `file` at the first chunk."""
    start, count = file.tell(), header.point_count
    (table_offset,) = struct.unpack("<q", file.read(8))
    if table_offset == -1:  # from a writer that could not seek
        file.seek(file_size - 8)
        (table_offset,) = struct.unpack("<q", file.read(8))
    if not start + 8 <= table_offset <= file_size - 8:
        raise ValueError("its chunk table is missing")
    file.seek(table_offset)
    _, chunk_count = struct.unpack("<II", file.read(8))
    available_bytes, stride = table_offset - start - 8, header.point_format.size
    if chunk_count > available_bytes // stride + 1:  # each starts with a raw point
        raise ValueError(f"{available_bytes} bytes cannot hold {chunk_count} chunks")
    file.seek(table_offset)
    chunks: Chunks = lazrs.read_chunk_table_only(file, laszip_record)
    if sum(length for _, length in chunks) > available_bytes:
        raise ValueError(f"its chunks do not fit in {available_bytes} bytes")
    while chunks and chunks[-1][1] < stride:  # Some writers append an empty chunk.
        chunks.pop()
    if not laszip_record.uses_variable_size_chunks():
        chunk_size = laszip_record.chunk_size()
        chunks = [
            (min(chunk_size, count - i * chunk_size), length)
            for i, (_, length) in enumerate(chunks)
        ]
    if sum(point_count for point_count, _ in chunks) != count or any(
        point_count < 1 for point_count, _ in chunks
    ):
        raise ValueError(f"its {len(chunks)} chunks do not hold the header's {count} points")
    file.seek(start + 8)
    return chunks


def _check_layers(compressed: bytes, chunks: Chunks, point_format: Any) -> None:
    """Check the point count and layer sizes that follow the first point of each of `chunks`."""
    sizes, start = (
        struct.Struct(f"<{1 + _LAYER_COUNTS[point_format.id] + point_format.num_extra_bytes}I"),
        0,
    )
    for point_count, length in chunks:
        declared_count, *layers = sizes.unpack_from(compressed, start + point_format.size)
        if declared_count != point_count or point_format.size + sizes.size + sum(layers) != length:
            raise ValueError(f"a chunk does not hold its {point_count} points in {length} bytes")
        start += length
