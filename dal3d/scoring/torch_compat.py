"""Every private torch name that dal3d uses.

An execution plan that raises falls back to a slower one, so a name that torch drops would only
slow scoring down. tests/scoring/test_torch_compat.py therefore tests each definition here.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

# The submodule under which `torch.compile` stores the original module.
COMPILED_MODULE_KEY = "_orig_mod"
# The `__torch_function__` of a tensor subclass that overrides only `__torch_dispatch__`.
DISABLED_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
# The operator that `reshape` calls after it has copied a non-contiguous tensor.
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
# The operator behind `Tensor.to` and `Tensor.float`.
TO_COPY = torch.ops.aten._to_copy.default


def _copy_without_dispatch(function: Any) -> Callable[..., Any]:
    """Return a copy of the torch Python `function` that no TorchFunctionMode intercepts."""
    namespace = function.__globals__ | {"has_torch_function": lambda _: False}
    copied = types.FunctionType(function.__code__, namespace, argdefs=function.__defaults__)
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied


# An active mode sees the calls that it makes, such as those of dropout.
run_multi_head_attention = _copy_without_dispatch(F.multi_head_attention_forward)


def get_version(tensor: Tensor) -> int:
    """Return the count of in-place writes to `tensor` and its views."""
    return tensor._version


def get_storage_id(tensor: Tensor) -> int:
    """Return an id that is equal for `tensor` and its views."""
    return int(tensor.untyped_storage()._cdata)


def make_storageless_tensor[T: Tensor](
    subclass: type[T], template: Tensor, device: torch.device, message: str
) -> T:
    """Return a `subclass` instance on `device` with the metadata of `template` and no data.

    Native code that takes its data pointer raises a RuntimeError, with `message` where torch
    supports one.
    """
    tensor: T = Tensor._make_wrapper_subclass(
        subclass,
        template.shape,
        strides=template.stride(),
        storage_offset=template.storage_offset(),
        dtype=template.dtype,
        device=device,
    )
    if hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        with torch._C.DisableTorchFunction():
            storage = Tensor.untyped_storage(tensor)
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)
    else:  # Older CPU-only builds. This guards all but the untyped const_data_ptr().
        torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


@functools.cache
def list_mutated_arguments(op: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that the operator `op` writes to."""
    return [
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def get_operator_argument(op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the argument `name` of the call `op(*args, **kwargs)`, or None if `op` has none."""
    for position, argument in enumerate(op._schema.arguments):
        if argument.name == name:
            return (
                args[position] if position < len(args) else kwargs.get(name, argument.default_value)
            )
    return None


@functools.cache
def has_batching_rule(op: Any) -> bool:
    """Return whether `torch.vmap` runs the operator `op` without its per-sample loop."""
    keys = ("FuncTorchBatched", "FuncTorchBatchedDecomposition")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def add_call_interceptor(module: nn.Module, interceptor: Callable[..., Any]) -> None:
    """Route each call of `module`, hooks included, to `interceptor(call, *args, **kwargs)`."""
    vars(module)["_call_impl"] = functools.partial(interceptor, module._call_impl)


def remove_call_interceptor(module: nn.Module) -> None:
    """Undo `add_call_interceptor` on `module`."""
    del vars(module)["_call_impl"]


def is_batch_norm(module: nn.Module) -> bool:
    """Return whether `module` is a BatchNorm of any dimension, or a SyncBatchNorm."""
    return isinstance(module, _BatchNorm)


def is_dropout(module: nn.Module) -> bool:
    """Return whether `module` is one of torch's dropout modules."""
    return isinstance(module, _DropoutNd)


def is_compiler_loaded() -> bool:
    """Return whether anything can have been compiled, without the slow import of the compiler."""
    return "torch._dynamo" in sys.modules


def get_uncompiled_module(module: nn.Module) -> nn.Module | None:
    """Return the module that `torch.compile` wrapped in `module`, or None if it is no wrapper."""
    return module._modules.get(COMPILED_MODULE_KEY)


def find_compile_decorator(model: nn.Module) -> Callable[[Any], Any] | None:
    """Return `torch.compile` with the options of `model` or its first compiled module, if any."""
    if not is_compiler_loaded():
        return None
    from torch._dynamo.eval_frame import OptimizeContext

    for module in model.modules():
        for function in (module._compiled_call_impl, module.forward):
            if get_uncompiled_callable(function) is not None:
                context = inspect.getclosurevars(function).nonlocals.get("self")  # type: ignore[arg-type]
                if isinstance(context, OptimizeContext):
                    return context
    return None


def enable_freezing() -> AbstractContextManager[Any]:
    """Return a context in which the compiler treats weights as constants, to fold and pack them."""
    from torch._inductor import config

    context: AbstractContextManager[Any] = config.patch(freezing=True)
    return context


def trace_operators(function: Callable[..., Any], inputs: Sequence[Tensor]) -> nn.Module:
    """Return the graph of `function(*inputs)`, without running it. Raise if a shape is dynamic."""
    from torch.fx.experimental.proxy_tensor import make_fx

    trace = make_fx(
        lambda tensors: function(*tensors), tracing_mode="fake", _allow_non_fake_inputs=True
    )
    return trace(list(inputs))


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether `module` has a forward hook or pre-hook, or a global one exists."""
    scope = torch.nn.modules.module
    hooks = module._forward_hooks, module._forward_pre_hooks
    return any(hooks) or bool(scope._global_forward_hooks or scope._global_forward_pre_hooks)


def get_sampler(loader: object) -> Any:
    """Return the sampler of `loader`, a DataLoader or its iterator; None for other objects."""
    return getattr(loader, "sampler", getattr(loader, "_index_sampler", None))


def has_cpu_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions."""
    return torch.cpu._is_avx512_bf16_supported()


def get_uncompiled_callable(function: object) -> Any:
    """Return what `torch.compile` wrapped in `function`; None if `function` is no such wrapper."""
    return getattr(function, "_torchdynamo_orig_callable", None)
