"""Record every operator that reads a set of tensors, or prove that this is impossible.

A recorded tensor has no storage, so its values are reachable only through torch's dispatcher, which
records the operator. Any other access, from `if x > 0` to a C++ extension's raw pointer, raises. A
pass that ends without an exception therefore proves that the tape holds every operation between
its inputs and the output.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from dal3d.scoring import torch_compat
from dal3d.scoring.model.pytree import TensorVersions, is_modified, record_versions
from dal3d.scoring.sampling.tape.steps import (
    NotReusableError,
    TapeSlot,
    TapeStep,
    iter_leaves,
    map_nested,
)

MEMORY_ACCESS_METHODS = {"data_ptr", "untyped_storage", "numpy", "__array__", "__dlpack__"}


class RecordedTensor(Tensor):
    """A placeholder for a tensor that differs between replays. `value` is the recorded pass's."""

    description: ClassVar[str]  # For the reason of a fallback.
    tape: "BaseTape[Any]"
    slot: int
    value: Tensor
    compute: Callable[[], Tensor] | None = None  # Set while deferred: no slot or value yet.
    __torch_function__ = torch_compat.DISABLED_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, tape = kwargs or {}, None
        for leaf in iter_leaves([*args, *kwargs.values()]):
            if isinstance(leaf, RecordedTensor) and leaf.tape.is_recording:
                tape = leaf.tape
                if type(leaf) is TracedTensor:  # Its tape takes a PrefixTensor as a constant.
                    break
        if tape:
            return tape.record_operator(op, args, kwargs)
        keywords = {name: map_nested(unwrap_recorded, item) for name, item in kwargs.items()}
        return op(*map_nested(unwrap_recorded, args), **keywords)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"


class TracedTensor(RecordedTensor):
    """A tensor that depends on a dropout mask."""

    description = "a tensor that dropout has touched"


class PrefixTensor(RecordedTensor):
    """A tensor that depends on the batch and on no mask."""

    description = "a tensor that depends on the input"


def _make_guarded_method(name: str) -> Callable[..., Any]:
    """Return a version of the Tensor method `name` that aborts a recording."""

    def call_guarded(self: RecordedTensor, *args: Any, **kwargs: Any) -> Any:
        if self.tape.is_recording:
            self.tape.abort_recording(f"{name}() reads {self.description}")
        return getattr(unwrap_recorded(self), name)(*args, **kwargs)

    return call_guarded


for _name in (*MEMORY_ACCESS_METHODS, "tolist", "__deepcopy__", "__reduce_ex__"):
    setattr(RecordedTensor, _name, _make_guarded_method(_name))


class BaseTape[T: RecordedTensor]:
    """The operators that read tensors of `tensor_type` in one pass.

    Constants are copied unless their storage is in `weight_storage_ids`.
    """

    tensor_type: type[T]

    def __init__(self, weight_storage_ids: set[int]) -> None:
        self.is_recording = False
        self.steps: list[TapeStep] = []
        self.slot_bytes: list[int] = []
        self.slot_strides: list[tuple[int, ...]] = []
        self.dtypes: set[torch.dtype] = set()
        self.device_types: set[str] = set()
        self._weight_storage_ids = weight_storage_ids
        self._weight_versions: TensorVersions = []
        self._abort_reason: str | None = None

    @contextmanager
    def record_pass(self) -> Iterator[None]:
        """Record the enclosed pass. Raise NotReusableError if it cannot be replayed."""
        self.is_recording = True
        try:
            yield
        finally:
            self.is_recording = False
        self._require_unmodified(self._weight_versions)
        if self._abort_reason:  # The model caught the exception.
            self.abort_recording(self._abort_reason)

    def abort_recording(self, reason: str) -> NoReturn:
        """Raise NotReusableError with `reason`, now and again at the end of `record_pass`."""
        self._abort_reason = reason
        raise NotReusableError(reason)

    def record_copy(self, tensor: Tensor) -> Tensor:
        """Return a recorded copy of the unrecorded `tensor`, for an operator to write into."""
        copied: Tensor = self.record_operator(torch.ops.aten.clone.default, (tensor,), {})
        return copied

    def record_operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run and record `op(*args, **kwargs)`, and return its recorded result."""
        description = self.tensor_type.description
        if action := _get_unreplayable_action(op):
            self.abort_recording(f"{op} {action} {description}")
        for position, name in torch_compat.list_mutated_arguments(op):
            target = args[position] if position < len(args) else kwargs.get(name)
            if not all(isinstance(leaf, self.tensor_type) for leaf in iter_leaves([target])):
                self.abort_recording(f"{op} writes {description} into another tensor")
        values: dict[int, Tensor] = {}

        def capture_input(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if isinstance(leaf, RecordedTensor) and leaf.tape is self:
                values[leaf.slot] = leaf.value
                return TapeSlot(leaf.slot)
            if not (type(leaf) is PrefixTensor and leaf.tape.is_recording):
                leaf = unwrap_recorded(leaf)
                if leaf.ndim:
                    self.device_types.add(leaf.device.type)
                if torch_compat.get_storage_id(leaf) in self._weight_storage_ids:
                    self._weight_versions += record_versions(leaf)
                    return leaf
            # The rest of the pass may overwrite an activation, even through a raw pointer.
            return self._capture_constant(leaf.clone(), values)

        step_args = map_nested(capture_input, args)
        step_kwargs = {name: map_nested(capture_input, item) for name, item in kwargs.items()}
        step = TapeStep(op, step_args, step_kwargs, set(values), [])
        self.steps.append(step)

        def wrap_output(leaf: Any) -> Any:
            # CUDA's attention also returns the lengths of its sequences, which follow from shapes.
            if leaf is None or (isinstance(leaf, int) and "attention" in op.name()):
                return leaf
            if not isinstance(leaf, Tensor):
                self.abort_recording(f"Python code reads {description}")
            recorded = self._wrap_value(leaf)
            step.outputs.append((recorded.slot, leaf.shape))
            return recorded

        return map_nested(wrap_output, step.run_operator(values))

    def _capture_constant(self, copy: Tensor, values: dict[int, Tensor]) -> Tensor | TapeSlot:
        """Return a step's argument for the constant `copy`, entering any new slot in `values`."""
        return copy

    def _make_placeholder(self, template: Tensor, device: torch.device) -> T:
        message = f"native code reads {self.tensor_type.description}"
        recorded = torch_compat.make_storageless_tensor(self.tensor_type, template, device, message)
        recorded.tape = self
        return recorded

    def _add_slot(self, value: Tensor) -> int:
        self.slot_bytes.append(value.nbytes)
        self.slot_strides.append(value.stride())
        self.dtypes.add(value.dtype)
        self.device_types.add(value.device.type)
        return len(self.slot_bytes) - 1

    def _wrap_value(self, value: Tensor) -> T:
        recorded = self._make_placeholder(value, value.device)
        recorded.slot, recorded.value = self._add_slot(value), value
        return recorded

    def _require_unmodified(self, versions: TensorVersions) -> None:
        if is_modified(versions):
            self.abort_recording("a tensor is changed in place after a recorded operator read it")


def unwrap_recorded(leaf: Any) -> Any:
    """Return the recorded value of `leaf`. It stays valid if a model or hook keeps the tensor."""
    if not isinstance(leaf, RecordedTensor):
        return leaf
    if compute := leaf.compute:
        with torch.no_grad():
            leaf.compute, result = None, compute()
        leaf.slot, leaf.value = getattr(result, "slot", -1), unwrap_recorded(result)
    return leaf.value


@functools.cache
def _get_unreplayable_action(op: Any) -> str | None:
    """Return what the operator `op` does to a tensor that cannot be replayed, if anything."""
    if torch.Tag.inplace_view in op.tags:
        return "reshapes in place"
    # Attention is tagged for its built-in dropout, which stays off.
    if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name():
        return "draws random numbers for"
    return None
