"""The distribution and reproducibility of the dropout masks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dal3d import mc_predict
from tests.scoring.helpers import FunctionModel, make_classifier, randn


def sample_keep_mask(dropout, shape, passes=20, seed=0, device="cpu"):
    return mc_predict(dropout, torch.ones(shape, device=device), passes, seed) != 0


@pytest.mark.parametrize("shape", [(2, 500), (2, 6, 10, 12)])
def test_units_are_dropped_in_exact_fraction_of_passes(shape):
    assert (sample_keep_mask(nn.Dropout(0.2), shape).sum(0) == 16).all()


def test_fractional_drop_count_is_rounded_randomly():
    dropped = (~sample_keep_mask(nn.Dropout(0.25), (1, 4000), passes=5)).sum(0)
    assert set(dropped.flatten().tolist()) == {1, 2}
    assert dropped.float().mean() == pytest.approx(1.25, abs=0.03)


def test_units_and_passes_are_uncorrelated():
    keep = sample_keep_mask(nn.Dropout(0.5), (1, 16, 32, 32))[:, 0].float()
    assert (keep.mean((1, 2, 3)) - 0.5).abs().max() < 0.03
    for axis in (1, 2, 3):
        assert (keep == keep.roll(1, axis)).float().mean() == pytest.approx(0.5, abs=0.02)


def test_masks_are_stable_across_releases_and_devices(device):
    keep = sample_keep_mask(nn.Dropout(0.5), (1, 8), passes=2, device=device)
    assert keep[0, 0].int().tolist() == [1, 0, 1, 1, 0, 1, 0, 0]
    keep = sample_keep_mask(nn.Dropout(0.5), (1, 2, 2, 2), passes=2, device=device)
    assert keep[0].flatten().int().tolist() == [1, 0, 0, 1, 0, 1, 0, 0]


def test_masks_depend_on_seed_not_frame():
    keep = sample_keep_mask(nn.Dropout(0.5), (3, 64))
    assert torch.equal(keep[:, 0], keep[:, 2])
    assert torch.equal(keep[:, :1], sample_keep_mask(nn.Dropout(0.5), (1, 64)))
    assert not torch.equal(keep, sample_keep_mask(nn.Dropout(0.5), (3, 64), seed=1))


def test_masks_differ_by_module_and_call():
    model = FunctionModel(
        lambda net, x: (net.a(x), net.a(x), net.b(x)), a=nn.Dropout(), b=nn.Dropout()
    )
    first, second, other = mc_predict(model, torch.ones(1, 64))
    assert not torch.equal(first, second)
    assert not torch.equal(first, other)


def test_padding_preserves_masks():
    small, large = (
        sample_keep_mask(nn.Dropout(), (1, 3, 4, 5)),
        sample_keep_mask(nn.Dropout(), (1, 3, 6, 9)),
    )
    assert torch.equal(small, large[..., :4, :5])


def test_lazily_expanded_mask_equals_cached_mask():
    small, large = (
        sample_keep_mask(nn.Dropout(), (1, 2, 4, 5)),
        sample_keep_mask(nn.Dropout(), (1, 2, 200, 200)),
    )
    assert torch.equal(small, large[..., :4, :5])


@pytest.mark.parametrize(
    ("layer", "shape", "point_axis"),
    [(nn.Linear(4, 16), (2, 30, 4), 2), (nn.Conv1d(4, 16, 1), (2, 4, 30), 3)],
)
def test_points_share_mask(layer, shape, point_axis):
    keep = sample_keep_mask(nn.Sequential(layer, nn.Dropout()), shape)
    assert torch.equal(keep.any(point_axis), keep.all(point_axis))
    assert keep.float().mean() == 0.5


@pytest.mark.parametrize(
    ("dropout", "shape"),
    [
        (nn.Dropout1d(0.25), (2, 8, 5)),
        (nn.Dropout2d(0.25), (2, 8, 5, 3)),
        (nn.Dropout3d(0.25), (2, 8, 5, 3, 2)),
        (FunctionModel(lambda net, x: F.dropout2d(x, 0.25, net.training)), (2, 8, 5, 3)),
        (FunctionModel(lambda net, x: torch.feature_dropout(x, 0.25, net.training)), (2, 8, 5, 3)),
    ],
)
def test_channel_dropout_drops_channels_and_preserves_mean(dropout, shape):
    passes = mc_predict(dropout, torch.ones(shape)).flatten(3)
    assert torch.equal(passes.amin(3), passes.amax(3))
    assert passes.unique().tolist() == pytest.approx([0, 4 / 3])
    torch.testing.assert_close(passes.mean(0), torch.ones_like(passes[0]))


@pytest.mark.parametrize("kind", [nn.AlphaDropout, nn.FeatureAlphaDropout])
def test_alpha_dropout_matches_torch_values(kind):
    x = torch.full((1, 200, 2), 0.7)
    torch.testing.assert_close(mc_predict(kind(0.3), x).unique(), kind(0.3).train()(x).unique())


def test_weight_dropout_is_elementwise():
    model = FunctionModel(lambda net, x: F.dropout(net.layer.weight, 0.5), layer=nn.Linear(32, 2))
    keep = mc_predict(model, torch.ones(1)) != 0
    assert not torch.equal(keep[:, 0], keep[:, 1])


def test_in_place_dropout_modifies_copy_of_batch():
    batch = torch.ones(2, 8)
    passes = mc_predict(
        FunctionModel(lambda net, x: (F.dropout(x, 0.5, inplace=True), x)[1]), batch
    )
    assert (passes == 0).float().mean() == 0.5
    assert (batch == 1).all()


def test_single_pass_equals_eval_output():
    model, x = make_classifier(), randn(5, 6)
    torch.testing.assert_close(mc_predict(model, x, passes=1)[0], model.eval()(x))


def test_added_dropout_is_seeded_by_module_name():
    x = torch.ones(1, 64)
    added = FunctionModel(lambda net, x: net.layer(x), layer=nn.Identity())
    builtin = FunctionModel(lambda net, x: net.layer(x), layer=nn.Dropout(0.5))
    assert torch.equal(mc_predict(added, x, dropout={"layer": 0.5}), mc_predict(builtin, x))
