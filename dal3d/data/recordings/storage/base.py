"""The interface of a file of serialised messages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from dal3d.data.scan import Array

# Only these types are indexed, since packets and IMU samples outnumber them many times.
POINT_CLOUD = "sensor_msgs/PointCloud2"
TRANSFORM_TYPES = ("tf2_msgs/TFMessage", "tf/tfMessage")
ODOMETRY = "nav_msgs/Odometry"
IMAGE = "sensor_msgs/Image"
COMPRESSED_IMAGE = "sensor_msgs/CompressedImage"
CAMERA_INFO = "sensor_msgs/CameraInfo"
INDEXED_TYPES = {POINT_CLOUD, *TRANSFORM_TYPES, ODOMETRY, IMAGE, COMPRESSED_IMAGE, CAMERA_INFO}


@dataclass(frozen=True, order=True)
class Topic:
    """A topic `name` with messages of `type`, without "/msg", in `encoding`: "ros1" or "cdr"."""

    name: str
    type: str
    encoding: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", self.type.replace("/msg/", "/"))


class Storage(ABC):
    """One file. Threads and forked processes may share it.

    message_counts: of each topic that has messages.
    time_range: the first and last log time, in nanoseconds.
    is_truncated: whether the file ends early, so that only its complete messages are listed.
    """

    message_counts: dict[Topic, int]
    time_range: tuple[int, int]
    is_truncated: bool = False

    @abstractmethod
    def get_index(self, topic: Topic) -> Array:
        """Return int64 [N, 3], sorted: each message's log time, and two values that locate it."""

    @abstractmethod
    def read_messages(self, entries: Array, max_bytes: int | None = None) -> Iterator[memoryview]:
        """Yield the message, or at least its first `max_bytes`, for each row of an index."""
