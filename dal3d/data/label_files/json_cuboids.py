"""JSON cuboids in the conventions of three.js, as CVAT and SUSTechPOINTS save them."""

import json
import math
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.boxes import Boxes
from dal3d.data.text_files import read_text

_JSON_TYPES: dict[type, str] = {list: "a list", dict: "an object", str: "text", float: "a number"}


def read_json(path: Path) -> Any:
    """Parse the JSON file `path`, with every number as a float. Duplicate keys are an error."""
    text = read_text(path)
    try:
        return json.loads(text, parse_int=float, object_pairs_hook=_build_object)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: is truncated, or not valid JSON: {error}") from error


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value:
            raise ValueError(f"an object has the key {key[:80]!r} twice")
    return result


def get_field[T](content: object, expected_type: type[T], *keys: str) -> T:
    """Return the value under the nested `keys` of `content`, which must have `expected_type`."""
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    if expected_type is float and isinstance(content, str):  # Web forms store numbers as strings.
        with suppress(ValueError):
            content = float(content)
    if not isinstance(content, expected_type):
        actual = "nothing" if content is None else repr(content)[:80]
        raise ValueError(
            f"expected {_JSON_TYPES[expected_type]} under {'.'.join(keys)!r}, got {actual}"
        )
    return content


def decode_cuboid(content: object, key: str, size_key: str) -> list[float]:
    """Convert the cuboid under `key` of `content`, with its sides in `size_key`, to a box [7]."""
    centre, angles, sides = (
        [get_field(content, float, key, field, axis) for axis in "xyz"]
        for field in ("position", "rotation", size_key)
    )
    return compute_upright_box(centre, angles, sides)


def compute_upright_box(
    centre: list[float], angles: list[float], sides: list[float]
) -> list[float]:
    """Compute a box [7] from a cuboid's `centre`, `angles` (radians) and `sides`, each x, y, z.

    Roll and pitch are dropped, and the most vertical side becomes the height.
    """
    if not all(map(math.isfinite, angles)):
        raise ValueError(f"expected finite angles, got {angles}")
    (cx, cy, cz), (sx, sy, sz) = map(math.cos, angles), map(math.sin, angles)
    # The columns of Rx Ry Rz, the order in which three.js applies the angles.
    axes = [
        (cy * cz, cx * sz + sx * sy * cz, sx * sz - cx * sy * cz),
        (-cy * sz, cx * cz - sx * sy * sz, sx * cz + cx * sy * sz),
        (sy, -sx * cy, cx * cy),
    ]
    height_axis = max(range(3), key=lambda axis: abs(axes[axis][2]))
    length_axis, width_axis = (axis for axis in range(3) if axis != height_axis)
    yaw = math.atan2(axes[length_axis][1], axes[length_axis][0])
    return [*centre, sides[length_axis], sides[width_axis], sides[height_axis], yaw]


def collect_boxes(objects: Iterable[tuple[str, list[float]]]) -> Boxes:
    """Build Boxes from the (class name, box) pairs of `objects`; errors give the box's number."""
    names, rows = [], []
    try:
        for name, row in objects:
            names.append(name)
            rows.append(row)
    except ValueError as error:
        raise ValueError(f"box {len(rows) + 1}: {error}") from error
    with np.errstate(over="ignore"):
        return Boxes.from_arrays(np.array(rows, np.float64).reshape(-1, 7), tuple(names))


def read_sustech_boxes(path: Path) -> Boxes:
    """Read the SUSTechPOINTS label file `path`. Each box's name is its `obj_type`."""
    content = read_json(path)
    with prefix_errors_with_path(path):
        # Later versions of the tool wrap the list in an object.
        objects = content if isinstance(content, list) else get_field(content, list, "objs")
        boxes = collect_boxes(
            (get_field(item, str, "obj_type"), decode_cuboid(item, "psr", "scale"))
            for item in objects
        )
    tracks = [_parse_track_id(item.get("obj_id")) for item in objects]
    return replace(boxes, tracks=torch.tensor(tracks, dtype=torch.int64))


def _parse_track_id(value: object) -> int:
    """Convert an `obj_id` `value` to its number, a name to a hash, and an empty one to -1."""
    text = "" if value is None else str(value).strip().removesuffix(".0")
    if text.isdecimal() and len(text) < 10:
        return int(text)
    return (1 << 32) + zlib.crc32(text.encode(errors="surrogatepass")) if text else -1
