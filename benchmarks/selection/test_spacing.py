"""Distances between picks, on the real poses of SemanticKITTI's sequences 00 to 10."""

import dataclasses
import itertools
from collections import defaultdict

import pytest
import torch
from torch import nn

from dal3d import ops, score_pool, select
from dal3d.data import open_dataset
from tests.selection.score_fixtures import load_all_poses, measure_spacing

SEED_COUNT = 5


@pytest.fixture(scope="module")
def scores(sample_data):
    """Return equal scores for the poses in `sample_data`, so that "greedy" uses only spacing."""
    poses = load_all_poses(sample_data / "semantic-kitti")
    return dataclasses.replace(poses, values=torch.ones(len(poses)), plan="")


@pytest.mark.parametrize("strategy", ["random", "even", "spread", "greedy"])
def test_pick_spacing(benchmark, capsys, scores, strategy):
    benchmark.group = f"500 of {len(scores):,} real poses"
    benchmark.pedantic(select, [scores, 500, strategy], rounds=3)
    runs = [
        measure_spacing(scores, select(scores, 500, strategy, seed=seed))
        for seed in range(SEED_COUNT)
    ]
    benchmark.extra_info |= {
        "picks within 5 m of another": sum(int((pick_gaps < 5).sum()) for pick_gaps, _ in runs)
        / SEED_COUNT,
        "metres between the closest": sum(float(pick_gaps.min()) for pick_gaps, _ in runs)
        / SEED_COUNT,
        "metres from the farthest frame": sum(float(coverage.max()) for _, coverage in runs)
        / SEED_COUNT,
    }
    with capsys.disabled():
        print(f"\n{strategy}: {benchmark.extra_info}")


def test_select_without_metadata(benchmark, capsys, sample_data):
    """Count the sequences that 10 picks cover, among 10 consecutive scans from each of 11."""
    frames = open_dataset(sample_data / "semantic-kitti")
    pool = torch.stack([ops.spherical_projection(frame.points, 32, 256).image for frame in frames])
    coverage = defaultdict(list)
    for seed in range(20):
        torch.manual_seed(seed)
        layers = nn.Conv2d(5, 32, 3), nn.ReLU(), nn.Dropout2d(0.2), nn.Conv2d(32, 20, 1)
        scores = score_pool(nn.Sequential(*layers), pool, progress=False)
        pools = {"in order": scores, "shuffled": scores.take(torch.randperm(len(pool)))}
        for strategy, order in itertools.product(("top_k", "random", "greedy"), pools):
            picks = select(pools[order], 10, strategy, seed=seed)
            coverage[strategy, order].append(len({frames[index].drive for index in picks}))
    benchmark(select, scores, 10)
    with capsys.disabled():
        for (strategy, order), counts in coverage.items():
            print(f"\n{strategy}, {order}: mean {sum(counts) / 20}, minimum {min(counts)}", end="")
