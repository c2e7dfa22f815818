"""Models whose points need a mask each, beside a loop over torch's training-mode dropout."""

import pytest
import torch
from torch import nn

from benchmarks import peers
from benchmarks.scoring.helpers import PASSES, build_model, make_batch_method, make_dal3d_method


class PooledClassifier(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), *encoder)
        self.head = nn.Linear(64, 10)

    def forward(self, points):
        return self.head(self.encoder(points).amax(1))


ENCODERS = {
    "PointNet": lambda: [nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.3)],
    "transformer": lambda: [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)],
}


@pytest.mark.parametrize("name", ENCODERS)
def test_pooled_classifier(compare, device, name):
    model = build_model(device, lambda: PooledClassifier(ENCODERS[name]())).train()
    pool = torch.randn(32, 128, 4, device=device)
    methods = {
        "dal3d": make_dal3d_method(model, pool, 8),
        "training-mode loop": make_batch_method(
            lambda batch: peers.bald(torch.stack([model(batch) for _ in range(PASSES)])), pool, 8
        ),
    }
    compare(f"{name}, a frame of 128 points, {device}", methods)
