"""The oracle: the source of labels, which is ground truth in a study and human in a campaign."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dal3d import ops
from dal3d.data import Annotation, Frame
from dal3d.data.frame_sequence import FrameSequence, as_frame_sequence
from dal3d.data.region import Region, compute_region_mask
from dal3d.loop.sparse_labels import attach_sparse_labels
from dal3d.loop.units import group_by_frame, parse_region

type FrameState = Literal["pool", "sent", "labelled", "rejected"]

SEGMENT_SIZE = 2.0  # The side in metres of the columns on which a whole frame's segments count.


@dataclass(frozen=True)
class LabelStatus:
    """The annotation status of one frame or region.

    state: "labelled"; "rejected", which is never picked again; or "pool", to release it.
    boxes: the annotation cost; see `count_boxes`.
    version: any string that changes with the labels, such as a checksum. A new one retrains.
    points: the number of points with a label, even of the ignored class 0; None if unknown.
    segments: the number of (column, class) pairs of the other classes; None if unknown.
    """

    state: FrameState = "labelled"
    boxes: int = 0
    version: str = ""
    points: int | None = field(default=None, compare=False)
    segments: int | None = field(default=None, compare=False)


class Oracle(Protocol):
    """The interface that `Loop` gets labels through. Users may implement it.

    The ids are those of frames, and also of regions if the query has a `region_size`.
    """

    def answers(self, sent: Sequence[str]) -> Mapping[str, LabelStatus]:
        """Return the status of each finished unit among the ids `sent`. The rest stay sent."""
        ...

    def labelled(self, ids: Sequence[str]) -> Sequence[Frame]:
        """Return the labelled or held-out frames `ids`, in a sequence that has `class_names`.

        The regions of one frame give that frame once, in the order of `group_by_frame`, with
        `point_labels` of -1 for the points that nobody labelled.
        """
        ...


class GroundTruthOracle:
    """An oracle that answers immediately, from the labels of `frames`."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        self.frames = as_frame_sequence(frames)
        self._statuses: dict[str, LabelStatus] = {}

    def answers(self, sent: Sequence[str]) -> dict[str, LabelStatus]:
        new_ids = [i for i in sent if i not in self._statuses]
        for frame in self.frames.subset(i for i in new_ids if not parse_region(i)):
            self._statuses[frame.id] = _read_frame_status(frame)
        for frame_id, regions in group_by_frame(filter(parse_region, new_ids)).items():
            counts = count_region_classes(self.frames[frame_id], regions)
            costs = zip(counts.sum(1).tolist(), (counts[:, 1:] > 0).sum(1).tolist(), strict=True)
            for region, (point_count, segment_count) in zip(regions, costs, strict=True):
                self._statuses[region.id] = LabelStatus(points=point_count, segments=segment_count)
        return {unit_id: self._statuses[unit_id] for unit_id in sent}

    def labelled(self, ids: Sequence[str]) -> FrameSequence:
        groups = group_by_frame(ids)
        frames = [
            attach_sparse_labels(frame, _read_region_labels(frame, regions)) if regions else frame
            for frame, regions in zip(self.frames.subset(groups), groups.values(), strict=True)
        ]
        return FrameSequence(frames, self.frames.class_names)


def _read_frame_status(frame: Frame) -> LabelStatus:
    if frame.label is not None:
        return LabelStatus(boxes=1)
    boxes, labels = frame.boxes, frame.point_labels
    if labels is None:
        return LabelStatus(boxes=len(boxes or ()))
    count = count_instances(labels, frame.point_instances) if boxes is None else len(boxes)
    segment_count = np.count_nonzero(_count_column_classes(frame, labels, SEGMENT_SIZE)[1][:, 1:])
    return LabelStatus(boxes=count, points=int((labels >= 0).sum()), segments=int(segment_count))


def _read_region_labels(frame: Frame, regions: list[Region]) -> Annotation:
    annotation = Annotation.from_point_labels(_get_point_labels(frame), frame.point_instances)
    return annotation.restrict(compute_region_mask(regions, frame.points))


def _get_point_labels(frame: Frame) -> Tensor:
    if (labels := frame.point_labels) is None:
        raise ValueError(f"frame {frame.id} has no point labels, which region_size requires")
    return labels


def count_region_classes(frame: Frame, regions: Sequence[Region]) -> NDArray[np.int64]:
    """Count the labelled points of each class in the columns `regions` of `frame`, as [R, C]."""
    labels = _get_point_labels(frame)
    counts = np.zeros((len(regions), labels.numpy().max(initial=0) + 1), np.int64)
    for size in {region.size for region in regions}:
        cells, column_counts = _count_column_classes(frame, labels, size)
        rows = {tuple(cell): row for row, cell in enumerate(cells.tolist())}
        for index, region in enumerate(regions):
            if region.size == size and region.cell in rows:
                counts[index] = column_counts[rows[region.cell]]
    return counts


def _count_column_classes(
    frame: Frame, point_labels: Tensor, size: float | None
) -> tuple[Tensor, NDArray[np.int64]]:
    """Return the cells [K, 2] of the columns of `frame`, and their `point_labels` counts [K, C]."""
    points, labels = frame.points, point_labels.numpy()
    if len(labels) != len(points):
        raise ValueError(f"{frame.scan_ref} has {len(points)} points but {len(labels)} labels")
    columns, class_count = ops.find_regions(points, size), int(labels.max(initial=0)) + 1
    rows = columns.index.numpy().astype(np.int64)
    keys = (rows * class_count + labels)[(rows >= 0) & (labels >= 0)]
    counts = np.bincount(keys, minlength=len(columns.cell) * class_count)
    return columns.cell, counts.reshape(-1, class_count)


def count_boxes(frame: Frame) -> int:
    """Return the annotation cost of `frame`: its boxes, its instances, or 1 for a class label."""
    if frame.label is not None:
        return 1
    if (boxes := frame.boxes) is not None:
        return len(boxes)
    return count_instances(frame.point_labels, frame.point_instances)


def count_instances(labels: Tensor | None, instances: Tensor | None) -> int:
    """Return the number of objects in the point `labels` and `instances`, both int64 [N]."""
    if labels is None or instances is None:
        return 0
    is_object = (instances > 0) & (labels > 0)
    return len((labels[is_object] << 32 | instances[is_object]).unique())
