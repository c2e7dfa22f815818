"""KITTI's calibration files, and rigid transforms."""

import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import torch

from dal3d.data.limits import MAX_TEXT_VALUE
from dal3d.data.scan import Array
from dal3d.data.text_files import parse_numbers, read_text, split_lines

LIDAR_TO_CAMERA_KEYS = ("Tr_velo_to_cam", "Tr_velo_cam", "Tr")


@dataclass(frozen=True, eq=False)
class Calibration:
    """float64 transforms: `lidar_to_camera` [4, 4], rectified, and `camera_to_image` [3, 4]."""

    lidar_to_camera: torch.Tensor
    camera_to_image: torch.Tensor

    @property
    def lidar_to_image(self) -> torch.Tensor:
        """The [3, 4] projection matrix that `frustum_crop` takes."""
        return self.camera_to_image @ self.lidar_to_camera

    def clone(self) -> Self:
        return type(self)(self.lidar_to_camera.clone(), self.camera_to_image.clone())


def to_homogeneous(values: Array) -> Array:
    """Return a [4, 4] matrix from the 9, 12 or 16 row-major `values` of a rigid transform."""
    rows = values.reshape(4 if values.size == 16 else 3, -1)
    matrix = np.eye(4)
    matrix[: len(rows), : rows.shape[1]] = rows
    return matrix


def make_rotation(angle: float, from_axis: int, to_axis: int) -> Array:
    """Return the [3, 3] rotation by `angle` radians from `from_axis` towards `to_axis`."""
    matrix = np.eye(3)
    matrix[from_axis, from_axis] = matrix[to_axis, to_axis] = math.cos(angle)
    matrix[to_axis, from_axis], matrix[from_axis, to_axis] = math.sin(angle), -math.sin(angle)
    return matrix


def make_transforms(rows: Array) -> Array:
    """Return [K, 4, 4] matrices from `rows` [K, 7]: x, y, z, then a quaternion w, x, y, z."""
    if not (np.abs(rows) < MAX_TEXT_VALUE).all():
        raise ValueError(f"expected finite translations and rotations under {MAX_TEXT_VALUE:g}")
    norms = np.linalg.norm(rows[:, 3:], axis=1)
    if (is_invalid := np.abs(norms - 1) > 0.02).any():
        raise ValueError(f"expected unit quaternions, got {rows[is_invalid][0, 3:].tolist()}")
    w, x, y, z = rows[:, 3:].T / norms
    transforms = np.tile(np.eye(4), (len(rows), 1, 1))
    products = [
        [-y * y - z * z, x * y - w * z, x * z + w * y],
        [x * y + w * z, -x * x - z * z, y * z - w * x],
        [x * z - w * y, y * z + w * x, -x * x - y * y],
    ]
    transforms[:, :3, :3] += 2 * np.moveaxis(np.array(products), 2, 0)
    transforms[:, :3, 3] = rows[:, :3]
    return transforms


def compute_yaws(transforms: Array) -> Array:
    """Return the heading [K] of the x axis of each of `transforms` [K, 4, 4], in radians."""
    return np.asarray(np.arctan2(transforms[:, 1, 0], transforms[:, 0, 0]))


def are_rigid(matrices: Array) -> Array:
    """Test each of `matrices` [..., 4, 4] for rigidity, tolerating rounding to two decimals."""
    rotations = matrices[..., :3, :3]
    errors = abs(rotations @ rotations.swapaxes(-1, -2) - np.eye(3)).max(axis=(-1, -2))
    return np.asarray(np.maximum(errors, abs(matrices[..., 3, :] - (0, 0, 0, 1)).max(-1)) < 0.03)


@dataclass(frozen=True)
class CalibrationFile:
    """The `text` of `path`: `key: values` lines, with optional colons and keys in any case."""

    path: Path = field(compare=False)
    text: str

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path, read_text(path))

    @cached_property
    def _lines(self) -> dict[str, list[tuple[int, list[str]]]]:
        lines: dict[str, list[tuple[int, list[str]]]] = {}
        for line, tokens in split_lines(self.text):
            key, *values = " ".join(tokens).replace(":", " ", 1).split() or [""]
            lines.setdefault(key.lower(), []).append((line, values))
        return lines

    def has_key(self, *key_aliases: str) -> bool:
        return any(key.lower() in self._lines for key in key_aliases)

    def parse_values(self, count: int, *key_aliases: str) -> Array:
        """Parse the `count` values under any of `key_aliases`; duplicate lines must agree."""
        entries = [entry for key in key_aliases for entry in self._lines.get(key.lower(), ())]
        if not entries:
            raise ValueError(f"{self.path}: expected a line that starts {' or '.join(key_aliases)}")
        first, *others = (
            parse_numbers(tokens, (count,), self.path, line) for line, tokens in entries
        )
        if any(other != first for other in others):
            lines = " and ".join(str(line) for line, _ in entries)
            raise ValueError(f"{self.path}: lines {lines} disagree on {key_aliases[0]}; keep one")
        return np.array(first)

    def parse_transform(self, count: int, *key_aliases: str) -> Array:
        """Parse a rotation (`count` 9) or a rigid transform (`count` 12) as [4, 4]."""
        matrix = to_homogeneous(self.parse_values(count, *key_aliases))
        if not are_rigid(matrix):
            raise ValueError(f"{self.path}: {key_aliases[0]} is not a rotation matrix")
        return matrix

    def parse_lidar_to_camera(self) -> Array:
        """Parse the rectified [4, 4] transform. Odometry's `Tr` is already rectified."""
        matrix = self.parse_transform(12, *LIDAR_TO_CAMERA_KEYS)
        if self.has_key("Tr") and not self.has_key("R0_rect", "R_rect"):
            return matrix
        return self.parse_transform(9, "R0_rect", "R_rect") @ matrix

    def parse_calibration(self) -> Calibration:
        return Calibration(
            torch.from_numpy(self.parse_lidar_to_camera()),
            torch.from_numpy(self.parse_values(12, "P2").reshape(3, 4)),
        )


# KITTI has a file for each frame, but only a few distinct contents.
_parse_calibration_cached = lru_cache(CalibrationFile.parse_calibration)


def read_calibration(path: str | Path) -> Calibration:
    """Read the left colour camera from the KITTI object, tracking or odometry file at `path`."""
    return _parse_calibration_cached(CalibrationFile.read(Path(path))).clone()
