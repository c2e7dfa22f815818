"""Writers of the published layouts. `write_scan` may run on many threads at once."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dal3d.common.paths import create_parent_directories
from dal3d.data.kitti_text import (
    DEFAULT_LIDAR_TO_CAMERA,
    format_calibration,
    format_labels,
    format_numbers,
    format_object_calibration,
    write_lines,
)
from dal3d.data.simulation.route import SCAN_RATE_HZ

if TYPE_CHECKING:
    from dal3d.data.simulation.drive import SimulatedDrive


class SemanticKittiWriter:
    def __init__(self, root: Path, drive_count: int, ticks: range) -> None:
        self._sequences, self._ticks = root / "sequences", ticks

    def write_drive(self, drive: SimulatedDrive) -> None:
        directory, to_lidar = (
            self._get_drive_directory(drive),
            np.linalg.inv(DEFAULT_LIDAR_TO_CAMERA),
        )
        poses = (
            DEFAULT_LIDAR_TO_CAMERA @ drive.compute_pose(tick) @ to_lidar for tick in self._ticks
        )
        write_lines(directory / "poses.txt", (format_numbers(pose[:3]) for pose in poses))
        write_lines(directory / "times.txt", (str(tick / SCAN_RATE_HZ) for tick in self._ticks))
        write_lines(directory / "calib.txt", format_calibration(Tr=DEFAULT_LIDAR_TO_CAMERA))

    def write_scan(self, drive: SimulatedDrive, tick: int) -> None:
        directory, name, scan = (
            self._get_drive_directory(drive),
            f"{self._ticks.index(tick):06}",
            drive.render_scan(tick),
        )
        create_parent_directories(directory / "velodyne" / f"{name}.bin").write_bytes(
            scan.points.data
        )
        create_parent_directories(directory / "labels" / f"{name}.label").write_bytes(
            scan.labels.data
        )

    def _get_drive_directory(self, drive: SimulatedDrive) -> Path:
        return self._sequences / f"{drive.index:02}"


class KittiObjectWriter:
    def __init__(self, root: Path, drive_count: int, ticks: range) -> None:
        self._training, self._ticks = root / "training", ticks
        self._calibration = format_object_calibration()
        mapping_lines = [
            f"simulated {drive:02} {tick:010}" for drive in range(drive_count) for tick in ticks
        ]
        write_lines(root / "mapping" / "train_mapping.txt", mapping_lines)
        order = ",".join(str(line + 1) for line in range(len(mapping_lines)))
        write_lines(root / "mapping" / "train_rand.txt", [order])
        # The last quarter of the drives is held out, whole.
        names = [f"{index:06}" for index in range(len(mapping_lines))]
        train_count = max(drive_count * 3 // 4, 1) * len(ticks)
        for split, split_names in {
            "train": names[:train_count],
            "val": names[train_count:],
            "trainval": names,
        }.items():
            write_lines(root / "ImageSets" / f"{split}.txt", split_names)

    def write_drive(self, drive: SimulatedDrive) -> None:
        """Write nothing: this layout has no file per `drive`."""

    def write_scan(self, drive: SimulatedDrive, tick: int) -> None:
        name = f"{drive.index * len(self._ticks) + self._ticks.index(tick):06}"
        scan = drive.render_scan(tick)
        create_parent_directories(self._training / "velodyne" / f"{name}.bin").write_bytes(
            scan.points.data
        )
        write_lines(self._training / "label_2" / f"{name}.txt", format_labels(scan.boxes))
        write_lines(self._training / "calib" / f"{name}.txt", self._calibration)


WRITERS: dict[str, type[SemanticKittiWriter | KittiObjectWriter]] = {
    "semantic-kitti": SemanticKittiWriter,
    "kitti-object": KittiObjectWriter,
}
