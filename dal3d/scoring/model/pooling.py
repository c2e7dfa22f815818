"""Global average pooling of features into embeddings."""

import torch
from torch import Tensor


def average_over_cells(features: Tensor, axis: int = 1) -> Tensor:
    """Average `features` over every axis but 0 and `axis`, into a new float32 tensor [B, K]."""
    cell_axes = [i for i in range(1, features.ndim) if i != axis % features.ndim]
    if not cell_axes:
        return features.to(torch.float32, copy=True)
    if len(cell_axes) > 1 and features.stride(axis) == 1:
        # Compiled, one reduction would read all of a channels-last map for every few channels.
        rows = features.movedim(axis, -1).mean(-2, dtype=torch.float32)
        return rows.flatten(1, -2).mean(1)
    return features.mean(cell_axes, dtype=torch.float32)
