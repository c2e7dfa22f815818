"""The base class of small image classifiers: layers, class balancing, loss and metrics."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dal3d.common.config import validate_ranges
from dal3d.data.scan import Array
from dal3d.learners.base import Learner, Loss
from dal3d.learners.datasets import ArrayDataset
from dal3d.metrics import Confusion, Evaluation

_CHUNK_PIXELS = 1 << 17  # A chunk's activations stay in the CPU cache.
_MAX_REPEATS = 10


class ConvEncoder(nn.Module):
    """Maps images [B, C, H, W] to flat features [B, F]."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        if self.training or images.is_cuda:
            return self._extract_features(images)
        chunk_size = max(1, _CHUNK_PIXELS // (images.shape[2] * images.shape[3]))
        return torch.cat([self._extract_features(chunk) for chunk in images.split(chunk_size)])

    def _extract_features(self, images: Tensor) -> Tensor:
        features: Tensor = self.layers(images)
        return features.permute(0, 2, 3, 1).flatten(1)


def build_compact_encoder(in_channels: int, channels: int, size: int) -> tuple[ConvEncoder, int]:
    """Return three stride-2 layers, and their feature count for images of side `size`."""

    def build_layer(
        in_channels: int, out_channels: int, kernel_size: int, stride: int
    ) -> list[nn.Module]:
        conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, 1, bias=False)
        return [conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]

    layers = [
        *build_layer(in_channels, channels, 4, 2),
        *build_layer(channels, 2 * channels, 3, 2),
        *build_layer(2 * channels, 2 * channels, 3, 2),
    ]
    return ConvEncoder(*layers), 2 * channels * ((size // 2 + 3) // 4) ** 2


def build_hidden_layer(in_features: int, out_features: int) -> list[nn.Module]:
    return [
        nn.Linear(in_features, out_features, bias=False),
        nn.BatchNorm1d(out_features),
        nn.ReLU(),
    ]


@dataclass(frozen=True, kw_only=True)
class Classifier(Learner):
    """A learner whose examples are an `ArrayDataset` with class indices as its first column."""

    architecture: Literal["compact", "paper"] = "compact"
    channels: int = 16  # The first convolution's output channels.
    hidden: int = 128
    flip: bool = True
    # A class that is n times rarer than the majority class is oversampled n ** balance times.
    balance: float = 0.0
    smoothing: float = 0.0
    # For balanced accuracy, this multiple of the log of the training prior is subtracted from the
    # logits (Menon et al., 2021).
    prior_correction: float = 0.0
    class_counts: tuple[int, ...] = ()  # In an epoch, after oversampling; set by training.

    def __post_init__(self) -> None:
        validate_ranges(
            self,
            channels=(1, 1024),
            hidden=(1, 1024),
            balance=(0, 1),
            smoothing=(0, 1),
            prior_correction=(0, 4),
        )
        if self.architecture == "compact" and self.recipe.batch_size < 2:
            raise ValueError("batch_size must be at least 2, for batch normalisation, got 1")

    @abstractmethod
    def augment_batch(
        self, batch: tuple[Tensor, ...], generator: torch.Generator
    ) -> tuple[Tensor, ...]:
        """Map a `batch` of the examples' columns to the batch that `loss` receives."""

    def fit_prior(self, examples: object) -> Self:
        if not isinstance(examples, ArrayDataset):  # A subclass's own examples.
            return self
        counts = np.bincount(examples.columns[0][examples.rows], minlength=len(self.class_names))
        return replace(self, class_counts=tuple(counts.tolist()))

    def correct_prior(self, logits: Tensor) -> Tensor:
        """Return `logits` [..., classes] for equally frequent classes, by `prior_correction`.

        Their argmax maximises balanced accuracy. A class that training lacked is not raised.
        """
        if not self.class_counts:
            return logits
        counts = torch.tensor(self.class_counts, dtype=logits.dtype, device=logits.device)
        return logits - self.prior_correction * counts.where(counts > 0, counts.max()).log()

    def training_metric(self, tally: Tensor) -> tuple[str, float]:
        return "accuracy", float(tally[0] / tally[1])

    def _build_balanced_dataset(self, classes: Array, *columns: Array) -> ArrayDataset:
        counts = np.bincount(classes, minlength=1)
        repeats = ((counts.max() / counts.clip(min=1)) ** self.balance).clip(max=_MAX_REPEATS)
        # Rounding the running total, class by class, spreads fractional repeats evenly.
        order = classes.argsort(kind="stable")
        totals = repeats[classes[order]].cumsum().round().astype(np.int64)
        return ArrayDataset(
            (classes, *columns), order.repeat(np.diff(totals, prepend=0)), self.augment_batch
        )

    def _compute_class_loss(self, logits: Tensor, classes: Tensor) -> Loss:
        correct = logits.argmax(1) == classes
        value = functional.cross_entropy(logits.float(), classes, label_smoothing=self.smoothing)
        return Loss(value, torch.stack([correct, torch.ones_like(correct)]).sum(1))

    def _compute_class_metrics(
        self, logits: Tensor, classes: Array, frame_indices: Array
    ) -> Evaluation:
        if not logits.isfinite().all():
            raise ValueError("the network's output is not finite")
        names, logits = self.class_names, logits.cpu()
        predicted, corrected = logits.argmax(1), self.correct_prior(logits).argmax(1)
        balanced = Confusion.of(classes, corrected, len(names))
        metrics = {
            "accuracy": Confusion.of(classes, predicted, len(names)).accuracy,
            "balanced_accuracy": balanced.balanced_accuracy,
            "recall": dict(zip(names, balanced.recall.tolist(), strict=True)),
        }
        return Evaluation.from_classes(metrics, names, classes, predicted, frame_indices, corrected)
