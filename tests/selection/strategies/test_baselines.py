"""Published strategies against brute-force reference implementations."""

import itertools
from collections import Counter

import pytest
import torch

from dal3d import Scores, select
from dal3d.selection import lazy_greedy
from tests.selection.score_fixtures import make_named_scores, make_simulated_scores


def estimate_frequencies(sample, sample_count=400):
    return {key: n / sample_count for key, n in Counter(map(sample, range(sample_count))).items()}


@pytest.mark.parametrize(
    ("strategy", "options", "weights"),
    [("random", {}, [1, 1, 1]), ("power", {}, [1, 2, 5]), ("power", {"beta": 2}, [1, 4, 25])],
)
def test_sampling_probabilities(strategy, options, weights):
    scores = make_named_scores(1, 2, 5)
    actual = estimate_frequencies(lambda seed: select(scores, 1, strategy, seed=seed, **options)[0])
    expected = {name: weight / sum(weights) for name, weight in zip("abc", weights, strict=True)}
    assert actual == pytest.approx(expected, abs=0.06)


def test_power_ranks_negative_scores():
    assert select(make_named_scores(-5, -1, -3), 3, "power", beta=100) == ["b", "c", "a"]


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1000, 1), (0, 1e-25), (0, 1e25)])
def test_k_centre_matches_reference(offset, scale, monkeypatch):
    monkeypatch.setattr(lazy_greedy, "_LEAF_SIZE", 8)
    points = make_simulated_scores(700).embedding * scale + offset
    centres = [0, 300]
    for _ in range(40):
        distances = (points.double()[:, None] - points[centres]).norm(dim=2)
        centres.append(int(distances.amin(1).argmax()))
    scores = Scores(list(range(700)), torch.zeros(700), embedding=points)
    assert select(scores, 40, "k_centre", labelled=centres[:2]) == centres[2:]


def test_badge_samples_by_squared_gradient_distance():
    scores = make_simulated_scores(5, drive_length=1)
    mean = scores.probabilities.mean(1)
    errors = mean - torch.eye(4)[mean.argmax(1)]
    gradients = (errors[:, :, None] * scores.embedding[:, None]).flatten(1)
    first = int(gradients.norm(dim=1).argmax())
    squared_distances = (gradients - gradients[first]).square().sum(1)
    expected = {
        (scores.ids[first], scores.ids[row]): float(
            squared_distances[row] / squared_distances.sum()
        )
        for row in range(5)
        if row != first
    }
    actual = estimate_frequencies(lambda seed: tuple(select(scores, 2, "badge", seed=seed)))
    assert actual == pytest.approx(expected, abs=0.06)


def test_batch_bald_maximises_joint_information():
    scores = make_simulated_scores(20, class_count=3, pass_count=30)

    def compute_mutual_information(rows):
        passes = scores.probabilities[rows].double()
        labels = itertools.product(range(3), repeat=len(rows))
        joint = torch.stack(
            [passes[range(len(rows)), :, joint_label].prod(0) for joint_label in labels]
        )
        return torch.special.entr(joint.mean(1)).sum() - torch.special.entr(joint).sum(0).mean()

    best = []
    for _ in range(4):
        best.append(
            max(
                set(range(20)) - set(best), key=lambda row: compute_mutual_information([*best, row])
            )
        )
    assert select(scores, 4, "batch_bald") == [scores.ids[row] for row in best]


def test_batch_bald_skips_duplicate():
    one, other = torch.eye(2)[[0, 0, 1, 1]], torch.eye(2)[[0, 1, 0, 1]] * 0.9 + 0.05
    scores = make_named_scores(1, 1, 1, probabilities=torch.stack([one, one, other]))
    assert select(scores, 2, "batch_bald") == ["a", "c"]
