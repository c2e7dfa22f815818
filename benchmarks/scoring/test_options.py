"""What a user's acquisition function and a resumable run cost, beside the fused default."""

import itertools

import torch
from torch import nn

from benchmarks.scoring.helpers import make_dal3d_method, score_pool
from benchmarks.timing import Method


def compute_entropy(probabilities):
    return torch.special.entr(probabilities.mean(0)).sum(1)


def test_score_pool_options(compare, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(5, 32, 1), nn.ReLU(), nn.Dropout2d(0.2), nn.Conv2d(32, 20, 1))
    pool, directories = torch.randn(8, 5, 32, 512), (tmp_path / str(i) for i in itertools.count())
    methods = {
        "dal3d's entropy": make_dal3d_method(model, pool, 1, score="entropy"),
        "a function": make_dal3d_method(model, pool, 1, score=compute_entropy),
        "resumable": Method(
            lambda: score_pool(model, pool, 1, score="entropy", out=next(directories)), len(pool)
        ),
    }
    compare("score_pool options, a frame", methods)
