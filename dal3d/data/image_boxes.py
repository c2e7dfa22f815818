"""2D boxes in the camera image: reading, overlap and matching to labels."""

from pathlib import Path

import numpy as np

from dal3d.data.file_cache import FRAME_FILE_CACHE_SIZE, cache_by_file_version
from dal3d.data.scan import Array
from dal3d.data.text_files import parse_numbers, read_lines

_MIN_MATCH_IOU = 0.5


def _parse_image_boxes(path: Path) -> Array:
    boxes = []
    for line, tokens in read_lines(path):
        if tokens[0].lower() != "dontcare":
            boxes.append(box := parse_numbers(tokens[1:], (14, 15), path, line)[3:7])
            if box[2] < box[0] or box[3] < box[1]:
                raise ValueError(
                    f"{path}, line {line}: expected an image box as left, top, right, bottom, "
                    f"got {' '.join(tokens[4:8])}"
                )
    return np.array(boxes, np.float32).reshape(-1, 4)


_read_cached = cache_by_file_version(_parse_image_boxes, FRAME_FILE_CACHE_SIZE)


def read_image_boxes(path: Path) -> Array:
    """Read float32 [K, 4] from the KITTI label or result file `path`, ignoring its 3D fields."""
    return _read_cached(path).copy()


def compute_image_overlap(a: Array, b: Array, *, union: bool = True) -> Array:
    """Return the [N, M] IoU of the image boxes `a` [N, 4] and `b` [M, 4].

    If `union` is False, divide the intersection by the area of `b` instead.
    """
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    np.maximum(sides, 0, out=sides)
    intersection = sides[..., 0] * sides[..., 1]
    denominator = (b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1])
    if union:
        denominator = (
            denominator + ((a[:, 2] - a[:, 0]) * (a[:, 3] - a[:, 1]))[:, None] - intersection
        )
    overlap: Array = np.divide(intersection, denominator, out=intersection, where=intersection > 0)
    return overlap


def match_image_boxes(boxes: Array, label_boxes: Array) -> list[int]:
    """Return the index of the best of `label_boxes` for each of `boxes`; -1 if IoU < 0.5."""
    if boxes.tobytes() == label_boxes.tobytes():
        return list(range(len(boxes)))
    if not len(label_boxes):
        return [-1] * len(boxes)
    overlap = compute_image_overlap(boxes.astype(np.float64), label_boxes.astype(np.float64))
    matches: list[int] = np.where(overlap.max(1) >= _MIN_MATCH_IOU, overlap.argmax(1), -1).tolist()
    return matches
