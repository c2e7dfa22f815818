"""Cameras whose images are files."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from dal3d.data.calibration import LIDAR_TO_CAMERA_KEYS, CalibrationFile
from dal3d.data.camera import Camera
from dal3d.data.scan import Array

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")

# Intrinsics [3, 3] and the transform [4, 4] from the LiDAR to the camera, each None if unknown.
type CameraMatrices = tuple[Array | None, Array | None]


def find_image(directory: Path, stem: str) -> Path | None:
    """Return the image file named `stem` in `directory`, if there is one."""
    paths = (directory / f"{stem}{suffix}" for suffix in _IMAGE_SUFFIXES)
    return next(filter(Path.is_file, paths), None)


def make_camera(name: str, path: Path, matrices: CameraMatrices) -> Camera:
    """Describe the camera `name` with `matrices`. Only the header of the image `path` is read."""
    from PIL import Image

    try:
        with Image.open(path, formats=("PNG", "JPEG")) as image:
            size = image.size
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: expected a PNG or JPEG image: {error}") from error
    intrinsics, lidar_to_camera = (
        None if matrix is None else torch.tensor(matrix, dtype=torch.float64) for matrix in matrices
    )
    return Camera(
        name=name,
        read_image=path.read_bytes,
        suffix=path.suffix.lower(),
        size=size,
        intrinsics=intrinsics,
        lidar_to_camera=lidar_to_camera,
    )


def find_kitti_cameras(
    directory: Path, pattern: str, stem: str, read_matrices: Callable[[int], CameraMatrices]
) -> tuple[Camera, ...]:
    """Return KITTI's colour cameras 2 and 3, where they have an image named `stem`.

    `pattern` is their path in `directory`. It and `read_matrices` take the camera's number.
    """
    return tuple(
        make_camera(pattern.format(number).partition("/")[0], path, read_matrices(number))
        for number in (2, 3)
        if (path := find_image(directory / pattern.format(number), stem))
    )


def read_kitti_matrices(path: Path, number: int) -> CameraMatrices:
    """Read the camera `number` from the object, tracking or odometry calibration `path`."""
    if not path.exists() or not (file := CalibrationFile.read(path)).has_key(f"P{number}"):
        return None, None
    to_camera = file.parse_lidar_to_camera() if file.has_key(*LIDAR_TO_CAMERA_KEYS) else None
    return split_projection(file.parse_values(12, f"P{number}").reshape(3, 4), to_camera)


def split_projection(projection: Array, lidar_to_reference: Array | None) -> CameraMatrices:
    """Move the stereo offset in `projection` [3, 4] into the transform `lidar_to_reference`."""
    intrinsics = projection[:, :3]
    if not np.linalg.det(intrinsics):  # A placeholder.
        return None, None
    if lidar_to_reference is None:
        return intrinsics, None
    lidar_to_camera = lidar_to_reference.copy()
    lidar_to_camera[:3, 3] += np.linalg.solve(intrinsics, projection[:, 3])
    return intrinsics, lidar_to_camera
