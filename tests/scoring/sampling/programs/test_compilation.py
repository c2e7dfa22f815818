"""Compiled programs equal eager ones, and are dropped if their first batch does not."""

import pytest
import torch

from dal3d.scoring import enable_auto_compile
from dal3d.scoring.sampling.programs import compilation
from tests.scoring.helpers import (
    FunctionModel,
    assert_close,
    make_classifier,
    make_segmenter,
    randn,
    score_pool,
)

POOL = randn(16, 6)


class CountingBackend:
    """A `torch.compile` backend that runs graphs eagerly, and multiplies results by `factor`."""

    def __init__(self, factor=1):
        self.factor, self.graph_count, self.call_count = factor, 0, 0

    def __call__(self, graph, inputs):
        def run_graph(*tensors):
            self.call_count += 1
            return [output * self.factor for output in graph(*tensors)]

        self.graph_count += 1
        return run_graph


def compile_in_place(model, backend):
    model.compile(backend=backend)
    return model


def compile_submodule(model, backend):
    model[0] = torch.compile(model[0], backend=backend)
    return model


@pytest.mark.parametrize(
    "compile_model", [torch.compile, compile_in_place, compile_submodule], ids=lambda f: f.__name__
)
def test_compiled_model_runs_prefix_and_replay_with_its_backend(compile_model):
    backend = CountingBackend()
    scores = score_pool(compile_model(make_classifier(), backend=backend), POOL)
    assert_close(scores.values, score_pool(make_classifier(), POOL).values)
    assert scores.plan == "tape; tape (compiled)"
    assert (backend.graph_count, backend.call_count) == (2, 2 * 3)


def test_compiled_code_is_reused_until_weights_change():
    backend, model, pool = CountingBackend(), make_segmenter(), randn(8, 5, 4, 6)
    compiled = torch.compile(model, backend=backend)
    score_pool(compiled, pool)
    score_pool(compiled, pool, passes=3, seed=1)
    assert backend.graph_count == 1
    model[0].weight.data.mul_(2)
    assert_close(score_pool(compiled, pool).values, score_pool(model, pool).values)
    assert backend.graph_count == 2


def fail_to_compile(graph, inputs):
    raise RuntimeError("no C++ compiler")


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (CountingBackend(1.1), "the first results differ"),
        (fail_to_compile, "BackendCompilerFailed"),
    ],
)
def test_faulty_compilation_falls_back_to_eager(backend, reason):
    scores = score_pool(torch.compile(make_classifier(), backend=backend), POOL)
    assert_close(scores.values, score_pool(make_classifier(), POOL).values)
    assert f"tape (not compiled: {reason}" in scores.plan


def test_plan_says_why_a_model_is_not_compiled():
    model = FunctionModel(lambda n, x: n.layers(x if x.sum() > 0 else -x), layers=make_classifier())
    scores = score_pool(torch.compile(model, backend="eager"), POOL)
    assert "not compiled: Python code reads a tensor that depends on the input" in scores.plan


@pytest.mark.parametrize(("frame_count", "is_compiled"), [(10**5, False), (10**12, True)])
def test_auto_compile_needs_a_large_pool(frame_count, is_compiled, monkeypatch):
    monkeypatch.setattr(compilation, "_compile_sequence", lambda _, sequence, inputs: sequence)
    model = make_classifier()
    enable_auto_compile(model, frame_count)
    assert score_pool(model, POOL).plan.endswith("(compiled)") == is_compiled


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_cuda_compiled_model_equals_eager(mode):
    model, pool = make_classifier().cuda(), randn(32, 6)
    scores = score_pool(torch.compile(model, mode=mode), pool)
    assert scores.plan == "tape; tape (compiled)"
    assert_close(scores.values, score_pool(model, pool).values, 1e-3)
