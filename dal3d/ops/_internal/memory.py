"""Allocation of large results, and asynchronous upload of small tables."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from dal3d.ops import _native

_CGROUP_LIST = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def allocate_checked(name: str, shape: Sequence[int], device: torch.device, hint: str) -> Tensor:
    """Allocate a float32 tensor of `shape`, after `validate_size`."""
    validate_size(name, shape, device, hint)
    return _native.allocate(shape, torch.float32, device)


def validate_size(name: str, shape: Sequence[int], device: torch.device, hint: str) -> None:
    """Raise with `hint` if 4-byte elements of `shape` exceed the memory of `device`.

    Linux would overcommit the allocation, and then kill the process.
    """
    size = 4 * math.prod(shape)
    if size > 2**28 and size > (memory := _get_total_memory(device)):
        raise ValueError(
            f"{name} of shape {list(shape)} would take {size / 2**30:,.1f} GiB, but {device} has "
            f"{memory / 2**30:,.1f} GiB; {hint}"
        )


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device` without synchronising with the GPU."""
    if device.type != "cuda" or tensor.device.type != "cpu" or torch.compiler.is_compiling():
        return tensor.to(device)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "this call copies from the CPU, which a CUDA graph cannot replay; pass single scans "
            "and arguments that are on the GPU, or make the call outside the graph"
        )
    # The driver reads pageable memory before the call returns, but pinned memory later.
    return tensor.to(device, non_blocking=not tensor.is_pinned())


def _get_total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_read_cgroup_limits()])


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits, as from Docker or Slurm, of this process's cgroup and ancestors."""
    lines = _CGROUP_LIST.read_text("utf-8").splitlines() if _CGROUP_LIST.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        filename = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1 or v2
        group_path = Path(group.lstrip("/"))
        for directory in (group_path, *group_path.parents):
            # A container sees only its own group, and an unlimited group contains "max".
            with contextlib.suppress(OSError, ValueError):
                yield int((_CGROUP_ROOT / controllers / directory / filename).read_bytes())
