"""Recorded operator calls, and the interpreter that replays them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dal3d.scoring import torch_compat

_SEQUENCE_TYPES = {list, tuple}


class NotReusableError(Exception):
    """Reusing work between passes or batches could give other results than plain passes.

    The message is stored in `Scores.plan`, as the reason for the fallback.
    """


@dataclass(frozen=True, slots=True)
class TapeSlot:
    """A reference to a recorded value, in the arguments of a `TapeStep`."""

    index: int


@dataclass(frozen=True, slots=True, eq=False)
class TapeStep:
    """One recorded operator call."""

    op: Any
    args: Sequence[Any]  # Constants and TapeSlots, alone or in lists.
    kwargs: dict[str, Any]
    input_slots: set[int]
    outputs: list[tuple[int, torch.Size]]  # The slot and shape of each returned tensor.

    @property
    def has_dynamic_shape(self) -> bool:
        """Whether the shape of a result may depend on values."""
        return self.op.namespace != "aten" or torch.Tag.dynamic_output_shape in self.op.tags

    def run_operator(self, values: Mapping[int, Tensor]) -> Any:
        """Call the operator, with each slot replaced by its entry in `values`."""
        if not self.kwargs:
            return self.op(*_resolve_slots(self.args, values))
        keywords = zip(self.kwargs, _resolve_slots([*self.kwargs.values()], values), strict=True)
        return self.op(*_resolve_slots(self.args, values), **dict(keywords))


class StepSequence:
    """The function from `input_slots` to `output_slots`, computed by those `steps` that it needs.

    Args:
        steps: The recorded calls, in order.
        input_slots: The slot of each argument.
        output_slots: The slot of each result.
        batched_count: This many leading arguments, and all results, have a first axis of passes.
    """

    def __init__(
        self,
        steps: Sequence[TapeStep],
        input_slots: Sequence[int],
        output_slots: Sequence[int],
        batched_count: int = 0,
    ) -> None:
        self.steps = list_live_steps(steps, output_slots)
        self.input_slots, self.output_slots = input_slots, output_slots
        self.batched_count = batched_count
        live_slots = set(output_slots)
        self._last_uses: list[set[int]] = []  # The slots to free after each step.
        for step in reversed(self.steps):
            self._last_uses.append(step.input_slots.union(dict(step.outputs)) - live_slots)
            live_slots |= step.input_slots
        self._last_uses.reverse()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Return the results for `inputs`. Raise NotReusableError if a shape has changed."""
        batched, shared = inputs[: self.batched_count], inputs[self.batched_count :]
        if not batched:
            return self._run_steps(inputs)
        if len(batched[0]) == 1:
            return [value[None] for value in self._run_steps([*(t[0] for t in batched), *shared])]
        outputs: list[Tensor] = torch.vmap(lambda *rows: self._run_steps(rows + shared))(*batched)
        return outputs

    def _run_steps(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(self.input_slots, inputs, strict=True))
        for step, last_uses in zip(self.steps, self._last_uses, strict=True):
            results = step.run_operator(values)
            if isinstance(results, Tensor):
                results = (results,)
            else:
                results = [leaf for leaf in iter_leaves([results]) if isinstance(leaf, Tensor)]
            for (slot, shape), values[slot] in zip(step.outputs, results, strict=True):
                if values[slot].shape != shape:
                    raise NotReusableError(f"the shape that {step.op} returns depends on values")
            del results
            for slot in last_uses:
                del values[slot]
        return [values[slot] for slot in self.output_slots]


def list_live_steps(steps: Sequence[TapeStep], output_slots: Sequence[int]) -> list[TapeStep]:
    """Return the `steps` that `output_slots` need, and those with an effect or a check."""
    live_slots, live_steps = set(output_slots), []
    for step in reversed(steps):
        if (
            not live_slots.isdisjoint(dict(step.outputs))
            or not step.outputs  # An assertion.
            or step.has_dynamic_shape  # Python may have read the shape, so replays must check it.
            or torch_compat.list_mutated_arguments(step.op)
        ):
            live_slots |= step.input_slots
            live_steps.append(step)
    return live_steps[::-1]


def map_nested(function: Callable[[Any], Any], item: Any) -> Any:
    """Apply `function` to `item`, or to the leaves of its nested lists and tuples."""
    if type(item) not in _SEQUENCE_TYPES:
        return function(item)
    return type(item)(
        [map_nested(function, i) if type(i) in _SEQUENCE_TYPES else function(i) for i in item]
    )


def iter_leaves(items: Sequence[Any]) -> Iterator[Any]:
    """Yield the leaves of the nested lists and tuples in `items`."""
    for item in items:
        if type(item) in _SEQUENCE_TYPES:
            yield from iter_leaves(item)
        else:
            yield item


def _resolve_slots(items: Sequence[Any], values: Mapping[int, Tensor]) -> list[Any]:
    return [
        values[item.index]
        if type(item) is TapeSlot
        else _resolve_slots(item, values)
        if type(item) in _SEQUENCE_TYPES
        else item
        for item in items
    ]
