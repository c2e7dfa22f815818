"""A small convolutional model with several heads."""

from torch import nn

from tests.scoring.helpers import (
    FunctionModel,
    randn,
)

IMAGES = randn(4, 5, 8, 16)


def make_image_model(forward):
    return FunctionModel(
        forward,
        conv=nn.Conv2d(5, 16, 1),
        drop=nn.Dropout2d(0.3),
        head=nn.Conv2d(16, 4, 1),
        wide=nn.Conv2d(16, 16, 1),
        deconv=nn.ConvTranspose2d(16, 4, 1),
        gate=nn.Linear(16, 16),
        linear=nn.Linear(16, 4),
        box=nn.Linear(16, 8),
    )


def compute_features(net, x):
    return net.drop(net.conv(x))
