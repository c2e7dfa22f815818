"""Reduce a batch's cell scores to one row of results for each region."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dal3d import ops
from dal3d.scoring.acquisition.cell_classes import call_aggregate
from dal3d.scoring.acquisition.registry import TensorFunction
from dal3d.scoring.model.cell_layout import CellLayout
from dal3d.scoring.model.prediction import Prediction, make_frame_indices
from dal3d.scoring.model.pytree import describe_tree

# In float16, the embeddings of ten million regions take 320 MB.
EMBEDDING_SIZE = 16


class RegionReducer:
    """Groups one batch's valid cells by the `points` or `regions` of its `prediction`.

    Args:
        prediction: The first pass.
        layout: The arrangement of its cells.
        size: The side of a column in metres; None for `prediction.regions`.
        predicted: [frame_count, N]; its labels are the predicted classes, or -1 if not valid.
    """

    def __init__(
        self, prediction: Prediction, layout: CellLayout, size: float | None, predicted: ops.Cells
    ) -> None:
        self._layout, self._size, self._predicted = layout, size, predicted
        self._has_logits = prediction.logits is not None
        self._labels = labels = layout.unflatten_cells(predicted.labels)
        self._grid = ops.find_regions(
            _get_cell_locations(prediction, self._labels.shape, size).to(labels.device),
            size,
            mask=self._labels >= 0,
            frame_index=layout.frame_indices,
        )

    def compute_columns(
        self,
        cells: Mapping[str, ops.Cells],
        aggregate: str | TensorFunction,
        class_weights: Tensor | None,
        features: Tensor | None,
        scans: Any,
    ) -> dict[str, Tensor]:
        """Return the columns of `Scores` and of `RegionIds`, with the frames' batch indices.

        Args:
            cells: Each score's cells, [frame_count, N].
            aggregate: As in `score_pool`.
            class_weights: [C], on the cells' device.
            features: The source of the embedding: [B, K, *cells] at any resolution, or [R, K].
            scans: Each frame's points to count, in place of its cells.
        """
        grid, labels = self._grid, self._labels
        columns = {"frame_indices": grid.frame.int(), "cells": grid.cell}
        totals = None
        for name, scored in cells.items():
            scores, index = self._layout.unflatten_cells(scored.scores), grid.index
            if scored.labels is not self._predicted.labels:  # Such as a variance of detections.
                index = index.where(self._layout.unflatten_cells(scored.labels) >= 0, -1)
            is_total = totals is None and index is grid.index
            sums = ops.reduce_regions(
                index,
                len(grid.frame),
                scores,
                labels,
                self._predicted.class_count,
                self._match_features(features) if is_total else None,
                aggregate="sum" if callable(aggregate) else aggregate,
                class_weights=class_weights,
            )
            totals, values = sums if is_total else totals, sums.scores
            assert values is not None
            if callable(aggregate):
                weighted = scores if class_weights is None else scores * class_weights[labels]
                _apply_function(aggregate, weighted[index >= 0], index[index >= 0], values)
            columns[f"components/{name}"] = values
        if totals is None:
            arguments = labels, self._predicted.class_count, self._match_features(features)
            totals = ops.reduce_regions(grid.index, len(grid.frame), None, *arguments)
        if self._has_logits and totals.histogram is not None:
            columns["histogram"] = totals.histogram
        if totals.features is not None:
            limit = torch.finfo(torch.float16).max
            means = _project_features(totals.features / totals.counts[:, None])
            columns["embedding"] = means.clamp(-limit, limit).half()
        columns["point_counts"] = totals.counts if scans is None else self._count_points(scans)
        return columns

    def _match_features(self, features: Tensor | None) -> Tensor | None:
        """Return `features` with one vector for each cell, or None if they describe no cell."""
        shape = self._labels.shape
        if features is None or len(features) != shape[0] or features.ndim != len(shape) + 1:
            return None
        if features.shape[2:] == shape[1:]:
            return features
        if not 3 <= len(shape) <= 4 or not features.numel():  # Only a grid can be upsampled.
            return None
        projected = _project_features(features.movedim(1, -1).float()).movedim(-1, 1)
        return F.interpolate(projected, shape[1:])

    def _count_points(self, scans: Any) -> Tensor:
        """Count the points of `scans` in each region; at least 1, since it is a cost."""
        frame_count, device = self._layout.frame_count, self._labels.device
        ndim, form = (1, "region indices [N]") if self._size is None else (2, "points [N, >= 2]")
        is_sequence = isinstance(scans, Tensor | list | tuple) and len(scans) == frame_count
        if not is_sequence or any(getattr(scan, "ndim", 0) != ndim for scan in scans):
            raise ValueError(
                f"scans must return the {form} of each of the batch's {frame_count} frames, got "
                f"{describe_tree(scans)}"
            )
        locations = [torch.as_tensor(scan if ndim == 1 else scan[:, :2]) for scan in scans]
        grid = ops.find_regions(
            torch.cat(locations).to(device),
            self._size,
            frame_index=make_frame_indices(list(map(len, scans)), device),
        )
        counts = ops.reduce_regions(grid.index, len(grid.frame)).counts
        keys, order = _compute_keys(grid).sort()
        scored_keys = _compute_keys(self._grid)
        if not len(keys):
            return torch.ones_like(scored_keys, dtype=torch.int32)
        matches = torch.searchsorted(keys, scored_keys) % len(keys)
        return counts[order[matches]].where(keys[matches] == scored_keys, 1)


def _get_cell_locations(prediction: Prediction, shape: torch.Size, size: float | None) -> Tensor:
    """Return the `points` [*shape, D] of `prediction`, or if `size` is None its `regions`."""
    points, regions = prediction.points, prediction.regions
    if size is None:
        if regions.is_floating_point() or regions.squeeze().shape != _squeeze_shape(shape):
            raise ValueError(
                f"regions must be integers {list(shape)}, one for each cell, got {regions.dtype} "
                f"{list(regions.shape)}"
            )
        return torch.reshape(regions, shape)
    if regions is not None:
        raise ValueError("Prediction.regions defines the regions, so omit region_size")
    if points is None:
        raise ValueError(
            "region_size needs each cell's coordinates; pass read=lambda output, batch: "
            "Prediction(logits=output, points=...), with points [B, *cells, 3] or [R, 3]"
        )
    is_shaped = points.ndim > 1 and _squeeze_shape(points.shape[:-1]) == _squeeze_shape(shape)
    if not points.is_floating_point() or not is_shaped or points.shape[-1] < 2:
        raise ValueError(
            f"points must be floats {[*shape, 3]}, each cell's x, y, z in metres, got "
            f"{points.dtype} {list(points.shape)}; move a channel axis with movedim(1, -1)"
        )
    return torch.reshape(points, (*shape, points.shape[-1]))


def _apply_function(function: TensorFunction, scores: Tensor, index: Tensor, sums: Tensor) -> None:
    """Replace the finite `sums` [M] by `function` of the `scores` [N] in each region of `index`."""
    groups = scores[index.argsort(stable=True)].split(index.bincount().tolist())
    for row, (group, is_finite) in enumerate(zip(groups, sums.isfinite().tolist(), strict=False)):
        if len(group) and is_finite:
            sums[row] = call_aggregate(function, group)


def _squeeze_shape(shape: torch.Size) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def _compute_keys(grid: ops.RegionIndex) -> Tensor:
    """Return an integer for each region of `grid`; distinct for frames under 2**24 cells wide."""
    cells = grid.cell.long()
    return (grid.frame << 50) + (cells[:, 0] << 25) * (cells.shape[1] - 1) + cells[:, -1]


def _project_features(features: Tensor) -> Tensor:
    """Project `features` [..., K] to at most `EMBEDDING_SIZE` columns, keeping mean distances."""
    if features.shape[-1] <= EMBEDDING_SIZE:
        return features
    with torch.autocast(features.device.type, enabled=False):
        return features @ _create_projection(features.shape[-1], features.device)


@functools.lru_cache(maxsize=4)
def _create_projection(width: int, device: torch.device) -> Tensor:
    """Return orthogonal random directions [`width`, EMBEDDING_SIZE], the same in every call."""
    basis, triangle = np.linalg.qr(np.random.RandomState(0).randn(width, EMBEDDING_SIZE))
    basis *= np.sign(triangle.diagonal()) * math.sqrt(width / EMBEDDING_SIZE)
    return torch.from_numpy(basis).to(device, torch.float32)
