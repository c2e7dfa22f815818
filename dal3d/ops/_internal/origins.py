"""Translation of float64 world coordinates, such as UTM, to a local origin that suits float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dal3d.ops._internal.checks import TensorLike, as_tensor
from dal3d.ops._internal.scans import Scans, is_batch

MAX_LOCAL_COORDINATE = 4096.0  # metres; up to here, float32 resolves half a millimetre
_BOX_ORIGIN_STEP = 1024  # metres; so a scan in its sensor's frame is not translated

type Origin = list[float] | None  # None if the points need no translation


def compute_bounds_origin(points: Scans, bounds: Sequence[float], step: Sequence[float]) -> Origin:
    if not any(map(is_float64, get_original_scans(points))):
        return None
    return _snap_origin([(bounds[i] + bounds[i + 3]) / 2 for i in range(3)], step)


def compute_scan_origin(scan: TensorLike, step: Sequence[float]) -> Origin:
    if not is_float64(scan) or len(scan) == 0:
        return None
    sample = as_tensor("points", scan)[:: len(scan) // 1024 + 1, :3]
    median = sample.where(sample.isfinite(), torch.nan).nanmedian(0).values
    return _snap_origin(median.tolist(), step)


def translate_points(points: Tensor, origin: Origin | Tensor, sign: int) -> Tensor:
    """Return `points` [..., 3 or more] plus `sign` * `origin`, in float64."""
    if origin is None:
        return points
    shift = torch.as_tensor(origin, dtype=torch.float64, device=points.device)
    return points + sign * torch.nn.functional.pad(shift, (0, points.shape[-1] - 3))


def localise_points(points: TensorLike, origin: Origin | Tensor) -> Tensor:
    """Return `points` relative to `origin`, as a contiguous float32 tensor."""
    return translate_points(as_tensor("points", points), origin, -1).float().contiguous()


def localise_scans(
    points: Scans, bounds: Sequence[float], origin: Sequence[float]
) -> tuple[list[Tensor], list[float]]:
    """Return `points` as float32 scans, and `bounds`, both relative to `origin`."""
    scans = [localise_points(scan, list(origin)) for scan in get_original_scans(points)]
    return scans, [bound - origin[i % 3] for i, bound in enumerate(bounds)]


def localise_with_boxes(scan: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return x, y, z of `scan` in float32 and `boxes` in float64, relative to the boxes' median.

    No grid constrains this origin, so it stays on the device and needs no synchronisation.
    """
    boxes = boxes.to(scan.device, torch.float64, copy=True)
    has_volume = (boxes[:, 3:6] > 0).all(1, keepdim=True)
    median = boxes[:, :3].where(has_volume, torch.nan).nanquantile(0.5, 0, interpolation="lower")
    origin = (median.nan_to_num(0, 0, 0) / _BOX_ORIGIN_STEP).round() * _BOX_ORIGIN_STEP
    boxes[:, :3] -= origin
    return localise_points(scan[:, :3], origin), boxes


def get_original_scans(points: Scans) -> Sequence[TensorLike]:
    """Return `points`, already validated by `as_scans`, as a batch in its original dtypes."""
    return points if is_batch(points) else [points]  # type: ignore[return-value, list-item]


def is_float64(scan: TensorLike) -> bool:
    return scan.dtype.itemsize == 8  # a validated scan has a floating-point dtype


def _snap_origin(centre: Sequence[float], step: Sequence[float]) -> Origin:
    """Round a distant `centre` to a multiple of `step`, which preserves the cell boundaries."""
    origin = [
        round(c / s) * s if MAX_LOCAL_COORDINATE < abs(c) < 1e30 else 0.0
        for c, s in zip(centre, step, strict=True)
    ]
    return origin if any(origin) else None
