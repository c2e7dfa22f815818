"""Read and write scores as CSV, tolerating the changes that a spreadsheet makes on saving."""

import csv
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dal3d.common.atomic_io import write_atomically
from dal3d.common.csv_io import CsvTable, escape_csv_formula
from dal3d.common.paths import PathLike
from dal3d.data.limits import check_file_size
from dal3d.data.region import is_region_id
from dal3d.scoring.frame_ids import FrameId, validate_unique_ids
from dal3d.scoring.results.region_ids import RegionIds
from dal3d.scoring.results.safetensors_format import RegionTable

# The attribute of `Scores` for each header.
_COUNT_COLUMNS = {
    "box_count": "box_count",
    "point_count": "point_counts",
    "pass_count": "pass_counts",
}
_OPTIONAL_NUMERIC_COLUMNS = (*_COUNT_COLUMNS, "time", "x", "y", "z")
_CHUNK_ROWS = 1 << 16
_MAX_CSV_BYTES = 4 << 30


def is_csv_path(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".csv"


def write_csv(
    path: PathLike,
    ids: Sequence[FrameId],
    columns: dict[str, Tensor],
    frame_columns: dict[str, Tensor],
    frame_texts: dict[str, list[str] | None],
    failed: dict[FrameId, str],
) -> None:
    """Write a row for each of `ids` to `path`, then a row with the error of each `failed` frame.

    `columns` have an entry for each id. `frame_columns` and `frame_texts` have one for each frame,
    which its regions repeat.
    """
    frame_cells = {name: _format_numbers(name, column) for name, column in frame_columns.items()}
    frame_cells |= {n: list(map(escape_csv_formula, t)) for n, t in frame_texts.items() if t}
    names = [*columns, *frame_cells]
    with (
        write_atomically(path) as temporary,
        temporary.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["id", *names, *(["error"] if failed else [])])
        for start in range(0, len(ids), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            indices: Sequence[int] = range(len(ids))[rows]
            if isinstance(ids, RegionIds):
                indices = ids.frame_indices[rows].tolist()
            chunk: list[Iterable[Any]] = [_escape_ids(ids[rows])]
            chunk += [_format_numbers(name, column[rows]) for name, column in columns.items()]
            chunk += [map(cells.__getitem__, indices) for cells in frame_cells.values()]
            chunk += [[""] * len(indices)] if failed else []
            writer.writerows(zip(*chunk, strict=True))
        for frame_id, reason in failed.items():
            writer.writerow(map(escape_csv_formula, [frame_id, *[""] * len(names), reason]))


def _escape_ids(ids: Sequence[FrameId]) -> Iterable[Any]:
    initials = {text[:1] for text in ids if type(text) is str}
    is_plain = all(escape_csv_formula(initial) == initial for initial in initials)
    return ids if is_plain else map(escape_csv_formula, ids)


def _format_numbers(name: str, column: Tensor) -> list[str]:
    cells: list[str] = column.numpy(force=True).astype(str).tolist()
    return cells if name == "score" else ["" if cell == "nan" else cell for cell in cells]


def read_csv[T](path: PathLike, create_scores: Callable[..., T]) -> T:
    """Read `path`, without rows that have an error and no score; see `read_safetensors`."""
    check_file_size(Path(path), _MAX_CSV_BYTES)
    table = CsvTable.read(Path(path), ("id", "score"), (*_OPTIONAL_NUMERIC_COLUMNS, "drive"))
    numbers = table.parse_numbers(("score", *_OPTIONAL_NUMERIC_COLUMNS))
    rows = []
    cells = zip(*map(table.get_column, ("id", "score", "error")), strict=True)
    for index, (frame_id, score, error) in enumerate(cells):
        if frame_id and score:
            rows.append(index)
        elif score or not error:
            table.reject_row(index, "an id and a score like 0.25")
    ids, drives, reasons = (
        [column[row].removeprefix("'") for row in rows]
        for column in map(table.get_column, ("id", "drive", "reason"))
    )
    if ids and "total" in ids[-1].lower().split():
        raise ValueError(f"{path} ends in a row of sums, {ids[-1]!r}; delete that row")
    indices = torch.tensor(rows, dtype=torch.int64)
    numeric = {n: torch.tensor(c, dtype=torch.float64)[indices] for n, c in numbers.items()}
    columns = {"values": numeric["score"].float()}
    for header, name in _COUNT_COLUMNS.items():
        if header in numeric:
            columns[name] = numeric[header].nan_to_num().int()
    regions = None
    if ids and is_region_id(ids[0]):
        validate_unique_ids(ids, path)
        try:
            region_ids = RegionIds.from_strings(ids)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        columns |= {"frame_indices": region_ids.frame_indices, "cells": region_ids.cells}
        regions = RegionTable(columns, region_ids.size)
        first_rows = np.unique(region_ids.frame_indices.numpy(), return_index=True)[1].tolist()
        ids = list(map(str, region_ids.frame_ids))
        drives, reasons = ([texts[row] for row in first_rows] for texts in (drives, reasons))
        numeric = {name: column[first_rows] for name, column in numeric.items()}
        columns = {"values": torch.zeros(len(ids))}
    if "time" in numeric:
        columns["times"] = numeric["time"]
    if "x" in numeric and "y" in numeric:
        poses = columns["poses"] = torch.eye(4, dtype=torch.float64).repeat(len(ids), 1, 1)
        for axis, name in enumerate("xyz"):
            poses[:, axis, 3] = numeric.get(name, 0.0)
    are_positions = all(text.isdecimal() and str(int(text)) == text for text in ids)
    return create_scores(
        ids=list(map(int, ids) if are_positions else ids),
        columns=columns,
        regions=regions,
        drives=drives if any(drives) else None,
        reasons=reasons if any(reasons) else None,
    )
