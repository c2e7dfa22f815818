"""SalsaNext (Cortinhal, Tzelepis and Aksoy, 2020), a segmenter of range images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dal3d.learners.segmentation.segmenter import DUONG_PRESET, SMALL_PRESET, RangeSegmenter


def _build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int, dilation: int = 1
) -> nn.Sequential:
    """Build a size-preserving convolution of `kernel_size`, its activation, then batch norm."""
    padding = dilation * (kernel_size - 1) // 2
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=padding, dilation=dilation),
        nn.LeakyReLU(inplace=True),
        nn.BatchNorm2d(out_channels),
    )


def _build_projection(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 1), nn.LeakyReLU(inplace=True))


def _build_dropout(p: float | None) -> nn.Module:
    return nn.Identity() if p is None else nn.Dropout2d(p)


class _ContextBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.project = _build_projection(in_channels, out_channels)
        self.residual = nn.Sequential(
            _build_conv_block(out_channels, out_channels, 3),
            _build_conv_block(out_channels, out_channels, 3, 2),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.project(x)
        return torch.add(x, self.residual(x))


class _DilatedStack(nn.Module):
    """Three convolutions of growing receptive field, and a 1x1 convolution of their outputs."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.near = _build_conv_block(in_channels, out_channels, 3)
        self.middle = _build_conv_block(out_channels, out_channels, 3, 2)
        self.far = _build_conv_block(out_channels, out_channels, 2, 2)
        self.mix = _build_conv_block(3 * out_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        near = self.near(x)
        middle = self.middle(near)
        mixed: Tensor = self.mix(torch.cat([near, middle, self.far(middle)], 1))
        return mixed


class _DownBlock(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, p: float | None, pool: bool = True
    ) -> None:
        super().__init__()
        self.project = _build_projection(in_channels, out_channels)
        self.stack = _DilatedStack(in_channels, out_channels)
        self.dropout = _build_dropout(p)
        self.pool = nn.AvgPool2d(3, stride=2, padding=1) if pool else nn.Identity()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Map `x` to the next block's input and the skip connection, which bypasses dropout."""
        skip = self.project(x) + self.stack(x)
        return self.pool(self.dropout(skip)), skip


class _UpBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, p: float | None) -> None:
        super().__init__()
        self.shuffle = nn.PixelShuffle(2)
        self.dropout_in = _build_dropout(p)
        self.dropout_joined = _build_dropout(p)
        self.stack = _DilatedStack(in_channels // 4 + 2 * out_channels, out_channels)
        self.dropout_out = _build_dropout(p)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        joined = torch.cat([self.dropout_in(self.shuffle(x)), skip], 1)
        out: Tensor = self.dropout_out(self.stack(self.dropout_joined(joined)))
        return out


class SalsaNext(nn.Module):
    """Range images [B, in_channels, H, W] to logits [B, class_count, H, W].

    W is a multiple of 16, and H is padded to one. At `channels=32` it is the published network,
    with 6.71 M parameters and 13 dropout sites, without the final softmax.
    """

    def __init__(
        self, in_channels: int = 5, class_count: int = 20, dropout: float = 0.2, channels: int = 32
    ) -> None:
        super().__init__()
        c = channels
        self.context = nn.Sequential(
            _ContextBlock(in_channels, c), _ContextBlock(c, c), _ContextBlock(c, c)
        )
        self.down = nn.ModuleList(
            [
                _DownBlock(c, 2 * c, None),
                _DownBlock(2 * c, 4 * c, dropout),
                _DownBlock(4 * c, 8 * c, dropout),
                _DownBlock(8 * c, 8 * c, dropout),
            ]
        )
        self.bottom = _DownBlock(8 * c, 8 * c, dropout, pool=False)
        self.up = nn.ModuleList(
            [
                _UpBlock(8 * c, 4 * c, dropout),
                _UpBlock(4 * c, 4 * c, dropout),
                _UpBlock(4 * c, 2 * c, dropout),
                _UpBlock(2 * c, c, None),
            ]
        )
        self.head = nn.Conv2d(c, class_count, 1)

    def forward(self, image: Tensor) -> Tensor:
        height = image.shape[2]
        padding = -height % 16
        x = self.context(nn.functional.pad(image, (0, 0, 0, padding)) if padding else image)
        skips = []
        for down in self.down:
            x, skip = down(x)
            skips.append(skip)
        x, _ = self.bottom(x)
        for up in self.up:
            x = up(x, skips.pop())
        logits: Tensor = self.head(x[:, :, :height] if padding else x)
        return logits


@dataclass(frozen=True, kw_only=True)
class SalsaNextLearner(RangeSegmenter):
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "small": {**SMALL_PRESET, "channels": 8, "learning_rate": 0.01},
        "paper": DUONG_PRESET,
    }

    channels: int = 32
    lovasz: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= self.channels <= 256 or self.channels % 2:
            raise ValueError(f"channels must be an even number from 2 to 256, got {self.channels}")

    def backbone(self, in_channels: int, classes: int) -> nn.Module:
        return SalsaNext(in_channels, classes, channels=self.channels)
