"""Camera images as annotation tools need them: from a pinhole camera, in a given file format."""

import io
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dal3d.data.camera import Camera
from dal3d.data.frame import Frame

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_FISHEYE_MODELS = ("equidistant", "fisheye")
_RADIAL_MODELS = ("", "plumb_bob", "rational_polynomial", "radtan")


def is_calibrated(camera: Camera) -> bool:
    """Return whether boxes can be projected into the image of `camera`."""
    return camera.intrinsics is not None and camera.lidar_to_camera is not None


def get_cameras(frame: Frame, origin: tuple[float, ...]) -> list[Camera]:
    """Return the cameras of `frame`, for points from which `origin` has been subtracted."""
    shift = torch.eye(4, dtype=torch.float64)
    shift[:3, 3] = torch.tensor(origin, dtype=torch.float64)
    return [
        camera
        if camera.lidar_to_camera is None
        else replace(camera, lidar_to_camera=camera.lidar_to_camera @ shift)
        for camera in frame.cameras
    ]


def choose_front_camera(cameras: list[Camera]) -> Camera | None:
    """Return the one of `cameras` for a tool that shows a single image.

    That is the one named "front", else a calibrated one, else the first.
    """

    def compute_rank(camera: Camera) -> tuple[bool, bool, int]:
        is_front = "front" in camera.name.lower()
        is_side = any(word in camera.name.lower() for word in ("left", "right"))
        return not is_front, is_front and is_side, not is_calibrated(camera)

    return min(cameras, key=compute_rank, default=None)


def encode_image(camera: Camera, suffix: str, target: Camera | None = None) -> bytes:
    """Return the image of `camera` as a `suffix` file, without lens distortion.

    With a `target` at the same position, the image is warped to its size, intrinsics and
    orientation. An image that needs no change keeps its bytes.
    """
    from PIL import Image

    content, grid = camera.read_image(), _compute_sampling_grid(camera, target or camera)
    if grid is None and _FORMATS[suffix] == _FORMATS.get(camera.suffix):
        return content
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=("PNG", "JPEG"))
        if image.mode == "I;16":  # Pillow would clip it at 255, and few sensors fill 16 bits.
            values = np.asarray(image, np.float32)
            image = Image.fromarray((values * (255 / values.max(initial=255))).astype(np.uint8))
        image = image.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"the image of camera {camera.name!r} cannot be read: {error}") from error
    if grid is not None:
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).float()
        pixels = torch.nn.functional.grid_sample(pixels[None], grid[None], align_corners=True)[0]
        image = Image.fromarray(pixels.round().byte().permute(1, 2, 0).numpy())
    image.save(buffer := io.BytesIO(), _FORMATS[suffix], quality=95, compress_level=1)
    return buffer.getvalue()


def _compute_sampling_grid(camera: Camera, target: Camera) -> Tensor | None:
    """Return where `camera` shows each pixel of `target`: [H, W, 2] in [-1, 1], or None."""
    if camera.intrinsics is None or target.intrinsics is None:
        return None
    to_rays = target.intrinsics.inverse()
    if camera.lidar_to_camera is not None and target.lidar_to_camera is not None:
        to_rays = (camera.lidar_to_camera @ target.lidar_to_camera.inverse())[:3, :3] @ to_rays
    is_distorted = any(camera.distortion) or camera.distortion_model in _FISHEYE_MODELS
    is_aligned = torch.allclose(camera.intrinsics @ to_rays, torch.eye(3).double(), atol=1e-6)
    if is_aligned and not is_distorted and camera.size == target.size:
        return None
    u, v = torch.meshgrid(*(torch.arange(float(side)) for side in target.size), indexing="xy")
    rays = torch.stack([u, v, torch.ones_like(u)], -1) @ to_rays.T.float()
    points = rays[..., :2] / rays[..., 2:].clamp(min=1e-6)
    if is_distorted:
        points = _apply_distortion(points, camera)
    intrinsics = camera.intrinsics.float()
    pixels = points @ intrinsics[:2, :2].T + intrinsics[:2, 2]
    return 2 * pixels / (torch.tensor(camera.size) - 1) - 1


def _apply_distortion(points: Tensor, camera: Camera) -> Tensor:
    """Distort the normalised image `points` [..., 2] by the OpenCV model of `camera`."""
    coefficients = (*camera.distortion, *[0.0] * 8)
    r2 = points.square().sum(-1, keepdim=True)
    if camera.distortion_model in _FISHEYE_MODELS:
        radius = r2.sqrt().clamp(min=1e-9)
        angle = radius.atan()
        scale = 1 + sum(k * angle ** (2 * power) for power, k in enumerate(coefficients[:4], 1))
        return points * (angle * scale / radius)
    if camera.distortion_model not in _RADIAL_MODELS or any(coefficients[8:]):
        raise ValueError(
            f"cannot undistort camera {camera.name!r}: expected plumb_bob, rational_polynomial "
            f"or equidistant with up to 8 coefficients, got {camera.distortion_model!r} with "
            f"{len(camera.distortion)}; record its rectified images"
        )
    k1, k2, p1, p2, k3, k4, k5, k6 = coefficients[:8]
    radial = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
    tangential = points.new_tensor([p2, p1])
    return points * (radial + 2 * (points @ tangential)[..., None]) + r2 * tangential
