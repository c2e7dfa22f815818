"""The interface that every execution plan implements."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from dal3d.scoring.model.prediction import Prediction
from dal3d.scoring.sampling.fusion.head import FusedHead
from dal3d.scoring.sampling.sampled_model import SampledModel
from dal3d.scoring.sampling.sites import LayoutChangedError, SingleFrameRequiredError
from dal3d.scoring.sampling.tape import NotReusableError

type PassChunk = dict[str, Tensor]  # The Prediction fields of t passes, each [t, ...].

# The messages of cuBLAS, cuDNN, cuSPARSE, cuSOLVER and cuFFT. cuDNN 9 writes "ALLOCATION".
_OUT_OF_MEMORY = re.compile(r"out of memory|\bCU\w+_ALLOC(ATION)?_FAILED")
_EXECUTOR_ERRORS = (NotReusableError, LayoutChangedError, SingleFrameRequiredError)


@dataclass(frozen=True)
class PassOutputs:
    """The passes over one batch. The fields that `head` replaces have only shapes in `first`."""

    plan_name: str  # As reported in `Scores.plan`.
    first: Prediction
    chunks: Iterator[PassChunk]  # All passes, including the first; computed lazily.
    features: Tensor | None = None  # [B or rows, K], independent of the masks.
    head: FusedHead | None = None
    cell_features: Tensor | None = None  # See `FeatureCollector.cell_features`.


class ExecutionPlan(Protocol):
    """A method of computing all passes over a batch. One instance serves one model's batches."""

    def run_passes(self, model: SampledModel, batch: Any) -> PassOutputs:
        """Return the passes of `model` over `batch`, and update `model.varying_fields`.

        Raises:
            NotReusableError: Here or while `chunks` is iterated, if the result could differ from
                plain passes by more than rounding.
        """


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports a failed allocation, in torch or in a CUDA library."""
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def convert_errors_to_fallback() -> Iterator[None]:
    """Re-raise errors as NotReusableError. Plain passes will raise the model's errors again."""
    try:
        yield
    except Exception as error:
        if isinstance(error, _EXECUTOR_ERRORS) or is_out_of_memory(error):
            raise
        first_line = str(error).partition("\n")[0]
        raise NotReusableError(f"{type(error).__name__}: {first_line}") from error
