"""Properties that hold whichever execution plan runs."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from dal3d import mc_predict
from dal3d.learners.segmentation.salsanext import SalsaNext
from dal3d.learners.segmentation.squeezeseg import SqueezeSegV2
from tests.scoring.helpers import (
    FunctionModel,
    assert_close,
    assert_equals_plain_passes,
    build_with_seed,
    compute_bald,
    make_classifier,
    make_segmenter,
    randn,
    score_pool,
    sum_cells,
)
from tests.scoring.model.helpers import IMAGES
from tests.scoring.sampling.helpers import (
    LINEAR_HEAD,
    PLAIN,
    TAPE,
    copy_by_pointer,
    make_model_with_body,
    multiply_by_two,
)

STEPS = {
    "layer": lambda n, a, b: n.a(a),
    "block": lambda n, a, b: n.block(a),
    "dropout": lambda n, a, b: n.drop(a),
    "functional": lambda n, a, b: F.dropout(a, 0.3),
    "in-place dropout": lambda n, a, b: F.dropout(a, 0.3, inplace=True),
    "add": lambda n, a, b: a + b,
    "add in place": lambda n, a, b: a.add_(b.clone()),
    "scale in place": lambda n, a, b: a.mul_(0.7),
    "in-place module": lambda n, a, b: n.relu(a),
    "alias": lambda n, a, b: n.same(a.view(-1, 8)),
    "write a slice": lambda n, a, b: (a[:, :3].copy_(b[:, 5:].clone()), a)[1],
    "set items": lambda n, a, b: (a.__setitem__((..., slice(2)), b[:, 6:].clone()), a)[1],
    "branch": lambda n, a, b: a.tanh() if b.sum() > 0.123 else a.sin(),
    "custom op": lambda n, a, b: multiply_by_two(a),
    "raw read": lambda n, a, b: copy_by_pointer(a),
    "raw write": lambda n, a, b: copy_by_pointer(b + a, out=a),
}


OPERAND_INDEX = st.integers(0, 3)


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), OPERAND_INDEX, OPERAND_INDEX),
        min_size=2,
        max_size=9,
    )
)
def test_generated_networks_equal_plain_passes(program):
    def forward(net, x):
        values = [x, net.a(x)]
        for step, first, second in program:
            a, b = (values[-1 - index % len(values)] for index in (first, second))
            values.append(STEPS[step](net, a, b))
        return net.last(net.drop(values[-1]) + sum(values).tanh())

    model = FunctionModel(
        forward,
        a=nn.Linear(8, 8),
        block=nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(inplace=True), nn.Linear(8, 8)),
        relu=nn.LeakyReLU(0.3, inplace=True),
        same=nn.Identity(),
        drop=nn.Dropout(0.4),
        last=nn.Linear(8, 3),
    )
    pool = randn(6, 8)  # The third batch replays a program.
    expected = torch.cat([compute_bald(mc_predict(model, batch, 4)) for batch in pool.split(2)])
    assert_close(score_pool(model, pool, passes=4, batch_size=2).values, expected)
    assert torch.equal(pool, randn(6, 8))


def test_reuse_false_runs_plain_passes():
    model = make_model_with_body(lambda net, h: net.drop(h))
    scores = score_pool(model, randn(4, 6), passes=5, reuse=False)
    assert (scores.plan, model.trunk.frame_count) == (PLAIN, 20)
    assert_close(scores.values, score_pool(model, randn(4, 6), passes=5).values)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("make_model", "plan"), [(SqueezeSegV2, LINEAR_HEAD), (lambda: SalsaNext(channels=4), TAPE)]
)
def test_builtin_segmenters_equal_plain_passes(make_model, plan, layout, device):
    model = build_with_seed(make_model)
    torch.optim.swa_utils.update_bn([randn(2, 5, 16, 32)], model)  # Else all outputs are near 0.
    model.to(device, memory_format=layout)
    assert_equals_plain_passes(model, randn(2, 5, 16, 32), plan, passes=3)


@pytest.mark.parametrize(
    ("model", "shape", "plan"),
    [(make_segmenter, (4, 5, 6, 10), LINEAR_HEAD), (make_classifier, (4, 6), TAPE)],
)
def test_autocast_keeps_plan_and_scores(model, shape, plan, device):
    model, pool = model().to(device), randn(*shape)
    with torch.autocast(device.type, torch.bfloat16):
        scores, passes = score_pool(model, pool), mc_predict(model, pool)
    assert (passes.dtype, scores.plan) == (torch.bfloat16, plan)
    torch.testing.assert_close(
        scores.values, sum_cells(compute_bald(passes)).float(), rtol=0.03, atol=0
    )


@pytest.mark.parametrize(
    ("make_model", "shape"), [(make_segmenter, (2, 5, 6, 10)), (make_classifier, (2, 6))]
)
def test_hook_output_holds_first_pass(make_model, shape):
    model, pool, hook_outputs = make_model(), randn(*shape), []
    model.register_forward_hook(lambda module, args, output: hook_outputs.append(output))
    score_pool(model, pool)
    assert_close(torch.tensor(hook_outputs[0].tolist()), mc_predict(model, pool)[0])
    assert_close(hook_outputs[0] + 0, hook_outputs[1])
    assert_close(pickle.loads(pickle.dumps(hook_outputs[0])), copy.deepcopy(hook_outputs[0]))


@pytest.mark.parametrize("head", [None, lambda: nn.Conv2d(8, 3, 5)])
def test_activations_are_freed_without_garbage_collector(head):
    model, references, live_counts = make_segmenter(head=head), [], []

    def count_live_outputs(module, args, output):
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(output))

    model[1].register_forward_hook(count_live_outputs)
    gc.disable()
    try:
        score_pool(model, randn(12, 5, 6, 10))
    finally:
        gc.enable()
    assert live_counts == [0, 0, 0]


def test_model_error_propagates_unchanged():
    def forward(net, x):
        F.dropout(x)
        raise KeyError("gt_boxes")

    with pytest.raises(KeyError, match="gt_boxes") as raised:
        score_pool(FunctionModel(forward), randn(2, 3))
    assert raised.value.__context__ is None


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_cuda_library_out_of_memory_halves_batch(message):
    def call(model, batch):
        if len(batch) > 2:
            raise RuntimeError(message)
        return model(batch)

    scores = score_pool(make_segmenter(), IMAGES, call=call)
    assert_close(scores.values, score_pool(make_segmenter(), IMAGES).values)
