"""The region of a scan that a detector covers, and its bird's-eye view map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dal3d import ops
from dal3d.data import Frame, Sensor
from dal3d.data.sensor.description import ESTIMATED_NAME, KITTI_MOUNTING_HEIGHT

Bounds = tuple[float, float, float, float, float, float]

# Bounds and field of view: KITTI's standard range with its camera's view, and nuScenes's range.
FRONT_COVERAGE = (0.0, -40.0, -3.0, 70.4, 40.0, 1.0), 80.0
SURROUND_COVERAGE = (-51.2, -51.2, -3.0, 51.2, 51.2, 1.0), 360.0
_EXTENT_STEP = 6.4  # Metres: 16 cells of the default resolution.
_MAX_EXTENT = 102.4  # Metres; the cost of scoring grows with its square.
_Z_STEP = 0.25  # Metres. Rounding gives similar training sets equal bounds.


def infer_coverage(boxes: Tensor, sensor: Sensor) -> tuple[Bounds, float]:
    """Return the bounds and field of view for training `boxes` [K, 7], seen by `sensor`.

    They are `FRONT_COVERAGE` if 90% of the boxes are in front, else `SURROUND_COVERAGE`. Both suit
    a car's roof, and are adapted if `sensor` is an estimate, or they miss most boxes' heights.
    """
    in_front = boxes[:, 1].abs() < 1.2 * boxes[:, 0] + 6  # With a margin for truncated objects.
    bounds, view = FRONT_COVERAGE if in_front.float().mean() >= 0.9 else SURROUND_COVERAGE
    is_measured = sensor.name == ESTIMATED_NAME or sensor.mounting_height is not None
    if not len(boxes) or (not is_measured and bounds[2] < boxes[:, 2].median() < bounds[5]):
        return bounds, view
    (xmin, xmax), (ymin, ymax) = (
        _extend_range(bounds[axis], bounds[axis + 3], boxes[:, axis]) for axis in (0, 1)
    )
    zmin, zmax = _infer_z_range(bounds[2], bounds[5], boxes, sensor)
    return (xmin, ymin, zmin, xmax, ymax, zmax), view


def _extend_range(low: float, high: float, centres: Tensor) -> tuple[float, float]:
    """Extend (`low`, `high`) to 90% of `centres` [K], symmetrically unless `low` is 0."""
    distance = min(float(centres.abs().quantile(0.9, interpolation="higher")), _MAX_EXTENT)
    high = max(high, round(math.ceil(distance / _EXTENT_STEP) * _EXTENT_STEP, 1))
    return low and -high, high


def _infer_z_range(low: float, high: float, boxes: Tensor, sensor: Sensor) -> tuple[float, float]:
    """Shift KITTI's (`low`, `high`) to the ground of `sensor`, and extend it to most `boxes`."""
    bottoms, tops = boxes[:, 2] - boxes[:, 5] / 2, boxes[:, 2] + boxes[:, 5] / 2
    ground_z = float(bottoms.median())
    if sensor.mounting_height is not None:
        ground_z = sensor.position[2] - sensor.mounting_height
    shift = round((ground_z + KITTI_MOUNTING_HEIGHT) / _Z_STEP) * _Z_STEP
    return (
        min(low + shift, float(math.floor(bottoms.quantile(0.25)))),
        max(high + shift, float(math.ceil(tops.quantile(0.75)))),
    )


@dataclass(frozen=True)
class Region:
    """The `BevDetector` settings that determine its input.

    Resume settings store this class's `repr`, so its name and fields must not change.
    """

    sensor: Sensor
    bounds: Bounds
    field_of_view: float
    resolution: float
    slices: int
    voxel: float

    def load_points(self, frame: Frame) -> Tensor:
        points = frame.points
        self.sensor.check(points, str(frame.scan_ref), projected=False)
        return points

    def compute_inside_mask(self, positions: Tensor) -> Tensor:
        """Return whether the x and y of each of `positions` [N, 2 or more] are within bounds."""
        x, y = positions[:, 0], positions[:, 1]
        xmin, ymin, _, xmax, ymax, _ = self.bounds
        return (x >= xmin) & (x < xmax) & (y >= ymin) & (y < ymax)

    def encode_scans(self, scans: Sequence[Tensor] | Tensor) -> Tensor:
        """Encode the raw `scans` from `load_points` as maps [B, slices + 2, X, Y]."""
        normalized = [self.sensor.normalize(scan) for scan in scans]
        maps = ops.bev_encode(
            normalized, self.bounds, self.resolution, self.slices, downsample=self.voxel
        )
        torch.nan_to_num_(maps[:, -1], 0, 0, 0)  # The kernel keeps non-finite intensities.
        return maps
