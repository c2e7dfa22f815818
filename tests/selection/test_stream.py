from dataclasses import replace

import pytest
import torch

from dal3d import Scores, select
from dal3d.selection import SELECTORS, Stream, pick
from tests.selection.score_fixtures import make_simulated_scores


def run_stream(scores, *arguments, **options):
    stream, evicted_ids, max_retained = Stream(*arguments, **options), [], 0
    for rows in torch.arange(len(scores)).split(25):
        evicted_ids += stream.add(scores.take(rows))
        max_retained = max(max_retained, len(stream))
    assert len(set(evicted_ids)) == len(evicted_ids) == len(scores) - len(stream)
    assert not {picked.id for picked in stream.picks()} & set(evicted_ids)
    return stream.picks(), max_retained


@pytest.mark.parametrize("strategy", ["top_k", "power", "random"])
def test_stream_ranking_strategies_match_pick(strategy):
    scores = make_simulated_scores(500)
    options = {"seed": 3, "exclude": scores.ids[::3]}
    assert run_stream(scores, 5, strategy, **options)[0] == pick(scores, 5, strategy, **options)


@pytest.mark.parametrize(
    "strategy", [name for name, selector in SELECTORS.items() if selector.supports_streaming]
)
def test_stream_bounds_retained_frames(strategy):
    scores = make_simulated_scores(300)
    picks, max_retained = run_stream(scores, 4, strategy, labelled=scores.take([0, 1]))
    assert len({picked.id for picked in picks} - set(scores.ids[:2])) == 4
    assert max_retained <= 2 * 4 * 4


def test_stream_greedy_approximates_pick():
    shared_count = 0
    for seed in range(5):
        scores = make_simulated_scores(600, seed=seed)
        picks = {picked.id for picked in run_stream(scores, 10, "greedy")[0]}
        shared_count += len(picks & set(select(scores, 10, "greedy")))
    assert shared_count >= 35  # Of 50; unrelated picks share 0.8.


def test_stream_greedy_covers_pool_without_metadata():
    """Check the mean distance to the nearest pick, which a bias to recent frames raises."""
    distances = torch.zeros(2)
    for seed in range(5):
        scores = replace(make_simulated_scores(600, seed=seed), drives=None, times=None, poses=None)
        for index, picks in enumerate([run_stream(scores, 10)[0], pick(scores, 10)]):
            centres = scores.embedding[[scores.ids.index(picked.id) for picked in picks]]
            distances[index] += torch.cdist(scores.embedding, centres).amin(1).mean()
    assert distances[0] < 1.05 * distances[1]


def test_stream_handles_empty_and_repeated_input():
    stream = Stream(5)
    assert stream.picks() == []
    stream.add(make_simulated_scores(3))
    stream.add(make_simulated_scores(3))
    assert len(stream.picks()) == 3


def test_stream_rejects_colliding_positional_ids():
    stream, part = Stream(1), Scores([0, 1], torch.ones(2), torch.arange(2))
    stream.add(part)
    with pytest.raises(ValueError, match="ids="):
        stream.add(part)


@pytest.mark.parametrize(
    "options", [{"strategy": "even"}, {"outliers": 0.1}, {"cost": [1]}, {"reserve": 0}]
)
def test_stream_rejects_unsupported_options(options):
    with pytest.raises((TypeError, ValueError), match=r"whole pool|stream's cost|reserve must"):
        Stream(5, **options)
