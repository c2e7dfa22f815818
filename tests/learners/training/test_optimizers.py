import pytest
import torch
from torch import nn

from dal3d.learners.training.optimizers import Muon


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_muon_matches_torch(device):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(48, 8, 2, 2, generator=generator).to(device)
    weight = nn.Parameter(start.contiguous(memory_format=torch.channels_last))
    expected = nn.Parameter(start.flatten(1).clone())
    optimizers = (
        Muon([weight], 0.1, 0.1),
        torch.optim.Muon([expected], 0.1, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(3, *start.shape, generator=generator).to(device):
        weight.grad, expected.grad = gradient.clone(), gradient.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (expected - start.flatten(1)).std() > 0.03
    torch.testing.assert_close(weight.flatten(1), expected, atol=0.01, rtol=0)


def test_muon_schedule_reaches_biases(device):
    layer = nn.Linear(16, 16, device=device)
    optimizer, before = Muon(list(layer.parameters()), 1.0, 0.0), layer.bias.detach().clone()
    for group in optimizer.param_groups:
        group["lr"] = 0.25
    layer.bias.sum().backward()
    optimizer.step()
    torch.testing.assert_close(layer.bias.detach(), before - 0.25)


def test_muon_step_is_unchanged_by_gradient_scaler(device):
    """Check float16 training's scaler: it must unscale both groups, and skip a step with inf."""
    inputs, parameters = torch.eye(16, device=device) + 0.1, []
    for factors in [1.0], [torch.inf, 1.0]:
        weight, bias = nn.Parameter(inputs.clone()), nn.Parameter(inputs[0].clone())
        optimizer = Muon([weight, bias], 0.1, 0.1)
        scaler = torch.amp.GradScaler(device.type, enabled=len(factors) > 1)
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale(factor * (weight @ inputs + bias).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        parameters.append([weight, bias, weight.grad, bias.grad])
    torch.testing.assert_close(*parameters)
