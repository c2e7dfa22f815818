"""Parsers shared by PCD and PLY: the tokenised header, and an ascii body."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from dal3d.data.limits import MAX_HEADER_BYTES
from dal3d.data.scan import Array


def read_header(file: BinaryIO, last_keyword: str) -> list[list[str]]:
    """Tokenise the non-blank lines of `file`, through the one that starts with `last_keyword`."""
    lines: list[list[str]] = []
    while not lines or lines[-1][0].lower() != last_keyword.lower():
        line = file.readline(MAX_HEADER_BYTES)
        if not line or file.tell() > MAX_HEADER_BYTES:
            raise ValueError(
                f"expected a header that ends with a {last_keyword} line within {MAX_HEADER_BYTES} "
                "bytes; the file is truncated, or not in the format of its suffix"
            )
        if tokens := line.decode("utf-8-sig", "replace").split():
            lines.append(tokens)
    return lines


@contextmanager
def open_body_lines(file: BinaryIO) -> Iterator[Iterator[str]]:
    """Yield an iterator over the remaining non-blank lines of `file`, then close it."""
    with io.TextIOWrapper(file, "utf-8") as text:
        yield itertools.filterfalse(str.isspace, text)


def read_rows(lines: Iterator[str], row_count: int, column_count: int) -> Array:
    """Parse `lines` as float64 [`row_count`, `column_count`], allocating only for lines read."""
    row_lines = itertools.islice(lines, row_count)
    if (first := next(row_lines, None)) is None:
        rows = np.empty((0, column_count))
    else:
        try:
            rows = np.loadtxt(itertools.chain([first], row_lines), comments=None, ndmin=2)
        except ValueError as error:
            cause = str(error).partition("; use `usecols`")[0].rstrip(".")
            raise ValueError(
                f"expected {row_count} lines of {column_count} numbers, but {cause}; "
                "the file is truncated or corrupt, or its header is wrong"
            ) from error
    if rows.shape[1] != column_count:
        raise ValueError(f"expected {column_count} numbers per line, got {rows.shape[1]}")
    if len(rows) != row_count:
        raise make_length_error(row_count, row_count, len(rows), "lines")
    return rows


def make_length_error(point_count: int, expected: int, actual: int, unit: str) -> ValueError:
    """Build the error for a body of `actual` instead of `expected` bytes or lines (`unit`)."""
    return ValueError(
        f"expected {expected} {unit} for the header's {point_count} points, got {actual}; "
        "the file is truncated, or its header is wrong"
    )
