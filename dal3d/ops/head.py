"""Fused channel dropout, linear layer and uncertainty reduction."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from dal3d.common.config import validate_choice
from dal3d.ops import _native
from dal3d.ops._internal.checks import (
    DTYPES,
    TensorLike,
    as_count,
    as_floats,
    as_mask,
    as_number,
    as_tensor,
)
from dal3d.ops.cells import Cells, allocate_cells
from dal3d.ops.reduction import get_method_codes

MAX_CLASSES = 256  # over all anchors
MAX_ANCHORS = 64
# As in csrc/head/contract.h.
_CLASS_BLOCK = 4
_PASS_BLOCK = 20
_FILTER_FLOATS = {1: 1, 3: 12}


class LinearHead:
    """T passes of channel dropout followed by one linear layer, scored without storing logits.

    Construct it once, since it packs the weights, and call `cells` for each batch.

    weight: [C, K], or [C, K, k, k] for a convolution with k = 1 or 3, stride 1 and "same" zero
        padding.
    bias: [C] or None.
    keep: boolean [T, K], the channels that each pass keeps.
    scale: dropout's multiplier for the kept channels, 1 / (1 - p).
    anchor_count: for a detector's anchor head, the number A of consecutive groups of output
        channels. Each is scored as its own cell with C / A classes, so cells are [B, *cells, A].
    """

    def __init__(
        self,
        weight: TensorLike,
        bias: TensorLike | None,
        keep: TensorLike,
        scale: float,
        anchor_count: int | None = None,
    ) -> None:
        weight, keep = as_floats("weight", weight).float(), as_tensor("keep", keep)
        if not self.supports_weight(weight):
            raise ValueError(
                f"weight must be [C, K], [C, K, 1, 1] or [C, K, 3, 3] with 1 <= C <= "
                f"{MAX_CLASSES} and K >= 1, got {list(weight.shape)}"
            )
        class_count, channel_count = weight.shape[:2]
        bias = weight.new_zeros(class_count) if bias is None else as_floats("bias", bias)
        if bias.shape != (class_count,):
            raise ValueError(
                f"bias must be [{class_count}] to match weight, got {list(bias.shape)}"
            )
        if keep.dtype != torch.bool or keep.shape[1:] != (channel_count,) or len(keep) == 0:
            raise ValueError(
                f"keep must be boolean [T, {channel_count}] with T >= 1, "
                f"got {keep.dtype} {list(keep.shape)}"
            )
        self._anchor_shape = (
            [] if anchor_count is None else [as_count("anchor_count", anchor_count, MAX_ANCHORS)]
        )
        if class_count % math.prod(self._anchor_shape):
            raise ValueError(
                f"anchor_count must divide weight's {class_count} output channels, "
                f"got {anchor_count}"
            )
        size = weight.shape[-1] if weight.dim() == 4 else 1
        self._sizes = class_count, size, len(keep)

        filters = weight.reshape(class_count, channel_count, -1) * as_number("scale", scale)
        filters = pad(filters, (0, _FILTER_FLOATS[size] - size * size))
        self._weights = _pack_blocks(filters, _CLASS_BLOCK)
        self._bias = _pack_blocks(bias.to(weight)[:, None], _CLASS_BLOCK)
        self._keep = _pack_blocks(keep.to(weight), _PASS_BLOCK)

    @staticmethod
    def supports_weight(weight: Tensor) -> bool:
        """Return whether the kernel supports the shape of `weight`."""
        shape = tuple(weight.shape)
        has_valid_filter = len(shape) >= 2 and shape[2:] in ((), (1, 1), (3, 3))
        return has_valid_filter and 1 <= shape[0] <= MAX_CLASSES and shape[1] >= 1

    def cells(
        self,
        features: TensorLike,
        score: str = "bald",
        *,
        kind: str = "logits",
        mask: TensorLike | None = None,
        probabilities: Tensor | None = None,
    ) -> Cells:
        """Score each cell of `features`.

        features: [B, K, *cells], taken before the dropout; [B, K, H, W] for a 3x3 convolution.
        score, kind, mask: as for `uncertainty`, except that `kind` cannot be "probs".
        probabilities: a contiguous float32 [B, *cells, C] output for the mean prediction over the
            passes, masked or not; NaN where that is not a distribution.
        """
        validate_choice("LinearHead kind", kind, ("logits", "log_probs", "sigmoid"))
        tensor = as_floats("features", features)
        class_count, size, _ = self._sizes
        channel_count = self._keep.shape[1]
        if tensor.shape[1:2] != (channel_count,) or (size == 3 and tensor.dim() != 4):
            axes = "H, W" if size == 3 else "*cells"
            raise ValueError(
                f"features must be [B, {channel_count}, {axes}], got {list(tensor.shape)}"
            )
        if tensor.device != self._weights.device:
            raise ValueError(
                f"features must be on {self._weights.device} like the weight, got {tensor.device}"
            )
        shape = tensor.shape[0], *tensor.shape[2:]
        mask = as_mask(mask, (*shape, *self._anchor_shape), tensor.device)
        packed = self._weights, self._bias, self._keep
        codes = get_method_codes(kind, score)
        if probabilities is not None:
            _validate_probabilities(probabilities, (*shape, class_count), tensor.device, score)
        scores, labels = _score_features(
            tensor, self._anchor_shape, *packed, *self._sizes, *codes, mask, probabilities
        )
        return Cells(scores, labels, class_count // math.prod(self._anchor_shape))


def _validate_probabilities(
    output: Tensor, shape: tuple[int, ...], device: torch.device, score: str
) -> None:
    if score == "variation_ratio":
        raise ValueError(
            "score='variation_ratio' counts votes and computes no probabilities; get them from "
            "another call with score='entropy'"
        )
    properties = tuple(output.shape), output.dtype, output.device, output.is_contiguous()
    if properties != (shape, torch.float32, device, True):
        raise ValueError(
            f"probabilities must be contiguous float32 {list(shape)} on {device}, got "
            f"{output.dtype} {list(output.shape)} with strides {output.stride()} on {output.device}"
        )


def _pack_blocks(rows: Tensor, block_size: int) -> Tensor:
    """Reshape `rows` [R, K, ...] to [R / block_size, K, block_size, ...], padding with zeros."""
    padded = torch.cat([rows, rows.new_zeros((-len(rows) % block_size, *rows.shape[1:]))])
    return torch.unflatten(padded, 0, (-1, block_size)).transpose(1, 2).contiguous()


def _as_image(features: Tensor) -> Tensor:
    """Flatten `features` for a 1x1 filter into one long row, which fills vectors and warps."""
    frame_count, channel_count, *cell_shape = features.shape
    row = features.reshape(frame_count, channel_count, 1, math.prod(cell_shape))
    if row.shape[3] == 1 or row.stride(0) == row.shape[3] * row.stride(3):
        return row.permute(1, 2, 0, 3).reshape(1, channel_count, 1, frame_count * row.shape[3])
    return row


def _allocate_outputs(
    features: Tensor, anchor_shape: list[int], *_: object
) -> tuple[Tensor, Tensor]:
    return allocate_cells((features.shape[0], *features.shape[2:], *anchor_shape), features.device)


@_native.register_operator("head", _allocate_outputs, mutates=["probabilities"])
def _score_features(
    features: Tensor,
    anchor_shape: list[int],
    weights: Tensor,
    bias: Tensor,
    keep: Tensor,
    class_count: int,
    size: int,
    pass_count: int,
    kind: int,
    score: int,
    mask: Tensor | None,
    probabilities: Tensor | None,
) -> tuple[Tensor, Tensor]:
    scores, labels = _allocate_outputs(features, anchor_shape)
    image = features if size == 3 else _as_image(features)
    fields = image, DTYPES[image.dtype], *image.shape, *image.stride()
    layer = weights, bias, keep, class_count, size, pass_count
    outputs = (mask, scores, labels), math.prod(anchor_shape), probabilities
    _native.launch("head", image.device, fields, *layer, kind, score, *outputs)
    return scores, labels
