"""Link a detector's boxes into tracks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from dal3d.data import Boxes, Frame
from dal3d.data.scan import Array
from dal3d.scoring.predictions.boxes import PredictedBoxes
from dal3d.scoring.predictions.timeline import Timeline, infer_times
from dal3d.scoring.results.frame_metadata import FrameMetadata


def link_predictions(
    predictions: PredictedBoxes, timeline: Timeline, is_confident: Array
) -> tuple[Array, Array]:
    """Return each box's predecessor in its track [K] or -1, and its position [K, 2].

    `predictions` is in the order of `timeline`. Positions are in the world where there are poses.
    The boxes of `is_confident` [K] are matched first.
    """
    from dal3d.scoring.predictions import tracking  # Imports numba.

    rows = predictions.box_rows
    is_world = timeline.has_pose | (predictions.coordinates == "world")
    boxes = predictions.values[:, [0, 1, 6, 3]].astype(np.float64, order="C")
    if predictions.coordinates != "world" and (poses := timeline.poses) is not None:
        for axis in range(2):
            terms = (poses[rows, axis, index] * predictions.values[:, index] for index in range(3))
            boxes[:, axis] = sum(terms, poses[rows, axis, 3])
        boxes[:, 2] += np.arctan2(poses[:, 1, 0], poses[:, 0, 0])[rows]
    velocities = predictions.velocities
    if velocities is None or not velocities.any():
        velocities = np.empty((0, 2), np.float32)
    previous = tracking.link_boxes(
        predictions.offsets,
        timeline.times,
        timeline.is_first,
        is_world,
        boxes,
        velocities,
        predictions.classes,
        is_confident,
        tracking.sort_within_frames(predictions.offsets, boxes[:, 0]),
        int(np.diff(predictions.offsets).max(initial=1)),
    )
    return previous, boxes[:, :2]


def assign_tracks(frames: Sequence[Frame], boxes: Sequence[Boxes]) -> list[Boxes]:
    """Return `boxes`, those of each of a clip's `frames`, with `tracks` that link them in time."""
    names = [name for frame_boxes in boxes for name in frame_boxes.names]
    class_names, classes = np.unique(np.array(names, str), return_inverse=True)
    predictions = PredictedBoxes(
        ids=[frame.id for frame in frames],
        offsets=np.cumsum([0, *map(len, boxes)]),
        values=torch.cat([frame_boxes.values for frame_boxes in boxes]).numpy(force=True),
        confidences=np.ones(len(names), np.float32),
        classes=classes.astype(np.int32),
        class_names=tuple(class_names.tolist()),
        coordinates="lidar",
        drives=[""] * len(frames),
    )
    metadata = FrameMetadata.from_frames(frames, skip=True)
    times, _ = infer_times(predictions, metadata.times, None)
    poses = None if metadata.poses is None else metadata.poses.numpy()
    timeline = Timeline.from_frames(predictions.drives, times, poses)
    ordered = predictions.take(timeline.order)
    previous, _ = link_predictions(ordered, timeline, np.ones(len(names), bool))
    tracks = np.arange(len(names))
    for index in np.flatnonzero(previous >= 0):  # A predecessor has the lower index.
        tracks[index] = tracks[previous[index]]
    tracks_by_row = dict(zip(timeline.order, np.split(tracks, ordered.offsets[1:-1]), strict=True))
    return [
        replace(frame_boxes, tracks=torch.from_numpy(tracks_by_row[row]))
        for row, frame_boxes in enumerate(boxes)
    ]
