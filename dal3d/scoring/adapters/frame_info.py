"""Find the drives, times and poses of the public data sets that several frameworks load."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dal3d.data.layouts.kitti_object import KittiObject
from dal3d.data.layouts.listing import Listing
from dal3d.data.layouts.semantic_kitti import SemanticKitti
from dal3d.scoring.adapters.base import FrameInfo


def describe_kitti_scans(ids: Iterable[str], paths: Iterable[str | Path]) -> list[FrameInfo]:
    """Describe the KITTI object or SemanticKITTI scans at `paths`, from the files beside them."""
    listings: dict[Path, Listing] = {}
    frames = []
    for frame_id, path in zip(ids, map(Path, paths), strict=True):
        if (directory := path.parent) not in listings:
            sequence = directory.parent.name
            listings[directory] = (
                SemanticKitti(directory, sequence, [path.name])
                if sequence.isdecimal()
                else KittiObject(directory, "", [path.name])
            )
        frame = listings[directory].make_frame(path.name, None)
        pose = None if (pose_tensor := frame.pose) is None else pose_tensor.numpy()
        frames.append(FrameInfo(frame_id, frame.drive or None, frame.time, pose))
    return frames


def get_nuscenes_log(path: str) -> str | None:
    """Return the log that prefixes the name of the nuScenes scan file `path`, if there is one."""
    log, separator, _ = Path(path).name.partition("__")
    return log if separator else None


def describe_nuscenes_info(frame_id: str, info: Mapping[str, Any]) -> FrameInfo:
    """Describe the nuScenes or Lyft `info`, in the format that OpenPCDet and Pointcept share."""
    pose = None
    if "car_from_global" in info:
        pose = np.linalg.inv(np.asarray(info["ref_from_car"]) @ info["car_from_global"])
    return FrameInfo(frame_id, get_nuscenes_log(info["lidar_path"]), info.get("timestamp"), pose)
