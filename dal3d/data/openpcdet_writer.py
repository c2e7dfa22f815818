"""A writer of OpenPCDet's custom layout."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from dal3d.common.paths import PathLike, create_parent_directories
from dal3d.data.boxes import Boxes
from dal3d.data.kitti_text import write_lines
from dal3d.data.label_files.lidar_text import format_class_name, format_lidar_boxes

_match_name = re.compile(r"\w[\w.+-]*").fullmatch
_POINT_FEATURES = ("x", "y", "z", "intensity")
# Metres. OpenPCDet's models for this layout have voxel grids of this extent.
_HALF_WIDTH, _HEIGHT = 75.2, 6


class OpenPcdetWriter:
    """Writes frames with boxes of `class_names` under `output_directory`; `finish` completes it."""

    def __init__(self, output_directory: PathLike, class_names: Sequence[str]) -> None:
        self._root = Path(output_directory)
        self._class_names = [format_class_name(name) for name in class_names]
        if len(set(self._class_names)) < len(class_names) or not all(self._class_names):
            raise ValueError(
                "class_names must be distinct once spaces and slashes become underscores, got "
                f"{list(class_names)}"
            )
        self._splits: dict[str, list[str]] = {"train": [], "val": []}
        self._frame_names: set[str] = set()
        self._box_bottoms: list[float] = []

    def write_frame(
        self, name: str, points: torch.Tensor, boxes: Boxes | None, split: str = "train"
    ) -> None:
        """Write `points` [N, 4] and any `boxes` as the frame `name`, and add it to `split`.

        Missing returns are dropped. OpenPCDet fails on a label file without boxes, so such a frame
        is listed in `split`_empty instead.
        """
        if not (_match_name(name) and _match_name(split)) or name in self._frame_names:
            raise ValueError(
                "name must be unique, and name and split must consist of letters, digits and _.+-; "
                f"got {name!r} and {split!r}"
            )
        self._frame_names.add(name)
        rows = points.detach().cpu().float().numpy()
        rows = rows[np.isfinite(rows[:, :3]).all(axis=1) & rows[:, :3].any(axis=1)]
        scan_path = create_parent_directories(self._root / "points" / f"{name}.npy")
        np.save(scan_path, np.nan_to_num(rows, copy=False, posinf=0, neginf=0))
        if boxes is not None:
            write_lines(self._root / "labels" / f"{name}.txt", format_lidar_boxes(boxes))
            self._box_bottoms += (boxes.values[:, 2] - boxes.values[:, 5] / 2).tolist()
            split = split if len(boxes) else f"{split}_empty"
        self._splits.setdefault(split, []).append(name)

    def finish(self) -> None:
        """Write the lists in `ImageSets`, and the configuration `custom_dataset.yaml`."""
        import yaml

        for split, names in self._splits.items():
            write_lines(self._root / "ImageSets" / f"{split}.txt", names)
        text = yaml.safe_dump(self._build_config(), default_flow_style=None, sort_keys=False)
        write_lines(self._root / "custom_dataset.yaml", text.splitlines())

    def _build_config(self) -> dict[str, object]:
        min_z = math.floor(np.median(self._box_bottoms or [-1]) - 1)
        bounds = [-_HALF_WIDTH, -_HALF_WIDTH, min_z, _HALF_WIDTH, _HALF_WIDTH, min_z + _HEIGHT]
        return {
            "DATASET": "CustomDataset",
            "DATA_PATH": "../data/custom",
            "POINT_CLOUD_RANGE": bounds,
            "MAP_CLASS_TO_KITTI": {name: _get_kitti_class(name) for name in self._class_names},
            "DATA_SPLIT": {"train": "train", "test": "val"},
            "INFO_PATH": {"train": ["custom_infos_train.pkl"], "test": ["custom_infos_val.pkl"]},
            "POINT_FEATURE_ENCODING": {
                "encoding_type": "absolute_coordinates_encoding",
                "used_feature_list": list(_POINT_FEATURES),
                "src_feature_list": list(_POINT_FEATURES),
            },
            # gt_sampling is omitted: it fails for a class that has no box in the training set.
            "DATA_AUGMENTOR": {
                "DISABLE_AUG_LIST": [],
                "AUG_CONFIG_LIST": [
                    {"NAME": "random_world_flip", "ALONG_AXIS_LIST": ["x"]},
                    {"NAME": "random_world_rotation", "WORLD_ROT_ANGLE": [-0.785, 0.785]},
                    {"NAME": "random_world_scaling", "WORLD_SCALE_RANGE": [0.95, 1.05]},
                ],
            },
            "DATA_PROCESSOR": [
                {"NAME": "mask_points_and_boxes_outside_range", "REMOVE_OUTSIDE_BOXES": True},
                {"NAME": "shuffle_points", "SHUFFLE_ENABLED": {"train": True, "test": False}},
                {
                    "NAME": "transform_points_to_voxels",
                    "VOXEL_SIZE": [0.1, 0.1, 0.15],
                    "MAX_POINTS_PER_VOXEL": 5,
                    "MAX_NUMBER_OF_VOXELS": {"train": 150_000, "test": 150_000},
                },
            ],
        }


def _get_kitti_class(name: str) -> str:
    """Choose the KITTI class whose IoU threshold OpenPCDet's evaluation applies to `name`."""
    if re.search("pedestrian|person", name, re.IGNORECASE):
        return "Pedestrian"
    return "Cyclist" if re.search("cycl|bike|rider", name, re.IGNORECASE) else "Car"
