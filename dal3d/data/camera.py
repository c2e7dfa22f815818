"""A camera image that accompanies a scan."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True, eq=False, kw_only=True)
class Camera:
    """One camera's image for a frame, with its calibration where known.

    name: unique in the frame, and valid as a file name.
    read_image: returns the content of an image file whose name ends in `suffix`, such as ".jpg".
    size: the image's width and height in pixels.
    intrinsics: float64 [3, 3], from camera coordinates to pixels.
    lidar_to_camera: float64 [4, 4], to camera coordinates: x right, y down, z forward.
    distortion: coefficients in OpenCV's order; empty if the image is rectified or they are unknown.
    distortion_model: their model as ROS names it, such as "plumb_bob" or "equidistant".
    """

    name: str
    read_image: Callable[[], bytes] = field(repr=False)
    suffix: str
    size: tuple[int, int]
    intrinsics: torch.Tensor | None = None
    lidar_to_camera: torch.Tensor | None = None
    distortion: tuple[float, ...] = ()
    distortion_model: str = ""
