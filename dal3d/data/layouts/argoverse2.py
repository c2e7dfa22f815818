"""Argoverse 2's sensor and LiDAR logs. Points and boxes are in the ego vehicle's coordinates."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from dal3d.common.paths import join_to_parent, prefix_errors_with_path
from dal3d.data.boxes import Boxes
from dal3d.data.calibration import compute_yaws, make_transforms
from dal3d.data.camera import Camera
from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.frame import Frame
from dal3d.data.layouts.image_files import CameraMatrices, make_camera
from dal3d.data.layouts.listing import DirectoryEntries, NumberedListing, sort_naturally
from dal3d.data.limits import MAX_FEATHER_BYTES, MAX_TEXT_VALUE, check_file_size
from dal3d.data.scan import Array, Scan
from dal3d.data.scan_ref import ScanFile, ScanRef

CLASS_NAMES = (
    *("ANIMAL", "ARTICULATED_BUS", "BICYCLE", "BICYCLIST", "BOLLARD", "BOX_TRUCK", "BUS"),
    *("CONSTRUCTION_BARREL", "CONSTRUCTION_CONE", "DOG", "LARGE_VEHICLE", "MESSAGE_BOARD_TRAILER"),
    *("MOBILE_PEDESTRIAN_CROSSING_SIGN", "MOTORCYCLE", "MOTORCYCLIST", "OFFICIAL_SIGNALER"),
    *("PEDESTRIAN", "RAILED_VEHICLE", "REGULAR_VEHICLE", "SCHOOL_BUS", "SIGN", "STOP_SIGN"),
    *("STROLLER", "TRAFFIC_LIGHT_TRAILER", "TRUCK", "TRUCK_CAB", "VEHICULAR_TRAILER"),
    *("WHEELCHAIR", "WHEELED_DEVICE", "WHEELED_RIDER"),
)
_SPLITS = ("train", "val", "test")
_PUBLISHED_PARENTS = ("sensor", "lidar", *_SPLITS)
_TRANSFORM_COLUMNS = ("tx_m", "ty_m", "tz_m", "qw", "qx", "qy", "qz")
# Half the interval between sweeps. A pose or an image further away belongs to another sweep.
_MAX_TIME_OFFSET_NS = 55_000_000


def _read_columns(path: Path, *required_names: str) -> dict[str, Array]:
    """Read all columns of the Feather file `path`, which must include `required_names`."""
    import pyarrow
    from pyarrow import feather

    check_file_size(path, MAX_FEATHER_BYTES)
    try:
        # Arrow's thread pool does not survive a fork.
        table = feather.read_table(pyarrow.BufferReader(path.read_bytes()), use_threads=False)
        table.validate(full=True)
        columns = {name: table[name].to_numpy() for name in table.column_names}
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeError) as error:
        raise ValueError(f"{path}: is truncated, or not a Feather file: {error}") from error
    for name in required_names:
        if name not in columns or table[name].null_count:
            raise ValueError(f"{path}: expected a column {name} without nulls, got {list(columns)}")
    return columns


def _stack_numbers(columns: dict[str, Array], *names: str) -> Array:
    """Return the columns `names` as float64 [rows, names]; they must be finite."""
    if all(columns[name].dtype.kind in "fiu" for name in names):
        values = np.stack([columns[name] for name in names], axis=1, dtype=np.float64)
        if (np.abs(values) < MAX_TEXT_VALUE).all():
            return values
    raise ValueError(f"expected finite numbers in the columns {', '.join(names)}")


def _read_transforms(path: Path, *other_names: str) -> tuple[Array, dict[str, Array]]:
    """Read the [rows, 4, 4] transforms of `path`, and its columns, which include `other_names`."""
    columns = _read_columns(path, *_TRANSFORM_COLUMNS, *other_names)
    with prefix_errors_with_path(path):
        if "timestamp_ns" in other_names and columns["timestamp_ns"].dtype != np.int64:
            raise ValueError(f"expected int64 timestamp_ns, got {columns['timestamp_ns'].dtype}")
        return make_transforms(_stack_numbers(columns, *_TRANSFORM_COLUMNS)), columns


@cache_by_file_version
def _read_poses(path: Path) -> tuple[Array, Array] | None:
    """Read time stamps and poses; None if they are placeholders."""
    poses, columns = _read_transforms(path, "timestamp_ns")
    return (
        None if (poses == poses[:1]).all() and len(poses) != 1 else (columns["timestamp_ns"], poses)
    )


@cache_by_file_version
def _read_annotations(path: Path) -> tuple[Array, Array, Array, Array]:
    """Read the time stamp, box, class name and track id of each annotation."""
    size_names = "length_m", "width_m", "height_m"
    poses, columns = _read_transforms(path, "timestamp_ns", "category", "track_uuid", *size_names)
    with prefix_errors_with_path(path):
        if ((sizes := _stack_numbers(columns, *size_names)) < 0).any():
            raise ValueError("expected sizes of 0 or more")
    values = np.column_stack([poses[:, :3, 3], sizes, compute_yaws(poses)])
    _, tracks = np.unique(columns["track_uuid"].astype(str), return_inverse=True)
    names = np.array([sys.intern(str(name)) for name in columns["category"]], object)
    return columns["timestamp_ns"], values.astype(np.float32), names, tracks


@cache_by_file_version
def _list_timestamps(directory: Path) -> Array:
    stems = (path.stem for path in directory.glob("*.jpg"))
    return np.array([int(stem) for stem in stems if _is_timestamp(stem)], np.int64)


def _is_timestamp(stem: str) -> bool:
    return stem.isdecimal() and int(stem) < 2**63


def _find_nearest(timestamps: Array, timestamp: int) -> int | None:
    offsets = np.abs(timestamps - timestamp)
    return int(offsets.argmin()) if len(offsets) and offsets.min() <= _MAX_TIME_OFFSET_NS else None


@dataclass(frozen=True)
class FeatherScan(ScanRef):
    def read(self) -> Scan:
        columns = _read_columns(self.path)
        with prefix_errors_with_path(self.path):
            return Scan.from_fields(columns)

    def compute_fingerprint(self) -> str:
        return ScanFile(self.path).compute_fingerprint()


class Argoverse2Frame(Frame):
    def _get_log_path(self, name: str) -> Path:
        return join_to_parent(self.path, f"../../{name}")

    @property
    def scan_ref(self) -> ScanRef:
        return FeatherScan(self.path)

    @property
    def time(self) -> float | None:
        return int(self.path.stem) / 1e9

    @property
    def pose(self) -> torch.Tensor | None:
        path = self._get_log_path("city_SE3_egovehicle.feather")
        if not path.exists() or (trajectory := _read_poses(path)) is None:
            return None
        timestamps, poses = trajectory
        index = _find_nearest(timestamps, int(self.path.stem))
        return None if index is None else torch.from_numpy(poses[index].copy())

    @property
    def cameras(self) -> tuple[Camera, ...]:
        image_paths = {}
        for directory in sorted(self._get_log_path("sensors/cameras").glob("[!.]*/")):
            timestamps = _list_timestamps(directory)
            if (index := _find_nearest(timestamps, int(self.path.stem))) is not None:
                image_paths[directory.name] = directory / f"{timestamps[index]}.jpg"
        calibration_directory = self._get_log_path("calibration")
        matrices = _read_cameras(calibration_directory) if image_paths else {}
        return tuple(
            make_camera(name, path, matrices.get(name, (None, None)))
            for name, path in image_paths.items()
        )

    @property
    def labelled(self) -> bool:
        return self._get_log_path("annotations.feather").exists()

    @property
    def boxes(self) -> Boxes | None:
        if not (path := self._get_log_path("annotations.feather")).exists():
            return None
        timestamps, values, names, tracks = _read_annotations(path)
        rows = np.flatnonzero(timestamps == int(self.path.stem))
        return Boxes.from_arrays(values[rows], tuple(names[rows]), tracks=tracks[rows])


def _read_cameras(directory: Path) -> dict[str, CameraMatrices]:
    """Read the calibration in `directory`, by camera name. The images are undistorted."""
    if not (path := directory / "intrinsics.feather").exists():
        return {}
    poses, pose_columns = _read_transforms(
        directory / "egovehicle_SE3_sensor.feather", "sensor_name"
    )
    to_camera = dict(zip(pose_columns["sensor_name"], np.linalg.inv(poses), strict=True))
    names = "fx_px", "fy_px", "cx_px", "cy_px"
    columns = _read_columns(path, "sensor_name", *names)
    with prefix_errors_with_path(path):
        rows = zip(columns["sensor_name"], _stack_numbers(columns, *names), strict=True)
    return {
        name: (np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), to_camera.get(name))
        for name, (fx, fy, cx, cy) in rows
    }


class Argoverse2(NumberedListing):
    frame_type = Argoverse2Frame
    class_names = CLASS_NAMES
    scan_directory = ("sensors", "lidar")

    @classmethod
    def detect(cls, entries: DirectoryEntries) -> list[Self]:
        if "sensors" not in entries.subdirectories:
            return []
        directory = entries.path.joinpath(*cls.scan_directory)
        files = [path.name for path in directory.glob("*.feather") if _is_timestamp(path.stem)]
        # A log's name is unique, so ids omit the published directories above it.
        parents = [part for part in entries.relative_parts[:-1] if part not in _PUBLISHED_PARENTS]
        name = "/".join([*parents, entries.path.name])
        return [cls(directory, name, sort_naturally(files))] if files else []

    def get_split_files(self, name: str) -> list[str]:
        if name not in _SPLITS:
            raise ValueError(f"split must be one of {', '.join(_SPLITS)}, got {name!r}")
        return self.files if self.directory.parents[2].name == name else []
