"""Files with one line per scan of a drive: poses and times."""

import math
import re
from pathlib import Path

import numpy as np

from dal3d.common.paths import join_to_parent
from dal3d.data.calibration import are_rigid, make_rotation, to_homogeneous
from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.layouts.listing import DirectoryEntries
from dal3d.data.scan import Array
from dal3d.data.text_files import read_table

_EARTH_RADIUS = 6378137.0
_match_decimal = re.compile(r"\d+(\.\d+)?").fullmatch


def parse_scan_number(scan_path: Path, path: Path) -> int:
    """Return the number in the name of `scan_path`: its index in the per-drive file `path`."""
    if not scan_path.stem.isdecimal():
        raise ValueError(
            f"{path}: cannot find the entry for {scan_path.name}; name scans by number"
        )
    return int(scan_path.stem)


@cache_by_file_version
def _index_scans(directory: Path) -> tuple[dict[str, int], float]:
    """Return each scan's index by stem, and the largest number in a stem; infinite if none."""
    files = DirectoryEntries.read(directory).list_scan_files()
    stems = list(dict.fromkeys(file.rpartition(".")[0] for file in files))
    if all(map(_match_decimal, stems)):
        stems.sort(key=float)  # Natural order would put 1.5 before 1.25.
    max_number = max((int(stem) if stem.isdecimal() else math.inf for stem in stems), default=-1)
    return {stem: index for index, stem in enumerate(stems)}, max_number


def get_scan_entry[T](scan_path: Path, entries: list[T], path: Path) -> T:
    """Return the element of `entries`, read from `path`, that belongs to `scan_path`.

    With one entry per scan they match in order. Otherwise a scan's number is its index.
    """
    directory = join_to_parent(scan_path, ".")
    indices, max_number = _index_scans(directory) if directory.is_dir() else ({}, -1)
    if len(indices) == len(entries) and (index := indices.get(scan_path.stem)) is not None:
        return entries[index]
    if max_number >= len(entries) or parse_scan_number(scan_path, path) >= len(entries):
        last_stem = next(reversed(indices), scan_path.stem)
        raise ValueError(
            f"{path}: has {len(entries)} entries for {len(indices)} scans, so none for "
            f"{last_stem}; expected one entry per scan, or scans named by their entry's index"
        )
    return entries[int(scan_path.stem)]


def are_placeholders(poses: list[Array]) -> bool:
    """Test whether `poses` are several and all equal, as written for tools that require them."""
    return len(poses) > 1 and all(np.array_equal(pose, poses[0]) for pose in poses)


@cache_by_file_version
def _read_poses(path: Path) -> list[Array | None] | None:
    """Read each [4, 4] pose, or None for one that is not rigid; None if all are placeholders."""
    poses = [to_homogeneous(np.array(row)) for row in read_table(path, 12, 16)]
    if are_placeholders(poses):
        return None
    is_rigid = are_rigid(np.reshape(poses, (-1, 4, 4)))
    return [pose if is_rigid[index] else None for index, pose in enumerate(poses)]


@cache_by_file_version
def _read_times(path: Path) -> list[float]:
    return [time for (time,) in read_table(path, 1)]


def read_scan_pose(scan_path: Path, path: Path) -> Array | None:
    """Read the [4, 4] pose of `scan_path` from `path`; None for no file, or for placeholders."""
    if not path.exists() or (poses := _read_poses(path)) is None:
        return None
    if (pose := get_scan_entry(scan_path, poses, path)) is None:
        raise ValueError(
            f"{path}: the pose of {scan_path.name} is not rigid; expected a matrix row "
            "by row, with the translation in its fourth column"
        )
    return pose.copy()


def read_scan_time(scan_path: Path, path: Path) -> float | None:
    """Read the seconds of `scan_path` from `path`; None if that file does not exist."""
    return get_scan_entry(scan_path, _read_times(path), path) if path.exists() else None


def read_fixes(path: Path) -> list[Array]:
    """Read the OXTS lines of `path`: latitude, longitude (degrees), altitude, roll, pitch, yaw."""
    rows = read_table(path, 30)
    if not rows or any(abs(row[0]) >= 90 for row in rows):
        raise ValueError(f"{path}: expected lines of 30 numbers, starting with a latitude")
    return [np.array(row[:6]) for row in rows]


def compute_fix_pose(fix: Array, first_fix: Array) -> Array:
    """Return the GPS unit's [4, 4] pose at `fix`, in metres east, north and up of `first_fix`."""
    pose = to_homogeneous(
        make_rotation(fix[5], 0, 1) @ make_rotation(fix[4], 2, 0) @ make_rotation(fix[3], 1, 2)
    )
    scale = math.cos(math.radians(first_fix[0]))
    pose[:2, 3] = (_project_mercator(fix) - _project_mercator(first_fix)) * scale
    pose[2, 3] = fix[2] - first_fix[2]
    return pose


def _project_mercator(fix: Array) -> Array:
    latitude, longitude = np.radians(fix[:2])
    return np.array([_EARTH_RADIUS * longitude, _EARTH_RADIUS * math.asinh(math.tan(latitude))])
