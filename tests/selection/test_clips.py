from dataclasses import replace

import pytest
import torch

from dal3d import Scores, select
from dal3d.selection import get_strategy_names, pick
from tests.selection.score_fixtures import make_simulated_scores


def get_clips(scores, **options):
    picks = pick(scores, len(scores), "top_k", **options)
    return sorted(list(picked.unit.frame_ids) for picked in picks)


@pytest.mark.parametrize("strategy", get_strategy_names("frames"))
def test_clips_are_consecutive_and_fill_frame_budget(strategy):
    scores = make_simulated_scores(200)
    picks = pick(scores, 20, strategy, clip_frames=5)
    assert [picked.cost for picked in picks] == [5] * 4
    for picked in picks:
        start = scores.ids.index(picked.id)
        assert list(picked.unit.frame_ids) == scores.ids[start : start + 5]
    assert select(scores, 20, strategy, clip_frames=5) == [
        frame_id for picked in picks for frame_id in picked.unit.frame_ids
    ]


def test_clips_end_at_drives_time_gaps_and_labelled_frames():
    times = [0.3, 0.0, 0.1, 0.2, 5.0, 5.1, 0.0, 0.1, 0.2, 0.3]
    scores = Scores(list(range(10)), torch.ones(10), drives=list("aaaaaabbbb"), times=times)
    assert get_clips(scores, clip_frames=3, labelled=[7]) == [[0], [1, 2, 3], [4, 5], [6], [8, 9]]


def test_clips_use_median_interval_of_each_drive():
    times = [0, 1, 2, 4, 5, 9, 0, 0, 0.1, 0.2, 0.4, 0.5]
    scores = Scores(range(12), torch.ones(12), drives=list("aaaaabcccccc"), times=times)
    picks = pick(scores, 9, "top_k", cost="clips", clip_frames=9)
    clips = sorted(picked.unit.frame_ids for picked in picks)
    assert clips == [(0, 1, 2), (3, 4), (5,), (6, 7, 8, 9), (10, 11)]


def test_clips_without_metadata_follow_pool_order():
    scores = Scores(list(range(5)), torch.ones(5))
    assert get_clips(scores, clip_frames=2) == [[0, 1], [2, 3], [4]]
    assert get_clips(scores, clip_frames=2, exclude=range(5)) == []


def test_clip_score_and_cost_are_sums():
    values, box_counts = torch.tensor([3.0, 0, 2, 2]), torch.tensor([1, 1, 4, 0])
    scores = Scores(list(range(4)), values, box_count=box_counts)
    (picked,) = pick(scores, 5, "top_k", cost="boxes", clip_frames=2)
    assert (picked.unit.frame_ids, picked.score, picked.cost) == ((2, 3), 4, 5)
    assert select(scores, 1, "top_k", cost="clips", clip_frames=2) == [2, 3]


@pytest.mark.parametrize("options", [{"clip_frames": 0}, {"clip_frames": 2.5}, {"cost": "clips"}])
def test_invalid_clip_options_are_rejected(options):
    with pytest.raises(ValueError, match="clip_frames"):
        select(make_simulated_scores(10), 2, **options)


def test_clip_reason_is_that_of_highest_scoring_frame():
    scores = Scores([0, 1, 2], torch.tensor([3.0, 1, 2]), reasons=["A flickers", "B", "C"])
    assert pick(scores, 3, "top_k", clip_frames=3)[0].reason.startswith("A flickers. ")


def test_clips_end_at_frames_absent_from_scores():
    scores = Scores(list("abde"), torch.ones(4))
    expected = [["a", "b"], ["d", "e"]]
    assert get_clips(scores, clip_frames=4, labelled=Scores(["c"], torch.ones(1))) == expected
    failed = replace(scores, failed={"c": "unreadable"}, positions=torch.tensor([0, 1, 3, 4]))
    assert get_clips(failed, clip_frames=4) == expected
    assert get_clips(replace(scores, times=[0, 0.1, 0.3, 0.4]), clip_frames=4) == expected


def test_clips_of_interleaved_drives_end_only_at_failed_frames():
    fields = {"drives": list("xyxyxy"), "positions": torch.tensor([0, 1, 2, 3, 5, 6])}
    scores = Scores(list("abcdfg"), torch.ones(6), failed={"e": "unreadable"}, **fields)
    assert get_clips(scores, clip_frames=3) == [["a", "c"], ["b", "d"], ["f"], ["g"]]
