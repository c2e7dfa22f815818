"""Compile a program's step sequences with `torch.compile`."""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dal3d.scoring import torch_compat
from dal3d.scoring.model.wrapper import ModelWrapper
from dal3d.scoring.pool.digests import compute_input_digest
from dal3d.scoring.sampling.plans.replay import TensorsFunction
from dal3d.scoring.sampling.programs.signature import compute_signature
from dal3d.scoring.sampling.programs.verified import VerifiedFunction
from dal3d.scoring.sampling.tape import StepSequence
from dal3d.scoring.sampling.tape.recording import BaseTape
from dal3d.scoring.sampling.tape.steps import map_nested

_MAX_CACHED_FUNCTIONS = 8  # For each model.
# The cost model of `enable_auto_compile`; docs/how-scoring-works.md has the measurements.
_COMPILE_SECONDS = 5.0
_COMPILE_SECONDS_PER_STEP = 0.35
# For each byte that the eager operators write. A GPU's figure is an estimate, from bandwidth.
_SAVED_SECONDS_PER_BYTE = {"cpu": 5e-11, "cuda": 1e-12}

_frame_counts: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
_function_caches: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, VerifiedFunction]] = (
    weakref.WeakKeyDictionary()
)


def enable_auto_compile(model: nn.Module, frame_count: int) -> None:
    """Let `score_pool` compile `model` if the time saved on `frame_count` frames repays it.

    `frame_count` is the number of frames that this process will score. The decision depends on
    the model's operators and shapes and on no timer, so it is the same in every run.
    """
    _frame_counts[model] = frame_count


class ProgramCompiler:
    """Compiles the sequences of the model in `wrapper`, and caches them while that model lives."""

    def __init__(self, wrapper: ModelWrapper) -> None:
        self._model, self._user_decorator = wrapper.model, wrapper.compile_decorator

    def is_profitable(
        self, runs: Collection[tuple[BaseTape[Any], StepSequence, int]], batch_size: int
    ) -> bool:
        """Return whether to compile `runs`: each sequence, with its tape and calls per batch."""
        if self._user_decorator or self._model not in _frame_counts:
            return self._user_decorator is not None
        cost, gain = _COMPILE_SECONDS, 0.0
        for tape, sequence, call_count in runs:
            steps = [step for step in sequence.steps if not step.op.is_view]
            byte_count = sum(tape.slot_bytes[slot] for step in steps for slot, _ in step.outputs)
            rate = min(_SAVED_SECONDS_PER_BYTE.get(name, 0) for name in tape.device_types)
            cost += len(steps) * _COMPILE_SECONDS_PER_STEP
            gain += byte_count * call_count * rate
        return gain * _frame_counts[self._model] / batch_size > cost

    def get_function(
        self, tape: BaseTape[Any], sequence: StepSequence, inputs: Sequence[Tensor]
    ) -> VerifiedFunction:
        """Return `sequence` of `tape` as a function that compiles when first called on `inputs`."""
        cache = _function_caches.setdefault(self._model, {})
        key = _compute_cache_key(sequence), compute_signature(inputs), self._user_decorator
        build = functools.partial(_compile_sequence, self._user_decorator, sequence)
        function = cache.pop(key, None) or VerifiedFunction(sequence, build, tape.dtypes)
        if len(cache) == _MAX_CACHED_FUNCTIONS:
            del cache[next(iter(cache))]
        cache[key] = function
        return function


def _compute_cache_key(sequence: StepSequence) -> Hashable:
    """Describe `sequence` with the values of its weights, which freezing builds into the code."""

    def describe_argument(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return compute_input_digest(argument), argument.stride(), argument.device
        return argument

    calls = [
        (step.op, map_nested(describe_argument, [step.args, *step.kwargs.items()]), step.outputs)
        for step in sequence.steps
    ]
    return repr([calls, sequence.input_slots, sequence.output_slots, sequence.batched_count])


def _compile_sequence(
    decorator: Callable[[Any], Any] | None, sequence: StepSequence, inputs: Sequence[Tensor]
) -> TensorsFunction:
    decorator = decorator or functools.partial(torch.compile, dynamic=False)
    # Each graph's `forward` has its own code object, and so its own limit on recompilations.
    forward = decorator(torch_compat.trace_operators(sequence, inputs).forward)

    def call_compiled(*tensors: Tensor) -> Sequence[Tensor]:
        # Scoring runs the model's own compiled parts eagerly, since they have no masks as inputs.
        with torch.compiler.set_stance("default"), torch_compat.enable_freezing():
            outputs = forward(list(tensors))
        # In mode="reduce-overhead", the next compiled call overwrites a GPU's outputs.
        return [output.clone() if output.is_cuda else output for output in outputs]

    return call_compiled
