"""For each torch function, the operand axes that its result keeps, index for index.

A rule returns one entry per axis of the result: an operand's axis, or None for a new one. An
operand's axis that the result lacks counts as mixed, so a missing rule is always safe.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dal3d.scoring.model.provenance import find_functions
from dal3d.scoring.sampling.axes.factors import (
    Axis,
    AxisFactor,
    get_length,
    make_axis,
    regroup_axes,
    resolve_factors,
    unify_axes,
)

type ResultAxes = Sequence[Axis | None]
type AxisRule = Callable[[TorchCall], ResultAxes]

_FULL_SLICE = slice(None)


@dataclass(slots=True)
class TorchCall:
    """One call of a torch function, and the result tensor that a rule must describe."""

    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    operands: list[Tensor]
    get_axes: Callable[[Tensor], Sequence[Axis]]
    site_count: int
    shape: Sequence[int] = ()
    result_index: int = 0

    def get_argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def get_input_axes(self) -> list[Axis | None]:
        return list(self.get_axes(self.operands[0]))

    def make_feature_axis(self, position: int) -> Axis:
        return make_axis(self.shape[position], self.site_count, is_feature=True)


def find_consumed_factors(rule: AxisRule, call: TorchCall) -> list[AxisFactor]:
    """Return the factors that `rule` drops from one axis of an operand, if any factor repeats.

    In `weights @ features` and `features[neighbour_indices]`, the point axis of `features` is
    consumed, and the other operand reintroduces the same factor. To distinguish the two, `rule`
    runs on a separate copy of each occurrence of a factor.
    """
    operand_axes = [list(map(resolve_factors, call.get_axes(tensor))) for tensor in call.operands]
    factors = [factor for axes in operand_axes for axis in axes for factor in axis]
    if len(set(factors)) == len(factors):
        return []
    copies: list[AxisFactor] = []  # In the order of `factors`.
    queues: dict[int, list[list[Axis]]] = {}  # By tensor id, with one entry per use as an operand.
    for tensor, axes in zip(call.operands, operand_axes, strict=True):
        copied_axes = [tuple(AxisFactor(factor.length) for factor in axis) for axis in axes]
        copies += [copy for axis in copied_axes for copy in axis]
        queues.setdefault(id(tensor), []).append(copied_axes)

    def get_copied_axes(tensor: Tensor) -> list[Axis]:
        queue = queues[id(tensor)]
        return queue.pop() if len(queue) > 1 else queue[0]

    result_axes = rule(replace(call, get_axes=get_copied_axes))
    kept = set(resolve_factors(copy for axis in result_axes for copy in axis or ()))
    return [
        factor
        for factor, copy in zip(factors, copies, strict=True)
        if not kept.issuperset(resolve_factors([copy]))
    ]


def broadcast_axes(operands: Sequence[ResultAxes], shape: Sequence[int]) -> list[Axis | None]:
    """Unify the right-aligned axes of `operands` that have the lengths in `shape`."""
    result: list[Axis | None] = [None] * len(shape)
    for axes in operands:
        for position, axis in enumerate(axes, len(shape) - len(axes)):
            if not axis or position < 0 or axis == (kept := result[position]):
                continue
            if get_length(axis) == shape[position]:
                if kept:
                    unify_axes(kept, axis)
                else:
                    result[position] = axis
    return result


def map_elementwise(call: TorchCall) -> ResultAxes:
    return broadcast_axes([call.get_axes(operand) for operand in call.operands], call.shape)


def map_first_operand(call: TorchCall) -> ResultAxes:
    return broadcast_axes([call.get_input_axes()], call.shape)


def _map_reshape(call: TorchCall) -> ResultAxes:
    if 0 in call.shape or any(isinstance(argument, torch.dtype) for argument in call.args):
        return ()
    return regroup_axes(call.get_axes(call.operands[0]), call.shape, call.site_count)


def _map_permutation(call: TorchCall) -> ResultAxes:
    axes = call.get_input_axes()
    # Axis i of this empty tensor has length i, so the result's shape is the permutation.
    probe = torch.empty(tuple(range(len(axes))), device="cpu")
    kwargs = {name: value for name, value in call.kwargs.items() if name != "input"}
    return [axes[position] for position in call.func(probe, *call.args[1:], **kwargs).shape]


def _map_repeat(call: TorchCall) -> ResultAxes:
    axes = call.get_axes(call.operands[0])
    padded = [()] * (len(call.shape) - len(axes)) + list(axes)
    return [
        make_axis(length // max(1, get_length(axis)), call.site_count) + axis
        for axis, length in zip(padded, call.shape, strict=True)
    ]


def _get_dims(call: TorchCall, position: int, default: int | None, ndim: int) -> set[int]:
    """Return the `dim` argument at `position` as non-negative axes; all axes if it is unset."""
    names = [name for name in call.kwargs if name in ("dim", "dims", "axis")]
    dims = call.kwargs[names[0]] if names else call.get_argument(position, "dim", default)
    if call.func is Tensor.flip and type(dims) is int and not names:
        dims = call.args[1:]
    if type(dims) is int and ndim:
        return {dims % ndim}
    dims = dims if isinstance(dims, list | tuple) else [dims]
    if not (ndim and dims and all(type(dim) is int for dim in dims)):
        return set(range(ndim))
    return {dim % ndim for dim in dims}


def _map_along_dims(position: int, default: int | None, call: TorchCall) -> ResultAxes:
    """Map a function that works along the `dim` argument at `position`, and may remove it."""
    all_axes = [call.get_axes(operand) for operand in call.operands]
    ndim = len(all_axes[0])
    dims, is_removed = _get_dims(call, position, default, ndim), len(call.shape) < ndim
    operands = [
        [None if i in dims else a for i, a in enumerate(axes) if not (is_removed and i in dims)]
        for axes in all_axes
        if len(axes) == ndim
    ]
    if len(operands[0]) != len(call.shape):
        return ()
    return broadcast_axes(operands, call.shape) if len(operands) > 1 else operands[0]


def _map_extremum(call: TorchCall) -> ResultAxes:
    return map_elementwise(call) if len(call.operands) > 1 else _map_along_dims(1, None, call)


def _map_where(call: TorchCall) -> ResultAxes:
    return map_elementwise(call) if len(call.args) + len(call.kwargs) > 1 else ()


def _map_stack(call: TorchCall) -> ResultAxes:
    dim = min(_get_dims(call, 1, 0, len(call.shape)))
    operands = [[*axes[:dim], None, *axes[dim:]] for axes in map(call.get_axes, call.operands)]
    return broadcast_axes(operands, call.shape)


def _map_first_axis(call: TorchCall) -> ResultAxes:
    """Map a function of [N, C, *cells] that treats each of the N samples separately."""
    axes = call.get_input_axes()
    if len(axes) < 2 or len(axes) != len(call.shape):
        return ()
    return [axes[0], *[None] * (len(axes) - 1)]


def _map_convolution(call: TorchCall) -> ResultAxes:
    axes, weight = call.get_input_axes(), call.get_argument(1, "weight")
    if len(axes) != weight.ndim:  # Unbatched.
        return ()
    if call.func is not F.conv1d:
        return _map_first_axis(call)
    is_pointwise = weight.shape[2] == 1 and call.get_argument(4, "padding", 0) in (0, (0,), [0])
    is_pointwise &= call.get_argument(3, "stride", 1) in (1, (1,), [1])
    return [axes[0], call.make_feature_axis(1), axes[2] if is_pointwise else None]


def _map_padding(call: TorchCall) -> ResultAxes:
    axes, padding = call.get_input_axes(), call.get_argument(1, "pad")
    for index in range(len(padding) // 2):
        if padding[2 * index] or padding[2 * index + 1]:
            axes[-1 - index] = None
    return axes


def _map_linear(call: TorchCall) -> ResultAxes:
    axes = call.get_input_axes()
    return [*axes[:-1], call.make_feature_axis(-1)] if len(axes) == len(call.shape) else ()


def _map_embedding(call: TorchCall) -> ResultAxes:
    return [*call.get_input_axes(), call.make_feature_axis(-1)]


def _map_layer_norm(call: TorchCall) -> ResultAxes:
    normalized_shape = call.get_argument(1, "normalized_shape")
    count = 1 if isinstance(normalized_shape, int) else len(normalized_shape)
    return [*call.get_input_axes()[:-count], *[None] * (count - 1), call.make_feature_axis(-1)]


def _map_batch_norm(call: TorchCall) -> ResultAxes:
    return () if call.get_argument(5, "training") else call.get_input_axes()


def _map_product(call: TorchCall) -> ResultAxes:
    """Map `left @ right`, with an optional term before them as in `addmm`."""
    if len(call.args) != len(call.operands):
        return ()
    *terms, left, right = map(call.get_axes, call.operands)
    if len(left) < 2 or len(right) < 2:
        return left[:-1] if len(right) == 1 else ()
    is_weight = isinstance(call.operands[-1], torch.nn.Parameter)
    columns = call.make_feature_axis(-1) if is_weight else right[-1]
    return broadcast_axes([[*left[:-1], None], [*right[:-2], None, columns], *terms], call.shape)


def _map_attention(call: TorchCall) -> ResultAxes:
    """Map attention and `cdist`, whose leading axes are batch axes."""
    operands = [[*axes[:-2], None, None] for axes in map(call.get_axes, call.operands)]
    return broadcast_axes(operands, call.shape)


def _map_einsum(call: TorchCall) -> ResultAxes:
    equation = call.args[0].replace(" ", "") if isinstance(call.args[0], str) else ""
    inputs, arrow, output = equation.partition("->")
    if not arrow or "." in equation:
        return ()
    operands = [
        [axes[labels.index(label)] if label in labels else None for label in output]
        for labels, axes in zip(inputs.split(","), map(call.get_axes, call.operands), strict=True)
    ]
    return broadcast_axes(operands, call.shape)


def _map_recurrent(call: TorchCall) -> ResultAxes:
    axes = call.get_input_axes()
    if len(axes) != 3:  # A packed sequence.
        return ()
    batch_first = call.get_argument(8, "batch_first")
    batch, features = axes[0 if batch_first else 1], call.make_feature_axis(-1)
    return (
        [batch, None, features]
        if batch_first and not call.result_index
        else [None, batch, features]
    )


def map_indexing(call: TorchCall) -> ResultAxes:
    """Map `tensor[key]`. Only `:` keeps an axis; a single index tensor contributes its own."""
    axes, key = call.get_input_axes(), call.args[1]
    items = key if isinstance(key, tuple) else (key,)
    counts, indices = [], []  # The axes that each item consumes; the positions of index tensors.
    for position, item in enumerate(items):
        if type(item) is slice or type(item) is int:
            counts.append(1)
        elif item is None or item is ...:
            counts.append(0)
        elif isinstance(item, Tensor):
            counts.append(item.ndim if item.dtype in (torch.bool, torch.uint8) else 1)
            indices += [position] if item.ndim else []
        else:
            return ()
    if indices and indices[-1] - indices[0] >= len(indices):  # Separated indices move to axis 0.
        return ()
    index_axes: list[ResultAxes] = [
        call.get_axes(items[i]) if items[i].dtype in (torch.int32, torch.int64) else [None]
        for i in indices
    ]
    skipped_count = len(axes) - sum(counts)
    result: list[Axis | None] = []
    for position, item in enumerate(items):
        count = skipped_count if item is ... else counts[position]
        consumed, axes = axes[:count], axes[count:]
        if item is ... or (type(item) is slice and item == _FULL_SLICE):
            result += consumed
        elif item is None or type(item) is slice:
            result.append(None)
        elif indices and position == indices[0]:
            stop = len(result) + max(map(len, index_axes))
            result += broadcast_axes(index_axes, call.shape[len(result) : stop])
    return result + axes


_ELEMENTWISE = """
    abs acos add addcdiv addcmul and asin atan atan2 bitwise_and bitwise_not bitwise_or ceil celu
    clamp clamp_max clamp_min clip copy cos cosh div divide elu eq erf exp exp2 expit expm1 fill
    floor floor_divide floordiv fmod ge gelu gt hardsigmoid hardswish hardtanh hypot invert isfinite
    isinf isnan le leaky_relu lerp log log10 log1p log2 logaddexp logical_and logical_not logical_or
    logit logsigmoid lt masked_fill maximum minimum mish mod mul multiply nan_to_num ne neg or pow
    reciprocal relu relu6 remainder round rsqrt rsub selu sigmoid sign silu sin sinh softplus
    softsign sqrt square sub subtract tan tanh threshold true_divide truediv trunc xlogy xor zero
"""
# Further tensor arguments give only a shape, dtype or device.
_CONVERSIONS = """
    bfloat16 bool broadcast_to clone contiguous cpu cuda detach double empty_like expand expand_as
    float full_like half int long ones_like rand_like randn_like requires_grad to type type_as
    zeros_like
"""
_RESHAPES = "flatten ravel reshape reshape_as squeeze unflatten unsqueeze view view_as"
_PERMUTATIONS = "moveaxis movedim permute swapaxes swapdims t transpose"
_POOLS = " ".join(
    f"{name}_pool{count}d"
    for name in ("adaptive_avg", "adaptive_max", "avg", "lp", "max")
    for count in (1, 2, 3)
)
_SAMPLEWISE = f"""
    {_POOLS} channel_shuffle grid_sample group_norm instance_norm interpolate local_response_norm
"""
# By the position and the default of the `dim` argument.
_ALONG_DIMS = {
    (1, None): """
        all amax amin any argmax argmin cummax cumprod cumsum flip gather index_add index_select
        log_softmax logsumexp mean median narrow prod scatter scatter_add scatter_reduce select
        softmax std sum var
    """,
    (1, 0): "cat concat concatenate unbind",
    (1, -1): "argsort glu sort",
    (2, None): "norm repeat_interleave roll take_along_dim",
    (2, 0): "chunk split split_with_sizes tensor_split",
    (2, 1): "normalize",
    (2, -1): "topk",
}
_TRANSPOSES = "conv_transpose1d conv_transpose2d conv_transpose3d"


def _find_variants(names: str) -> set[Any]:
    """Return the functions with `names`, their in-place forms and their operators."""
    patterns = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    variants = {pattern.format(name) for name in names.split() for pattern in patterns}
    return find_functions(" ".join(variants - {"__bool__", "__float__", "__int__", "__long__"}))


def _find_properties(names: str) -> set[Any]:
    return {getattr(Tensor, name).__get__ for name in names.split()}


def _map_pixel_shuffle(call: TorchCall) -> ResultAxes:
    return [*call.get_input_axes()[:-3], None, None, None]


# Functions whose result has only the values of the first operand, if any.
UNARY_FUNCTIONS = _find_variants(f"{_CONVERSIONS} {_RESHAPES}")
_FUNCTIONS_BY_RULE: dict[AxisRule, set[Any]] = {
    map_elementwise: _find_variants(_ELEMENTWISE),
    map_first_operand: _find_variants(f"{_CONVERSIONS} prelu") | _find_properties("data"),
    _map_reshape: _find_variants(_RESHAPES),
    _map_permutation: find_functions(_PERMUTATIONS) | _find_properties("T mT"),
    _map_repeat: find_functions("repeat tile"),
    _map_extremum: find_functions("max min"),
    _map_where: find_functions("where"),
    _map_stack: find_functions("stack"),
    _map_first_axis: {getattr(F, name) for name in _SAMPLEWISE.split()},
    _map_pixel_shuffle: find_functions("pixel_shuffle pixel_unshuffle"),
    _map_convolution: find_functions(f"conv1d conv2d conv3d {_TRANSPOSES}"),
    _map_padding: {F.pad},
    _map_linear: {F.linear},
    _map_embedding: {F.embedding, F.one_hot},
    _map_layer_norm: {F.layer_norm, F.rms_norm},
    _map_batch_norm: {F.batch_norm},
    _map_product: find_functions("addmm baddbmm bmm matmul mm __matmul__"),
    _map_attention: {F.scaled_dot_product_attention, torch.cdist},
    _map_einsum: {torch.einsum},
    _map_recurrent: find_functions("gru lstm rnn_relu rnn_tanh"),
    map_indexing: {Tensor.__getitem__},
} | {
    functools.partial(_map_along_dims, *argument): _find_variants(names)
    for argument, names in _ALONG_DIMS.items()
}
# Functions of which each result element depends only on the same element of each operand.
POINTWISE_FUNCTIONS = _FUNCTIONS_BY_RULE[map_elementwise] | _FUNCTIONS_BY_RULE[map_first_operand]
AXIS_RULES = {func: rule for rule, funcs in _FUNCTIONS_BY_RULE.items() for func in funcs}
