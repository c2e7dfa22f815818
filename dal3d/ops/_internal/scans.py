"""Validation of scans, and their packing into the Scans struct of csrc/common/scans.h."""

import array
from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from dal3d.ops._internal.checks import TensorLike, as_floats
from dal3d.ops._internal.memory import upload

MAX_POINTS = 2**31 - 1  # per scan: indices are int32

type Scans = TensorLike | Sequence[TensorLike]


def is_batch(points: Scans) -> bool:
    return isinstance(points, (list, tuple))


def as_scan(points: TensorLike, name: str = "points") -> Tensor:
    """Convert `points` to a contiguous float32 [N, 3 or more] tensor."""
    scan = as_floats(name, points)
    shape = scan.shape
    # No point has 256 fields, so 3 to 6 rows of that length are a transposed scan.
    transposed = len(shape) == 2 and 3 <= shape[0] <= 6 and shape[1] > 256
    if len(shape) != 2 or shape[1] < 3 or transposed:
        hint = "; did you mean points.T?" if transposed else ""
        if len(shape) == 3:
            hint = "; pass a batch as a list of scans"
        raise ValueError(f"{name} must be [N, 3 or more], got {list(shape)}{hint}")
    if shape[0] > MAX_POINTS:
        raise ValueError(f"{name} may have up to {MAX_POINTS:,} points, got {shape[0]:,}")
    return scan.float().contiguous()


def as_scans(points: Scans) -> list[Tensor]:
    if not isinstance(points, Sequence) or not is_batch(points):
        return [as_scan(points)]  # type: ignore[arg-type]
    if not points:
        raise ValueError("points is an empty list; a batch needs at least one scan")
    scans = [
        scan if _is_packable(scan) else as_scan(scan, f"points[{i}]")
        for i, scan in enumerate(points)
    ]
    devices = {scan.device for scan in scans}
    if len(devices) > 1:
        raise ValueError(f"all scans must be on one device, got {sorted(map(str, devices))}")
    return scans


def _is_packable(scan: TensorLike) -> TypeGuard[Tensor]:
    """Return whether `as_scan` would return `scan` itself, in a third of its time.

    On a GPU, validating a batch of scans can take longer than the kernels.
    """
    return (
        not torch.compiler.is_compiling()
        and type(scan) is Tensor
        and scan.dtype == torch.float32
        and scan.layout == torch.strided
        and not (scan.is_nested or scan.is_meta or scan.requires_grad or scan.is_neg())
        and len(shape := scan.shape) == 2
        and 6 < shape[0] <= MAX_POINTS
        and shape[1] >= 3
        and scan.is_contiguous()
    )


def count_points(scans: Sequence[Tensor]) -> int:
    return sum(scan.shape[0] for scan in scans)


def pack_scans(scans: Sequence[Tensor]) -> tuple[object, ...]:
    """Pack `scans` by address. The caller must keep them alive until the kernel is launched."""
    if len(scans) == 1:
        count, width = scans[0].shape
        return None, (scans[0], count, width, 0), 1, count, count
    rows, point_count = array.array("q"), 0
    for scan in scans:
        count, width = scan.shape
        rows.extend((scan.data_ptr(), count, width, point_count))
        point_count += count
    table = upload(torch.frombuffer(rows, dtype=torch.int64), scans[0].device)
    return table, (None, 0, 0, 0), len(scans), point_count, max(rows[1::4])


def split_points(scans: Sequence[Tensor], per_point: Tensor) -> list[Tensor]:
    return list(per_point.split_with_sizes([scan.shape[0] for scan in scans]))
