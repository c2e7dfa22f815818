"""Total variance of regressed boxes over T stochastic passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dal3d.ops import _native
from dal3d.ops._internal.checks import (
    TensorLike,
    as_floats,
    as_mask,
    as_tensor,
    is_integer,
    pack_outputs,
)
from dal3d.ops.cells import Cells, aggregate_if_requested, allocate_cells

MAX_BOX_PARAMETERS = 63  # the angle mask is an int64


def total_variance(
    boxes: TensorLike,
    *,
    angles: Sequence[int] = (),
    aggregate: str | None = None,
    mask: TensorLike | None = None,
) -> Tensor:
    """Compute the trace of each box's covariance over passes: [B, N], or [B] when aggregated.

    boxes: [T, B, N, D]. A box with a non-finite parameter scores NaN.
    angles: the indices of parameters that are angles in radians, such as (6,) for yaw. These use
        wrapped deviations from their circular mean, so +3.13 and -3.13 are close.
    aggregate: as for `Cells.aggregate`.
    mask: boolean [B, N]. Boxes where it is false score 0 and are not aggregated.
    """
    tensor = _as_boxes(boxes)
    cells = _score_boxes(tensor, _get_angle_columns(angles, tensor), mask)
    return aggregate_if_requested(cells, aggregate)


class VarianceStream:
    """The streaming form of `total_variance`.

    Only the angles of each pass are stored, since their deviations need the final circular mean.
    """

    def __init__(self, angles: Sequence[int] = ()) -> None:
        self._angles = angles
        self._angle_passes: list[Tensor] = []
        self._moments: Tensor | None = None  # [2, B, N, D]: Welford's mean and sum of squares
        self.pass_count = 0

    def add(self, boxes: TensorLike) -> None:
        """Accumulate `boxes` [t, B, N, D]. For a single pass, use `boxes[None]`."""
        tensor = _as_boxes(boxes)
        if self._moments is None:
            with torch.inference_mode(False):  # later passes may be added outside inference mode
                self._moments = tensor.new_zeros((2, *tensor.shape[1:]), dtype=torch.float64)
        shape, device = self._moments.shape[1:], self._moments.device
        if (tensor.shape[1:], tensor.device) != (shape, device):
            raise ValueError(
                f"each pass must be {list(shape)} on {device} like the first, "
                f"got {list(tensor.shape[1:])} on {tensor.device}"
            )
        if columns := _get_angle_columns(self._angles, tensor):
            self._angle_passes.append(torch.stack([tensor[..., d].float() for d in columns], -1))
        mean, squares = self._moments
        for pass_boxes in tensor:
            self.pass_count += 1
            delta = pass_boxes - mean
            mean.add_(delta, alpha=1 / self.pass_count)
            squares.addcmul_(delta, delta, value=1 - 1 / self.pass_count)

    def cells(self, mask: TensorLike | None = None) -> Cells:
        """Score the passes added so far, with `mask` as for `total_variance`. More may be added."""
        if self._moments is None:
            raise ValueError("no passes have been added yet; call add() first")
        variances = (self._moments[1] / self.pass_count).nan_to_num_(torch.nan, posinf=torch.nan)
        for d in _get_angle_columns(self._angles, variances):
            variances[..., d] = 0
        scores = variances.sum(-1).float()
        if self._angle_passes:
            angles = torch.cat(self._angle_passes)
            scores += _score_boxes(angles, range(angles.shape[-1]), None).scores
        valid = as_mask(mask, scores.shape, scores.device)
        if valid is None:
            return Cells(scores, torch.zeros_like(scores, dtype=torch.int32), 1)
        return Cells(scores.where(valid, 0), valid.int() - 1, 1)


def _as_boxes(boxes: TensorLike) -> Tensor:
    tensor = as_tensor("boxes", boxes)
    if tensor.dtype != torch.float64:
        tensor = as_floats("boxes", tensor)
    shape = tensor.shape
    if len(shape) != 4 or shape[0] == 0 or not 1 <= shape[3] <= MAX_BOX_PARAMETERS:
        hint = "; for one box per sample, use boxes[:, :, None]" if len(shape) == 3 else ""
        raise ValueError(
            f"boxes must be [T, B, N, D] with T >= 1 and 1 <= D <= {MAX_BOX_PARAMETERS}, "
            f"got {list(shape)}{hint}"
        )
    return tensor


def _get_angle_columns(angles: Sequence[int], boxes: Tensor) -> list[int]:
    parameter_count = boxes.shape[-1]
    indices = as_tensor("angles", angles).tolist() if hasattr(angles, "shape") else angles  # type: ignore[arg-type]
    if not isinstance(indices, Sequence) or not all(
        is_integer(d) and -parameter_count <= d < parameter_count for d in indices
    ):
        raise ValueError(
            f"angles must list indices of a box's {parameter_count} parameters, such as "
            f"({parameter_count - 1},); got {angles!r}"
        )
    return sorted({int(d) % parameter_count for d in indices})


def _score_boxes(boxes: Tensor, angles: Sequence[int], mask: TensorLike | None) -> Cells:
    mask = as_mask(mask, boxes.shape[1:3], boxes.device)
    if boxes.dtype == torch.float64:  # world coordinates would lose precision in float32
        boxes = (boxes - boxes[:1]).float()
    return Cells(*_compute_variance(boxes, sum([1 << d for d in angles]), mask), 1)


def _allocate_outputs(boxes: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return allocate_cells(boxes.shape[1:3], boxes.device)


@_native.register_operator("variance", _allocate_outputs)
def _compute_variance(boxes: Tensor, angle_mask: int, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    scores, labels = _allocate_outputs(boxes)
    fields = pack_outputs(boxes.transpose(2, 3), merge_frames=True)
    _native.launch("variance", boxes.device, fields, angle_mask, (mask, scores, labels))
    return scores, labels
