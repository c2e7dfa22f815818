"""ResNet-8, up-sampled by 2."""

import torch
from torch import Tensor, nn


def _build_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> list[nn.Module]:
    layer = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False
    )
    return [layer, nn.BatchNorm2d(out_channels)]


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_build_conv_norm(in_channels, out_channels, 3, stride),
            nn.ReLU(True),
            *_build_conv_norm(out_channels, out_channels, 3),
        )
        # Pooled first, as in ResNet-D. A strided 1x1 convolution of few channels, channels-last,
        # corrupts the heap in torch's CPU backward pass.
        pool = [nn.AvgPool2d(stride, ceil_mode=True)] * (stride > 1)
        projection = (
            _build_conv_norm(in_channels, out_channels, 1) if in_channels != out_channels else []
        )
        self.shortcut = nn.Sequential(*pool, *projection)

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu_(self.body(features).add_(self.shortcut(features)))


class Backbone(nn.Module):
    """Maps [B, in_channels, X, Y] to [B, channels[1], X / stride, Y / stride]; stride is 2 or 4.

    A lateral connection from the first block restores the detail needed to localise a box.
    """

    def __init__(self, in_channels: int, channels: tuple[int, int, int], stride: int) -> None:
        super().__init__()
        first, second, third = channels
        self.fine = nn.Sequential(
            *_build_conv_norm(in_channels, first, 4, 2),
            nn.ReLU(True),
            _ResidualBlock(first, first, stride // 2),
        )
        self.coarse = nn.Sequential(
            _ResidualBlock(first, second, 2),
            _ResidualBlock(second, third, 1),
            nn.ConvTranspose2d(third, second, 2, 2, bias=False),
            nn.BatchNorm2d(second),
        )
        self.lateral = nn.Conv2d(first, second, 1)

    def forward(self, maps: Tensor) -> Tensor:
        fine = self.fine(maps)
        coarse = self.coarse(fine)[..., : fine.shape[2], : fine.shape[3]]
        return torch.relu_(self.lateral(fine).add_(coarse))
