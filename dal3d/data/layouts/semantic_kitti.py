"""SemanticKITTI and KITTI odometry: `velodyne`, with `labels`, poses and times beside it."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import torch

from dal3d.common.paths import join_to_parent
from dal3d.data.annotation import LabelOrigin
from dal3d.data.calibration import (
    LIDAR_TO_CAMERA_KEYS,
    Calibration,
    CalibrationFile,
    to_homogeneous,
)
from dal3d.data.camera import Camera
from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.formats.floats import get_column_count
from dal3d.data.frame import Frame
from dal3d.data.label_files.label_map import LabelMap, find_label_map, read_label_map
from dal3d.data.layouts.drive_files import read_scan_pose, read_scan_time
from dal3d.data.layouts.image_files import find_kitti_cameras, read_kitti_matrices
from dal3d.data.layouts.listing import DirectoryEntries, LayoutOptions, NumberedListing
from dal3d.data.scan import Array

# In the order of the training ids. A class's first raw id is the one to write back.
RAW_IDS = {
    "ignored": (0, 1, 52, 99),
    "car": (10, 252),
    "bicycle": (11,),
    "motorcycle": (15,),
    "truck": (18, 258),
    "other-vehicle": (20, 13, 16, 256, 257, 259),
    "person": (30, 254),
    "bicyclist": (31, 253),
    "motorcyclist": (32, 255),
    "road": (40, 60),
    "parking": (44,),
    "sidewalk": (48,),
    "other-ground": (49,),
    "building": (50,),
    "fence": (51,),
    "vegetation": (70,),
    "trunk": (71,),
    "terrain": (72,),
    "pole": (80,),
    "traffic-sign": (81,),
}
_LABEL_MAP = LabelMap.from_dict(RAW_IDS)
_match_sequence_name = re.compile(r"\d\d").fullmatch
_SPLITS = {"train": (*range(8), 9, 10), "val": (8,), "test": range(11, 22)}

# KITTI's LiDAR is 8 cm above the camera and 27 cm behind it, aligned to within about a degree.
NOMINAL_LIDAR_TO_CAMERA = to_homogeneous(np.array([0, -1, 0, 0, 0, 0, -1, -0.08, 1, 0, 0, -0.27]))


@cache_by_file_version
def _read_lidar_to_camera(path: Path) -> Array:
    file = CalibrationFile.read(path)
    # The calib.txt that comes with KITTI's images describes the cameras alone.
    return (
        NOMINAL_LIDAR_TO_CAMERA
        if file.has_key("P0") and not file.has_key(*LIDAR_TO_CAMERA_KEYS)
        else file.parse_lidar_to_camera()
    )


def _find_version_1_label_map(roots: list[Path]) -> LabelMap | None:
    """Read the first `labels.xml` in `roots`, unless it has only SemanticKITTI's raw ids."""
    if path := next(filter(Path.is_file, (root / "labels.xml" for root in roots)), None):
        label_map = read_label_map(path)
        if not set(chain(*label_map.raw_ids)) <= set(chain(*RAW_IDS.values())):
            return label_map
    return None


@dataclass(frozen=True)
class SemanticKittiFrame(Frame):
    """A frame of a sequence. `label_map` defines the classes of its point labels."""

    label_map: LabelMap = field(default=_LABEL_MAP, repr=False)

    label_directory: ClassVar[str] = "labels"

    def _get_sequence_path(self, name: str) -> Path:
        return join_to_parent(self.path, f"../{name}")

    @property
    def _label_path(self) -> Path:
        return self._get_sequence_path(f"{self.label_directory}/{self.path.stem}.label")

    @property
    def _origins_path(self) -> Path:
        return self._get_sequence_path(f"origins/{self.path.stem}.origin")

    @property
    def time(self) -> float | None:
        return read_scan_time(self.path, self._get_sequence_path("times.txt"))

    @property
    def pose(self) -> torch.Tensor | None:
        path, calibration_path = map(self._get_sequence_path, ("poses.txt", "calib.txt"))
        if (camera_pose := read_scan_pose(self.path, path)) is None:
            return None
        if not calibration_path.exists():
            raise FileNotFoundError(
                f"{path} has camera poses, which need the line Tr of {calibration_path}; "
                "if they are the LiDAR's, write 'Tr: 1 0 0 0 0 1 0 0 0 0 1 0' there"
            )
        to_camera = _read_lidar_to_camera(calibration_path)
        return torch.from_numpy(np.linalg.solve(to_camera, camera_pose @ to_camera))

    @property
    def calibration(self) -> Calibration | None:
        path = self._get_sequence_path("calib.txt")
        file = CalibrationFile.read(path) if path.exists() else None
        return (
            file.parse_calibration()
            if file and file.has_key("P2") and file.has_key(*LIDAR_TO_CAMERA_KEYS)
            else None
        )

    @property
    def cameras(self) -> tuple[Camera, ...]:
        read_matrices = partial(read_kitti_matrices, self._get_sequence_path("calib.txt"))
        return find_kitti_cameras(self.path.parents[1], "image_{}", self.path.stem, read_matrices)

    @property
    def labelled(self) -> bool:
        return self._label_path.exists()

    @property
    def partly_labelled(self) -> bool:
        labels = self.point_labels if self._origins_path.exists() else None
        return labels is not None and bool((labels < 0).any())

    @property
    def point_labels(self) -> torch.Tensor | None:
        if not self.labelled:
            return None
        raw_labels = self._read_labels()[:, 0]
        labels = self.label_map.to_class_indices(raw_labels, self._label_path)
        if (path := self._origins_path).exists():  # In a campaign's export.
            if len(origins := np.fromfile(path, np.uint8)) != len(labels):
                raise ValueError(
                    f"{path}: expected {len(labels)} bytes, one per label, got {len(origins)}"
                )
            # A point with a class has been labelled since the export.
            labels[(origins != LabelOrigin.PERSON) & (raw_labels == 0)] = -1
        return torch.from_numpy(labels)

    @property
    def point_instances(self) -> torch.Tensor | None:
        if not self.labelled:
            return None
        return torch.from_numpy(self._read_labels()[:, 1].astype(np.int64))

    def _read_labels(self) -> Array:
        """Read uint16 [N, 2]: raw class id and instance id."""
        size, column_count = (
            self._label_path.stat().st_size,
            get_column_count(self.path, self.columns),
        )
        # The scan's size usually gives its point count without a read.
        size_matches = (
            self.path.suffix == ".bin" and self.path.stat().st_size == column_count * size
        )
        if not (size_matches and size % 4 == 0) and size != 4 * (count := len(self.points)):
            raise ValueError(
                f"{self._label_path}: expected {4 * count} bytes for the {count} points of "
                f"{self.path.name}, got {size}; one is truncated, or they are not a pair"
            )
        return np.fromfile(self._label_path, "<u2").reshape(-1, 2)


@dataclass(frozen=True, eq=False)
class SemanticKitti(NumberedListing):
    """A sequence. `label_map` defines the classes of its point labels."""

    label_map: LabelMap = _LABEL_MAP

    frame_type: ClassVar[type[SemanticKittiFrame]] = SemanticKittiFrame
    class_names = tuple(RAW_IDS)
    has_indexed_classes = True
    scan_directory: ClassVar[tuple[str, ...]] = ("velodyne",)
    label_location = "labels", ".label"

    @classmethod
    def detect(cls, entries: DirectoryEntries) -> list[Self]:
        if "velodyne" not in entries.subdirectories:
            return []
        # A sequence has the same name at whichever level it is opened. Ids omit the name of any
        # other opened directory, since it may be renamed.
        parts = entries.relative_parts
        if parts[-3:-1] == ("dataset", "sequences"):
            parts = (*parts[:-3], parts[-1])
        elif parts[-2:-1] == ("sequences",):
            parts = (*parts[:-2], parts[-1])
        elif not parts and (
            entries.path.parent.name == "sequences" or _match_sequence_name(entries.path.name)
        ):
            parts = (entries.path.name,)
        return cls.from_directory(entries.path / "velodyne", parts)

    @classmethod
    def is_exclusive(cls, entries: DirectoryEntries) -> bool:
        # A `velodyne` directory with no other marker of a sequence may be one drive among many.
        markers = {"labels", "voxels", "calib.txt", "poses.txt", "times.txt"}
        return not markers.isdisjoint(entries.subdirectories + entries.files)

    @classmethod
    def configure(cls, listings: list[Self], options: LayoutOptions) -> list[Self]:
        roots = cls._list_root_directories(options.root)
        if options.is_version_1:
            label_map = _find_version_1_label_map(roots)
        else:
            path = options.label_map or find_label_map(roots)
            label_map = read_label_map(path) if path else None
        return [replace(item, label_map=label_map) for item in listings] if label_map else listings

    @classmethod
    def _list_root_directories(cls, opened_directory: Path) -> list[Path]:
        """List where the root of the data set or batch at `opened_directory` may be."""
        roots = []
        for path in (opened_directory, opened_directory.resolve()):
            roots += [path.parent] if path.name == cls.scan_directory[0] else [path]
            ancestors = path, *path.parents[:2]
            roots += [ancestor.parent for ancestor in ancestors if ancestor.name == "sequences"]
        return list(dict.fromkeys(roots))

    def get_class_names(self) -> tuple[str, ...]:
        return self.label_map.names

    def make_frame(self, file: str, columns: int | None) -> Frame:
        path = self.directory / file
        return self.frame_type(
            self.get_id(file), self.name, path, columns, self.proposals, self.label_map
        )

    def get_split_files(self, name: str) -> list[str]:
        if name not in _SPLITS:
            raise ValueError(f"split must be one of {', '.join(_SPLITS)}, got {name!r}")
        sequence = self.directory.parent.name
        return self.files if sequence.isdecimal() and int(sequence) in _SPLITS[name] else []
