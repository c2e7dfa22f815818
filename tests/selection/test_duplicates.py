import numpy as np
import pytest
import torch
from torch import nn

import dal3d
from dal3d.data import open_dataset
from tests.selection.score_fixtures import make_poses


def test_batch_bald_selects_no_exact_duplicates():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Dropout(0.5), nn.Linear(32, 4))
    pool = (5 * torch.randn(40, 6)).repeat(5, 1)
    scores = dal3d.score_pool(model, pool, passes=20, probabilities=True, progress=False)
    assert len({index % 40 for index in dal3d.select(scores, 40, "batch_bald")}) == 40


def test_spread_uses_times_when_all_poses_are_identity():
    times, poses = torch.arange(60) / 10, make_poses(torch.zeros(60, 3))
    scores = dal3d.Scores(list(range(60)), torch.zeros(60), times=times, poses=poses)
    for seed in range(5):
        assert np.diff(sorted(dal3d.select(scores, 6, "spread", seed=seed))).min() >= 5


def test_default_separates_real_consecutive_scans_without_metadata(sample_data):
    """The pool has 10 consecutive scans of each of 11 locations; random picks cover about 7."""
    frames = open_dataset(sample_data / "semantic-kitti")
    pool = torch.stack([dal3d.ops.spherical_projection(f.points, 32, 256).image for f in frames])
    for seed in range(3):
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Conv2d(5, 32, 3), nn.ReLU(), nn.Dropout2d(0.2), nn.Conv2d(32, 20, 1)
        )
        scores = dal3d.score_pool(model, pool, progress=False)
        for rows in torch.arange(len(pool)), torch.randperm(len(pool)):
            picks = dal3d.select(scores.take(rows), 10)
            assert len({frames[index].drive for index in picks}) >= 8


def make_peaked_scores(**fields):
    """Return 200 frames with no times, whose scores peak at frame 100."""
    values = 2 - (torch.arange(200) - 100).abs() / 100
    return dal3d.Scores(list(range(200)), values, **fields)


@pytest.mark.parametrize(
    "fields", [{"drives": ["town"] * 200}, {"embedding": torch.arange(200.0)[:, None]}]
)
def test_greedy_spaces_scans_without_times_by_order(fields):
    picks = dal3d.selection.pick(make_peaked_scores(**fields), 5, novelty=0, labelled=[100])
    assert np.diff(sorted([100, *(picked.id for picked in picks)])).min() >= 15
    assert "frames from its drive's other picks" in picks[0].reason


def test_greedy_ignores_order_of_shuffled_pool():
    embedding = torch.randperm(200, generator=torch.Generator().manual_seed(0)).float()[:, None]
    scores = make_peaked_scores(embedding=embedding, drives=["town"] * 200)
    assert sorted(dal3d.select(scores, 3, novelty=0)) == [99, 100, 101]


def test_greedy_ignores_positions_of_labelled_frames_in_another_pool():
    scores = make_peaked_scores(drives=["town"] * 200, positions=torch.arange(200))
    positions = torch.tensor([100])
    labelled = dal3d.Scores([100], torch.zeros(1), positions=positions, drives=["town"])
    assert dal3d.select(scores, 1, labelled=labelled) == [100]


@pytest.mark.parametrize("object_count", [1, 50])
def test_greedy_selects_no_exact_duplicates_from_embeddings_alone(object_count):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randperm(200, generator=generator) % 40
    scores = dal3d.Scores(
        list(range(200)),
        torch.rand(40, generator=generator)[rows],
        embedding=torch.randn(40, 8, generator=generator)[rows],
        histogram=torch.full((200, 1), object_count),
        settings={"score": {"margin": 1.0}},
    )
    assert len(set(rows[dal3d.select(scores, 20)].tolist())) == 20
