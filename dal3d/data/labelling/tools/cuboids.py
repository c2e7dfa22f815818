"""Writers of PCD scans and JSON cuboids, for CVAT and SUSTechPOINTS."""

import json
from pathlib import Path

import numpy as np

from dal3d.data.boxes import Boxes
from dal3d.data.kitti_text import write_lines
from dal3d.data.labelling.manifest import ManifestEntry
from dal3d.data.scan import Array


class ObjectIds:
    """Numbers a batch's objects from 1. A pre-label's track has one id throughout its clip."""

    def __init__(self) -> None:
        self._ids: dict[tuple[object, ...], int] = {}

    def assign_ids(self, entry: ManifestEntry, labels: object) -> list[int]:
        """Return a distinct id for each box of `entry`, by the tracks of `labels` if it has any."""
        tracks = [-1] * len(entry.box_names)
        if entry.clip is not None and isinstance(labels, Boxes) and labels.tracks is not None:
            tracks = labels.tracks.tolist()
        keys: dict[tuple[object, ...], None] = {}
        for index, (track, name) in enumerate(zip(tracks, entry.box_names, strict=True)):
            key = entry.clip, track, name  # An object has one class in both tools.
            keys[(entry.name, index) if track < 0 or key in keys else key] = None
        return [self._ids.setdefault(key, len(self._ids) + 1) for key in keys]


def drop_invalid_points(points: Array) -> Array:
    """Drop the rows of `points` [N, 4] with non-finite coordinates; zero non-finite intensities.

    One NaN breaks a viewer's bounding box, and box labels do not depend on the point order.
    """
    is_finite = np.isfinite(points)
    if not is_finite.all():
        points = points.compress(is_finite[:, 0] & is_finite[:, 1] & is_finite[:, 2], axis=0)
        points = np.nan_to_num(points, copy=False, posinf=0, neginf=0)
    return points.astype("<f4", copy=False)


def encode_pcd(points: Array) -> bytes:
    """Encode `points` [N, 4] as uncompressed binary PCD, which all versions of both tools read."""
    points = drop_invalid_points(points)
    header = (
        "VERSION 0.7\nFIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
        f"WIDTH {len(points)}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(points)}\n"
        "DATA binary\n"
    )
    return header.encode() + points.tobytes()


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` as indented JSON."""
    write_lines(path, [json.dumps(content, indent=2)])


def encode_cuboid(box: list[float], size_key: str) -> dict[str, dict[str, float]]:
    """Convert `box` [7] to a cuboid with its length on its x axis and its sides in `size_key`."""
    fields = {"position": box[:3], "rotation": [0.0, 0.0, box[6]], size_key: box[3:6]}
    return {key: dict(zip("xyz", values, strict=True)) for key, values in fields.items()}
