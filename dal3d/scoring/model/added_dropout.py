"""The `dropout={name: p}` option: dropout on the features in a module's output."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dal3d.scoring.model.provenance import LayerOrigin
from dal3d.scoring.model.pytree import describe_tree, list_tensors

# The attributes in which point and sparse tensor classes hold their features [R, K].
_FEATURE_ATTRIBUTES = ("feat", "feats", "features")

type OriginGetter = Callable[[Tensor], LayerOrigin | None]  # Always None in an untracked pass.


class AddedDropout:
    """The hooks that apply dropout of rate `p` after the module `name`.

    In a dict, tuple or list, the features are the floating-point tensors with two or more axes
    that the module did not receive. If `get_origin` finds a layer for some of them, only those
    count, which excludes coordinates.
    """

    def __init__(self, name: str, p: float, get_origin: OriginGetter) -> None:
        self._name, self._p, self._get_origin = name, p, get_origin
        self._inputs: list[Tensor] = []
        self._origins: list[LayerOrigin | None] = []  # Per candidate, in the last tracked pass.

    def record_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Keep the tensors that `module` receives, before it adds its own to a dict argument."""
        self._inputs = list_features((args, kwargs))

    def drop_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        """Return `output` with dropout on its features."""
        inputs, self._inputs = self._inputs, []
        candidates = list_features(output)
        candidates = [t for t in candidates if all(t is not i for i in inputs)] or candidates
        if not candidates:
            raise ValueError(
                f"dropout must name modules that return floating-point features; {self._name!r} "
                f"returned {describe_tree(output)}. Name a layer inside it"
            )
        origins = list(map(self._get_origin, candidates))
        if any(origins) or len(origins) != len(self._origins):
            self._origins = origins
        dropped: dict[int, Tensor] = {}
        for tensor, origin in zip(candidates, self._origins, strict=True):
            if (origin or not any(self._origins)) and id(tensor) not in dropped:
                channel_axis = find_channel_axis(module, origin)
                dropped[id(tensor)] = add_dropout(module, tensor, self._p, channel_axis)
        return _map_features(lambda tensor: dropped.get(id(tensor), tensor), output)


def find_channel_axis(module: nn.Module, origin: LayerOrigin | None) -> int:
    """Return the channel axis, 1 or -1, of an output of `module` with `origin`."""
    return -1 if isinstance(module, nn.Linear) or (origin and origin.axis == -1) else 1


def add_dropout(module: nn.Module, features: Tensor, p: float, channel_axis: int) -> Tensor:
    """Drop the `features` of `module`: by channel for [B, C, H, W, ...], else by element."""
    if features.ndim > 3 and channel_axis == 1:
        return torch.feature_dropout(features, p, True)
    return F.dropout(features, p)


def list_features(output: Any) -> list[Tensor]:
    """Return the tensors of `output` that may be features."""
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() else []
    tensors: list[Tensor] = []

    def collect_tensor(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and tensor.ndim > 1:
            tensors.append(tensor)
        return tensor

    _map_features(collect_tensor, output)
    return tensors


def _map_features(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Apply `function` to the tensors of `output`, or only to its feature attribute if it has one.

    A dict is updated in place, because its caller may ignore the returned value.
    """
    if isinstance(output, Tensor):
        return function(output)
    if isinstance(output, list | tuple):
        items = [_map_features(function, item) for item in output]
        return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
    fields: Any = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    if _is_sparse(output):
        features = function(output.features)
        return output if features is output.features else output.replace_feature(features)
    names = [name for name in _FEATURE_ATTRIBUTES if name in fields and hasattr(output, name)]
    if names := [name for name in names if isinstance(fields[name], Tensor)]:
        # A sparse view of the same features must follow them.
        features = fields[names[0]]
        names += [n for n, v in fields.items() if _is_sparse(v) and v.features is features]
    elif isinstance(output, Mapping):
        names = list(output)
    else:
        names = [name for name, value in fields.items() if isinstance(value, Tensor)]
    mapped = {name: _map_features(function, fields[name]) for name in names}
    changes = {n: v for n, v in mapped.items() if not _has_same_tensors(v, fields[n])}
    if not changes:
        return output
    if isinstance(output, dict):
        for name, value in changes.items():
            output[name] = value
        return output
    if isinstance(output, Mapping):
        return {**output, **changes}
    output = copy.copy(output)
    vars(output).update(changes)
    return output


def _is_sparse(value: Any) -> bool:
    """Return whether `value` is spconv's SparseConvTensor. Dicts may invent any attribute."""
    return hasattr(type(value), "replace_feature")


def _has_same_tensors(new: Any, old: Any) -> bool:
    return new is old or list(map(id, list_tensors(new))) == list(map(id, list_tensors(old)))
