"""Vehicles and people. The sizes and the mix of vehicles are those of KITTI's object labels."""

import math
from typing import NamedTuple

import numpy as np

from dal3d.data.simulation.shapes import BOX, CYLINDER, ELLIPSOID, RoadPose, ShapeBuilder

type ObjectSize = tuple[float, float, float]


class ModelPart(NamedTuple):
    """A primitive, in fractions of the object's size, measured from its rear and its bottom."""

    primitive: int
    rear: float
    front: float
    width: float
    bottom: float
    top: float
    free_path: float = 0.0


class ObjectModel(NamedTuple):
    label: str
    box_name: str | None  # None where KITTI draws no box
    size: ObjectSize
    deviation: ObjectSize
    parts: tuple[ModelPart, ...]


_WHEELS = (ModelPart(BOX, 0.1, 0.25, 0.96, 0, 0.3), ModelPart(BOX, 0.72, 0.87, 0.96, 0, 0.3))
_CAR = (
    *_WHEELS,
    ModelPart(BOX, 0.05, 0.92, 1, 0.15, 0.6, 0.03),
    ModelPart(CYLINDER, 0, 1, 1, 0.18, 0.52),
    ModelPart(BOX, 0.12, 0.68, 0.86, 0.6, 0.94, 0.9),
    ModelPart(ELLIPSOID, 0.08, 0.7, 0.9, 0.84, 1),
)
_VAN = (
    *_WHEELS,
    ModelPart(BOX, 0, 1, 1, 0.12, 0.52, 0.03),
    ModelPart(BOX, 0, 0.62, 0.95, 0.52, 1, 0.03),
    ModelPart(BOX, 0.62, 0.82, 0.9, 0.52, 0.95, 0.7),
)
_TRUCK = (
    *_WHEELS,
    ModelPart(BOX, 0, 0.77, 1, 0.28, 1),
    ModelPart(BOX, 0.8, 1, 0.94, 0.12, 0.82, 0.1),
)
_TRAM = (
    ModelPart(BOX, 0, 1, 1, 0.04, 0.4),
    ModelPart(BOX, 0.01, 0.99, 1, 0.4, 0.75, 0.8),
    ModelPart(BOX, 0.02, 0.98, 0.95, 0.75, 1),
)
_TRAILER = (
    ModelPart(BOX, 0.3, 0.5, 1, 0, 0.3),
    ModelPart(BOX, 0, 0.8, 0.95, 0.25, 1),
    ModelPart(BOX, 0.8, 1, 0.1, 0.22, 0.28),
)
_HEAD = ModelPart(ELLIPSOID, 0.38, 0.62, 0.3, 0.85, 1)
_PEDESTRIAN = (
    ModelPart(CYLINDER, 0.1, 0.38, 0.4, 0, 0.5),
    ModelPart(CYLINDER, 0.6, 0.88, 0.4, 0, 0.5),
    ModelPart(ELLIPSOID, 0.25, 0.75, 0.9, 0.38, 0.88),
    _HEAD,
)
_SEATED_PERSON = (
    ModelPart(BOX, 0.35, 1, 0.6, 0, 0.42, 0.1),
    ModelPart(ELLIPSOID, 0, 0.6, 0.9, 0.25, 0.87),
    _HEAD,
)
_RIDER = (
    ModelPart(CYLINDER, 0.38, 0.55, 0.6, 0.15, 0.55),
    ModelPart(ELLIPSOID, 0.3, 0.65, 0.9, 0.48, 0.88),
    ModelPart(ELLIPSOID, 0.5, 0.63, 0.35, 0.85, 1),
)
_BICYCLE = (ModelPart(BOX, 0, 1, 0.15, 0, 0.7, 0.12), ModelPart(BOX, 0.7, 0.76, 1, 0.85, 1, 0.05))
_MOTORCYCLE = (
    ModelPart(ELLIPSOID, 0, 1, 0.7, 0, 0.8, 0.05),
    ModelPart(BOX, 0.68, 0.8, 1, 0.7, 1, 0.1),
)
_CYCLIST = (ModelPart(BOX, 0, 1, 0.15, 0, 0.42, 0.12), *_RIDER)
_MOTORCYCLIST = (ModelPart(ELLIPSOID, 0, 1, 0.7, 0, 0.58, 0.05), *_RIDER)

OBJECT_MODELS = {
    "car": ObjectModel("car", "Car", (3.88, 1.63, 1.53), (0.43, 0.1, 0.14), _CAR),
    "van": ObjectModel("car", "Van", (5.08, 1.9, 2.21), (0.83, 0.17, 0.32), _VAN),
    "truck": ObjectModel("truck", "Truck", (10.11, 2.59, 3.25), (2.86, 0.22, 0.45), _TRUCK),
    "trailer": ObjectModel("other-vehicle", "Misc", (3.58, 1.51, 1.91), (1, 0.3, 0.5), _TRAILER),
    "tram": ObjectModel("other-vehicle", "Tram", (16.09, 2.54, 3.53), (3, 0.22, 0.18), _TRAM),
    "walker": ObjectModel(
        "person", "Pedestrian", (0.84, 0.66, 1.76), (0.23, 0.14, 0.11), _PEDESTRIAN
    ),
    "sitter": ObjectModel(
        "person", "Person_sitting", (0.8, 0.59, 1.27), (0.22, 0.08, 0.11), _SEATED_PERSON
    ),
    "cyclist": ObjectModel("bicyclist", "Cyclist", (1.76, 0.6, 1.74), (0.18, 0.12, 0.09), _CYCLIST),
    "biker": ObjectModel("motorcyclist", None, (2.1, 0.8, 1.6), (0.15, 0.08, 0.08), _MOTORCYCLIST),
    "bicycle": ObjectModel("bicycle", None, (1.7, 0.55, 1.05), (0.12, 0.06, 0.06), _BICYCLE),
    "motorcycle": ObjectModel(
        "motorcycle", None, (2.1, 0.75, 1.15), (0.15, 0.08, 0.08), _MOTORCYCLE
    ),
}
BOX_NAMES = tuple(model.box_name for model in OBJECT_MODELS.values())


def sample_object(shapes: ShapeBuilder, **weights: float) -> tuple[str, ObjectSize]:
    """Sample a model name in proportion to `weights`, and a size for it."""
    cumulative = np.cumsum(list(weights.values()))
    name = list(weights)[cumulative.searchsorted(shapes.uniform(0, cumulative[-1]))]
    model = OBJECT_MODELS[name]
    length, width, height = model.size + shapes.rng.normal(size=3).clip(-2, 2) * model.deviation
    return name, (length, width, height)


def add_object(
    shapes: ShapeBuilder, name: str, size: ObjectSize, road_pose: RoadPose, ground: float = 0.0
) -> None:
    model, (length, width, height) = OBJECT_MODELS[name], size
    # A random id, not a counter, so that blocks are independent of each other.
    instance = int(shapes.rng.integers(1, 1 << 62))
    for part in model.parts:
        heights = ground + part.bottom * height, ground + part.top * height
        extent = ((part.front - part.rear) * length, part.width * width, *heights)
        shift = (part.front + part.rear - 1) / 2 * length
        shapes.add(
            model.label,
            part.primitive,
            road_pose,
            extent,
            part.free_path,
            shift=shift,
            instance=instance,
        )
    if model.box_name:
        outline, model_index = (
            (length, width, ground, ground + height),
            list(OBJECT_MODELS).index(name),
        )
        shapes.add(
            model.label, BOX, road_pose, outline, math.inf, instance=instance, model=model_index
        )
