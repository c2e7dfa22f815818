"""The channels of a range image, and their standardisation as a network's first layer."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

CHANNELS = ("range", "x", "y", "z", "intensity")


class Standardise(nn.Module):
    """Selects and standardises channels of range images [B, 5, H, W]; empty pixels become 0."""

    channels: Tensor
    mean: Tensor
    std: Tensor
    is_channels_last = True

    def __init__(self, inputs: Sequence[str], mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        channels = torch.tensor([CHANNELS.index(name) for name in inputs])
        self.selects_channels = tuple(inputs) != CHANNELS
        self.register_buffer("channels", channels, persistent=False)
        self.register_buffer("mean", torch.tensor(mean)[channels, None, None])
        self.register_buffer("std", torch.tensor(std)[channels, None, None])

    def forward(self, image: Tensor) -> Tensor:
        selected = image.index_select(1, self.channels) if self.selects_channels else image
        scaled = (selected - self.mean).div_(self.std).mul_((image[:, :1] > 0).to(image.dtype))
        if self.is_channels_last:
            return scaled.contiguous(memory_format=torch.channels_last)
        return scaled


def estimate_channel_statistics(
    images: Iterable[Tensor],
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return each channel's mean and standard deviation over the returns of `images` [5, H, W].

    A constant channel gets a standard deviation of 1.
    """
    moments = np.zeros((3, len(CHANNELS)))
    for image in images:
        pixels = image.flatten(1).numpy()
        values = pixels.compress(pixels[0] > 0, axis=1)
        moments[0] += values.shape[1]
        moments[1:] += [values.sum(1, np.float64), np.square(values).sum(1, np.float64)]
    mean, mean_square = moments[1:] / moments[0].clip(min=1)
    std = np.sqrt((mean_square - mean**2).clip(min=0))
    return tuple(mean.tolist()), tuple(np.where(std > 1e-3, std, 1).tolist())
