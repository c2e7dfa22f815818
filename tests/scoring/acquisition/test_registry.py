import pytest
import torch
from torch import nn

from dal3d import mc_predict
from dal3d.scoring import Prediction, register_aggregate, register_score
from dal3d.scoring.acquisition import registry
from tests.scoring.helpers import assert_close, build_with_seed, randn, score_pool

MODEL = build_with_seed(
    lambda: nn.Sequential(nn.Conv2d(4, 8, 1), nn.Dropout2d(0.3), nn.Conv2d(8, 3, 1))
)
IMAGES = randn(3, 4, 5, 6)


def compute_variance(probabilities):
    return probabilities.var(0).sum(1)


def test_functions_receive_all_passes_and_valid_cells():
    cells = compute_variance(mc_predict(MODEL, IMAGES).softmax(2))
    expected = torch.stack(
        [c[image[0] > 0].median() for c, image in zip(cells, IMAGES, strict=True)]
    )

    def read(output, batch):
        return Prediction(logits=output, mask=batch[:, 0] > 0)

    scores = score_pool(MODEL, IMAGES, compute_variance, aggregate=torch.median, read=read)
    assert_close(scores.values, expected)
    assert list(scores.components) == ["compute_variance"]


def test_registered_names_resolve_and_module_paths_do_not(monkeypatch):
    for functions in (registry.SCORES, registry.AGGREGATES):
        monkeypatch.setattr(functions, "_functions", {})
    register_score("variance", compute_variance)
    register_aggregate("median", torch.median)
    expected = score_pool(MODEL, IMAGES, compute_variance, aggregate=torch.median).values
    assert_close(score_pool(MODEL, IMAGES, "variance", aggregate="median").values, expected)
    with pytest.raises(ValueError, match="register_score"):
        score_pool(MODEL, IMAGES, "torch:var")
    with pytest.raises(ValueError, match="built-in"):
        register_score("bald", compute_variance)


def test_least_confidence_matches_definition():
    expected = (1 - mc_predict(MODEL, IMAGES).softmax(2).mean(0).amax(1)).sum((1, 2))
    assert_close(score_pool(MODEL, IMAGES, "least_confidence").values, expected)


def test_function_with_wrong_shape_raises():
    with pytest.raises(ValueError, match=r"must return a tensor \[3, 5, 6\]"):
        score_pool(MODEL, IMAGES, lambda probabilities: probabilities.var(0))
    with pytest.raises(ValueError, match="one number"):
        score_pool(MODEL, IMAGES, aggregate=torch.exp)


def test_entry_point_name_resolves(monkeypatch, tmp_path):
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    entry_points = "[dal3d.aggregates]\nmedian = torch:median\n"
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    expected = score_pool(MODEL, IMAGES, aggregate=torch.median).values
    assert_close(score_pool(MODEL, IMAGES, aggregate="median").values, expected)
