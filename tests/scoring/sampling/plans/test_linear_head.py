"""The linear head plan applies only to fusable heads, and equals plain passes."""

import pytest
import torch
from torch import nn

from dal3d import mc_predict, ops
from tests.scoring.helpers import (
    assert_close,
    assert_equals_plain_passes,
    make_segmenter,
    randn,
    score_pool,
)
from tests.scoring.model.helpers import IMAGES, make_image_model
from tests.scoring.sampling.helpers import LINEAR_HEAD, TAPE, OperatorCounter


@pytest.mark.parametrize(
    ("head", "plan"),
    [
        (lambda: nn.Conv2d(8, 3, 3, padding=1), LINEAR_HEAD),
        (lambda: nn.Conv2d(8, 3, 3, padding="same", bias=False), LINEAR_HEAD),
        (lambda: nn.Conv2d(8, 3, 1), LINEAR_HEAD),
        (lambda: nn.Sequential(nn.Conv2d(8, 3, 1), nn.LogSoftmax(1)), TAPE),
        (lambda: nn.Sequential(nn.Conv2d(8, 3, 1), nn.ReLU(inplace=True)), TAPE),
        (lambda: nn.Sequential(nn.Conv2d(8, 3, 1), nn.Upsample(scale_factor=2)), TAPE),
        (lambda: nn.Conv2d(8, 3, 3), TAPE),
        (lambda: nn.Conv2d(8, 3, 1, padding=1), TAPE),
        (lambda: nn.Conv2d(8, 3, 3, padding=1, stride=2), TAPE),
        (lambda: nn.Conv2d(8, 3, 3, padding=2, dilation=2), TAPE),
        (lambda: nn.Conv2d(8, 3, 3, padding=1, padding_mode="circular"), TAPE),
        (lambda: nn.Conv2d(8, 4, 3, padding=1, groups=2), TAPE),
        (lambda: nn.Conv2d(8, 3, 5, padding=2), TAPE),
        (lambda: nn.Conv2d(8, 3, (1, 3), padding=(0, 1)), TAPE),
        (lambda: nn.Conv2d(8, 3, (1, 3), padding=(1, 0)), TAPE),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 3, 1)), TAPE),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_head_selects_plan(head, plan, layout, device):
    model = make_segmenter(head=head).to(device, memory_format=layout)
    assert_equals_plain_passes(model, randn(4, 5, 6, 10).contiguous(memory_format=layout), plan)


def test_elementwise_dropout_uses_tape(device):
    assert_equals_plain_passes(make_segmenter(nn.Dropout(0.3)).to(device), randn(4, 5, 6, 10), TAPE)


def test_float64_uses_tape():
    assert_equals_plain_passes(make_segmenter().double(), randn(4, 5, 6, 10).double(), TAPE)


def test_fused_head_skips_convolution():
    with OperatorCounter(torch.ops.aten.convolution.default) as convolutions:
        score_pool(make_segmenter(), randn(16, 5, 6, 10), batch_size=4)
    assert convolutions.count == 4 + 1  # The trunk for each batch, and to verify the program.


def test_deferred_dropout_ignores_write_through_numpy_alias():
    def forward(net, x):
        features = net.conv(x)
        alias = features.numpy()
        dropped = net.drop(features)
        alias *= 2
        return net.head(dropped)

    model = make_image_model(forward)
    expected = ops.uncertainty(mc_predict(model, IMAGES), aggregate="sum")
    assert_close(score_pool(model, IMAGES).values, expected)
