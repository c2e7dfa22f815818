"""Acquisition functions: reduction of T stochastic passes over C classes to uncertainty scores."""

import math

import torch
from torch import Tensor

from dal3d.common.config import validate_choice
from dal3d.ops import _native
from dal3d.ops._internal.checks import TensorLike, as_floats, as_mask, pack_outputs
from dal3d.ops.cells import MAX_CLASSES, Cells, ClassWeights, aggregate_if_requested, allocate_cells

# In the order of Score in csrc/uncertainty/contract.h.
SCORES = ("bald", "entropy", "margin", "variation_ratio")
_KIND_CODES = {"logits": 0, "probs": 1, "log_probs": 0, "sigmoid": 2}
KINDS = tuple(_KIND_CODES)


def uncertainty(
    outputs: TensorLike,
    score: str = "bald",
    *,
    kind: str = "logits",
    aggregate: str | None = None,
    mask: TensorLike | None = None,
    class_weights: ClassWeights | None = None,
) -> Tensor:
    """Compute uncertainty scores: float32 [B, *cells], or [B] when aggregated.

    outputs: [T, B, C, *cells]. A cell that is not a distribution, as with a NaN, scores NaN.
    score: one of SCORES. Higher means less certain; entropy and BALD are in nats.
    kind: "logits", "probs", "log_probs", or "sigmoid" for the logits of independent classes.
    aggregate, class_weights: as for `Cells.aggregate`.
    mask: boolean [B, *cells]. Cells where it is false score 0 and are not aggregated.
    """
    cells = score_cells(outputs, score, kind=kind, mask=mask)
    return aggregate_if_requested(cells, aggregate, class_weights)


def score_cells(
    outputs: TensorLike,
    score: str = "bald",
    *,
    kind: str = "logits",
    mask: TensorLike | None = None,
) -> Cells:
    """Return the score and predicted class of each cell of `outputs`; see `uncertainty`."""
    codes = get_method_codes(kind, score)
    tensor = _as_outputs(outputs)
    mask = as_mask(mask, _get_cell_shape(tensor), tensor.device)
    return Cells(*_reduce(tensor, *codes, 0, None, mask), tensor.shape[2])


class PassStream:
    """The streaming form of `score_cells`, whose memory is independent of the number of passes."""

    def __init__(self, score: str = "bald", *, kind: str = "logits") -> None:
        self._codes = get_method_codes(kind, score)
        self._state: Tensor | None = None
        self._shape: tuple[int, ...] = ()  # of one pass
        self.pass_count = 0

    def add(self, outputs: TensorLike) -> None:
        """Accumulate `outputs` [t, B, C, *cells]. For a single pass, use `output[None]`."""
        tensor = _as_outputs(outputs)
        if self._state is None:
            self._shape = tuple(tensor.shape[1:])
            size = (tensor.shape[2] + 2) * math.prod(_get_cell_shape(tensor))
            self._state = _native.allocate((size,), torch.float32, tensor.device)
        elif tensor.shape[1:] != self._shape or tensor.device != self._state.device:
            raise ValueError(
                f"each pass must be {list(self._shape)} on {self._state.device} like the first, "
                f"got {list(tensor.shape[1:])} on {tensor.device}"
            )
        _accumulate(tensor, *self._codes, self.pass_count, self._state)
        self.pass_count += tensor.shape[0]

    def cells(self, mask: TensorLike | None = None) -> Cells:
        """Score the passes added so far, with `mask` as for `uncertainty`. More may be added."""
        if self._state is None:
            raise ValueError("no passes have been added yet; call add() first")
        no_passes = self._state.new_empty((0, *self._shape))
        mask = as_mask(mask, _get_cell_shape(no_passes), no_passes.device)
        scores, labels = _reduce(no_passes, *self._codes, self.pass_count, self._state, mask)
        return Cells(scores, labels, self._shape[1])


def get_method_codes(kind: str, score: str) -> tuple[int, int]:
    validate_choice("kind", kind, KINDS)
    validate_choice("score", score, SCORES)
    return _KIND_CODES[kind], SCORES.index(score)


def _as_outputs(outputs: TensorLike) -> Tensor:
    tensor = as_floats("outputs", outputs)
    shape = tensor.shape
    if len(shape) < 3 or shape[0] == 0 or not 1 <= shape[2] <= MAX_CLASSES:
        hint = "; for one pass, use outputs[None]" if len(shape) == 2 else ""
        raise ValueError(
            f"outputs must be [T, B, C, *cells] with T >= 1 and 1 <= C <= {MAX_CLASSES:,}, "
            f"got {list(shape)}{hint}"
        )
    return tensor


def _get_cell_shape(outputs: Tensor) -> tuple[int, ...]:
    _, frame_count, _, *cell_shape = outputs.shape
    return frame_count, *cell_shape


def _allocate_outputs(outputs: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return allocate_cells(_get_cell_shape(outputs), outputs.device)


@_native.register_operator("uncertainty", _allocate_outputs)
def _reduce(
    outputs: Tensor,
    kind: int,
    score: int,
    pass_offset: int,
    state: Tensor | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    scores, labels = _allocate_outputs(outputs)
    if scores.numel():
        # The state's layout must not depend on the strides of the passes that filled it.
        fields = pack_outputs(outputs, merge_frames=state is None)
        results = mask, scores, labels
        _native.launch(
            "uncertainty", outputs.device, fields, kind, score, pass_offset, state, results
        )
    return scores, labels


@_native.register_operator("accumulate", lambda *_: None, mutates=["state"])
def _accumulate(outputs: Tensor, kind: int, score: int, pass_offset: int, state: Tensor) -> None:
    fields, results = pack_outputs(outputs, merge_frames=False), (None, None, None)
    _native.launch("uncertainty", outputs.device, fields, kind, score, pass_offset, state, results)
