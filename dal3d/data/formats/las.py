"""LAS and LAZ files, through laspy."""

import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dal3d.data.formats.text import make_length_error
from dal3d.data.limits import check_point_count
from dal3d.data.scan import Array, Scan

# The signature, the offset of the points, and the count of variable-length records before them.
_HEADER = struct.Struct("<4s92xII")
_RECORD_HEADER_BYTES = 54
_EXTRA_NAMES = ("gps_time", "red", "green", "blue", "nir", "user_data", "point_source_id")


def read(path: Path) -> Scan:
    """Read the LAS or LAZ file at `path`."""
    import laspy  # type: ignore[import-untyped]

    file_size = path.stat().st_size
    with path.open("rb") as file:
        signature, start, record_count = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if signature != b"LASF" or not record_count * _RECORD_HEADER_BYTES <= start <= file_size:
            raise ValueError("expected a LAS header; the file is truncated, or not LAS or LAZ")
        file.seek(0)
        try:
            header = laspy.LasHeader.read_from(file)
            record_dtype = header.point_format.dtype()
        except (laspy.LaspyException, ValueError, ArithmeticError, struct.error) as error:
            raise ValueError(f"the file is truncated or corrupt: {error!r}") from error
        if not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
            raise ValueError(f"its scales {header.scales} or offsets {header.offsets} are corrupt")
        check_point_count(header.point_count, record_dtype.itemsize)
        file.seek(start)
        if header.are_points_compressed:
            from dal3d.data.formats.laz import decompress

            data = decompress(file, header, file_size)
        else:
            _check_length(header, file_size)
            data = np.fromfile(file, np.uint8, header.point_count * record_dtype.itemsize)
    return _build_scan(data.view(record_dtype), header)


def _check_length(header: Any, file_size: int) -> None:
    """Check `file_size` against `header`. An interrupted writer leaves a point count of 0."""
    start, count, stride = header.offset_to_point_data, header.point_count, header.point_format.size
    trailer_offsets = header.start_of_first_evlr, header.start_of_waveform_data_packet_record
    length = min([file_size, *(offset for offset in trailer_offsets if offset >= start)]) - start
    if length // stride != count:
        raise make_length_error(count, count * stride, length, "bytes")


def _build_scan(records: Array, header: Any) -> Scan:
    fields = {"intensity": records["intensity"]}
    with np.errstate(over="ignore"):
        for name, scale, offset in zip("XYZ", header.scales, header.offsets, strict=True):
            fields[name] = records[name] * scale
            fields[name] += offset
    extras = {name: records[name] for name in _EXTRA_NAMES if name in (records.dtype.names or ())}
    for dimension in header.point_format.extra_dimensions:
        if dimension.num_elements == 1:
            values, scales = records[dimension.name], dimension.scales
            with np.errstate(over="ignore", invalid="ignore"):
                extras[dimension.name] = (
                    values if scales is None else values * scales + dimension.offsets
                )
    return replace(Scan.from_fields(fields), extras=extras)
