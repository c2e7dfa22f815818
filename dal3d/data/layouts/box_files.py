"""Layouts with a file of boxes per scan: OpenPCDet's custom one, SUSTechPOINTS and CVAT's Sly."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from dal3d.common.paths import join_to_parent, prefix_errors_with_path
from dal3d.data.boxes import Boxes
from dal3d.data.camera import Camera
from dal3d.data.file_cache import FRAME_FILE_CACHE_SIZE, cache_by_file_version
from dal3d.data.frame import Frame
from dal3d.data.label_files.cvat_sly import read_sly_boxes
from dal3d.data.label_files.json_cuboids import get_field, read_json, read_sustech_boxes
from dal3d.data.label_files.lidar_text import read_lidar_boxes
from dal3d.data.layouts.filename_time import has_filename_times, parse_filename_time
from dal3d.data.layouts.image_files import CameraMatrices, find_image, make_camera
from dal3d.data.layouts.listing import DirectoryEntries, LayoutOptions, NumberedListing
from dal3d.data.limits import MAX_TEXT_VALUE
from dal3d.data.scan import Array

_READERS = {".txt": read_lidar_boxes, ".json": read_sustech_boxes, ".pcd.json": read_sly_boxes}


def _read_boxes(path: Path, suffix: str) -> Boxes:
    boxes = _READERS[suffix](path)
    values = boxes.values.numpy()
    if not np.isfinite(values).all() or (values[:, 3:6] < 0).any():
        raise ValueError(f"{path}: expected finite boxes with sizes of 0 or more")
    return boxes


_CACHED_READERS = {
    suffix: cache_by_file_version(partial(_read_boxes, suffix=suffix), FRAME_FILE_CACHE_SIZE)
    for suffix in _READERS
}


@dataclass(frozen=True, kw_only=True)
class BoxFileFrame(Frame):
    """`label_location` is the directory of its label file, beside the scans, and its suffix."""

    label_location: tuple[str, str]
    has_filename_time: bool

    @property
    def _label_path(self) -> Path:
        directory, suffix = self.label_location
        return join_to_parent(self.path, f"../{directory}/{self.path.stem}{suffix}")

    @property
    def time(self) -> float | None:
        return parse_filename_time(self.path.name) if self.has_filename_time else None

    @property
    def labelled(self) -> bool:
        return self._label_path.exists()

    @property
    def boxes(self) -> Boxes | None:
        read_boxes = _CACHED_READERS[self.label_location[1]]
        return read_boxes(path).take() if (path := self._label_path).exists() else None


class BoxFileListing(NumberedListing):
    """A directory of scans beside one of `marker_directories`. Its labels name the classes."""

    frame_type: ClassVar[type[BoxFileFrame]] = BoxFileFrame
    label_location: ClassVar[tuple[str, str]]
    marker_directories: ClassVar[tuple[str, ...]]
    # Other directories of the layout, which may contain point clouds that are not its frames.
    auxiliary_directories: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def detect(cls, entries: DirectoryEntries) -> list[Self]:
        (scan_directory,) = cls.scan_directory
        if scan_directory in entries.subdirectories and any(
            (entries.path / marker).is_dir() for marker in cls.marker_directories
        ):
            return cls.from_directory(entries.path / scan_directory, entries.relative_parts)
        return []

    @classmethod
    def is_exclusive(cls, entries: DirectoryEntries) -> bool:
        return False

    @classmethod
    def get_claimed_names(cls, entries: DirectoryEntries) -> tuple[str, ...]:
        names = *cls.scan_directory, cls.label_location[0], *cls.auxiliary_directories
        return tuple(name for name in names if name in entries.subdirectories)

    def get_class_names(self) -> tuple[str, ...]:
        return self.box_names

    @cached_property
    def _has_filename_times(self) -> bool:
        return has_filename_times(self.files)

    def make_frame(self, file: str, columns: int | None) -> Frame:
        return self.frame_type(
            self.get_id(file),
            self.name,
            self.directory / file,
            columns,
            self.proposals,
            label_location=self.label_location,
            has_filename_time=self._has_filename_times,
        )


class OpenPcdetCustom(BoxFileListing):
    scan_directory = ("points",)
    label_location = "labels", ".txt"
    marker_directories = "labels", "ImageSets"

    def get_split_files(self, name: str) -> list[str]:
        return self.filter_by_split_list(self.directory.with_name("ImageSets"), name)


class AnnotationToolListing(BoxFileListing):
    """A tool's directory. Ids are relative paths, so they do not change when labelling starts."""

    @classmethod
    def configure(cls, listings: list[Self], options: LayoutOptions) -> list[Self]:
        return [
            replace(listing, name="/".join(listing.directory.relative_to(options.root).parts))
            for listing in listings
        ]

    def get_key(self, file: str) -> str:
        return file


class CvatSlyFrame(BoxFileFrame):
    @property
    def labelled(self) -> bool:
        """Whether the frame has a box. CVAT also exports the frames that nobody opened."""
        return (boxes := self.boxes) is not None and len(boxes) > 0


class CvatSly(AnnotationToolListing):
    frame_type = CvatSlyFrame
    scan_directory = ("pointcloud",)
    label_location = "ann", ".pcd.json"
    marker_directories = ("ann",)


class SustechPointsFrame(BoxFileFrame):
    @property
    def cameras(self) -> tuple[Camera, ...]:
        scene_directory, stem = self.path.parents[1], self.path.stem
        return tuple(
            make_camera(
                directory.name,
                path,
                _read_sustech_camera(scene_directory / "calib" / "camera" / directory.name, stem),
            )
            for directory in sorted(scene_directory.glob("camera/[!.]*"))
            if (path := find_image(directory, stem))
        )


def _read_sustech_camera(calibration_directory: Path, stem: str) -> CameraMatrices:
    """Read the calibration of the frame `stem`, or else the scene's, which is a sibling file."""
    paths = calibration_directory / f"{stem}.json", Path(f"{calibration_directory}.json")
    if (path := next(filter(Path.is_file, paths), None)) is None:
        return None, None
    content = read_json(path)

    def parse_matrix(size: int, *keys: str) -> Array | None:
        for key in keys if isinstance(content, dict) else keys[:1]:
            if not isinstance(content, dict) or key in content:
                values = get_field(content, list, key)
                if len(values) != size * size or not all(
                    isinstance(value, float) and abs(value) < MAX_TEXT_VALUE for value in values
                ):
                    raise ValueError(f"expected {size * size} numbers under {key!r}")
                return np.reshape(values, (size, size))
        return None

    with prefix_errors_with_path(path):
        return parse_matrix(3, "intrinsic"), parse_matrix(4, "lidar_to_camera", "extrinsic")


class SustechPointsScene(AnnotationToolListing):
    frame_type = SustechPointsFrame
    scan_directory = ("lidar",)
    label_location = "label", ".json"
    marker_directories = "label", "calib/camera"
    auxiliary_directories = "radar", "aux_lidar"
