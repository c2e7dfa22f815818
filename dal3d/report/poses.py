"""Frame poses. KITTI's object layout stores none, so those of simulated drives are recomputed."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from dal3d.data import Frame
from dal3d.data.scan import Array
from dal3d.data.simulation.api import SIMULATOR_VERSION, build_drive
from dal3d.data.simulation.output_directory import SIMULATION_FILENAME
from dal3d.data.simulation.route import SCAN_RATE_HZ

type PoseGetter = Callable[[Frame], Array | None]


def make_pose_getter(frames: Sequence[Frame]) -> PoseGetter | None:
    """Return a function from a frame to its pose [4, 4], for the drive that `frames` are from.

    Returns None if the drive's poses are neither stored nor computable.
    """
    if not frames:
        return None
    if frames[0].pose is None and frames[-1].pose is None:
        return _make_simulated_pose_getter(frames[0].path)
    return lambda frame: None if (pose := frame.pose) is None else pose.numpy()


def _make_simulated_pose_getter(scan_path: Path) -> PoseGetter | None:
    try:
        settings = json.loads((scan_path.parent.parent.parent / SIMULATION_FILENAME).read_bytes())
    except FileNotFoundError:
        return None
    if (settings["version"], settings["layout"]) != (SIMULATOR_VERSION, "kitti-object"):
        return None
    drive = build_drive(settings, int(scan_path.stem) // settings["frames"])
    return lambda frame: (
        None if frame.time is None else drive.compute_pose(round(frame.time * SCAN_RATE_HZ))
    )
