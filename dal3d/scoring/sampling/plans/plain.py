"""The reference plan: one full forward pass for each dropout pass or ensemble member."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from dal3d.scoring.model.prediction import Prediction
from dal3d.scoring.model.roi_checks import CellComparison
from dal3d.scoring.sampling.plans.base import PassChunk, PassOutputs
from dal3d.scoring.sampling.sampled_model import SampledModel


class PlainPlan:
    """The "plain passes" and "ensemble" plans, which work for every model."""

    def run_passes(self, model: SampledModel, batch: Any) -> PassOutputs:
        first = model.predict_pass(batch, 0)
        rest = (model.predict_pass(batch, index) for index in range(1, model.pass_count))
        name = "ensemble" if model.is_ensemble else "plain passes"
        chunks = iter_single_pass_chunks(model, first, rest)
        features = model.compute_features()
        return PassOutputs(name, first, chunks, head=None, **features)


def iter_single_pass_chunks(
    model: SampledModel, first: Prediction, rest: Iterator[Prediction]
) -> Iterator[PassChunk]:
    """Yield `first` and each of `rest` as a chunk, and update `model.varying_fields`."""
    reference = {name: tensor.clone() for name, tensor in first.get_tensors().items()}
    comparison = CellComparison(reference)
    for prediction in itertools.chain([first], rest):
        chunk = {name: tensor[None] for name, tensor in prediction.get_tensors().items()}
        comparison.add_chunk(chunk)
        for name in (chunk.keys() & {"logits", "boxes"}) - model.varying_fields:
            if not torch.equal(chunk[name][0], reference[name]):
                model.varying_fields.add(name)
        if model.is_ensemble and prediction is not first:
            chunk.pop("embedding", None)  # Members do not share a feature space.
        yield chunk
    comparison.raise_on_mismatch()
