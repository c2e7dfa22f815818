"""Augmentation of range images, which keeps range, position, pixel and label consistent.

It computes only the pixels that are requested, so a crop or a patch costs what it contains.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dal3d.common.config import validate_choice

AUGMENTATIONS = (
    "cut_paste",
    "cyclic_shift",
    "pixel_dropout",
    "coarse_dropout",
    "range_noise",
    "intensity_noise",
)
LABEL, INSTANCE = 5, 6  # The channels after range, x, y, z and intensity.
_MAX_INSTANCE_ID = 2**24 - 3  # A prime that float32 holds exactly.
_MAX_DROPPED_FRACTION = 0.2
_MIN_RECTANGLES, _MAX_RECTANGLES = 2, 5
_RANGE_DEVIATION, _INTENSITY_DEVIATION = 0.03, 0.1  # Metres, and a fraction.


@dataclass(frozen=True)
class ColumnTable:
    """Selected columns of S labelled range images. The other columns read as empty.

    pixels: float32 [columns, H, channels]; -1 in every channel of an empty pixel. The first column
        is empty, if any was omitted.
    column_indices: int64 [S, W], the index of each image column in `pixels`.
    revolutions: the images' azimuth range; below 1 for a sector.
    """

    pixels: Tensor
    column_indices: Tensor
    revolutions: float

    def gather_pixels(self, scans: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the pixels [channels, *shape] at `scans`, `rows` and `columns`, broadcast."""
        width, (_, height, channel_count) = self.column_indices.shape[1], self.pixels.shape
        indices = self.column_indices.take(scans * width + columns % width) * height + rows
        pixels = self.pixels.flatten(0, 1).index_select(0, indices.flatten())
        pixels = pixels.T.contiguous().view(channel_count, *indices.shape)
        if self.revolutions < 1:
            pixels.masked_fill_((columns < 0) | (columns >= width), -1)
        return pixels


def stack_channels(images: Tensor, labels: Tensor, instances: Tensor | None) -> Tensor:
    """Join `images` [B, 5, H, W], `labels` and `instances` [B, H, W] as [B, W, H, channels]."""
    channels = [images, labels[:, None].float()]
    if instances is not None:  # Instance ids are unique only within a class.
        object_ids = (labels.long() << 32 | instances.long()) % _MAX_INSTANCE_ID + 1
        channels.append((object_ids * ((instances > 0) & (labels > 0)))[:, None].float())
    return torch.cat(channels, 1).permute(0, 3, 2, 1)


def augment_range_images(
    images: Tensor,
    labels: Tensor,
    instances: Tensor | None = None,
    *,
    augmentations: Collection[str] = AUGMENTATIONS,
    revolutions: float = 1,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Return new images and labels, with each augmentation applied to about half of `images`.

    Args:
        images: [B, 5, H, W], as from `project_scans`.
        labels: Each pixel's class [B, H, W]; -1 if empty or unlabelled, as erased pixels become.
        instances: Each pixel's instance id [B, H, W]; 0 for none. `cut_paste` copies those of
            classes above 0 within the batch, and does nothing without them.
        augmentations: Names from `AUGMENTATIONS`.
        revolutions: The azimuth range of `images`, as a fraction of the full circle.
        generator: On the device of `images`; by default torch's global one.
    """
    for name in augmentations:
        validate_choice("augmentation", name, AUGMENTATIONS)
    sampler = PixelSampler.from_images(images, labels, instances, revolutions, generator)
    pixels = sampler.sample_images(augmentations)
    return pixels[:LABEL].movedim(0, 1), pixels[LABEL].long()


@dataclass(frozen=True)
class PixelSampler:
    """Reads pixels of `table`, with independent augmentations for each element of `scans`."""

    table: ColumnTable
    scans: Tensor
    generator: torch.Generator | None

    @classmethod
    def from_images(
        cls,
        images: Tensor,
        labels: Tensor,
        instances: Tensor | None,
        revolutions: float,
        generator: torch.Generator | None,
    ) -> Self:
        """Create a sampler of each of `images`, with the arguments of `augment_range_images`."""
        if images.ndim != 4 or images.shape[1] != LABEL:
            raise ValueError(f"images must be [B, 5, H, W], got {list(images.shape)}")
        count, _, height, width = images.shape
        for name, tensor in ("labels", labels), ("instances", instances):
            if tensor is not None and tensor.shape != (count, height, width):
                raise ValueError(
                    f"{name} must be {[count, height, width]}, got {list(tensor.shape)}"
                )
        scans, indices = (torch.arange(n, device=images.device) for n in (count, count * width))
        stacked = stack_channels(images, labels, instances).flatten(0, 1).contiguous()
        table = ColumnTable(stacked, indices.view(count, width), revolutions)
        return cls(table, scans[:, None, None], generator)

    def sample_images(self, names: Collection[str]) -> Tensor:
        """Return whole images [channels, B, H, W] of `scans` [B, 1, 1], augmented by `names`."""
        sizes = self.table.pixels.shape[1], self.table.column_indices.shape[1]
        rows, columns = (torch.arange(size, device=self.scans.device) for size in sizes)
        return self.sample_pixels(rows[:, None], columns, names, is_full_width=True)

    def sample_pixels(
        self, rows: Tensor, columns: Tensor, names: Collection[str], *, is_full_width: bool = False
    ) -> Tensor:
        """Return the pixels [channels, *shape] at `rows` and `columns`, augmented by `names`.

        A rotation shifts the columns only if `is_full_width`, so that a crop keeps its labels.
        """
        shifts = None
        if "cyclic_shift" in names:
            max_shift = self.table.column_indices.shape[1] // 16
            shifts = self._draw_integers(-max_shift, max_shift + 1) * self._draw_choice()
            columns = columns - shifts if is_full_width else columns
        pixels = self.table.gather_pixels(self.scans, rows, columns)
        if "cut_paste" in names and len(pixels) > INSTANCE:
            pixels = self._paste_objects(pixels, rows, columns)
        if shifts is not None:
            self._rotate_points(pixels, shifts)
        if "coarse_dropout" in names:
            pixels.masked_fill_(self._draw_rectangles(rows, columns), -1)
        if "pixel_dropout" in names:
            fractions = self._draw_uniform() * _MAX_DROPPED_FRACTION * self._draw_choice()
            pixels.masked_fill_(self._draw_uniform(pixels.shape[1:]) < fractions, -1)
        if "range_noise" in names:
            errors = _RANGE_DEVIATION * self._draw_noise(pixels) / pixels[0]
            pixels[:4] *= 1 + errors.clamp(-0.5, 0.5)
        if "intensity_noise" in names:
            pixels[4] *= (1 + _INTENSITY_DEVIATION * self._draw_noise(pixels)).clamp(min=0)
        return pixels

    def _paste_objects(self, pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Paste about half the objects of a random scan into `pixels`, rotated, with occlusion."""
        scan_count, width = self.table.column_indices.shape
        shifts = self._draw_integers(-width // 2, width // 2)
        source = self.table.gather_pixels(
            self._draw_integers(0, scan_count), rows, columns - shifts
        )
        self._rotate_points(source, shifts)
        # Multiply-shift hashing selects each object with probability 0.5.
        multipliers, offsets = self._draw_integers(0, 2**32), self._draw_integers(0, 2**32)
        is_selected = ((source[INSTANCE].long() * multipliers + offsets) & 2**31).bool()
        is_visible = (pixels[0] <= 0) | (source[0] < pixels[0])
        is_pasted = (source[INSTANCE] > 0) & is_selected & is_visible & self._draw_choice()
        return source.where(is_pasted, pixels)

    def _rotate_points(self, pixels: Tensor, shifts: Tensor) -> None:
        """Rotate the points of `pixels` in place, as when they move `shifts` columns right."""
        angles = shifts * (math.tau * self.table.revolutions / self.table.column_indices.shape[1])
        cos, sin, (x, y) = angles.cos(), angles.sin(), pixels[1:3]
        rotated = torch.stack([cos * x + sin * y, cos * y - sin * x])
        pixels[1:3] = rotated.masked_fill_(pixels[0] <= 0, -1)

    def _draw_rectangles(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Mask 2 to 5 rectangles, each up to 1/4 of the height and 1/16 of the width."""
        height, width = self.table.pixels.shape[1], self.table.column_indices.shape[1]
        counts = self._draw_integers(_MIN_RECTANGLES, _MAX_RECTANGLES + 1) * self._draw_choice()

        def draw_interval(indices: Tensor, size: int, max_length: int) -> Tensor:
            start = self._draw_integers(0, size)
            stop = start + self._draw_integers(1, max(max_length, 1) + 1)
            return (indices >= start) & (indices < stop)

        masks = [
            (draw_interval(rows, height, height // 4) & (counts > index))
            & draw_interval(columns % width, width, width // 16)
            for index in range(_MAX_RECTANGLES)
        ]
        return torch.stack(masks).any(0)

    def _draw_noise(self, pixels: Tensor) -> Tensor:
        """Draw standard normal noise for the filled `pixels` of about half the samples, else 0."""
        noise = torch.randn(pixels.shape[1:], generator=self.generator, device=pixels.device)
        return noise * ((pixels[0] > 0) & self._draw_choice())

    def _draw_choice(self) -> Tensor:
        return self._draw_uniform() < 0.5

    def _draw_uniform(self, shape: torch.Size | None = None) -> Tensor:
        shape = shape or self.scans.shape
        return torch.rand(shape, generator=self.generator, device=self.scans.device)

    def _draw_integers(self, low: int, high: int) -> Tensor:
        shape, device = self.scans.shape, self.scans.device
        return torch.randint(low, high, shape, generator=self.generator, device=device)
