"""The random draws from which hand-written dropout, such as DropPath, builds its masks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dal3d.scoring.model.provenance import find_functions

BERNOULLI_FUNCTIONS = {torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_}
_NORMAL_FUNCTIONS = {torch.randn, torch.randn_like, Tensor.normal_}
_FACTORIES = {torch.rand, torch.randn}
_LIKE_FUNCTIONS = {torch.rand_like, torch.randn_like}
DRAW_FUNCTIONS = {
    *BERNOULLI_FUNCTIONS,
    *_NORMAL_FUNCTIONS,
    *_FACTORIES,
    *_LIKE_FUNCTIONS,
    Tensor.uniform_,
}
# With these, a frame's values would depend on the frames before it in the batch.
RANDOM_FUNCTIONS = DRAW_FUNCTIONS | find_functions(
    "exponential_ gumbel_softmax multinomial normal randint randint_like random_ randperm"
)


def make_draw_template(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Return a tensor with the shape, dtype and device of the result of this call of `func`."""
    if func in _FACTORIES:
        return torch.empty(*args, **{k: v for k, v in kwargs.items() if k != "generator"})
    template: Tensor = args[0] if args else kwargs["input"]
    return template


def convert_uniform(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], template: Tensor, uniform: Tensor
) -> Tensor:
    """Return the result of this call of `func` from `uniform`, which broadcasts to `template`."""
    values: Tensor
    parameters = [] if func in _FACTORIES else list(args[1:])
    if func in BERNOULLI_FUNCTIONS:
        default = 0.5 if func is Tensor.bernoulli_ else template
        values = uniform < (parameters[0] if parameters else kwargs.get("p", default))
    elif func in _NORMAL_FUNCTIONS:
        named = (
            {"mean": 0, "std": 1} | kwargs | dict(zip(("mean", "std"), parameters, strict=False))
        )
        values = torch.special.ndtri(uniform) * named["std"] + named["mean"]
    else:
        named = {"from": 0, "to": 1} | kwargs | dict(zip(("from", "to"), parameters, strict=False))
        values = uniform * (named["to"] - named["from"]) + named["from"]
    dtype: torch.dtype = kwargs.get("dtype") or template.dtype
    return values.to(dtype).expand(template.shape).clone(memory_format=torch.contiguous_format)
