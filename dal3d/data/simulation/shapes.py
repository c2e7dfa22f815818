"""The primitives of the simulated world: upright boxes, cylinders and ellipsoids."""

import math
from typing import NamedTuple

import numpy as np

from dal3d.data.layouts.semantic_kitti import RAW_IDS
from dal3d.data.scan import Array

BOX, CYLINDER, ELLIPSOID = range(3)


class RoadPose(NamedTuple):
    """A pose in road coordinates, at the time when the sensor passes it."""

    station: float
    offset: float
    yaw: float = 0.0  # from the road's heading
    speed: float = 0.0  # along the road
    passing_time: float = math.nan  # NaN to derive it from the station


# x, y and heading are in the sensor's level frame, and are filled in for each scan.
SHAPE_DTYPE = np.dtype(
    [(name, float) for name in (*RoadPose._fields, "shift", "length", "width", "bottom", "top")]
    + [(name, float) for name in ("free_path", "intensity", "x", "y", "heading")]
    + [(name, np.int64) for name in ("primitive", "label", "instance", "model")]
)

# Mean and standard deviation between surfaces, fitted to real scans. Half of a car reads 0.
_INTENSITY_BY_CLASS = {
    "ignored": (0.3, 0.12),
    "car": (0.0, 0.25),
    "bicycle": (0.35, 0.2),
    "motorcycle": (0.2, 0.13),
    "truck": (0.27, 0.15),
    "other-vehicle": (0.34, 0.17),
    "person": (0.41, 0.14),
    "bicyclist": (0.35, 0.15),
    "motorcyclist": (0.2, 0.2),
    "road": (0.25, 0.07),
    "parking": (0.28, 0.07),
    "sidewalk": (0.29, 0.06),
    "other-ground": (0.29, 0.09),
    "building": (0.36, 0.13),
    "fence": (0.3, 0.13),
    "vegetation": (0.31, 0.08),
    "trunk": (0.34, 0.13),
    "terrain": (0.34, 0.05),
    "pole": (0.22, 0.18),
    "traffic-sign": (0.45, 0.3),
}


class ShapeBuilder:
    """Accumulates shapes, and holds the random generator that varies them."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self._rows: list[tuple[float, ...]] = []

    def uniform(self, low: float, high: float) -> float:
        return low + (high - low) * self.rng.random()

    def bernoulli(self, probability: float) -> bool:
        return self.rng.random() < probability

    def sample_intensity(self, label: str) -> float:
        return self.rng.normal(*_INTENSITY_BY_CLASS[label])

    def add(
        self,
        label: str,
        primitive: int,
        road_pose: RoadPose,
        size: tuple[float, float, float, float],
        free_path: float = 0.0,
        *,
        intensity: float | None = None,
        shift: float = 0.0,
        instance: int = 0,
        model: int = -1,
    ) -> None:
        """Add a shape of `size` (length, width, bottom, top), moved `shift` along its length.

        A ray penetrates `free_path` metres on average and may pass through, as with leaves, glass
        and railings. An object's outline, which has a `model` index, blocks no ray.
        """
        intensity = self.sample_intensity(label) if intensity is None else intensity
        float_fields = (*road_pose, shift, *size, free_path, intensity, 0, 0, 0)
        self._rows.append((*float_fields, primitive, RAW_IDS[label][0], instance, model))

    def to_array(self) -> Array:
        return np.array(self._rows, SHAPE_DTYPE)
