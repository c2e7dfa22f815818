"""A point cloud message as a frame."""

import hashlib
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import torch

from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.camera import Camera
from dal3d.data.frame import Frame
from dal3d.data.recordings.cameras import read_cameras
from dal3d.data.recordings.messages import NANOSECONDS
from dal3d.data.recordings.point_cloud import decode_point_cloud
from dal3d.data.recordings.poses import PoseReader
from dal3d.data.recordings.recording import MessageRange, Recording
from dal3d.data.recordings.storage import open_storage
from dal3d.data.recordings.storage.base import Storage, Topic
from dal3d.data.recordings.transforms import ScanTime, read_scan_time
from dal3d.data.scan import Scan
from dal3d.data.scan_ref import ScanRef


@dataclass(frozen=True)
class ScanMessage(ScanRef):
    """The PointCloud2 at `index`, in order of log time, on `topic` in the file `path`."""

    topic: Topic
    index: int

    def open_message(self) -> MessageRange:
        return MessageRange.open(self.path, self.topic, self.index)

    def read(self) -> Scan:
        (cloud,) = self.open_message().read()
        with prefix_errors_with_path(self):
            return decode_point_cloud(cloud)

    def compute_fingerprint(self) -> str:
        """Hash the point data, which is the same in every container format."""
        (cloud,) = self.open_message().read()
        return hashlib.sha256(cloud.data).hexdigest()[:16]

    @property
    def stem(self) -> str:
        return f"{self.index:06}"

    def __str__(self) -> str:
        return f"{self.path}, {self.topic.name} message {self.index}"


@lru_cache(maxsize=16)
def _open_pose_reader(paths: tuple[Path, ...], topic: Topic, storage: Storage) -> PoseReader:
    """Open the recording at `paths`. `storage` changes when the first file does."""
    return PoseReader(Recording(*paths), topic)


@dataclass(frozen=True, kw_only=True)
class RecordingFrame(Frame):
    """The scan `message` of the recording whose files are `recording_paths`."""

    message: ScanMessage = field(repr=False)
    recording_paths: tuple[Path, ...] = field(repr=False)

    @property
    def scan_ref(self) -> ScanRef:
        return self.message

    @property
    def time(self) -> float:
        return read_scan_time(self.message.open_message()).stamp / NANOSECONDS

    @property
    def pose(self) -> torch.Tensor | None:
        poses, time = self._locate_scan()
        pose = poses.compute_pose(time)
        return None if pose is None else torch.from_numpy(pose)

    @property
    def cameras(self) -> tuple[Camera, ...]:
        return tuple(read_cameras(*self._locate_scan()))

    def _locate_scan(self) -> tuple[PoseReader, ScanTime]:
        message = self.message.open_message()
        paths = self.recording_paths
        poses = _open_pose_reader(paths, message.topic, open_storage(paths[0]))
        return poses, read_scan_time(message)
