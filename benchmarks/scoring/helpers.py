"""Helpers for the scoring benchmarks. Weights and inputs are random, which does not affect times.
Every method gets the same module, layout, precision and batches."""

import copy
from functools import partial

import pytest
import torch

import dal3d
from benchmarks.timing import make_pool_method

PASSES = 20


def build_model(device, factory):
    torch.manual_seed(0)
    return factory().eval().to(device, memory_format=torch.channels_last)


def make_images(count, *shape, device="cpu"):
    pool = torch.randn(count, *shape, generator=torch.Generator().manual_seed(0))
    return pool.to(device).contiguous(memory_format=torch.channels_last)


def score_pool(model, pool, batch_size, **options):
    return dal3d.score_pool(model, pool, batch_size=batch_size, progress=False, **options).values


def make_dal3d_method(model, pool, batch_size, **options):
    """Return `score_pool` as a `Method`. Three batches warm it up: programs start at the second."""
    score = partial(score_pool, model, batch_size=batch_size, **options)
    return make_pool_method(score, pool, 3 * (batch_size or 1))


def make_batch_method(function, pool, batch_size):
    """Return a `Method` that calls `function` on each batch, and copies its results to the host."""

    @torch.no_grad()
    def run_batches(pool):
        return torch.cat([function(batch) for batch in pool.split(batch_size)]).cpu()

    return make_pool_method(run_batches, pool, batch_size)


def make_plain_method(model, pool, batch_size):
    """Return a `Method` of one plain pass, which keeps one value of each frame's output."""
    return make_batch_method(lambda batch: model(batch)[:, 0, 0, 0].clone(), pool, batch_size)


def make_baal_method(model, pool, batch_size):
    """Return a `Method` that scores `pool`, which is on the CPU, with baal and its cache."""
    pytest.importorskip("baal")
    from baal.active.heuristics import BALD
    from baal.bayesian.caching_utils import MCCachingModule
    from baal.bayesian.dropout import MCDropoutModule
    from baal.modelwrapper import ModelWrapper, TrainingArgs

    model = MCCachingModule(MCDropoutModule(copy.deepcopy(model)))
    # baal's default, `replicate_in_memory`, runs all passes in one batch and bypasses the cache.
    arguments = TrainingArgs(criterion=None, use_cuda=False, replicate_in_memory=False)
    wrapper, heuristic = ModelWrapper(model.eval(), arguments), BALD(reduction="sum")

    def score_batch(batch):
        passes = wrapper.predict_on_batch(batch, PASSES)
        return torch.from_numpy(heuristic.get_uncertainties(passes.numpy()))

    return make_batch_method(score_batch, pool, batch_size)


def make_masked_weights(weight):
    """Return `weight` with each pass's channel dropout of p = 0.2 folded in."""
    keep = torch.rand(PASSES, 1, weight.shape[1], 1, 1, device=weight.device) >= 0.2
    return [weight.detach() * mask * 1.25 for mask in keep]


def copy_with_dropout(model):
    """Return a copy of `model` in which only the dropout layers are in training mode."""
    model = copy.deepcopy(model)
    for module in model.modules():
        module.training = isinstance(module, torch.nn.Dropout | torch.nn.Dropout2d)
    return model
