"""Record the first pass on a `Tape`, and compute the other passes from it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dal3d.scoring.model.prediction import Prediction
from dal3d.scoring.model.roi_checks import CellComparison
from dal3d.scoring.model.wrapper import ModelWrapper
from dal3d.scoring.sampling.fusion.dense import DenseLayerFusion
from dal3d.scoring.sampling.fusion.detector_heads import find_detector_head
from dal3d.scoring.sampling.fusion.head import FusedHead
from dal3d.scoring.sampling.plans.base import PassChunk, PassOutputs, convert_errors_to_fallback
from dal3d.scoring.sampling.plans.replay import TapeReplay
from dal3d.scoring.sampling.sampled_model import SampledModel
from dal3d.scoring.sampling.tape import PrefixTape, Tape, TracedTensor

# What a `PassTemplate` needs of one batch: the tape's constants by slot, the prediction's fields by
# name, and the features of the embedding and of a fused head.
type BatchValues = dict[int | str, Tensor]

_FEATURE_FIELDS = ("features", "cell_features")  # Of `PassOutputs`.


@dataclasses.dataclass(frozen=True)
class PassTemplate:
    """The part of a recorded pass that is the same for all batches that run the same operators.

    Attributes:
        prediction: The prediction, with tensors that have only shapes.
        constant_fields: The fields of `prediction`, and the features, that depend on no mask.
        head: What replaces the logits and possibly the boxes, without its values.
        replay: What computes the remaining fields.
    """

    prediction: Prediction
    constant_fields: list[str]
    head: FusedHead | None
    replay: TapeReplay | None

    def build_outputs(self, values: BatchValues) -> PassOutputs:
        """Return the passes over the batch that has `values`."""
        first = {name: values[name] for name in self.constant_fields}
        chunks: Iterator[PassChunk] = iter(())
        if self.replay:
            fields, chunks = self.replay.start_passes(values)
            first |= fields
        features = {name: first.pop(name) for name in _FEATURE_FIELDS if name in first}
        prediction = self.prediction.replace_tensors(first)
        head = self.head and self.head._replace(values=values)
        return PassOutputs(
            "linear head" if head else "tape",
            prediction,
            _iter_compared_chunks(first, chunks),
            head=head,
            **features,
        )


class TapePlan:
    """The "tape" plan for the model in `wrapper`, and with `fuse_head` the "linear head" plan."""

    def __init__(self, wrapper: ModelWrapper, *, fuse_head: bool) -> None:
        self.weight_storage_ids = wrapper.get_weight_storage_ids()
        self._fuses_head = fuse_head
        self._dense_fusion = DenseLayerFusion()
        self._unbatchable_ops: set[tuple[Any, ...]] = set()

    def run_passes(self, model: SampledModel, batch: Any) -> PassOutputs:
        template, values = self.record_pass(model, batch)
        return template.build_outputs(values)

    def record_pass(
        self, model: SampledModel, batch: Any, prefix: PrefixTape | None = None
    ) -> tuple[PassTemplate, BatchValues]:
        """Run and record the first pass over `batch`, whose tensors may be inputs of `prefix`."""
        tape, mode = Tape(self.weight_storage_ids, prefix), model.mode
        with convert_errors_to_fallback(), tape.record_pass():
            first = mode.replace_overwritten(model.predict_pass(batch, 0, tape))
            fields = first.get_tensors() | model.compute_features()
            traced = {name: t for name, t in fields.items() if isinstance(t, TracedTensor)}
            head = self._find_deferred_head(model, first) if len(traced) == 1 else None
            if not head:
                tape.run_deferred()
        model.varying_fields.update(traced.keys() - _FEATURE_FIELDS)
        constant_fields = [name for name in fields if name not in traced]
        values: BatchValues = {name: fields[name] for name in constant_fields}
        mode.start_pass(0)  # Releases the pass's tensors.
        if not head and self._fuses_head:
            head = find_detector_head(tape, first, mode.head_fusion)
        if head:
            values |= head.values
            head = head._replace(values={})
            del traced["logits"]
            if head.decoder:
                del traced["boxes"]
        replay = None
        if traced:
            slots = {name: tensor.slot for name, tensor in traced.items()}
            replay = TapeReplay(tape, slots, self._dense_fusion, self._unbatchable_ops)
            values |= {name: tensor.value for name, tensor in traced.items()}
        constant_slots = tape.constants if head else replay.constant_slots if replay else ()
        values |= {slot: tape.constants[slot] for slot in constant_slots}
        tape.constants = {}
        shapes = {name: _make_shape_only(t) for name, t in first.get_tensors().items()}
        prediction = first.replace_tensors(shapes)
        return PassTemplate(prediction, constant_fields, head, replay), values

    def _find_deferred_head(self, model: SampledModel, first: Prediction) -> FusedHead | None:
        """Return the head that gives the logits of `first`, if it has not run and need not."""
        head = model.mode.head_fusion.get_head(first.logits)
        if self._fuses_head and head:
            return head if head.axis == first.class_axis or first.logits.ndim == 2 else None
        return None


def _make_shape_only(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _iter_compared_chunks(first: PassChunk, rest: Iterator[PassChunk]) -> Iterator[PassChunk]:
    """Yield the fields of the pass `first`, then `rest`. Raise if their cells differ."""
    yield {name: tensor[None] for name, tensor in first.items()}
    comparison = CellComparison(first)
    for replayed in rest:
        chunk = {name: passes for name, passes in replayed.items() if name in first}
        comparison.add_chunk(chunk)
        yield chunk
    comparison.raise_on_mismatch()
