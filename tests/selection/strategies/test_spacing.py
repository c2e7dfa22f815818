import math

import numpy as np
import pytest
import torch

from dal3d import Scores, select
from dal3d.selection import drive_distances, pick
from tests.selection.score_fixtures import (
    load_all_poses,
    make_named_scores,
    make_poses,
    make_simulated_scores,
    measure_spacing,
)


def test_even_uses_common_step_in_time_order():
    order = np.random.default_rng(0).permutation(300)
    drives = ["long" if index < 200 else "short" for index in order]
    scores = Scores(order.tolist(), torch.zeros(300), drives=drives, times=order / 10)
    picks = np.sort(select(scores, 15, "even"))
    assert np.diff(picks[picks < 200]).tolist() == [20] * 9
    assert np.diff(picks[picks >= 200]).tolist() == [20] * 4


@pytest.mark.parametrize("strategy", ["even", "spread"])
def test_picks_fall_between_labelled_frames(strategy):
    scores = Scores(list(range(41)), torch.zeros(41))
    assert sorted(select(scores, 2, strategy, labelled=[0, 20, 40])) == [10, 30]
    pool, labelled = scores.take([row for row in range(41) if row % 20]), scores.take([0, 20, 40])
    assert sorted(select(pool, 2, strategy, labelled=labelled)) == [10, 30]
    unsorted = Scores(list("qwert"), torch.zeros(5))
    assert select(unsorted, 1, strategy, labelled=["q", "t"]) == ["e"]


def test_spread_skips_stops_and_revisits():
    scores = make_named_scores(
        *[0] * 7, poses=make_poses([[0], [0.1], [0.2], [50], [90], [52], [1]])
    )
    picks = pick(scores, 2, "spread", labelled=["a"])
    assert [picked.id for picked in picks] == ["e", "d"]
    assert picks[1].reason.startswith("40 m from")


def test_spread_separates_drives():
    scores = make_named_scores(0, 0, 0, drives=["x", "x", "y"], poses=make_poses([[0], [500], [0]]))
    assert select(scores, 1, "spread", labelled=["a"]) == ["c"]


@pytest.mark.parametrize("strategy", ["spread", "greedy"])
def test_block_pruning_and_tree_preserve_picks(strategy, monkeypatch):
    scores = make_simulated_scores(600, drive_length=250)
    scores.poses[10:30] = math.nan
    expected = pick(scores, 40, strategy, labelled=scores.ids[::50])
    monkeypatch.setattr(drive_distances, "_BLOCK_SIZE", 7)
    monkeypatch.setattr(drive_distances, "_MAX_SHORT_DRIVE_SIZE", 56)
    assert pick(scores, 40, strategy, labelled=scores.ids[::50]) == expected
    monkeypatch.setattr(drive_distances, "_MIN_TREE_SIZE", 3)  # The last drive has fewer.
    assert pick(scores, 40, strategy, labelled=scores.ids[::50]) == expected


def test_spread_covers_real_poses(sample_data):
    scores = load_all_poses(sample_data / "semantic-kitti", ["07"])
    assert len(scores) == 1101
    pick_gaps, coverage = measure_spacing(scores, select(scores, 40, "spread"))
    assert pick_gaps.min() >= coverage.max() > 5
    assert measure_spacing(scores, select(scores, 40, "even"))[0].min() < 2


@pytest.mark.parametrize("speed", [1, 30])
@pytest.mark.parametrize("has_times", [True, False])
def test_spread_estimates_speed_from_drives_with_poses(speed, has_times):
    times = torch.arange(200) % 100 / 10
    poses = make_poses(speed * times[:, None])
    poses[100:] = math.nan
    drives = ["poses"] * 100 + ["no poses"] * 100
    fields = {"drives": drives, "times": times if has_times else None, "poses": poses}
    picks = select(Scores(list(range(200)), torch.zeros(200), **fields), 20, "spread")
    assert 8 <= sum(index < 100 for index in picks) <= 12
