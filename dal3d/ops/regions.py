"""Grouping of cells into regions, and reduction of their scores, classes and features."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dal3d.common.config import validate_choice
from dal3d.ops import _native
from dal3d.ops._internal.checks import (
    DTYPES,
    TensorLike,
    as_count,
    as_floats,
    as_mask,
    as_number,
    as_tensor,
)
from dal3d.ops._internal.grids import MAX_LENGTH, MIN_LENGTH
from dal3d.ops._internal.memory import upload, validate_size
from dal3d.ops.cells import AGGREGATES, MAX_CLASSES, ClassWeights, as_class_weights

MAX_CELLS = 2**31 - 1  # per call: offsets are int32
_MAX_GRID_COLUMN = 2**21  # kMaxColumn in csrc/region_grid/contract.h
_MAX_SLOTS_PER_CELL = 32  # a sparser grid is slower than sorting


@dataclass(frozen=True)
class RegionIndex:
    """The M occupied regions of a batch, sorted by frame and then by `cell`.

    index: int32 [B, *cells] or [R]: each cell's row in `frame` and `cell`, or -1.
    frame: int64 [M]: each region's frame in the batch.
    cell: int32 [M, 2], floor((x, y) / size); or [M, 1], the user-defined region.
    """

    index: Tensor
    frame: Tensor
    cell: Tensor


@dataclass(frozen=True)
class RegionSums:
    """The totals of M regions. A field is None if its input was, and 0 for an empty region.

    counts: int32 [M]: the number of cells.
    scores: float32 [M]: the aggregated scores.
    histogram: int32 [M, C]: the number of cells of each class.
    features: float32 [M, K]: the sum of the cells' features.
    """

    counts: Tensor
    scores: Tensor | None
    histogram: Tensor | None
    features: Tensor | None


def find_regions(
    points: TensorLike,
    size: float | None,
    *,
    mask: TensorLike | None = None,
    frame_index: TensorLike | None = None,
) -> RegionIndex:
    """Group each frame's cells into ground-plane columns, or into user-defined regions.

    Synchronises with the GPU, since the region count determines the size of the outputs.

    points: each cell's x and y, [B, *cells, 2 or more] or [R, 2 or more], rounded to float32. With
        `size=None`, each cell's integer region, [B, *cells] or [R]; a negative one means none.
    size: the side of a column. A point whose column is not finite or exceeds int32 is in none.
    mask: boolean [B, *cells] or [R]. Cells where it is false are in no region.
    frame_index: integer [R], the frame of each row; by default all rows are one frame.
    """
    if size is None:
        tensor = _as_integers("points", points)
        shape = tensor.shape
    else:
        size, tensor = _as_size(size), as_floats("points", points)
        if tensor.dim() < 2 or tensor.shape[-1] < 2:
            raise ValueError(
                f"points must be [B, *cells, 2 or more] or [R, 2 or more], got {list(tensor.shape)}"
            )
        shape, tensor = tensor.shape[:-1], tensor[..., :2].float()
    _validate_cell_shape("points", shape)
    frames = None
    if frame_index is not None:
        frames = upload(_as_integers("frame_index", frame_index), tensor.device)
        if frames.dim() != 1 or frames.shape != shape:
            raise ValueError(
                f"frame_index must be [R] for points of R rows, got {list(frames.shape)} for cells "
                f"of shape {list(shape)}"
            )
    return RegionIndex(*_find_regions(tensor, size, as_mask(mask, shape, tensor.device), frames))


def reduce_regions(
    index: TensorLike,
    region_count: int,
    scores: TensorLike | None = None,
    classes: TensorLike | None = None,
    class_count: int = 0,
    features: TensorLike | None = None,
    *,
    aggregate: str = "sum",
    class_weights: ClassWeights | None = None,
) -> RegionSums:
    """Reduce the cells of each region. A region's results depend only on its own cells.

    index: integer [B, *cells] or [R]: each cell's region; outside [0, `region_count`) means none.
    scores: float, of the shape of `index`.
    classes: integer, of the shape of `index`; one outside [0, `class_count`) is not counted.
    features: [B, K, *cells] in any memory format, or [R, K].
    aggregate, class_weights: how `scores` are reduced, as for `Cells.aggregate`.
    """
    validate_choice("aggregate", aggregate, AGGREGATES)
    regions = _as_int32(_as_integers("index", index))
    _validate_cell_shape("index", regions.shape)
    region_count = as_count("region_count", region_count, MAX_CELLS - 1, minimum=0)
    weights = None
    if scores is not None:
        scores = _match_index("scores", as_floats("scores", scores), regions).float().contiguous()
    if classes is not None:
        classes = _as_int32(_match_index("classes", _as_integers("classes", classes), regions))
        class_count = as_count("class_count", class_count, MAX_CLASSES)
        if class_weights is not None:
            weights = upload(as_class_weights(class_weights, class_count), regions.device)
    elif aggregate == "class_mean" or class_weights is not None:
        raise ValueError("aggregate='class_mean' and class_weights need classes and class_count")
    if features is not None:
        features = _match_index("features", as_floats("features", features), regions, True)
    counts, values, histogram, feature_sums = _reduce_regions(
        regions,
        region_count,
        scores,
        classes,
        0 if classes is None else class_count,
        features,
        AGGREGATES.index(aggregate),
        weights,
    )
    return RegionSums(
        counts,
        None if scores is None else values,
        None if classes is None else histogram,
        None if features is None else feature_sums,
    )


def _as_size(size: float) -> float:
    if not MIN_LENGTH <= (length := as_number("size", size)) <= MAX_LENGTH:
        raise ValueError(f"size must be from {MIN_LENGTH} to {MAX_LENGTH}, got {size!r}")
    return length


def _as_integers(name: str, value: TensorLike) -> Tensor:
    tensor = as_tensor(name, value)
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must contain integers, got {tensor.dtype}")
    return tensor if tensor.dtype == torch.int32 else tensor.long()


def _as_int32(tensor: Tensor) -> Tensor:
    """Convert `tensor` by saturation, so that an out-of-range value cannot wrap into range."""
    return (
        tensor if tensor.dtype == torch.int32 else tensor.clamp(-1, MAX_CELLS).int()
    ).contiguous()


def _validate_cell_shape(name: str, shape: torch.Size) -> None:
    if not shape or math.prod(shape) > MAX_CELLS:
        raise ValueError(
            f"{name} must have cells of shape [B, *cells] or [R], up to {MAX_CELLS:,} in total, "
            f"got {list(shape)}"
        )


def _match_index(name: str, tensor: Tensor, index: Tensor, has_channels: bool = False) -> Tensor:
    """Return `tensor` if it has the cells and device of `index`, or raise."""
    shape = (tensor.shape[:1] + tensor.shape[2:]) if has_channels else tensor.shape
    if shape != index.shape or tensor.device != index.device or tensor.dim() < 1 + has_channels:
        expected = [index.shape[0], *["K"] * has_channels, *index.shape[1:]]
        raise ValueError(
            f"{name} must be [{', '.join(map(str, expected))}] on {index.device} to match index, "
            f"got {list(tensor.shape)} on {tensor.device}"
        )
    return tensor


def _get_frame_shape(shape: torch.Size) -> tuple[int, int]:
    """Return the frame count and cells per frame of `shape`, [B, *cells] or [R]."""
    return (1, shape[0]) if len(shape) == 1 else (shape[0], math.prod(shape[1:]))


def _make_fake_regions(
    points: Tensor, size: float | None, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    region_count = torch.library.get_ctx().new_dynamic_size()
    return (
        points.new_empty(points.shape if size is None else points.shape[:-1], dtype=torch.int32),
        points.new_empty((region_count,), dtype=torch.int64),
        points.new_empty((region_count, 1 if size is None else 2), dtype=torch.int32),
    )


@_native.register_operator("find_regions", _make_fake_regions)
def _find_regions(
    points: Tensor, size: float | None, mask: Tensor | None, frames: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    shape = points.shape if size is None else points.shape[:-1]
    frame_count, cell_count = _get_frame_shape(shape)
    points = points.reshape(frame_count, cell_count, 1 if size is None else 2)
    if mask is not None:
        mask = mask.view(frame_count, cell_count)
    if frames is not None:
        frame_count = _get_maximum("frame_index", frames, 0) + 1
    if size is None:
        _get_maximum("points (each cell's region)", points, -math.inf)
        mask = points[..., 0] >= 0 if mask is None else mask & (points[..., 0] >= 0)
        grid_points = torch.cat([points.float(), points.new_zeros(points.shape).float()], 2)
    else:
        grid_points = points
    regions = _index_by_grid(grid_points, size or 1.0, mask, frames, frame_count)
    index, frame, cell = regions or _index_by_sorting(points, size, mask, frames)
    return index.view(shape), frame, cell[:, : points.shape[2]].int().contiguous()


def _get_maximum(name: str, values: Tensor, lower_limit: float) -> int:
    """Return the maximum of `values`, or raise unless they are from `lower_limit` to MAX_CELLS."""
    minimum, maximum = torch.stack(values.aminmax()).tolist() if values.numel() else (0, 0)
    if minimum < lower_limit or maximum > MAX_CELLS:
        raise ValueError(
            f"{name} must be from 0 to {MAX_CELLS:,}, got values from {minimum} to {maximum}"
        )
    return int(maximum)


def _index_by_grid(
    points: Tensor, size: float, mask: Tensor | None, frames: Tensor | None, frame_count: int
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Index `points` [B, N, 2] in a dense grid, or return None if the grid would be too sparse."""
    device, shape = points.device, points.shape[:2]
    fields = points, *shape, *points.stride(), mask, size
    bounds = _native.allocate((4,), torch.int32, device)
    _native.launch("grid_bounds", device, fields, bounds)
    left, top, negated_right, negated_bottom = edges = bounds.tolist()
    width, height = 1 - negated_right - left, 1 - negated_bottom - top
    slot_count = 1 + frame_count * width * height
    max_slot_count = min(_MAX_SLOTS_PER_CELL * shape.numel() + 2**16, MAX_CELLS)
    if max(map(abs, edges)) >= _MAX_GRID_COLUMN or slot_count > max_slot_count:
        return None
    slots = _native.allocate((shape.numel(),), torch.int32, device)
    occupied = torch.zeros(slot_count, dtype=torch.bool, device=device)
    frames = None if frames is None else frames.int().contiguous()
    _native.launch("grid_slots", device, fields, frames, left, top, width, height, slots, occupied)
    keys = occupied[1:].nonzero()[:, 0]
    rows = _native.allocate((slot_count,), torch.int32, device)
    rows[:1] = -1
    rows[1:][keys] = torch.arange(len(keys), dtype=torch.int32, device=device)
    cell = torch.stack([keys // height % width + left, keys % height + top], 1)
    return rows.index_select(0, slots), keys // (width * height), cell


def _index_by_sorting(
    points: Tensor, size: float | None, mask: Tensor | None, frames: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Index `points` [B, N, 1 or 2] at any extent, such as with a distant outlier."""
    if size is not None:
        # On a GPU, torch would multiply by the reciprocal of a Python number.
        points = (points / points.new_full((1,), size)).floor()
        is_valid = (points.abs() < 2**31).all(2)
        mask = is_valid if mask is None else mask & is_valid
    assert mask is not None
    frame, cell_index = mask.nonzero().unbind(1)
    cell = points[frame, cell_index].long()
    frame = frame if frames is None else frames[cell_index].long()
    ranks = frame
    for coordinate in cell.unbind(1):
        keys, ranks = (ranks * 2**32 + (coordinate + 2**31)).unique(return_inverse=True)
    members = keys.scatter(0, ranks, torch.arange(len(ranks), device=ranks.device))
    index = torch.full(mask.shape, -1, dtype=torch.int32, device=mask.device)
    return index.masked_scatter_(mask, ranks.int()), frame[members], cell[members]


def _allocate_sums(
    index: Tensor,
    region_count: int,
    scores: Tensor | None,
    classes: Tensor | None,
    class_count: int,
    features: Tensor | None,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    device, channel_count = index.device, 0 if features is None else features.shape[1]
    return (
        _native.allocate((region_count,), torch.int32, device),
        _native.allocate((0 if scores is None else region_count,), torch.float32, device),
        _native.allocate((region_count, class_count), torch.int32, device),
        _native.allocate((region_count, channel_count), torch.float32, device),
    )


@_native.register_operator("reduce_regions", _allocate_sums)
def _reduce_regions(
    index: Tensor,
    region_count: int,
    scores: Tensor | None,
    classes: Tensor | None,
    class_count: int,
    features: Tensor | None,
    reduction: int,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    channel_count = 0 if features is None else features.shape[1]
    shape = region_count, 6 + class_count + channel_count  # with the count, score and scratch
    validate_size("region sums", shape, index.device, "pass fewer regions or classes")
    outputs = _allocate_sums(index, region_count, scores, classes, class_count, features)
    if index.numel() == 0:
        for output in outputs:
            output.zero_()
        return outputs
    frame_count, cell_count = _get_frame_shape(index.shape)
    feature_fields: tuple[object, ...] = None, 0, 0, 0, 0, 0
    if features is not None and channel_count:
        features = features.T if index.dim() == 1 else features
        features = features.reshape(frame_count, channel_count, cell_count)
        if 1 not in features.stride()[1:]:
            features = features.clone(memory_format=torch.contiguous_format)
        feature_fields = features, DTYPES[features.dtype], channel_count, *features.stride()
    inputs = index, scores, classes, weights, feature_fields
    sizes = frame_count, cell_count, region_count, class_count
    _native.launch("region_reduction", index.device, *inputs, *sizes, reduction, *outputs)
    return outputs
