"""A detector's boxes for many frames, stored by column."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from dal3d.data import Boxes, Frame
from dal3d.data.scan import Array

# From a KITTI camera's axes (right, down, forward) to forward, left, up.
CAMERA_TO_FORWARD_AXES = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])
WEAK_FRACTION = 0.2  # Of `min_confidence`; scoring ignores the boxes below it.
_FILE_SUFFIX = re.compile(r"(\.[A-Za-z]{3})+$")


@dataclass(frozen=True, eq=False, repr=False)
class PredictedBoxes:
    """The K boxes that a detector predicted in N frames. A frame may have none.

    Attributes:
        ids: The frames, each drive's in their order.
        offsets: int64 [N + 1]; frame i has the boxes from `offsets[i]` to `offsets[i + 1]`.
        values: float [K, 7]: x, y, z of the centre, length, width, height, yaw.
        confidences: float32 [K], from 0 to 1.
        classes: int32 [K], indices into `class_names`.
        class_names: The classes, as the files spell them.
        coordinates: The origin of `values`. "camera" is KITTI's camera, with the axes renamed to
            forward, left and up; "world" is the coordinate frame of the poses.
        drives: Each frame's sequence; "" if unknown.
        tracks: int64 [K], a tracker's ids, or None.
        velocities: float32 [K, 2], in m/s along x and y of the world, or None.
        sequences: The drives that have one file each, in which a frame without boxes has no line.
    """

    ids: list[str]
    offsets: Array
    values: Array
    confidences: Array
    classes: Array
    class_names: tuple[str, ...]
    coordinates: Literal["lidar", "camera", "world"]
    drives: list[str]
    tracks: Array | None = None
    velocities: Array | None = None
    sequences: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"PredictedBoxes({len(self)} frames, {len(self.values)} boxes)"

    def __contains__(self, frame_id: object) -> bool:
        return frame_id in self._row_by_id

    @property
    def box_rows(self) -> Array:
        """int64 [K]: the index of each box's frame."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def take(self, rows: Sequence[int] | Array) -> Self:
        """Return the frames at the indices `rows`; index -1 gives a frame without boxes."""
        rows = np.asarray(rows, np.int64)
        if np.array_equal(rows, np.arange(len(self))):
            return self
        counts = np.append(np.diff(self.offsets), 0)[rows]
        offsets = np.append(0, counts.cumsum())
        indices = np.arange(offsets[-1]) + np.repeat(self.offsets[rows] - offsets[:-1], counts)
        row_list = rows.tolist()
        ids, drives = [*self.ids, ""], [*self.drives, ""]
        return replace(
            self._take_boxes(indices, offsets),
            ids=[ids[row] for row in row_list],
            drives=[drives[row] for row in row_list],
        )

    def filter_boxes(self, is_kept: Array) -> Self:
        """Return the same frames with only the boxes of the mask `is_kept` [K]."""
        if is_kept.all():
            return self
        return self._take_boxes(is_kept, np.append(0, is_kept.cumsum())[self.offsets])

    def rename_classes(self, class_names: Sequence[str]) -> Self:
        """Return the boxes of `class_names`, indexed by them. Case is ignored."""
        index_by_name = {name.casefold(): index for index, name in enumerate(class_names)}
        indices = [index_by_name.get(name.casefold(), -1) for name in self.class_names]
        classes = np.array(indices, np.int32)[self.classes]
        renamed = replace(self, classes=classes, class_names=tuple(class_names))
        return renamed.filter_boxes(classes >= 0)

    def match(self, frame_ids: Iterable[str]) -> Self:
        """Return the predictions for `frame_ids`, under those ids and in that order.

        A prediction belongs to the frame with its id, or else to the only frame whose id has
        further directories or a file suffix. Frames without a prediction are omitted, except in a
        tracking file's sequence, where a frame without lines has no boxes.

        Raises:
            ValueError: No frame matches, or a prediction matches several frames.
        """
        frame_ids = list(frame_ids)
        exact_ids = self._row_by_id.keys() & set(frame_ids)
        row_by_frame = {}
        for frame_id in frame_ids:
            if frame_id in exact_ids:
                row_by_frame[frame_id] = self._row_by_id[frame_id]
                continue
            for name in _list_aliases(frame_id):
                if name in self._row_by_id and name not in exact_ids:
                    row_by_frame[frame_id] = self._row_by_id[name]
                    break
            else:
                if frame_id.rpartition("/")[0] in self.sequences:
                    row_by_frame[frame_id] = -1
        rows = list(row_by_frame.values())
        if max(rows, default=-1) < 0:
            raise ValueError(
                f"no prediction belongs to the {len(frame_ids):,} frames: the predictions have "
                f"ids like {self.ids[:1]}, and the frames like {frame_ids[:1]}; name each "
                "prediction file after its frame's id"
            )
        row, count = Counter(row for row in rows if row >= 0).most_common(1)[0]
        if count > 1:
            first, second, *_ = (name for name, other in row_by_frame.items() if other == row)
            raise ValueError(
                f"the prediction {self.ids[row]!r} matches {count} frames, such as {first!r} and "
                f"{second!r}; put each drive's files in a directory named after the drive"
            )
        matched = self.take(rows)
        drives = [
            drive if row >= 0 else frame_id.rpartition("/")[0]
            for (frame_id, row), drive in zip(row_by_frame.items(), matched.drives, strict=True)
        ]
        return replace(matched, ids=list(row_by_frame), drives=drives)

    def get_boxes(self, frame: Frame, min_confidence: float = 0.0) -> Boxes:
        """Return the boxes of `frame` that reach `min_confidence`, in its LiDAR coordinates.

        `frame.id` must be in `ids`; see `match`. `Boxes.scores` holds the confidences.
        """
        row = self._row_by_id[frame.id]
        indices = np.arange(self.offsets[row], self.offsets[row + 1])
        indices = indices[self.confidences[indices] >= np.float32(min_confidence)]
        return Boxes.from_arrays(
            transform_boxes(self.values[indices], self._get_transform_to_lidar(frame)),
            tuple(self.class_names[index] for index in self.classes[indices]),
            scores=self.confidences[indices],
            tracks=None if self.tracks is None else self.tracks[indices],
        )

    def _take_boxes(self, selection: Array, offsets: Array) -> Self:
        return replace(
            self,
            offsets=offsets,
            values=self.values[selection],
            confidences=self.confidences[selection],
            classes=self.classes[selection],
            tracks=None if self.tracks is None else self.tracks[selection],
            velocities=None if self.velocities is None else self.velocities[selection],
        )

    def _get_transform_to_lidar(self, frame: Frame) -> Array:
        if self.coordinates == "lidar":
            return np.eye(4)
        if self.coordinates == "world":
            if (pose := frame.pose) is not None:
                return np.linalg.inv(pose.numpy())
        elif (calibration := frame.calibration) is not None:
            return np.linalg.inv(CAMERA_TO_FORWARD_AXES @ calibration.lidar_to_camera.numpy())
        requirement = "pose" if self.coordinates == "world" else "calibration"
        raise ValueError(
            f"the predictions are in {self.coordinates} coordinates, but frame {frame.id!r} has no "
            f"{requirement}; add it, or write 'x y z length width height yaw class score' in "
            "LiDAR coordinates"
        )

    @cached_property
    def _row_by_id(self) -> dict[str, int]:
        return dict(zip(self.ids, range(len(self)), strict=True))


def _list_aliases(frame_id: str) -> Iterator[str]:
    """Yield `frame_id` with ever fewer leading directories, with and without its file suffix."""
    while frame_id:
        yield frame_id
        yield _FILE_SUFFIX.sub("", frame_id)
        frame_id = frame_id.partition("/")[2]


def transform_boxes(values: Array, transform: Array) -> Array:
    """Apply the rigid `transform`, [4, 4] or [K, 4, 4], to the boxes `values` [K, 7]; float64."""
    result = values.astype(np.float64)
    yaw = result[:, 6]
    heading = np.einsum("...ij,j...->i...", transform[..., :2, :2], [np.cos(yaw), np.sin(yaw)])
    result[:, 6] = np.arctan2(heading[1], heading[0])
    result[:, :3] = np.einsum("...ij,...j->...i", transform[..., :3, :3], result[:, :3])
    result[:, :3] += transform[..., :3, 3]
    return result
