"""Synthetic frames with a car and a post, held in memory, with no calibration."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dal3d.data import Boxes, Frame, Sensor
from dal3d.learners import make_learner

SIZES = {"car": (4.0, 1.8, 1.5), "post": (1.2, 1.2, 2.4)}
TINY = {
    "sensor": Sensor("toy", 16, 90.0, -90.0),
    "bounds": (-12, -10, -3, 12, 10, 1),
    "field_of_view": 360,
    "channels": (8, 16, 16),
    "hidden": 32,
    "proposals": 8,
    "window": 24,
    "steps": 2,
    "batch_size": 4,
    "mixed_precision": False,
}


@dataclass(frozen=True, kw_only=True)
class InMemoryFrame(Frame):
    cloud: torch.Tensor
    objects: Boxes | None

    @property
    def points(self):
        return self.cloud.clone()

    @property
    def boxes(self):
        return self.objects


def make_frame(seed):
    rng = np.random.default_rng(seed)
    parts, boxes = [rng.uniform([-12, -10, -1.8], [12, 10, -1.8], (400, 3))], []
    for side, size in zip(rng.permutation([-1, 1]), SIZES.values(), strict=True):
        centre = side * rng.uniform(4, 8), rng.uniform(-6, 6), size[2] / 2 - 1.7
        yaw = rng.uniform(-0.5, 0.5)
        rotation = [[np.cos(yaw), np.sin(yaw), 0], [-np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]]
        parts.append(rng.uniform(-0.45, 0.45, (300, 3)) * size @ rotation + centre)
        boxes.append([*centre, *size, yaw])
    points = np.concatenate(parts)
    cloud = torch.from_numpy(np.c_[points, rng.random(len(points))]).float()
    objects = Boxes.from_arrays(np.array(boxes), tuple(SIZES))
    return InMemoryFrame(str(seed), "yards", Path(f"{seed}.bin"), cloud=cloud, objects=objects)


def make_tiny_detector(preset=None, **settings):
    return make_learner("bev_detector", preset, **TINY | settings)
