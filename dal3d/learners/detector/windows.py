"""The detector's training examples: square windows of randomly transformed scans."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dal3d import ops
from dal3d.data import Frame
from dal3d.data.scan import Array
from dal3d.learners.datasets import BatchDataset, BatchOptions
from dal3d.learners.detector.geometry import compute_view_distance
from dal3d.learners.detector.region import Region
from dal3d.learners.loading import map_prefetched
from dal3d.learners.transforms.scans import SceneTransform
from dal3d.scoring.pool.collate import move_to_device

_MAX_CACHED_SCANS = 2048  # A downsampled scan is a few hundred kilobytes.
_VIEW_MARGIN = 6.0  # Metres outside the field of view whose points are kept.
_BACKGROUND_WINDOWS = 2  # Random windows per frame, in addition to one per object.
_MAX_REPEATS = 4


class TargetBoxes(NamedTuple):
    boxes: Tensor  # [K, 7]
    classes: Tensor  # [K], from 1.


class TrainingScan(NamedTuple):
    """Downsampled `points` sorted by x, on the training device; the other fields are on the CPU."""

    points: Tensor
    coordinates: Array  # [2, N]: x and y.
    targets: TargetBoxes


class TrainingWindow(NamedTuple):
    """`matrix` [5, 4] maps `points` to the window. `pose` is a row of the network's `poses`."""

    points: Tensor
    matrix: Array
    targets: TargetBoxes
    pose: tuple[float, float, float]


class WindowDataset(BatchDataset):
    """Square windows of `side` metres or, if that is None, each frame's full region.

    A batch holds maps, poses [B, 3], and padded boxes [B, K, 7] and classes [B, K].
    """

    def __init__(
        self,
        frames: Sequence[Frame],
        targets: list[TargetBoxes],
        region: Region,
        side: float | None,
        strength: float,
    ) -> None:
        self._frames, self._targets, self._region = frames, targets, region
        self._side, self._strength = side, strength
        # A frame index and a window's x and y; None is random.
        self._anchors: list[tuple[int, Array | None]] = [(i, None) for i in range(len(frames))]
        if side is not None:
            self._anchors *= _BACKGROUND_WINDOWS
            counts = torch.cat([target.classes for target in targets]).bincount(minlength=1)
            repeats = (counts.max() / counts).sqrt().clamp(max=_MAX_REPEATS).round().tolist()
            for i, (boxes, classes) in enumerate(targets):
                for box, class_index in zip(boxes.numpy(), classes.tolist(), strict=True):
                    self._anchors += [(i, box[:2])] * int(repeats[class_index])

    def __len__(self) -> int:
        return len(self._anchors)

    def iter_batches(self, options: BatchOptions) -> Iterator[tuple[Tensor, ...]]:
        get_scan: Callable[[int], TrainingScan] = functools.lru_cache(_MAX_CACHED_SCANS)(
            lambda index: self._load_scan(index, options.device)
        )

        def sample_windows(job: tuple[int, Sequence[int]]) -> list[TrainingWindow]:
            rng = np.random.default_rng((options.seed, 1, job[0]))
            anchors = (self._anchors[index] for index in job[1])
            return [self._sample_window(get_scan(frame), xy, rng) for frame, xy in anchors]

        jobs = enumerate(options.iter_index_batches(len(self)))
        with closing(map_prefetched(sample_windows, jobs, options.workers)) as batches:
            for windows in batches:
                yield self._encode_windows(windows, options.device)

    def _load_scan(self, index: int, device: torch.device) -> TrainingScan:
        region, (boxes, classes) = self._region, self._targets[index]
        points = region.sensor.normalize(region.load_points(self._frames[index]))
        view_distance = compute_view_distance(points[:, 0], points[:, 1], region.field_of_view)
        inside = (view_distance < _VIEW_MARGIN) & region.compute_inside_mask(points)
        kept = points.numpy().compress(inside.numpy(), 0)
        points = ops.voxel_downsample(kept, region.voxel).points
        points[:, 3].nan_to_num_(0, 0, 0)  # The augmentation matrix would spread NaN to x, y, z.
        # A box without points, such as a fully occluded one, cannot be learnt from the scan.
        box_indices = ops.points_in_boxes(points, boxes)
        visible = box_indices.add(1).bincount(minlength=len(boxes) + 1)[1:] > 0
        ordered = points.numpy().take(points.numpy()[:, 0].argsort(), 0)
        return TrainingScan(
            torch.from_numpy(ordered).to(device, non_blocking=True),
            ordered[:, :2].T.copy(),
            TargetBoxes(boxes[visible], classes[visible]),
        )

    def _sample_window(
        self, scan: TrainingScan, anchor: Array | None, rng: Generator
    ) -> TrainingWindow:
        """Transform `scan` at random, and place a window near `anchor`."""
        (points, coordinates, (boxes, classes)), side = scan, self._side
        transform = SceneTransform.from_uniform(rng.uniform(-1, 1, 4).tolist(), self._strength)
        matrix, values = transform.compute_matrix(), transform.transform_boxes(boxes.numpy())
        corner, overlaps = np.array(self._region.bounds[:2]), np.ones(len(values), bool)
        if side is not None:
            anchor = _sample_anchor(coordinates, rng) if anchor is None else anchor
            radius = 0.75 * side * math.sqrt(2) / transform.scale  # For any shift and rotation.
            limits = np.array([anchor[0] - radius, anchor[0] + radius], np.float32)
            points = points[slice(*coordinates[0].searchsorted(limits).tolist())]
            centre = anchor @ matrix[:2, :2] + rng.uniform(-side / 4, side / 4, 2)
            corner = centre - side / 2
            overlaps = np.abs(values[:, :2] - centre).max(1) < (side + values[:, 3]) / 2
        matrix[4, :2] = -corner
        targets = TargetBoxes(
            torch.from_numpy(values[overlaps]), torch.from_numpy(classes.numpy()[overlaps])
        )
        x, y = corner.tolist()
        return TrainingWindow(points, matrix, targets, (x, y, transform.angle))

    def _encode_windows(
        self, windows: list[TrainingWindow], device: torch.device
    ) -> tuple[Tensor, ...]:
        region, side = self._region, self._side
        scans, arrays, targets, poses = zip(*windows, strict=True)
        dummy = TargetBoxes(torch.zeros(1, 7), torch.zeros(1, dtype=torch.int64))  # K is above 0.
        padded = [pad_sequence([*field], True)[1:] for field in zip(dummy, *targets, strict=True)]
        matrices, *labels = move_to_device(
            [torch.from_numpy(np.stack(arrays)), torch.tensor(poses), *padded], device
        )
        transformed = [m[4].addmm(scan, m[:4]) for scan, m in zip(scans, matrices, strict=True)]
        xmin, ymin, zmin, xmax, ymax, zmax = region.bounds
        bounds = 0, 0, zmin, side or xmax - xmin, side or ymax - ymin, zmax
        return ops.bev_encode(transformed, bounds, region.resolution, region.slices), *labels


def _sample_anchor(coordinates: Array, rng: Generator) -> Array:
    """Sample one of `coordinates` [2, N], uniformly in x: most false positives are distant."""
    if not len(x := coordinates[0]):
        return np.zeros(2)
    return coordinates[:, min(x.searchsorted(np.float32(rng.uniform(x[0], x[-1]))), len(x) - 1)]
