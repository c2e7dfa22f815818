"""One simulated drive: its world, and the scan at any tick (sensor revolution)."""

import math
from dataclasses import dataclass

import numpy as np

from dal3d.data.boxes import Boxes
from dal3d.data.calibration import make_rotation
from dal3d.data.scan import Array
from dal3d.data.simulation.camera import select_visible_boxes
from dal3d.data.simulation.object_models import BOX_NAMES
from dal3d.data.simulation.ray_casting import MAX_RANGE, cast_rays, measure_returns
from dal3d.data.simulation.route import LANE_OFFSET, VIEW_DISTANCE, Route
from dal3d.data.simulation.scenery import GRASS_FREE_PATH, add_scenery
from dal3d.data.simulation.shapes import BOX, RoadPose, ShapeBuilder
from dal3d.data.simulation.traffic import add_convoy, add_traffic

# The HDL-64E's two banks of lasers, from the top, as measured in a KITTI scan.
ELEVATIONS = np.radians(np.r_[np.linspace(2.7, -7.7, 32), np.linspace(-8.2, -23.7, 32)])
SENSOR_HEIGHT = 1.73
_LABELLED_RANGE = 50.0  # as in SemanticKITTI
_MAX_MOTION_SECONDS = 20.0  # Around the passing time; beyond it, an object is out of range.
_FOLLOWING_SECONDS = 1.5
_TILT_AMPLITUDE = math.radians(0.5)
# Each beam's receiver has its own gain. It is the same sensor in every drive.
_BEAM_GAINS = np.random.default_rng(0).normal(1, 0.1, len(ELEVATIONS))


@dataclass(frozen=True, eq=False)
class SimulatedScan:
    """points: float32 [N, 4]. labels: uint32 [N], instance << 16 | raw class id."""

    points: Array
    labels: Array
    boxes: Boxes


class SimulatedDrive:
    """A drive whose scans depend only on `seed`, `index`, `stopped`, `width` and their tick."""

    def __init__(self, seed: int, index: int, tick_count: int, stopped: float, width: int) -> None:
        self._seed, self.index = seed, index
        self.route = route = Route(self._make_rng(0), tick_count, stopped)
        self._phases = self._make_rng(1).uniform(0, math.tau, (2, 2))
        azimuths = np.arange(width) * math.tau / width
        self._azimuths = np.stack([np.cos(azimuths), np.sin(azimuths)], axis=1)
        # Sampling noise costs more than ray casting, so each scan takes random slices of these.
        rng, size = self._make_rng(6), 2 * width * len(ELEVATIONS)
        self._exponential = rng.standard_exponential(size, np.float32)
        self._normal = rng.standard_normal(size, np.float32)
        self._uniform = rng.random(size, np.float32)
        self._convoy, self._world = self._build_world()
        self._stations = self._world["station"].copy()
        self._world_to_start = np.linalg.inv(self._compute_world_pose(0)[0])
        is_static = np.isnan(self._world["passing_time"])
        self._world["passing_time"][is_static] = np.interp(
            self._stations[is_static], route.stations, route.times
        )

    def compute_pose(self, tick: int) -> Array:
        """Return the transform [4, 4] from the LiDAR frame at `tick` to the one at tick 0."""
        pose: Array = self._world_to_start @ self._compute_world_pose(tick)[0]
        return pose

    def render_scan(self, tick: int) -> SimulatedScan:
        rng, tilt = self._make_rng(5, tick), self._compute_world_pose(tick)[1]
        shapes = self._get_nearby_shapes(tick)
        # Rays are cast in the level frame, where tilting the sensor raises or lowers each column.
        pitch_offsets = (self._azimuths @ tilt[2, :2]).astype(np.float32)
        slopes = np.tan(ELEVATIONS.astype(np.float32) + pitch_offsets[:, None])
        depths = np.full(slopes.shape, MAX_RANGE, np.float32)
        shape_indices = np.full(slopes.shape, -1, np.int32)
        penetrations, range_noise, intensity_noise, drop_samples = (
            samples[rng.integers(slopes.size) :][: slopes.size].reshape(slopes.shape)
            for samples in (self._exponential, self._normal, self._normal, self._uniform)
        )
        occluded_fractions = cast_rays(
            shapes, self._azimuths, slopes, penetrations, depths, shape_indices
        )

        points = np.empty((slopes.size, 4), np.float32)
        point_shapes = np.empty(slopes.size, np.intp)
        rays = (self._azimuths, slopes, depths, shape_indices)
        noise = (range_noise, intensity_noise, drop_samples)
        count = measure_returns(shapes, *rays, *noise, _BEAM_GAINS, tilt.T, points, point_shapes)
        points, point_shapes = points[:count], point_shapes[:count]

        labels = (shapes["label"] | shapes["instance"] << 16).astype(np.uint32).take(point_shapes)
        x, y, z, _ = points.T
        labels[x * x + y * y + z * z > _LABELLED_RANGE**2] = 0
        hit_counts = np.bincount(point_shapes, minlength=len(shapes))
        return SimulatedScan(
            points, labels, _build_boxes(shapes, occluded_fractions, hit_counts, tilt)
        )

    def _make_rng(self, *stream: int) -> np.random.Generator:
        key = (self.index, *stream)
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))

    def _build_world(self) -> tuple[Array, Array]:
        """Return the shapes that move with the sensor, and the others sorted by station."""
        route = self.route
        convoy, traffic = ShapeBuilder(self._make_rng(2)), ShapeBuilder(self._make_rng(3))
        ego_pose = RoadPose(0, -LANE_OFFSET)
        convoy.add(
            "terrain", BOX, ego_pose, (4 * MAX_RANGE, 4 * MAX_RANGE, -9, -0.05), GRASS_FREE_PATH
        )
        convoy.add("ignored", BOX, ego_pose, (4.4, 1.7, 0.2, 0.95), intensity=math.nan)  # ego
        add_convoy(convoy)
        add_traffic(traffic, route)
        tables = [traffic.to_array()]
        for block in route.blocks:
            if block.end > route.stations[route.start_tick] - VIEW_DISTANCE:
                shapes = ShapeBuilder(self._make_rng(4, block.start))
                add_scenery(shapes, block, route.half_width)
                tables.append(shapes.to_array())
        world = np.concatenate(tables)
        convoy_table, world = convoy.to_array(), world[np.argsort(world["station"], kind="stable")]
        # Number the objects in order of appearance, within a label's 16 bits.
        instance_ids: dict[int, int] = {}
        for table in (convoy_table, world):
            table["instance"] = [
                key and instance_ids.setdefault(key, len(instance_ids) % 0xFFFF + 1)
                for key in table["instance"].tolist()
            ]
        return convoy_table, world

    def _compute_world_pose(self, tick: int) -> tuple[Array, Array]:
        """Return the pose [4, 4] at `tick`, and the rotation [3, 3] from LiDAR to level frame."""
        station = self.route.stations[self.route.start_tick + tick]
        position, heading = self.route.locate(station, np.array(-LANE_OFFSET))
        # The tilt is a function of the station, so that it is constant during a stop.
        waves = np.sin(station / np.array([[17, 3.1], [23, 4.3]]) + self._phases)
        pitch, roll = _TILT_AMPLITUDE * waves.sum(1)
        tilt = make_rotation(pitch, 2, 0) @ make_rotation(roll, 1, 2)
        pose = np.eye(4)
        pose[:3, :3] = make_rotation(float(heading), 0, 1) @ tilt
        pose[:3, 3] = position.real, position.imag, SENSOR_HEIGHT
        return pose, tilt

    def _get_nearby_shapes(self, tick: int) -> Array:
        """Return the shapes in range at `tick`, in the sensor's level frame, outlines last."""
        route, route_tick = self.route, self.route.start_tick + tick
        station = route.stations[route_tick]
        low, high = self._stations.searchsorted([station - VIEW_DISTANCE, station + VIEW_DISTANCE])
        shapes = np.concatenate([self._convoy, self._world[low:high]])
        convoy, world = np.split(shapes, [len(self._convoy)])
        gap = _FOLLOWING_SECONDS * route.speeds[route_tick]
        convoy["station"] += station + gap * np.sign(convoy["station"])
        elapsed = (route.times[route_tick] - world["passing_time"]).clip(
            -_MAX_MOTION_SECONDS, _MAX_MOTION_SECONDS
        )
        world["station"] += world["speed"] * elapsed

        origin, ego_heading = route.locate(station, np.array(-LANE_OFFSET))
        position, heading = route.locate(shapes["station"], shapes["offset"])
        shapes["heading"] = heading = heading + shapes["yaw"] - ego_heading
        position = (position - origin) * np.exp(-1j * ego_heading)
        position += shapes["shift"] * np.exp(1j * heading)
        shapes["x"], shapes["y"] = position.real, position.imag
        shapes["bottom"] -= SENSOR_HEIGHT
        shapes["top"] -= SENSOR_HEIGHT
        is_in_range = abs(position) - np.hypot(shapes["length"], shapes["width"]) / 2 < MAX_RANGE
        is_outline = shapes["model"] >= 0
        order = np.r_[
            np.flatnonzero(is_in_range & ~is_outline), np.flatnonzero(is_in_range & is_outline)
        ]
        nearby: Array = shapes.take(order)
        return nearby


def _build_boxes(shapes: Array, occluded_fractions: Array, hit_counts: Array, tilt: Array) -> Boxes:
    is_outline = shapes["model"] >= 0
    outlines = shapes[is_outline]
    centres = np.stack(
        [outlines["x"], outlines["y"], (outlines["bottom"] + outlines["top"]) / 2], axis=1
    )
    yaws = np.angle(np.exp(1j * outlines["heading"]))
    values = np.c_[
        centres @ tilt,
        outlines["length"],
        outlines["width"],
        outlines["top"] - outlines["bottom"],
        yaws,
    ]
    point_counts = np.bincount(shapes["instance"], hit_counts)[outlines["instance"]]
    names = [str(BOX_NAMES[model]) for model in outlines["model"]]
    return select_visible_boxes(values, names, occluded_fractions[is_outline], point_counts)
