"""Order frames in time, and split them into sequences."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from dal3d.data.layouts.filename_time import has_filename_times, parse_filename_time
from dal3d.data.scan import Array
from dal3d.scoring.predictions.boxes import PredictedBoxes

DEFAULT_FRAME_RATE = 10
_NUSCENES_FRAME_RATE = 2
_MAX_STEP_SECONDS = 1.5


@dataclass(frozen=True)
class Timeline:
    """N frames sorted by drive and time. All fields follow that order.

    Attributes:
        order: [N], each frame's index before sorting.
        times: [N], in seconds; NaN where unknown.
        is_first: [N], whether a frame starts a sequence: frames of one drive, a short time apart.
        has_pose: [N].
        poses: [N, 4, 4], the identity where unknown; None if all are unknown.
        is_assumed: Whether `times` only assume that the frames are consecutive.
    """

    order: Array
    times: Array
    is_first: Array
    has_pose: Array
    poses: Array | None
    is_assumed: bool

    @classmethod
    def from_frames(
        cls, drives: list[str], times: Array, poses: Array | None, *, is_assumed: bool = False
    ) -> Self:
        """Sort the frames that have `drives`, `times` [N] and `poses`, with NaN where unknown."""
        index_by_drive = {drive: index for index, drive in enumerate(dict.fromkeys(drives))}
        drive_indices = np.fromiter(map(index_by_drive.get, drives), np.int64, len(drives))
        order = np.lexsort((times, drive_indices))
        times, has_pose = times[order], np.zeros(len(order), bool)
        if poses is not None:
            poses = poses[order]
            has_pose = np.isfinite(poses).all(axis=(1, 2))
            poses[~has_pose] = np.eye(4)
        steps = np.diff(times)
        continues = (steps > 0) & (steps <= _MAX_STEP_SECONDS) & (has_pose[1:] == has_pose[:-1])
        continues &= np.diff(drive_indices[order]) == 0
        return cls(order, times, np.append(True, ~continues), has_pose, poses, is_assumed)

    def compute_mean_steps(self) -> Array:
        """Return the mean time between the frames of each frame's sequence [N]; 1 if it has one."""
        starts = np.flatnonzero(self.is_first)
        lengths = np.diff(starts, append=len(self.times))
        durations = self.times[starts + lengths - 1] - self.times[starts]
        return np.repeat(np.where(lengths > 1, durations / np.maximum(lengths - 1, 1), 1), lengths)


def infer_times(
    predictions: PredictedBoxes, known_times: Tensor | None, frame_rate: float | None
) -> tuple[Array, bool]:
    """Return each frame's time [N], and whether the order of the frames is only an assumption.

    Times are `known_times`, or else the time stamps in the ids, or else the numbers or the order of
    the frames divided by `frame_rate`.
    """
    if known_times is not None:
        return known_times.numpy(), False
    names = [frame_id.rpartition("/")[2] for frame_id in predictions.ids]
    is_nuscenes = predictions.coordinates == "world"
    if not is_nuscenes and has_filename_times(names):
        return np.array(list(map(parse_filename_time, names)), np.float64), False
    has_numbers = not is_nuscenes and all(name.isdecimal() and len(name) < 10 for name in names)
    numbers = np.array(list(map(int, names))) if has_numbers else np.arange(len(names))
    frame_rate = frame_rate or (_NUSCENES_FRAME_RATE if is_nuscenes else DEFAULT_FRAME_RATE)
    return numbers / frame_rate, not predictions.sequences
