"""Find pool frames that would leak held-out frames into training: copies and neighbours."""

import bisect
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence

import numpy as np

from dal3d.data import Frame
from dal3d.data.recordings.frame import ScanMessage
from dal3d.data.scan import Array

GAP_FRAMES = 50  # Five seconds of a drive.
_PROBE_BYTES = 1 << 12
_HEADER_LINE = re.compile(rb"^(?:FIELDS|SIZE|DATA|format|property) .*", re.MULTILINE)
_QUANTILE_COUNT = 16
_CONVERSION_TOLERANCE = 0.011  # Metres. LAS files and text files may round to a centimetre.


def find_identical_scans(
    frames: Iterable[Frame], new_ids: Collection[str] | None = None
) -> list[list[str]]:
    """Return the groups of ids in `frames` whose scans are equal; only those with any `new_ids`.

    Cheap keys are compared first, so that only likely copies are read entirely. If `frames` mix
    formats, all are decoded, to find the scans that were converted or extracted from a recording.
    """
    groups = [all_frames := list(frames)]
    samples = {(frame.path.parent, frame.path.suffix): frame for frame in all_frames}.values()
    is_mixed = len(list(_split_group(list(samples), _read_format))) > 1
    if is_mixed:
        groups = _group_by_geometry(all_frames)
    for read_key in [] if is_mixed else [_read_size, _read_probe, _read_fingerprint]:
        groups = [
            part
            for group in _filter_groups(groups, new_ids)
            for part in _split_group(group, read_key)
        ]
    groups = _filter_groups(groups, new_ids)
    return [[frame.id for frame in group] for group in groups if _has_returns(group[0])]


def find_leaking_frames(
    frame_drives: Mapping[str, str],
    held_out: Mapping[str, str],
    identical_scans: Iterable[Sequence[str]],
    new_ids: Collection[str] = (),
    gap_frames: int = GAP_FRAMES,
) -> list[str]:
    """Return the ids outside `held_out` that must leave the pool.

    These are the frames within `gap_frames` of a copy of an evaluated frame, and the `new_ids`
    within that of an evaluated frame itself. `frame_drives` lists each drive's frames in order.
    """
    evaluated_ids = {frame_id for frame_id, part in held_out.items() if part != "unused"}
    copy_ids = {
        frame_id
        for group in identical_scans
        if not evaluated_ids.isdisjoint(group)
        for frame_id in group
        if frame_id not in evaluated_ids
    }
    leaking_ids = _find_neighbours(frame_drives, copy_ids, gap_frames) if copy_ids else set()
    if new_ids:
        neighbours = _find_neighbours(frame_drives, evaluated_ids, gap_frames)
        leaking_ids |= neighbours.intersection(new_ids)
    return [i for i in frame_drives if i in leaking_ids and i not in held_out]


def _find_neighbours(
    frame_drives: Mapping[str, str], centre_ids: Collection[str], radius: int
) -> set[str]:
    ids_by_drive: dict[str, list[str]] = {}
    for frame_id, drive in frame_drives.items():
        ids_by_drive.setdefault(drive, []).append(frame_id)
    neighbours = set()
    for ids in ids_by_drive.values():
        centres = [index for index, frame_id in enumerate(ids) if frame_id in centre_ids]
        for index, frame_id in enumerate(ids if centres else ()):
            nearest = bisect.bisect_left(centres, index - radius)
            if nearest < len(centres) and centres[nearest] <= index + radius:
                neighbours.add(frame_id)
    return neighbours


def _filter_groups(groups: list[list[Frame]], new_ids: Collection[str] | None) -> list[list[Frame]]:
    return [
        group
        for group in groups
        if len(group) > 1 and (new_ids is None or any(frame.id in new_ids for frame in group))
    ]


def _split_group(
    frames: list[Frame], read_key: Callable[[Frame], Hashable]
) -> Iterable[list[Frame]]:
    parts: dict[Hashable, list[Frame]] = {}
    for frame in frames:
        try:
            key = read_key(frame)
        except (OSError, ValueError):  # An unreadable scan is reported when it is used.
            continue
        parts.setdefault(key, []).append(frame)
    return parts.values()


def _read_size(frame: Frame) -> Hashable:
    return None if isinstance(frame.scan_ref, ScanMessage) else frame.path.stat().st_size


def _read_probe(frame: Frame) -> Hashable:
    if isinstance(frame.scan_ref, ScanMessage):
        return frame.time
    with frame.path.open("rb", buffering=0) as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return hash(file.read(_PROBE_BYTES))


def _read_fingerprint(frame: Frame) -> Hashable:
    return frame.scan_ref.compute_fingerprint()


def _read_format(frame: Frame) -> Hashable:
    """Key `frame` by its encoding: equal scans with equal keys have equal bytes."""
    if isinstance(frame.scan_ref, ScanMessage):
        return None
    with frame.path.open("rb") as file:
        header = file.read(_PROBE_BYTES) if frame.path.suffix.lower() in (".pcd", ".ply") else b""
    suffixes = frame.path.suffix.lower(), frame.path.name.lower().endswith(".pcd.bin")
    return suffixes, frame.columns, *_HEADER_LINE.findall(header)


def _group_by_geometry(frames: list[Frame]) -> list[list[Frame]]:
    """Group the readable `frames` whose valid points are equal, up to their order and rounding."""
    from scipy.spatial import KDTree

    pairs = [(frame, row) for frame in frames if (row := _read_geometry(frame)) is not None]
    if not pairs:
        return []
    tree, is_grouped = KDTree([row for _, row in pairs]), np.zeros(len(pairs), bool)
    groups = []
    for index, (_, row) in enumerate(pairs):
        if not is_grouped[index]:
            indices = tree.query_ball_point(row, _CONVERSION_TOLERANCE, np.inf, return_sorted=True)
            is_grouped[indices] = True
            groups.append([pairs[i][0] for i in indices])
    return groups


def _read_geometry(frame: Frame) -> Array | None:
    """Return the valid point count of `frame`, and quantiles of each coordinate; None if empty."""
    try:
        scan = frame.scan
    except (OSError, ValueError):
        return None
    xyz = scan.points.numpy()[:, :3].T.copy()  # NumPy reduces slowly along an axis of length 3.
    xyz = np.sort(xyz.compress(np.isfinite(xyz).all(0) & xyz.any(0), axis=1))
    if not (point_count := xyz.shape[1]):
        return None
    quantiles = xyz[:, np.linspace(0, point_count - 1, _QUANTILE_COUNT).astype(int)]
    return np.append(quantiles + scan.origin.numpy()[:, None], point_count)


def _has_returns(frame: Frame) -> bool:
    """Return whether `frame` has a valid point. Unrelated drives can have equal empty scans."""
    try:
        return bool(frame.points[:, :3].nan_to_num().any())
    except (OSError, ValueError):
        return False
