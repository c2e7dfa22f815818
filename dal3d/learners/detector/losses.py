"""The loss of each stage. Target boxes are [B, K, 7], padded with zeros; their classes [B, K]."""

import torch
from torch import Tensor
from torch.nn import functional

from dal3d import ops
from dal3d.learners.detector import geometry
from dal3d.learners.detector.network import DetectorOutput, Proposals

_MIN_HEATMAP_VALUE = 0.2  # Cells below it are too far from a centre to regress its box.
_BOX_WEIGHTS = (1, 1.5, 3, 3, 1, 3)  # Size and yaw errors are numerically small.
# A proposal is background up to the first IoU, and fully positive from the second.
_BACKGROUND_IOU, _OBJECT_IOU = 0.2, 0.6
# Metres. Without it, a proposal that misses a pedestrian by one map cell would be background.
_MIN_MATCHING_SIDE = 1.5


def compute_proposal_loss(proposals: Proposals, boxes: Tensor, cell_size: float) -> Tensor:
    """Sum a focal loss against a Gaussian heatmap of `boxes` and an L1 loss near its peaks."""
    cells, dense = proposals.cells, proposals.dense
    x, y, _, length, _, _, yaw = boxes[:, None].unbind(-1)
    along, across = geometry.rotate_xy(cells[..., :1] - x, cells[..., 1:] - y, -yaw)
    along = along / (length / 6).clamp(min=0.7 * cell_size)
    across = across / (0.7 * cell_size)
    distance = (along.square() + across.square()).clamp(max=50)  # Avoids subnormals in exp.
    heatmap, nearest = ((-distance / 2).exp() * (length > 0)).max(-1)
    positive = heatmap > _MIN_HEATMAP_VALUE
    # Nothing is labelled outside the field of view, so cells there are not negatives.
    supervised = positive | (proposals.view_distance <= 0)
    logits = dense[..., 0]
    errors = functional.binary_cross_entropy_with_logits(logits, heatmap, reduction="none")
    objectness = (errors * (logits.sigmoid() - heatmap).square() * supervised).sum()

    frame, index = positive.nonzero(as_tuple=True)
    matched, weights = boxes[frame, nearest[frame, index]], heatmap[frame, index, None]
    angle = 2 * matched[:, 6:]
    targets = [
        matched[:, :2] - cells[frame, index],
        matched[:, 3:5].log(),
        angle.cos(),
        angle.sin(),
    ]
    box_errors = (dense[frame, index, 1:] - torch.cat(targets, 1)).abs()
    regression = (box_errors * weights * dense.new_tensor(_BOX_WEIGHTS)).sum()
    return (4 * objectness + regression) / weights.sum().clamp(min=1)


def compute_refinement_loss(output: DetectorOutput, boxes: Tensor, classes: Tensor) -> Tensor:
    """Sum the class loss of each proposal in `output`, and positives' box and direction losses."""
    proposed, valid = output.proposals.boxes, output.proposals.valid
    iou, match = ops.box_iou(_widen_boxes(proposed), _widen_boxes(boxes), "bev").max(-1)
    soft_label = ((iou - _BACKGROUND_IOU) / (_OBJECT_IOU - _BACKGROUND_IOU)).clamp(0, 1)
    log_probs = output.logits.log_softmax(-1)
    target_log_probs = log_probs.gather(-1, classes.gather(1, match)[..., None])[..., 0]
    class_loss = -(
        (soft_label * target_log_probs + (1 - soft_label) * log_probs[..., 0]) * valid
    ).sum()

    frame, index = (valid & (soft_label > 0)).nonzero(as_tuple=True)
    matched, proposed = boxes[frame, match[frame, index]], proposed[frame, index]
    residuals = output.residuals[frame, index]
    targets = geometry.encode_boxes(matched, proposed, as_corners=residuals.shape[-1] > 7)
    regression = (
        functional.smooth_l1_loss(residuals, targets, reduction="none", beta=0.1).mean(1).sum()
    )
    is_reversed = ((matched[:, 6] - proposed[:, 6]).cos() < 0).float()
    direction_loss = functional.binary_cross_entropy_with_logits(
        output.direction_logits[frame, index], is_reversed, reduction="sum"
    )
    return 2 * class_loss / valid.sum().clamp(min=1) + (regression + 0.2 * direction_loss) / max(
        1, len(matched)
    )


def _widen_boxes(boxes: Tensor) -> Tensor:
    """Grow the length and width of `boxes` to `_MIN_MATCHING_SIDE`; padding stays empty."""
    sides = boxes[..., 3:5].clamp(min=_MIN_MATCHING_SIDE) * boxes[..., 3:5].sign()
    return torch.cat([boxes[..., :3], sides, boxes[..., 5:]], -1)
