"""Deserialisation of the standard ROS message types."""

import struct
from functools import cache
from typing import TYPE_CHECKING, Any

from dal3d.data.recordings.storage.base import TRANSFORM_TYPES, Topic

if TYPE_CHECKING:
    from rosbags.typesys.store import Typestore

NANOSECONDS = 1_000_000_000
STAMP_BYTES = 12  # In both encodings, a header's stamp ends here.
_TRANSFORMS = "tf2_msgs/msg/TFMessage"


@cache
def _load_typestore(encoding: str) -> "Typestore":
    """Load built-in definitions: older ROS 2 bags store none, and a file's are never compiled."""
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    if encoding == "cdr":
        return get_typestore(Stores.ROS2_HUMBLE)
    if encoding != "ros1":
        raise ValueError(f"expected the message encoding ros1 or cdr, got {encoding[:80]!r}")
    store = get_typestore(Stores.ROS1_NOETIC)
    store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", _TRANSFORMS))
    return store


def deserialise_message(data: memoryview, topic: Topic) -> Any:
    """Deserialise `data`, a message of `topic`. Its arrays are read-only views of `data`."""
    from rosbags.serde import SerdeError

    store = _load_typestore(topic.encoding)
    deserialise = store.deserialize_ros1 if topic.encoding == "ros1" else store.deserialize_cdr
    name = _TRANSFORMS if topic.type in TRANSFORM_TYPES else topic.type.replace("/", "/msg/")
    try:
        return deserialise(data, name)
    except (SerdeError, struct.error, IndexError, AssertionError) as error:
        raise ValueError(f"expected a {topic.type} message: {error}") from error


def parse_stamp(data: memoryview, topic: Topic) -> int:
    """Return the header's stamp in nanoseconds, from the first `STAMP_BYTES` of a message."""
    if len(data) < STAMP_BYTES:
        raise ValueError(f"expected a {topic.type} message, got {len(data)} bytes")
    layout = "<II" if topic.encoding == "ros1" else "<iI" if data[1] else ">iI"
    seconds, nanoseconds = struct.unpack_from(layout, data, 4)
    return int(seconds * NANOSECONDS + nanoseconds)


def get_stamp(header: Any) -> int:
    """Return the stamp of the deserialised `header` in nanoseconds."""
    return int(header.stamp.sec * NANOSECONDS + header.stamp.nanosec)


def get_frame_name(frame_id: str) -> str:
    """Return the coordinate frame `frame_id` without the leading slash that tf ignores."""
    return frame_id.lstrip("/")
