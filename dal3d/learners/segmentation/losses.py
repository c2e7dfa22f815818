"""Losses of logits [B, C, *cells] against class ids [B, *cells]. Negative ids are ignored."""

import torch
from torch import Tensor
from torch.nn import functional


def compute_weighted_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Average the cross-entropy by class `weights` [C]; 0, not NaN, if all `labels` are ignored."""
    class_ids = labels.clamp(min=0)
    weight = weights[class_ids] * (labels >= 0)
    log_probs = logits.float().movedim(1, -1).log_softmax(-1)
    losses = -log_probs.gather(-1, class_ids[..., None]).squeeze(-1)
    return (losses * weight).sum() / weight.sum().clamp(min=1e-12)


def compute_lovasz_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute a convex surrogate of 1 - mIoU over the classes in `labels` (Berman et al., 2018)."""
    valid = labels >= 0
    probs, labels = logits.movedim(1, -1)[valid].float().softmax(-1), labels[valid]
    present_classes = labels.unique()
    one_hot = labels == present_classes[:, None]
    errors = (one_hot.float() - probs.T[present_classes]).abs()
    order = _argsort_descending(errors.detach())
    errors, one_hot = errors.gather(1, order), one_hot.gather(1, order)
    # 1 - IoU if only the k cells of largest error were wrong; its increments weight the errors.
    class_sizes = one_hot.sum(1, keepdim=True)
    unions = class_sizes + torch.logical_not(one_hot).cumsum(1)
    jaccard = 1 - (class_sizes - one_hot.cumsum(1)) / unions
    increments = functional.pad(jaccard, (1, 0)).diff()
    return torch.sum(errors * increments) / max(len(present_classes), 1)


def _argsort_descending(errors: Tensor) -> Tensor:
    if errors.is_cpu:  # NumPy's sort is vectorised, and several times as fast as torch's.
        return torch.from_numpy(errors.neg().numpy().argsort())
    return errors.argsort(descending=True)
