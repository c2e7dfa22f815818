"""Switch to a faster version of a function once it has reproduced the eager results."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from dal3d.scoring.sampling.plans.replay import TensorsFunction

# Fractions of a result's largest magnitude. A GPU's float32 convolutions run in TF32 by default.
_TOLERANCES = {"cpu": 1e-3, "cuda": 1e-2}
_HALF_PRECISION_TOLERANCE = 1e-1


class VerifiedFunction:
    """Calls `eager`, or `build(inputs)` from its first call on if both agree in that call.

    Args:
        eager: The reference.
        build: Returns the faster function for inputs like its argument.
        dtypes: The dtypes in which `eager` computes, which set the tolerance.
        delay: The number of eager calls before `build` is called.

    Attributes:
        is_fast: Whether the faster function is in use.
        failure: Why it is not, once that is known.
    """

    def __init__(
        self,
        eager: TensorsFunction,
        build: Callable[[Sequence[Tensor]], TensorsFunction],
        dtypes: Collection[torch.dtype],
        delay: int = 0,
    ) -> None:
        self._function, self._build, self._delay = eager, build, delay
        self._has_half_precision = torch.float16 in dtypes or torch.bfloat16 in dtypes
        self.is_fast, self.failure = False, ""

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        self._delay -= 1
        if self._delay != -1:
            return self._function(*inputs)
        self._delay = 0  # An error of the eager function is the caller's, and decides nothing.
        expected = self._function(*map(Tensor.clone, inputs))  # It may write to its inputs.
        self._delay = -1
        try:
            function = self._build(inputs)
            actual = function(*inputs)
        except Exception as error:  # Such as a missing C++ compiler, or an unsupported operator.
            first_line = str(error).strip().partition("\n")[0]
            self.failure = f"{type(error).__name__}: {first_line}"
            return expected
        if not all(map(self._is_close, actual, expected)):
            self.failure = "the first results differ from the eager ones"
            return expected
        self._function, self.is_fast = function, True
        return actual

    def _is_close(self, actual: Tensor, expected: Tensor) -> bool:
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return False
        if not expected.is_floating_point() or not expected.numel():
            return torch.equal(actual, expected)
        tolerance = _TOLERANCES.get(expected.device.type, 0)
        tolerance = _HALF_PRECISION_TOLERANCE if self._has_half_precision else tolerance
        scale = float(expected.nan_to_num(0, 0, 0).abs().max())
        return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
