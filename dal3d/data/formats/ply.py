"""The vertices of a PLY file, ascii or binary.

The header is parsed here, since no permissively licensed reader exposes a vertex's intensity.
Other elements are only measured, to detect a wrong vertex count.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dal3d.data.formats.binary import read_remaining_bytes
from dal3d.data.formats.text import make_length_error, open_body_lines, read_header, read_rows
from dal3d.data.limits import check_point_count
from dal3d.data.scan import Array, Scan, check_field_names, make_record_dtype

_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {
    **{"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"},
    **{"float": "f4", "double": "f8", "float16": "f2", "float32": "f4", "float64": "f8"},
    **{
        f"{type_name}{8 * n}": f"{type_name[0]}{n}"
        for type_name in ("int", "uint")
        for n in (1, 2, 4, 8)
    },
}


@dataclass(frozen=True)
class _Element:
    name: str
    count: int
    # A name, a type and, for a list, the type of its length.
    properties: list[tuple[str, str, str | None]] = field(default_factory=list)


def read(path: Path) -> Scan:
    """Read the vertices of the PLY file at `path`."""
    with path.open("rb") as file:
        byte_order, elements = _parse_header(read_header(file, "end_header"))
        vertices = [element for element in elements if element.name == "vertex"]
        names = [element.name for element in elements]
        if not vertices or len({*names}) < len(names):
            raise ValueError(f"expected an element named vertex, and none twice; got {names}")
        check_point_count(vertices[0].count)
        check_field_names([name for name, _, length in vertices[0].properties if not length])
        if byte_order:
            return _read_binary(read_remaining_bytes(file), byte_order, elements, vertices[0])
        return _read_ascii(file, elements, vertices[0])


def _parse_header(header: list[list[str]]) -> tuple[str, list[_Element]]:
    """Parse `header` into the byte order, which is empty for ascii, and the elements."""
    byte_order = None
    elements: list[_Element] = []
    for tokens in header:
        match [token.lower() for token in tokens]:
            case ["ply"] | ["end_header"] | ["comment" | "obj_info", *_]:
                pass
            case ["format", encoding, _] if encoding in _BYTE_ORDERS:
                byte_order = _BYTE_ORDERS[encoding]
            case ["element", name, count] if count.isdecimal() and len(count) < 19:
                elements.append(_Element(name, int(count)))
            case ["property", type_name, name] if elements and type_name in _TYPES:
                elements[-1].properties.append((name, _TYPES[type_name], None))
            case ["property", "list", length, type_name, name] if (
                elements and type_name in _TYPES and _TYPES.get(length, "f")[0] != "f"
            ):
                elements[-1].properties.append((name, _TYPES[type_name], _TYPES[length]))
            case _:
                raise ValueError(f"expected a line of a PLY header, got {' '.join(tokens)!r:.80}")
    if byte_order is None:
        raise ValueError("expected a header line such as 'format ascii 1.0'")
    return byte_order, elements


def _read_ascii(file: BinaryIO, elements: list[_Element], vertex: _Element) -> Scan:
    if any(length for _, _, length in vertex.properties):
        raise ValueError("its vertices have a list property, which only a binary PLY may have")
    vertex_index = elements.index(vertex)
    lines_before, lines_after = (
        sum(element.count for element in part if element.properties)
        for part in (elements[:vertex_index], elements[vertex_index + 1 :])
    )
    with open_body_lines(file) as lines:
        other_line_count = sum(1 for _ in zip(range(lines_before), lines, strict=False))
        rows = read_rows(lines, vertex.count, len(vertex.properties))
        other_line_count += sum(1 for _ in lines)
    if other_line_count != lines_before + lines_after:
        count = vertex.count
        raise make_length_error(
            count, count + lines_before + lines_after, count + other_line_count, "lines"
        )
    names = (name for name, _, _ in vertex.properties)
    return Scan.from_fields(dict(zip(names, rows.T, strict=True)))


def _read_binary(body: Array, byte_order: str, elements: list[_Element], vertex: _Element) -> Scan:
    start = 0
    for element in elements:
        size, values, lengths = _compute_row_layout(body[start:], byte_order, element)
        data = body[start : start + element.count * size]
        start += element.count * size
        if start > len(body):
            break
        if element.name == "face" and lengths and len(data) and not data.any():
            raise ValueError("its faces have no corners; it is corrupt, or its header is wrong")
        for offset, width in lengths:
            column = data.reshape(element.count, size)[:, offset : offset + width]
            if (column != column[:1]).any():
                raise ValueError(
                    f"each {element.name} must have lists of the same length, as triangles do; "
                    "save the vertices alone, unless the header is wrong"
                )
        if element is vertex:
            records = data.view(make_record_dtype(values, size))
    if start != len(body):
        raise make_length_error(vertex.count, start, len(body), "bytes")
    return Scan.from_records(records)


def _compute_row_layout(
    data: Array, byte_order: str, element: _Element
) -> tuple[int, list[tuple[str, np.dtype[Any], int]], list[tuple[int, int]]]:
    """Compute the row layout of `element` from the first row of `data`.

    Return the row size in bytes, each scalar's (name, dtype, offset), and the (offset, byte count)
    of each list's length prefix.
    """
    size, values, lengths = 0, [], []
    for name, type_name, length in element.properties:
        dtype, count = np.dtype(byte_order + type_name), 1
        if length is None:
            values.append((name, dtype, size))
        else:
            width = np.dtype(length).itemsize
            stored = data[size : size + width].tobytes() if element.count else b""
            count = int.from_bytes(stored, "little" if byte_order == "<" else "big")
            lengths.append((size, width))
            size += width
        size += count * dtype.itemsize
    return size, values, lengths
