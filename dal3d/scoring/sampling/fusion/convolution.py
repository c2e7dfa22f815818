"""Fuse a channel dropout with the convolutions after it, at min(p, 1 - p) of their cost.

Their input differs between passes only by the mask. A pass therefore reads only its kept channels
or, if p < 0.5, subtracts its dropped channels from the result without dropout. A detector's class,
box and direction heads share those channels, and the masked feature map is never written.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dal3d.scoring.sampling.masks import DropoutMask
from dal3d.scoring.sampling.tape import Tape, TapeSlot, TapeStep
from dal3d.scoring.sampling.tape.masked import TapeSource

_ATEN = torch.ops.aten
# A deferred layer is recorded as one of these, and any other as `convolution`.
_COMPOSITE_CONVOLUTIONS = {_ATEN.conv1d, _ATEN.conv2d, _ATEN.conv3d}
_MIN_FEATURE_BYTES = 1 << 20  # On smaller feature maps, replaying passes as one batch is faster.


def fuse_convolutions(tape: Tape, output_slots: list[int]) -> None:
    """Replace each `constant * mask` of `tape` that only convolutions read, and those."""
    for product in tape.steps:
        if not (masked := tape.find_masked_constant(product)):
            continue
        (features_slot, mask), slot = masked, product.outputs[0][0]
        features = tape.constants[features_slot]
        if slot in output_slots or not _is_channel_dropout(features, mask):
            continue
        heads = tape.list_consumers(slot)
        if heads and all(is_dense_convolution(head, features.ndim) for head in heads):
            slots = [head.outputs[0][0] for head in heads]
            strides = [tape.slot_strides[slot] for slot in slots]
            bind = functools.partial(_MaskedConvolutions, features_slot, mask, heads, strides)
            tape.replace_steps([product, *heads], TapeSource(slots, bind))


class _MaskedConvolutions:
    """The convolutions `heads` of `constants[features_slot]` [B, C, *cells] under `mask`.

    Their outputs get the recorded `strides`, which later views may require.
    """

    def __init__(
        self,
        features_slot: int,
        mask: DropoutMask,
        heads: list[TapeStep],
        strides: list[tuple[int, ...]],
        constants: Mapping[Any, Tensor],
    ) -> None:
        self._heads, self._strides, features = heads, strides, constants[features_slot]
        is_subtracted = mask.p is not None and mask.p < 0.5
        self._factor = -mask.scale if is_subtracted else mask.scale
        self._channels = mask.minority_features
        self._features = _make_contiguous(features)  # Each channel is gathered as one block.
        self._initial_values: list[Tensor] = []
        for head in heads:
            weight, bias, options = head.args[1], _get_argument(head, 2, None), head.args[3:]
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            if is_subtracted:
                initial = head.op(features, weight * mask.scale, bias, *options)
            else:
                initial = bias.view(-1, *[1] * (features.ndim - 2))
            self._initial_values.append(initial)

    def __call__(self, passes: slice) -> list[Tensor]:
        """Return each head's output [t, B, O, *cells] in the t `passes`."""
        pass_channels, outputs = self._channels[passes], []
        for head, strides, initial in zip(
            self._heads, self._strides, self._initial_values, strict=True
        ):
            shape = head.outputs[0][1]
            output = initial.new_empty_strided(
                (len(pass_channels), *shape), (shape.numel(), *strides)
            )
            outputs.append(output.copy_(initial))
        for index, channels in enumerate(pass_channels):
            if len(channels):
                gathered = self._features.index_select(1, channels)
                for head, output in zip(self._heads, outputs, strict=True):
                    weight = head.args[1].index_select(1, channels) * self._factor
                    _add_convolution(output[index], head, gathered, weight)
        return outputs


def _make_contiguous(features: Tensor) -> Tensor:
    """Return `features.contiguous()`. torch transposes matrices faster than channels-last maps."""
    if features.is_contiguous():
        return features
    copy = features.new_empty(features.shape)
    for target, frame in zip(copy, features, strict=True):
        target.flatten(1).copy_(frame.flatten(1))
    return copy


def _add_convolution(output: Tensor, head: TapeStep, features: Tensor, weight: Tensor) -> None:
    """Add the convolution `head` of `features` and `weight`, without a bias, to `output`."""
    is_pointwise = {*weight.shape[2:], *_get_argument(head, 3, ())} == {1}
    if not is_pointwise or output.shape[2:] != features.shape[2:]:
        output += head.op(features, weight, None, *head.args[3:])
        return
    # A matrix product accumulates in place, and converts no memory layouts.
    for frame_output, frame_features in zip(output, features, strict=True):
        frame_output.view(len(weight), -1).addmm_(weight.flatten(1), frame_features.flatten(1))


def _is_channel_dropout(features: Tensor, mask: DropoutMask) -> bool:
    return (
        mask.p is not None
        and features.dtype == torch.float32  # The subtraction would cancel in half precision.
        and features.nbytes >= _MIN_FEATURE_BYTES
        and features.ndim > 2
        and mask.is_featurewise
        and mask.shape == (1, features.shape[1], *[1] * (features.ndim - 2))
        and mask.keep.shape[1] == features.shape[1]
    )


def is_dense_convolution(step: TapeStep, ndim: int) -> bool:
    """Return whether `step` is a dense convolution with constant weights of `ndim` axes."""
    if step.op is _ATEN.convolution.default:
        is_dense = not step.args[6] and step.args[8] == 1  # `transposed` and `groups`.
    elif step.op.overloadpacket in _COMPOSITE_CONVOLUTIONS:
        is_dense = _get_argument(step, 6, 1) == 1
    else:
        return False
    is_traced = any(isinstance(argument, TapeSlot) for argument in step.args[1:])
    return is_dense and not is_traced and step.args[1].ndim == ndim


def _get_argument(step: TapeStep, position: int, default: Any) -> Any:
    return step.args[position] if position < len(step.args) else default
