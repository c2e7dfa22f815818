"""The tape equals plain passes, or falls back to the prefix cache."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dal3d import mc_predict
from tests.scoring.helpers import (
    FunctionModel,
    assert_close,
    assert_equals_plain_passes,
    compute_bald,
    make_classifier,
    make_segmenter,
    randn,
    score_pool,
    sum_cells,
)
from tests.scoring.model.helpers import IMAGES, compute_features, make_image_model
from tests.scoring.sampling.helpers import (
    PREFIX_CACHE,
    TAPE,
    copy_by_pointer,
    make_model_with_body,
    modify_after_use,
    multiply_by_two,
)


@torch.library.custom_op("dal3d_tests::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


class NumPySquare(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.from_numpy(x.numpy() ** 2)


def modify_by_pointer(net, h):
    dropped = net.drop(h)
    copy_by_pointer(h * 3, out=h)
    return dropped + h


def write_to_new_tensor(net, h):
    result = torch.zeros(h.shape, device=h.device)
    result[:, :4] = net.drop(h)[:, 4:]
    return result


def write_to_view(net, h):
    h[:, :4].add_(net.drop(h)[:, 4:])
    return h


def write_through_alias(net, h):
    y = net.drop(h)
    y[:, :4].mul_(2)
    return y


def catch_tape_error(net, h):
    y = net.drop(h)
    try:
        return y * float(y[0, 0] > 0) + y
    except Exception:
        return y


def call_mutating_op(net, h):
    accumulate(h, net.drop(h))
    return h


def assign_data_attribute(net, h):
    y = net.drop(h)
    y.data = y * 2
    return y


BODIES = {
    "skip": (lambda n, h: n.a(n.drop(h)) + h, TAPE),
    "mask-independent branch": (lambda n, h: n.drop(h) + n.once(h), TAPE),
    "module called twice": (lambda n, h: n.a(n.drop(n.a(h))), TAPE),
    "dropout called twice": (lambda n, h: n.drop(n.a(n.drop(h))) + n.drop(h), TAPE),
    "functional": (lambda n, h: F.dropout(F.dropout(h, 0.2).tanh(), p=0.3, training=False), TAPE),
    "alpha": (lambda n, h: F.alpha_dropout(h, 0.2), TAPE),
    "in-place dropout": (lambda n, h: n.a(F.dropout(h, inplace=True)) + h, TAPE),
    "in-place on the skip": (lambda n, h: h.add_(n.a(n.drop(h))), TAPE),
    "in-place on the branch": (lambda n, h: n.a(n.drop(h)).add_(h).tanh_(), TAPE),
    "modified after use": (modify_after_use, TAPE),
    "write to new tensor": (write_to_new_tensor, TAPE),
    "write through alias": (write_through_alias, TAPE),
    "branch before dropout": (lambda n, h: n.drop(h if h.sum() > 0 else -h).tanh(), TAPE),
    "custom op": (lambda n, h: multiply_by_two(n.drop(h)), TAPE),
    "several outputs": (
        lambda n, h: torch.cat(n.drop(h).sort(1).values.chunk(2, 1)[::-1], 1),
        TAPE,
    ),
    "noise before dropout": (
        lambda n, h: n.drop(h + torch.randn_like(h)) + torch.rand_like(h),
        TAPE,
    ),
    "branch after dropout": (lambda n, h: y if (y := n.drop(h)).sum() > 0 else -y, PREFIX_CACHE),
    "item": (lambda n, h: (y := n.drop(h)) * y.max().item(), PREFIX_CACHE),
    "tolist": (lambda n, h: h.new_tensor(n.drop(h).tolist()), PREFIX_CACHE),
    "varying shape": (lambda n, h: (y := n.drop(h)) + len(y[y > 0]) * h, PREFIX_CACHE),
    "noise after dropout": (lambda n, h: (y := n.drop(h)) + torch.randn_like(y), PREFIX_CACHE),
    "reshaped in place": (lambda n, h: n.drop(h).unsqueeze_(0)[0], PREFIX_CACHE),
    "write to view": (write_to_view, PREFIX_CACHE),
    "out=": (lambda n, h: torch.add(n.drop(h), 1, out=torch.empty_like(h)), PREFIX_CACHE),
    "custom op that writes": (call_mutating_op, PREFIX_CACHE),
    "error is caught": (catch_tape_error, PREFIX_CACHE),
    "data is set": (assign_data_attribute, PREFIX_CACHE),
}


CPU_BODIES = {
    "raw pointer before dropout": (lambda n, h: n.drop(copy_by_pointer(h)).tanh(), TAPE),
    "modified by pointer": (modify_by_pointer, TAPE),
    "raw pointer after dropout": (
        lambda n, h: copy_by_pointer(n.drop(h)) + n.drop(h),
        PREFIX_CACHE,
    ),
    "numpy": (lambda n, h: NumPySquare.apply(n.drop(h)) + n.drop(h), PREFIX_CACHE),
    "pointer taken in C++": (
        lambda n, h: torch.from_dlpack(torch.utils.dlpack.to_dlpack(n.drop(h))) + n.drop(h),
        PREFIX_CACHE,
    ),
}


@pytest.mark.parametrize("name", [*BODIES, *CPU_BODIES])
def test_model_body_selects_plan(name, device):
    if name in CPU_BODIES and device.type != "cpu":
        pytest.skip("reads host memory")
    body, plan = (BODIES | CPU_BODIES)[name]
    model = make_model_with_body(body).to(device)
    assert_equals_plain_passes(model, randn(9, 6), plan)
    model.trunk.frame_count = model.once.frame_count = 0
    batch_size = 1 if name.startswith("noise") else 3  # Random draws need single frames.
    score_pool(model, randn(9, 6), batch_size=batch_size)
    # The batch on which the tape fails is run again.
    assert model.trunk.frame_count == (9 if plan == TAPE else 9 + batch_size)
    assert model.once.frame_count in (0, 9)


def test_native_access_is_detected_without_message_hook(monkeypatch):
    monkeypatch.delattr(torch._C, "_set_storage_data_ptr_access_error_msg", raising=False)
    body, plan = CPU_BODIES["pointer taken in C++"]
    assert_equals_plain_passes(make_model_with_body(body), randn(6, 6), plan)


def test_tape_replays_two_dropouts(device):
    assert_equals_plain_passes(make_classifier().to(device), randn(7, 6), TAPE, passes=20)


def test_large_passes_replay_individually():
    model = make_segmenter(head=lambda: nn.Sequential(nn.Conv2d(8, 3, 1), nn.Tanh()))
    pool = randn(2, 5, 256, 300)
    assert_close(
        score_pool(model, pool, passes=3).values,
        sum_cells(compute_bald(mc_predict(model, pool, 3))),
    )


def test_tape_replays_transformer(device):
    model = FunctionModel(
        lambda net, x: net.last(net.encoder(x).mean(1)),
        encoder=nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        last=nn.Linear(8, 3),
    )
    assert_equals_plain_passes(model.to(device), randn(4, 5, 8), TAPE)


@torch.library.custom_op("dal3d_tests::attention_with_length", mutates_args=())
def compute_attention_with_length(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return the attention over `x` and its length, as CUDA's operators do, on any device."""
    return F.scaled_dot_product_attention(x, x, x), x.shape[2]


@pytest.mark.parametrize(
    "attend",
    [
        lambda x: compute_attention_with_length(x)[0],
        lambda x: F.scaled_dot_product_attention(x, x, x),
    ],
)
def test_tape_replays_attention(attend, device):
    model = make_image_model(lambda n, x: n.head(attend(compute_features(n, x)))).to(device)
    scores = score_pool(model, IMAGES, passes=4)
    assert scores.plan == "tape"
    assert_close(scores.values, sum_cells(compute_bald(mc_predict(model, IMAGES, 4))), 1e-3)


def test_tape_records_in_inference_mode():
    model = make_model_with_body(modify_after_use)
    with torch.inference_mode():
        assert_equals_plain_passes(model, randn(6, 6), TAPE)
