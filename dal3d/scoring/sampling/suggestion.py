"""Find a module for the `dropout` option of a model that has no dropout."""

import functools
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from dal3d.scoring.model.added_dropout import AddedDropout, list_features
from dal3d.scoring.sampling.sampled_model import SampledModel
from dal3d.scoring.sampling.sites import LayoutChangedError

_MAX_TRIALS = 16


def suggest_dropout_module(model: SampledModel, batch: Any, fields: Collection[str]) -> str:
    """Return the last hidden layer whose dropout changes the prediction's `fields` for `batch`.

    Each candidate is tried, since a layer may be unused or feed another head.
    """
    modules = model.wrappers[0].modules
    layers = {n: m for n, m in modules.items() if n and list(m.parameters(recurse=False))}
    called: dict[str, None] = {}
    has_sampled_input = False

    def record_call(name: str, module: nn.Module, args: Any) -> None:
        nonlocal has_sampled_input
        called[name] = None
        if model.mode.is_tracking:
            has_sampled_input |= any(map(model.mode.axes.get_last_site, list_features(args)))

    def predict_fields() -> dict[str, Tensor]:
        model.mode.start_batch(1)  # Any mask will do.
        with suppress(LayoutChangedError):
            return model.predict_pass(batch, 0).get_tensors()
        return model.predict_pass(batch, 0).get_tensors()

    with ExitStack() as stack:
        for name, layer in layers.items():
            hook = functools.partial(record_call, name)
            stack.enter_context(layer.register_forward_pre_hook(hook))
        baseline = predict_fields()
        for name in list(called)[::-1][:_MAX_TRIALS]:
            has_sampled_input, added = False, AddedDropout(name, 0.5, lambda _: None)
            trial = layers[name].register_forward_hook(added.drop_output, prepend=True)
            with trial, suppress(Exception):
                sampled = predict_fields()
                is_changed = not any(torch.equal(baseline[f], sampled[f]) for f in fields)
                if is_changed and has_sampled_input:
                    return name
    return "name.of.a.module"
