"""A nuScenes keyframe, and its accumulation with earlier sweeps."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from dal3d.common.hashing import compute_digest
from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.boxes import Boxes
from dal3d.data.calibration import compute_yaws, make_transforms
from dal3d.data.camera import Camera
from dal3d.data.frame import Frame
from dal3d.data.label_files.label_map import LabelMap
from dal3d.data.layouts.image_files import make_camera
from dal3d.data.scan import Array, Scan
from dal3d.data.scan_ref import ScanFile, ScanRef

if TYPE_CHECKING:
    from dal3d.data.layouts.nuscenes.records import SampleData
    from dal3d.data.layouts.nuscenes.tables import Tables

# Metres along x and y. Returns within it are from the vehicle's roof, and would leave a trail.
_EGO_HALF_WIDTH = 1.0


def get_tables(directory: Path) -> Tables:
    """Return the tables in `directory`. Their decoder is imported on first use."""
    from dal3d.data.layouts.nuscenes.tables import load_tables

    return load_tables(directory)


@dataclass(frozen=True)
class AccumulatedScan(ScanRef):
    """The keyframe `path` of `sample_token`, followed by up to `sweep_count` - 1 earlier sweeps."""

    columns: int | None
    table_directory: Path
    sample_token: str
    sweep_count: int

    def _list_sweeps(self, tables: Tables) -> list[tuple[SampleData, ScanFile]]:
        rows = [tables.keyframes[self.sample_token]]
        while len(rows) < self.sweep_count and rows[-1].prev:
            rows.append(tables.sweeps[rows[-1].prev])
        paths = [self.table_directory.parent / tables.check_filename(row.filename) for row in rows]
        if missing := next((path for path in paths if not path.exists()), None):
            raise FileNotFoundError(
                f"{missing}: no such file, which sweeps={self.sweep_count} needs; download the "
                "sweeps, or omit the option"
            )
        return [(row, ScanFile(path, self.columns)) for row, path in zip(rows, paths, strict=True)]

    def read(self) -> Scan:
        tables = get_tables(self.table_directory)
        sweeps = self._list_sweeps(tables)
        keyframe = sweeps[0][0]
        from_global = np.linalg.inv(tables.compute_pose(keyframe))
        points, extras = [], []
        for row, scan_file in sweeps:
            scan = scan_file.read()
            rows, columns = scan.points.numpy(), dict(scan.extras)
            if row is not keyframe:
                is_kept = (abs(rows[:, 0]) >= _EGO_HALF_WIDTH) | (
                    abs(rows[:, 1]) >= _EGO_HALF_WIDTH
                )
                rows = rows.compress(is_kept, axis=0)
                columns = {name: column[is_kept] for name, column in columns.items()}
                transform = (from_global @ tables.compute_pose(row)).astype(np.float32)
                rows[:, :3] = rows[:, :3] @ transform[:3, :3].T + transform[:3, 3]
            time_lag = (keyframe.timestamp - row.timestamp) / 1e6
            points.append(rows)
            extras.append(columns | {"time_lag": np.full(len(rows), time_lag, np.float32)})
        return Scan(
            torch.from_numpy(np.concatenate(points)),
            torch.zeros(3, dtype=torch.float64),
            {name: np.concatenate([columns[name] for columns in extras]) for name in extras[0]},
        )

    def compute_fingerprint(self) -> str:
        sweeps = self._list_sweeps(get_tables(self.table_directory))
        return compute_digest(scan_file.compute_fingerprint() for _, scan_file in sweeps)

    def __str__(self) -> str:
        return f"{self.path} with {self.sweep_count - 1} earlier sweeps"


@dataclass(frozen=True, kw_only=True)
class NuScenesFrame(Frame):
    """The keyframe of `sample_token` in the scene `scene_name` of `table_directory`.

    label_map: the classes of its point labels, if not the benchmark's.
    """

    table_directory: Path
    scene_name: str
    sample_token: str
    timestamp: float
    sweep_count: int
    label_map: LabelMap | None = field(repr=False)

    @property
    def scan_ref(self) -> ScanRef:
        if self.sweep_count == 1:
            return ScanFile(self.path, self.columns)
        return AccumulatedScan(
            self.path, self.columns, self.table_directory, self.sample_token, self.sweep_count
        )

    @property
    def time(self) -> float | None:
        return self.timestamp / 1e6

    def _compute_pose(self, tables: Tables) -> Array:
        return tables.compute_pose(tables.keyframes[self.sample_token])

    @property
    def pose(self) -> torch.Tensor | None:
        tables = get_tables(self.table_directory)
        if self.scene_name in tables.scenes_without_poses:
            return None
        return torch.from_numpy(self._compute_pose(tables))

    @property
    def cameras(self) -> tuple[Camera, ...]:
        tables, cameras = get_tables(self.table_directory), []
        for row in tables.images.get(self.sample_token, ()):
            if (path := self.table_directory.parent / tables.check_filename(row.filename)).exists():
                intrinsics = tables.calibrations[row.calibrated_sensor_token].camera_intrinsic or []
                # The vehicle moves between the scan and the image, so each has its own pose.
                to_camera = np.linalg.solve(tables.compute_pose(row), self._compute_pose(tables))
                matrices = np.array(intrinsics) if len(intrinsics) == 3 else None, to_camera
                name = re.sub(r"\W", "_", tables.get_sensor(row).channel)
                cameras.append(make_camera(name, path, matrices))
        return tuple(sorted(cameras, key=lambda camera: camera.name))

    def _find_label_path(self, tables: Tables) -> Path | None:
        filename = tables.lidarseg_files.get(tables.keyframes[self.sample_token].token)
        return None if filename is None else self.table_directory.parent / filename

    @property
    def labelled(self) -> bool:
        tables = get_tables(self.table_directory)
        return bool(self._find_label_path(tables)) or self.scene_name in tables.annotated_scenes

    @property
    def point_labels(self) -> torch.Tensor | None:
        """The keyframe's labels. The points of earlier sweeps have the ignored class, 0."""
        tables = get_tables(self.table_directory)
        if (path := self._find_label_path(tables)) is None:
            return None
        point_count = len(ScanFile(self.path, self.columns).read().points)
        if (size := path.stat().st_size) != point_count:
            raise ValueError(
                f"{path}: expected {point_count} bytes for the points of {self.path.name}, got "
                f"{size}; one is truncated, or they are not a pair"
            )
        label_map = self.label_map or tables.label_map
        labels = label_map.to_class_indices(np.fromfile(path, np.uint8), path)
        if self.sweep_count > 1:
            labels = np.pad(labels, (0, len(self.points) - point_count))
        return torch.from_numpy(labels)

    @property
    def boxes(self) -> Boxes | None:
        tables = get_tables(self.table_directory)
        if self.scene_name not in tables.annotated_scenes:
            return None
        annotations = tables.annotations
        rows = annotations.rows_by_sample.get(self.sample_token, np.empty(0, np.intp))
        values, instances = annotations.values[rows], annotations.instances[rows]
        from_global = np.linalg.inv(self._compute_pose(tables))
        with prefix_errors_with_path(self.table_directory / "sample_annotation.json"):
            poses = from_global @ make_transforms(values[:, :7])
        return Boxes.from_arrays(
            np.column_stack([poses[:, :3, 3], values[:, [8, 7, 9]], compute_yaws(poses)]),
            tuple(tables.instance_names[instances]),
            tracks=instances,
            rotations=poses[:, :3, :3],
        )
