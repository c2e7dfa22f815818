"""The fusion of a channel dropout with the convolutions after it equals plain passes."""

import pytest
import torch
from torch import nn

from dal3d import Prediction
from dal3d.scoring.sampling.fusion import convolution
from dal3d.scoring.sampling.plans import replay
from tests.scoring.helpers import (
    FunctionModel,
    assert_close,
    assert_equals_plain_passes,
    build_with_seed,
    randn,
    score_pool,
)
from tests.scoring.sampling.helpers import TAPE

HEADS = {
    "1x1": lambda: nn.Conv2d(8, 7, 1),
    "3x3 without bias": lambda: nn.Conv2d(8, 7, 3, padding=1, bias=False),
    "same padding": lambda: nn.Conv2d(8, 7, 3, padding="same"),
    "dilated": lambda: nn.Conv2d(8, 7, 3, padding=2, dilation=2),
    "strided 1x1": lambda: nn.Conv2d(8, 7, 1, stride=(1, 2), padding=(0, 1)),
}


@pytest.fixture
def fusions(monkeypatch):
    """Fuse feature maps of any size, and return the list of the fusions' head counts."""
    head_counts, fuse = [], convolution._MaskedConvolutions

    def record_fusion(features_slot, mask, heads, strides, constants):
        head_counts.append(len(heads))
        return fuse(features_slot, mask, heads, strides, constants)

    monkeypatch.setattr(convolution, "_MIN_FEATURE_BYTES", 0)
    monkeypatch.setattr(convolution, "_MaskedConvolutions", record_fusion)
    return head_counts


def make_detector(box_head, dropout):
    def predict(net, x):
        features = net.drop(net.trunk(x).tanh())
        logits, boxes = (
            head(features).permute(0, 2, 3, 1).flatten(1, 2) for head in (net.classify, net.regress)
        )
        return Prediction(logits=logits * 0.5, boxes=boxes.mul_(0.1), class_axis=-1)

    trunk, classify = nn.Conv2d(2, 8, 1), nn.Conv2d(8, 4, 1)
    return FunctionModel(predict, trunk=trunk, drop=dropout, classify=classify, regress=box_head)


def assert_equals_plain_plan(model, pool):
    options = {"score": {"bald": 1, "total_variance": 1}, "passes": 7, "batch_size": 2}
    scores = score_pool(model, pool, **options)
    expected = score_pool(model, pool, reuse=False, **options)
    assert scores.plan == TAPE
    for name in options["score"]:
        assert expected.components[name].max() > 0
        assert_close(scores.components[name], expected.components[name])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("p", [0.05, 0.5, 0.9])
@pytest.mark.parametrize("head", HEADS)
def test_fused_heads_equal_plain_passes(fusions, head, p, memory_format, device):
    model = make_detector(HEADS[head](), nn.Dropout2d(p)).to(device, memory_format=memory_format)
    assert_equals_plain_plan(model, randn(3, 2, 5, 3).contiguous(memory_format=memory_format))
    assert fusions == [2, 2]


def test_fused_heads_replay_single_passes(fusions, monkeypatch, device):
    monkeypatch.setattr(replay, "_MAX_CHUNK_BYTES", {})
    model = make_detector(HEADS["1x1"](), nn.Dropout2d(0.2))
    assert_equals_plain_plan(model.to(device, memory_format=torch.channels_last), randn(3, 2, 5, 3))
    assert fusions == [2, 2]


@pytest.mark.parametrize(
    ("make_head", "dropout"),
    [
        (HEADS["1x1"], nn.Dropout(0.3)),
        (lambda: nn.ConvTranspose2d(8, 7, 1), nn.Dropout2d(0.3)),
        (lambda: nn.Conv2d(8, 8, 1, groups=2), nn.Dropout2d(0.3)),
        (lambda: nn.Sequential(nn.Tanh(), nn.Conv2d(8, 7, 1)), nn.Dropout2d(0.3)),
    ],
    ids=["element dropout", "transposed", "grouped", "activation"],
)
def test_other_layers_are_not_fused(fusions, make_head, dropout, device):
    assert_equals_plain_plan(make_detector(make_head(), dropout).to(device), randn(3, 2, 5, 3))
    assert not fusions


@pytest.mark.parametrize(
    ("layer", "dropout", "cells"),
    [(nn.Conv1d, nn.Dropout1d, (9,)), (nn.Conv3d, nn.Dropout3d, (5, 6, 7))],
)
@pytest.mark.parametrize("kernel_size", [1, 5])
def test_fusion_handles_other_dimensions(fusions, layer, dropout, cells, kernel_size, device):
    def make_model():
        head = layer(8, 3, kernel_size, stride=1 + kernel_size // 5)
        return nn.Sequential(layer(2, 8, 1), dropout(0.3), head, nn.Tanh())

    assert_equals_plain_passes(build_with_seed(make_model).to(device), randn(3, 2, *cells), TAPE)
    assert fusions == [1]
