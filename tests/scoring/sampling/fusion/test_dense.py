"""The fusion of the first dropout with a dense layer equals plain passes."""

import pytest
import torch
from torch import nn

from tests.scoring.helpers import (
    assert_equals_plain_passes,
    build_with_seed,
    randn,
    score_pool,
)
from tests.scoring.sampling.helpers import TAPE, OperatorCounter


@pytest.mark.parametrize("p", [0.02, 0.25, 0.5, 0.8])
@pytest.mark.parametrize(
    ("make_dropout_layers", "is_fused"),
    [
        (lambda p: [nn.Dropout(p), nn.Flatten()], True),
        (lambda p: [nn.Flatten(), nn.Dropout(p)], True),
        (lambda p: [nn.Dropout2d(p), nn.Flatten()], False),
        (lambda p: [nn.Dropout(p), nn.Tanh(), nn.Flatten()], False),
    ],
)
def test_dense_layer_fuses_directly_after_dropout(make_dropout_layers, is_fused, p, device):
    def make_model():
        dense = nn.Linear(4 * 3 * 5, 9), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(9, 3)
        return nn.Sequential(nn.Conv2d(2, 4, 1), *make_dropout_layers(p), *dense)

    model = build_with_seed(make_model).to(device, memory_format=torch.channels_last)
    assert_equals_plain_passes(model, randn(37, 2, 3, 5), TAPE, batch_size=17)
    with OperatorCounter(torch.ops.aten.index_select.default) as gathers:
        score_pool(model, randn(17, 2, 3, 5), batch_size=17)
    assert (gathers.count >= 19) == is_fused
