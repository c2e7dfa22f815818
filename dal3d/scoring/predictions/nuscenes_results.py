"""Read the JSON file of nuScenes' detection and tracking challenges."""

import codecs
import re
from pathlib import Path

import msgspec
import numpy as np

from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.limits import MAX_TEXT_VALUE, check_file_size
from dal3d.data.scan import Array
from dal3d.scoring.predictions.boxes import PredictedBoxes

_MAX_JSON_BYTES = 16 << 30


class _Box(msgspec.Struct, gc=False):
    translation: tuple[float, float, float]
    size: tuple[float, float, float]  # Width, length, height.
    rotation: tuple[float, float, float, float]  # w, x, y, z.
    velocity: tuple[float | None, ...] = ()
    detection_name: str | None = None
    detection_score: float | None = None
    tracking_name: str | None = None
    tracking_score: float | None = None
    tracking_id: str | int | None = None


class _Submission(msgspec.Struct):
    results: dict[str, msgspec.Raw]  # Decoded per sample, so that few boxes are Python objects.


_decode_boxes = msgspec.json.Decoder(list[_Box]).decode


def read_nuscenes_results(path: Path) -> PredictedBoxes:
    """Read `path`. The frames' ids are sample tokens, and confidences are as written."""
    check_file_size(path, _MAX_JSON_BYTES)
    # Python's json module writes an unknown velocity as NaN, which is not valid JSON.
    content = re.sub(rb"NaN(?=\s*[,\]])", b"null", path.read_bytes().removeprefix(codecs.BOM_UTF8))
    try:
        results = msgspec.json.decode(content, type=_Submission).results
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise ValueError(
            f'{path}: expected nuScenes results in UTF-8, {{"results": {{TOKEN: [BOX, ...]}}}}: '
            f"{error}"
        ) from error
    index_by_class: dict[str, int] = {}
    index_by_track: dict[str | int | None, int] = {None: -1}
    tables = []
    for token, raw_boxes in results.items():
        with prefix_errors_with_path(f"{path}, sample {token}"):
            tables.append(_parse_sample(raw_boxes, index_by_class, index_by_track))
    if not tables:
        raise ValueError(f'{path}: expected at least one sample in "results", got none')
    table = np.concatenate(tables)
    w, x, y, z = table[:, 6:10].T
    yaw = np.arctan2(2 * (w * z + x * y), w * w + x * x - y * y - z * z)
    class_names = tuple(sorted(index_by_class))
    sorted_indices = np.array([class_names.index(name) for name in index_by_class], np.int32)
    return PredictedBoxes(
        list(results),
        np.cumsum([0, *map(len, tables)]),
        np.column_stack([table[:, [0, 1, 2, 4, 3, 5]], yaw]),
        table[:, 10].astype(np.float32),
        sorted_indices[table[:, 11].astype(np.int64)],
        class_names,
        "world",
        [""] * len(tables),
        tracks=table[:, 12].astype(np.int64) if len(index_by_track) > 1 else None,
        velocities=np.nan_to_num(table[:, 13:].astype(np.float32), posinf=0, neginf=0),
    )


def _parse_sample(
    raw_boxes: msgspec.Raw,
    index_by_class: dict[str, int],
    index_by_track: dict[str | int | None, int],
) -> Array:
    """Return [K, 15]: translation, size, rotation, score, class index, track index, velocity."""
    try:
        boxes = _decode_boxes(raw_boxes)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(str(error)) from error
    rows = []
    for box in boxes:
        name = box.detection_name or box.tracking_name
        score = box.tracking_score if box.detection_score is None else box.detection_score
        if name is None or score is None:
            raise ValueError("expected detection_name and detection_score in each box")
        class_index = index_by_class.setdefault(name, len(index_by_class))
        track = index_by_track.setdefault(box.tracking_id, len(index_by_track) - 1)
        velocity = box.velocity[:2] if len(box.velocity) > 1 else (0, 0)
        rows.append(
            (*box.translation, *box.size, *box.rotation, score, class_index, track, *velocity)
        )
    table = np.array(rows, np.float64).reshape(-1, 15)
    if not (abs(table[:, :11]) < MAX_TEXT_VALUE).all() or (table[:, 3:6] < 0).any():
        raise ValueError(f"expected numbers under {MAX_TEXT_VALUE:g}, and sizes of 0 or more")
    return table
