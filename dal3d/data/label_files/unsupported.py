"""Label files that lie beside scans in a format or a directory that no layout reads."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.frame_wrapper import FrameWrapper

is_label_directory = re.compile(r"labels?|annotations?", re.IGNORECASE).fullmatch
_is_possible_label_directory = re.compile(
    r"(.+[_-])?(labels?|annotations?|annos?|anns?|gts?|ground[_-]?truth|b?boxes)([_-]?\d\w*|_id)?",
    re.IGNORECASE,
).fullmatch
_POINT_LABEL_SUFFIXES = (".label", ".labels")
_TEXT_SUFFIXES = (".txt", ".json", ".xml", ".csv", ".yaml")
_LABEL_SUFFIXES = (*_POINT_LABEL_SUFFIXES, *_TEXT_SUFFIXES, ".pkl", ".npz")
_ARRAY_SUFFIXES = (".npy", ".bin")
# A text file among the scans may also be metadata. Labels have such a key, or such a first line:
# a class name before or after seven or more numbers.
_search_label_content = re.compile(
    rb'["<](obj_type|objects?|figures|annotations?|labels?|cuboids?|b?box(es)?|shapes)[">]'
    rb"|\A\W*[a-z][\w-]*([ \t,;]+[-+\d.e]+){7,15}\s*$"
    rb"|\A\W*?([-+\d.e]+[ \t,;]+){7,15}[a-z][\w-]*\s*$",
    re.IGNORECASE | re.MULTILINE,
).search


@dataclass(frozen=True, kw_only=True)
class UnsupportedLabelsFrame(FrameWrapper):
    """A frame whose scan is usable, but whose labels in `label_path` raise when accessed."""

    label_path: str

    def _raise_unsupported(self) -> NoReturn:
        raise ValueError(
            f"{self.label_path}: cannot read this as the labels of {self.path.name}; expected "
            "labels/N.txt beside points/ (OpenPCDet), label/N.json beside lidar/ (SUSTechPOINTS), "
            "labels/N.label or label_2/N.txt beside velodyne/, or another layout of "
            "docs/formats.md. If these are not labels, move them or rename their directory"
        )

    labelled = boxes = point_labels = point_instances = property(_raise_unsupported)


@cache_by_file_version
def _list_label_directories(directory: Path) -> list[Path]:
    with os.scandir(directory) as entries:
        return sorted(
            Path(entry.path)
            for entry in entries
            if entry.is_dir() and _is_possible_label_directory(entry.name)
        )


def find_unsupported_labels(
    scan_directory: Path, scan_files: list[str], label_location: tuple[str, str] | None
) -> dict[str, str]:
    """Map each of `scan_files` that has an unsupported label file to that file's path.

    `label_location` is the directory name and the suffix of the label files that are supported.
    """
    paths: dict[str, str] = {}
    if not (scan_files and scan_directory.is_dir()):
        return paths
    directories = [scan_directory, *_list_label_directories(scan_directory)]
    with suppress(PermissionError):
        directories += _list_label_directories(scan_directory.parent)
    for directory in dict.fromkeys(directories):
        is_scan_directory = directory == scan_directory
        suffixes = _LABEL_SUFFIXES + _ARRAY_SUFFIXES * bool(is_label_directory(directory.name))
        if is_scan_directory:
            suffixes = _POINT_LABEL_SUFFIXES + _TEXT_SUFFIXES
        if label_location and directory == scan_directory.with_name(label_location[0]):
            suffixes = tuple(
                suffix for suffix in suffixes if not label_location[1].endswith(suffix)
            )
        for name in os.listdir(directory):  # noqa: PTH208
            if name.lower().endswith(suffixes) and name[0] != ".":
                path = f"{directory}{os.sep}{name}"
                if (
                    not is_scan_directory
                    or name.endswith(_POINT_LABEL_SUFFIXES)
                    or _has_label_content(path)
                ):
                    paths[name.rpartition(".")[0]] = path
    if not paths:
        return paths
    return {
        file: label_path
        for file in scan_files
        if (label_path := paths.get(file.rpartition(".")[0]) or paths.get(file))
    }


def _has_label_content(path: str) -> bool:
    with suppress(OSError), Path(path).open("rb") as file:
        return bool(_search_label_content(file.read(2048)))
    return False
