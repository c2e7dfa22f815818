"""Writers of KITTI's text files, for the simulator and the labelling tools."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dal3d.common.paths import create_parent_directories
from dal3d.data.boxes import Boxes
from dal3d.data.layouts.semantic_kitti import NOMINAL_LIDAR_TO_CAMERA
from dal3d.data.scan import Array

# KITTI's nominal camera, for scans without a calibration.
DEFAULT_LIDAR_TO_CAMERA = NOMINAL_LIDAR_TO_CAMERA
DEFAULT_CAMERA_TO_IMAGE = np.array([[721.5, 0, 609.5, 0], [0, 721.5, 172.5, 0], [0, 0, 1, 0]])
DEFAULT_IMAGE_SIZE = (1242, 375)
_MIN_DEPTH = 0.1
_UNIT_CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))


def format_numbers(values: Array) -> str:
    """Join the flattened `values` with spaces."""
    # 15 digits let a float32 round-trip through a coordinate transform.
    return " ".join(f"{value:.15g}" for value in np.ravel(values).tolist())


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write `lines` to `path` as UTF-8 with LF endings, creating its parent directories."""
    create_parent_directories(path).write_text(
        "".join(f"{line}\n" for line in lines), "utf-8", newline="\n"
    )


def format_calibration(to_image: Array = DEFAULT_CAMERA_TO_IMAGE, **matrices: Array) -> list[str]:
    """Return the lines of a calibration file: `to_image` as P0 to P3, then `matrices`."""
    cameras = {f"P{number}": to_image for number in range(4)}
    return [f"{key}: {format_numbers(matrix[:3])}" for key, matrix in (cameras | matrices).items()]


def format_object_calibration(
    to_camera: Array = DEFAULT_LIDAR_TO_CAMERA, to_image: Array = DEFAULT_CAMERA_TO_IMAGE
) -> list[str]:
    """Return the lines of a KITTI object calibration: `to_camera` [4, 4], `to_image` [3, 4].

    They are in the published order, because many readers index them by line number.
    """
    return format_calibration(
        to_image, R0_rect=np.eye(3), Tr_velo_to_cam=to_camera, Tr_imu_to_velo=np.eye(4)
    )


def project_boxes(
    values: Array,
    to_camera: Array = DEFAULT_LIDAR_TO_CAMERA,
    to_image: Array = DEFAULT_CAMERA_TO_IMAGE,
    image_size: tuple[int, int] = DEFAULT_IMAGE_SIZE,
) -> tuple[Array, Array]:
    """Project the boxes `values` [K, 7] through `to_camera` and `to_image`.

    Return their image boxes [K, 4], clipped to `image_size`, and the fraction [K] of each
    that is inside the image.
    """
    local = _UNIT_CORNERS * values[:, None, 3:6]
    rotated_xy = (local[..., 0] + 1j * local[..., 1]) * np.exp(1j * values[:, 6:])
    corners = (
        np.stack([rotated_xy.real, rotated_xy.imag, local[..., 2]], axis=-1) + values[:, None, :3]
    )
    corners = corners @ to_camera[:3, :3].T + to_camera[:3, 3]
    is_in_front = (corners[..., 2] > _MIN_DEPTH).any(axis=1)
    corners[..., 2] = corners[..., 2].clip(_MIN_DEPTH)
    depth = corners[..., 2:]
    pixels = (corners / depth) @ to_image[:2, :3].T + to_image[:2, 3] / depth
    unclipped = np.stack([pixels.min(axis=1), pixels.max(axis=1)], axis=1)
    clipped = unclipped.clip(0, np.subtract(image_size, 1))
    visible_fraction = np.ptp(clipped, axis=1).prod(axis=1) / np.ptp(unclipped, axis=1).prod(axis=1)
    return clipped.reshape(-1, 4).round(2), visible_fraction * is_in_front


def format_labels(boxes: Boxes, to_camera: Array = DEFAULT_LIDAR_TO_CAMERA) -> list[str]:
    """Return the lines of a KITTI label file: the inverse of `read_kitti_boxes`.

    `boxes` must have truncation, occlusion and image boxes. `to_camera` is [4, 4].
    """
    fields = boxes.values, boxes.truncation, boxes.occlusion, boxes.image_boxes
    columns = [field.tolist() for field in fields if field is not None]
    to_heading = np.linalg.inv(np.linalg.inv(to_camera)[:2, [0, 2]])
    lines = []
    for name, box, *attributes in zip(boxes.names, *columns, strict=True):
        (*centre, length, width, height, yaw), (truncation, occlusion, image_box) = box, attributes
        x, y, z, _ = to_camera @ [*centre, 1]
        right, forward = to_heading @ [math.cos(yaw), math.sin(yaw)]
        rotation = math.atan2(-forward, right)
        alpha = math.remainder(rotation - math.atan2(x, z), math.tau)
        box_text = format_numbers(np.array([height, width, length, x, y + height / 2, z, rotation]))
        lines.append(
            f"{name} {truncation:.2f} {occlusion} {alpha:.2f} "
            f"{_format_pixels(image_box)} {box_text}"
        )
    if boxes.scores is not None:
        scored = zip(lines, boxes.scores.tolist(), strict=True)
        lines = [f"{line} {score:.4f}" for line, score in scored]
    return lines + [
        f"DontCare -1 -1 -10 {_format_pixels(region)} -1 -1 -1 -1000 -1000 -1000 -10"
        for region in ([] if boxes.dont_care is None else boxes.dont_care.tolist())
    ]


def _format_pixels(box: list[float]) -> str:
    return " ".join(f"{edge:.2f}" for edge in box)
