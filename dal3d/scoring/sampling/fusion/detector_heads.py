"""Find on a tape a detector's class head, and the box heads that read the same dropout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dal3d.scoring.model.prediction import Prediction
from dal3d.scoring.sampling.fusion.box_decoder import BoxDecoder, is_cellwise
from dal3d.scoring.sampling.fusion.convolution import is_dense_convolution
from dal3d.scoring.sampling.fusion.head import FusedHead, LinearHeadFusion
from dal3d.scoring.sampling.fusion.masked_layer import MaskedLayer
from dal3d.scoring.sampling.tape import Tape, TapeSlot, TapeStep, TracedTensor
from dal3d.scoring.sampling.tape.steps import list_live_steps
from dal3d.scoring.torch_compat import TO_COPY, UNSAFE_VIEW, list_mutated_arguments

_ATEN = torch.ops.aten
_VIEWS = {_ATEN.permute.default, _ATEN.transpose.int, _ATEN.view.default, UNSAFE_VIEW}
_COPIES = {_ATEN.alias.default, _ATEN.clone.default, _ATEN.detach.default}


def find_detector_head(
    tape: Tape, prediction: Prediction, fusion: LinearHeadFusion
) -> FusedHead | None:
    """Return the replacement for the logits of `prediction`, and if possible for its boxes.

    The logits must be a convolution of a channel dropout's result, rearranged so that they are
    in the order [B, *cells, anchors, classes] when their class axis is moved last.
    """
    logits = prediction.logits
    if not isinstance(logits, TracedTensor) or logits.ndim < 2:
        return None
    if any(step.has_dynamic_shape for step in list_live_steps(tape.steps, [])):
        return None
    for product in tape.steps:
        if not (masked := tape.find_masked_constant(product)):
            continue
        (features_slot, mask), heads = masked, tape.list_consumers(product.outputs[0][0])
        features = tape.constants[features_slot]
        if mask.p is None or not all(is_dense_convolution(h, features.ndim) for h in heads):
            continue
        layers = {h: fusion.find_layer(features, mask, 1, *h.args[:6]) for h in heads}
        for head, layer in layers.items():
            order = _find_rearrangements(tape, head).get(logits.slot)
            if (
                layer
                and order is not None
                and order.movedim(prediction.class_axis, -1).is_contiguous()
                and len(layer.weight) % prediction.channel_count == 0
                and not _is_overwritten(tape, head)
            ):
                return FusedHead(layer, features_slot, 1, _find_decoder(tape, prediction, layers))
    return None


def _find_rearrangements(tape: Tape, head: TapeStep) -> dict[int, Tensor]:
    """Return each slot that holds the values of `head`'s result in another shape or order.

    With it comes a meta tensor whose strides index a contiguous [B, *cells, channels].
    """
    slot, (frame_count, channel_count, *cell_shape) = head.outputs[0]
    orders = {
        slot: torch.empty(frame_count, *cell_shape, channel_count, device="meta").movedim(-1, 1)
    }
    for step in tape.steps:
        if (source := _get_rearranged_slot(step)) is not None and source in orders:
            try:
                order = step.run_operator(orders) if step.op in _VIEWS else orders[source]
            except RuntimeError:  # No strides express this view.
                continue
            orders[step.outputs[0][0]] = order
    return orders


def _get_rearranged_slot(step: TapeStep) -> int | None:
    """Return the slot whose values `step` only copies or rearranges, if it does."""
    source = step.args[0] if step.op in _VIEWS or step.op in _COPIES else None
    if step.op is _ATEN.cat.default and len(step.args[0]) == 1:  # Of a single level.
        source = step.args[0][0]
    if step.op is TO_COPY and step.kwargs == {"dtype": torch.float32}:
        source = step.args[0]
    return source.index if type(source) is TapeSlot else None


def _is_overwritten(tape: Tape, head: TapeStep) -> bool:
    """Return whether an in-place operator has an argument that is derived from `head` by moves."""
    slots = {head.outputs[0][0]}
    for step in tape.steps:
        if not slots.isdisjoint(step.input_slots):
            if list_mutated_arguments(step.op):
                return True
            if step.op.is_view or _get_rearranged_slot(step) is not None:
                slots.update(dict(step.outputs))
    return False


def _find_decoder(
    tape: Tape, prediction: Prediction, layers: dict[TapeStep, MaskedLayer | None]
) -> BoxDecoder | None:
    """Return the decoder of the boxes if they come, cell by cell, from pointwise `layers`."""
    boxes = prediction.boxes
    if not isinstance(boxes, TracedTensor) or boxes.ndim < 3 or prediction.frame is not None:
        return None
    cell_shape, steps = boxes.shape[:-1], list_live_steps(tape.steps, [boxes.slot])
    heads: dict[int, tuple[MaskedLayer, int]] = {}
    skipped_slots: set[int] = set()  # Those from the dropout up to each head's result.
    for head, layer in layers.items():
        if head not in steps:
            continue
        orders = _find_rearrangements(tape, head)
        slot = next((s for s, order in orders.items() if order.shape[:-1] == cell_shape), None)
        if not layer or layer.weight.ndim > 2 or slot is None or not orders[slot].is_contiguous():
            return None
        if len(layer.weight) % orders[slot].shape[-1]:
            return None
        heads[slot] = layer, orders[slot].shape[-1]
        skipped_slots |= head.input_slots | {other for other in orders if other <= slot}
    steps = [step for step in steps if skipped_slots.isdisjoint(dict(step.outputs))]
    shapes = {slot: torch.Size([*cell_shape, width]) for slot, (_, width) in heads.items()}
    if not heads or not _are_cellwise(steps, shapes, tape, cell_shape):
        return None
    return BoxDecoder(cell_shape, heads, steps, boxes.slot)


def _are_cellwise(
    steps: Sequence[TapeStep], shapes: dict[int, torch.Size], tape: Tape, cell_shape: torch.Size
) -> bool:
    """Return whether `steps` are cellwise, and read only constants and the slots in `shapes`."""
    for step in steps:
        if step.input_slots - shapes.keys() - tape.constants.keys():
            return False
        if not is_cellwise(step, shapes, cell_shape):
            return False
        shapes.update(step.outputs)
    return True
