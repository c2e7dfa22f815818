"""CSV files that are exchanged with spreadsheets."""

import codecs
import csv
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")
_MAX_TITLE_ROWS = 20
_match_separator_line = re.compile(r'"?sep=([,;\t|])"?[,;\t ]*(\r\n?|\n)', re.IGNORECASE).match
_match_number = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.I | re.ASCII).fullmatch
_match_thousands = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}").fullmatch
# Excludes superscripts and subscripts: NFKC would turn a footnote marker into a digit.
_NORMALISABLE_TEXT = re.compile("[^\u00b2\u00b3\u00b9\u2070-\u2089]+")


def escape_csv_formula[T](cell: T) -> T | str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell


def normalise_text(text: str) -> str:
    """Replace full-width and other variant characters in `text` by the usual ones."""
    if text.isascii():
        return text
    text = _NORMALISABLE_TEXT.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
    return text.replace("\u2212", "-")


@dataclass(frozen=True)
class CsvTable:
    """The non-blank `rows` below the `header` of the file `path`, and their `line_numbers`.

    Cells are stripped, and each row is as long as the header. Names are in snake case.
    """

    path: Path
    header: list[str]
    rows: list[list[str]]
    line_numbers: list[int]

    @classmethod
    def read(cls, path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Self:
        """Read `path`, which has the columns `required`; neither they nor `optional` may repeat.

        The delimiter is a comma, semicolon or tab, or is stated in a `sep=` line. Title rows may
        precede the header.
        """
        text, first_line, delimiters = _decode_file(path), 0, ",;\t"
        if separator_line := _match_separator_line(text):
            text, first_line, delimiters = text[separator_line.end() :], 1, separator_line[1]
        lines = io.StringIO(text, newline="").readlines()
        start, delimiter, header = _find_header(path, lines, delimiters, required)
        for name in (*required, *optional):
            if (count := header.count(name)) > 1:
                raise ValueError(f"{path} has the column {name} {count} times; keep it only once")
        # Without strict, an unclosed quote consumes all later rows.
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        table, width = cls(path, header, [], []), len(header)
        try:
            for row in itertools.islice(reader, 1, None):
                if any(cells := list(map(str.strip, row))):
                    table.line_numbers.append(first_line + start + reader.line_num)
                    table.rows.append(cells)
                    if any(cells[width:]):
                        table.reject_row(-1, f"the {width} columns of the header")
                    cells[width:] = [""] * (width - len(cells))
        except csv.Error as error:
            line = first_line + start + reader.line_num
            raise ValueError(f"{path}, line {line}: {error}; check the quotes") from error
        return table

    def get_column(self, name: str) -> list[str]:
        """Return the cells of the column `name`, which are empty if there is none."""
        if name not in self.header:
            return [""] * len(self.rows)
        index = self.header.index(name)
        return [row[index] for row in self.rows]

    def parse_numbers(self, names: Sequence[str]) -> dict[str, list[float]]:
        """Parse those of the columns `names` that exist as finite numbers, with NaN for empty.

        A decimal comma is accepted if no number has a point, and it cannot separate thousands.
        """
        columns = {
            name: list(map(normalise_text, self.get_column(name)))
            for name in names
            if name in self.header
        }
        text = " ".join(map(" ".join, columns.values()))
        rejects_comma = "," in text and (
            "." in text or all(_match_thousands(cell) for cell in text.split() if "," in cell)
        )
        numbers = {}
        for name, cells in columns.items():
            values = numbers[name] = [
                float(cell.replace(",", ".")) if _match_number(cell) else math.nan for cell in cells
            ]
            for index, (cell, value) in enumerate(zip(cells, values, strict=True)):
                if cell and not math.isfinite(value):
                    self.reject_row(index, f"{name} to be a number like 0.25")
                if rejects_comma and "," in cell:
                    self.reject_row(
                        index, f"{name} without a comma, which may separate thousands here"
                    )
        return numbers

    def reject_row(self, index: int, expectation: str) -> NoReturn:
        """Raise ValueError, stating that the row at `index` does not meet `expectation`."""
        raise ValueError(
            f"{self.path}, line {self.line_numbers[index]}: expected {expectation}, got "
            f"{str(self.rows[index])[:200]}"
        )


def _decode_file(path: Path) -> str:
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} cannot be read ({error}); save it as CSV UTF-8") from error


def _find_header(
    path: Path, lines: list[str], delimiters: str, required: Sequence[str]
) -> tuple[int, str, list[str]]:
    """Return the index, the delimiter and the names of the first of `lines` with all `required`."""
    filled_indices = (index for index, line in enumerate(lines) if line.strip(" ,;\t\r\n"))
    indices = list(itertools.islice(filled_indices, _MAX_TITLE_ROWS + 1))
    for position, index in enumerate(indices):
        for delimiter in delimiters:
            cells = _split_line(lines[index], delimiter)
            header = ["_".join(normalise_text(cell).lower().split()) for cell in cells]
            if not set(required) <= set(header):
                continue
            for title in (_split_line(lines[other], delimiter) for other in indices[:position]):
                cell_by_name = dict(zip(header, map(str.strip, title), strict=False))
                values = [cell_by_name.get(name, "") for name in required]
                if all(values) and any(map(_match_number, values)):
                    raise ValueError(
                        f"{path} has a row like data above its header, {title}; move the header "
                        "to the top, or delete that row"
                    )
            return index, delimiter, header
    first_line = lines[indices[0]].strip()[:200] if indices else ""
    raise ValueError(f"{path}: expected the header {','.join(required)}, got {first_line!r}")


def _split_line(line: str, delimiter: str) -> list[str]:
    line = line[: csv.field_size_limit()]
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
