"""One range image with its labels: the example of a segmenter's `augment` and `collate`."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.random import Generator

from dal3d.data.scan import Array
from dal3d.learners.transforms.range_images import INSTANCE, LABEL, PixelSampler


@dataclass(frozen=True)
class LabelledImage:
    """A projected scan, or some of its pixels.

    image: float32 [5, H, W] of range, x, y, z and intensity; -1 in an empty pixel.
    labels: int64 [H, W]; -1 in an empty or unlabelled pixel.
    instances: int64 [H, W]; an id per object if `cut_paste` is on, and otherwise 0.
    """

    image: Array
    labels: Array
    instances: Array

    @property
    def filled(self) -> Array:
        """[H, W]: whether each pixel has a return."""
        return np.asarray(self.image[0] > 0)

    def copy(self) -> Self:
        return type(self)(self.image.copy(), self.labels.copy(), self.instances.copy())

    def take_pixels(self, rows: Array, columns: Array) -> Self:
        """Return the pixels at `rows`, which are clamped, and `columns`, which wrap; broadcast."""
        height, width = self.labels.shape
        indices = rows.clip(0, height - 1) * width + columns % width
        image = self.image.reshape(len(self.image), -1).take(indices, 1)
        return type(self)(image, self.labels.take(indices), self.instances.take(indices))

    def draw_pixels(self, weights: Array, count: int, rng: Generator) -> tuple[Array, Array]:
        """Draw the rows and columns of `count` labelled pixels by their classes' `weights`."""
        cumulative = np.append(weights, 0).take(self.labels).cumsum()  # -1 selects the last.
        indices = cumulative.searchsorted((1 - rng.random(count)) * cumulative[-1])
        return np.divmod(indices, self.labels.shape[1])

    def augment(
        self, names: Collection[str], source: Self, revolutions: float, rng: Generator
    ) -> Self:
        """Apply the augmentations `names`. `cut_paste` copies from this image or from `source`."""
        images, labels, instances = (
            torch.from_numpy(np.stack([getattr(self, name), getattr(source, name)]))
            for name in ("image", "labels", "instances")
        )
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        sampler = PixelSampler.from_images(images, labels, instances, revolutions, generator)
        pixels = replace(sampler, scans=sampler.scans[:1]).sample_images(names)[:, 0].numpy()
        ids = pixels[LABEL], pixels[INSTANCE].clip(min=0)
        return type(self)(pixels[:LABEL], *(array.astype(np.int64) for array in ids))
