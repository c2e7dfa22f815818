"""The tape of the operators that depend on the batch and on no dropout mask."""

import dataclasses
from typing import Any, NoReturn

import torch
from torch import Tensor

from dal3d.scoring.model.pytree import map_leaves
from dal3d.scoring.sampling.tape.recording import BaseTape, PrefixTensor
from dal3d.scoring.torch_compat import list_mutated_arguments


class PrefixTape(BaseTape[PrefixTensor]):
    """A recording that ends without an error holds for every batch of the same signature."""

    tensor_type = PrefixTensor

    def __init__(self, weight_storage_ids: set[int]) -> None:
        super().__init__(weight_storage_ids)
        self.input_slots: list[int] = []  # In the order of `list_tensors(batch)`.

    def wrap_batch(self, batch: Any) -> Any:
        """Return `batch` with its tensors as the tape's inputs, and its strings unreadable."""

        def wrap_leaf(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                leaf = self._wrap_value(leaf)
                self.input_slots.append(leaf.slot)
            return _UnreadableString(self) if type(leaf) is str else leaf

        return map_leaves(wrap_leaf, batch)

    def remove_copies(self) -> None:
        """Make an alias of each copy of an intermediate result that no later step can overwrite."""
        writes = [i for i, step in enumerate(self.steps) if list_mutated_arguments(step.op)]
        # A view, like an input, may be aligned differently from its copy, and round differently.
        owner_slots = {s for step in self.steps if not step.op.is_view for s, _ in step.outputs}
        for index in range(max(writes, default=-1) + 1, len(self.steps)):
            step = self.steps[index]
            is_copy = step.op is torch.ops.aten.clone.default and not step.kwargs
            if is_copy and step.input_slots and step.input_slots <= owner_slots:
                strides = {self.slot_strides[s] for s in (*step.input_slots, step.outputs[0][0])}
                if len(strides) == 1:
                    self.steps[index] = dataclasses.replace(step, op=torch.ops.aten.alias.default)


class _UnreadableString:
    """Stands for a string that differs between batches, such as a frame's name."""

    __slots__ = ("_tape",)

    def __init__(self, tape: PrefixTape) -> None:
        self._tape = tape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str

    def abort_recording(self, *_: Any, **__: Any) -> NoReturn:
        self._tape.abort_recording("the model reads a string of the batch")


_STRING_METHODS = {name for name, value in vars(str).items() if callable(value)}
_CONVERSIONS = {"__bool__", "__float__", "__fspath__", "__int__", "__radd__"}
for _name in (_STRING_METHODS - {"__new__", "__getattribute__"}) | _CONVERSIONS:
    setattr(_UnreadableString, _name, _UnreadableString.abort_recording)
