"""A segmenter of range images that trains in seconds on a CPU: an MLP on each pixel's neighbours.

A convolutional network trains on contiguous crops, whose pixels are highly correlated. This one
samples single pixels from many scans per step, so it needs far fewer.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from dal3d.common.config import validate_ranges
from dal3d.data import Frame
from dal3d.learners.base import Loss
from dal3d.learners.segmentation.dataset import RangeImageDataset, Shard
from dal3d.learners.segmentation.labelled_image import LabelledImage
from dal3d.learners.segmentation.segmenter import SMALL_PRESET, RangeSegmenter
from dal3d.learners.transforms.range_images import LABEL, PixelSampler

_RADII = 1, 2, 5, 12
_MARGIN = max(_RADII)
# The (row, column) offsets of a pixel's patch: the pixel itself, then four rings of eight.
# Columns wrap, and rows are clamped.
_OFFSETS = [(0, 0)] + [
    (radius * row, radius * column)
    for radius, row, column in itertools.product(_RADII, (-1, 0, 1), (-1, 0, 1))
    if row or column
]
_OFFSET_TENSOR = torch.tensor(_OFFSETS, device="cpu").T[..., None]
_MIN_DIFFERENCE = 0.01  # In standard deviations; smaller differences are not magnified.
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 1 << 11, 1 << 18  # In pixels.


class PatchMlp(nn.Module):
    """Range images [B, in_channels, H, W] to logits [B, class_count, H, W]; W is a multiple of 16.

    In training it maps patches [B, in_channels, K, 33] to [B, class_count, 1, K].
    Its only dropout precedes the last layer, so that all passes share the other layers.
    """

    def __init__(self, in_channels: int, class_count: int, hidden: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for sizes in itertools.pairwise((in_channels * len(_OFFSETS), 3 * hidden // 2, hidden)):
            convolution = nn.Conv2d(*sizes, 1, bias=False)
            self.layers.extend([convolution, nn.BatchNorm2d(sizes[1]), nn.ReLU(inplace=True)])
        self.dropout = nn.Dropout2d(0.2)
        self.head = nn.Conv2d(hidden, class_count, 1)

    def forward(self, image: Tensor) -> Tensor:
        batch_size, _, height, width = image.shape
        if width == len(_OFFSETS):
            features = self._extract_features(image.permute(1, 3, 0, 2)[:, :, :, None])
        else:
            padded = functional.pad(image, (_MARGIN, _MARGIN, 0, 0), "circular")
            padded = functional.pad(padded, (0, 0, _MARGIN, _MARGIN), "replicate").transpose(0, 1)
            # Chunks keep the patches in the CPU cache, and bound GPU memory.
            chunk_size = _CPU_CHUNK_SIZE if image.is_cpu else _GPU_CHUNK_SIZE
            row_count = max(1, chunk_size // (batch_size * width))
            corners = [(_MARGIN + row, _MARGIN + column) for row, column in _OFFSETS]
            neighbours = [
                padded[..., top : top + height, left : left + width].split(row_count, 2)
                for top, left in corners
            ]
            chunks = (torch.stack(chunk, 1) for chunk in zip(*neighbours, strict=True))
            features = torch.cat([*map(self._extract_features, chunks)], 2)
        logits: Tensor = self.head(self.dropout(features))
        return logits

    def _extract_features(self, patches: Tensor) -> Tensor:
        """Map `patches` [C, patch, B, H, W] to [B, hidden, H, W], by a matrix product per layer."""
        planes = patches.contiguous().flatten(2)
        centres = planes[:, :1]
        # A kerb is 0.01 standard deviations of range, so differences are scaled to a signed root.
        differences = planes - centres
        differences *= differences.abs().add_(_MIN_DIFFERENCE).rsqrt_()
        differences[:, :1] = centres / 2
        features: Tensor = self.layers(differences.flatten(0, 1)[None, :, None])
        return features.view(-1, *patches.shape[2:]).transpose(0, 1)


@dataclass(frozen=True, kw_only=True)
class PatchMlpLearner(RangeSegmenter):
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "small": {
            **SMALL_PRESET,
            "crop": None,
            "steps": 1500,
            "plateau_size": 256,
            "min_steps": 200,
            "pixels": 96,
            "optimizer": "muon",
            "learning_rate": 0.03,
            "weight_decay": 0.1,
            "dropout": False,
        },
    }
    version_1_settings: ClassVar[Mapping[str, Any]] = {
        **RangeSegmenter.version_1_settings,
        "plateau_size": None,
        "min_steps": 1,
        "pixels": 192,
        "optimizer": "adam",
        "learning_rate": 0.01,
        "weight_decay": 0.01,
    }

    hidden: int = 64
    pixels: int = 192  # A step trains on `batch_size` times this many.

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_ranges(self, hidden=(2, 1024), pixels=(2, 65536))
        if self.crop is not None:
            raise ValueError("patch_mlp trains on single pixels, and takes no crop")

    def backbone(self, in_channels: int, classes: int) -> nn.Module:
        return PatchMlp(in_channels, classes, self.hidden)

    def network(self) -> nn.Module:
        network: Any = super().network()
        network.standardise.is_channels_last = False
        return cast(nn.Module, network.to(memory_format=torch.contiguous_format))

    def examples(self, frames: Sequence[Frame]) -> RangeImageDataset:
        weights = (0, *self.class_weights[1:])
        return replace(super().examples(frames), margin=_MARGIN, class_weights=weights)

    def sample_batch(
        self, shard: Shard, batch_size: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Draw patches [B, 5, pixels, patch] by class weight, and their labels [B, 1, pixels]."""
        scans, rows, columns = shard.draw_pixels(batch_size * self.pixels, generator)
        row_offsets, column_offsets = _OFFSET_TENSOR.to(generator.device, non_blocking=True)
        patches = PixelSampler(shard.table, scans, generator).sample_pixels(
            (rows + row_offsets).clamp_(0, self.sensor.beams - 1),
            (columns + column_offsets) % self.width,
            self.augmentations,
        )
        patches = patches.unflatten(2, (batch_size, -1))
        return patches[:LABEL].permute(2, 0, 3, 1), patches[LABEL, 0, :, None].long()

    def sample_training_pixels(self, example: LabelledImage, rng: Generator) -> LabelledImage:
        """Draw patches [pixels, patch] of `example` by class weight."""
        weights = np.array([0, *self.class_weights[1:]])
        centres = np.stack(example.draw_pixels(weights, self.pixels, rng))
        return example.take_pixels(*(centres[..., None] + np.array(_OFFSETS).T[:, None]))

    def collate(self, examples: list[LabelledImage]) -> tuple[Tensor, Tensor]:
        patches, labels = super().collate(examples)
        return patches, labels[:, None, :, 0]

    def loss(self, network: nn.Module, batch: tuple[Tensor, Tensor]) -> Loss:
        patches, labels = batch
        # Uniform, because sampling has already applied the class weights.
        weights = torch.ones(len(self.class_names), device=labels.device)
        return self.compute_segmentation_loss(network(patches), labels, weights)
