"""Poses of a recording's sensors, from /tf, /tf_static and odometry.

Each query reads only the messages logged near its scan, so that memory is constant and the
chunks that it decompresses are those that the scan needs too.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path

from dal3d.data.recordings.messages import NANOSECONDS, get_frame_name
from dal3d.data.recordings.recording import MessageRange, Recording
from dal3d.data.recordings.storage.base import ODOMETRY, TRANSFORM_TYPES, Topic
from dal3d.data.recordings.transforms import (
    ScanTime,
    Transform,
    TransformTree,
    extract_transforms,
    interpolate_transform,
    read_scan_time,
    to_matrix,
)
from dal3d.data.scan import Array

# Seconds before and after a scan's log time, tried in turn. A scan is logged after its stamp.
_WINDOWS = ((0.25, 0.05), (0.6, 0.3), (2.5, 1.1))
_MAX_CACHED_MESSAGES = 4096
_MAX_STATIC_MESSAGES = 256  # More are repetitions.
_is_world_frame = re.compile(r"(.*[/_])?(odom|map|world|earth|utm|enu)([_\d]\w*)?", re.I).fullmatch
_is_vehicle_frame = re.compile(r"base|body|chassis|vehicle|ego|robot|car\b", re.I).search


def _decode_transforms(messages: MessageRange) -> list[list[Transform]]:
    """Read the transforms in each of `messages`."""
    pairs = zip(messages.read(), messages.get_log_times(), strict=True)
    return [list(extract_transforms(*pair)) for pair in pairs]


class PoseReader:
    """Locates the LiDAR whose clouds are on `lidar_topic` in `recording`."""

    def __init__(self, recording: Recording, lidar_topic: Topic) -> None:
        self.recording, self._lidar_topic = recording, lidar_topic
        # In a recording of several robots, each has its own frames in its own namespace.
        topics = recording.find_topics(*TRANSFORM_TYPES)
        namespaced = [
            t for t in topics if lidar_topic.name.startswith(t.name.rpartition("/")[0] + "/")
        ]
        topics = namespaced or topics
        self._static_topics = [topic for topic in topics if "static" in topic.name]
        self._dynamic_topics = [topic for topic in topics if "static" not in topic.name]
        self._decoded: dict[tuple[Path, Topic], dict[int, list[Transform]]] = {}

    @cached_property
    def _first_cloud(self) -> MessageRange:
        return next(self.recording.find_first_messages(self._lidar_topic))

    @cached_property
    def lidar_frame(self) -> str:
        """The coordinate frame of the clouds."""
        return get_frame_name(self._first_cloud.read()[0].header.frame_id)

    def compute_pose(self, time: ScanTime) -> Array | None:
        """Return the [4, 4] transform from the LiDAR to the world at `time`, if it is known."""
        source = self._pose_source
        for tree in self._build_trees(time):
            if isinstance(source, Topic):
                pose = self._compute_odometry_pose(tree, source)
            elif world := source or next(iter(self._find_world_frames(tree)), None):
                pose = tree.compute_ancestors(self.lidar_frame).get(world)
            else:
                pose = None
            if pose is not None:
                return pose
        return None

    def compute_mounting(self, frame: str, time: ScanTime) -> Array | None:
        """Return the [4, 4] transform from the LiDAR to `frame` at `time`, if it is known."""
        matrices = (t.compute_transform(self.lidar_frame, frame) for t in self._build_trees(time))
        return next((matrix for matrix in matrices if matrix is not None), None)

    @cached_property
    def _pose_source(self) -> str | Topic | None:
        """The world frame of /tf or else the odometry topic, chosen once for the whole drive.

        None if neither is there at the first scan. Then the lowest world frame of /tf is used.
        """
        *_, tree = self._build_trees(read_scan_time(self._first_cloud))
        if world_frames := self._find_world_frames(tree):
            return world_frames[-1]
        topics = self.recording.find_topics(ODOMETRY)
        for topic in sorted(topics, key=self._rank_odometry):
            (message,) = next(self.recording.find_first_messages(topic)).read()
            child = get_frame_name(message.child_frame_id)
            if child and tree.compute_transform(self.lidar_frame, child) is not None:
                return topic
        return None

    def _rank_odometry(self, topic: Topic) -> tuple[bool, bool]:
        """Prefer the LiDAR's namespace, then the output of a filter to that of one sensor."""
        namespaces = {t.name.strip("/").split("/")[0] for t in (topic, self._lidar_topic)}
        return len(namespaces) > 1, "filtered" not in topic.name

    def _find_world_frames(self, tree: TransformTree) -> list[str]:
        """Return the LiDAR's ancestors that are fixed to the ground, lowest first."""
        frames = list(tree.compute_ancestors(self.lidar_frame))
        if _is_world_frame(frames[0]):  # The clouds are already in world coordinates.
            return []
        dynamic = [i for i, (child, _) in enumerate(pairwise(frames), 1) if tree.is_dynamic(child)]
        candidates = frames[dynamic[0] :] if dynamic else []
        if named := list(filter(_is_world_frame, candidates)):
            return named
        # Mountings may be on /tf too, so a root of another name needs motion or a vehicle below.
        below = frames[: dynamic[-1]] if dynamic else []
        is_above_vehicle = any(_is_vehicle_frame(name) or tree.is_moving(name) for name in below)
        is_root = not (tree.is_dynamic(frames[-1]) or _is_vehicle_frame(frames[-1]))
        return frames[-1:] if is_above_vehicle and is_root else []

    def _compute_odometry_pose(self, tree: TransformTree, topic: Topic) -> Array | None:
        samples = list(self._read_transforms([topic], *tree.log_time_range))
        if not (pose := interpolate_transform(samples, tree.time, tree.extrapolate)):
            return None
        mounting = tree.compute_transform(self.lidar_frame, pose.child)
        return None if mounting is None else to_matrix(pose.values) @ mounting

    @cached_property
    def _static_transforms(self) -> dict[str, Transform]:
        return {
            transform.child: transform
            for topic in self._static_topics
            for messages in self.recording.find_first_messages(topic, _MAX_STATIC_MESSAGES)
            for transform in chain.from_iterable(_decode_transforms(messages))
        }

    def _build_trees(self, time: ScanTime) -> Iterator[TransformTree]:
        """Yield the tree at `time` from ever wider windows. Only the last extrapolates."""
        for before, after in _WINDOWS:
            start = time.log_time - round(before * NANOSECONDS)
            end = time.log_time + round(after * NANOSECONDS)
            samples = self._read_transforms(self._dynamic_topics, start, end)
            is_last = (before, after) == _WINDOWS[-1]
            yield TransformTree(self._static_transforms, samples, time, (start, end), is_last)

    def _read_transforms(
        self, topics: Iterable[Topic], start: int, end: int
    ) -> Iterator[Transform]:
        """Yield the transforms logged from `start` to `end`, reusing recently decoded messages."""
        for topic in topics:
            for messages in self.recording.find_messages(topic, start, end):
                decoded = self._decoded.setdefault((messages.path, topic), {})
                if missing := [index for index in messages.indices if index not in decoded]:
                    new = messages.select(missing[0], missing[-1] + 1)
                    decoded.update(zip(new.indices, _decode_transforms(new), strict=True))
                for index in messages.indices:
                    yield from decoded[index]
        if sum(map(len, list(self._decoded.values()))) > _MAX_CACHED_MESSAGES:
            self._decoded = {}
