"""Propagation of a person's point labels to the neighbouring scans of a drive."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor

from dal3d import ops
from dal3d.data.annotation import Annotation, LabelOrigin
from dal3d.data.frame import Frame
from dal3d.data.voxel_vote import vote_in_voxels

# Points of one class in adjacent voxels of this size form a segment, which moves as a whole.
_SEGMENT_VOXEL_SIZE = 0.5
_CLASS_SPACING = 1024.0  # In metres along z, so that no voxel holds two classes.
# Rows, columns and field of view of a range image for any sensor: one pixel per degree.
_SPHERE = (180, 360, 90.0, -90.0)
_PROBE_COUNT = 2048
# Further sources add little, so each target takes the nearest up to these limits.
_MAX_SOURCE_COUNT = 64
_MAX_SOURCE_POINTS = 500_000


class _FreeSpaceTest(NamedTuple):
    """Rejects a group of source points if the target's rays pass through `max_share` of them.

    A ray passes through a point if its return is more than `margin` metres behind it.
    """

    margin: float
    max_share: float

    def find_consistent(self, clearance: Tensor, groups: Tensor) -> Tensor:
        """Return whether each of `groups` passes; `clearance` is from `_measure_clearance`."""
        visible = torch.bincount(groups, (clearance > -self.margin).float())
        passed_through = torch.bincount(groups, (clearance > self.margin).float())
        return passed_through <= self.max_share * visible


_MOTION_TEST = _FreeSpaceTest(margin=0.5, max_share=0.1)
# On real drives the share is at most 0.03 with correct poses, and over 0.08 wherever identity or
# inverted poses lowered the precision to under 95%.
_POSE_TEST = _FreeSpaceTest(margin=1.0, max_share=0.06)


class _Source(NamedTuple):
    """The points that a person labelled in one scan."""

    pose: Tensor  # float64 [4, 4]
    points: Tensor  # float32 [M, 3]
    classes: Tensor  # int16 [M]
    segments: Tensor  # int64 [M]
    probes: Tensor  # float32 [P, 3]: a sample of the whole scan, for checking the poses


class LabelPropagator:
    """Transfers the point labels of `sources` to other scans of the same drive, by their poses.

    Only a person's labels are transferred, never pre-labels or propagated labels. A point gets none
    if no source point is close, if the close ones disagree, or if they belong to a moving object.
    A source whose scan does not align with the target's, as with wrong poses, is not used.

    Args:
        sources: Labelled frames, whole or in part. Those without a pose are ignored.
        max_distance: The largest distance between a source's sensor and a target's, in metres.
        max_seconds: The largest interval between them, where both have a time.
    """

    def __init__(
        self, sources: Iterable[Frame], max_distance: float = 10.0, max_seconds: float = 10.0
    ) -> None:
        for name, value in ("max_distance", max_distance), ("max_seconds", max_seconds):
            if not value > 0:
                raise ValueError(f"{name} must be positive, got {value}")
        self.max_distance, self.max_seconds = max_distance, max_seconds
        frames: dict[str, Frame] = {}
        ids, coordinates = defaultdict(list), defaultdict(list)
        for frame in sources:
            if (position := _get_position_and_time(frame)) is not None:
                frames[frame.id] = frame
                ids[frame.drive].append(frame.id)
                coordinates[frame.drive].append(position)
        self._drives = {drive: (ids[drive], np.array(coordinates[drive])) for drive in ids}
        self._load_source = lru_cache(2 * _MAX_SOURCE_COUNT)(lambda i: _load_source(frames[i]))

    def find_sources(self, target: Frame) -> list[str]:
        """Return the ids of the sources that `target`'s labels depend on, nearest first.

        This reads poses and times, and no scan. `target` is never its own source.
        """
        if target.drive not in self._drives or (position := _get_position_and_time(target)) is None:
            return []
        ids, coordinates = self._drives[target.drive]
        offsets = coordinates - position
        distances, intervals = np.linalg.norm(offsets[:, :3], axis=1), abs(offsets[:, 3])
        rows = np.flatnonzero((distances <= self.max_distance) & ~(intervals > self.max_seconds))
        nearest = sorted((distances[row], ids[row]) for row in rows if ids[row] != target.id)
        return [frame_id for _, frame_id in nearest[:_MAX_SOURCE_COUNT]]

    def propagate(self, target: Frame) -> Annotation | None:
        """Return `target`'s propagated labels, or None if no point gets one.

        No label of `target` is read. Pass targets in drive order, so that each source is read once.
        """
        sources = self._load_sources(target)
        if not sources or not len(points := (scan := target.scan).points):
            return None
        from_world = _shift_pose(target.pose, scan.origin).inverse()
        transforms = [(from_world @ source.pose).float() for source in sources]
        source_points, classes = _collect_static_points(sources, transforms, points)
        labels = vote_in_voxels(source_points.numpy(), classes.numpy(), points.numpy())
        if not (is_covered := labels > 0).any():  # Class 0 is ignored, and not worth a label.
            return None
        origins = is_covered * np.uint8(LabelOrigin.PROPAGATED)
        instances = torch.zeros(len(labels), dtype=torch.int32)
        return Annotation(torch.from_numpy(origins), torch.tensor(labels * is_covered), instances)

    def _load_sources(self, target: Frame) -> list[_Source]:
        sources, point_count = [], 0
        for source in filter(None, map(self._load_source, self.find_sources(target))):
            sources.append(source)
            if (point_count := point_count + len(source.points)) >= _MAX_SOURCE_POINTS:
                break
        return sources


def _get_position_and_time(frame: Frame) -> list[float] | None:
    """Return x, y, z and time (NaN if unknown) of `frame`, or None without a finite pose."""
    if (pose := frame.pose) is None or not pose.isfinite().all():
        return None
    time = frame.time
    return [*pose[:3, 3].tolist(), np.nan if time is None else time]


def _shift_pose(pose: Tensor | None, origin: Tensor) -> Tensor:
    """Return the `pose` of points from which `origin` was subtracted."""
    assert pose is not None
    shifted = pose.clone()
    shifted[:3, 3] += pose[:3, :3] @ origin
    return shifted


def _load_source(frame: Frame) -> _Source | None:
    annotation = Annotation.from_frame(frame)
    if annotation is None or annotation.classes is None:
        return None
    scan = frame.scan
    points = scan.points[:, :3]
    if len(points) != len(annotation.classes):
        raise ValueError(
            f"{frame.id} has {len(points):,} points, but {len(annotation.classes):,} labels"
        )
    rows = (annotation.origins == LabelOrigin.PERSON).nonzero()[:, 0]
    rows = rows[_find_returns(points[rows])]
    if not len(rows):
        return None
    labelled, classes = points[rows], annotation.classes[rows]
    probe_rows = torch.randint(len(points), (_PROBE_COUNT,), generator=torch.Generator())
    pose = _shift_pose(frame.pose, scan.origin)
    probes = points[probe_rows].where(_find_returns(points[probe_rows])[:, None], torch.nan)
    return _Source(pose, labelled, classes, _find_segments(labelled, classes), probes)


def _find_returns(points: Tensor) -> Tensor:
    """Return which of `points` [N, 3] are measured; sensors write zeros or NaN for the rest."""
    ranges = _compute_ranges(points)
    return (ranges > 0) & ranges.isfinite()


def _find_segments(points: Tensor, classes: Tensor) -> Tensor:
    """Return each point's connected component among the `points` of its class, int64 [M]."""
    separated = points.clone()
    separated[:, 2] += _CLASS_SPACING * classes.unique(return_inverse=True)[1]
    voxels = ops.voxel_downsample(separated, _SEGMENT_VOXEL_SIZE)
    cells = (voxels.points / _SEGMENT_VOXEL_SIZE).floor().numpy()
    pairs = KDTree(cells, balanced_tree=False).query_pairs(1, p=np.inf, output_type="ndarray")
    graph = coo_array((np.ones(len(pairs), bool), pairs.T), shape=(len(cells),) * 2)
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()[voxels.inverse]


def _collect_static_points(
    sources: Sequence[_Source], transforms: Sequence[Tensor], target_points: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the points of `sources` that agree with the target's scan, and their classes.

    `transforms` take each source to the target's coordinates, in which the points are returned.
    """
    ranges = ops.spherical_projection(target_points, *_SPHERE).image[0].flatten()
    ranges = ranges.where(ranges > 0, torch.nan)
    pairs = list(zip(sources, transforms, strict=True))
    probes = torch.cat([_transform_points(source.probes, matrix) for source, matrix in pairs])
    source_indices = torch.arange(len(sources))
    is_aligned = _POSE_TEST.find_consistent(
        _measure_clearance(probes, ranges), source_indices.repeat_interleave(_PROBE_COUNT)
    )

    points = torch.cat([_transform_points(source.points, matrix) for source, matrix in pairs])
    point_counts = torch.tensor([len(source.points) for source in sources])
    point_sources = source_indices.repeat_interleave(point_counts)
    first_segments = point_counts.cumsum(0) - point_counts
    segments = torch.cat([source.segments for source in sources]) + first_segments[point_sources]
    is_static = _MOTION_TEST.find_consistent(_measure_clearance(points, ranges), segments)
    # A moving object's points stay, as class -1: no point that shares their voxel gets a label.
    classes = torch.cat([source.classes for source in sources]).where(is_static[segments], -1)
    if is_aligned.all():
        return points, classes
    return points[is_aligned[point_sources]], classes[is_aligned[point_sources]]


def _transform_points(points: Tensor, matrix: Tensor) -> Tensor:
    return torch.addmm(matrix[:3, 3], points, matrix[:3, :3].T)


def _measure_clearance(points: Tensor, ranges: Tensor) -> Tensor:
    """Return how far behind each of `points` the target's nearest return is, or NaN for none."""
    pixels = ops.spherical_projection(points, *_SPHERE).pixel
    return ranges.index_select(0, pixels.clamp(min=0)) - _compute_ranges(points)


def _compute_ranges(points: Tensor) -> Tensor:
    # Several times faster than `norm`, which is not vectorised over rows of three.
    x, y, z = points.unbind(1)
    return (x * x).addcmul_(y, y).addcmul_(z, z).sqrt_()
