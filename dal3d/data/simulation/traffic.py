"""Moving vehicles and cyclists."""

import math

import numpy as np

from dal3d.data.simulation.object_models import add_object, sample_object
from dal3d.data.simulation.route import LANE_OFFSET, Route
from dal3d.data.simulation.shapes import RoadPose, ShapeBuilder

# Seconds between spawn trials. A fixed period would alias with evenly spaced scans.
_HEADWAY = (1.8, 3.2)
_CYCLIST_SPEED = 4.0


def add_traffic(shapes: ShapeBuilder, route: Route) -> None:
    """Add cyclists and oncoming vehicles along `route`; one speed prevents collisions."""
    speed, time = shapes.uniform(12, 14), route.times[0]
    while (time := time + shapes.uniform(*_HEADWAY)) < route.times[-1]:
        station = float(np.interp(time, route.times, route.stations))
        district = route.get_block(station).district
        if shapes.bernoulli(district.traffic):
            heavy = district.heavy
            name, size = sample_object(
                shapes, car=71, van=8, truck=8 * heavy, tram=4 * heavy, biker=8
            )
            add_object(shapes, name, size, RoadPose(station, LANE_OFFSET, math.pi, -speed, time))
        if shapes.bernoulli(0.06 * math.sqrt(district.people)):
            name, size = sample_object(shapes, cyclist=1)
            direction = -1 if shapes.bernoulli(0.5) else 1
            offset, yaw = -direction * (route.half_width - 0.3), math.pi * (direction < 0)
            road_pose = RoadPose(
                station + shapes.uniform(0, 20), offset, yaw, direction * _CYCLIST_SPEED, time
            )
            add_object(shapes, name, size, road_pose)


def add_convoy(shapes: ShapeBuilder) -> None:
    """Add optional lead and following vehicles to `shapes`; a station is the gap at rest."""
    for direction in (-1, 1):
        if shapes.bernoulli(0.3):
            name, size = sample_object(shapes, car=71, van=7, truck=3)
            add_object(
                shapes,
                name,
                size,
                RoadPose(direction * (size[0] / 2 + shapes.uniform(5, 9)), -LANE_OFFSET),
            )
