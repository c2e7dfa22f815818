"""Decode detection heads cell by cell, without the top-k and NMS that would differ per pass."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dal3d.data import Boxes
from dal3d.scoring.model.prediction import Prediction

# The logit of a class that a head does not predict. Its probability is 0 in float32.
_ABSENT_LOGIT = -200.0


def make_sigmoid_prediction(logits: Tensor, boxes: Tensor, **fields: object) -> Prediction:
    """Return the Prediction for `logits` [B, N, C] and decoded `boxes` [B, N, 7 or more]."""
    return Prediction(
        logits=logits,
        boxes=boxes[..., :7],
        kind="sigmoid",
        class_axis=-1,
        **fields,  # type: ignore[arg-type]
    )


def flatten_map(values: Tensor, width: int | None = None) -> Tensor:
    """Reshape `values` [B, A * width, H, W] to [B, H * W * A, width]. By default A is 1."""
    return values.permute(0, 2, 3, 1).reshape(len(values), -1, width or values.shape[1])


def concatenate_head_logits(logits: Sequence[Tensor], class_indices: Sequence[Tensor]) -> Tensor:
    """Join each head's `logits` [B, N, c], for its `class_indices` [c], into [B, sum of N, C]."""
    class_count, parts = sum(map(len, class_indices)), []
    for head_logits, indices in zip(logits, class_indices, strict=True):
        # Column 0 of the padded logits stands for every class of the other heads.
        columns = torch.zeros(class_count, dtype=torch.int64, device=head_logits.device)
        columns[indices.long()] = torch.arange(1, len(indices) + 1, device=columns.device)
        parts.append(F.pad(head_logits, (1, 0), value=_ABSENT_LOGIT).index_select(2, columns))
    return torch.cat(parts, 1)


def decode_center_boxes(
    offset: Tensor,
    z: Tensor,
    size: Tensor,
    yaw: Tensor,
    cell_size: Sequence[float],
    origin: Sequence[float],
) -> Tensor:
    """Return a box [B, H * W, 7] for each heatmap cell.

    `offset` [B, 2, H, W] is the centre's x and y relative to its cell, in cells. `z`, `size` and
    `yaw` have 1, 3 and 1 channels. `cell_size` and `origin` are x, y in metres.
    """
    offset = offset.float()  # Half precision resolves only 1/4 of a cell at index 256.
    rows, columns = (torch.arange(length, device=offset.device) for length in offset.shape[2:])
    x = (offset[:, :1] + columns) * float(cell_size[0]) + float(origin[0])
    y = (offset[:, 1:] + rows[:, None]) * float(cell_size[1]) + float(origin[1])
    return flatten_map(torch.cat([x, y, z, size, yaw], 1))


def make_boxes(
    values: Tensor, scores: Tensor, classes: Tensor, class_names: Sequence[str] | None
) -> Boxes:
    """Copy one frame's detections to the CPU. Without `class_names`, names are class indices."""
    names = tuple(class_names[index] if class_names else str(index) for index in classes.tolist())
    return Boxes(values[:, :7].float().cpu(), names, scores=scores.float().cpu())
