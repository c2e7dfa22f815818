"""SqueezeSegV2 (Wu, Zhou, Zhao, Yue and Keutzer, 2018) without its CRF."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from dal3d.learners.segmentation.segmenter import DUONG_PRESET, SMALL_PRESET, RangeSegmenter


def _build_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: tuple[int, int] = (1, 1)
) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, kernel_size // 2
    ), nn.BatchNorm2d(out_channels)


def _build_width_pool() -> nn.Module:
    return nn.MaxPool2d(3, stride=(1, 2), padding=1)


def _max_pool_7x7(x: Tensor) -> Tensor:
    """Compute `max_pool2d(x, 7, stride=1, padding=3)` in 6 comparisons per value instead of 48."""
    if x.requires_grad:  # Pooling's backward pass is a cheap scatter; that of `maximum` is not.
        return functional.max_pool2d(functional.max_pool2d(x, (1, 7), 1, (0, 3)), (7, 1), 1, (3, 0))
    x = functional.pad(x, (3, 3, 3, 3), value=-torch.inf)
    for dim in (2, 3):
        for shift in (1, 2, 3):  # The window grows to 2, 4 and 7.
            length = x.shape[dim] - shift
            x = torch.maximum(x.narrow(dim, 0, length), x.narrow(dim, shift, length))
    return x


class _ContextAggregation(nn.Module):
    """Gates each feature by its 7x7 neighbourhood, so that missing returns matter less."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            *_build_conv_norm(channels, channels // 16),
            nn.ReLU(inplace=True),
            *_build_conv_norm(channels // 16, channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        gate: Tensor = self.gate(_max_pool_7x7(x)).sigmoid_()
        return gate * x if gate.requires_grad else gate.mul_(x)


class _Fire(nn.Module):
    """A squeeze layer, which doubles the width if `upsample`, then parallel 1x1 and 3x3 layers."""

    def __init__(
        self, in_channels: int, squeeze_channels: int, out_channels: int, upsample: bool = False
    ) -> None:
        super().__init__()
        self.squeeze = nn.Sequential(
            *_build_conv_norm(in_channels, squeeze_channels), nn.ReLU(inplace=True)
        )
        if upsample:
            self.squeeze.append(
                nn.ConvTranspose2d(squeeze_channels, squeeze_channels, (1, 4), (1, 2), (0, 1))
            )
            self.squeeze.append(nn.ReLU(inplace=True))
        self.narrow = nn.Sequential(*_build_conv_norm(squeeze_channels, out_channels // 2))
        self.wide = nn.Sequential(*_build_conv_norm(squeeze_channels, out_channels // 2, 3))

    def forward(self, x: Tensor) -> Tensor:
        x = self.squeeze(x)
        # With one ReLU after the cat, BatchNorm would get strided gradients, which is far slower.
        return torch.cat([self.narrow(x).relu_(), self.wide(x).relu_()], 1)


class SqueezeSegV2(nn.Module):
    """Range images [B, in_channels, H, W] to logits [B, class_count, H, W]; W is a multiple of 16.

    It computes `head(dropout(extract_features(image)))`, with the only dropout as in Duong et al.
    """

    def __init__(self, in_channels: int = 5, class_count: int = 20, dropout: float = 0.2) -> None:
        super().__init__()
        self.bypass = nn.Sequential(*_build_conv_norm(in_channels, 64))
        self.down = nn.ModuleList(
            [
                nn.Sequential(
                    *_build_conv_norm(in_channels, 64, 3, stride=(1, 2)),
                    nn.ReLU(inplace=True),
                    _ContextAggregation(64),
                ),
                nn.Sequential(
                    _build_width_pool(),
                    _Fire(64, 16, 128),
                    _ContextAggregation(128),
                    _Fire(128, 16, 128),
                    _ContextAggregation(128),
                ),
                nn.Sequential(_build_width_pool(), _Fire(128, 32, 256), _Fire(256, 32, 256)),
            ]
        )
        self.bottom = nn.Sequential(
            _build_width_pool(),
            _Fire(256, 48, 384),
            _Fire(384, 48, 384),
            _Fire(384, 64, 512),
            _Fire(512, 64, 512),
        )
        self.up = nn.ModuleList(
            [
                _Fire(512, 64, 256, upsample=True),
                _Fire(256, 32, 128, upsample=True),
                _Fire(128, 16, 64, upsample=True),
                _Fire(64, 16, 64, upsample=True),
            ]
        )
        self.dropout = nn.Dropout2d(dropout)
        self.head = nn.Conv2d(64, class_count, 3, padding=1)

    def extract_features(self, image: Tensor) -> Tensor:
        """Map `image` to the dropout's input, [B, 64, H, W]."""
        skips: list[Tensor] = [self.bypass(image)]
        x = image
        for down in self.down:
            x = down(x)
            skips.append(x)
        x = self.bottom(x)
        for up in self.up:
            upsampled: Tensor = up(x)
            x = upsampled + skips.pop() if upsampled.requires_grad else upsampled.add_(skips.pop())
        return x

    def forward(self, image: Tensor) -> Tensor:
        logits: Tensor = self.head(self.dropout(self.extract_features(image)))
        return logits


@dataclass(frozen=True, kw_only=True)
class SqueezeSegLearner(RangeSegmenter):
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "small": {**SMALL_PRESET, "dropout": False},
        "paper": {**DUONG_PRESET, "dropout": False},
    }

    def backbone(self, in_channels: int, classes: int) -> nn.Module:
        return SqueezeSegV2(in_channels, classes)
