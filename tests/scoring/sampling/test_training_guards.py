"""`self.training` is true where it guards dropout, and false everywhere else."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dal3d import mc_predict
from tests.scoring.helpers import FunctionModel


def apply_if(net, x):
    if net.training and x.ndim > 1:
        x = net.noise(x)
    return x


def apply_after_return(net, x):
    if not net.training:
        return x
    return net.noise(x)


def apply_by_rate(net, x):
    rate = 0.5 if net.training else 0.0
    return F.dropout(x, rate)


def apply_by_rate_branch(net, x):
    rate = 0.0
    if net.training:
        rate = 0.5
    return F.dropout(x, rate)


def apply_by_rate_product(net, x):
    return F.dropout(x, 0.5 * net.training)


def apply_by_loop_variable(net, x):
    for layer in [net.noise]:
        if net.training:
            x = layer(x)
    return x


def apply_in_sequential(net, x):
    return net.regulariser(x) if net.training else x


def apply_in_returned_tuple(net, x):
    if net.training:
        return net.noise(x), x
    return x, x


def apply_by_alias(net, x):
    is_training = net.training
    return net.noise(x) if is_training else x


def apply_before_loss(self, x):
    if self.training:
        x = self.noise(x)
    if self.training:
        self.targets = self.assign_targets(x)
    if self.training:
        return {"loss": self.noise(x).sum()}
    return x


def apply_functional_batch_norm(net, x):
    x = F.batch_norm(x, torch.zeros(64), torch.ones(64), training=net.training, eps=1e-12)
    return net.noise(x) if net.training else x


def apply_with_auxiliary_output(net, x):
    if net.training:
        return x, net.noise(x)
    return net.noise(x)


def apply_before_shared_layer(net, x):
    if net.training:  # noqa: SIM108
        output = net.label_head(net.noise(x))
    else:
        output = net.label_head(x)
    return output


def return_from_shared_layer(net, x):
    if net.training:
        return net.label_head(net.noise(x))
    return net.label_head(x)


def assign_beside_loss(self, x):
    if self.training:
        output = self.label_head(self.noise(x))
        self.loss = output.sum()
    else:
        output = self.label_head(x)
    return output


def apply_with_side_effect(self, x):
    if self.training:
        x = self.noise(x)
        self.step_count = 1
    return x


def sample_passes(forward):
    regulariser = nn.Sequential(nn.Dropout(0.5), nn.ReLU())
    layers = {"regulariser": regulariser, "label_head": nn.Identity()}
    model = FunctionModel(forward, noise=nn.Dropout(0.5), **layers)
    passes = mc_predict(model, torch.ones(2, 64), 4)
    return passes[0] if isinstance(passes, tuple) else passes


@pytest.mark.parametrize(
    "forward",
    [
        apply_if,
        apply_after_return,
        apply_by_rate,
        apply_by_rate_branch,
        apply_by_rate_product,
        apply_by_loop_variable,
        apply_in_sequential,
        apply_in_returned_tuple,
        apply_by_alias,
        apply_before_loss,
        apply_functional_batch_norm,
        apply_with_auxiliary_output,
        apply_before_shared_layer,
        return_from_shared_layer,
        eval("lambda net, x: net.noise(x) if net.training else x"),  # It has no source code.
    ],
)
def test_guard_enables_only_dropout(forward):
    passes = sample_passes(forward)
    assert passes.unique().tolist() == [0, 2]
    assert (passes.mean(0) == 1).all()


def add_gaussian_noise(net, x):
    if net.training:
        x = x + 0.5 * torch.randn_like(x)
    return x


def multiply_by_gaussian_noise(net, x):
    return x * torch.empty_like(x).normal_(1, 0.5) if net.training else x


@pytest.mark.parametrize("forward", [add_gaussian_noise, multiply_by_gaussian_noise])
def test_guarded_gaussian_noise_is_sampled(forward):
    passes = mc_predict(FunctionModel(forward), torch.ones(2, 64), 100)
    assert torch.equal(passes[:, 0], passes[:, 1])
    assert (passes.mean(0) - 1).abs().max() < 0.03
    assert (passes.std(0) - 0.5).abs().max() < 0.05


@pytest.mark.parametrize("forward", [apply_with_side_effect, assign_beside_loss])
def test_branch_with_dropout_and_side_effect_raises(forward):
    with pytest.raises(ValueError, match=r"test_training_guards.py:\d+.*branch of its own"):
        sample_passes(forward)


def test_class_and_flags_are_restored():
    model = FunctionModel(apply_if, noise=nn.Dropout(0.5)).train()
    mc_predict(model, torch.ones(1, 8))
    assert model.training
    assert "training" not in vars(FunctionModel)


def test_single_pass_keeps_guards_false():
    model = FunctionModel(apply_by_rate)
    assert (mc_predict(model, torch.ones(1, 8), passes=1) == 1).all()
