"""Read KITTI object results, KITTI tracking results and boxes in LiDAR coordinates."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dal3d.data.limits import MAX_SEQUENCE_FRAMES
from dal3d.data.scan import Array
from dal3d.data.text_files import read_lines
from dal3d.scoring.predictions.boxes import PredictedBoxes
from dal3d.scoring.predictions.text_tables import TextTable, read_tables

_LIDAR_COLUMNS, _OBJECT_COLUMNS, _TRACKING_COLUMNS = 9, 16, 18
_MAX_TRACKING_FRAMES = 50_000_000  # In all files: a line of text can imply a million frames.
_SAMPLED_LINE_COUNT = 200
_FORMATS = (
    "9 (x y z length width height yaw class score), 16 (KITTI object results) or 18 (KITTI "
    "tracking results)"
)
_match_integer = re.compile(r"[+-]?\d+(\.0*(e\+0+)?)?").fullmatch
_match_number = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?").fullmatch


def read_text_results(paths: Sequence[str], names: list[str]) -> PredictedBoxes:
    """Read `paths`, each the frame or the sequence in `names`. Confidences are as written."""
    column_count, name_column = _detect_columns(paths)
    index_by_class: dict[str, int] = {}
    parts: dict[str, list[Array]] = defaultdict(list)
    file_count = 0
    for table in read_tables(paths, column_count, name_column):
        columns = _convert_table(table, name_column)
        indices = [index_by_class.setdefault(n, len(index_by_class)) for n in table.vocabulary]
        columns["classes"] = np.array(indices, np.int32)[table.names]
        columns["files"] = np.repeat(np.arange(len(table.paths)) + file_count, table.line_counts)
        file_count += len(table.paths)
        is_object = _get_object_mask(table)
        for name, column in columns.items():
            parts[name].append(column[is_object])
    columns = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    rows = columns.pop("files")
    if column_count == _TRACKING_COLUMNS:
        rows, ids, drives = _list_tracking_frames(names, rows, columns.pop("frames"))
        if (np.diff(rows) < 0).any():
            order = np.argsort(rows, kind="stable")
            columns = {name: column[order] for name, column in columns.items()}
    else:
        ids, drives = names, [name.rpartition("/")[0] for name in names]
    class_names = tuple(sorted(index_by_class.keys() - {"DontCare"}))
    index_by_name = {name: index for index, name in enumerate(class_names)}
    sorted_indices = np.array([index_by_name.get(name, -1) for name in index_by_class], np.int32)
    tracks = columns.get("tracks")
    return PredictedBoxes(
        ids,
        np.append(0, np.bincount(rows, minlength=len(ids)).cumsum()),
        columns["values"],
        columns["confidences"],
        sorted_indices[columns["classes"]],
        class_names,
        "lidar" if column_count == _LIDAR_COLUMNS else "camera",
        drives,
        tracks if tracks is not None and (tracks >= 0).any() else None,
        sequences=frozenset(names if column_count == _TRACKING_COLUMNS else ()),
    )


def _get_object_mask(table: TextTable) -> Array:
    return np.asarray(
        np.array([name != "DontCare" for name in table.vocabulary], bool)[table.names]
    )


def _detect_columns(paths: Sequence[str]) -> tuple[int, int]:
    """Return the number of columns in the first lines of `paths`, and the class column's index."""
    sample: list[list[str]] = []
    for path in paths:
        lines = read_lines(Path(path))
        if lines and not sample:
            source, column_count = f"{path}, line {lines[0][0]}", len(lines[0][1])
            if column_count in (_OBJECT_COLUMNS, _TRACKING_COLUMNS):
                return column_count, column_count - _OBJECT_COLUMNS
            if column_count != _LIDAR_COLUMNS:
                is_label = column_count + 1 in (_LIDAR_COLUMNS, _OBJECT_COLUMNS, _TRACKING_COLUMNS)
                hint = "; these look like labels, which lack the score" if is_label else ""
                raise ValueError(
                    f"{source}: expected space-separated columns, {_FORMATS}, got "
                    f"{column_count}{hint}"
                )
        sample += [tokens for _, tokens in lines if len(tokens) == _LIDAR_COLUMNS]
        if len(sample) >= _SAMPLED_LINE_COUNT:
            break
    if not sample:
        return _LIDAR_COLUMNS, 7
    # The class precedes or follows the score, and is a name or an integer.
    name_columns = [index for index in (7, 8) if not _match_number(sample[0][index])] or [
        index for index in (7, 8) if all(_match_integer(tokens[index]) for tokens in sample)
    ]
    if len(name_columns) != 1 or not _match_number(sample[0][0]):
        raise ValueError(
            f"{source}: expected x y z length width height yaw, then a class name and a score, got "
            f"{' '.join(sample[0])!r}"
        )
    return _LIDAR_COLUMNS, name_columns[0]


def _convert_table(table: TextTable, name_column: int) -> dict[str, Array]:
    """Validate `table`, and return its values, confidences and any frame numbers and tracks."""
    numbers, columns = table.numbers, {}
    if len(numbers) == _LIDAR_COLUMNS:
        values, scores = numbers[:7], numbers[7 if name_column == 8 else 8]
    else:
        height, width, length, right, bottom, forward, rotation, scores = numbers[-8:]
        values = np.array(
            [forward, -right, height / 2 - bottom, length, width, height, -rotation - math.pi / 2]
        )
    has_size = (values[3:6] >= 0).all(axis=0)
    table.check_rows(has_size | ~_get_object_mask(table), "a 3D box with sizes of 0 or more")
    if len(numbers) == _TRACKING_COLUMNS:
        frames, tracks = numbers[:2]
        table.check_rows(
            (frames % 1 == 0) & (frames >= 0) & (frames < MAX_SEQUENCE_FRAMES),
            f"a frame number under {MAX_SEQUENCE_FRAMES:,} in the first column",
        )
        table.check_rows((tracks % 1 == 0) & (abs(tracks) <= 2**53), "an integer track id")
        columns = {"frames": frames.astype(np.int64), "tracks": tracks.astype(np.int64)}
    return columns | {
        "values": values.T.astype("f4", order="C"),
        "confidences": scores.astype("f4"),
    }


def _list_tracking_frames(
    sequences: list[str], box_sequences: Array, frame_numbers: Array
) -> tuple[Array, list[str], list[str]]:
    """Return each box's frame index, and the ids and drives of all frames of `sequences`.

    `box_sequences` [K] and `frame_numbers` [K] locate the boxes. A sequence ends at its last box.
    """
    lengths = np.zeros(len(sequences), np.int64)
    np.maximum.at(lengths, box_sequences, frame_numbers + 1)
    if lengths.sum() > _MAX_TRACKING_FRAMES:
        raise ValueError(
            f"tracking results may have up to {_MAX_TRACKING_FRAMES:,} frames, got "
            f"{lengths.sum():,}; score fewer sequences at a time"
        )
    starts = lengths.cumsum() - lengths
    suffixes = [f"/{number:06}" for number in range(lengths.max())]
    ids, drives = [], []
    for sequence, length in zip(sequences, lengths.tolist(), strict=True):
        ids += [sequence + suffix for suffix in suffixes[:length]]
        drives += [sequence] * length
    return starts[box_sequences] + frame_numbers, ids, drives
