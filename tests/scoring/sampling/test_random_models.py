"""On random models, scores match torch's training-mode dropout and ignore the batching.

DAL3D_MODEL_SEEDS="start:stop" selects other models.
"""

import copy
import os

import pytest
import torch

from dal3d import mc_predict
from tests.scoring.helpers import assert_close, build_with_seed, compute_bald, randn, score_pool
from tests.scoring.sampling.random_models import RandomModel

SEEDS = range(*map(int, os.environ.get("DAL3D_MODEL_SEEDS", "0:24").split(":")))
PASS_COUNT = 200
REFERENCE_PASS_COUNT = 1500
MAX_STANDARD_ERRORS = 4.5


def make_case(seed):
    """Return a model and 4 frames. Some point counts equal a batch size or the width."""
    return build_with_seed(lambda: RandomModel(seed), seed), 2 * randn(4, 2 + seed % 4 * 2, 4)


def compute_reference(model, frame):
    """Return torch's BALD for `frame`, and the standard deviation of one pass's term."""
    frames = frame.expand(REFERENCE_PASS_COUNT, *frame.shape)
    with torch.no_grad():
        logits = build_with_seed(lambda: copy.deepcopy(model).train()(frames))
    probabilities = logits.double().softmax(-1)
    terms = torch.xlogy(probabilities, probabilities / probabilities.mean(0)).sum(-1)
    return terms.mean(0).sum(), terms.std(0).sum()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_model_matches_training_mode(seed):
    model, pool = make_case(seed)
    expected, deviation = compute_reference(model, pool[1])
    score = score_pool(model, pool[:2], passes=PASS_COUNT, seed=seed).values[1]
    standard_error = deviation * (1 / PASS_COUNT + 1 / REFERENCE_PASS_COUNT) ** 0.5
    assert abs(score - expected) < MAX_STANDARD_ERRORS * standard_error + 1e-6, model


@pytest.mark.parametrize("seed", SEEDS)
def test_random_model_ignores_batching_and_plan(seed):
    model, pool = make_case(seed)
    expected = score_pool(model, pool, passes=4, batch_size=1, reuse=False)
    for batch_size, order in ((4, [0, 1, 2, 3]), (2, [3, 3, 1, 0, 2])):
        scores = score_pool(model, pool[order], passes=4, batch_size=batch_size)
        assert_close(scores.values, expected.values[order], 5e-6)
        assert_close(scores.embedding, expected.embedding[order])
    logits = mc_predict(model, pool[:3], 4).movedim(-1, 2)
    assert_close(compute_bald(logits).reshape(3, -1).sum(1), expected.values[:3], 5e-6)
