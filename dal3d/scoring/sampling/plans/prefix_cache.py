"""Cache the module calls that return before the first dropout, and skip them in later passes.

This is the plan for models that a tape cannot record. All passes are identical up to the first
dropout, whatever the code is, so a call is identified by its path in the call tree.
"""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dal3d.scoring import torch_compat
from dal3d.scoring.model.prediction import Prediction
from dal3d.scoring.model.pytree import (
    TensorVersions,
    copy_containers,
    is_modified,
    list_tensors,
    map_tensors,
    record_versions,
)
from dal3d.scoring.model.roi_checks import is_close
from dal3d.scoring.sampling.plans.base import PassOutputs, convert_errors_to_fallback
from dal3d.scoring.sampling.plans.plain import iter_single_pass_chunks
from dal3d.scoring.sampling.sampled_model import SampledModel
from dal3d.scoring.sampling.tape import NotReusableError

type _CallPath = tuple[int, ...]


class PrefixCachePlan:
    """The "modules before dropout once" plan."""

    def __init__(self) -> None:
        self._cache: _PrefixCache | None = None

    def run_passes(self, model: SampledModel, batch: Any) -> PassOutputs:
        cache = self._cache = self._cache or _PrefixCache(model)
        cache.clear()

        def predict_pass(index: int) -> Prediction:
            with convert_errors_to_fallback(), cache.wrap_module_calls():
                return model.predict_pass(batch, index)

        first = map_tensors(Tensor.clone, predict_pass(0))

        def iter_remaining_passes() -> Iterator[Prediction]:
            yield from map(predict_pass, range(1, model.pass_count))
            # The first pass skipped nothing. Repeating it reveals side effects of skipped calls.
            repeated = list_tensors(predict_pass(0))
            cache.clear()
            if not all(map(is_close, list_tensors(first), repeated)):
                raise NotReusableError("a module before the first dropout has side effects")

        chunks = iter_single_pass_chunks(model, first, iter_remaining_passes())
        features = model.compute_features()
        return PassOutputs("modules before dropout once", first, chunks, head=None, **features)


@dataclass(frozen=True)
class _CachedCall:
    output: Any
    returned_position: int | None  # Set if the output is one of the dict arguments.
    dicts: dict[int, Any]  # The dict arguments after the call, by position.
    versions: TensorVersions
    generator_states: list[Tensor]


class _PrefixCache:
    """The results of the module calls of `model` that precede a pass's first dropout."""

    def __init__(self, model: SampledModel) -> None:
        self._modules = model.wrappers[0].list_skippable_modules()
        self._mode, self._generators = model.mode, model.generators
        self._overwritten: set[_CallPath] = set()  # Calls whose results the model modifies later.
        self._calls: dict[_CallPath, _CachedCall] = {}

    def clear(self) -> None:
        self._calls = {}

    @contextmanager
    def wrap_module_calls(self) -> Iterator[None]:
        """Use the cache in the enclosed pass, then evict the results that the pass modified."""
        self._path = [0]
        for module in self._modules:
            torch_compat.add_call_interceptor(module, self._call_module)
        try:
            yield
        finally:
            for module in self._modules:
                torch_compat.remove_call_interceptor(module)
        for path, call in list(self._calls.items()):
            if is_modified(call.versions):
                self._overwritten.add(path)
                del self._calls[path]

    def _call_module(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._mode.dropout_counts:
            return call(*args, **kwargs)
        self._path[-1] += 1
        path, arguments = tuple(self._path), [*args, *kwargs.values()]
        if path in self._calls:
            return self._replay_call(self._calls[path], arguments)
        versions = record_versions(arguments)
        self._path.append(0)
        try:
            output = call(*args, **kwargs)
        finally:
            self._path.pop()
        if not (self._mode.dropout_counts or path in self._overwritten or is_modified(versions)):
            self._store_call(path, output, arguments)
        return output

    def _store_call(self, path: _CallPath, output: Any, arguments: list[Any]) -> None:
        """Cache the call at `path`, replacing the calls nested in it."""
        dicts = {i: a for i, a in enumerate(arguments) if isinstance(a, MutableMapping)}
        self._calls = {p: call for p, call in self._calls.items() if p[: len(path)] != path}
        self._calls[path] = _CachedCall(
            output=copy_containers(output),
            returned_position=next((i for i, a in dicts.items() if a is output), None),
            dicts=copy_containers(dicts),
            versions=record_versions((output, dicts)),
            generator_states=[generator.get_state() for generator in self._generators],
        )

    def _replay_call(self, call: _CachedCall, arguments: list[Any]) -> Any:
        for generator, state in zip(self._generators, call.generator_states, strict=True):
            generator.set_state(state)
        for position, contents in call.dicts.items():
            arguments[position].clear()
            arguments[position].update(copy_containers(contents))
        if call.returned_position is None:
            return copy_containers(call.output)
        return arguments[call.returned_position]
