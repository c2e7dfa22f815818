"""Check that all passes describe the same cells, such as the same ROIs of a detector."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dal3d.scoring.model.prediction import Prediction
from dal3d.scoring.model.provenance import find_functions
from dal3d.scoring.model.pytree import list_tensors

_INVARIANT_FIELDS = ("mask", "frame", "rois")
_MAX_CHECKED_BOX_COUNT = 1 << 16  # Per batch. Only a dense head gives more.
_MIN_MOVE_METRES = 2.0
_MAX_MOVED_FRACTION = 0.2
_TOP_K = {torch.topk, Tensor.topk}
_SORTS = {torch.sort, Tensor.sort, torch.argsort, Tensor.argsort}
_SLICES = {Tensor.__getitem__, torch.narrow, Tensor.narrow}
_GATHERS = find_functions("__getitem__ gather index_select take_along_dim")
_REARRANGEMENTS = find_functions("""
    __setitem__ cat clone concat contiguous cpu detach flatten float pad permute reshape squeeze
    stack to transpose unsqueeze view
""")
ROI_SELECTION_FUNCTIONS = _TOP_K | _SORTS | _SLICES | _GATHERS | _REARRANGEMENTS


class RoiIndexTracker:
    """Records one pass's indices that may select ROIs.

    They come from top-k and sort calls, or select rows of the logits after the last layer.
    """

    def __init__(self) -> None:
        # By id, with the number of truncations. A full sort has selected nothing yet: 0.
        self._indices: dict[int, tuple[Tensor, int]] = {}
        # By id: the tensors that hold selected rows, with the indices of those rows.
        self._row_indices: dict[int, tuple[weakref.ref[Tensor], list[Any]]] = {}

    def record_call(self, func: Any, args: Sequence[Any], result: Any) -> None:
        """Record the indices in `result`, for a `func` in ROI_SELECTION_FUNCTIONS."""
        if func in _GATHERS or func in _REARRANGEMENTS:
            self._record_rows(func, args, result)
        if func in _TOP_K or func in _SORTS:
            indices = result if isinstance(result, Tensor) else result[1]
            self._indices[id(indices)] = indices, int(func in _TOP_K)
        elif func in _SLICES and args and id(args[0]) in self._indices:
            parent, depth = self._indices[id(args[0])]
            if result.ndim and result.shape[-1] != 1:
                self._indices[id(result)] = result, depth + (result.shape[-1] < parent.shape[-1])

    def find_roi_indices(self, prediction: Prediction) -> Tensor | None:
        """Return the recorded indices that select as many items as `prediction` has cells."""
        if rows := self._get_row_indices(prediction.logits):
            device = prediction.logits.device
            return torch.cat([torch.as_tensor(i, device=device).flatten().long() for i in rows])
        selections = [(t, depth) for t, depth in self._indices.values() if depth and t.ndim]
        if not selections:
            return None
        if prediction.logits is not None:
            shape = list(prediction.logits.shape)
            if len(shape) > 1:
                del shape[prediction.class_axis]
        else:
            shape = [] if prediction.boxes is None else list(prediction.boxes.shape[:-1])
        matches = []
        if len(shape) == 2:
            matches = [indices for indices, _ in selections if indices.shape[-1] == shape[1]]
        elif len(shape) == 1:  # Rows come from one step, run once per batch or once per frame.
            steps: dict[tuple[int, int], list[Tensor]] = {}
            for indices, depth in selections:
                steps.setdefault((depth, indices.ndim), []).append(indices)
            for step in steps.values():
                if sum(indices.numel() for indices in step) == shape[0]:
                    matches += [indices for indices in step if indices.shape[-1] > 1]
        return torch.cat([indices.flatten() for indices in matches]) if matches else None

    def _get_row_indices(self, tensor: Tensor) -> list[Any]:
        record = self._row_indices.get(id(tensor))
        return record[1] if record and record[0]() is tensor else []

    def _record_rows(self, func: Any, args: Sequence[Any], result: Any) -> None:
        """Record the indices of the selected rows that `result` holds, if any."""
        indices = []
        if func is Tensor.__setitem__:
            if _list_indices(args[1:2]):  # The rows may be returning to their original indices.
                return
            result = args[0]
        elif func in _GATHERS and args and _is_row_subset(args[0], result):
            indices = _list_indices(args[1:])
        if self._row_indices:
            indices += [i for tensor in list_tensors(args) for i in self._get_row_indices(tensor)]
        if indices:
            self._row_indices[id(result)] = weakref.ref(result), indices


def _is_row_subset(source: Tensor, result: Tensor) -> bool:
    has_whole_rows = source.ndim == 1 or result.shape[-1:] == source.shape[-1:]
    return source.is_floating_point() and has_whole_rows and result.numel() < source.numel()


def _list_indices(arguments: Sequence[Any]) -> list[Any]:
    """Return the index tensors, arrays and lists in `arguments` and in their tuples."""
    items = [i for a in arguments for i in (a if isinstance(a, tuple) else (a,))]
    return [item for item in items if isinstance(item, Tensor | np.ndarray | list)]


def is_close(a: Tensor, b: Tensor) -> bool:
    """Compare `a` and `b`: integers exactly, floats within the variation of a GPU's sums."""
    return a.shape == b.shape and bool(_compare_elements(a, b).all())


def _compare_elements(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return torch.isclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)
    return a == b


class CellComparison:
    """Compares passes with the fields of the pass `first`, and waits for the device only once."""

    def __init__(self, first: dict[str, Tensor]) -> None:
        self._first = first
        self._evidence: defaultdict[str, list[Tensor]] = defaultdict(list)  # Scalars; 0 is none.

    def add_chunk(self, chunk: dict[str, Tensor]) -> None:
        """Compare `chunk`, the fields [t, ...] of t passes. Raise now if a shape differs."""
        for name, passes in chunk.items():
            first = self._first.get(name)
            if first is None or passes.shape[1:] != first.shape:
                shape = None if first is None else list(first.shape)
                raise make_roi_mismatch_error(
                    f"{name} is {shape} in one pass and {list(passes.shape[1:])} in another"
                )
            if name in _INVARIANT_FIELDS:
                self._evidence[name].append(~_compare_elements(passes, first).all())
            is_box = name == "boxes" and first.shape[-1] >= 7
            if is_box and 0 < first.numel() // first.shape[-1] <= _MAX_CHECKED_BOX_COUNT:
                self._evidence[name].append(_measure_box_moves(first, passes))

    def raise_on_mismatch(self) -> None:
        """Raise unless all added passes have the cells of the first."""
        for name, evidence in self._evidence.items():
            if maximum := torch.stack(evidence).max().item():
                raise make_roi_mismatch_error(
                    f"a row of boxes moves by up to {maximum:.1f} m"
                    if name == "boxes"
                    else f"the values of {name} change from pass to pass"
                )


def _measure_box_moves(first: Tensor, passes: Tensor) -> Tensor:
    """Return the longest move if many boxes of `passes` [t, ..., D] leave those of `first`, else 0.

    This finds a selection that ran in Python, NumPy or a compiled operator.
    """
    sizes = first[..., 3:6].float()
    distances = (passes[..., :3].float() - first[..., :3]).norm(dim=-1)
    is_box = (sizes > 0).all(-1)  # Padding has no size.
    is_moved = is_box & (distances > sizes.norm(dim=-1).clamp(min=_MIN_MOVE_METRES))
    is_decoded = (sizes >= 0).all()
    has_many_moves = is_moved.sum() > _MAX_MOVED_FRACTION * len(passes) * is_box.sum()
    return torch.where(is_moved & is_decoded & has_many_moves, distances, 0).max()


def make_roi_mismatch_error(evidence: str) -> ValueError:
    """Return the error for passes with different cells; `evidence` says what differs."""
    return ValueError(
        f"the ROIs differ between passes: {evidence}. Passes are compared ROI by ROI, so nothing "
        "that selects ROIs (an RPN, a score threshold, NMS) may come after a dropout or differ "
        "between an ensemble's members. Read the head before that step with outputs='module.name', "
        "or set p=0 on the dropouts before it"
    )
