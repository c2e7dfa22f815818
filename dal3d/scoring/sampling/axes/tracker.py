"""Give each tensor of a batch's first pass symbolic axes, and record where they are mixed."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dal3d.scoring.model.provenance import find_functions
from dal3d.scoring.model.pytree import list_tensors
from dal3d.scoring.sampling.axes import rules
from dal3d.scoring.sampling.axes.factors import (
    Axis,
    AxisFactor,
    get_length,
    make_axis,
    resolve_factors,
    unify_axes,
)
from dal3d.scoring.sampling.axes.rules import TorchCall
from dal3d.scoring.sampling.tape import PrefixTensor

# Functions that hand values to Python or native code, which can mix them unseen.
_EXPORTS = find_functions("""
    __array__ __bool__ __contains__ __dlpack__ __float__ __index__ __int__ allclose data_ptr equal
    is_nonzero item numpy storage tolist untyped_storage
""") | {Tensor.data.__set__}  # type: ignore[attr-defined]
_FACTORIES = find_functions("new new_empty new_full new_ones new_tensor new_zeros")
# Native code usually writes its result into a tensor from one of these.
_EMPTY_FACTORIES = find_functions("empty empty_like new new_empty")
_ZERO_FACTORIES = find_functions("new_zeros zero_ zeros zeros_like")
_WRITES = find_functions("__setitem__ copy_ fill_ zero_")
_IMAGE_CONVOLUTIONS = find_functions("conv2d conv3d conv_transpose2d conv_transpose3d")
_COMMON_FUNCTIONS = {F.batch_norm, F.linear, *_IMAGE_CONVOLUTIONS, *rules.POINTWISE_FUNCTIONS} - {
    *_WRITES,
    *_EMPTY_FACTORIES,
    *_ZERO_FACTORIES,
}
_SCALAR_TYPES = {int, float, bool, str, slice, type(None), type(...), torch.Size, torch.dtype}


@dataclass(slots=True)
class _TensorRecord:
    reference: weakref.ref[Tensor]
    axes: Sequence[Axis]
    shape: Sequence[int]
    last_site: int  # The latest dropout site that its values depend on, counted from 1.
    factory: Any = None  # Set for an empty or zero tensor until its first use.


class AxisTracker:
    """The axes of one pass over `frame_count` frames.

    Args:
        frame_count: The number of frames in the batch, B.
        constant_ids: The ids of tensors that exist before the pass, such as buffers.

    Attributes:
        site_count: The number of dropout sites so far.
        opaque_at: The `site_count` when a tensor last came from code outside torch.
    """

    def __init__(self, frame_count: int, constant_ids: set[int]) -> None:
        self.frame_count, self._constant_ids = frame_count, constant_ids
        self.site_count = self.opaque_at = 0
        self._records: dict[int, _TensorRecord] = {}

    def register_batch(self, batch: Any, row_frames: Tensor | None) -> None:
        """Record the frames of `batch`, whose tensors are stacked or have rows `row_frames`."""
        for tensor in list_tensors(batch):
            self._get_record(tensor)
        if self.frame_count > 1:
            self._label_fields(batch, row_frames)

    def register_rows(self, rows: Tensor, frame_indices: Tensor) -> None:
        """Record that row i of `rows` belongs to frame `frame_indices[i]`."""
        factors = resolve_factors(self.get_axes(rows)[0])
        if self.frame_count > 1 and len(factors) == 1:
            factors[0].frame_indices = frame_indices

    def register_output(self, output: Any, *, is_stacked: bool) -> None:
        """Record the pass's `output`. If `is_stacked`, a first axis of length B indexes frames."""
        tensors = [tensor for tensor in list_tensors(output) if tensor.is_floating_point()]
        # Beside [B, N, C], an output [B, N] has one value per cell and is not the logits.
        has_cells = any(tensor.ndim > 2 and self.get_last_site(tensor) for tensor in tensors)
        for tensor in tensors:
            axes = [resolve_factors(axis) for axis in self.get_axes(tensor)]
            if len(axes) == 2 and not has_cells and self.get_last_site(tensor):
                self._mark_mixed(axes[1])  # The scores combine the classes.
            has_frames = any(factor.has_frames for axis in axes for factor in axis)
            if is_stacked and not has_frames and len(axes) > 1:
                self._label_batch_axis(axes[0])

    def get_axes(self, tensor: Tensor) -> Sequence[Axis]:
        """Return the axes of `tensor`."""
        record = self._records.get(id(tensor))
        if record and record.reference() is tensor and not record.factory:
            return record.axes
        return self._get_record(tensor).axes

    def get_last_site(self, tensor: Tensor) -> int:
        """Return the number of the latest site that `tensor` depends on, or 0."""
        return self._get_record(tensor).last_site

    def find_feature_axis(self, tensor: Tensor) -> int | None:
        """Return the only axis of `tensor` that comes from a linear layer or `Conv1d`, if any."""
        matches = {
            position
            for position, axis in enumerate(self.get_axes(tensor))
            for factor in resolve_factors(axis)
            if factor.is_feature
        }
        return matches.pop() if len(matches) == 1 else None

    def record_site(self, axes: Sequence[Axis], result: Tensor) -> None:
        """Record a dropout site whose `result` has `axes`."""
        self.site_count += 1
        shape = tuple(map(get_length, axes))
        self._records[id(result)] = _TensorRecord(weakref.ref(result), axes, shape, self.site_count)

    def record_alias(self, original: Tensor, copy: Tensor) -> None:
        """Record that `copy` stands for `original` from now on."""
        if (record := self._records.get(id(original))) and record.reference() is original:
            self._records[id(copy)] = replace(record, reference=weakref.ref(copy))
        else:
            self._store_new_axes(copy)

    def discard_values(self, tensor: Tensor) -> None:
        """Record that `tensor` is overwritten or gives only a shape, so its values are not read."""
        if (record := self._records.get(id(tensor))) and record.reference() is tensor:
            record.factory = None
        else:
            self._store_new_axes(tensor)

    def record_call(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        """Record that `result` came from `func(*args, **kwargs)`."""
        if type(result) in _SCALAR_TYPES and not (func in _EXPORTS or func is Tensor.__setitem__):
            return
        if func in _COMMON_FUNCTIONS and self._record_common_call(func, args, kwargs, result):
            return
        results = [result] if type(result) is Tensor else _list_operands([result])
        rule = rules.AXIS_RULES.get(func)
        if func is Tensor.__setitem__:
            results, rule = [args[0]], self._map_assignment
        elif not results and func not in _EXPORTS:
            return
        if args and type(args[0]) is not Tensor and is_lazy(args[0]):
            return
        operands = [] if func in _FACTORIES else _list_operands([*args, *kwargs.values()])
        if func in rules.UNARY_FUNCTIONS:
            del operands[1:]
        if func in _WRITES:
            self.discard_values(args[0])
        site_count, last_site, old_axes = self.site_count, 0, list[Axis]()
        for operand in operands:
            if type(operand) is Tensor or not isinstance(operand, nn.Parameter):
                record = self._get_record(operand)
                if site_count:
                    last_site = max(last_site, record.last_site)
                    old_axes += record.axes
            if operand.is_nested:
                rule = None
        call = TorchCall(func, args, kwargs, operands, self.get_axes, site_count)
        mapped = []
        for call.result_index, tensor in enumerate(results):
            is_nested = tensor.is_nested
            call.shape = () if is_nested else tensor.shape
            mapped.append(
                (tensor, call.shape, rule(call) if rule and operands and not is_nested else ())
            )
            if site_count and rule and not is_nested and func not in rules.POINTWISE_FUNCTIONS:
                self._mark_mixed(rules.find_consumed_factors(rule, call))
        for tensor, shape, axes in mapped:
            record = self._store_axes(tensor, shape, axes, site_count if operands else 0, last_site)
            if site_count:
                self._mark_lost_factors(old_axes, record.axes)
                if func in _EMPTY_FACTORIES or func in _ZERO_FACTORIES:
                    record.factory = func
        if not results:
            self._mark_lost_factors(old_axes, ())

    def _record_common_call(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> bool:
        """Record a call before any site with fewer steps than its rule takes, if that is possible.

        Layers, BatchNorm and pointwise functions of equal shapes are most of a trunk's calls.
        """
        source = self._records.get(id(args[0])) if args and not self.site_count else None
        if not (source and source.shape and source.reference() is args[0]):
            return False
        if type(result) not in (Tensor, PrefixTensor) or result.is_nested:
            return False
        axes, shape = source.axes, result.shape
        if func in _IMAGE_CONVOLUTIONS:
            if len(args) < 2 or type(args[1]) is not nn.Parameter or args[1].ndim != len(axes):
                return False
            axes = [axes[0], *[() if n == 1 else (AxisFactor(n),) for n in shape[1:]]]
        elif func is F.linear:
            if len(args) < 2 or type(args[1]) is not nn.Parameter or len(shape) != len(axes):
                return False
            axes = [*axes[:-1], make_axis(shape[-1], is_feature=True)]
        elif shape != source.shape:
            return False
        elif func is F.batch_norm:
            if kwargs.get("training", True):
                return False
        elif func not in rules.UNARY_FUNCTIONS:
            for operand in _list_operands([*args[1:], *kwargs.values()]):
                other = self._get_record(operand)
                if other.shape != shape:
                    return False
                if other.axes is not axes:
                    for axis, other_axis in zip(axes, other.axes, strict=True):
                        if axis != other_axis:
                            unify_axes(axis, other_axis)
        if result is not args[0]:
            self._records[id(result)] = _TensorRecord(weakref.ref(result), axes, shape, 0)
        return True

    def _map_assignment(self, call: TorchCall) -> rules.ResultAxes:
        """Map `tensor[key] = value` for a `key` of slices; with index tensors, rows may move."""
        target, key, value = call.args
        if _list_operands([key]):
            return ()
        if isinstance(value, Tensor):
            shape = torch.empty(call.shape, device="meta")[key].shape
            rules.broadcast_axes([rules.map_indexing(call), call.get_axes(value)], shape)
        return call.get_axes(target)

    def _store_new_axes(self, tensor: Tensor) -> _TensorRecord:
        shape = () if tensor.is_nested else tensor.shape
        return self._store_axes(tensor, shape, (), 0, 0)

    def _store_axes(
        self,
        tensor: Tensor,
        shape: Sequence[int],
        axes: rules.ResultAxes,
        mixed_at: int,
        last_site: int,
    ) -> _TensorRecord:
        """Record `tensor` with `axes`. New axes replace those that do not have `shape`."""
        if len(axes) != len(shape):
            axes = [None] * len(shape)
        checked = [
            () if n == 1 else axis if axis and get_length(axis) == n else (AxisFactor(n, mixed_at),)
            for axis, n in zip(axes, shape, strict=True)
        ]
        record = _TensorRecord(weakref.ref(tensor), checked, shape, last_site)
        self._records[id(tensor)] = record
        return record

    def _get_record(self, tensor: Tensor) -> _TensorRecord:
        """Return the record of `tensor`, which the caller reads."""
        record = self._records.get(id(tensor))
        if record is None or record.reference() is not tensor:
            is_opaque = self.site_count > 0 and not (
                id(tensor) in self._constant_ids or isinstance(tensor, nn.Parameter)
            )
            record = self._store_new_axes(tensor)
        elif factory := record.factory:
            # Native code cannot write to a subclass such as the tape's, which has no storage.
            record.factory = None
            is_opaque = factory in _EMPTY_FACTORIES or (
                type(tensor) is Tensor and bool(tensor.any())
            )
        else:
            return record
        if is_opaque and tensor.numel():  # spconv's tensors hold empty placeholders.
            record.last_site = self.opaque_at = self.site_count
        return record

    def _mark_lost_factors(self, old_axes: Sequence[Axis], new_axes: Sequence[Axis]) -> None:
        """Mark the factors of `old_axes` that `new_axes` lack or repeat, as in an outer product."""
        new = resolve_factors([factor for axis in new_axes for factor in axis])
        for factor in resolve_factors([factor for axis in old_axes for factor in axis]):
            if new.count(factor) != 1:
                factor.mixed_at = self.site_count

    def _mark_mixed(self, factors: Iterable[AxisFactor]) -> None:
        for factor in factors:
            factor.mixed_at = self.site_count

    def _label_fields(self, batch: Any, frame_indices: Tensor | None) -> None:
        if isinstance(batch, Tensor):
            if frame_indices is not None and batch.shape[:1] == frame_indices.shape:
                self.register_rows(batch, frame_indices)
            elif axes := self.get_axes(batch):
                self._label_batch_axis(resolve_factors(axes[0]))
        elif isinstance(batch, tuple):
            for field in batch:
                self._label_fields(field, frame_indices)
        elif not isinstance(batch, list):  # A list has one item per frame.
            fields = batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})
            for field in fields.values():
                if isinstance(field, Tensor | tuple | Mapping):
                    self._label_fields(field, frame_indices)

    def _label_batch_axis(self, factors: list[AxisFactor]) -> None:
        if len(factors) == 1 and factors[0].length == self.frame_count:
            factors[0].is_batch = True


def _list_operands(items: Sequence[Any]) -> list[Tensor]:
    tensors = []
    for item in items:
        if type(item) in _SCALAR_TYPES:
            continue
        if isinstance(item, Tensor):
            tensors.append(item)
        elif isinstance(item, (list, tuple)):
            tensors += _list_operands(item)
    return tensors
