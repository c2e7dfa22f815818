"""The only module that calls the compiled extension."""

import functools
import os
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch  # before the extension, so that both share torch's OpenMP runtime
from torch import Tensor

import dal3d

try:
    import dal3d._core as core
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "dal3d's extension is not built for this Python; run `pip install .` in the checkout"
    ) from error

ISA_NAME, ISA = core.instruction_sets()[0]


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate uninitialised memory of `shape`. Tests patch this to poison it and add guards."""
    return torch.empty(shape, dtype=dtype, device=device)


def get_thread_count() -> int:
    return torch.get_num_threads() if os.getpid() == dal3d._IMPORTING_PROCESS else 1


def launch(name: str, device: torch.device, *fields: object) -> None:
    """Run kernel `name` on `device`, with `fields` in the order of csrc/<name>/contract.h."""

    def allocate_scratch(size: int) -> Tensor:
        return allocate((size,), torch.uint8, device)

    if device.type == "cpu":
        core.run_cpu(name, fields, ISA, get_thread_count(), allocate_scratch)
    elif device.type != "cuda":
        raise ValueError(f"tensors must be on the CPU or a CUDA device, got {device}; use .cpu()")
    elif core.cuda_build is None:
        raise RuntimeError(
            f"got a tensor on {device}, but dal3d was built without CUDA; put nvcc on PATH and "
            "run `DAL3D_CUDA=ON pip install .` again, or move the tensor to the CPU"
        )
    else:
        stream = torch.cuda.current_stream(device).cuda_stream
        # torch's guard restores the previous GPU without creating a context on it.
        with torch.cuda.device(device.index):
            core.run_gpu(name, fields, device.index, stream, allocate_scratch)


def register_operator[**P, R](
    name: str, fake: Callable[..., Any], mutates: Sequence[str] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function as torch.ops.dal3d.<name>, so that torch.compile can trace through it.

    `fake` takes the same arguments and allocates the results. Eager calls bypass the dispatcher,
    which costs more than a small kernel.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        function.__annotations__ = {
            k: _to_legacy_annotation(v) for k, v in function.__annotations__.items()
        }
        registered = torch.library.custom_op(f"dal3d::{name}", function, mutates_args=mutates)
        registered.register_fake(fake)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            target: Callable[P, R] = registered if torch.compiler.is_compiling() else function
            return target(*args, **kwargs)

        return call

    return register


def _to_legacy_annotation(annotation: Any) -> Any:
    """Convert `annotation` for torch 2.6, which accepts `List[int]` but not `list[int]`."""
    legacy_origins: dict[Any, Any] = {list: typing.List, types.UnionType: typing.Union}  # noqa: UP006
    if (origin := typing.get_origin(annotation)) not in legacy_origins:
        return annotation
    return legacy_origins[origin][tuple(map(_to_legacy_annotation, typing.get_args(annotation)))]


def get_build_info() -> dict[str, str]:
    """Return the instruction set, thread count, CUDA build and GPUs that the kernels use."""
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    return {
        "instruction set": ISA_NAME,
        "threads": str(get_thread_count()),
        "CUDA build": core.cuda_build or "none (CPU only)",
        "GPU": ", ".join(gpus) or "none",
    }
