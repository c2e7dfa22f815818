"""Sparse depth and intensity crops of a scan, one per box of a camera image."""

from collections.abc import Sequence
from typing import overload

from torch import Tensor

from dal3d.ops import _native
from dal3d.ops._internal.boxes import as_reals, concatenate_tables, pack_row_ranges
from dal3d.ops._internal.checks import TensorLike, as_count
from dal3d.ops._internal.memory import allocate_checked, upload
from dal3d.ops._internal.scans import Scans, as_scans, is_batch, pack_scans

MAX_CROP_SIZE = 4096

type PerScanTables = TensorLike | Sequence[TensorLike]


@overload
def frustum_crop(
    points: TensorLike, projection: TensorLike, boxes: TensorLike, size: int = ...
) -> Tensor: ...
@overload
def frustum_crop(
    points: Sequence[TensorLike], projection: PerScanTables, boxes: PerScanTables, size: int = ...
) -> list[Tensor]: ...
def frustum_crop(
    points: Scans, projection: PerScanTables, boxes: PerScanTables, size: int = 100
) -> Tensor | list[Tensor]:
    """Crop a scan by image boxes. Returns float32 [K, 2, size, size], or a list for a batch.

    The channels are the ground-plane distance and the intensity of each cell's nearest point, or 0.

    points: [N, 3 or more], or a list of scans.
    projection: the [3, 4] LiDAR-to-image matrix; for a batch, shared or one per scan.
    boxes: [K, 4] as (left, top, right, bottom) in pixels; for a batch, one table per scan.
    size: the number of cells along each side of a crop.
    """
    scans = as_scans(points)
    scan_count, device = len(scans) if is_batch(points) else None, scans[0].device
    size = as_count("size", size, MAX_CROP_SIZE)
    matrix_count = None if getattr(projection, "ndim", None) == 2 else scan_count
    matrices, _ = concatenate_tables("projection", projection, matrix_count, _as_matrix, 4)
    rows, counts = concatenate_tables("boxes", boxes, scan_count, _as_image_boxes, 4)
    matrices = upload(matrices.float(), device).contiguous()
    crops = _crop(scans, matrices, upload(rows.float(), device).contiguous(), counts, size)
    return crops if scan_count is None else list(crops.split_with_sizes(counts))


def _as_matrix(name: str, value: TensorLike) -> Tensor:
    matrix = as_reals(name, value)
    if matrix.shape != (3, 4):
        raise ValueError(
            f"{name} must be a [3, 4] map from the LiDAR to the image, such as a calibration's "
            f"lidar_to_image, got {list(matrix.shape)}"
        )
    return matrix


def _as_image_boxes(name: str, value: TensorLike) -> Tensor:
    boxes = as_reals(name, value)
    if boxes.dim() != 2 or boxes.shape[1] != 4:
        raise ValueError(
            f"{name} must be [K, 4] (left, top, right, bottom, in pixels), got {list(boxes.shape)}"
        )
    return boxes


def _allocate_outputs(
    scans: list[Tensor], matrices: Tensor, boxes: Tensor, counts: list[int], size: int
) -> Tensor:
    hint = "pass fewer boxes at a time, or a smaller size"
    return allocate_checked("crops", (boxes.shape[0], 2, size, size), boxes.device, hint)


@_native.register_operator("frustum", _allocate_outputs)
def _crop(
    scans: list[Tensor], matrices: Tensor, boxes: Tensor, counts: list[int], size: int
) -> Tensor:
    crops, device = _allocate_outputs(scans, matrices, boxes, counts, size), boxes.device
    tables = matrices, 12 if matrices.shape[0] > 3 else 0, boxes, pack_row_ranges(counts, device)
    _native.launch("frustum", device, pack_scans(scans), *tables, size, crops)
    return crops
