"""The prefix cache falls back when a skipped module has side effects."""

import torch.nn.functional as F
from torch import nn

from tests.scoring.helpers import (
    FunctionModel,
    assert_equals_plain_passes,
    randn,
)
from tests.scoring.sampling.helpers import PLAIN


class StatefulLinear(nn.Linear):
    def forward(self, x):
        self.last_output = super().forward(x)
        return x


def test_side_effects_fall_back_to_plain_passes():
    def forward(net, x):
        net.stateful(x)
        first = net.stateful.last_output
        net.stateful(-x)
        y = F.dropout(first * net.stateful.last_output)
        return y * (y.sum().item() != 0)

    assert_equals_plain_passes(
        FunctionModel(forward, stateful=StatefulLinear(6, 5)), randn(6, 6), PLAIN
    )
