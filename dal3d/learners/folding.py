"""Batch norm folding, for faster inference."""

import copy

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def fold_batch_norm(network: nn.Module) -> nn.Module:
    """Copy `network` in eval mode, fusing each Conv2d and BatchNorm2d pair of a Sequential.

    Outputs agree to rounding and modules keep their names, so dropout sites are unchanged.
    """
    folded = copy.deepcopy(network).eval()
    # A subclass of Sequential or Conv2d may have a forward of its own.
    for layers in [module for module in folded.modules() if type(module) is nn.Sequential]:
        for i in range(len(layers) - 1):
            conv, norm = layers[i], layers[i + 1]
            if (
                type(conv) is nn.Conv2d
                and type(norm) is nn.BatchNorm2d
                and norm.track_running_stats
            ):
                layers[i], layers[i + 1] = fuse_conv_bn_eval(conv, norm), nn.Identity()
    return folded
