"""Detect changes to the Python state that a model's code reads or writes.

A program skips that code, so it is valid only while the state is as it was when recorded. State
that cannot be compared rules a program out.
"""

import contextvars
import gc
import itertools
import logging
import operator
import random
import re
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Buffer, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dal3d.scoring import torch_compat
from dal3d.scoring.model.pytree import is_modified, record_versions

# At either limit, a comparison takes about as long as a program saves on a small model.
_MAX_REFERENCE_COUNT = 1 << 16
_MAX_BUFFER_BYTES = 4 << 20
# A write through `.data` or NumPy is not counted, so CPU tensors up to this size are compared.
_MAX_COMPARED_TENSOR_BYTES = 1 << 16
_OPAQUE_PACKAGES = {"torch", "numpy"}  # Of their objects, only tensors and arrays hold state.
_LIBRARY_PACKAGES = {"dal3d", *_OPAQUE_PACKAGES, *sys.stdlib_module_names}
_INSTALLED_PATH = re.compile(r"\b(site|dist)-packages\b")
_IMMUTABLE_TYPES = {bool, int, float, str, bytes, type(None)}
_UNOBSERVABLE_TYPES = (
    Iterator,
    contextvars.ContextVar,
    threading.local,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    torch.Generator,
)
# The attributes that every module has, other than those that hold its tensors and children.
_BOOKKEEPING_NAMES = {
    name for name in vars(nn.Module()) if not name.endswith(("_parameters", "_buffers", "_modules"))
}


class StateGuard:
    """A snapshot of the objects, variables, arrays and tensors that are reachable from `roots`.

    The classes and globals of libraries are assumed to hold no state.

    Attributes:
        is_complete: False if some state is too large, or is hidden like an iterator's position.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.is_complete = True
        self._objects: list[Any] = []  # Those whose references are compared.
        self._containers: list[Any] = []  # Those whose lengths are compared.
        self._dicts: list[dict[Any, Any]] = []  # Those whose keys are compared.
        self._variables: list[tuple[Mapping[str, Any], str]] = []  # Each with its namespace.
        self._buffers: list[Buffer] = []
        self._tensors: list[Tensor] = []
        self._statistics_ids: set[int] = set()  # Of BatchNorm's buffers.
        queue, visited, reference_count = deque(roots), {}, 0
        self._model_packages = set(map(_get_package_name, queue))  # Never libraries.
        while queue and self.is_complete:
            value = queue.popleft()
            if type(value) not in _IMMUTABLE_TYPES and id(value) not in visited:
                visited[id(value)] = value
                queue += (children := self._watch_value(value))
                reference_count += len(children)
                self.is_complete &= reference_count <= _MAX_REFERENCE_COUNT
        self.is_complete &= sum(map(_count_bytes, self._buffers)) <= _MAX_BUFFER_BYTES
        if self.is_complete:
            self._references, self._contents = self._read_references(), self._read_contents()
            self._versions = record_versions(self._tensors)
            self._copies = [(t, t.detach().clone()) for t in self._tensors if self._is_compared(t)]

    def is_unchanged(self) -> bool:
        """Return whether the state equals the snapshot, which must be complete."""
        references = self._read_references()
        return (
            len(references) == len(self._references)
            and all(map(operator.is_, references, self._references))
            and self._read_contents() == self._contents
            and not is_modified(self._versions)
            and all(itertools.starmap(torch.equal, self._copies))
        )

    def _read_references(self) -> list[Any]:
        references = gc.get_referents(*self._objects)
        references += itertools.chain.from_iterable(self._dicts)
        return references + [namespace.get(name) for namespace, name in self._variables]

    def _read_contents(self) -> list[Any]:
        return [*map(len, self._containers), *map(_read_bytes, self._buffers)]

    def _is_compared(self, tensor: Tensor) -> bool:
        return (
            type(tensor) is Tensor
            and tensor.is_cpu
            and tensor.layout == torch.strided
            and not tensor.is_nested
            and tensor.nbytes <= _MAX_COMPARED_TENSOR_BYTES
            and id(tensor) not in self._statistics_ids
        )

    def _watch_value(self, value: Any) -> list[Any]:
        """Add the state that `value` itself holds to the snapshot, and return what it refers to."""
        if isinstance(value, Tensor):
            self._tensors.append(value)
            return []
        if isinstance(value, nn.Module):
            return self._watch_module(value)
        if isinstance(value, type):
            return self._watch_class(value)
        if isinstance(value, types.FunctionType):
            return self._watch_function(value)
        if isinstance(value, types.ModuleType | logging.Logger):
            return []
        return self._watch_object(value)

    def _watch_module(self, module: nn.Module) -> list[Any]:
        self._objects.append(vars(module))
        self._model_packages.add(_get_package_name(module))
        if torch_compat.is_batch_norm(module):
            self._statistics_ids.update(map(id, module.buffers()))
        children = [item for name, item in vars(module).items() if name not in _BOOKKEEPING_NAMES]
        return [*children, type(module)]

    def _watch_class(self, cls: type) -> list[Any]:
        if self._is_library(cls.__module__):
            return []
        # Python's own entries, such as `__annotations__` and `_abc_impl`, are caches or metadata.
        attributes = {
            name: value
            for name, value in vars(cls).items()
            if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_"))
        }
        self._variables += ((vars(cls), name) for name in attributes)
        self._containers.append(vars(cls))
        return [*cls.__bases__, *attributes.values()]

    def _watch_function(self, function: types.FunctionType) -> list[Any]:
        if (original := torch_compat.get_uncompiled_callable(function)) is not None:
            return [original]  # The wrapper's closure holds only the compiler's state.
        children = [function.__closure__]
        if self._is_library(function.__module__):
            return children
        names, namespaces = _list_names(function.__code__), [function.__globals__]
        for namespace in namespaces:  # Grows by the modules in expressions like `config.scale`.
            for name in names & namespace.keys():
                self._variables.append((namespace, name))
                children.append(value := namespace[name])
                if isinstance(value, types.ModuleType) and not self._is_library(value.__name__):
                    is_listed = any(vars(value) is other for other in namespaces)
                    namespaces += [] if is_listed else [vars(value)]
        self._containers += namespaces  # The code may create a variable.
        return [*children, function.__defaults__, function.__kwdefaults__, vars(function)]

    def _watch_object(self, value: Any) -> list[Any]:
        self.is_complete &= not isinstance(value, _UNOBSERVABLE_TYPES)
        if isinstance(value, Buffer):
            self._buffers.append(value)
            return [value.tolist()] if isinstance(value, np.ndarray) and value.dtype == "O" else []
        package = _get_package_name(value)
        if package in _OPAQUE_PACKAGES:
            return []
        if isinstance(value, weakref.ref):
            return [value()]
        # Reading `__dict__` may create it, which changes the references of `value`.
        has_attributes = type(value).__dictoffset__ != 0 and vars(value) is not None
        is_native = not has_attributes and not hasattr(type(value), "__slots__")
        self.is_complete &= not is_native or package in _LIBRARY_PACKAGES
        self._objects.append(value)
        if isinstance(value, dict | list | deque | set):
            self._containers.append(value)
        if isinstance(value, dict):
            self._dicts.append(value)
        return gc.get_referents(value)

    def _is_library(self, module_name: str | None) -> bool:
        package = str(module_name).partition(".")[0]
        path = str(getattr(sys.modules.get(package), "__path__", ""))
        is_dependency = package not in self._model_packages and _INSTALLED_PATH.search(path)
        return package in _LIBRARY_PACKAGES or bool(is_dependency)


def _get_package_name(value: Any) -> str:
    owner = value if isinstance(value, types.FunctionType) else type(value)
    return str(owner.__module__).partition(".")[0]


def _list_names(code: types.CodeType) -> set[str]:
    """Return the global and attribute names in `code` and in the functions that it defines."""
    nested = (_list_names(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return set(code.co_names).union(*nested)


def _count_bytes(buffer: Buffer) -> int:
    return (buffer if isinstance(buffer, np.ndarray) else memoryview(buffer)).nbytes


def _read_bytes(buffer: Buffer) -> bytes:
    # A memoryview rejects some of NumPy's types, such as datetime64.
    return (buffer if isinstance(buffer, np.ndarray) else memoryview(buffer)).tobytes()
