"""The annotation files of CVAT's "Sly Point Cloud Format 1.0"."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.boxes import Boxes
from dal3d.data.label_files.json_cuboids import collect_boxes, decode_cuboid, get_field, read_json

TRACK_ADVICE = (
    "in CVAT, draw only tracks within a clip and switch them off at its end, draw only shapes "
    "elsewhere, and export again"
)


@dataclass(frozen=True)
class TrackState:
    """The track of a box: its object's `key`, and whether CVAT interpolated the box."""

    key: str
    is_interpolated: bool


def read_sly_boxes(path: Path) -> Boxes:
    """Read the boxes in `path`."""
    return read_sly_annotations(path)[0]


def read_sly_annotations(path: Path) -> tuple[Boxes, list[TrackState | None]]:
    """Read the boxes in `path`, and each one's track; None for a shape."""
    content = read_json(path)
    with prefix_errors_with_path(path):
        class_by_key: dict[str, str] = {}
        tracks: dict[str, TrackState] = {}
        outside_keys = set()
        for item in get_field(content, list, "objects"):
            key, name = get_field(item, str, "key"), get_field(item, str, "classTitle")
            if class_by_key.setdefault(key, name) != name:
                raise ValueError(f"the object {key[:80]!r} is listed with two classes")
            if _has_tag(item, "outside", "true"):
                outside_keys.add(key)
            is_interpolated = _has_tag(item, "keyframe", "false")
            if is_interpolated or _has_tag(item, "keyframe", "true"):
                tracks[key] = TrackState(key, is_interpolated)
        figures = get_field(content, list, "figures")
        _check_object_keys(figures)
        figures = [f for f in figures if get_field(f, str, "objectKey") not in outside_keys]
        boxes = collect_boxes(_parse_figure(figure, class_by_key) for figure in figures)
    return boxes, [tracks.get(figure["objectKey"]) for figure in figures]


def _check_object_keys(figures: list[object]) -> None:
    """Reject `figures` of one frame that share an object.

    CVAT numbers tracks across a task and shapes within a frame. Where two numbers are equal, it
    writes one object for both boxes, and the class and tags of the second are lost.
    """
    figure_counts = Counter(get_field(figure, str, "objectKey") for figure in figures)
    for key, figure_count in figure_counts.items():
        if figure_count > 1:
            raise ValueError(
                f"{figure_count} boxes share the object {key[:80]!r}, so only one has a class. "
                f"CVAT writes this for a track beside a shape or a pre-label; {TRACK_ADVICE}"
            )


def _has_tag(item: dict[str, Any], name: str, value: str) -> bool:
    tags = item.get("tags")
    return isinstance(tags, list) and any(
        isinstance(tag, dict) and (tag.get("name"), tag.get("value")) == (name, value)
        for tag in tags
    )


def _parse_figure(figure: object, class_by_key: dict[str, str]) -> tuple[str, list[float]]:
    if (geometry_type := get_field(figure, str, "geometryType")) != "cuboid_3d":
        raise ValueError(f"expected the geometryType 'cuboid_3d', got {geometry_type[:80]!r}")
    if (key := get_field(figure, str, "objectKey")) not in class_by_key:
        raise ValueError(f"its objectKey {key[:80]!r} is not among the objects, so it has no class")
    return class_by_key[key], decode_cuboid(figure, "geometry", "dimensions")
