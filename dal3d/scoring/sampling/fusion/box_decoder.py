"""Compute a detector's boxes at chosen anchors only, since few anchors hold an object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dal3d.scoring import torch_compat
from dal3d.scoring.sampling.fusion.masked_layer import MaskedLayer, unravel_indices
from dal3d.scoring.sampling.tape import TapeSlot, TapeStep
from dal3d.scoring.sampling.tape.steps import iter_leaves, map_nested

_ELEMENTWISE_NAMES = {"_to_copy", "alias", "clone", "copy_", "detach"}  # Beside the tagged ones.
# These combine or select values only along the axis in their argument `dim`.
_SINGLE_AXIS_NAMES = {
    *("_softmax", "argmax", "cat", "max", "select", "slice", "split", "split_with_sizes"),
    *("squeeze", "stack", "unbind", "unsqueeze"),
}


@dataclass(frozen=True)
class BoxDecoder:
    """The operators from the outputs of pointwise heads to the boxes, which mix no two cells.

    Attributes:
        cell_shape: The leading axes [B, *cells] of every traced tensor of `steps`.
        heads: Each head, with its outputs for one cell, by the slot of its result.
        steps: The operators.
        output_slot: The slot of the boxes.
    """

    cell_shape: tuple[int, ...]
    heads: Mapping[int, tuple[MaskedLayer, int]]
    steps: Sequence[TapeStep]
    output_slot: int

    def compute_boxes(
        self, features: Tensor, constants: Mapping[Any, Tensor], cells: Tensor
    ) -> Tensor:
        """Return the boxes [T, n, D] at n flat indices `cells`, for the heads' input `features`."""
        values, rank = {}, len(self.cell_shape)
        for slot, (layer, width) in self.heads.items():
            outputs = layer.compute_outputs(features, cells, width)
            # The passes and the chosen cells take the place of the cell axes.
            leading_shape = *outputs.shape[:2], *[1] * (rank - 2)
            values[slot] = outputs.view(*leading_shape, width)
        index = unravel_indices(cells, self.cell_shape)

        def resolve_argument(argument: Any) -> Any:
            if type(argument) is TapeSlot:
                if argument.index in values:
                    return values[argument.index]
                argument = constants[argument.index]
            if not isinstance(argument, Tensor) or not argument.ndim:
                return argument
            item_ndim = len(step.outputs[0][1]) - rank - (_get_name(step) == "stack")
            if argument.ndim <= item_ndim:
                return argument
            item_shape = argument.shape[argument.ndim - item_ndim :]
            rows = argument.expand(*self.cell_shape, *item_shape)[index]
            return rows.view(*leading_shape[1:], *item_shape).expand(*leading_shape, *item_shape)

        for step in self.steps:
            if _is_identity(step, rank):
                results = resolve_argument(step.args[0])
            else:
                keywords = {k: map_nested(resolve_argument, v) for k, v in step.kwargs.items()}
                results = step.op(*map_nested(resolve_argument, step.args), **keywords)
            values.update(zip(dict(step.outputs), iter_leaves([results]), strict=True))
        return values[self.output_slot].flatten(1, -2)


def is_cellwise(step: TapeStep, shapes: Mapping[int, torch.Size], cell_shape: torch.Size) -> bool:
    """Return whether `step` computes each cell from that cell alone.

    `shapes` has the shape of each traced input, all of which start with `cell_shape`.
    """
    rank, name = len(cell_shape), _get_name(step)
    input_ndims = {len(shapes[slot]) for slot in step.input_slots if slot in shapes}
    if len(input_ndims) != 1 or not step.outputs:
        return False
    if any(shape[:rank] != cell_shape for _, shape in step.outputs):
        return False
    input_ndim, output_ndim = input_ndims.pop(), len(step.outputs[0][1])
    if torch.Tag.pointwise in step.op.tags or name in _ELEMENTWISE_NAMES:
        return input_ndim == output_ndim
    axis = torch_compat.get_operator_argument(step.op, "dim", step.args, step.kwargs)
    if name not in _SINGLE_AXIS_NAMES or not isinstance(axis, int):
        return False
    return _is_identity(step, rank) or axis % max(input_ndim, output_ndim) >= rank


def _is_identity(step: TapeStep, rank: int) -> bool:
    """Return whether `step`, which keeps the first `rank` lengths, slices one of those axes."""
    if _get_name(step) != "slice":
        return False
    axis = torch_compat.get_operator_argument(step.op, "dim", step.args, step.kwargs)
    return bool(axis % len(step.outputs[0][1]) < rank)


def _get_name(step: TapeStep) -> str:
    return str(step.op.overloadpacket.__name__)
