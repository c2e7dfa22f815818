"""Track which layer each tensor of a batch's first pass comes from.

The layer gives the class axis and shows whether a sigmoid or softmax has run.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def find_functions(names: str) -> set[Any]:
    """Return every torch function and Tensor method that has one of the space-separated `names`."""
    scopes = (torch, Tensor, F, torch.special)
    attributes = (getattr(scope, name, None) for name in names.split() for scope in scopes)
    return set(filter(callable, attributes))


_CHANNEL_AXES: dict[Any, int] = {F.linear: -1} | dict.fromkeys(
    find_functions("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"), 1
)
_PERMUTATIONS = find_functions("permute transpose t movedim moveaxis swapaxes swapdims") | {
    getattr(Tensor, name).__get__ for name in ("T", "mT")
}
_RESHAPES = find_functions("view view_as reshape reshape_as flatten unflatten")
_MATMULS = find_functions("matmul __matmul__")
_PRODUCTS = _MATMULS | find_functions("baddbmm bmm einsum tensordot cdist")
# A reciprocal ends a hand-written sigmoid. The outputs' range must confirm any of these.
_ACTIVATIONS = find_functions("sigmoid sigmoid_ expit logsigmoid softmax reciprocal __rtruediv__")
_LOGARITHMS = find_functions("log log_ logit logit_")
_POINTWISE = find_functions("batch_norm gelu leaky_relu relu silu")  # Keep the shape and dtype.
_TRACKED = {*_CHANNEL_AXES, *_PERMUTATIONS, *_PRODUCTS, *_ACTIVATIONS, *_LOGARITHMS}


class LayerOrigin(NamedTuple):
    """The last layer that a tensor has passed through."""

    width: int
    axis: int | None  # The current channel axis: 1, -1, or None if another or unknown.
    is_permuted: bool = False  # Whether axes have been permuted since.
    has_activation: bool = False  # Whether a sigmoid or a softmax has run since.
    call_number: int = 0  # Of that layer's call in the pass, counted from 1; 0 if unknown.
    # Whether it ran along the cell axis of an earlier layer, so either may have given the classes.
    maps_cells: bool = False


class ProvenanceTracker:
    """Maps each live tensor of one pass to its `LayerOrigin`."""

    def __init__(self) -> None:
        self._records: dict[int, tuple[weakref.ref[Tensor], LayerOrigin]] = {}
        self._latest_width = self._call_count = 0
        self._hidden_calls: set[int] = set()  # Those whose output has entered another layer.

    def record_call(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        """Record that `result` came from `func(*args, **kwargs)`."""
        if type(result) is Tensor or isinstance(result, Tensor):
            results: Sequence[Any] = (result,)
        elif isinstance(result, (tuple, list)) and type(result) is not torch.Size:
            results = [item for item in result if isinstance(item, Tensor)]
        else:
            return
        if not args:
            return
        records, origin, source = self._records, None, args[0]
        for operand in source if type(source) is list or type(source) is tuple else args[:2]:
            record = records.get(id(operand))
            if record is None or record[0]() is not operand:
                continue
            if origin is None:
                origin, source = record[1], operand
                continue
            activated = origin.has_activation and record[1].has_activation
            if origin.axis is None and record[1].axis:
                origin, source = record[1], operand
            if origin.has_activation != activated:
                origin = origin._replace(has_activation=activated)
        is_tracked = func in _TRACKED
        for tensor in results:
            new_origin = origin
            if not is_tracked and (origin is None or tensor is source or func in _POINTWISE):
                pass
            elif (
                not tensor.is_floating_point() or tensor.is_nested or tensor.layout != torch.strided
            ):
                new_origin = None
            elif is_tracked or tensor.shape != source.shape:
                new_origin = self._propagate_origin(func, args, origin, source, tensor)
            if new_origin is None:
                records.pop(id(tensor), None)
            else:
                records[id(tensor)] = weakref.ref(tensor), new_origin

    def get_origin(self, tensor: Tensor) -> LayerOrigin | None:
        """Return the last layer that `tensor` passed through, if known."""
        record = self._records.get(id(tensor))
        return record[1] if record and record[0]() is tensor else None

    def is_hidden_layer_output(self, tensor: Tensor) -> bool:
        """Return whether `tensor` comes from a layer whose output a later layer has read."""
        origin = self.get_origin(tensor)
        return origin is not None and origin.call_number in self._hidden_calls

    def infer_class_axis(self, logits: Tensor) -> int:
        """Return 1 or -1 for `logits` with three or more axes; raise if both are plausible."""
        origin = self.get_origin(logits) or LayerOrigin(self._latest_width, None)
        width, axis, is_permuted, *_ = origin
        first, last = logits.shape[1], logits.shape[-1]
        if origin.maps_cells and min(first, last) > 1:
            is_ambiguous = True
        elif axis or not width:
            return axis or 1
        elif (first == width) != (last == width):
            return 1 if first == width else -1
        else:
            is_split = last > 1 and width % last == 0
            is_ambiguous = is_split and (is_permuted or logits.ndim == 3 or width % first > 0)
            # As after a product with each frame's prototypes: more classes than cells.
            is_ambiguous |= logits.ndim == 3 and first > last > 1
        if is_ambiguous:
            raise ValueError(
                f"cannot tell which axis of the output {list(logits.shape)} holds the classes, "
                f"after a layer with {width} outputs; pass read=lambda output, batch: "
                "Prediction(logits=..., class_axis=1) for [B, C, *cells], or class_axis=-1 for "
                "[B, *cells, C]"
            )
        return 1

    def _propagate_origin(
        self,
        func: Any,
        args: Sequence[Any],
        origin: LayerOrigin | None,
        source: Any,
        result: Tensor,
    ) -> LayerOrigin | None:
        """Return the origin of `result`, which `func` computed from `source` with `origin`."""
        axis = _CHANNEL_AXES.get(func)
        if func in _MATMULS and len(args) > 1 and args[1].ndim == 2:
            axis = -1
        if axis and result.ndim:
            self._latest_width = result.shape[axis]
            self._call_count += 1
            if origin and origin.call_number and not origin.has_activation:
                self._hidden_calls.add(origin.call_number)
            maps_cells = source is args[0] and _is_cell_layer(origin, source, axis)
            return LayerOrigin(
                self._latest_width, axis, call_number=self._call_count, maps_cells=maps_cells
            )
        if func in _PRODUCTS:
            return LayerOrigin(self._latest_width if result.ndim < 4 else 0, None)
        if origin is None:
            if func in _ACTIVATIONS:
                return LayerOrigin(self._latest_width, None, has_activation=True)
            return None
        if func in _ACTIVATIONS or func in _LOGARITHMS:
            return origin._replace(has_activation=func in _ACTIVATIONS)
        axis = origin.axis
        if axis is None or result.ndim < 2 or source.ndim < 2:
            is_permuted = origin.is_permuted or func in _PERMUTATIONS
            return origin._replace(axis=None, is_permuted=is_permuted)
        old_size, new_size = source.shape[axis], result.shape[axis]
        if func in _PERMUTATIONS:
            channels = old_size, source.stride(axis)
            matches = [a for a in (1, -1) if (result.shape[a], result.stride(a)) == channels]
            return origin._replace(axis=matches[0] if matches else None, is_permuted=True)
        if func in _RESHAPES:  # Channels that were moved last are split into anchors and classes.
            is_moved_last = axis == -1 and origin.is_permuted
            keeps_axis = is_moved_last and new_size > 1 and old_size % new_size == 0
        else:
            keeps_axis = result.ndim == source.ndim
        return origin if keeps_axis or new_size == old_size else origin._replace(axis=None)


def _is_cell_layer(origin: LayerOrigin | None, input: Tensor, axis: int) -> bool:
    """Return whether a layer along `axis`, 1 or -1, of `input` with `origin` maps its cells."""
    if origin is None or input.ndim < 3 or 1 in (input.shape[1], input.shape[-1]):
        return False
    if origin.axis == axis:
        return origin.maps_cells
    has_width, other_has_width = (input.shape[a] == origin.width for a in (axis, -axis))
    if origin.axis is None:
        changes_axis = axis == -1 and other_has_width and not has_width
    else:  # Advanced indexing can move the channels without an update of `origin.axis`.
        changes_axis = other_has_width or not has_width
    return changes_axis and not origin.maps_cells  # A second change returns to the channels.
