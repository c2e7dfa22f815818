"""KITTI's raw drives: `velodyne_points`, with `oxts` and tracklets beside it."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

import numpy as np
import torch

from dal3d.common.paths import join_to_parent
from dal3d.data.boxes import Boxes
from dal3d.data.calibration import Calibration, CalibrationFile
from dal3d.data.camera import Camera
from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.frame import Frame
from dal3d.data.label_files.cvat_kitti_raw import (
    FRAME_LIST_FILE,
    TRACKLET_FILE,
    read_kitti_raw_export,
)
from dal3d.data.label_files.kitti import CLASS_NAMES
from dal3d.data.label_files.tracklets import read_tracklets
from dal3d.data.layouts.drive_files import (
    compute_fix_pose,
    get_scan_entry,
    parse_scan_number,
    read_fixes,
)
from dal3d.data.layouts.image_files import CameraMatrices, find_kitti_cameras, split_projection
from dal3d.data.layouts.listing import DirectoryEntries, NumberedListing
from dal3d.data.scan import Array
from dal3d.data.text_files import read_lines

_DRIVE_NAME = re.compile(r"(\d{4}_\d\d_\d\d)_drive_\d+\w*")


@cache_by_file_version
def _read_times(path: Path) -> list[float]:
    times = []
    for line, tokens in read_lines(path):
        try:
            timestamp = datetime.fromisoformat(text := " ".join(tokens))
            if text.count(":") < 2:
                raise ValueError("no seconds")
        except ValueError as error:
            raise ValueError(
                f"{path}, line {line}: expected a time such as 2011-09-26 13:02:25.95, "
                f"got {' '.join(tokens)!r}"
            ) from error
        times.append(timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp())
    return times


@cache_by_file_version
def _read_transform(path: Path) -> Array:
    file = CalibrationFile.read(path)
    matrix = file.parse_transform(9, "R")
    matrix[:3, 3] = file.parse_values(3, "T")
    return matrix


@cache_by_file_version
def _read_camera(path: Path) -> tuple[Array, Array]:
    file = CalibrationFile.read(path)
    return file.parse_transform(9, "R_rect_00"), file.parse_values(12, "P_rect_02").reshape(3, 4)


def _read_fix(path: Path) -> Array:
    if len(fixes := read_fixes(path)) != 1:
        raise ValueError(f"{path}: expected one line of 30 numbers, got {len(fixes)} lines")
    return fixes[0]


@cache_by_file_version
def _read_first_fix(directory: Path) -> Array | None:
    """Read the first fix in `directory`; None if it has several equal ones: placeholders."""
    first_path, *other_paths = sorted(directory.glob("[!.]*.txt"))
    first_fix = _read_fix(first_path)
    is_constant = all(np.array_equal(_read_fix(path), first_fix) for path in other_paths)
    return None if other_paths and is_constant else first_fix


class KittiRawFrame(Frame):
    def _get_drive_path(self, name: str) -> Path:
        return join_to_parent(self.path, f"../../{name}")

    def _find_calibration_file(self, name: str) -> Path:
        """Find the file `name` in the drive, or else above it, where KITTI keeps it per day."""
        local_path = self._get_drive_path(name)
        return local_path if local_path.exists() else self._get_drive_path(f"../{name}")

    @property
    def time(self) -> float | None:
        paths = [
            self._get_drive_path(f"{part}/timestamps.txt") for part in ("velodyne_points", "oxts")
        ]
        # If the LiDAR dropped scans, its list is shorter and misaligned with the scan numbers.
        time_lists = [(_read_times(path), path) for path in paths if path.exists()]
        return (
            get_scan_entry(self.path, *max(time_lists, key=lambda pair: len(pair[0])))
            if time_lists
            else None
        )

    @property
    def pose(self) -> torch.Tensor | None:
        path = self._get_drive_path(f"oxts/data/{self.path.stem}.txt")
        if not path.exists() or (first_fix := _read_first_fix(join_to_parent(path, "."))) is None:
            return None
        extrinsics_path = self._find_calibration_file("calib_imu_to_velo.txt")
        if not extrinsics_path.exists():
            raise FileNotFoundError(
                f"{path} has the pose of the GPS unit, which needs {extrinsics_path}"
            )
        pose = compute_fix_pose(_read_fix(path), first_fix)
        return torch.from_numpy(pose @ np.linalg.inv(_read_transform(extrinsics_path)))

    @property
    def calibration(self) -> Calibration | None:
        extrinsics_path, camera_path = map(
            self._find_calibration_file, ("calib_velo_to_cam.txt", "calib_cam_to_cam.txt")
        )
        if not (extrinsics_path.exists() and camera_path.exists()):
            return None
        rectification, projection = _read_camera(camera_path)
        return Calibration(
            torch.tensor(rectification @ _read_transform(extrinsics_path)), torch.tensor(projection)
        )

    @property
    def cameras(self) -> tuple[Camera, ...]:
        return find_kitti_cameras(
            self.path.parents[2], "image_0{}/data", self.path.stem, self._read_camera_matrices
        )

    def _read_camera_matrices(self, number: int) -> CameraMatrices:
        if (calibration := self.calibration) is None:
            return None, None
        file = CalibrationFile.read(self._find_calibration_file("calib_cam_to_cam.txt"))
        projection = file.parse_values(12, f"P_rect_0{number}").reshape(3, 4)
        return split_projection(projection, calibration.lidar_to_camera.numpy())

    @property
    def labelled(self) -> bool:
        return self._get_drive_path(TRACKLET_FILE).exists()

    @property
    def boxes(self) -> Boxes | None:
        path = self._get_drive_path(TRACKLET_FILE)
        return read_tracklets(path, parse_scan_number(self.path, path)) if path.exists() else None


class KittiRaw(NumberedListing):
    frame_type = KittiRawFrame
    class_names = CLASS_NAMES
    scan_directory = ("velodyne_points", "data")

    @classmethod
    def detect(cls, entries: DirectoryEntries) -> list[Self]:
        scan_directory = entries.path.joinpath(*cls.scan_directory)
        if "velodyne_points" not in entries.subdirectories or not scan_directory.is_dir():
            return []
        parts = entries.relative_parts
        if drive := _DRIVE_NAME.fullmatch(entries.path.name):
            parts = (*(part for part in parts[:-1] if part != drive[1]), drive[0])
        return cls.from_directory(scan_directory, parts)


@cache_by_file_version
def _read_cvat_export(tracklet_path: Path, frame_list_path: Path) -> dict[str, Boxes]:
    return read_kitti_raw_export(tracklet_path, allow_interpolated=True)


class CvatKittiRawFrame(KittiRawFrame):
    def _read_shared_boxes(self) -> Boxes | None:
        paths = self._get_drive_path(TRACKLET_FILE), self._get_drive_path(FRAME_LIST_FILE)
        return _read_cvat_export(*paths).get(self.path.stem.lower())

    @property
    def labelled(self) -> bool:
        """Whether the frame has a box. CVAT also exports the frames that nobody opened."""
        return (boxes := self._read_shared_boxes()) is not None and len(boxes) > 0

    @property
    def boxes(self) -> Boxes | None:
        return None if (boxes := self._read_shared_boxes()) is None else boxes.take()


class CvatKittiRaw(KittiRaw):
    """CVAT's "Kitti Raw Format 1.0" export, which differs from a drive by its frame list."""

    frame_type = CvatKittiRawFrame

    @classmethod
    def detect(cls, entries: DirectoryEntries) -> list[Self]:
        is_export = FRAME_LIST_FILE in entries.files and TRACKLET_FILE in entries.files
        return super().detect(entries) if is_export else []

    def get_class_names(self) -> tuple[str, ...]:
        return self.box_names
