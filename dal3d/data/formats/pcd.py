"""The Point Cloud Library's format: ascii, binary and binary_compressed.

pypcd4 and Open3D fail on the `_` padding fields that PCL and labelling tools write, so the header
is parsed here. Every size that it declares is checked against the file before allocation.
"""

import itertools
import struct
from collections.abc import Callable
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from dal3d.data.formats.binary import read_remaining_bytes
from dal3d.data.formats.text import make_length_error, open_body_lines, read_header, read_rows
from dal3d.data.limits import check_point_count
from dal3d.data.scan import FIELDS, Array, Scan, check_field_names, make_record_dtype

_MAX_POINT_BYTES = 1 << 20
# LZF's longest match turns 3 bytes into 264.
_MAX_LZF_RATIO = 88
_TYPES = {f"{type_code}{size}" for type_code in "UI" for size in (1, 2, 4, 8)} | {"F4", "F8"}

type Header = dict[str, list[str]]


@dataclass(frozen=True)
class _Field:
    name: str
    type: np.dtype[Any]
    count: int

    @property
    def size(self) -> int:
        return self.type.itemsize * self.count


def read(path: Path) -> Scan:
    """Read the PCD file at `path`."""
    with path.open("rb") as file:
        header = {key.upper(): values for key, *values in read_header(file, "DATA")}
        fields, point_count = _parse_fields(header), _parse_point_count(header)
        encoding = " ".join(header["DATA"]).lower()
        if encoding not in _DECODERS:
            raise ValueError(f"DATA must be one of {', '.join(_DECODERS)}, got {encoding!r}")
        check_point_count(point_count)
        decoded = _DECODERS[encoding](file, fields, point_count)
    position = np.array(header.get("VIEWPOINT", [])[:3], np.float64)
    viewpoint = position if len(position) == 3 else None
    if isinstance(decoded, dict):
        return Scan.from_fields(decoded, viewpoint)
    return Scan.from_records(decoded, viewpoint)


def _parse_integers(header: Header, key: str, count: int) -> list[int]:
    tokens = header.get(key, [])
    if len(tokens) != count or not all(token.isdecimal() for token in tokens):
        raise ValueError(f"{key} must have {count} integer(s), got {' '.join(tokens)!r}")
    return [int(token) for token in tokens]


def _parse_fields(header: Header) -> list[_Field]:
    names, type_codes = header.get("FIELDS", []), header.get("TYPE", [])
    if not names or len(type_codes) != len(names):
        raise ValueError(f"FIELDS and TYPE must be equally long, got {names} and {type_codes}")
    sizes = _parse_integers(header, "SIZE", len(names))
    counts = _parse_integers({"COUNT": ["1"] * len(names)} | header, "COUNT", len(names))
    fields = []
    for name, type_code, size, count in zip(names, type_codes, sizes, counts, strict=True):
        if f"{type_code.upper()}{size}" not in _TYPES:
            raise ValueError(f"field {name} has TYPE {type_code} and SIZE {size}, which PCD lacks")
        if count > 1 and name.lower() in FIELDS:
            raise ValueError(f"field {name} must have a COUNT of 1, got {count}")
        if count:
            fields.append(_Field(name, np.dtype(f"<{type_code.lower()}{size}"), count))
    if not 0 < (size := sum(field.size for field in fields)) <= _MAX_POINT_BYTES:
        raise ValueError(f"a point must have 1 to {_MAX_POINT_BYTES} bytes, got {size}")
    check_field_names([field.name for field in fields if field.count == 1])
    return fields


def _parse_point_count(header: Header) -> int:
    if "POINTS" in header:
        return _parse_integers(header, "POINTS", 1)[0]
    return _parse_integers(header, "WIDTH", 1)[0] * _parse_integers(header, "HEIGHT", 1)[0]


def _compute_offsets(fields: list[_Field], sizes: list[int]) -> dict[_Field, int]:
    """Map each scalar, non-padding field of `fields` to its offset, given their `sizes`."""
    pairs = zip(fields, itertools.accumulate(sizes, initial=0), strict=False)
    return {field: start for field, start in pairs if field.count == 1 and field.name != "_"}


def _decode_ascii(file: BufferedReader, fields: list[_Field], point_count: int) -> dict[str, Array]:
    counts = [field.count for field in fields]
    with open_body_lines(file) as lines:
        rows = read_rows(lines, point_count, sum(counts))
        if extra_count := sum(1 for _ in lines):
            raise make_length_error(point_count, point_count, point_count + extra_count, "lines")
    return {field.name: rows[:, start] for field, start in _compute_offsets(fields, counts).items()}


def _decode_binary(file: BufferedReader, fields: list[_Field], point_count: int) -> Array:
    body = read_remaining_bytes(file)
    sizes = [field.size for field in fields]
    stride = sum(sizes)
    # PCL pads its files with zeros.
    if len(body) < point_count * stride or body[point_count * stride :].tobytes().strip(b"\0\r\n"):
        raise make_length_error(point_count, point_count * stride, len(body), "bytes")
    values = [
        (field.name, field.type, start) for field, start in _compute_offsets(fields, sizes).items()
    ]
    return np.ndarray(point_count, make_record_dtype(values, stride), body)


def _decode_compressed(
    file: BufferedReader, fields: list[_Field], point_count: int
) -> dict[str, Array]:
    import lzf  # type: ignore[import-not-found]

    body = read_remaining_bytes(file)
    if not point_count and not body.any():
        return {field.name: np.empty(0) for field in fields}
    compressed_size, raw_size = struct.unpack("<II", body[:8].tobytes().ljust(8, b"\0"))
    if len(body) < 8 + compressed_size:
        raise make_length_error(point_count, 8 + compressed_size, len(body), "compressed bytes")
    # The layout is field-major.
    sizes = [field.size * point_count for field in fields]
    if raw_size != sum(sizes):
        raise make_length_error(point_count, sum(sizes), raw_size, "bytes")
    if raw_size > min(compressed_size * _MAX_LZF_RATIO, 2**31 - 2):
        raise ValueError(f"{compressed_size} compressed bytes cannot be decompressed to {raw_size}")
    data = lzf.decompress(body[8 : 8 + compressed_size].tobytes(), raw_size)
    if data is None or len(data) != raw_size:
        raise ValueError("its compressed data is corrupt")
    return {
        field.name: np.ndarray(point_count, field.type, data, start)
        for field, start in _compute_offsets(fields, sizes).items()
    }


_DECODERS: dict[str, Callable[[BufferedReader, list[_Field], int], Array | dict[str, Array]]] = {
    "ascii": _decode_ascii,
    "binary": _decode_binary,
    "binary_compressed": _decode_compressed,
}
