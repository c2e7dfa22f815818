"""Record a whole pass once for each batch signature, and then skip the model's Python code."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dal3d.scoring.model.pytree import list_tensors
from dal3d.scoring.sampling.plans.base import PassOutputs, convert_errors_to_fallback
from dal3d.scoring.sampling.plans.replay import TensorsFunction, disable_autocast
from dal3d.scoring.sampling.plans.tape import BatchValues, PassTemplate, TapePlan
from dal3d.scoring.sampling.programs.compilation import ProgramCompiler
from dal3d.scoring.sampling.programs.cuda_graph import capture_if_profitable
from dal3d.scoring.sampling.programs.signature import compute_signature
from dal3d.scoring.sampling.programs.state_guard import StateGuard
from dal3d.scoring.sampling.programs.verified import VerifiedFunction
from dal3d.scoring.sampling.sampled_model import SampledModel
from dal3d.scoring.sampling.tape import (
    NotReusableError,
    PrefixTape,
    PrefixTensor,
    StepSequence,
    unwrap_recorded,
)
from dal3d.scoring.sampling.tape.recording import BaseTape

_MAX_PROGRAM_COUNT = 4  # Each holds its masks, and on a GPU its activations.
_MAX_RECENT_BATCHES = 8
_MAX_STATE_CHANGES = 2  # A model may fill a cache in its first calls.
_CHECKSUM_TOLERANCE = 1e-4  # Relative. A GPU's atomic sums differ between runs.
# Recording and verifying cost about two batches. With activations this large, a CPU spends little
# time in Python, so an uncompiled program repays that only over many batches.
_LARGE_ACTIVATION_BYTES = 1 << 20
_DEFERRED_BATCH_COUNT = 32


class _RecentBatch(NamedTuple):
    """A signature's first batch, and the checksums of its outputs, which its program must give."""

    data: Any
    checksums: list[Tensor]


class Program:
    """All passes over any batch of one signature.

    Args:
        tape: The recorded operators before and beside the masks.
        template: The rest of that recording.
        values: Its values, of which those that depend on the batch are tensors of `tape`.
        max_activation_bytes: That property of the recorded batch.
    """

    def __init__(
        self,
        tape: PrefixTape,
        template: PassTemplate,
        values: BatchValues,
        max_activation_bytes: int,
    ) -> None:
        self._tape, self._template, self.max_activation_bytes = tape, template, max_activation_bytes
        slots = {
            key: t.slot
            for key, t in values.items()
            if isinstance(t, PrefixTensor) and t.tape is tape
        }
        replayed_names = template.replay.field_names if template.replay else []
        self._keys = list(slots)
        self._constants = {
            key: unwrap_recorded(tensor).clone()
            for key, tensor in values.items()
            if key not in slots and key not in replayed_names
        }
        tape.remove_copies()
        self._sequence = StepSequence(tape.steps, tape.input_slots, list(slots.values()))
        self._device_type = next(iter(template.prediction.get_tensors().values())).device.type
        self._run_prefix = capture_if_profitable(tape, self._sequence)
        if replay := template.replay:
            replay.set_accelerator(functools.partial(capture_if_profitable, replay.tape))
        self._compiled_functions: list[VerifiedFunction] = []

    def compile_if_profitable(self, compiler: ProgramCompiler, batch_size: int) -> bool:
        """Run compiled from now on, if `compiler` finds it profitable; return whether it does."""
        replay, functions = self._template.replay, self._compiled_functions
        runs: list[tuple[BaseTape[Any], StepSequence, int]] = [(self._tape, self._sequence, 1)]
        runs += [(replay.tape, replay.sequence, replay.pass_count)] if replay else []
        if not compiler.is_profitable(runs, batch_size):
            return False

        def compile_lazily(tape: BaseTape[Any], sequence: StepSequence) -> TensorsFunction:
            function: VerifiedFunction | None = None

            def call_compiled(*inputs: Tensor) -> Sequence[Tensor]:
                nonlocal function
                if function is None:
                    function = compiler.get_function(tape, sequence, inputs)
                    functions.append(function)
                return function(*inputs)

            return sequence if all(step.op.is_view for step in sequence.steps) else call_compiled

        self._run_prefix = compile_lazily(self._tape, self._sequence)
        if replay:
            accelerate = functools.partial(compile_lazily, replay.tape)
            replay.set_accelerator(accelerate, has_equal_chunks=True)
        return True

    def verify_outputs(self, reference: _RecentBatch) -> None:
        """Raise NotReusableError unless the first pass over `reference` has its checksums.

        This finds what a recording cannot see: a branch on `type(tensor)`, NumPy's random
        numbers, and state that differs between batches beyond the reach of `StateGuard`.
        """
        checksums = _compute_checksums(self.build_outputs(self.run_prefix(reference.data)))
        is_close = functools.partial(
            torch.allclose, rtol=_CHECKSUM_TOLERANCE, atol=0, equal_nan=True
        )
        if len(checksums) != len(reference.checksums) or not all(
            map(is_close, checksums, reference.checksums)
        ):
            raise NotReusableError("a recording does not reproduce an earlier batch")

    def run_prefix(self, batch: Any) -> BatchValues:
        """Return the values of `batch`. Raise NotReusableError if the recording does not fit it."""
        with convert_errors_to_fallback(), disable_autocast(self._device_type):
            outputs = self._run_prefix(*list_tensors(batch))
        return self._constants | dict(zip(self._keys, outputs, strict=True))

    def build_outputs(self, values: BatchValues) -> PassOutputs:
        """Return the passes over the batch that has `values`."""
        outputs = self._template.build_outputs(values)
        if not self._compiled_functions:
            return outputs
        failure = max(function.failure for function in self._compiled_functions)
        status = f"not compiled: {failure}" if failure else "compiled"
        return dataclasses.replace(outputs, plan_name=f"{outputs.plan_name} ({status})")


class ProgramPlan:
    """Gives the results of `tape_plan` for `model`, by a `Program` wherever one is exact.

    Attributes:
        recent_batches: The latest batches without a program, by signature.
    """

    def __init__(self, model: SampledModel, tape_plan: TapePlan) -> None:
        self._tape_plan, self._wrapper = tape_plan, model.wrappers[0]
        self._programs: dict[Hashable, Program] = {}
        self.recent_batches: dict[Hashable, _RecentBatch] = {}
        self._guard: StateGuard | None = None
        self._state_change_count = self._eager_batch_count = 0
        self._is_deferred = False
        self._failure = ""  # Why no batch gets a program.
        if self._wrapper.has_user_hooks:
            self._failure = "the model has forward hooks"
        elif self._wrapper.list_sparse_modules():
            self._failure = "the model uses spconv"

    def run_passes(self, model: SampledModel, batch: Any) -> PassOutputs:
        signature = self._find_signature(model, batch)
        program, values = self._programs.get(signature), None
        try:
            if program:
                model.mode.max_activation_bytes = program.max_activation_bytes
                values = program.run_prefix(batch)
            elif signature in self.recent_batches and len(self._programs) < _MAX_PROGRAM_COUNT:
                reference = self.recent_batches.pop(signature)
                program, values = self._record_program(model, batch, reference)
                self._programs[signature] = program
        except NotReusableError as error:
            self._failure, self._programs, self.recent_batches = str(error), {}, {}
            model.mode.restart_tracking()
        if program and values is not None:
            return program.build_outputs(values)
        outputs = self._tape_plan.run_passes(model, batch)
        self._eager_batch_count += 1
        self._is_deferred = self._should_defer_recording(model)
        is_recordable = signature is not None and not (self._failure or self._is_deferred)
        if is_recordable and len(self._programs) < _MAX_PROGRAM_COUNT:
            if len(self.recent_batches) == _MAX_RECENT_BATCHES:
                del self.recent_batches[next(iter(self.recent_batches))]
            self.recent_batches[signature] = _RecentBatch(batch, _compute_checksums(outputs))
        if self._failure and self._wrapper.compile_decorator:
            plan_name = f"{outputs.plan_name} (not compiled: {self._failure})"
            return dataclasses.replace(outputs, plan_name=plan_name)
        return outputs

    def _should_defer_recording(self, model: SampledModel) -> bool:
        return (
            self._eager_batch_count < _DEFERRED_BATCH_COUNT
            and model.max_activation_bytes >= _LARGE_ACTIVATION_BYTES
            and model.device == torch.device("cpu")
            and not self._wrapper.compile_decorator
        )

    def _find_signature(self, model: SampledModel, batch: Any) -> Hashable | None:
        """Return the key of the program for `batch`, or None if it can have none."""
        # The masks of concatenated rows depend on the values that give each row's frame.
        if self._failure or self._is_deferred or model.mode.row_frames is not None:
            return None
        if (signature := compute_signature(batch)) is None:
            return None
        if not (self._guard and self._guard.is_unchanged()):
            self._state_change_count += self._guard is not None
            self._programs, self.recent_batches = {}, {}
            self._guard = StateGuard([self._wrapper.model, self._wrapper.call, model.read])
            if self._state_change_count > _MAX_STATE_CHANGES:
                self._failure = "the model carries state between calls"
            elif not self._guard.is_complete:
                self._failure = "the model holds state that cannot be compared"
            if self._failure:
                self._guard = None
                return None
        return model.mode.frame_count, signature

    def _record_program(
        self, model: SampledModel, batch: Any, reference: _RecentBatch
    ) -> tuple[Program, BatchValues]:
        tape = PrefixTape(self._tape_plan.weight_storage_ids)
        with convert_errors_to_fallback(), tape.record_pass():
            template, values = self._tape_plan.record_pass(model, tape.wrap_batch(batch), tape)
        program = Program(tape, template, values, model.mode.max_activation_bytes)
        program.verify_outputs(reference)
        if program.compile_if_profitable(ProgramCompiler(self._wrapper), model.mode.frame_count):
            del values
            return program, program.run_prefix(batch)
        return program, {key: unwrap_recorded(tensor) for key, tensor in values.items()}


def _compute_checksums(outputs: PassOutputs) -> list[Tensor]:
    """Return the L1 norm of each tensor of the first pass, without waiting for a GPU."""
    head_features = outputs.head.values[outputs.head.features_key] if outputs.head else None
    tensors = [*outputs.first.get_tensors().values(), outputs.features, head_features]
    return [torch.linalg.vector_norm(t.float(), 1) for t in tensors if t is not None]
