"""Fuse a tape's first dropout with the dense layer after it, at min(p, 1 - p) of its cost.

The layer's input differs between passes only by the mask. A pass therefore needs only its kept
units or, if p < 0.5, the total less its dropped units. This layer holds most of the per-pass work
of the models in benchmarks/scoring/test_small_models.py.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dal3d.scoring.sampling.masks import DropoutMask
from dal3d.scoring.sampling.tape import Tape
from dal3d.scoring.sampling.tape.masked import PassFunction, TapeSource
from dal3d.scoring.torch_compat import UNSAFE_VIEW

_ATEN = torch.ops.aten
_RESHAPES = {_ATEN.view.default, UNSAFE_VIEW, _ATEN.clone.default}
_MAX_GATHERED_BYTES = 64 << 20  # The gathered weights of all passes.
_MIN_ROWS = 16  # With fewer, reading separate weights for each pass costs more than it saves.


class DenseLayerFusion:
    """Rewrites tapes, and caches the layer's gathered weights between batches."""

    def __init__(self) -> None:
        self._gathered: dict[tuple[DropoutMask, int], tuple[Tensor, Tensor]] = {}

    def fuse_first_layer(self, tape: Tape, output_slots: list[int]) -> None:
        """Replace `addmm(bias, reshape(constant * mask), weight)` at the start of `tape`.

        Nothing changes if another step or `output_slots` needs an intermediate value.
        """
        chain = tape.steps[:1]
        if not (chain and (masked := tape.find_masked_constant(chain[0]))):
            return
        features_slot, mask = masked
        while len(chain) == 1 or chain[-1].op in _RESHAPES:
            slot, shape = chain[-1].outputs[0]
            consumers = tape.list_consumers(slot)
            if len(consumers) != 1 or slot in output_slots:
                return
            chain += consumers
        layer, p = chain[-1], mask.p
        if p is None or layer.op is not _ATEN.addmm.default or layer.kwargs:
            return
        bias, _, weight = layer.args
        if layer.input_slots != {slot} or not isinstance(weight, Tensor):
            return
        row_count, unit_count = shape
        features, mask_ndim = tape.constants[features_slot], _count_trailing_axes(mask)
        if not (
            unit_count == math.prod(mask.shape)
            and features.shape[-mask_ndim:] == mask.shape[-mask_ndim:]
            and features.dtype == weight.dtype == torch.float32
            and row_count >= _MIN_ROWS
            and weight.nbytes * mask.pass_count * min(p, 1 - p) <= _MAX_GATHERED_BYTES
        ):
            return
        key = mask, weight.data_ptr()
        if key not in self._gathered:
            self._gathered = {key: _gather_weights(mask, p, weight)}
        gathered = self._gathered[key]

        def bind_constants(constants: Mapping[Any, Tensor]) -> PassFunction:
            rows = constants[features_slot].reshape(shape)
            base = torch.addmm(bias, rows, weight, alpha=mask.scale) if p < 0.5 else bias
            return functools.partial(_compute_passes, rows.T.contiguous(), base, *gathered)

        tape.replace_steps(chain, TapeSource([layer.outputs[0][0]], bind_constants))


def _count_trailing_axes(mask: DropoutMask) -> int:
    """Count the axes of `mask` after its leading broadcast axes."""
    return len(mask.shape) - next((i for i, n in enumerate(mask.shape) if n != 1), 0)


def _gather_weights(mask: DropoutMask, p: float, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pass's minority units [T, M] and their signed rows of `weight` [T, M, N].

    Passes with fewer than M such units are padded with zero weights.
    """
    is_minority = (mask.get_factors(slice(None)).flatten(1) == 0) == (p < 0.5)
    max_count = int(is_minority.sum(1).max())
    units = is_minority.argsort(dim=1, descending=True, stable=True)[:, :max_count]
    factors = is_minority.gather(1, units) * (-mask.scale if p < 0.5 else mask.scale)
    return units, weight[units] * factors[..., None]


def _compute_passes(
    features: Tensor, base: Tensor, units: Tensor, weights: Tensor, passes: slice
) -> list[Tensor]:
    """Return the layer's output [t, rows, N] in the t `passes`, for `features` [K, rows]."""
    inputs = (features.index_select(0, indices).T for indices in units[passes])
    outputs = [torch.addmm(base, x, w) for x, w in zip(inputs, weights[passes], strict=True)]
    return [torch.stack(outputs)]
