"""The frustum refinement network (thesis 4.1): the class and size of each image box's object."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dal3d.common.config import validate_ranges
from dal3d.data import Boxes, Frame, Sensor
from dal3d.data.image_boxes import match_image_boxes
from dal3d.data.object_frames import require_image_boxes
from dal3d.data.scan import Array
from dal3d.data.sensor.description import AUTO_SENSOR
from dal3d.learners.base import Loss, get_device, is_overridden
from dal3d.learners.class_mapping import build_class_indices, validate_class_mapping
from dal3d.learners.classification.classifier import (
    Classifier,
    ConvEncoder,
    build_compact_encoder,
    build_hidden_layer,
)
from dal3d.learners.classification.crops import (
    BOX_FEATURE_COUNT,
    Cropper,
    FrustumCrops,
    FrustumScan,
)
from dal3d.learners.datasets import ArrayDataset, BatchedLazy, Lazy
from dal3d.learners.scan_learner import ScanLearner
from dal3d.learners.transforms import crop_randomly
from dal3d.metrics import box_mse
from dal3d.scoring import Prediction

PAPER_CLASSES = {
    "small_vehicle": ("Car", "Van"),
    "human": ("Pedestrian", "Person_sitting", "Cyclist"),
    "truck": ("Truck",),
    "tram": ("Tram",),
    "misc": ("Misc",),
}
# Metres per unit of the box head's outputs: width, height, length and distance.
BOX_UNITS = (2.0, 2.0, 10.0, 40.0)
_BOX_FEATURE_NOISE = 0.05
# Smaller crops are a few kilobytes a frame, so their cache beats uploading each scan to a GPU.
_MIN_UNCACHED_SIZE = 32
_SCAN_BATCH_SIZE = 32


class RefinedBoxes(NamedTuple):
    """Class names, their probabilities [K], and width, height, length and distance [K, 4] in m."""

    names: tuple[str, ...]
    scores: Tensor
    boxes: Tensor


class RefinementNetwork(nn.Module):
    """Maps rows of a flattened crop and its box features to logits [R, C] and boxes [R, 4].

    The rows are [R, D], [B, K, D], or a list of one [K, D] per frame.
    """

    def __init__(
        self,
        crop: tuple[int, int, int],
        convolutions: ConvEncoder,
        measures: nn.Module | None,
        dense: nn.Module,
        hidden: int,
        class_count: int,
    ) -> None:
        super().__init__()
        self.crop, self.convolutions = crop, convolutions
        self.measures, self.dense = measures, dense  # `measures` encodes the box features.
        self.classes = nn.Linear(hidden, class_count)
        self.boxes = nn.Linear(hidden, len(BOX_UNITS))

    def forward(self, rows: Tensor | list[Tensor]) -> tuple[Tensor, Tensor]:
        rows = torch.cat(rows) if isinstance(rows, list) else rows.flatten(0, -2)
        images = rows[:, :-BOX_FEATURE_COUNT].float().unflatten(1, self.crop).permute(0, 3, 1, 2)
        features = self.convolutions(images)
        if self.measures is not None:
            features = torch.cat([features, self.measures(rows[:, -BOX_FEATURE_COUNT:].float())], 1)
        features = self.dense(features)
        return self.classes(features), self.boxes(features)


@dataclass(frozen=True, kw_only=True)
class FrustumLearner(Classifier, ScanLearner):
    """Refines each of a frame's `image_boxes` from the points that project into it."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "small": {
            "balance": 0.5,
            "prior_correction": 1.5,
            "steps": 600,
            "epochs": 6,
            "min_steps": 80,
            "batch_size": 128,
            "optimizer": "muon",
            "learning_rate": 0.02,
            "weight_decay": 0.1,
            "period": 100,
        },
        "paper": {
            "architecture": "paper",
            "size": 100,
            "channels": 32,
            "hidden": 256,
            "flip": False,
            "steps": 100_000,
            "epochs": 30,
            "batch_size": 64,
            "decay": 1.0,
        },
    }
    version_1_settings: ClassVar[Mapping[str, Any]] = {
        "prior_correction": 0.0,
        "steps": 800,
        "epochs": 10,
        "min_steps": 200,
        "optimizer": "adam",
        "learning_rate": 6e-3,
    }
    scoring_batch: ClassVar[int] = 512

    sensor: Sensor = AUTO_SENSOR
    # Classes to predict, each a list of label names; other objects are ignored.
    classes: dict[str, tuple[str, ...]] = field(default_factory=lambda: dict(PAPER_CLASSES))
    size: int = 16  # The side of a crop, in pixels.
    margin: float = 0.125  # The fraction of that side in the two margins together.

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_ranges(self, size=(16, 256), margin=(0, 0.5))
        if len(self.classes) < 2:
            raise ValueError(f"classes must have at least 2 classes, got {list(self.classes)}")
        build_class_indices(self.classes, 0)

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(self.classes)

    def network(self) -> nn.Module:
        in_channels, channels, hidden = self._cropper.channels, self.channels, self.hidden
        measures = None
        if self.architecture == "compact":
            convolutions, feature_count = build_compact_encoder(in_channels, channels, self.size)
            measures = nn.Sequential(nn.Linear(BOX_FEATURE_COUNT, hidden), nn.ReLU())
            dense = [*build_hidden_layer(feature_count + hidden, hidden), nn.Dropout(0.25)]
        else:
            layers: list[nn.Module] = []
            for width in (in_channels, channels, channels, channels):
                layers += [nn.Conv2d(width, channels, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
            convolutions, dense = ConvEncoder(*layers), [nn.Dropout(0.5)]
            for width in (channels * (self.size // 16) ** 2, hidden, hidden):
                dense += [nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(0.5)]
        crop, class_count = (self.size, self.size, in_channels), len(self.classes)
        return RefinementNetwork(
            crop, convolutions, measures, nn.Sequential(*dense), hidden, class_count
        )

    def input(self, frame: Frame) -> Tensor:
        """Return float16 [K, D]: a row for each image box of `frame`, with equal margins."""
        return self._load_inputs([frame])[0]

    def load(self, frame: Frame) -> FrustumScan:
        return self._cropper.load(frame)

    def preprocess(self, scans: Sequence[FrustumScan]) -> list[Tensor]:
        rows = self._pack_centre_crops(*self._cropper.crop_batch(scans))
        return list(rows.split([len(scan.boxes) for scan in scans]))

    def build_pool(self, frames: Sequence[Frame]) -> Lazy:
        if self.has_custom_input:
            return Lazy(self.input, frames)
        return BatchedLazy(self.input, frames, self._load_inputs)

    def choose_scan_batch_size(self, frames: Sequence[Frame], device: torch.device) -> int | None:
        has_objects = any(getattr(frame, "parent", None) for frame in frames[:1])
        is_cache_faster = device.type == "cpu" or self.size < _MIN_UNCACHED_SIZE or has_objects
        return None if is_cache_faster or self.has_custom_input else _SCAN_BATCH_SIZE

    def read(self, output: tuple[Tensor, Tensor], batch: Tensor | list[Tensor]) -> Prediction:
        frame = np.arange(len(batch)).repeat(
            [len(rows) for rows in batch] if isinstance(batch, list) else batch.shape[1]
        )
        return Prediction(
            logits=output[0], kind="logits", boxes=output[1], frame=torch.from_numpy(frame)
        )

    def interface(self) -> dict[str, Any]:
        return {"class_names": self.class_names, "crops": self._cropper}

    def fitted(self, frames: Sequence[Frame]) -> Self:
        """Validate `classes` against `label_names` and the labels of `frames`."""
        learner = super().fitted(frames)
        label_names = learner.label_names
        if label_names and not self._class_indices.keys() <= {
            name.casefold() for name in label_names
        }:
            observed_names = (name for frame in frames for name in _require_labels(frame)[0].names)
            validate_class_mapping(self.classes, [*label_names, *observed_names])
        return learner

    def examples(self, frames: Sequence[Frame]) -> ArrayDataset:
        return self._build_dataset(frames, torch.device("cpu"))

    def load_examples(self, frames: Sequence[Frame], device: torch.device) -> ArrayDataset:
        if is_overridden(self, "examples"):
            return self.examples(frames)
        return self._build_dataset(frames, device)

    def _build_dataset(self, frames: Sequence[Frame], device: torch.device) -> ArrayDataset:
        classes, boxes, crops, _ = self._load_objects(frames, device)
        return self._build_balanced_dataset(classes, boxes, *crops)

    def augment_batch(
        self, batch: tuple[Tensor, ...], generator: torch.Generator
    ) -> tuple[Tensor, ...]:
        classes, boxes, images, box_features = batch
        images = crop_randomly(images, self._cropper.spare, self.flip, generator)
        # Simulates the localisation error of a 2D detector.
        box_features = torch.normal(box_features, _BOX_FEATURE_NOISE, generator=generator)
        return classes, boxes, _pack_rows(images, box_features)

    def loss(self, network: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Loss:
        classes, boxes, rows = batch
        logits, predicted = network(rows)
        value, tally = self._compute_class_loss(logits, classes)
        return Loss(value + functional.mse_loss(predicted.float(), boxes), tally)

    def predict(self, network: nn.Module, frame: Frame) -> RefinedBoxes:
        logits, boxes = network(self.input(frame).to(get_device(network)))
        scores, classes = logits.softmax(1).cpu().max(1)
        names = tuple(self.class_names[index] for index in classes.tolist())
        return RefinedBoxes(names, scores, boxes.cpu() * torch.tensor(BOX_UNITS))

    def evaluate(self, network: nn.Module, frames: Sequence[Frame]) -> dict[str, Any]:
        """Compute metrics over the image boxes of `frames` that match an object of `classes`."""
        results, device = [], get_device(network)
        for number, batch in enumerate(itertools.batched(frames, self.scoring_batch)):
            classes, boxes, crops, indices = self._load_objects(batch, device)
            indices += number * self.scoring_batch
            output = network(self._pack_centre_crops(*map(torch.from_numpy, crops)).to(device))
            results.append([classes, boxes, indices, *(tensor.cpu().numpy() for tensor in output)])
        classes, boxes, indices, logits, predicted = map(np.concatenate, zip(*results, strict=True))
        if not len(classes):
            raise ValueError(f"the {len(frames)} frames hold no object of the model's classes")
        metrics = self._compute_class_metrics(torch.from_numpy(logits), classes, indices)
        metrics["box_mse"] = box_mse(boxes, predicted)
        return metrics

    @cached_property
    def _cropper(self) -> Cropper:
        padding = 2 * round(self.size * self.margin / 2)
        return Cropper(self.sensor, self.size, padding, self.architecture == "compact")

    @cached_property
    def _class_indices(self) -> dict[str, int]:
        return build_class_indices(self.classes, 0)

    def _load_inputs(self, frames: Sequence[Frame]) -> Sequence[Tensor]:
        crops = self._cropper.crop_frames(frames, torch.device("cpu"))
        rows = self._pack_centre_crops(*map(torch.from_numpy, _concatenate_crops(crops)))
        return rows.split_with_sizes([len(images) for images, _ in crops])

    def _pack_centre_crops(self, images: Tensor, box_features: Tensor) -> Tensor:
        window = slice(self._cropper.spare // 2, self._cropper.spare // 2 + self.size)
        return _pack_rows(images[:, window, window], box_features)

    def _load_objects(
        self, frames: Sequence[Frame], device: torch.device
    ) -> tuple[Array, Array, FrustumCrops, Array]:
        """Load the class, target, crop and frame index of each image box that matches an object."""
        crops = self._cropper.crop_frames(frames, device)
        classes, values = [], []
        for frame in frames:
            boxes, labelled_image_boxes = _require_labels(frame)
            image_boxes, box_values = require_image_boxes(frame).numpy(), boxes.values.tolist()
            for match in match_image_boxes(image_boxes, labelled_image_boxes.numpy()):
                name = boxes.names[match].casefold() if match >= 0 else ""
                classes.append(self._class_indices.get(name, -1))
                values.append(box_values[match] if match >= 0 else [0.0] * 7)
        class_ids = np.array(classes, np.int64)
        kept = slice(None) if (class_ids >= 0).all() else class_ids >= 0
        x, y, _, length, width, height, _ = np.array(values).reshape(-1, 7)[kept].T
        targets = np.stack([width, height, length, np.hypot(x, y)], 1) / BOX_UNITS
        joined = FrustumCrops(*(array[kept] for array in _concatenate_crops(crops)))
        frame_indices = np.arange(len(crops)).repeat([len(images) for images, _ in crops])
        return class_ids[kept], targets.astype(np.float32), joined, frame_indices[kept]


def _require_labels(frame: Frame) -> tuple[Boxes, Tensor]:
    if (boxes := frame.boxes) is None or boxes.image_boxes is None:
        raise ValueError(
            f"frame {frame.id} has no labels with boxes in the image, as in label_2; "
            "frustum is for the KITTI object layout"
        )
    return boxes, boxes.image_boxes


def _concatenate_crops(crops: Sequence[FrustumCrops]) -> FrustumCrops:
    return FrustumCrops(*map(np.concatenate, zip(*crops, strict=True)))


def _pack_rows(images: Tensor, box_features: Tensor) -> Tensor:
    return torch.cat([images.flatten(1), box_features.half()], 1)
