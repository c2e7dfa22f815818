"""The world positions of columns, for detecting the same place in neighbouring scans."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from dal3d.scoring import Scores
from dal3d.selection.numerics import FloatArray, to_float_array

# Relative to a column's side. Below 1, so that adjacent columns of one scan are distinct places.
_RADIUS = 0.99

type Place = tuple[str, float, float, float]  # A drive, and a column's centre in its coordinates.


class PlaceIndex:
    """A spatial hash of the places of columns with sides of `size` metres."""

    def __init__(self, size: float) -> None:
        self._radius = _RADIUS * size
        self._buckets: dict[tuple[str, float, float], list[tuple[float, float, float]]] = {}

    def add(self, places: Iterable[Place | None]) -> None:
        """Insert each of `places` into every bucket within the radius, so a query reads one."""
        radius, width = self._radius, 2 * self._radius
        for drive, x, y, z in filter(None, places):
            first_x, first_y, centre = (x - radius) // width, (y - radius) // width, (x, y, z)
            for key in itertools.product([drive], (first_x, first_x + 1), (first_y, first_y + 1)):
                self._buckets.setdefault(key, []).append(centre)

    def __contains__(self, place: Place | None) -> bool:
        if place is None:
            return False
        centre, width = place[1:], 2 * self._radius
        bucket = self._buckets.get((place[0], place[1] // width, place[2] // width), ())
        return any(math.dist(centre, other) < self._radius for other in bucket)


class PlaceTable:
    """The place of each row of the region `scores`, computed on demand."""

    def __init__(self, scores: Scores) -> None:
        regions, frames = scores.regions, scores.get_frame_scores()
        assert regions is not None
        self._cells, self._frame_indices = regions.cells.numpy(), regions.frame_indices.numpy()
        self._drives = frames.drives or [""] * len(frames)
        # For each frame, the affine map from a cell's (ix, iy, 1) to its centre in the world.
        self._transforms: list[list[float] | None] = [None] * len(frames)
        if frames.poses is not None and (size := regions.size) is not None:
            to_centre = np.array([[size, 0, size / 2], [0, size, size / 2], [0, 0, 0], [0, 0, 1]])
            matrices: FloatArray = to_float_array(frames.poses)[:, :3] @ to_centre
            self._transforms = [
                values if math.isfinite(sum(values)) else None
                for values in matrices.reshape(-1, 9).tolist()
            ]

    def get_place(self, row: int) -> Place | None:
        """Return the place of `row`; None if its frame has no pose, or it is no column."""
        frame_index = self._frame_indices[row]
        if (m := self._transforms[frame_index]) is None:
            return None
        x, y = self._cells[row].tolist()
        return (
            self._drives[frame_index],
            m[0] * x + m[1] * y + m[2],
            m[3] * x + m[4] * y + m[5],
            m[6] * x + m[7] * y + m[8],
        )
