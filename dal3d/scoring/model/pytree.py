"""Traverse batches and outputs: trees of tensors inside tuples, lists, dicts and plain objects."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from dal3d.scoring.torch_compat import get_version

type TensorVersions = list[tuple[Tensor, int]]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild `tree` in new containers, with `function` applied to each leaf."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        mapping = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, item in tree.items():
            mapping[key] = map_leaves(function, item)
        return mapping
    fields = getattr(tree, "__dict__", {})
    if not isinstance(tree, nn.Module) and any(isinstance(v, Tensor) for v in fields.values()):
        container = copy.copy(tree)
        vars(container).update(map_leaves(function, fields))
        return container
    return function(tree)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Rebuild `tree` in new containers, with `function` applied to each tensor."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def list_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors of `tree` in traversal order."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, tree)
    return tensors


def copy_containers(tree: Any) -> Any:
    """Return the leaves of `tree` in new containers."""
    return map_leaves(lambda leaf: leaf, tree)


def copy_arrays(tree: Any) -> Any:
    """Return `tree` in new containers, with a copy of each tensor and NumPy array."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone()
        return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(copy_leaf, tree)


def record_versions(tree: Any) -> TensorVersions:
    """Return each tensor of `tree` with its in-place write count. Inference tensors have none."""
    return [(t, get_version(t)) for t in list_tensors(tree) if not t.is_inference()]


def is_modified(versions: TensorVersions) -> bool:
    """Return whether a tensor in `versions` was written to since `record_versions`."""
    return any(get_version(tensor) != version for tensor, version in versions)


def describe_tree(tree: Any) -> str:
    """Summarise the structure of `tree` for an error message."""
    if isinstance(tree, Tensor):
        return f"a tensor {list(tree.shape)}"
    if isinstance(tree, Mapping):
        return f"a dict with keys {list(tree)}"
    if isinstance(tree, list | tuple) and tree:
        return f"a {type(tree).__name__} of {len(tree)} that starts with {describe_tree(tree[0])}"
    return f"a {type(tree).__name__}"
