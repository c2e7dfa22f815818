"""KITTI's object benchmark: `velodyne`, with `label_2` and `calib` beside it."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import torch

from dal3d.common.paths import join_to_parent
from dal3d.data.boxes import Boxes
from dal3d.data.calibration import Calibration, read_calibration
from dal3d.data.camera import Camera
from dal3d.data.file_cache import FRAME_FILE_CACHE_SIZE, cache_by_file_version
from dal3d.data.frame import Frame
from dal3d.data.image_boxes import read_image_boxes
from dal3d.data.label_files.kitti import CLASS_NAMES, read_kitti_boxes
from dal3d.data.layouts.image_files import find_kitti_cameras, read_kitti_matrices
from dal3d.data.layouts.listing import DirectoryEntries, NumberedListing
from dal3d.data.text_files import read_lines

_MAPPING_DIRECTORIES = ("mapping", "devkit_object/mapping", "devkit/mapping")
_SCAN_RATE_HZ = 10


@cache_by_file_version
def _read_mapping(path: Path) -> list[tuple[str, int]]:
    """Read each training frame's (raw drive, scan number); `path` is train_rand.txt."""
    mapping_path = path.with_name("train_mapping.txt")
    sources = []
    for line, tokens in read_lines(mapping_path):
        if len(tokens) != 3 or not tokens[2].isdecimal():
            raise ValueError(f"{mapping_path}, line {line}: expected a date, a drive and a number")
        sources.append((tokens[1], int(tokens[2])))
    order = " ".join(" ".join(tokens) for _, tokens in read_lines(path)).replace(",", " ").split()
    if len(order) != len(sources):
        raise ValueError(
            f"{path}: has {len(order)} entries, but {mapping_path.name} {len(sources)}"
        )
    for token in order:
        if not (token.isdecimal() and 1 <= int(token) <= len(sources)):
            raise ValueError(
                f"{path}: expected line numbers from 1 to {len(sources)}, got {token!r}"
            )
    return [sources[int(token) - 1] for token in order]


def _load_mapping(scan_path: Path) -> list[tuple[str, int]]:
    """Read the mapping of the data set that contains `scan_path`; empty if it has none."""
    if join_to_parent(scan_path, "..").name != "training":
        return []
    paths = (
        join_to_parent(scan_path, f"../../{name}/train_rand.txt") for name in _MAPPING_DIRECTORIES
    )
    return _read_mapping(path) if (path := next(filter(Path.exists, paths), None)) else []


def _get_raw_source(mapping: list[tuple[str, int]], stem: str) -> tuple[str, int] | None:
    return mapping[int(stem)] if stem.isdecimal() and int(stem) < len(mapping) else None


def _read_labels(path: Path, calibration_path: Path) -> Boxes:
    return read_kitti_boxes(path, _read_calibration_cached(calibration_path))


# A study reads each frame's files in every round, and parsing them would take longer than training.
_read_calibration_cached = cache_by_file_version(read_calibration, FRAME_FILE_CACHE_SIZE)
_read_labels_cached = cache_by_file_version(_read_labels, FRAME_FILE_CACHE_SIZE)


def _get_annotation_path(scan_path: Path, directory: str) -> Path:
    return join_to_parent(scan_path, f"../{directory}/{scan_path.stem}.txt")


class KittiObjectFrame(Frame):
    @property
    def time(self) -> float | None:
        source = _get_raw_source(_load_mapping(self.path), self.path.stem)
        return source[1] / _SCAN_RATE_HZ if source else None

    @property
    def calibration(self) -> Calibration | None:
        try:
            return _read_calibration_cached(_get_annotation_path(self.path, "calib")).clone()
        except FileNotFoundError:
            return None

    @property
    def cameras(self) -> tuple[Camera, ...]:
        read_matrices = partial(read_kitti_matrices, _get_annotation_path(self.path, "calib"))
        return find_kitti_cameras(self.path.parents[1], "image_{}", self.path.stem, read_matrices)

    @property
    def image_boxes(self) -> torch.Tensor | None:
        """The proposals, or else the labels' image boxes, which simulate a perfect detector."""
        if self.proposals is not None:
            return super().image_boxes
        try:
            return torch.from_numpy(read_image_boxes(_get_annotation_path(self.path, "label_2")))
        except FileNotFoundError:
            return None

    @property
    def labelled(self) -> bool:
        return _get_annotation_path(self.path, "label_2").exists()

    @property
    def boxes(self) -> Boxes | None:
        path, calibration_path = (
            _get_annotation_path(self.path, "label_2"),
            _get_annotation_path(self.path, "calib"),
        )
        try:
            return _read_labels_cached(path, calibration_path).take()
        except FileNotFoundError:
            if not path.exists():
                return None
            raise FileNotFoundError(
                f"{path} has boxes in camera coordinates, which need {calibration_path}"
            ) from None


class KittiObject(NumberedListing):
    frame_type = KittiObjectFrame
    class_names = CLASS_NAMES
    scan_directory = ("velodyne",)
    label_location = "label_2", ".txt"

    @classmethod
    def detect(cls, entries: DirectoryEntries) -> list[Self]:
        name = entries.path.name
        has_marker = name in ("training", "testing") or {"label_2", "calib"} & {
            *entries.subdirectories
        }
        if (
            not has_marker
            or "velodyne" not in entries.subdirectories
            or "labels" in entries.subdirectories
        ):
            return []
        # Training frames have bare numbers as ids, as in the published split lists.
        parts = entries.relative_parts
        if name == "training":
            parts = parts[:-1]
        elif name == "testing":
            parts = parts or (name,)
        proposals = entries.path / "proposals" if "proposals" in entries.subdirectories else None
        return [
            replace(listing, proposals=proposals)
            for listing in cls.from_directory(entries.path / "velodyne", parts)
        ]

    @cached_property
    def _mapping(self) -> list[tuple[str, int]]:
        return _load_mapping(self.directory / self.files[0])

    def get_drive(self, file: str) -> str:
        source = _get_raw_source(self._mapping, self.get_key(file))
        return source[0] if source else self.name

    def get_split_files(self, name: str) -> list[str]:
        subset_directory = self.directory.parent
        if subset_directory.name == "testing" or name == "test":
            return self.files if subset_directory.name == "testing" and name == "test" else []
        split_directory = (
            subset_directory.parent if subset_directory.name == "training" else subset_directory
        ) / "ImageSets"
        return self.filter_by_split_list(split_directory, name)
