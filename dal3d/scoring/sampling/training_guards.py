"""Make `self.training` true where it guards dropout or Gaussian noise, and nowhere else.

One `forward` may test it for both a dropout and a loss, so each read is answered separately, from
the source code that it guards.
"""

import ast
import functools
import inspect
import linecache
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, TypeGuard

from torch import nn

from dal3d.scoring.torch_compat import is_dropout

DROPOUT_NAME = re.compile(r"(?<![a-z])drop(?!_?(last|dup|na))|Drop|dropout|(?i:stochastic_?depth)")
_MASK_FUNCTION = re.compile(r"bernoulli_?|Bernoulli")
_GAUSSIAN_FUNCTION = re.compile(r"randn(_like)?|normal_")
_UNIFORM_FUNCTION = re.compile(r"rand(_like)?|uniform_")
# Work that belongs to training only, and random draws that no mask can replace.
_TRAINING_VALUE = re.compile(r"(?i).*(loss|criteri|label|running_).*|gt_.*")
_TRAINING_FUNCTION = re.compile(
    r"(?i).*(target|assign|batch_norm).*|randperm|randint|random|choice|multinomial"
)

_lock = threading.Lock()
_class_counts: Counter[type] = Counter()
# By module id, while it is scored: whether it has read `training` as true.
_has_enabled_guard: dict[int, bool] = {}


class _TrainingAttribute:
    """Replaces the `training` attribute on the class of a module that is being scored."""

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        if module is None:
            return self
        if id(module) in _has_enabled_guard and _is_dropout_guard(sys._getframe(1), module):
            _has_enabled_guard[id(module)] = True
            return True
        return vars(module)["training"]

    def __set__(self, module: nn.Module, value: bool) -> None:
        vars(module)["training"] = value


# One instance, so that a class's state is the same each time that scoring resumes.
_TRAINING_ATTRIBUTE = _TrainingAttribute()


@contextmanager
def enable_guarded_dropout(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Answer the reads of `training` on those `modules` whose classes are not torch's own."""
    with _lock:
        custom = [m for m in modules if _can_patch(type(m))]
        classes = {type(module) for module in custom}
        _class_counts.update(classes)
        for cls in classes:
            cls.training = _TRAINING_ATTRIBUTE  # type: ignore[assignment]
        _has_enabled_guard.update(dict.fromkeys(map(id, custom), False))
    try:
        yield
    finally:
        with _lock:
            for module in custom:
                _has_enabled_guard.pop(id(module), None)
            _class_counts.subtract(classes)
            for cls in classes:
                if not _class_counts[cls]:
                    del cls.training, _class_counts[cls]


def has_enabled_guard(module: object) -> bool:
    """Return whether `module` has entered a branch that holds dropout."""
    return _has_enabled_guard.get(id(module), False)


def _can_patch(cls: type) -> bool:
    is_unset = cls in _class_counts or "training" not in vars(cls)
    is_torch = cls.__module__.startswith("torch.") and "Parametrized" not in cls.__name__
    return is_unset and not is_torch


def _is_dropout_guard(frame: FrameType, module: nn.Module) -> bool:
    if frame.f_globals.get("__name__", "").startswith("torch."):
        return False
    variables = [(n, v) for n, v in frame.f_locals.items() if isinstance(v, nn.Module)]
    parents = {module, *(value for _, value in variables)}
    named = [*variables, *(item for parent in parents for item in parent.named_children())]
    children = frozenset(name for name, child in named if _is_dropout_module(child))
    scope = _Scope(frame.f_globals, type(module), children)
    return _classify_read(frame.f_code, frame.f_lasti, scope)


def _is_dropout_module(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        has_parameters = next(module.parameters(), None) is not None
        return not has_parameters and any(map(_is_dropout_module, module.children()))
    return is_dropout(module) or bool(DROPOUT_NAME.search(type(module).__name__))


class _Scope:
    """What a method's names refer to: `namespace`, methods of `cls`, dropout `children`."""

    def __init__(self, namespace: dict[str, Any], cls: type, children: frozenset[str]) -> None:
        self.namespace, self.cls, self.children = namespace, cls, children

    def __hash__(self) -> int:
        return hash((self.cls, self.children))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Scope) and (self.cls, self.children) == (
            other.cls,
            other.children,
        )

    def list_inner_names(self, name: str) -> Sequence[str]:
        """Return the names that the user's function or method `name` uses."""
        function = self.namespace.get(name, getattr(self.cls, name, None))
        if inspect.isfunction(function) and not function.__module__.startswith("torch."):
            return tuple(inspect.unwrap(function).__code__.co_names)
        return ()


@functools.lru_cache(maxsize=1024)
def _classify_read(code: CodeType, offset: int, scope: _Scope) -> bool:
    """Return whether the read of `training` at bytecode `offset` of `code` guards only dropout."""
    _, line, _, column = list(code.co_positions())[offset // 2]
    parents = _parse_source("".join(linecache.getlines(code.co_filename, scope.namespace)))
    reads = [
        node
        for node in parents
        if _is_training_read(node)
        and node.end_lineno == line
        and column in (None, node.end_col_offset)
    ]
    if not reads:  # Without source code, the whole function counts as guarded.
        names = [*code.co_names, *code.co_varnames]
        is_reader = "training" in code.co_names
        return is_reader and _has_dropout(names, scope) and not _has_training_work(names, names)
    regions = _find_guarded_regions(reads[0], parents)
    function = _find_function(reads[0], parents)
    unguarded, is_uniform = _list_unguarded_nodes(function, parents), _has_uniform_returns(function)
    return bool(regions) and all(
        _classify_region(region, unguarded, code, scope, has_uniform_returns=is_uniform)
        for region in regions
    )


def _is_training_read(node: ast.AST) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and node.attr == "training"


def _list_unguarded_nodes(function: ast.AST, parents: dict[ast.AST, ast.AST]) -> list[ast.AST]:
    """Return the nodes of `function` that no read of `training` guards."""
    nodes = list(ast.walk(function))
    regions = (r for n in nodes if _is_training_read(n) for r in _find_guarded_regions(n, parents))
    guarded = {node for region in regions for root in region for node in ast.walk(root)}
    return [node for node in nodes if node not in guarded]


@functools.lru_cache(maxsize=16)
def _parse_source(source: str) -> dict[ast.AST, ast.AST]:
    """Return the parent of each node of `source`."""
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # The file has changed since its import.
        return {}
    return {child: node for node in nodes for child in ast.iter_child_nodes(node)}


def _find_guarded_regions(
    read: ast.AST, parents: dict[ast.AST, ast.AST]
) -> list[Sequence[ast.AST]]:
    """Return the code that runs differently if the expression `read` is true."""
    node, parent, is_negated = read, parents[read], False
    while isinstance(parent, ast.BoolOp | ast.BinOp | ast.UnaryOp | ast.Compare | ast.keyword):
        if isinstance(parent, ast.Compare):
            is_false = any(getattr(c, "value", None) is False for c in parent.comparators)
            is_negated ^= is_false ^ isinstance(parent.ops[0], ast.NotEq | ast.IsNot)
        is_negated ^= isinstance(parent, ast.UnaryOp)
        node, parent = parent, parents[parent]
    if isinstance(parent, ast.If):
        region, other = (parent.orelse, parent.body) if is_negated else (parent.body, parent.orelse)
        if other and isinstance(other[-1], ast.Return | ast.Continue):
            blocks = (value for _, value in ast.iter_fields(parents[parent]))
            block = next(b for b in blocks if isinstance(b, list) and parent in b)
            region = [*region, *block[block.index(parent) + 1 :]]
        assignments = [s for s in region if _is_plain_assignment(s)]
        if len(assignments) < len(region):
            return [region]
        # The branch only sets rates: follow them to where they are used.
        return [r for s in assignments for r in _find_use_regions(s, parents)]
    if isinstance(parent, ast.IfExp) and node is parent.test:
        value, other_value = (
            (parent.orelse, parent.body) if is_negated else (parent.body, parent.orelse)
        )
        if not (isinstance(other_value, ast.Constant) and other_value.value == 0):
            return [[value]]
        return _find_guarded_regions(parent, parents)  # A rate: follow it to where it is used.
    if isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Name):
        return _find_use_regions(parent, parents)
    return [[parent]]


def _is_plain_assignment(node: ast.AST) -> TypeGuard[ast.Assign]:
    """Return whether `node` assigns a constant or an attribute to a variable."""
    return (
        isinstance(node, ast.Assign)
        and isinstance(node.targets[0], ast.Name)
        and isinstance(node.value, ast.Constant | ast.Attribute)
    )


def _find_use_regions(
    assignment: ast.Assign, parents: dict[ast.AST, ast.AST]
) -> list[Sequence[ast.AST]]:
    """Return the code that depends on the variable of `assignment`."""
    uses = [
        use
        for use in ast.walk(_find_function(assignment, parents))
        if isinstance(use, ast.Name)
        and use.id == _get_name(assignment.targets[0])
        and use.lineno > (assignment.end_lineno or 0)
        and isinstance(use.ctx, ast.Load)
    ]
    return [region for use in uses for region in _find_guarded_regions(use, parents)]


def _find_function(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> ast.AST:
    while node in parents and not isinstance(node, ast.FunctionDef):
        node = parents[node]
    return node


def _has_uniform_returns(function: ast.AST) -> bool:
    """Return whether `function` always returns a tuple of one length, or a dict of one key set."""
    values = [node.value for node in ast.walk(function) if isinstance(node, ast.Return)]
    structures = {
        frozenset(_get_name(key) for key in value.keys if key)
        if isinstance(value, ast.Dict)
        else len(getattr(value, "elts", ()))
        for value in values
    }
    return len(values) > 1 and len(structures) == 1


def _classify_region(
    region: Sequence[ast.AST],
    unguarded: Sequence[ast.AST],
    code: CodeType,
    scope: _Scope,
    *,
    has_uniform_returns: bool,
) -> bool:
    """Return whether `region` holds dropout and no training work; raise if they are inseparable.

    `unguarded` has the nodes of its function that inference runs too.
    """
    nodes = [node for root in region for node in ast.walk(root)]
    if not _has_dropout(_list_called_names(nodes, scope), scope) and not _has_random_mask(
        nodes, scope
    ):
        return False
    stores = [n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)]
    changes_module = any(_get_name(node.value) == "self" for node in stores)
    # Further outputs, such as an auxiliary head's, change what the caller receives.
    adds_outputs = not has_uniform_returns and any(
        isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple | ast.Dict)
        for node in nodes
    )
    # A layer such as `label_head` is no training work if inference calls it too.
    shared_names = {_get_name(node.func) for node in unguarded if isinstance(node, ast.Call)}
    names, called_names = list(map(_get_name, nodes)), _list_called_names(nodes, scope)
    value_names = {*names, *called_names} - shared_names
    if not (changes_module or adds_outputs or _has_training_work(value_names, called_names)):
        return True
    inference_targets = {
        _get_name(node.targets[0])
        for node in unguarded
        if isinstance(node, ast.Assign)
        and isinstance(node.value, ast.Call)
        and _get_name(node.value.func) in called_names
    }
    for statement in region:
        if isinstance(statement, ast.Assign) and not isinstance(region[-1], ast.Return):
            operands, target = list(ast.walk(statement.value)), _get_name(statement.targets[0])
            reaches_output = target in {*map(_get_name, operands), *inference_targets} - {""}
            if reaches_output and _has_dropout(_list_called_names(operands, scope), scope):
                raise ValueError(
                    f"cannot sample the dropout at {code.co_filename}:{statement.lineno}, because "
                    "its `self.training` branch also does other training work; give the dropout "
                    "a branch of its own, or call it unconditionally"
                )
    return False


def _get_name(node: ast.AST) -> str:
    """Return the identifier or string that `node` ends with, or an empty string."""
    if isinstance(node, ast.Subscript):
        return _get_name(node.value)
    names = (getattr(node, field, None) for field in ("id", "attr", "arg", "value"))
    return next((name for name in names if isinstance(name, str)), "")


def _list_called_names(nodes: Sequence[ast.AST], scope: _Scope) -> list[str]:
    """Return the functions that `nodes` call, their keywords, and the names that they use."""
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    names = [_get_name(part) for call in calls for part in (call.func, *call.keywords)]
    return names + [inner for name in names for inner in scope.list_inner_names(name)]


def _has_dropout(called_names: Sequence[str], scope: _Scope) -> bool:
    return any(
        DROPOUT_NAME.search(name)
        or _MASK_FUNCTION.fullmatch(name)
        or name in scope.children
        or name == "scaled_dot_product_attention"
        for name in called_names
    )


def _has_random_mask(nodes: Sequence[ast.AST], scope: _Scope) -> bool:
    """Return whether `nodes` draw Gaussian noise, or uniform values that they threshold.

    In a dropout class, any draw counts.
    """
    names = _list_called_names(nodes, scope)
    if any(map(_GAUSSIAN_FUNCTION.fullmatch, names)):
        return True
    if DROPOUT_NAME.search(scope.cls.__name__):
        return any(name.startswith(("rand", "uniform", "normal_")) for name in names)
    has_threshold = any(isinstance(node, ast.Compare) for node in nodes)
    has_threshold |= not {"floor", "floor_", "ge", "gt", "le", "lt"}.isdisjoint(names)
    return has_threshold and any(map(_UNIFORM_FUNCTION.fullmatch, names))


def _has_training_work(value_names: Iterable[str], called_names: Sequence[str]) -> bool:
    has_value = any(map(_TRAINING_VALUE.fullmatch, value_names))
    return has_value or any(map(_TRAINING_FUNCTION.fullmatch, called_names))
