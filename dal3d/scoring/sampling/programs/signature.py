"""Everything about a batch that a recording may have read, other than the values of tensors."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_VALUE_TYPES = {bool, int, float, type(None)}


def compute_signature(batch: Any) -> Hashable | None:
    """Return the structure, shapes and numbers of `batch`, or None if it holds other objects."""
    try:
        return _describe_node(batch)
    except LookupError:
        return None


def _describe_node(node: Any) -> Hashable:
    cls: Any = type(node)
    if cls is Tensor and node.layout == torch.strided and not node.is_nested:
        return node.shape, node.stride(), node.dtype, node.device
    if cls in _VALUE_TYPES:
        return cls, node
    if cls is str:  # A recording cannot read it.
        return cls
    if isinstance(node, list | tuple) and not getattr(node, "__dict__", None):
        return cls, *map(_describe_node, node)
    if isinstance(node, Mapping) and not getattr(node, "__dict__", None):
        return cls, *node, *map(_describe_node, node.values())
    fields = getattr(node, "__dict__", {})
    is_plain_object = not isinstance(node, Tensor | nn.Module | Mapping | list | tuple)
    if is_plain_object and any(isinstance(value, Tensor) for value in fields.values()):
        return cls, _describe_node(fields)
    raise LookupError
