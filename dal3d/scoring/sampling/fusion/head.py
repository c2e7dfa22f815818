"""Detect a linear head after channel dropout, and defer both so that a kernel can replace them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dal3d import ops
from dal3d.scoring.sampling.fusion.box_decoder import BoxDecoder
from dal3d.scoring.sampling.fusion.masked_layer import MaskedLayer
from dal3d.scoring.sampling.masks import DropoutMask
from dal3d.scoring.sampling.tape import Tape, TracedTensor

DEFERRED_FEATURES = "head features"  # The key of a deferred head's input in a batch's values.
_BOX_BLOCK_SIZE = 1 << 14  # The cells whose boxes are in memory at once, for all passes.


class FusedHead(NamedTuple):
    """The logits of all passes, and with a `decoder` the boxes, which are never stored in full.

    Attributes:
        layer: The layer that gives the logits.
        features_key: The key in `values` of the dropout's input.
        axis: The channel axis of that input: 1 or -1.
        decoder: What gives the boxes.
        values: One batch's values that depend on no mask.
    """

    layer: MaskedLayer
    features_key: int | str
    axis: int
    decoder: BoxDecoder | None = None
    values: Mapping[int | str, Tensor] = MappingProxyType({})

    def compute_scores(
        self,
        shape: Sequence[int],
        class_count: int,
        score: str,
        kind: str,
        mask: Tensor | None,
        probabilities: Tensor | None = None,
    ) -> ops.Cells:
        """Return the scores of the cells of `shape`, which have `class_count` logits each.

        `probabilities` [*shape, class_count], if given, receives the mean prediction.
        """
        features = self.values[self.features_key].movedim(self.axis, 1)
        cells = self.layer.compute_scores(features, class_count, score, kind, mask, probabilities)
        return ops.Cells(cells.scores.view(shape), cells.labels.view(shape), class_count)

    def reduce_boxes(self, cells: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `reduce`, from boxes [T, n, D] to [n, ...], at the flat indices `cells`."""
        assert self.decoder
        features, compute_boxes = self.values[self.features_key], self.decoder.compute_boxes
        with torch.autocast(features.device.type, enabled=False):
            blocks = cells.split(_BOX_BLOCK_SIZE)
            return torch.cat([reduce(compute_boxes(features, self.values, b)) for b in blocks])


class LinearHeadFusion:
    """Defers dropout on an untraced tensor, and a linear layer on the result.

    If that layer's output is the prediction and no other operator has needed either result, they
    never run, and `get_head` returns their replacement.
    """

    def __init__(self) -> None:
        self._layers: dict[tuple[int, int], MaskedLayer] = {}  # By the ids of weight and bias.
        self.clear()

    def clear(self) -> None:
        """Release the tensors of the latest pass."""
        # By id. Each value holds its key's tensor, so that the id is not reused.
        self._dropouts: dict[int, tuple[Tensor, Tensor, DropoutMask]] = {}
        self._heads: dict[int, tuple[Tensor, FusedHead]] = {}

    def get_head(self, logits: Tensor | None) -> FusedHead | None:
        """Return the replacement for `logits` if they are still deferred, else None."""
        if id(logits) in self._heads and _is_deferred(logits):
            return self._heads[id(logits)][1]
        return None

    def defer_dropout(
        self, tape: Tape, features: Tensor, factor: Tensor, mask: DropoutMask
    ) -> Tensor:
        """Return `features * factor`, deferred on `tape` if `features` is contiguous."""
        if _get_memory_format(features) is None:
            return features * factor
        dropped = tape.defer_computation(features, features, lambda: features * factor)
        self._dropouts[id(dropped)] = dropped, features, mask
        return dropped

    def find_layer(
        self, features: Tensor, mask: DropoutMask, axis: int, /, *args: Any, **kwargs: Any
    ) -> MaskedLayer | None:
        """Return the layer called with `args` and `kwargs`, if the kernel can replace it.

        Its input is `features` under `mask`; `axis` is -1 for a linear layer, else 1.
        """
        weight, bias = _get_fusable_parameters(*args, **kwargs)
        if (
            weight is None
            or features.ndim < 2
            or features.dtype == torch.float64
            or (axis == 1 and features.ndim != weight.ndim)
            or not mask.is_featurewise
            or not mask.keep.shape[1] == mask.shape[axis] == weight.shape[1] > 1
        ):
            return None
        key = id(weight), id(bias)
        if key not in self._layers or self._layers[key].mask is not mask:
            matrix = weight.flatten(1) if weight[0, 0].numel() == 1 else weight
            if not ops.LinearHead.supports_weight(matrix):
                return None
            self._layers[key] = MaskedLayer(matrix, bias, mask)
        return self._layers[key]

    def defer_head(
        self,
        tape: Tape,
        layer: Callable[..., Tensor],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Tensor | None:
        """Return the deferred `layer(*args, **kwargs)`, or None if the kernel cannot replace it."""
        if id(args[0]) not in self._dropouts or not _is_deferred(args[0]):
            return None
        _, features, mask = self._dropouts[id(args[0])]
        axis = -1 if layer is F.linear else 1
        masked_layer = self.find_layer(features, mask, axis, *args, **kwargs)
        if masked_layer is None:
            return None
        device = features.device.type
        autocast, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        layout = _get_memory_format(features) if axis == 1 else None
        layout = layout or torch.contiguous_format
        shape = list(features.shape)
        shape[axis] = len(masked_layer.weight)

        def compute_logits() -> Tensor:
            with torch.autocast(device, dtype, autocast):
                return layer(*args, **kwargs).contiguous(memory_format=layout)

        template = _make_template(tuple(shape), dtype if autocast else features.dtype, layout)
        logits = tape.defer_computation(template, features, compute_logits)
        self._heads[id(logits)] = (
            logits,
            FusedHead(masked_layer, DEFERRED_FEATURES, axis, values={DEFERRED_FEATURES: features}),
        )
        return logits


@functools.lru_cache(maxsize=16)
def _make_template(
    shape: tuple[int, ...], dtype: torch.dtype, layout: torch.memory_format
) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)


def _is_deferred(tensor: Tensor | None) -> bool:
    return isinstance(tensor, TracedTensor) and tensor.compute is not None


def _get_memory_format(tensor: Tensor) -> torch.memory_format | None:
    if tensor.is_contiguous():
        return torch.contiguous_format
    return torch.channels_last if tensor.is_contiguous(memory_format=torch.channels_last) else None


def _get_fusable_parameters(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> tuple[Tensor | None, Tensor | None]:
    """Return `weight` and `bias` if they are Parameters and the layer preserves the cell grid."""

    def as_set(option: Any) -> set[Any]:
        return set(option) if isinstance(option, tuple | list) else {option}

    same_padding = {size // 2 for size in weight.shape[2:]} or {0}
    is_fusable = (
        isinstance(weight, nn.Parameter)
        and isinstance(bias, nn.Parameter | None)
        and weight.ndim > 1
        and as_set(stride) == as_set(dilation) == {groups} == {1}
        and as_set(padding) in (same_padding, {"same"})
    )
    return (weight, bias) if is_fusable else (None, None)
