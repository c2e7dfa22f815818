"""Replay a step sequence as a CUDA graph, which launches all its kernels with one call."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dal3d.scoring.sampling.plans.replay import TensorsFunction
from dal3d.scoring.sampling.programs.verified import VerifiedFunction
from dal3d.scoring.sampling.tape import StepSequence
from dal3d.scoring.sampling.tape.recording import BaseTape

_EAGER_CALL_COUNT = 16  # A capture synchronises the device and empties the allocator's cache.
# A graph keeps its activations allocated, and kernels on larger ones outlast their launches.
_MAX_ACTIVATION_BYTES = 64 << 20
# Operators that may wait for the device. That fails a capture, which can leave torch's generator
# and allocator in capture mode.
_SYNCHRONIZING_NAME = re.compile(
    r"index_put|linalg_(?!vector_norm|cross)|cholesky|embedding_bag|segment_reduce|histc|median|mode"
)


def capture_if_profitable(tape: BaseTape[Any], sequence: StepSequence) -> TensorsFunction:
    """Return `sequence` of `tape`, as a CUDA graph if it has small, static shapes on a GPU."""
    if (
        tape.device_types != {"cuda"}
        or max(tape.slot_bytes) > _MAX_ACTIVATION_BYTES
        or not is_capturable(sequence)
    ):
        return sequence
    build = functools.partial(CudaGraphFunction, sequence)
    return VerifiedFunction(sequence, build, tape.dtypes, _EAGER_CALL_COUNT)


def is_capturable(sequence: StepSequence) -> bool:
    """Return whether the steps of `sequence` have static shapes and read no value on the host."""
    return not any(
        step.has_dynamic_shape or _SYNCHRONIZING_NAME.search(step.op.name())
        for step in sequence.steps
    )


class CudaGraphFunction:
    """`function`, captured for arguments like `inputs`."""

    def __init__(self, function: TensorsFunction, inputs: Sequence[Tensor]) -> None:
        self._inputs = [tensor.clone() for tensor in inputs]
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*self._inputs)  # Libraries allocate their workspaces for each stream.
            # The prefetching thread pins memory, which a capture in "global" mode forbids.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = function(*self._inputs)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        for target, source in zip(self._inputs, inputs, strict=True):
            target.copy_(source)
        self._graph.replay()
        return [output.clone() for output in self._outputs]  # The next replay overwrites them.
