"""Transforms of raw scans, each [N, 4]."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dal3d import ops
from dal3d.data import Sensor
from dal3d.data.scan import Array

_MAX_ROTATION, _MAX_SCALING, _MAX_Z_SHIFT = 0.5, 0.05, 0.2  # Radians, a fraction, metres.


def project_scans(
    scans: Sequence[Tensor] | Tensor, sensor: Sensor, width: int = 1024
) -> ops.RangeImage[list[Tensor]]:
    """Normalise the intensity of `scans` and project them onto `width` columns of `sensor`'s grid.

    The result's `image` is [B, 5, H, W]. Its range, x, y and z are relative to `sensor.position`.
    """
    normalized = [sensor.normalize(scan) for scan in scans]
    if any(sensor.position):
        offset = torch.tensor([*sensor.position, 0]).to(normalized[0].device, non_blocking=True)
        # A missing return must stay at the origin.
        normalized = [scan[:, :4] - offset * scan[:, :3].any(1, True) for scan in normalized]
    grid = sensor.beams, width, sensor.fov_up, sensor.fov_down
    return ops.spherical_projection(
        normalized, *grid, elevations=sensor.elevations or None, azimuth_range=sensor.azimuth_range
    )


class SceneTransform(NamedTuple):
    """Mirrors y if `mirror` is -1, rotates by `angle` about z, scales, and then shifts z."""

    mirror: int
    angle: float
    scale: float
    z_shift: float

    @classmethod
    def from_uniform(cls, values: Sequence[float], strength: float) -> Self:
        """Map four `values` from -1 to 1 to a transform. A `strength` of 0 gives the identity."""
        angle, scaling, z_shift, flip = (strength * value for value in values)
        scale = 1 + _MAX_SCALING * scaling
        return cls(-1 if flip < 0 else 1, _MAX_ROTATION * angle, scale, _MAX_Z_SHIFT * z_shift)

    def compute_matrix(self) -> Array:
        """Return float32 [5, 4]: it maps a row of x, y, z, intensity and 1 to the new point."""
        cos, sin = self.scale * math.cos(self.angle), self.scale * math.sin(self.angle)
        matrix = np.eye(5, 4, dtype=np.float32)
        matrix[:2, :2] = [[cos, sin], [-sin * self.mirror, cos * self.mirror]]
        matrix[2, 2], matrix[4, 2] = self.scale, self.z_shift
        return matrix

    def transform_boxes(self, boxes: Array) -> Array:
        """Return the transformed `boxes` [K, 7]."""
        values: Array = boxes * np.array([1, 1, *[self.scale] * 4, self.mirror], np.float32)
        values[:, :2] = values[:, :2] @ self.compute_matrix()[:2, :2]
        values[:, 2] += self.z_shift
        values[:, 6] += self.angle
        return values


def augment_scans(
    scans: Sequence[Tensor],
    boxes: Sequence[Tensor],
    strength: float = 1.0,
    generator: torch.Generator | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Return new scans and boxes, each pair mirrored, rotated, scaled and shifted in z at random.

    Args:
        scans: Each float32 [N, 3 or more], on any device. Further columns are copied.
        boxes: Each scan's [K, 7], on the CPU.
        strength: 1 is up to 0.5 rad, 5% and 0.2 m, and 0 changes nothing.
        generator: On the CPU; by default torch's global one.
    """
    if len(scans) != len(boxes) or any(values.shape[1:] != (7,) for values in boxes):
        raise ValueError(
            f"boxes must be a [K, 7] tensor for each of the {len(scans)} scans, "
            f"got {[list(values.shape) for values in boxes]}"
        )
    new_scans, new_boxes = [], []
    for scan, values in zip(scans, boxes, strict=True):
        uniform = 2 * torch.rand(4, generator=generator, device="cpu") - 1
        transform = SceneTransform.from_uniform(uniform.tolist(), strength)
        matrix = torch.from_numpy(transform.compute_matrix()).to(scan.device, non_blocking=True)
        with torch.autocast(scan.device.type, enabled=False):  # bfloat16 resolves 0.5 m at 64 m.
            xyz = matrix[4, :3].addmm(scan[:, :3], matrix[:3, :3])
        # A missing return must stay at the origin.
        new_scans.append(torch.cat([xyz * scan[:, :3].any(1, True), scan[:, 3:]], 1))
        new_boxes.append(torch.from_numpy(transform.transform_boxes(values.numpy())))
    return new_scans, new_boxes
