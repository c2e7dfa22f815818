"""KITTI's tracking benchmark: `velodyne/SEQUENCE`, with a label and calibration file for each."""

import os
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import torch

from dal3d.common.paths import join_to_parent
from dal3d.data.boxes import Boxes
from dal3d.data.calibration import Calibration, CalibrationFile, read_calibration
from dal3d.data.camera import Camera
from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.frame import Frame
from dal3d.data.label_files.kitti import CLASS_NAMES, KittiRows, read_tracking_rows
from dal3d.data.layouts import drive_files
from dal3d.data.layouts.image_files import find_kitti_cameras, read_kitti_matrices
from dal3d.data.layouts.listing import DirectoryEntries, NumberedListing, sort_naturally
from dal3d.data.scan import Array
from dal3d.data.text_files import read_lines

_SCAN_RATE_HZ = 10
_read_calibration_cached = cache_by_file_version(read_calibration)


@cache_by_file_version
def _read_labels(path: Path) -> tuple[Array, Array, KittiRows]:
    frame_numbers, tracks, rows = read_tracking_rows(path)
    # Unlike the object benchmark, it has the truncation levels 0, 1 and 2, and another class name.
    if (rows.table[:, 0] % 1 == 0).all():
        rows.table[:, 0] /= 2
    rows.names[rows.names == "Person"] = "Person_sitting"
    return frame_numbers, tracks, rows


@cache_by_file_version
def _read_fixes(path: Path) -> list[Array] | None:
    fixes = drive_files.read_fixes(path)
    return None if drive_files.are_placeholders(fixes) else fixes


@cache_by_file_version
def _read_lidar_to_imu(path: Path) -> Array:
    return np.linalg.inv(
        CalibrationFile.read(path).parse_transform(12, "Tr_imu_velo", "Tr_imu_to_velo")
    )


def _find_pose_file(path: Path) -> Path:
    """Return `path`, a sequence's camera poses in its subset, or else those beside `training`."""
    if join_to_parent(path, "..").name == "training" and not path.exists():
        return join_to_parent(path, f"../../poses/{path.name}")
    return path


class KittiTrackingFrame(Frame):
    def _get_sequence_file(self, directory: str) -> Path:
        sequence = join_to_parent(self.path, ".").name
        return join_to_parent(self.path, f"../../{directory}/{sequence}.txt")

    @property
    def time(self) -> float | None:
        return int(self.path.stem) / _SCAN_RATE_HZ if self.path.stem.isdecimal() else None

    @property
    def pose(self) -> torch.Tensor | None:
        calibration_path = self._get_sequence_file("calib")
        if (path := self._get_sequence_file("oxts")).exists() and (fixes := _read_fixes(path)):
            fix = drive_files.get_scan_entry(self.path, fixes, path)
            pose = drive_files.compute_fix_pose(fix, fixes[0])
            return torch.from_numpy(pose @ _read_lidar_to_imu(calibration_path))
        path = _find_pose_file(self._get_sequence_file("poses"))
        if (camera_pose := drive_files.read_scan_pose(self.path, path)) is None:
            return None
        to_camera = _read_calibration_cached(calibration_path).lidar_to_camera.numpy()
        return torch.from_numpy(np.linalg.solve(to_camera, camera_pose @ to_camera))

    @property
    def calibration(self) -> Calibration | None:
        path = self._get_sequence_file("calib")
        return _read_calibration_cached(path).clone() if path.exists() else None

    @property
    def cameras(self) -> tuple[Camera, ...]:
        sequence = self.path.parent.name.replace("{", "{{").replace("}", "}}")
        read_matrices = partial(read_kitti_matrices, self._get_sequence_file("calib"))
        return find_kitti_cameras(
            self.path.parents[2], f"image_0{{}}/{sequence}", self.path.stem, read_matrices
        )

    @property
    def image_boxes(self) -> torch.Tensor | None:
        """The proposals, or else the labels' image boxes, which simulate a perfect detector."""
        if self.proposals is not None:
            return super().image_boxes
        return None if (boxes := self.boxes) is None else boxes.image_boxes

    @property
    def labelled(self) -> bool:
        return self._get_sequence_file("label_02").exists()

    @property
    def boxes(self) -> Boxes | None:
        if not (path := self._get_sequence_file("label_02")).exists():
            return None
        if (calibration := self.calibration) is None:
            raise FileNotFoundError(
                f"{path} has boxes in camera coordinates, which need "
                f"{self._get_sequence_file('calib')}"
            )
        frame_numbers, tracks, rows = _read_labels(path)
        indices = np.flatnonzero(frame_numbers == drive_files.parse_scan_number(self.path, path))
        return rows[indices].to_boxes(calibration, tracks[indices])


class KittiTracking(NumberedListing):
    frame_type = KittiTrackingFrame
    class_names = CLASS_NAMES
    scan_directory = ("velodyne", "*")

    @classmethod
    def detect(cls, entries: DirectoryEntries) -> list[Self]:
        subdirectories = {*entries.subdirectories}
        if "label_02" not in subdirectories and not {"velodyne", "calib"} <= subdirectories:
            return []
        parts, scan_root = entries.relative_parts, entries.path / "velodyne"
        if entries.path.name == "training":
            parts = parts[:-1]
        elif entries.path.name == "testing":
            parts = parts or ("testing",)
        if "velodyne" not in subdirectories:
            return [
                cls(scan_root / path.stem, "/".join((*parts, path.stem)), _list_absent_scans(path))
                for path in sorted(entries.path.glob("label_02/[!.]*.txt"))
            ]
        # The object benchmark has the same directories, but with scans directly in `velodyne`.
        with os.scandir(scan_root) as children:
            if not any(child.is_dir() for child in islice(children, 64)):
                return []
        return [
            listing
            for name in sort_naturally(DirectoryEntries.read(scan_root).subdirectories)
            if any((entries.path / part / f"{name}.txt").exists() for part in ("calib", "label_02"))
            for listing in cls.from_directory(scan_root / name, (*parts, name))
        ]

    def get_split_files(self, name: str) -> list[str]:
        if name not in ("train", "test"):
            raise ValueError(f"split must be train or test, got {name!r}")
        is_test = self.directory.parents[1].name == "testing"
        return self.files if is_test == (name == "test") else []


def _list_absent_scans(label_path: Path) -> list[str]:
    """Name the scans of the sequence `label_path`, in a copy of the data set that has none."""
    subset_directory = label_path.parents[1]
    paths = (
        subset_directory / "oxts" / label_path.name,
        _find_pose_file(subset_directory / "poses" / label_path.name),
    )
    if path := next(filter(Path.exists, paths), None):
        scan_count = len(read_lines(path))
    else:
        scan_count = _read_labels(label_path)[0].max(initial=-1) + 1
    return [f"{number:06}.bin" for number in range(scan_count)]
