"""The camera images nearest in time to a scan, with their calibration."""

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.camera import Camera
from dal3d.data.recordings.images import encode_png, is_camera_encoding
from dal3d.data.recordings.messages import NANOSECONDS, get_frame_name
from dal3d.data.recordings.poses import PoseReader
from dal3d.data.recordings.recording import MAX_CLOCK_DIFFERENCE, MessageRange, Recording
from dal3d.data.recordings.storage.base import CAMERA_INFO, COMPRESSED_IMAGE, IMAGE, Topic
from dal3d.data.recordings.transforms import ScanTime
from dal3d.data.scan import Array

_MAX_TIME_OFFSET = NANOSECONDS
_CANDIDATE_COUNT = 16  # The images nearest in log time, whose stamps are compared.
# Depth images, and the panoramas that Ouster's drivers render from a scan.
_is_not_camera = re.compile(
    r"depth|disparity|(range|noise|intensity|signal|reflec|nearir)_image", re.I
).search
_is_rectified_name = re.compile(r"(^|_)(rect|undist)", re.I).search
# REP 103: a body frame has x forward and z up; an optical frame has z forward and y down.
_BODY_TO_OPTICAL = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
_MIN_BODY_Z_COSINE = 0.9


def read_cameras(poses: PoseReader, time: ScanTime) -> Iterator[Camera]:
    """Yield each camera of `poses.recording` that has an image within a second of `time`."""
    recording = poses.recording
    # Where a camera is recorded both ways, the compressed images need no encoding.
    topics = recording.find_topics(IMAGE) + recording.find_topics(COMPRESSED_IMAGE)
    for name, topic in sorted({t.name.removesuffix("/compressed"): t for t in topics}.items()):
        if _is_not_camera(topic.name) or not (nearest := _find_nearest(recording, topic, time)):
            continue
        (image,) = nearest.read()
        if not (file_format := _identify_image(image, topic)):
            continue
        suffix, size = file_format
        yield Camera(
            name=re.sub(r"\W+", "_", name.strip("/")),
            read_image=partial(_read_image, nearest),
            suffix=suffix,
            size=size,
            **_compute_calibration(poses, image, name, size, time),
        )


def _find_nearest(recording: Recording, topic: Topic, time: ScanTime) -> MessageRange | None:
    """Return the message of `topic` nearest to `time`: by stamp, if they share a clock."""
    start, end = time.log_time - _MAX_TIME_OFFSET, time.log_time + _MAX_TIME_OFFSET
    offsets = {
        message: abs(log_time - time.log_time)
        for messages in recording.find_messages(topic, start, end)
        for message, log_time in zip(messages, messages.get_log_times(), strict=True)
    }
    if not (candidates := sorted(offsets, key=offsets.__getitem__)[:_CANDIDATE_COUNT]):
        return None
    stamp_offsets = [abs(message.read_stamps()[0] - time.stamp) for message in candidates]
    best = min(stamp_offsets)
    return candidates[stamp_offsets.index(best) if best < MAX_CLOCK_DIFFERENCE else 0]


def _identify_image(image: Any, topic: Topic) -> tuple[str, tuple[int, int]] | None:
    """Return the file suffix and size of `image`; None for depth, video or another format."""
    from PIL import Image

    if topic.type == IMAGE:
        return (".png", (image.width, image.height)) if is_camera_encoding(image.encoding) else None
    try:
        with Image.open(io.BytesIO(image.data), formats=["JPEG", "PNG"]) as file:
            return ".png" if file.format == "PNG" else ".jpg", file.size
    except (OSError, Image.DecompressionBombError):
        return None


def _read_image(message: MessageRange) -> bytes:
    (image,) = message.read()
    with prefix_errors_with_path(message):
        return encode_png(image) if message.topic.type == IMAGE else bytes(image.data)


def _read_camera_info(recording: Recording, image_topic: str, time: ScanTime) -> Any:
    """Read the CameraInfo beside `image_topic` that is nearest to `time`, or else its first."""
    names = f"{image_topic}/camera_info", re.sub(r"[^/]*$", "camera_info", image_topic, count=1)
    for topic in recording.find_topics(CAMERA_INFO):
        if topic.name in names:
            nearest = _find_nearest(recording, topic, time)
            return (nearest or next(recording.find_first_messages(topic))).read()[0]
    return None


def _get_matrix(info: Any, name: str) -> Array:
    """Return the field `name` of `info` with three rows; "d" is flat. ROS 1 uses upper case."""
    values = getattr(info, name if hasattr(info, name) else name.upper())
    return np.array(values).reshape((-1,) if name == "d" else (3, -1))


def _get_rectification(info: Any) -> Array:
    """Return the [4, 4] rotation from the raw to the rectified camera of `info`."""
    matrix = np.eye(4)
    if (rotation := _get_matrix(info, "r")).any():
        matrix[:3, :3] = rotation
    return matrix


def _compute_intrinsics(info: Any, size: tuple[int, int], is_rectified: bool) -> dict[str, Any]:
    """Return the intrinsics and distortion fields of `Camera`, for an image of `size`."""
    fields: dict[str, Any] = {}
    intrinsics, projection = _get_matrix(info, "k"), _get_matrix(info, "p")
    if is_rectified and projection[0, 0] > 0:
        intrinsics = projection[:, :3].copy()
    elif not is_rectified:
        # A fisheye model with coefficients of zero is still not a pinhole.
        fields["distortion"] = tuple(_get_matrix(info, "d").tolist())
        fields["distortion_model"] = info.distortion_model
    # The matrices describe the full sensor, before any cropping, binning or resizing.
    intrinsics[:2, 2] -= info.roi.x_offset, info.roi.y_offset
    intrinsics[0] *= size[0] / (info.roi.width or info.width or size[0])
    intrinsics[1] *= size[1] / (info.roi.height or info.height or size[1])
    return fields | {"intrinsics": torch.from_numpy(intrinsics)}


def _compute_optical_mounting(poses: PoseReader, frame: str, time: ScanTime) -> Array | None:
    """Return the [4, 4] transform from the LiDAR to the optical axes of the camera `frame`."""
    mounting = poses.compute_mounting(frame, time) if frame else None
    # Many drivers name the camera's body frame instead, whose z is vertical like the LiDAR's.
    if mounting is None or "optical" in frame.lower() or abs(mounting[2, 2]) < _MIN_BODY_Z_COSINE:
        return mounting
    return np.asarray(_BODY_TO_OPTICAL @ mounting)


def _compute_rectified_mounting(recording: Recording, info: Any, mounting: Array) -> Array:
    """Convert `mounting`, which leads to the frame of `info`, to its rectified camera.

    The second camera of a stereo pair may name the first one's frame. The fourth column of its
    projection then gives the baseline; with a frame of its own, `mounting` includes that.
    """
    projection = _get_matrix(info, "p")
    if projection[:, 3].any() and np.linalg.det(projection[:, :3]):
        for topic in recording.find_topics(CAMERA_INFO):
            (other,) = next(recording.find_first_messages(topic)).read()
            is_first = not _get_matrix(other, "p")[:, 3].any()
            if is_first and other.header.frame_id == info.header.frame_id:
                rectified: Array = _get_rectification(other) @ mounting
                rectified[:3, 3] += np.linalg.solve(projection[:, :3], projection[:, 3])
                return rectified
    return _get_rectification(info) @ mounting


def _compute_calibration(
    poses: PoseReader, image: Any, name: str, size: tuple[int, int], time: ScanTime
) -> dict[str, Any]:
    """Return the calibration fields of `Camera` for `image` of `size`, on the topic `name`."""
    fields: dict[str, Any] = {}
    info = _read_camera_info(poses.recording, name, time)
    frame = get_frame_name(image.header.frame_id or (info.header.frame_id if info else ""))
    mounting = _compute_optical_mounting(poses, frame, time)
    if info and _get_matrix(info, "k")[0, 0] > 0:  # An uncalibrated camera has zeros.
        is_rectified = bool(_is_rectified_name(name.rpartition("/")[2]))
        fields = _compute_intrinsics(info, size, is_rectified)
        if mounting is not None:
            mounting = _compute_rectified_mounting(poses.recording, info, mounting)
            mounting = mounting if is_rectified else _get_rectification(info).T @ mounting
    if mounting is not None:
        fields["lidar_to_camera"] = torch.from_numpy(mounting)
    return fields
