"""Guarantees that hold for every strategy."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dal3d import Scores, score_pool, select
from dal3d.selection import SELECTORS, Selector, get_strategy_names, pick
from tests.selection.score_fixtures import make_named_scores, make_simulated_scores

parametrize_strategies = pytest.mark.parametrize("strategy", get_strategy_names("frames"))


@given(
    st.lists(st.sampled_from([0.0, -1.0, 0.5, 2.0, math.nan, math.inf, -math.inf]), max_size=60),
    st.integers(0, 70),
    st.sets(st.integers(0, 60)),
)
def test_top_k_matches_stable_sort(values, budget, exclude):
    allowed = [i for i, value in enumerate(values) if math.isfinite(value) and i not in exclude]
    scores = Scores(list(range(len(values))), torch.tensor(values))
    expected = sorted(allowed, key=lambda i: -values[i])[:budget]
    assert select(scores, budget, "top_k", exclude=exclude) == expected


def test_top_k_breaks_ties_in_pool_order(device):
    scores = Scores(list(range(50_000)), torch.zeros(50_000, device=device))
    assert select(scores, 3, "top_k", exclude=torch.tensor([1])) == [0, 2, 3]


@parametrize_strategies
@pytest.mark.parametrize("corruption", ["none", "zeros", "identical", "nan"])
def test_large_budget_picks_all_candidates_once(strategy, corruption):
    scores = make_simulated_scores(60, drive_length=25)
    for name, column in scores.to_columns().items():
        if corruption == "zeros":
            column.zero_()
        elif corruption == "identical":
            column[:] = column[0].clone()
        elif corruption == "nan" and name not in ("values", "box_count"):
            column[::3] = math.nan
    scores.values[5] = math.nan
    scores.failed[scores.ids[6]] = "unreadable"
    picks = pick(scores, 99, strategy, labelled=scores.take([0, 1, 2]), exclude=scores.ids[3:5])
    assert sorted(picked.id for picked in picks) == scores.ids[7:]
    assert all(picked.reason.endswith(".") and "nan" not in picked.reason for picked in picks)


@parametrize_strategies
def test_pick_deterministic_without_mutating_scores(strategy):
    scores, copy = make_simulated_scores(120), make_simulated_scores(120)
    picks = pick(scores, 9, strategy, labelled=scores.ids[::10], seed=3)
    assert picks == pick(copy, 9, strategy, labelled=copy.take(range(0, 120, 10)), seed=3)
    assert len(picks) == 9
    assert [p.score for p in picks] == [float(scores.values[scores.ids.index(p.id)]) for p in picks]
    torch.testing.assert_close(
        scores.to_columns(), make_simulated_scores(120).to_columns(), rtol=0, atol=0
    )
    assert select(scores, 0, strategy) == select(scores.take([]), 5, strategy) == []


@parametrize_strategies
@pytest.mark.parametrize("unit", ["boxes", "list", "dict", "function"])
def test_pick_exhausts_budget_without_exceeding(strategy, unit):
    scores = make_simulated_scores(80)
    costs = scores.box_count.clamp(min=1).tolist()
    by_id = dict(zip(scores.ids, costs, strict=True))
    cost = {"boxes": "boxes", "list": costs, "dict": by_id, "function": lambda _: costs}[unit]
    picks = pick(scores, 50, strategy, cost=cost)
    assert [picked.cost for picked in picks] == [by_id.pop(picked.id) for picked in picks]
    assert 0 <= 50 - sum(picked.cost for picked in picks) < min(by_id.values())


def test_budget_tolerates_rounding():
    assert len(select(make_simulated_scores(20), 1, cost=[0.1] * 20)) == 10


def test_outliers_drops_highest_untied_scores():
    assert select(make_named_scores(1, 9, 3, 2, 8), 2, "top_k", outliers=0.4) == ["c", "d"]
    assert select(make_named_scores(1, 1, 1, 1, 1), 2, "top_k", outliers=0.4) == ["a", "b"]


def test_labelled_positional_ids_match_by_content():
    model = nn.Sequential(nn.Linear(6, 16), nn.Dropout(), nn.Linear(16, 3))
    pool, others = torch.randn(8, 6), torch.randn(3, 6)
    scores, disjoint, overlapping = (
        score_pool(model, x, progress=False) for x in (pool, others, pool[:3])
    )
    assert sorted(select(scores, 8, labelled=disjoint)) == list(range(8))
    assert sorted(select(scores, 8, labelled=overlapping)) == list(range(3, 8))


def test_custom_selector_registration(monkeypatch):
    def select_strided(basket, *, step=1):
        for row in basket.candidate_rows[::step]:
            basket.take(row, "Strided.")

    monkeypatch.setitem(SELECTORS, "spaced", Selector(select_strided))
    assert select(make_named_scores(1, math.nan, 1, 1, 1, 1), 2, "spaced", step=2) == ["a", "d"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"budget": -1}, ValueError, "0 or more"),
        ({"budget": 0.1}, TypeError, "must be an integer"),
        ({"budget": "3"}, TypeError, "a number"),
        ({"strategy": "best"}, ValueError, "top_k"),
        ({"exclude": "a"}, TypeError, "list of ids"),
        ({"exclude": [0]}, TypeError, "ids like 'a'"),
        ({"labelled": [0]}, TypeError, "ids like 'a'"),
        ({"scores": torch.ones(3)}, TypeError, r"Scores\(ids, values\)"),
        ({"scores": Scores(["a", "a"], torch.ones(2))}, ValueError, "'a' is repeated"),
        ({"cost": "boxes"}, ValueError, "no box_count"),
        ({"cost": "hours"}, ValueError, "'frames', 'boxes'"),
        ({"cost": [1]}, ValueError, r"must be \[2\]"),
        ({"cost": [1, 0]}, ValueError, "above 0, got 0.0 for 'b'"),
        ({"cost": {"a": 1}}, ValueError, "no entry for the frame 'b'"),
        ({"outliers": 5}, ValueError, "such as 0.01"),
        ({"seed": -1}, ValueError, "seed"),
        ({"strategy": "power", "alpha": 1}, TypeError, "it has beta"),
        ({"strategy": "greedy", "balance": -1}, ValueError, "balance must be 0 or more"),
        ({"strategy": "k_centre"}, ValueError, "embedding=True"),
        ({"strategy": "badge"}, ValueError, "probabilities=True"),
        ({"strategy": "batch_bald"}, ValueError, "probabilities=True"),
    ],
)
def test_select_rejects_invalid_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        select(**{"scores": make_named_scores(1, 2)} | arguments)


@pytest.mark.parametrize("field", ["embedding", "box_histogram"])
def test_select_rejects_mismatched_labelled_scores(field):
    labelled = dataclasses.replace(
        make_simulated_scores(5, prefix="old"), **{field: torch.ones(5, 3)}
    )
    with pytest.raises(ValueError, match="same model"):
        select(make_simulated_scores(20), 3, "greedy", labelled=labelled)
