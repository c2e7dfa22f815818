"""Tiny simulated scans, in SemanticKITTI's layout, and learners that train in milliseconds."""

import numpy as np

from dal3d.data import Sensor
from dal3d.learners import make_learner

SENSOR = Sensor("toy", 16, 3.0, -25.0)
WIDTH = 64
ROAD, BUILDING, CAR = 40, 50, 10
TINY = {"sensor": SENSOR, "width": WIDTH, "crop": None, "steps": 2, "batch_size": 2}


def make_tiny_learner(name="salsanext", preset=None, **settings):
    overrides = {"channels": 2} if name == "salsanext" else {}
    return make_learner(name, preset, **TINY | overrides | settings)


def simulate_scan(rng):
    """Draw a road, a circular wall and a car from `rng`, with a return in 90% of the pixels."""
    row, column = np.mgrid[: SENSOR.beams, :WIDTH] + 0.5
    pitch = np.radians(SENSOR.fov_up - row / SENSOR.beams * (SENSOR.fov_up - SENSOR.fov_down))
    yaw = np.pi * (1 - 2 * column / WIDTH)
    ground = np.where(pitch < 0, -1.7 / np.sin(pitch), np.inf)
    wall = rng.uniform(9, 14) / np.cos(pitch)
    near_car = ((column - rng.integers(WIDTH)) % WIDTH < 12) & (row > 3)
    car = np.where(near_car, 5 / np.cos(pitch), np.inf)
    hit = np.argmin([ground, wall, car], axis=0)
    ray = np.stack([np.cos(pitch) * np.cos(yaw), np.cos(pitch) * np.sin(yaw), np.sin(pitch)], -1)
    intensity = np.choose(hit, [0.2, 0.5, 0.8]) + rng.uniform(-0.1, 0.1, hit.shape)
    points = np.dstack([ray * np.choose(hit, [ground, wall, car])[..., None], intensity])
    labels = np.choose(hit, [ROAD, BUILDING, CAR | 1 << 16])
    returned = rng.random(hit.shape) > 0.1
    return points[returned].astype("<f4"), labels[returned].astype("<u4")


def write_drive(root, drive, frame_count, labelled=True):
    rng = np.random.default_rng(int(drive))
    directory = root / "sequences" / drive
    for name in ("velodyne", "labels"):
        (directory / name).mkdir(parents=True)
    for frame in range(frame_count):
        points, labels = simulate_scan(rng)
        points.tofile(directory / "velodyne" / f"{frame:06}.bin")
        if labelled:
            labels.tofile(directory / "labels" / f"{frame:06}.label")
    return directory
