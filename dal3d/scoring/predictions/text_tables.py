"""Parse many text files of space-separated columns as one table."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dal3d.data.limits import MAX_TEXT_BYTES, MAX_TEXT_VALUE, check_file_size
from dal3d.data.scan import Array
from dal3d.data.text_files import parse_numbers, read_lines

_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class TextTable:
    """The K lines of the files `paths`, of which file i has `line_counts[i]`.

    numbers: float64 [columns, K]; 0 in the name column.
    names: int32 [K], indices into `vocabulary`.
    """

    paths: Sequence[str]
    line_counts: Array
    numbers: Array
    names: Array
    vocabulary: list[str]

    def check_rows(self, is_valid: Array, expectation: str) -> None:
        """Raise ValueError, naming the line and `expectation`, unless all of `is_valid` [K]."""
        if not is_valid.all():
            row, ends = int(np.argmin(is_valid)), self.line_counts.cumsum()
            index = int(np.searchsorted(ends, row, side="right"))
            line, tokens = read_lines(Path(self.paths[index]))[row - ends[index]]
            raise ValueError(
                f"{self.paths[index]}, line {line}: expected {expectation}, got "
                f"{' '.join(tokens)!r}"
            )


def read_tables(paths: Sequence[str], column_count: int, name_column: int) -> Iterator[TextTable]:
    """Yield the lines of `paths` in tables of whole files, so that little text is in memory.

    Each line has `column_count` columns: a name at the index `name_column`, and finite numbers.
    """
    contents: list[bytes] = []
    size = 0
    for end, path in enumerate(paths, 1):
        with io.FileIO(path) as file:
            content = file.read(1 << 16)
            if len(content) == 1 << 16:
                check_file_size(Path(path), MAX_TEXT_BYTES)
            content += file.readall()
        contents.append(content + b"\n" if content[-1:] not in b"\n" else content)
        size += len(content)
        if size > _CHUNK_BYTES or end == len(paths):
            chunk_paths = paths[end - len(contents) : end]
            yield _parse_chunk(chunk_paths, contents, column_count, name_column)
            contents, size = [], 0


def _parse_chunk(
    paths: Sequence[str], contents: list[bytes], column_count: int, name_column: int
) -> TextTable:
    """Parse `contents` as they are, or else with normalised spacing, or else find the bad line."""
    if table := _parse_regular_text(paths, contents, column_count, name_column):
        return table
    contents = [
        "".join([" ".join(tokens) + "\n" for _, tokens in read_lines(Path(path))]).encode()
        for path in paths
    ]
    if table := _parse_regular_text(paths, contents, column_count, name_column):
        return table
    for path, content in zip(paths, contents, strict=True):
        if _parse_regular_text([path], [content], column_count, name_column):
            continue
        for line, tokens in read_lines(Path(path)):
            if len(tokens) != column_count:
                raise ValueError(
                    f"{path}, line {line}: expected {column_count} columns, as in the first "
                    f"prediction, got {len(tokens)}"
                )
            del tokens[name_column]
            parse_numbers(tokens, (column_count - 1,), Path(path), line)
        break
    raise ValueError(f"{path}: expected a printable class name and numbers like 0.25 in each line")


def _parse_regular_text(
    paths: Sequence[str], contents: list[bytes], column_count: int, name_column: int
) -> TextTable | None:
    """Parse `contents`; return None unless each line is valid and separated by single spaces."""
    import pyarrow as pa
    import pyarrow.csv

    line_counts = np.array([content.count(b"\n") for content in contents], np.int64)
    numbers = np.zeros((column_count, line_counts.sum()))
    if not numbers.size:
        return TextTable(paths, line_counts, numbers, np.empty(0, np.int32), [])
    types = {
        str(index): pa.string() if index == name_column else pa.float64()
        for index in range(column_count)
    }
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(b"".join(contents)),
            pyarrow.csv.ReadOptions(column_names=list(types)),
            pyarrow.csv.ParseOptions(delimiter=" ", quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[]),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != numbers.shape[1]:
        return None
    for index, column in enumerate(table.columns):
        if index != name_column:
            numbers[index] = column.to_numpy()
    names = table.column(name_column).combine_chunks().dictionary_encode()
    vocabulary = names.dictionary.to_pylist()
    if not (numbers.min() > -MAX_TEXT_VALUE and numbers.max() < MAX_TEXT_VALUE) or not all(
        name and name.isprintable() and name[0] != "#" for name in vocabulary
    ):
        return None
    return TextTable(paths, line_counts, numbers, names.indices.to_numpy(), vocabulary)
