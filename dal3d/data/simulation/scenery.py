"""A road block's ground, buildings, plants, parked vehicles and pedestrians."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dal3d.data.simulation.object_models import add_object, sample_object
from dal3d.data.simulation.route import RoadBlock
from dal3d.data.simulation.shapes import BOX, CYLINDER, ELLIPSOID, RoadPose, ShapeBuilder

GRASS_FREE_PATH = 0.06
_SEGMENT_LENGTH = 6.0  # A strip follows a bend in straight segments of about this length.
_GROUND_BOTTOM = -0.5
_CROSS_STREET_WIDTH = 7.0


@dataclass
class _RoadSide:
    """One side of a block, filled outwards. `edge` is the distance reached from the centre line."""

    shapes: ShapeBuilder
    block: RoadBlock
    start: float
    sign: int
    edge: float
    level: float = 0.0

    def get_pose(
        self, station: float, outward: float, yaw: float = 0.0, speed: float = 0.0
    ) -> RoadPose:
        return RoadPose(station, self.sign * (self.edge + outward), yaw, speed)

    def sample_stations(self, per_100_m: float, margin: float = 0.0) -> Iterator[float]:
        for _ in range(self.shapes.rng.poisson(per_100_m * (self.block.end - self.start) / 100)):
            yield self.shapes.uniform(self.start + margin, self.block.end - margin)

    def add_strip(
        self,
        label: str,
        width: float,
        top: float,
        free_path: float = 0.0,
        gap_probability: float = 0.0,
    ) -> None:
        length = self.block.end - self.start
        count = math.ceil(length / _SEGMENT_LENGTH)
        step, intensity = length / count, self.shapes.sample_intensity(label)
        # Long enough to meet on the outside of a bend.
        stretch = 1.01 + abs(self.block.curvature) * (self.edge + width)
        size = (step * stretch, width + 0.02, _GROUND_BOTTOM, top)
        for segment in range(count):
            if not self.shapes.bernoulli(gap_probability):
                road_pose = self.get_pose(self.start + (segment + 0.5) * step, width / 2)
                self.shapes.add(label, BOX, road_pose, size, free_path, intensity=intensity)
        self.edge += width


def add_scenery(shapes: ShapeBuilder, block: RoadBlock, half_width: float) -> None:
    district = block.district
    _RoadSide(shapes, block, block.start, 1, -half_width).add_strip("road", 2 * half_width, 0)
    junction = shapes.bernoulli(district.junction)
    for sign in (-1, 1):
        side = _RoadSide(shapes, block, block.start, sign, half_width)
        if junction and shapes.bernoulli(0.75):
            _add_cross_street(side)
        if shoulder := shapes.uniform(*district.shoulder):
            side.add_strip("road", shoulder, 0)
        if shapes.bernoulli(district.parking):
            _add_parking(side)
        _add_signs(side)
        if shapes.bernoulli(district.sidewalk):
            _add_sidewalk(side)
        else:
            side.add_strip("terrain", shapes.uniform(1, 4), shapes.uniform(0, 0.1), GRASS_FREE_PATH)
        _add_boundary(side)
        _add_plots(side)


def _add_cross_street(side: _RoadSide) -> None:
    shapes, middle = side.shapes, side.start + _CROSS_STREET_WIDTH / 2
    shapes.add(
        "road", BOX, side.get_pose(middle, 24.5), (_CROSS_STREET_WIDTH, 50, _GROUND_BOTTOM, 0)
    )
    for outward in (5, 12, 19):
        if shapes.bernoulli(side.block.district.traffic / 2):
            name, size = sample_object(shapes, car=71, van=7)
            road_pose = side.get_pose(middle + 1.6 * side.sign, outward, -side.sign * math.pi / 2)
            add_object(shapes, name, size, road_pose)
    side.start += _CROSS_STREET_WIDTH


def _add_parking(side: _RoadSide) -> None:
    shapes, heavy = side.shapes, side.block.district.heavy
    has_bays = shapes.bernoulli(0.2)
    depth, occupancy = 5.5 if has_bays else 2.2, shapes.uniform(0.1, 0.75)
    station = side.start + 1
    while True:
        name, size = sample_object(
            shapes, car=71, van=7, trailer=2.5, truck=0 if has_bays else heavy
        )
        slot_length = (size[1] if has_bays else size[0]) + shapes.uniform(0.9, 2)
        if station + slot_length > side.block.end:
            break
        if shapes.bernoulli(occupancy):
            yaw = (math.pi / 2 if has_bays else 0) + math.pi * (
                shapes.bernoulli(0.15) + (side.sign > 0)
            )
            road_pose = side.get_pose(
                station + slot_length / 2, depth / 2, yaw + shapes.rng.normal(0, 0.04)
            )
            add_object(shapes, name, size, road_pose)
        station += slot_length
    side.add_strip("parking" if has_bays or shapes.bernoulli(0.25) else "road", depth, 0.01)


def _add_signs(side: _RoadSide) -> None:
    shapes = side.shapes
    for station in side.sample_stations(5):
        road_pose, thickness = (
            side.get_pose(station, shapes.uniform(0.3, 0.8)),
            shapes.uniform(0.08, 0.22),
        )
        if shapes.bernoulli(0.45):
            bottom, span = shapes.uniform(0.9, 2.2), shapes.uniform(0.5, 0.9)
            shapes.add("pole", CYLINDER, road_pose, (0.08, 0.08, 0, bottom))
            shapes.add("traffic-sign", BOX, road_pose, (0.05, span, bottom, bottom + span))
        else:
            shapes.add("pole", CYLINDER, road_pose, (thickness, thickness, 0, shapes.uniform(1, 8)))


def _add_sidewalk(side: _RoadSide) -> None:
    shapes = side.shapes
    width, side.level = shapes.uniform(1.8, 4.2), shapes.uniform(0.03, 0.15)
    for station in side.sample_stations(side.block.district.people * 1.5):
        name, size = sample_object(shapes, walker=11, sitter=0.7, bicycle=4, motorcycle=1)
        if name == "walker" and shapes.bernoulli(0.7):
            speed = shapes.uniform(0.8, 1.6) * (-1 if shapes.bernoulli(0.5) else 1)
            outward, yaw = shapes.uniform(0.9, width - 0.5), math.pi * (speed < 0)
        else:
            speed, outward, yaw = 0, width - 0.5, shapes.uniform(-math.pi, math.pi)
        add_object(shapes, name, size, side.get_pose(station, outward, yaw, speed), side.level)
    # Bins and cabinets, which SemanticKITTI leaves out of its classes.
    for station in side.sample_stations(1):
        bin_size = (shapes.uniform(0.5, 1.5), 0.5, 0, shapes.uniform(0.9, 1.6))
        shapes.add("ignored", BOX, side.get_pose(station, width), bin_size)
    side.add_strip("sidewalk", width, side.level)


def _add_boundary(side: _RoadSide) -> None:
    shapes, district = side.shapes, side.block.district
    if shapes.bernoulli(district.fence):
        free_path = shapes.uniform(0.05, 0.3) if shapes.bernoulli(0.6) else 0
        side.add_strip(
            "fence", 0.08, shapes.uniform(*district.fence_height), free_path, gap_probability=0.15
        )
    if shapes.bernoulli(district.hedge):
        height, station = shapes.uniform(0.8, 2.6), side.start + 1.5
        while station < side.block.end - 1.5:
            if shapes.bernoulli(0.8):
                top = height * shapes.uniform(0.8, 1.2)
                size = (shapes.uniform(2.5, 4), shapes.uniform(1.2, 2.2), -0.5 * top, top)
                shapes.add("vegetation", ELLIPSOID, side.get_pose(station, 0.8), size, 0.25)
            station += 1.8


def _add_plots(side: _RoadSide) -> None:
    shapes, district = side.shapes, side.block.district
    setback, station = shapes.uniform(*district.setback), side.start
    while (remaining_length := side.block.end - station) > 5:
        length, depth = (
            min(shapes.uniform(*district.frontage), remaining_length),
            shapes.uniform(8, 14),
        )
        if shapes.bernoulli(district.built):
            outward = setback + shapes.uniform(0, 2) + depth / 2
            road_pose = side.get_pose(station + length / 2, outward, shapes.rng.normal(0, 0.03))
            shapes.add("building", BOX, road_pose, (length, depth, 0, shapes.uniform(4, 14)), 0.01)
        station += length + shapes.uniform(0, 1 + setback)
    for station in side.sample_stations(district.trees, margin=2):
        _add_plant(side, station, 1 + 24 * shapes.rng.random() ** 1.5)
    # Distant woods close the horizon.
    for station in side.sample_stations(10):
        size = (shapes.uniform(10, 25), shapes.uniform(8, 15), -5, shapes.uniform(5, 14))
        shapes.add(
            "vegetation", ELLIPSOID, side.get_pose(station, shapes.uniform(25, 45)), size, 0.6
        )
    if shapes.bernoulli(district.paved):
        label = "other-ground" if shapes.bernoulli(0.6) else "sidewalk"
        side.add_strip(label, setback + 2, side.level)
        return
    for station in side.sample_stations(10, margin=8):
        width, height = shapes.uniform(4, 14), shapes.uniform(0.2, 0.9)
        road_pose = side.get_pose(station, width / 2 + shapes.uniform(0.5, 10))
        shapes.add(
            "terrain", ELLIPSOID, road_pose, (16, width, -1.5 * height, height), GRASS_FREE_PATH
        )
    side.add_strip("terrain", 8, side.level + shapes.uniform(-0.03, 0.1), GRASS_FREE_PATH)


def _add_plant(side: _RoadSide, station: float, outward: float) -> None:
    shapes, road_pose = side.shapes, side.get_pose(station, outward)
    if shapes.bernoulli(0.5):
        thickness, crown = shapes.uniform(0.2, 0.7), shapes.uniform(1.8, 3.5)
        shapes.add("trunk", CYLINDER, road_pose, (thickness, thickness, 0, crown + 1))
        span = shapes.uniform(3, 8)
        shapes.add("vegetation", ELLIPSOID, road_pose, (span, span, crown, crown + span), 0.6)
        return
    for _ in range(3):
        span, top = min(shapes.uniform(1.5, 5), 2 * outward), shapes.uniform(0.8, 4)
        road_pose = side.get_pose(station + shapes.uniform(-2, 2), outward + shapes.uniform(0, 2))
        shapes.add("vegetation", ELLIPSOID, road_pose, (span, span, -0.4 * top, top), 0.45)
