"""Validation and conversion of arguments. The kernels themselves validate nothing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dal3d.ops._internal.memory import upload

type TensorLike = Tensor | NDArray[Any]

# In the order of Dtype in csrc/common/dtype.h.
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def as_tensor(name: str, value: TensorLike) -> Tensor:
    """Convert `value` to a dense, detached tensor, sharing its memory where possible."""
    if isinstance(value, Tensor):
        if value.is_nested or value.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
        if value.is_complex():
            raise TypeError(f"{name} must contain real numbers, got {value.dtype}")
        if value.is_meta:
            raise ValueError(f"{name} must be on the CPU or a CUDA device, got meta")
        # A view such as `.conj().imag` negates lazily, so its memory has the wrong sign.
        return (value.detach() if value.requires_grad else value).resolve_neg()
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{name} must be a tensor or a NumPy array, got {type(value).__name__}")
    if value.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must have a boolean, integer or float dtype, got dtype {value.dtype}"
        )
    # torch shares only memory that is writeable, aligned, native-endian and forward-strided.
    if value.flags.behaved and value.dtype.isnative and min(value.strides, default=0) >= 0:
        return torch.from_numpy(value)
    return torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))


def as_floats(name: str, value: TensorLike) -> Tensor:
    """Convert `value` to a tensor with a dtype in DTYPES; float64 becomes float32."""
    tensor = as_tensor(name, value)
    if tensor.dtype in DTYPES:
        return tensor
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must contain floating-point numbers, got {tensor.dtype}")
    return tensor.float()


def as_mask(mask: TensorLike | None, shape: Sequence[int], device: torch.device) -> Tensor | None:
    if mask is None:
        return None
    tensor = as_tensor("mask", mask)
    if tensor.dtype != torch.bool:
        raise TypeError(f"mask must be boolean, got {tensor.dtype}; did you mean mask != 0?")
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(
            f"mask must have one entry for each cell, {list(shape)}, got {list(tensor.shape)}"
        )
    return upload(tensor, device).contiguous()


def is_integer(value: object) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def as_numbers(value: Any) -> list[float]:
    """Convert a scalar or 1-D `value` to floats, or return [] if it is neither.

    True is rejected, because as a size it would silently mean 1 m.
    """
    try:
        if not isinstance(value, (tuple, list)):
            unwrapped = value.tolist() if hasattr(value, "tolist") else value
            value = unwrapped if isinstance(unwrapped, list) else [unwrapped]
        return [] if any(x is True for x in value) else [float(x + 0) for x in value]
    except (TypeError, OverflowError, RuntimeError):
        return []


def as_number(name: str, value: float) -> float:
    numbers = as_numbers(value)
    if len(numbers) != 1 or not -math.inf < numbers[0] < math.inf:
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    return numbers[0]


def as_count(name: str, value: int, maximum: int, minimum: int = 1) -> int:
    """Convert `value` in [`minimum`, `maximum`] to a Python int, which cannot overflow."""
    if not is_integer(value) or not minimum <= value <= maximum:
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum:,}, got {value!r}")
    return int(value)


def pack_outputs(outputs: Tensor, merge_frames: bool) -> tuple[object, ...]:
    """Pack `outputs` [T, B, C, *cells] as the Outputs struct, copying only if necessary.

    With `merge_frames`, frames that are adjacent in memory become one frame, so that small frames
    still fill vectors and warps.
    """
    pass_count, frame_count, class_count, *cell_shape = outputs.shape
    cell_count = math.prod(cell_shape)
    if len(cell_shape) != 1:
        outputs = outputs.reshape(pass_count, frame_count, class_count, cell_count)
    pass_stride, frame_stride, class_stride, cell_stride = outputs.stride()
    if cell_count == 1:
        frame_count, cell_count, cell_stride = 1, frame_count, frame_stride
    elif merge_frames and frame_stride == cell_count * cell_stride:
        frame_count, cell_count = 1, frame_count * cell_count
    sizes = pass_count, frame_count, class_count, cell_count
    strides = pass_stride, frame_stride, class_stride if class_count > 1 else 1, cell_stride
    return outputs, DTYPES[outputs.dtype], *sizes, *strides
