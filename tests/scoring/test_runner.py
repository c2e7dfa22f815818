"""Models that raise on some or all frames."""

import pytest
import torch
from torch import nn

from dal3d.scoring.results import accumulator
from tests.scoring.helpers import (
    FunctionModel,
    NamedDataset,
    assert_close,
    make_classifier,
    randn,
    score_pool,
)

X = randn(9, 6)


def make_failing_model(frames):
    def forward(net, x):
        if any((x == frame).all(1).any() for frame in frames):
            raise IndexError("no points")
        return net.net(x)

    return FunctionModel(
        forward, net=nn.Sequential(nn.Linear(6, 16), nn.Dropout(), nn.Linear(16, 4))
    )


@pytest.mark.parametrize("pool", [X, X.split(4)])
def test_skip_isolates_failing_frames(pool, tmp_path):
    expected = score_pool(make_failing_model([]), X).values
    for _ in range(2):  # The second run has only the bad frames left.
        scores = score_pool(make_failing_model(X[[0, 6]]), pool, on_error="skip", out=tmp_path)
        assert scores.failed == dict.fromkeys([0, 6], "the model raised IndexError: no points")
        assert scores.ids == [1, 2, 3, 4, 5, 7, 8]
        assert_close(scores.values, expected[scores.positions])


@pytest.mark.parametrize("frame_count", [3, 100])
def test_skip_raises_when_every_frame_fails(frame_count):
    with pytest.raises(IndexError, match="no points"):
        score_pool(make_failing_model(X[:1]), X[:1].expand(frame_count, 6), on_error="skip")


def test_skip_preserves_execution_plan():
    model = FunctionModel(
        lambda net, scans: net.net(torch.stack([scan.amax(0) for scan in scans])),
        net=make_classifier(),
    )
    scans = [randn(rows, 6, seed=rows) for rows in (0, 5, 6, 7)]
    scores = score_pool(model, NamedDataset(scans), on_error="skip")
    assert list(scores.failed) == ["08/000000"]
    assert scores.plan == score_pool(model, NamedDataset(scans[1:])).plan == "tape"


def test_model_error_carries_finished_scores():
    with pytest.raises(IndexError) as raised:
        score_pool(make_failing_model(X[6:7]), NamedDataset(X))
    assert_close(raised.value.scores.values, score_pool(make_failing_model([]), X[:4]).values)


def test_plain_srun_raises_with_torchrun_command(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(ValueError, match=r"4 tasks.*torchrun"):
        score_pool(make_classifier(), randn(3, 6))
    assert len(score_pool(make_classifier(), randn(3, 6), shard=False)) == 3


@pytest.mark.parametrize("max_bytes", [1, 2000, 1 << 19])
def test_deferred_head_equals_head_of_each_batch(max_bytes, monkeypatch, device):
    monkeypatch.setattr(accumulator, "_MAX_DEFERRED_BYTES", max_bytes)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 3)).to(device)
    pool = randn(43, 6)
    pool[17] = torch.nan
    options = {"score": {"bald": 1, "margin": 2}, "on_error": "skip"}
    scores = score_pool(model, pool, **options)
    expected = score_pool(model, pool, maps=True, **options)  # Maps are never deferred.
    assert (scores.plan, list(scores.failed)) == ("linear head", [17])
    torch.testing.assert_close(scores.to_columns(), expected.to_columns(), rtol=0, atol=0)
