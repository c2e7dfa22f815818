"""The tape of the operators that depend on a dropout mask."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from dal3d.scoring.model.pytree import TensorVersions, record_versions
from dal3d.scoring.sampling.masks import DropoutMask
from dal3d.scoring.sampling.tape.prefix import PrefixTape
from dal3d.scoring.sampling.tape.recording import BaseTape, TracedTensor, unwrap_recorded
from dal3d.scoring.sampling.tape.steps import TapeSlot, TapeStep

type PassFunction = Callable[[slice], Sequence[Tensor]]  # From t passes to tensors [t, ...].


class TapeSource(NamedTuple):
    """The `slots` that no step fills. `bind(constants)` returns their function for a batch."""

    slots: Sequence[int]
    bind: Callable[[Mapping[Any, Tensor]], PassFunction]


class Tape(BaseTape[TracedTensor]):
    """The mask-dependent operators of one pass.

    Attributes:
        prefix: The tape of the other operators, if the pass records one.
        masks: The masks, by the slot of their multipliers.
        constants: The activations that the steps read and that depend on no mask, by slot.
        sources: What gives the steps' other inputs.
    """

    tensor_type = TracedTensor

    def __init__(self, weight_storage_ids: set[int], prefix: PrefixTape | None = None) -> None:
        super().__init__(weight_storage_ids)
        self.prefix = prefix
        self.masks: dict[int, DropoutMask] = {}
        self.constants: dict[int, Tensor] = {}
        self.sources: list[TapeSource] = []
        self._deferred: list[TracedTensor] = []
        self._deferred_input_versions: TensorVersions = []

    @contextmanager
    def record_pass(self) -> Iterator[None]:
        try:
            with super().record_pass():
                yield
            self._require_unmodified(self._deferred_input_versions)
        finally:
            self._deferred, self._deferred_input_versions = [], []

    def add_mask(self, mask: DropoutMask) -> TracedTensor:
        """Make `mask` an input of the tape, and return its traced multipliers."""
        traced = self._wrap_value(mask.first_factors)
        self.masks[traced.slot] = mask
        self.sources.append(TapeSource([traced.slot], lambda _: lambda t: [mask.get_factors(t)]))
        return traced

    def defer_computation(
        self, template: Tensor, input: Tensor, compute: Callable[[], Tensor]
    ) -> TracedTensor:
        """Return a placeholder shaped like `template` for the result of `compute`.

        `compute` runs only when a traced value is needed, and `input` must not change until then.
        """
        self._deferred_input_versions += record_versions(input)
        traced = self._make_placeholder(template, input.device)
        traced.compute = compute
        self._deferred.append(traced)
        return traced

    def run_deferred(self) -> None:
        """Run the deferred computations in order."""
        self._require_unmodified(self._deferred_input_versions)
        deferred, self._deferred, self._deferred_input_versions = self._deferred, [], []
        for traced in deferred:
            unwrap_recorded(traced)

    def record_operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.run_deferred()
        return super().record_operator(op, args, kwargs)

    def find_masked_constant(self, step: TapeStep) -> tuple[int, DropoutMask] | None:
        """Return the constant's slot and the mask if `step` multiplies one by the other."""
        if step.op.name() == "aten::mul.Tensor" and all(type(a) is TapeSlot for a in step.args):
            constant_slot, mask_slot = (argument.index for argument in step.args)
            if constant_slot in self.constants and mask_slot in self.masks:
                return constant_slot, self.masks[mask_slot]
        return None

    def list_consumers(self, slot: int) -> list[TapeStep]:
        """Return the steps that read `slot`."""
        return [step for step in self.steps if slot in step.input_slots]

    def replace_steps(self, steps: Sequence[TapeStep], source: TapeSource) -> None:
        """Remove `steps`, whose results now come from `source`."""
        self.steps = [step for step in self.steps if step not in steps]
        self.sources.append(source)

    def _capture_constant(self, copy: Tensor, values: dict[int, Tensor]) -> TapeSlot:
        slot = self._add_slot(unwrap_recorded(copy))
        self.constants[slot], values[slot] = copy, unwrap_recorded(copy)
        return TapeSlot(slot)
