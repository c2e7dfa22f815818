"""Simulated predictions: three parked cars, seen from a sensor that drives along x."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from dal3d.data import Frame

CARS = [(20.0, 4.0), (35.0, -5.0), (50.0, 9.0)]


@dataclass(frozen=True, kw_only=True)
class PosedFrame(Frame):
    seconds: float
    x: float
    yaw: float = 0.0

    @property
    def time(self):
        return self.seconds

    @property
    def pose(self):
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        rows = [[cos, -sin, 0, self.x], [sin, cos, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
        return torch.tensor(rows, dtype=torch.float64)


def make_frame(frame_id, seconds=0.0, x=0.0, yaw=0.0):
    drive = frame_id.rpartition("/")[0]
    return PosedFrame(frame_id, drive, Path("absent.bin"), seconds=seconds, x=x, yaw=yaw)


def make_rows(frame_count=21):
    """Return each frame's rows [x, y, z, length, width, height, yaw, class, score]."""
    return [
        [[x - 0.5 * index, y, -1, 4, 1.8, 1.5, 0, "Car", 0.95] for x, y in CARS]
        for index in range(frame_count)
    ]


def write_rows(directory, frames, name_format="{:06}"):
    directory.mkdir(parents=True, exist_ok=True)
    for index, rows in enumerate(frames):
        text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
        (directory / f"{name_format.format(index)}.txt").write_text(text)
    return directory
