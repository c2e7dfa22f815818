"""`select` on region scores."""

from dataclasses import replace

import pytest
import torch

from dal3d import Scores, select
from dal3d.data import Region
from dal3d.scoring import RegionIds
from dal3d.selection import Stream, get_strategy_names, pick
from tests.selection.regions.region_fixtures import make_region_scores

parametrize_strategies = pytest.mark.parametrize("strategy", get_strategy_names("regions"))


def take_ids(scores, ids):
    return scores.take(scores.regions.find_rows(ids))


def compute_min_distance(scores, ids):
    """Return the smallest distance between the world centres of the regions `ids`."""
    regions = take_ids(scores, ids).regions
    poses = scores.frames.poses[regions.frame_indices]
    centres = poses[:, :2, :2] @ (2.0 * regions.cells + 1).double()[..., None] + poses[:, :2, 3:]
    return torch.pdist(centres[..., 0]).min()


@parametrize_strategies
def test_select_fills_point_budget_without_labelled_regions(strategy):
    scores = make_region_scores()
    labelled, excluded = [*scores.ids[100:150], "00/000003"], ["00/000000", *scores.ids[-50:]]
    options = {"cost": "points", "labelled": labelled, "exclude": excluded}
    picks = pick(scores, 5000, strategy, **options)
    ids = [picked.id for picked in picks]
    assert ids == select(scores, 5000, strategy, **options)
    assert 4990 <= take_ids(scores, ids).point_counts.sum() == sum(p.cost for p in picks) <= 5000
    assert len(set(ids)) == len(ids)
    for picked in picks:
        region = scores.get_region(picked.id)
        assert (picked.unit.region, picked.unit.frame_ids) == (region, (region.frame_id,))
        assert {picked.id, region.frame_id}.isdisjoint(labelled + excluded)
        assert picked.reason.endswith(".")


def test_select_takes_regions_or_share_as_budget():
    scores = make_region_scores()
    assert len(select(scores, 30)) == len(select(scores, 0.025, cost="regions")) == 30
    limit = 0.05 * scores.point_counts.sum()
    assert limit - 10 < take_ids(scores, select(scores, 0.05)).point_counts.sum() <= limit
    assert len(select(scores, 1.0, cost="points")) == len(scores)
    assert select(scores, 0) == select(scores.take([]), 5) == []


@parametrize_strategies
def test_select_takes_each_place_once(strategy):
    scores = make_region_scores(step=0.7)
    first = select(scores, 20, strategy)
    assert compute_min_distance(scores, first + select(scores, 20, strategy, labelled=first)) > 1.97
    assert compute_min_distance(scores, select(scores, 60, strategy, distinct_places=False)) < 1


def test_places_of_other_drives_and_unscored_frames():
    scores = make_region_scores(frame_count=2, step=0)
    frames = replace(scores.frames, poses=torch.eye(4).repeat(2, 1, 1))
    assert len(select(replace(scores, frames=frames), 1000)) == 100
    assert len(select(replace(scores, frames=replace(frames, drives=["a", "b"])), 1000)) == 200
    first, second = (replace(scores, frames=frames).take_frames([index]) for index in (0, 1))
    assert len(select(second, 1000, labelled=first.take(range(30)))) == 70


def test_balanced_favours_classes_with_few_labels():
    scores = make_region_scores(frame_count=60)

    def count_points(**options):
        return take_ids(scores, select(scores, 6000, cost="points", **options)).histogram.sum(0)

    assert count_points()[2] > 1500 > 5 * count_points(balance=0)[2]
    road, building, _ = count_points(class_counts={"road": 20_000})
    assert building > 5 * road
    poles = [scores.ids[row] for row in range(0, 3000, 50)]
    assert count_points(labelled=poles)[2] < count_points()[2] / 2
    reasons = [p.reason for p in pick(scores, 20, class_counts=[9000, 9000, 7])]
    assert any("100% predicted as pole, which has 7 labelled points" in text for text in reasons)


def test_balanced_scan_cost_concentrates_picks():
    scores = make_region_scores(frame_count=200)

    def count_scans(**options):
        picks = pick(scores, 10_000, cost="points", **options)
        return len({picked.region.frame_id for picked in picks})

    assert count_scans(scan_cost=0) > 3 * count_scans() > 3 * count_scans(scan_cost=5000)


def test_balanced_needs_only_values():
    ids = RegionIds([0, 1], torch.arange(40) // 20, torch.arange(40)[:, None] % 20, None)
    values = torch.arange(40.0).index_fill(0, torch.tensor([39]), torch.nan)
    picked_ids = select(Scores(ids, values), 3, labelled=[0])
    assert picked_ids == ["1@region:18", "1@region:17", "1@region:16"]


def test_redal_decays_scores_within_clusters():
    ids = RegionIds(["a"], torch.zeros(5), torch.arange(5)[:, None], None)
    embedding = torch.tensor([[0.0], [0], [0], [9], [9]])
    scores = Scores(ids, torch.tensor([1.0, 0.9, 0.8, 0.6, 0.5]), embedding=embedding)
    picked_ids = select(scores, 5, "redal", clusters=20, decay=0.5, trim_rate=1)
    assert [Region.parse_id(i).cell[0] for i in picked_ids] == [0, 3, 1, 4, 2]
    picked_ids = select(scores, 5, "redal", clusters=20, decay=0.5, trim_rate=0.5)
    assert [Region.parse_id(i).cell[0] for i in picked_ids] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("strategy", "low", "high"), [("spread", 0, 0.04), ("random", 0.15, 0.3)])
def test_cold_start_rarely_picks_nearly_empty_regions(strategy, low, high):
    scores = replace(make_region_scores(frame_count=200, step=10), plan="no model")
    point_counts = take_ids(scores, select(scores, 300, strategy)).point_counts
    assert low <= (point_counts < 10).float().mean() <= high  # Of the pool's regions, 19% are.


def test_cold_start_samples_few_scans():
    scores = replace(make_region_scores(frame_count=200, step=10), plan="no model")
    picks = pick(scores, 20)
    assert (len(picks), 9 <= len({p.region.frame_id for p in picks}) <= 11) == (20, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 2.5}, "an integer, or a share"),
        ({"cost": "boxes"}, "'points', 'regions'"),
        ({"strategy": "badge"}, "cannot pick regions"),
        ({"clip_frames": 2}, "whole frames"),
        ({"labelled": ["00/000000@1m:0:0"]}, "size, 2m"),
        ({"labelled": "00/000000"}, "list of ids"),
        ({"class_counts": {"car": 1}}, "among the class names"),
        ({"class_counts": [1, 2]}, r"must be \[3\]"),
        ({"class_counts": [1, -2, 3]}, "0 or more"),
        ({"scan_cost": -1}, "0 or more"),
    ],
)
def test_select_rejects_invalid_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        select(make_region_scores(2), **options)


def test_frame_and_region_selectors_reject_other_unit():
    with pytest.raises(ValueError, match="cannot pick frames; set region_size"):
        select(make_region_scores(2).frames, 1, "balanced")
    with pytest.raises(ValueError, match="whole frames"):
        Stream(5).add(make_region_scores(2))
