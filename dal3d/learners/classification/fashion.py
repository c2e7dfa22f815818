"""The Fashion-MNIST classifier (thesis 3.1.2)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from dal3d.common.config import validate_ranges
from dal3d.data import Frame
from dal3d.data.scan import Array
from dal3d.learners.base import Loss, get_device
from dal3d.learners.classification.classifier import (
    Classifier,
    ConvEncoder,
    build_compact_encoder,
    build_hidden_layer,
)
from dal3d.learners.datasets import ArrayDataset, Lazy
from dal3d.learners.transforms import crop_randomly

IMAGE_SIZE = 28
_EVALUATION_BATCH_SIZE = 4096


class _ScalePixels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images / 255


@dataclass(frozen=True, kw_only=True)
class FashionLearner(Classifier):
    """Classifies grey images of 28 x 28 pixels."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "small": {
            "prior_correction": 1.0,
            "steps": 4000,
            "epochs": 15,
            "min_steps": 200,
            "batch_size": 128,
            "learning_rate": 6e-3,
            "weight_decay": 0.1,
            "period": 100,
        },
        "paper": {
            "architecture": "paper",
            "channels": 32,
            "flip": False,
            "shift": 0,
            "steps": 100_000,
            "epochs": 20,
            "batch_size": 128,
            "decay": 1.0,
        },
    }
    version_1_settings: ClassVar[Mapping[str, Any]] = {"prior_correction": 0.0}
    scoring_batch: ClassVar[int] = 2048

    shift: int = 1  # The maximum translation of a training image along each axis, in pixels.

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_ranges(self, shift=(0, IMAGE_SIZE // 2 - 1))

    def network(self) -> nn.Module:
        """Build a network that takes images [B, 1, 28, 28] with values from 0 to 255."""
        channels, hidden = self.channels, self.hidden
        if self.architecture == "compact":
            encoder, feature_count = build_compact_encoder(1, channels, IMAGE_SIZE)
            layers = [encoder, *build_hidden_layer(feature_count, hidden), nn.Dropout(0.25)]
        else:
            first, second = nn.Conv2d(1, channels, 4), nn.Conv2d(channels, channels, 4)
            layers = [
                ConvEncoder(first, nn.ReLU(), second, nn.ReLU(), nn.MaxPool2d(2)),
                nn.Dropout(0.25),
                nn.Linear(channels * ((IMAGE_SIZE - 6) // 2) ** 2, hidden),
                nn.ReLU(),
                nn.Dropout(0.5),
                nn.Linear(hidden, hidden),
                nn.Dropout(0.5),
            ]
        return nn.Sequential(_ScalePixels(), *layers, nn.Linear(hidden, len(self.class_names)))

    def input(self, frame: Frame) -> Tensor:
        if (image := frame.image) is None:
            raise ValueError(f"frame {frame.id} has no image; fashion_cnn is for Fashion-MNIST")
        if image.shape != (1, IMAGE_SIZE, IMAGE_SIZE):
            raise ValueError(
                f"frame {frame.id}: expected an image [1, {IMAGE_SIZE}, {IMAGE_SIZE}], "
                f"got {list(image.shape)}"
            )
        return image

    def build_pool(self, frames: Sequence[Frame]) -> Lazy:
        return Lazy(self.input, frames, is_deterministic=type(self) is FashionLearner)

    def examples(self, frames: Sequence[Frame]) -> ArrayDataset:
        classes, images = self._load_examples(frames)
        padding = (self.shift, self.shift)
        return self._build_balanced_dataset(
            classes, np.pad(images[:, 0, ..., None], ((0, 0), padding, padding, (0, 0)))
        )

    def augment_batch(
        self, batch: tuple[Tensor, ...], generator: torch.Generator
    ) -> tuple[Tensor, ...]:
        classes, images = batch
        return classes, crop_randomly(images, 2 * self.shift, self.flip, generator)

    def loss(self, network: nn.Module, batch: tuple[Tensor, Tensor]) -> Loss:
        classes, images = batch
        return self._compute_class_loss(network(images.permute(0, 3, 1, 2)), classes)

    def predict(self, network: nn.Module, frame: Frame) -> int:
        """Return the index in `class_names` of the predicted class of `frame`."""
        return int(network(self.input(frame)[None].to(get_device(network))).argmax())

    def evaluate(self, network: nn.Module, frames: Sequence[Frame]) -> dict[str, Any]:
        classes, images = self._load_examples(frames)
        batches = torch.from_numpy(images).split(_EVALUATION_BATCH_SIZE)
        logits = torch.cat([network(batch.to(get_device(network))) for batch in batches])
        return self._compute_class_metrics(logits, classes, np.arange(len(frames)))

    def _load_examples(self, frames: Sequence[Frame]) -> tuple[Array, Array]:
        classes, images = [], []
        for frame in frames:
            images.append(self.input(frame).numpy())
            if (label := frame.label) is None:
                raise ValueError(f"frame {frame.id} has no label, which a classifier needs")
            classes.append(label)
        if not 0 <= min(classes) <= max(classes) < len(self.class_names):
            raise ValueError(
                f"the labels run from {min(classes)} to {max(classes)}, but there are "
                f"{len(self.class_names)} label_names; give the learner a name for each class"
            )
        return np.array(classes, np.int64), np.stack(images)
