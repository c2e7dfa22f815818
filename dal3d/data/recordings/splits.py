"""The grouping of a directory's files into recordings."""

import re
from pathlib import Path

from dal3d.data.limits import MAX_HEADER_BYTES
from dal3d.data.recordings.messages import NANOSECONDS
from dal3d.data.recordings.storage import get_storage_suffix, open_storage

# rosbag2 names the parts PREFIX_0 or, in recent releases, 0_PREFIX_2026_05_01-10_00_00.
_PART_NUMBER = re.compile(r"^\d+_(?=.*_\d{4}_\d\d_\d\d-)|_\d{4}_\d\d_\d\d-\d\d_\d\d_\d\d$|_\d+$")
_DIGITS = re.compile(r"\d+")
_MAX_GAP = 2 * NANOSECONDS


def group_split_files(paths: list[Path]) -> list[tuple[Path, ...]]:
    """Group the naturally sorted `paths` of one directory into the parts of each recording."""
    if is_ros2_directory(paths[0].parent):
        return [tuple(paths)]
    groups: list[list[Path]] = []
    for path in paths:
        if groups and _is_next_part(groups[-1][-1], path):
            groups[-1].append(path)
        else:
            groups.append([path])
    return list(map(tuple, groups))


def get_recording_name(path: Path) -> str:
    """Return the name of the file `path` without its suffix and part number."""
    stem = path.name[: -len(get_storage_suffix(path.name))]
    return _PART_NUMBER.sub("", stem) or stem


def is_ros2_directory(directory: Path) -> bool:
    """Test whether `directory` is a ROS 2 bag whose recorder finished."""
    if not (path := directory / "metadata.yaml").is_file():
        return False
    with path.open("rb") as file:
        return b"rosbag2_bagfile_information" in file.read(MAX_HEADER_BYTES)


def _is_next_part(previous: Path, path: Path) -> bool:
    """Test whether `path` continues `previous`. Recorders vary a counter, a date or both."""
    if _DIGITS.split(previous.name) != _DIGITS.split(path.name):
        return False
    # run_1.bag and run_2.bag may be two drives, so the times must continue.
    (previous_start, previous_end), (start, _) = (
        open_storage(part).time_range for part in (previous, path)
    )
    # Simultaneous short recordings, such as lidar1.bag and lidar2.bag, overlap instead.
    return previous_start + previous_end < 2 * start and abs(start - previous_end) < _MAX_GAP
