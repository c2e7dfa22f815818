"""Replay a tape with each pass's masks, several passes at a time where they are small."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dal3d.scoring import torch_compat
from dal3d.scoring.sampling.fusion.convolution import fuse_convolutions
from dal3d.scoring.sampling.fusion.dense import DenseLayerFusion
from dal3d.scoring.sampling.plans.base import PassChunk, convert_errors_to_fallback
from dal3d.scoring.sampling.tape import NotReusableError, StepSequence, Tape
from dal3d.scoring.sampling.tape.masked import PassFunction
from dal3d.scoring.sampling.tape.steps import list_live_steps

# Passes replay as one batch while their largest tensor stays below this size, at about which a
# CPU's cache overflows and a GPU is saturated.
_MAX_CHUNK_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}

type TensorsFunction = Callable[..., Sequence[Tensor]]
type Accelerator = Callable[[StepSequence], TensorsFunction]


class TapeReplay:
    """Computes the prediction fields in `slots` for all passes, from a batch's constants.

    Args:
        tape: The finished recording. Its steps are fused in place.
        slots: The slot of each field, by name.
        dense_fusion: The plan's cache of gathered weights.
        unbatchable_ops: The plan's set of the operator sequences on which vmap has failed.
    """

    def __init__(
        self,
        tape: Tape,
        slots: Mapping[str, int],
        dense_fusion: DenseLayerFusion,
        unbatchable_ops: set[tuple[Any, ...]],
    ) -> None:
        self.tape, self.field_names, output_slots = tape, list(slots), list(slots.values())
        tape.steps = list_live_steps(tape.steps, output_slots)
        read_slots = set(output_slots).union(*(step.input_slots for step in tape.steps))
        self.constant_slots = [slot for slot in tape.constants if slot in read_slots]
        self._first_steps = tape.steps
        dense_fusion.fuse_first_layer(tape, output_slots)
        fuse_convolutions(tape, output_slots)
        read_slots = set(output_slots).union(*(step.input_slots for step in tape.steps))
        self._sources = [s for s in tape.sources if not read_slots.isdisjoint(s.slots)]
        self._shared_slots = [slot for slot in self.constant_slots if slot in read_slots]
        self._sources = self._sources or tape.sources[:1]  # The passes' axis needs an input.
        source_slots = [slot for source in self._sources for slot in source.slots]
        input_slots = source_slots + self._shared_slots
        self.sequence = StepSequence(tape.steps, input_slots, output_slots, len(source_slots))
        mask = next(iter(tape.masks.values()))
        self.pass_count, self._device_type = mask.pass_count, mask.keep.device.type
        self._chunk_size = self._compute_chunk_size(source_slots)
        self._ops, self._unbatchable_ops = tuple(step.op for step in tape.steps), unbatchable_ops
        self.set_accelerator(lambda sequence: sequence)

    def set_accelerator(self, accelerate: Accelerator, *, has_equal_chunks: bool = False) -> None:
        """Run each step sequence as `accelerate(sequence)`, called once for each chunk size.

        With `has_equal_chunks`, there is only one. Otherwise the first pass runs alone and
        unfused, so that its values are bitwise those of a recording.
        """
        self._accelerate, self._has_equal_chunks = accelerate, has_equal_chunks
        self._functions: dict[int, TensorsFunction] = {}  # By chunk size; 0 for the first pass.
        while has_equal_chunks and self.pass_count % self._chunk_size:
            self._chunk_size -= 1

    def start_passes(self, values: Mapping[Any, Tensor]) -> tuple[PassChunk, Iterator[PassChunk]]:
        """Return the first pass's fields, which `values` may hold, and the other passes."""
        if self._has_equal_chunks:
            chunks = self._iter_chunks(values, 0)
            chunk = next(chunks)
            rest = {name: passes[1:] for name, passes in chunk.items() if len(passes) > 1}
            first = {name: passes[0] for name, passes in chunk.items()}
            return first, itertools.chain([rest] if rest else [], chunks)
        if self.field_names[0] in values:
            first = {name: values[name] for name in self.field_names}
        else:
            first = dict(zip(self.field_names, self._replay_first_pass(values), strict=True))
        return first, self._iter_chunks(values, 1)

    def _compute_chunk_size(self, source_slots: list[int]) -> int:
        steps = self.sequence.steps
        if not all(torch_compat.has_batching_rule(step.op) for step in steps):
            return 1
        slots = [*source_slots, *(slot for step in steps for slot, _ in step.outputs)]
        max_bytes = max(1, *(self.tape.slot_bytes[slot] for slot in slots))
        return min(max(1, _MAX_CHUNK_BYTES.get(self._device_type, 0) // max_bytes), self.pass_count)

    def _replay_first_pass(self, values: Mapping[Any, Tensor]) -> Sequence[Tensor]:
        if 0 not in self._functions:
            input_slots = [*self.tape.masks, *self.constant_slots]
            sequence = StepSequence(self._first_steps, input_slots, self.sequence.output_slots)
            self._functions[0] = self._accelerate(sequence)
        factors = [mask.first_factors for mask in self.tape.masks.values()]
        with convert_errors_to_fallback(), disable_autocast(self._device_type):
            return self._functions[0](*factors, *(values[slot] for slot in self.constant_slots))

    def _iter_chunks(self, values: Mapping[Any, Tensor], start: int) -> Iterator[PassChunk]:
        with disable_autocast(self._device_type):
            sources = [source.bind(values) for source in self._sources]
        replay = functools.partial(
            self._replay_chunk, sources, [values[s] for s in self._shared_slots]
        )
        while start < self.pass_count:
            chunk_size = 1 if self._ops in self._unbatchable_ops else self._chunk_size
            stop = min(start + chunk_size, self.pass_count)
            try:
                chunk = replay(slice(start, stop))
            except NotReusableError:
                if stop - start == 1:
                    raise
                self._unbatchable_ops.add(self._ops)  # Such as indexing by a mask.
                continue
            start = stop
            yield chunk

    def _replay_chunk(
        self, sources: list[PassFunction], constants: list[Tensor], passes: slice
    ) -> PassChunk:
        chunk_size = passes.stop - passes.start
        if chunk_size not in self._functions:
            self._functions[chunk_size] = self._accelerate(self.sequence)
        with convert_errors_to_fallback(), disable_autocast(self._device_type):
            inputs = [tensor for source in sources for tensor in source(passes)]
            outputs = self._functions[chunk_size](*inputs, *constants)
        return dict(zip(self.field_names, outputs, strict=True))


def disable_autocast(device_type: str) -> AbstractContextManager[Any]:
    """Return a context without autocast on `device_type`, since a tape holds its conversions."""
    is_enabled = torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_enabled else nullcontext()
