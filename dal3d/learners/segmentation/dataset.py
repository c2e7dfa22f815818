"""The segmenters' training examples: the labelled parts of range images, kept on the device."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dal3d.data import Frame, Sensor
from dal3d.learners.datasets import BatchDataset, BatchOptions
from dal3d.learners.loading import iter_device_batches
from dal3d.learners.segmentation.labelled_image import LabelledImage
from dal3d.learners.transforms import project_scans
from dal3d.learners.transforms.range_images import LABEL, ColumnTable, stack_channels

MAX_TABLE_PIXELS = 1 << 25  # 0.8 GB. Larger training sets are loaded shard by shard.
_MAX_SHARD_EPOCHS = 4
_PROJECTION_BATCH_SIZE = 8
_MAX_SIZE_SAMPLE = 128  # Frames from which the labelled fraction is estimated.


class LabelledScan(NamedTuple):
    """Points [N, 4], their classes [N] (-1: not labelled) and, if needed, instance ids [N]."""

    points: Tensor
    labels: Tensor
    instances: Tensor | None


class Shard:
    """A `table` that holds every labelled pixel of some scans, and draws them at random."""

    def __init__(self, table: ColumnTable, class_weights: Tensor) -> None:
        self.table = table
        self._column_origins = table.column_indices.flatten().nonzero()[:, 0]
        # The label -1 selects the prepended weight. The empty first column has no origin.
        weights = torch.cat([class_weights.new_zeros(1), class_weights]).double()
        indices = table.pixels[1:, :, LABEL].int().add_(1).flatten()
        self._cumulative_weights = weights.index_select(0, indices).cumsum_(0)

    @property
    def total_weight(self) -> float:
        return float(self._cumulative_weights[-1:].sum())

    def draw_pixels(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Draw the scan, row and column of `count` labelled pixels by class weight, stratified."""
        cumulative, device = self._cumulative_weights, generator.device
        strata = torch.arange(1, count + 1, dtype=torch.float64, device=device)
        fractions = (strata - torch.rand(count, generator=generator, device=device)) / count
        indices = torch.searchsorted(cumulative, fractions * cumulative[-1])
        height, width = self.table.pixels.shape[1], self.table.column_indices.shape[1]
        origins = self._column_origins.take(indices // height)
        return origins // width, indices % height, origins % width


class BatchSampler(Protocol):
    def __call__(
        self, shard: Shard, batch_size: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True, kw_only=True)
class RangeImageDataset(BatchDataset, Sequence[Any]):
    """The range images of `frames`, of which only the columns near a label are kept.

    As a sequence, it gives each frame's whole `LabelledImage`.

    margin: the number of columns of context that `sample_batch` reads on each side of a label.
    class_weights: the relative probability of drawing a pixel of each class.
    """

    frames: Sequence[Frame]
    load_scan: Callable[[Frame], LabelledScan]
    sample_batch: BatchSampler
    sensor: Sensor
    width: int
    margin: int
    class_weights: Sequence[float]

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return replace(self, frames=self.frames[index])
        return self._load_cached_image(index).copy()

    @functools.cached_property
    def _load_cached_image(self) -> Callable[[int], LabelledImage]:
        # The closure excludes `self`: a reference cycle would keep the cache after training.
        frames, load_scan, sensor, width = self.frames, self.load_scan, self.sensor, self.width

        @functools.lru_cache(MAX_TABLE_PIXELS // (sensor.beams * width))
        def load_image(index: int) -> LabelledImage:
            points, labels, instances = load_scan(frames[index])
            projection = project_scans([points], sensor, width)
            instances = torch.zeros_like(labels) if instances is None else instances
            objects = (labels.long() << 32 | instances).where((labels > 0) & (instances > 0), 0)
            ids = projection.to_image([labels], -1), projection.to_image([objects])
            return LabelledImage(projection.image[0].numpy(), *(t[0].long().numpy() for t in ids))

        return load_image

    def estimate_labelled_size(self) -> float:
        labels = (frame.point_labels for frame in sample_frames(self.frames, _MAX_SIZE_SAMPLE))
        fractions = [
            np.mean(ids.numpy() >= 0) if ids is not None and len(ids) else 0 for ids in labels
        ]
        return len(self) * float(np.mean(fractions))

    def iter_batches(self, options: BatchOptions) -> Iterator[tuple[Tensor, ...]]:
        generator, rng = options.create_generator(), np.random.default_rng((options.seed, 0))
        while True:
            has_labels = False
            for shard in self.iter_shards(rng.permutation(len(self)).tolist(), options):
                has_labels = True
                scan_count = len(shard.table.column_indices)
                step_count = min(
                    options.step_count * scan_count / len(self),
                    _MAX_SHARD_EPOCHS * scan_count / options.batch_size,
                )
                is_complete = scan_count == len(self)
                for _ in itertools.count() if is_complete else range(math.ceil(step_count)):
                    yield self.sample_batch(shard, options.batch_size, generator)
                del shard  # Frees its memory before the next one is loaded.
            if not has_labels:
                raise ValueError("no pixel of the training frames has a label of the classes")

    def iter_shards(self, order: Sequence[int], options: BatchOptions) -> Iterator[Shard]:
        """Load the frames at the indices `order` into shards, and yield those with labels."""
        weights = torch.tensor(self.class_weights, dtype=torch.float32, device=options.device)
        frames = [self.frames[index] for index in order]
        batches = iter_device_batches(
            self.load_scan, frames, _PROJECTION_BATCH_SIZE, options.device, options.workers
        )
        parts = (self._select_columns(scans) for _, scans in batches)
        while table := self._build_table(parts):
            if (shard := Shard(table, weights)).total_weight:
                yield shard
            del shard, table

    def _select_columns(self, scans: Sequence[LabelledScan]) -> tuple[Tensor, Tensor]:
        """Return the columns [K, H, channels] of `scans` near a label, and their mask [B, W]."""
        points, labels, instances = zip(*scans, strict=True)
        projection = project_scans(points, self.sensor, self.width)
        label_images = projection.to_image(labels, -1)
        instance_images = None if instances[0] is None else projection.to_image(instances)
        # Counts the labelled columns in each circular window, by a prefix sum.
        margin = min(self.margin, self.width // 2)
        totals = (label_images.amax(1) > 0).repeat(1, 3).cumsum(1)
        is_kept = (totals.roll(-margin, 1) > totals.roll(margin + 1, 1)).chunk(3, 1)[1]
        return stack_channels(projection.image, label_images, instance_images)[is_kept], is_kept

    def _build_table(self, parts: Iterator[tuple[Tensor, Tensor]]) -> ColumnTable | None:
        """Fill a table from `parts` of `_select_columns`; return None if they are exhausted."""
        max_count = math.ceil(MAX_TABLE_PIXELS / self.sensor.beams)
        capacity = min(max_count + _PROJECTION_BATCH_SIZE * self.width, len(self) * self.width)
        masks: list[Tensor] = []
        count = 0
        for columns, mask in parts:
            if not masks:  # Preallocated, because concatenation would double the peak memory.
                pixels = columns.new_empty(1 + capacity, *columns.shape[1:])
                pixels[0] = -1
            pixels[1 + count : 1 + count + len(columns)] = columns
            masks.append(mask)
            if (count := count + len(columns)) >= max_count:
                break
        if not masks:
            return None
        is_kept = torch.cat(masks)
        column_indices = is_kept.flatten().cumsum(0).view_as(is_kept) * is_kept
        return ColumnTable(pixels[: 1 + count], column_indices, compute_revolutions(self.sensor))


def compute_revolutions(sensor: Sensor) -> float:
    """Return the azimuth range of `sensor` as a fraction of the full circle."""
    low, high = sensor.azimuth_range or (0, 360)
    return (high - low) / 360


def sample_frames(frames: Sequence[Frame], max_count: int) -> Iterator[Frame]:
    """Yield up to `max_count` of `frames`, evenly spaced."""
    indices = np.linspace(0, len(frames) - 1, min(len(frames), max_count), dtype=int)
    return (frames[index] for index in indices.tolist())
