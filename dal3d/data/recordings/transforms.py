"""A tree of coordinate frames, evaluated at one time."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dal3d.data.recordings.messages import NANOSECONDS, get_frame_name, get_stamp
from dal3d.data.recordings.recording import MAX_CLOCK_DIFFERENCE, MessageRange
from dal3d.data.scan import Array

_MAX_EXTRAPOLATION = NANOSECONDS // 4


class Transform(NamedTuple):
    """From the frame `child` to `parent`. `values` is x, y, z and a unit quaternion x, y, z, w."""

    child: str
    parent: str
    stamp: int
    log_time: int
    values: tuple[float, ...]


class ScanTime(NamedTuple):
    """A scan's header stamp and log time, in nanoseconds."""

    stamp: int
    log_time: int


@lru_cache(maxsize=16)  # A frame's time, pose and cameras each need it.
def read_scan_time(cloud: MessageRange) -> ScanTime:
    return ScanTime(cloud.read_stamps()[0], cloud.get_log_times()[0])


def extract_transforms(message: Any, log_time: int) -> Iterator[Transform]:
    """Yield the valid transforms in `message`, a TFMessage or an Odometry."""
    if hasattr(message, "transforms"):
        parts = [(t, t.transform.translation, t.transform.rotation) for t in message.transforms]
    else:
        parts = [(message, message.pose.pose.position, message.pose.pose.orientation)]
    for stamped, position, rotation in parts:
        quaternion = rotation.x, rotation.y, rotation.z, rotation.w
        norm, distance = math.hypot(*quaternion), math.hypot(position.x, position.y, position.z)
        child, parent = map(get_frame_name, (stamped.child_frame_id, stamped.header.frame_id))
        # A node that is not initialised publishes NaN or zeros.
        if child and 0.5 < norm < 2 and distance < 1e12:
            values = (position.x, position.y, position.z, *(value / norm for value in quaternion))
            yield Transform(child, parent, get_stamp(stamped.header) or log_time, log_time, values)


def to_matrix(values: Iterable[float]) -> Array:
    """Convert `Transform.values` to a float64 [4, 4] matrix."""
    tx, ty, tz, x, y, z, w = values
    return np.array(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w), tx],
            [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w), ty],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y), tz],
            [0, 0, 0, 1],
        ]
    )


def interpolate_transform(
    samples: list[Transform], time: ScanTime, extrapolate: bool
) -> Transform | None:
    """Evaluate one frame's `samples` at `time`; None if they do not determine the transform."""
    if not samples:
        return None
    if any(abs(sample.stamp - time.stamp) < MAX_CLOCK_DIFFERENCE for sample in samples):
        target, by_time = time.stamp, {sample.stamp: sample for sample in samples}
    else:
        target, by_time = time.log_time, {sample.log_time: sample for sample in samples}
    if target in by_time:
        return by_time[target]
    times = sorted(by_time)
    if 0 < (index := bisect_left(times, target)) < len(times):
        near, far = times[index - 1 : index + 1]
    elif not extrapolate:
        return None
    else:
        near, *others = times if index == 0 else times[::-1]
        if others and len({sample.values for sample in samples}) == 1:  # a mounting on /tf
            return by_time[near]
        if (distance := abs(target - near)) > _MAX_EXTRAPOLATION:
            return None
        # A shorter baseline would amplify noise.
        far = next((other for other in others if abs(other - near) >= distance), near)
        if far == near:
            return by_time[near]
    values = _blend_values(
        by_time[near].values, by_time[far].values, (target - near) / (far - near)
    )
    return by_time[near]._replace(values=values)


def _blend_values(start: tuple[float, ...], end: tuple[float, ...], t: float) -> tuple[float, ...]:
    """Interpolate at the fraction `t`: positions linearly, and rotations along the shorter arc."""
    cosine = math.sumprod(start[3:], end[3:])
    angle = max(math.acos(min(abs(cosine), 1)), 1e-9)
    start_weight = math.sin((1 - t) * angle) / math.sin(angle)
    end_weight = math.copysign(1, cosine) * math.sin(t * angle) / math.sin(angle)
    return (
        *(a + t * (b - a) for a, b in zip(start[:3], end[:3], strict=True)),
        *(start_weight * a + end_weight * b for a, b in zip(start[3:], end[3:], strict=True)),
    )


class TransformTree:
    """The `static` transforms by child frame, and the `samples` of `log_time_range` at `time`."""

    def __init__(
        self,
        static: dict[str, Transform],
        samples: Iterable[Transform],
        time: ScanTime,
        log_time_range: tuple[int, int],
        extrapolate: bool,
    ) -> None:
        self.time, self.log_time_range, self.extrapolate = time, log_time_range, extrapolate
        self._static = static
        self._samples = defaultdict[str, list[Transform]](list)
        for sample in samples:
            self._samples[sample.child].append(sample)

    def is_dynamic(self, frame: str) -> bool:
        """Test whether the transform from `frame` to its parent has samples."""
        return bool(self._samples.get(frame))

    def is_moving(self, frame: str) -> bool:
        """Test whether the samples of `frame` differ in position."""
        return len({sample.values[:3] for sample in self._samples.get(frame, ())}) > 1

    def compute_ancestors(self, frame: str) -> dict[str, Array]:
        """Map `frame` and each ancestor in turn to the [4, 4] transform from `frame` to it."""
        matrices = {frame: np.eye(4)}
        while (transform := self._evaluate(frame)) and transform.parent not in matrices:
            matrices[transform.parent] = to_matrix(transform.values) @ matrices[frame]
            frame = transform.parent
        return matrices

    def compute_transform(self, source: str, target: str) -> Array | None:
        """Return the [4, 4] transform from the frame `source` to `target`, if they are linked."""
        from_source, from_target = map(self.compute_ancestors, (source, target))
        for frame, matrix in from_source.items():
            if frame in from_target:
                return matrix if frame == target else np.linalg.solve(from_target[frame], matrix)
        return None

    def _evaluate(self, child: str) -> Transform | None:
        if not (samples := self._samples.get(child)):
            return self._static.get(child)
        # Two nodes may publish different parents; never interpolate between those.
        parent = min(sample.parent for sample in samples)
        samples = [sample for sample in samples if sample.parent == parent]
        return interpolate_transform(samples, self.time, self.extrapolate)
