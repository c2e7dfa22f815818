"""RELLIS-3D: SemanticKITTI's file formats, with its own directory names and classes."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

import torch

from dal3d.data.label_files.label_map import LabelMap
from dal3d.data.layouts.drive_files import read_scan_pose
from dal3d.data.layouts.listing import DirectoryEntries
from dal3d.data.layouts.semantic_kitti import SemanticKitti, SemanticKittiFrame
from dal3d.data.text_files import read_lines

# The 14 classes of its LiDAR benchmark, which ignores dirt, sky, object, asphalt and building.
_LABEL_MAP = LabelMap.from_dict(
    {
        "ignored": (0, 1, 7, 9, 10, 12),
        "grass": (3,),
        "tree": (4,),
        "pole": (5,),
        "water": (6,),
        "vehicle": (8,),
        "log": (15,),
        "person": (17,),
        "fence": (18,),
        "bush": (19,),
        "concrete": (23,),
        "barrier": (27,),
        "puddle": (31,),
        "mud": (33,),
        "rubble": (34,),
    }
)


class RellisFrame(SemanticKittiFrame):
    label_directory = "os1_cloud_node_semantickitti_label_id"

    @property
    def pose(self) -> torch.Tensor | None:
        # Unlike SemanticKITTI's, these are poses of the LiDAR.
        pose = read_scan_pose(self.path, self._get_sequence_path("poses.txt"))
        return None if pose is None else torch.from_numpy(pose)

    @property
    def calibration(self) -> None:
        return None  # The published calib.txt has placeholder cameras.


class RellisVelodyneFrame(RellisFrame):
    label_directory = "vel_cloud_node_semantickitti_label_id"

    @property
    def pose(self) -> None:
        return None  # poses.txt describes the Ouster.


@dataclass(frozen=True, eq=False)
class Rellis(SemanticKitti):
    """A sequence of the Ouster's scans."""

    label_map: LabelMap = _LABEL_MAP

    frame_type = RellisFrame
    scan_directory = ("os1_cloud_node_kitti_bin",)
    label_location = RellisFrame.label_directory, ".label"

    @classmethod
    def detect(cls, entries: DirectoryEntries) -> list[Self]:
        if cls.scan_directory[0] not in entries.subdirectories:
            return []
        parts = entries.relative_parts
        if (name := entries.path.name).isdecimal():
            parts = (*(part for part in parts[:-1] if part != "Rellis-3D"), name)
        return cls.from_directory(entries.path / cls.scan_directory[0], parts)

    @classmethod
    def is_exclusive(cls, entries: DirectoryEntries) -> bool:
        return True

    @classmethod
    def _list_root_directories(cls, opened_directory: Path) -> list[Path]:
        is_scan_directory = opened_directory.name == cls.scan_directory[0]
        directory = opened_directory.parent if is_scan_directory else opened_directory
        return [directory, directory.parent] if directory.name.isdecimal() else [directory]

    def get_split_files(self, name: str) -> list[str]:
        if not (path := self.directory.parents[1] / f"pt_{name}.lst").is_file():
            raise ValueError(f"split must be train, val or test, with its list; {path} is missing")
        scan_paths = (PurePosixPath(tokens[0].replace("\\", "/")) for _, tokens in read_lines(path))
        sequence = self.directory.parent.name
        stems = {scan.stem for scan in scan_paths if scan.parent.parent.name == sequence}
        return [file for file in self.files if self.get_key(file) in stems]


class RellisVelodyne(Rellis):
    """A sequence of the Velodyne's scans, used where the Ouster's are absent."""

    frame_type = RellisVelodyneFrame
    scan_directory = ("vel_cloud_node_kitti_bin",)
    label_location = RellisVelodyneFrame.label_directory, ".label"
