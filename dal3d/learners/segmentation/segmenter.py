"""The base class of range image segmenters: input, examples, loss and metrics."""

import math
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from dal3d import ops
from dal3d.common.config import validate_choice, validate_ranges
from dal3d.data import Frame, Sensor, SensorMismatchError
from dal3d.data.scan import Array
from dal3d.data.sensor.description import AUTO_SENSOR
from dal3d.learners.base import Loss, get_device, is_overridden
from dal3d.learners.class_mapping import build_class_indices, validate_class_mapping
from dal3d.learners.scan_learner import ScanLearner
from dal3d.learners.segmentation.dataset import (
    LabelledScan,
    RangeImageDataset,
    Shard,
    compute_revolutions,
    sample_frames,
)
from dal3d.learners.segmentation.evaluation import (
    compute_segmentation_metrics,
    correct_prior,
    count_confusions,
    predict_classes,
)
from dal3d.learners.segmentation.labelled_image import LabelledImage
from dal3d.learners.segmentation.losses import compute_lovasz_loss, compute_weighted_cross_entropy
from dal3d.learners.segmentation.standardisation import (
    CHANNELS,
    Standardise,
    estimate_channel_statistics,
)
from dal3d.learners.transforms import AUGMENTATIONS, project_scans
from dal3d.learners.transforms.range_images import LABEL, PixelSampler
from dal3d.metrics import Confusion
from dal3d.scoring import Prediction

# The frames from which channel statistics, and class weights, are estimated.
_MAX_STATISTICS_FRAMES, _MAX_WEIGHT_FRAMES = 32, 512

# Many narrow crops give BatchNorm better statistics than a few full scans of equal cost.
SMALL_PRESET = {
    "width": 512,
    "crop": 64,
    "steps": 1000,
    "batch_size": 8,
    "learning_rate": 4e-3,
    "weight_decay": 0.01,
    "period": 50,
    "prior_correction": 1.0,
}
# Duong et al., table 1. The paper names no optimiser; SGD is that of both networks' authors.
DUONG_PRESET = {
    "inputs": ("range", "x", "y", "intensity"),
    "augmentations": AUGMENTATIONS,
    "steps": 100_000,
    "batch_size": 16,
    "optimizer": "sgd",
    "learning_rate": 0.01,
    "decay": 0.99,
    "weight_decay": 1e-4,
    "period": 500,
    "patience": 15,
}


@dataclass(frozen=True, kw_only=True)
class RangeSegmenter(ScanLearner):
    """Assigns each point the class of its pixel. Class 0 is ignored in training and metrics."""

    version_1_settings: ClassVar[Mapping[str, Any]] = {"prior_correction": 0.0}

    sensor: Sensor = AUTO_SENSOR
    width: int = 1024
    inputs: tuple[str, ...] = CHANNELS
    # Classes to predict, each a list of `label_names`; the rest are ignored. Empty keeps all.
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    augmentations: tuple[str, ...] = ()
    crop: int | None = None  # Train on crops of this many columns.
    lovasz: float = 0.0  # The weight of the Lovasz loss, relative to cross-entropy.
    # For balanced accuracy, this multiple of the log of `class_weights` is added to the logits.
    prior_correction: float = 0.0
    # Estimated from the training frames when left empty.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    class_weights: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if not 32 <= self.width <= 16384 or self.width % 16:
            raise ValueError(f"width must be a multiple of 16 from 32 to 16384, got {self.width}")
        if self.crop is not None and (self.crop < 32 or self.crop % 16):
            raise ValueError(f"crop must be a multiple of 16, at least 32, got {self.crop}")
        if self.lovasz < 0:
            raise ValueError(f"lovasz must be 0 or more, got {self.lovasz}")
        validate_ranges(self, prior_correction=(0, 4))
        if not self.inputs:
            raise ValueError(f"inputs must name at least one of {', '.join(CHANNELS)}")
        for name in self.inputs:
            validate_choice("input", name, CHANNELS)
        for name in self.augmentations:
            validate_choice("augmentation", name, AUGMENTATIONS)
        sizes = {
            "mean": len(CHANNELS),
            "std": len(CHANNELS),
            "class_weights": len(self.class_names),
        }
        for name, size in sizes.items():
            length = len(getattr(self, name))
            if length and size and length != size:
                raise ValueError(f"{name} must have {size} numbers, got {length}")

    @abstractmethod
    def backbone(self, in_channels: int, classes: int) -> nn.Module:
        """Build a module from images [B, `in_channels`, H, W] to logits [B, `classes`, H, W]."""

    @property
    def class_names(self) -> tuple[str, ...]:
        return ("ignored", *self.classes) if self.classes else self.label_names

    def network(self) -> nn.Module:
        """Build a network that takes a batch of raw `spherical_projection` images."""
        mean, std = self.mean or [0.0] * len(CHANNELS), self.std or [1.0] * len(CHANNELS)
        stages: OrderedDict[str, nn.Module] = OrderedDict(
            standardise=Standardise(self.inputs, mean, std),
            backbone=self.backbone(len(self.inputs), len(self.class_names)),
        )
        return nn.Sequential(stages).to(memory_format=torch.channels_last)

    def load(self, frame: Frame) -> Tensor:
        points = frame.points
        self.sensor.check(points, str(frame.scan_ref))
        if self.sensor.intensity_scale is None or np.isfinite(points.numpy()[:, 3]).all():
            return points
        # A point whose intensity is not finite is a missing return, like one whose position is not.
        has_intensity, xyz = points[:, 3].isfinite(), points[:, :3]
        if has_intensity[xyz.isfinite().all(1) & xyz.any(1)].float().mean() < 0.5:
            raise ValueError(
                f"{frame.scan_ref}: most of its points have an intensity of NaN or inf"
            )
        return points.where(has_intensity[:, None], torch.nan)

    def preprocess(self, scans: Sequence[Tensor]) -> Tensor:
        return project_scans(scans, self.sensor, self.width).image

    def read(self, output: Tensor, batch: Tensor) -> Prediction:
        return Prediction(logits=output, kind="logits", mask=batch[:, 0] > 0)

    def read_regions(self, output: Tensor, batch: Tensor) -> Prediction:
        points = batch[:, 1:4]
        if any(position := self.sensor.position):  # Regions are in the scans' coordinates.
            points = torch.stack([points[:, axis] + position[axis] for axis in range(3)], 1)
        return replace(self.read(output, batch), points=points.movedim(1, -1))

    def interface(self) -> dict[str, Any]:
        return {"class_names": self.class_names, "sensor": self.sensor, "width": self.width}

    def fitted(self, frames: Sequence[Frame]) -> Self:
        """Estimate channel statistics, and class weights of 1 / sqrt(frequency), from `frames`."""
        learner = super().fitted(frames)
        counts = np.zeros(len(learner.class_names))
        for frame in sample_frames(frames, _MAX_WEIGHT_FRAMES):
            labels = learner._load_labels(frame).numpy()
            counts += np.bincount(labels + 1, minlength=len(counts) + 1)[1:]
        counts[:1] = 0
        if not counts.any() and len(frames) <= _MAX_WEIGHT_FRAMES:
            raise ValueError("no point of the training frames is labelled with one of the classes")
        mean, std = estimate_channel_statistics(
            learner.preprocess([learner.load(frame)])[0]
            for frame in sample_frames(frames, _MAX_STATISTICS_FRAMES)
        )
        # The floor on frequency keeps a class of a few pixels from dominating the loss.
        weights = (counts / max(counts.sum(), 1) + 1e-3) ** -0.5
        return replace(
            learner,
            mean=self.mean or mean,
            std=self.std or std,
            class_weights=self.class_weights or (0.0, *weights[1:].tolist()),
        )

    def examples(self, frames: Sequence[Frame]) -> RangeImageDataset:
        self._validate_label_names(frames)
        return RangeImageDataset(
            frames=frames,
            load_scan=self._load_labelled_scan,
            sample_batch=self.sample_batch,
            sensor=self.sensor,
            width=self.width,
            margin=(self.crop or self.width) - 1,
            class_weights=[0] + [1] * (len(self.class_names) - 1),
        )

    def sample_batch(
        self, shard: Shard, batch_size: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Draw images [B, 5, H, crop] and labels [B, H, crop], each around a labelled pixel."""
        device, crop = generator.device, min(self.crop or self.width, self.width)
        scans, _, anchors = shard.draw_pixels(batch_size, generator)
        starts = anchors - torch.randint(crop, (batch_size,), generator=generator, device=device)
        # A sector does not wrap around. Clamping keeps its edges as frequent as its centre.
        if crop == self.width or shard.table.revolutions < 1:
            starts = starts.clamp(0, self.width - crop)
        rows = torch.arange(self.sensor.beams, device=device)[:, None]
        columns = starts[:, None, None] + torch.arange(crop, device=device)
        pixels = PixelSampler(shard.table, scans[:, None, None], generator).sample_pixels(
            rows, columns, self.augmentations, is_full_width=crop == self.width
        )
        return pixels[:LABEL].movedim(0, 1), pixels[LABEL].long()

    def augment(self, example: Any, rng: Generator, examples: Sequence[Any]) -> Any:
        """Apply `augmentations` to a `LabelledImage`, and then `sample_training_pixels`.

        It replaces `sample_batch` if a subclass overrides `augment` or `collate`, or if `examples`
        returns another sequence.
        """
        if self.augmentations:
            is_pasting = "cut_paste" in self.augmentations
            source = examples[int(rng.integers(len(examples)))] if is_pasting else example
            example = example.augment(
                self.augmentations, source, compute_revolutions(self.sensor), rng
            )
        return self.sample_training_pixels(example, rng)

    def sample_training_pixels(self, example: LabelledImage, rng: Generator) -> LabelledImage:
        """Return `crop` columns of `example` around a labelled pixel, or all of it."""
        if self.crop is None or self.crop >= self.width:
            return example
        _, anchor = example.draw_pixels(np.arange(len(self.class_names)) > 0, 1, rng)
        start = anchor - rng.integers(self.crop)
        if compute_revolutions(self.sensor) < 1:
            start = start.clip(0, self.width - self.crop)
        rows = np.arange(len(example.labels))[:, None]
        return example.take_pixels(rows, start + np.arange(self.crop))

    def collate(self, examples: list[LabelledImage]) -> tuple[Tensor, Tensor]:
        images = np.stack([example.image for example in examples])
        labels = np.stack([example.labels for example in examples])
        return torch.from_numpy(images), torch.from_numpy(labels)

    def loss(self, network: nn.Module, batch: tuple[Tensor, Tensor]) -> Loss:
        images, labels = batch
        weights = torch.tensor(self.class_weights).to(labels.device, non_blocking=True)
        return self.compute_segmentation_loss(network(images), labels, weights)

    def compute_segmentation_loss(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Loss:
        targets = labels.where(labels > 0, -1)
        value = compute_weighted_cross_entropy(logits, targets, weights)
        if self.lovasz:
            value = value + self.lovasz * compute_lovasz_loss(logits, targets)
        return Loss(value, count_confusions(labels, predict_classes(logits), len(weights)))

    def training_metric(self, tally: Tensor) -> tuple[str, float]:
        return "mIoU", Confusion(tally, ignore=0).miou_present

    def predict(self, network: nn.Module, frame: Frame) -> Tensor:
        """Return the class of each point of `frame`, int64 [N]; 0 for a point with no pixel."""
        scans = [self.load(frame).to(get_device(network))]
        projection, logits = self._compute_logits(network, [frame], scans)
        return projection.to_points(predict_classes(logits), 0)[0].cpu()

    def iter_statistics(
        self, network: nn.Module, frames: Sequence[Frame]
    ) -> Iterator[dict[str, Tensor]]:
        """Yield each frame's confusion matrix, "counts", and "balanced_counts" if corrected."""
        class_count = len(self.class_names)
        if is_overridden(self, "predict"):  # Such as a subclass's k-NN vote.
            for frame in frames:
                predicted = torch.as_tensor(self.predict(network, frame)).to("cpu", torch.int64)
                yield {"counts": count_confusions(self._load_labels(frame), predicted, class_count)}
            return
        for batch, scans in self.iter_evaluation_batches(self._load_labelled_scan, network, frames):
            projection, logits = self._compute_logits(network, batch, [s.points for s in scans])
            decisions = {"counts": logits}
            if self.prior_correction and self.class_weights:
                decisions["balanced_counts"] = correct_prior(
                    logits, self.class_weights, self.prior_correction
                )
            classes = torch.stack([*map(predict_classes, decisions.values())], 1)
            counts = [
                count_confusions(scan.labels, predicted, class_count)
                for scan, rows in zip(scans, projection.to_points(classes, 0), strict=True)
                for predicted in rows
            ]
            for matrices in torch.stack(counts).cpu().split(len(decisions)):
                yield dict(zip(decisions, matrices, strict=True))

    def _compute_logits(
        self, network: nn.Module, frames: Sequence[Frame], scans: Sequence[Tensor]
    ) -> tuple[ops.RangeImage[list[Tensor]], Tensor]:
        projection = project_scans(scans, self.sensor, self.width)
        logits = network(projection.image)
        for frame, total in zip(frames, logits.sum((1, 2, 3)).tolist(), strict=True):
            if not math.isfinite(total):
                raise ValueError(f"frame {frame.id}: the network's output is not finite")
        return projection, logits

    def compute_metrics(
        self, statistics: Sequence[dict[str, Tensor]], frames: Sequence[Frame]
    ) -> dict[str, Any]:
        """Compute accuracy and IoU over the points of `frames`, not their pixels."""
        self._validate_label_names(frames)
        return compute_segmentation_metrics(statistics, self.class_names)

    def _adapt_sensor(self, estimate: Sensor, frames: Sequence[Frame]) -> Sensor:
        # `read_scan` rounds the origin that it chooses itself, unlike a file's viewpoint.
        try:
            origin = frames[0].origin
        except (ValueError, OSError):  # A user-defined frame may hold its points in memory.
            return estimate
        if origin.any() and torch.equal(origin, origin.round()):
            raise SensorMismatchError(
                f"{frames[0].scan_ref} is in world coordinates, so the sensor's position is "
                "unknown; a range image needs scans in sensor or vehicle coordinates"
            )
        return estimate

    def _load_labelled_scan(self, frame: Frame) -> LabelledScan:
        points, labels, instances = self.load(frame), self._load_labels(frame), None
        if len(labels) != len(points):
            raise ValueError(f"{frame.scan_ref} has {len(points)} points but {len(labels)} labels")
        if "cut_paste" in self.augmentations and (instances := frame.point_instances) is None:
            instances = torch.zeros_like(labels)
        return LabelledScan(points, labels, instances)

    def _load_labels(self, frame: Frame) -> Tensor:
        """Return each point's index in `class_names`, or -1 where `frame` is not labelled."""
        if (labels := frame.point_labels) is None:
            raise ValueError(f"{frame.scan_ref} has no point labels, which a segmenter needs")
        if not self.label_names:
            raise ValueError(
                "a plain list of frames names no classes; give the learner label_names"
            )
        ids = labels.numpy()
        low, high = ids.min(initial=0), ids.max(initial=0)
        if low < -1 or high >= len(self.label_names):
            raise ValueError(
                f"{frame.scan_ref}: point_labels must be from -1 (not labelled) to "
                f"{len(self.label_names) - 1}, got {low if low < -1 else high}"
            )
        return torch.from_numpy(self._label_to_class.take(ids)) if self.classes else labels

    @cached_property
    def _label_to_class(self) -> Array:
        validate_class_mapping(self.classes, self.label_names)
        indices = build_class_indices(self.classes, 1)
        classes = [indices.get(name.casefold(), 0) for name in self.label_names]
        return np.array([*classes, -1], np.int64)  # The label -1 selects the last.

    def _validate_label_names(self, frames: Sequence[Frame]) -> None:
        names = getattr(frames, "class_names", None) or self.label_names
        if names != self.label_names:
            raise ValueError(
                f"the frames are labelled with {', '.join(names)}, "
                f"but the model with {', '.join(self.label_names)}"
            )
