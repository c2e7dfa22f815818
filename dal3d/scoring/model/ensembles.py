"""Ensembles from the checkpoints of one training run."""

import copy
import functools
import types
from collections.abc import Iterable, Mapping
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from dal3d.common.paths import PathLike

_CONTAINERS = (dict, list, set, tuple)


def checkpoint_ensemble(
    model: nn.Module, checkpoints: Iterable[Mapping[str, Tensor] | PathLike]
) -> list[nn.Module]:
    """Build an ensemble for `score_pool` from the checkpoints of one model.

    Args:
        model: The architecture. It is copied, not modified. The copies share any attribute that
            holds no part of the model, such as a data set.
        checkpoints: State dicts, or paths of safetensors files.

    Returns:
        One copy of `model` per checkpoint, with that checkpoint's weights.
    """
    members, shared = [], _find_shared_objects(model)
    for checkpoint in checkpoints:
        members.append(copy.deepcopy(model, dict(shared)))
        if isinstance(checkpoint, Mapping):
            members[-1].load_state_dict(checkpoint)
            continue
        try:
            safetensors.torch.load_model(members[-1], checkpoint)
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{checkpoint} is not a safetensors file ({error}); load any other checkpoint "
                "yourself and pass its state dict"
            ) from None
    return members


def _find_shared_objects(model: nn.Module) -> dict[int, Any]:
    """Return, by id, the objects in `model` that are no container and refer to no part of it."""
    part_ids = set(map(id, (*model.modules(), *model.parameters(), *model.buffers())))
    shared: dict[int, Any] = {}
    visited: set[int] = set()
    pending: list[Any] = [model]
    while pending:
        if id(value := pending.pop()) in visited:
            continue
        visited.add(id(value))
        if isinstance(value, Tensor):
            if not value.is_leaf:  # Left over from training. torch refuses to copy it.
                shared[id(value)] = value
        elif isinstance(value, _CONTAINERS) or _refers_to(value, part_ids):
            pending += _list_references(value)
        else:
            shared[id(value)] = value
    return shared


def _refers_to(root: Any, ids: set[int]) -> bool:
    visited: set[int] = set()
    pending = [root]
    while pending:
        if id(value := pending.pop()) in ids:
            return True
        if id(value) not in visited:
            visited.add(id(value))
            pending += _list_references(value)
    return False


def _list_references(value: Any) -> list[Any]:
    if isinstance(value, type | types.ModuleType):
        return []
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    items = (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, _CONTAINERS)
        else ()
    )
    return [*items, *getattr(value, "__dict__", {}).values()]
