"""The greedy selector's terms, alone and combined."""

import dataclasses

import pytest
import torch

from dal3d import Scores, select
from dal3d.selection import Stream, lazy_greedy, pick
from tests.selection.score_fixtures import make_named_scores, make_poses, make_simulated_scores

ALL_TERMS_DISABLED = dict.fromkeys(
    ("uncertainty", "balance", "variety", "novelty", "spacing", "thrift"), 0
)


def enable_only(*terms):
    return ALL_TERMS_DISABLED | dict.fromkeys(terms, 1)


def make_detection_scores(boxes, class_scores, **fields):
    """Return frames a, b, ... with `boxes` and `class_scores` for a common and a rare class."""
    boxes, class_scores = torch.tensor(boxes).float(), torch.tensor(class_scores).float()
    counts = {"box_histogram": boxes, "histogram": boxes.int(), "box_count": boxes.sum(1).int()}
    return make_named_scores(
        *class_scores.sum(1).tolist(), class_scores=class_scores, **counts, **fields
    )


def make_labelled_scores(*boxes):
    return Scores(["old"], torch.zeros(1), box_histogram=torch.tensor([boxes]).float())


def test_greedy_values_only_equals_top_k():
    assert select(make_named_scores(0.1, 0.9, 0, 0.5), 4, "greedy") == ["b", "d", "a", "c"]


@pytest.mark.parametrize(("objects", "noise"), [(1, 1), (2, 0)])
def test_noise_default_depends_on_object_count(objects, noise):
    scores = Scores(list(range(50)), torch.arange(50.0), histogram=torch.full((50, 1), objects))
    assert select(scores, 9) == select(scores, 9, noise=noise) != select(scores, 9, noise=1 - noise)


def test_greedy_without_terms_equals_random():
    assert select(make_simulated_scores(50), 9, "greedy", **ALL_TERMS_DISABLED) == select(
        make_simulated_scores(50), 9, "random"
    )


def test_balance_counts_labelled_and_picked_objects():
    scores = make_detection_scores(
        [[2, 0], [0, 2], [0, 2], [0, 2]], [[1.02, 0], [0, 1], [0, 0.95], [0, 0.8]]
    )
    assert select(scores, 4, "greedy", labelled=make_labelled_scores(100, 0)) == list("bcda")
    assert select(scores, 1, "greedy", labelled=make_labelled_scores(0, 100)) == ["a"]
    assert select(scores, 4, "greedy", labelled=make_labelled_scores(3, 0)) == list("bcad")
    assert select(scores, 1, "greedy", labelled=make_labelled_scores(100, 0), balance=0) == ["a"]


def test_utility_prefers_uncertain_rare_object():
    scores = make_detection_scores([[4, 1], [4, 1]], [[1.2, 0], [0, 1]])
    assert select(scores, 1, "greedy", labelled=make_labelled_scores(500, 5)) == ["b"]


@pytest.mark.parametrize("cost", ["frames", "boxes"])
def test_thrift_prefers_rare_object_over_crowded_frame(cost):
    scores = make_detection_scores([[20, 1], [0, 1], [20, 0]], [[4, 0.5], [0, 0.5], [8, 0]])
    options = {"labelled": make_labelled_scores(500, 5), "cost": cost}
    assert select(scores, 42, "greedy", thrift=1, **options) == ["b", "a", "c"]
    assert select(scores, 42, "greedy", **options)[0] == ("a" if cost == "frames" else "b")
    assert select(scores, 42, "greedy", thrift=0, **options)[0] == "a"


def test_mean_aggregate_matches_sum():
    summed = make_simulated_scores(200)
    cells = summed.box_histogram.int() + 1
    mean = dataclasses.replace(
        summed, values=summed.values / cells.sum(1), histogram=cells, settings={"aggregate": "mean"}
    )
    assert select(mean, 20, "greedy") == select(summed, 20, "greedy")


def test_uncertainty_counts_without_detections():
    scores = make_detection_scores([[1, 0], [0, 0], [0, 0]], [[0.3, 0], [0, 0], [0, 0.3]])
    assert select(scores, 3, "greedy", labelled=make_labelled_scores(50, 0)) == ["c", "a", "b"]


def test_variety_prefers_other_drive():
    boxes = [[0, 1], [9, 0], [0, 1], [0, 1]]
    scores = make_detection_scores(boxes, boxes, drives=["x", "y", "x", "y"])
    for seed in range(5):
        assert select(scores, 1, "greedy", labelled=["a", "b"], seed=seed) == ["d"]


@pytest.mark.parametrize(
    ("term", "field"),
    [
        ("novelty", {"embedding": torch.tensor([[0.0], [0.01], [5], [9]])}),
        ("spacing", {"times": [0, 0.1, 30, 60]}),
        ("spacing", {"times": [0, 90, 30, 60], "poses": make_poses([[0], [0.1], [200], [400]])}),
    ],
    ids=["embedding", "time", "stop"],
)
def test_greedy_defers_near_duplicate(term, field):
    scores = make_named_scores(1, 0.95, 0.6, 0.1, **field)
    assert select(scores, 2, "greedy", **enable_only("uncertainty", term)) == ["a", "c"]
    assert select(scores, 1, "greedy", labelled=["a"]) == ["c"]
    assert select(scores, 2, "greedy", **{term: 0}) == ["a", "b"]


def test_gain_divides_by_cost():
    assert select(make_named_scores(3, 2, 2), 4, "greedy", cost=[4, 2, 2], seed=1) in (
        ["b", "c"],
        ["c", "b"],
    )


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_greedy_scale_invariance(scale):
    scores = make_simulated_scores(200)
    scaled = {name: getattr(scores, name) * scale for name in ("values", "embedding")}
    assert select(dataclasses.replace(scores, **scaled), 20, "greedy") == select(
        scores, 20, "greedy"
    )


def test_lazy_evaluation_matches_full_evaluation(monkeypatch):
    scores = make_simulated_scores(900)
    expected = pick(scores, 200, "greedy", cost="boxes", labelled=scores.ids[::90])
    monkeypatch.setattr(lazy_greedy, "_LEAF_SIZE", 4)
    assert pick(scores, 200, "greedy", cost="boxes", labelled=scores.ids[::90]) == expected


@pytest.mark.parametrize(
    ("names", "expected_name"), [(["car", "tram"], "tram"), ((), "1"), (["car"], "1")]
)
def test_reason_includes_class_name(names, expected_name):
    scores = make_detection_scores([[1, 0], [1, 1]], [[1, 0], [1, 1]])
    options = {"labelled": make_labelled_scores(90, 9), "class_names": names}
    (stream := Stream(1, **options)).add(scores)
    for (best,) in pick(scores, 1, **options), stream.picks():
        assert best.id == "b"
        assert (
            f"utility for class {expected_name}, whose label count it raises by 10.3%"
            in best.reason
        )


@pytest.mark.parametrize(
    ("objects", "score", "exponent"), [(1, "margin", 4), (1, "bald", 1), (2, "margin", 1)]
)
def test_uncertainty_default_depends_on_score_and_object_count(objects, score, exponent):
    fields = {"histogram": torch.full((50, 1), objects), "settings": {"score": {score: 1.0}}}
    scores = Scores(list(range(50)), torch.arange(50.0), **fields)
    picks = {value: select(scores, 20, noise=1, uncertainty=value) for value in (None, 1, 4)}
    assert picks[None] == picks[exponent] != picks[5 - exponent]
