"""The optimisers that `Recipe.optimizer` names."""

from typing import Any

import torch
from torch import Tensor, nn

from dal3d.learners.config import Recipe

_MOMENTUM = 0.9
_MIN_MATRIX_SIDE = 16  # Smaller weights, such as those of most output layers, take AdamW steps.
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
_UPDATE_RMS = 0.2  # About AdamW's, so that both can share a learning rate.


def build_optimizer(recipe: Recipe, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    """Build the optimiser of `recipe` for `parameters`."""
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(parameters, rate, _MOMENTUM, weight_decay=decay, foreach=True)
    if recipe.optimizer == "muon":
        return Muon(parameters, rate, decay)
    return torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=True)


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum (Jordan et al., 2024) for weight matrices, and AdamW for the rest.

    `torch.optim.Muon` takes no convolution, and computes in bfloat16, which most CPUs emulate.
    """

    def __init__(self, parameters: list[nn.Parameter], rate: float, weight_decay: float) -> None:
        others = {"params": [p for p in parameters if not _is_matrix(p)]}
        self._adam = torch.optim.AdamW([others], rate, weight_decay=weight_decay, fused=True)
        matrices = {"params": list(filter(_is_matrix, parameters))}
        groups = [matrices, *self._adam.param_groups]  # Shared, so that one schedule sets both.
        super().__init__(groups, {"lr": rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self._adam.step()
        group = self.param_groups[0]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if not (state := self.state[weight]):
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            update = _orthogonalize(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            step_size = group["lr"] * _UPDATE_RMS * max(update.shape) ** 0.5
            weight.sub_(update.reshape(weight.shape), alpha=step_size)


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(len(weight), weight[0].numel()) >= _MIN_MATRIX_SIDE


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` to about 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = gram.addmm(gram, gram, beta=cubic, alpha=quintic)
        matrix = matrix.addmm(polynomial, matrix, beta=linear)
    return matrix
