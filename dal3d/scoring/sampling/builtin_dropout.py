"""Attention and recurrent layers, rewritten so that their built-in dropout is a visible call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dal3d.scoring.torch_compat import run_multi_head_attention

_RECURRENT_FUNCTIONS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
COMPOSITE_FUNCTIONS = {
    F.multi_head_attention_forward,
    F.scaled_dot_product_attention,
    *_RECURRENT_FUNCTIONS,
}


def find_decomposition(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Callable[[], Any] | None:
    """Return an equivalent of this call of a `func` in COMPOSITE_FUNCTIONS, if it needs one."""
    if func is F.multi_head_attention_forward:
        return lambda: run_multi_head_attention(*args, **kwargs | {"training": True})
    if func is F.scaled_dot_product_attention:
        p = args[4] if len(args) > 4 else kwargs.get("dropout_p")
        return (lambda: _compute_attention(*args, **kwargs)) if p else None
    if len(args) != 9:
        return None
    # A packed sequence has `batch_sizes` as its second argument, and no `batch_first`.
    is_packed = isinstance(args[3], list | tuple)
    layer_count, p = args[4 + is_packed : 6 + is_packed]
    return (lambda: _run_recurrent_layers(func, args, is_packed)) if p and layer_count > 1 else None


def _compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `F.scaled_dot_product_attention` from its definition."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    logits = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).tril()
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        logits = logits.masked_fill(~attn_mask, -math.inf) if is_boolean else logits + attn_mask
    weights = logits.softmax(-1)
    if attn_mask is not None:  # A query with no key gives 0, as in torch.
        weights = weights.masked_fill(logits.amax(-1, keepdim=True) == -math.inf, 0)
    return F.dropout(weights, dropout_p).to(value.dtype) @ value


def _run_recurrent_layers(func: Any, args: Sequence[Any], is_packed: bool) -> tuple[Tensor, ...]:
    """Call the recurrent `func` once per layer, with dropout between the layers."""
    features, *batch_sizes = args[: 1 + is_packed]
    state, weights, has_bias, layer_count, p, _, *options = args[1 + is_packed :]
    states = state if func is torch.lstm else [state]
    weight_count = len(weights) // layer_count
    final_states = []
    for index, initial in enumerate(zip(*(s.chunk(layer_count) for s in states), strict=True)):
        features, *final = func(
            F.dropout(features, p) if index else features,
            *batch_sizes,
            initial if len(initial) > 1 else initial[0],
            weights[index * weight_count : (index + 1) * weight_count],
            *(has_bias, 1, 0.0, False, *options),
        )
        final_states.append(final)
    return features, *map(torch.cat, zip(*final_states, strict=True))
