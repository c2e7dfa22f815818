"""Users' acquisition functions and aggregates, by name.

A stored study or campaign holds only a name. It resolves to a function that the running program
has registered, or that an installed package declares as an entry point.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import entry_points

from torch import Tensor

from dal3d import ops

LEAST_CONFIDENCE = "least_confidence"
TOTAL_VARIANCE = "total_variance"
TEMPORAL = "temporal"  # Computed from the detections of the whole pool.

type TensorFunction = Callable[[Tensor], Tensor]

_is_lookup_deferred = ContextVar("is_lookup_deferred", default=False)


class FunctionRegistry:
    """The names that `option` accepts: `builtin_names`, registered ones and entry points."""

    def __init__(self, option: str, builtin_names: tuple[str, ...]) -> None:
        self._option, self._builtin_names = option, builtin_names
        self._functions: dict[str, TensorFunction] = {}

    def register(self, name: str, function: TensorFunction) -> None:
        if not isinstance(name, str) or not callable(function):
            raise TypeError(f"expected a name and a function, got {name!r} and {function!r}")
        if name in self._builtin_names:
            raise ValueError(f"{name!r} is a built-in {self._option}; choose another name")
        self._functions[name] = function

    def resolve(self, value: str | TensorFunction) -> tuple[str, TensorFunction | None]:
        """Return the name and function of `value`. A built-in name has no function."""
        if callable(value):
            name = getattr(value, "__name__", type(value).__name__)
            return f"custom_{name}" if name in self._builtin_names else name, value
        if value in self._builtin_names:
            return value, None
        if isinstance(value, str) and value in self._functions:
            return value, self._functions[value]
        if isinstance(value, str) and _is_lookup_deferred.get():
            return value, None
        installed = entry_points(group=f"dal3d.{self._option}s")
        if isinstance(value, str) and value in installed.names:
            return value, installed[value].load()
        names = *self._builtin_names, *self._functions, *sorted(installed.names)
        raise ValueError(
            f"{self._option} must be one of {names}, got {value!r}; add a function of your own "
            f"with dal3d.scoring.register_{self._option}"
        )


SCORES = FunctionRegistry("score", (*ops.SCORES, LEAST_CONFIDENCE, TOTAL_VARIANCE, TEMPORAL))
AGGREGATES = FunctionRegistry("aggregate", (*ops.AGGREGATES, "confidence"))


@contextmanager
def defer_function_lookup() -> Iterator[None]:
    """Accept unknown names, so that stored settings open in a program that does not score."""
    token = _is_lookup_deferred.set(True)
    try:
        yield
    finally:
        _is_lookup_deferred.reset(token)


def register_score(name: str, function: TensorFunction) -> None:
    """Make `score=name` call `function`: probabilities [T, B, C, *cells] -> [B, *cells]."""
    SCORES.register(name, function)


def register_aggregate(name: str, function: TensorFunction) -> None:
    """Make `aggregate=name` call `function`: the scores [N] of a frame's valid cells -> scalar."""
    AGGREGATES.register(name, function)
