"""Synthetic recordings, written by the `rosbags` and `mcap` libraries."""

import math
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from mcap import writer as mcap_writer
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from tests.data.data_fixtures import to_records

START = 1_700_000_000  # Unix time of the first scan; `Message` times are relative to it.
LATENCY = 0.03
_DATATYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}


@dataclass
class Message:
    """A message of `type` on `topic`, logged at `time`. `fields` nests as dictionaries."""

    topic: str
    type: str
    time: float
    fields: dict


@cache
def load_typestore(encoding):
    store = get_typestore(Stores.ROS1_NOETIC if encoding == "ros1" else Stores.ROS2_HUMBLE)
    if encoding == "ros1":
        definition = "geometry_msgs/TransformStamped[] transforms"
        store.register(get_types_from_msg(definition, "tf2_msgs/msg/TFMessage"))
    store.register(get_types_from_msg("uint8[] data", "velodyne_msgs/msg/VelodyneScan"))
    return store


def to_nanoseconds(time):
    return START * 10**9 + round(time * 1e9)


def build_message(store, type_name, fields):
    """Instantiate `type_name` from `fields`, with zeros for those that are absent."""
    values = []
    for name, (kind, detail) in store.fielddefs[type_name][1]:
        value = fields.get(name.lower())
        if kind.name == "NAME":
            value = build_message(store, detail, value or {})
        elif kind.name == "BASE":
            value = value or ("" if detail[0] == "string" else 0)
        elif detail[0][0].name == "NAME":
            value = [build_message(store, detail[0][1], item) for item in value or ()]
        else:
            value = np.ravel(np.zeros(detail[1]) if value is None else value)
            value = value.astype(detail[0][1][0])
        values.append(value)
    return store.types[type_name](*values)


def serialise_message(message, encoding, **options):
    store = load_typestore(encoding)
    serialise = store.serialize_ros1 if encoding == "ros1" else store.serialize_cdr
    instance = build_message(store, message.type, message.fields)
    return bytes(serialise(instance, message.type, **options))


def make_header(time, frame):
    seconds, nanoseconds = divmod(to_nanoseconds(time), 10**9)
    return {"stamp": {"sec": seconds, "nanosec": nanoseconds}, "frame_id": frame}


def make_points(index, count=50):
    return np.random.default_rng(index).uniform(1, 20, (count, 4)).astype(np.float32)


def make_cloud(time, points, topic="/points", frame="lidar", **overrides):
    """Return a cloud stamped `time`, from `points` [N, 4] or a structured array."""
    records = points if points.dtype.names else np.asarray(to_records(points))
    fields = {
        "header": make_header(time, frame),
        "height": 1,
        "width": len(records),
        "fields": [
            {"name": name, "offset": offset, "datatype": _DATATYPES[dtype.str[1:]], "count": 1}
            for name, (dtype, offset) in records.dtype.fields.items()
        ],
        "is_bigendian": records.dtype["x"].byteorder == ">",
        "point_step": records.itemsize,
        "row_step": records.nbytes,
        "data": records.view(np.uint8),
    }
    return Message(topic, "sensor_msgs/msg/PointCloud2", time + LATENCY, fields | overrides)


def make_clouds(count, start_index=0, point_count=50, **options):
    """Return `count` clouds at 10 Hz, where cloud i contains `make_points(i)`."""
    indices = range(start_index, start_index + count)
    return [make_cloud(i / 10, make_points(i, point_count), **options) for i in indices]


def _make_rigid_motion(x, y, z, yaw):
    return {"x": x, "y": y, "z": z}, {"z": math.sin(yaw / 2), "w": math.cos(yaw / 2)}


def make_transform(time, parent, child, x=0, y=0, z=0, yaw=0, topic="/tf"):
    translation, rotation = _make_rigid_motion(x, y, z, yaw)
    transform = {
        "header": make_header(time, parent),
        "child_frame_id": child,
        "transform": {"translation": translation, "rotation": rotation},
    }
    return Message(topic, "tf2_msgs/msg/TFMessage", time, {"transforms": [transform]})


make_static_transform = partial(make_transform, 0, topic="/tf_static")


def make_odometry(time, parent, child, x=0, y=0, z=0, yaw=0, topic="/odom"):
    position, orientation = _make_rigid_motion(x, y, z, yaw)
    fields = {
        "header": make_header(time, parent),
        "child_frame_id": child,
        "pose": {"pose": {"position": position, "orientation": orientation}},
    }
    return Message(topic, "nav_msgs/msg/Odometry", time, fields)


def make_image(time, pixels, encoding="rgb8", topic="/front/image_raw", frame="optical"):
    fields = {
        "header": make_header(time, frame),
        "height": pixels.shape[0],
        "width": pixels.shape[1],
        "encoding": encoding,
        "step": pixels[0].nbytes,
        "data": pixels.view(np.uint8),
    }
    return Message(topic, "sensor_msgs/msg/Image", time, fields)


def _write_with_rosbags(writer, messages, encoding):
    connections = {}
    with writer:
        for message in messages:
            if message.topic not in connections:
                connections[message.topic] = writer.add_connection(
                    message.topic, message.type, typestore=load_typestore(encoding)
                )
            data = serialise_message(message, encoding)
            writer.write(connections[message.topic], to_nanoseconds(message.time), data)


def write_bag(path, messages, compression=None, chunk_size=2000):
    writer = rosbag1.Writer(path)
    writer.chunk_threshold = chunk_size
    if compression:
        writer.set_compression(writer.CompressionFormat[compression])
    _write_with_rosbags(writer, messages, "ros1")
    return path


def write_ros2_directory(path, messages, storage="SQLITE3", compression=None):
    writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
    if compression:
        writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    _write_with_rosbags(writer, messages, "cdr")
    return path


def write_mcap(path, messages, encoding="cdr", compression="ZSTD", chunk_size=2000, **options):
    """Write a bare MCAP file. `options` go to the writer, except `little_endian`."""
    cdr_options = {"little_endian": options.pop("little_endian", True)} if encoding == "cdr" else {}
    with path.open("wb") as file:
        compression = mcap_writer.CompressionType[compression]
        writer = mcap_writer.Writer(file, chunk_size, compression, **options)
        writer.start("ros1" if encoding == "ros1" else "ros2")
        channels = {}
        for message in messages:
            if message.topic not in channels:
                name = message.type.replace("/msg/", "/") if encoding == "ros1" else message.type
                definition, _ = load_typestore(encoding).generate_msgdef(
                    message.type, ros_version=1 if encoding == "ros1" else 2
                )
                schema_encoding = "ros1msg" if encoding == "ros1" else "ros2msg"
                schema = writer.register_schema(name, schema_encoding, definition.encode())
                channels[message.topic] = writer.register_channel(message.topic, encoding, schema)
            time = to_nanoseconds(message.time)
            data = serialise_message(message, encoding, **cdr_options)
            writer.add_message(channels[message.topic], time, data, time)
        writer.finish()
    return path


_NO_SUMMARY = {
    "index_types": mcap_writer.IndexType.NONE,
    "repeat_channels": False,
    "repeat_schemas": False,
    "use_statistics": False,
    "use_summary_offsets": False,
}
WRITERS = {
    "plain.bag": write_bag,
    "lz4.bag": partial(write_bag, compression="LZ4"),
    "bz2.bag": partial(write_bag, compression="BZ2"),
    "zstd.mcap": write_mcap,
    "lz4.mcap": partial(write_mcap, compression="LZ4"),
    "plain.mcap": partial(write_mcap, compression="NONE"),
    "ros1.mcap": partial(write_mcap, encoding="ros1"),
    "big_endian.mcap": partial(write_mcap, little_endian=False),
    "unchunked.mcap": partial(write_mcap, use_chunking=False),
    "unindexed.mcap": partial(write_mcap, index_types=mcap_writer.IndexType.CHUNK),
    "no_summary.mcap": partial(write_mcap, **_NO_SUMMARY),
    "sqlite": write_ros2_directory,
    "sqlite_message": partial(write_ros2_directory, compression="MESSAGE"),
    "sqlite_file": partial(write_ros2_directory, compression="FILE"),
    "mcap": partial(write_ros2_directory, storage="MCAP"),
    "mcap_storage": partial(write_ros2_directory, storage="MCAP", compression="STORAGE"),
    "mcap_message": partial(write_ros2_directory, storage="MCAP", compression="MESSAGE"),
    "mcap_file": partial(write_ros2_directory, storage="MCAP", compression="FILE"),
}


def write_recording(path, messages, **options):
    """Write `messages` in order of time, in the format that the name of `path` has in `WRITERS`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write = WRITERS.get(path.name) or {".bag": write_bag, ".mcap": write_mcap}[path.suffix]
    return write(path, sorted(messages, key=lambda message: message.time), **options)


def make_drive(scan_count, make_motion=make_transform, start_index=0, point_count=50):
    """Return clouds and 50 Hz motion: x = 10 t, yaw = t, with the LiDAR at (1, 0, 2) on board."""
    times = np.arange(5 * start_index, 5 * (start_index + scan_count)) / 50 - 0.007
    return [
        *[make_static_transform("base_link", "lidar", x=1, z=2)][: start_index == 0],
        *(make_motion(time, "odom", "base_link", x=10 * time, yaw=time) for time in times.tolist()),
        *make_clouds(scan_count, start_index, point_count),
    ]


def compute_expected_pose(time):
    """Return the LiDAR's pose at `time` in `make_drive`."""
    cosine, sine = math.cos(time), math.sin(time)
    return np.array(
        [
            [cosine, -sine, 0, 10 * time + cosine],
            [sine, cosine, 0, sine],
            [0, 0, 1, 2],
            [0, 0, 0, 1],
        ]
    )
