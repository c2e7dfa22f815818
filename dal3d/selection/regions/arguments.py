"""The arguments of `pick` for region scores: the budget, costs, ids and class counts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dal3d import ops
from dal3d.data import Frame
from dal3d.data.region import Region, format_grid_name, is_region_id, validate_region_size
from dal3d.scoring import FrameId, RegionIds, Scores
from dal3d.selection.costs import CostSpec, resolve_costs
from dal3d.selection.numerics import BoolArray, FloatArray, to_float_array, validate_number
from dal3d.selection.regions.basket import RegionBasket, get_point_counts
from dal3d.selection.regions.strata import count_predicted_points

REGION_COST_UNITS = ("points", "regions")

type ClassCounts = Mapping[str, float] | Sequence[float] | torch.Tensor | FloatArray


def find_columns(frame_scores: Scores, frames: Sequence[Frame], size: float) -> Scores:
    """Return zero scores for the columns of `frames`, with `frame_scores` as their `frames`."""
    size = validate_region_size(size)
    cells, counts = [torch.zeros(0, 2, dtype=torch.int32)], [torch.zeros(0, dtype=torch.int32)]
    for frame in frames:
        columns = ops.find_regions(frame.points, size)
        cells.append(columns.cell)
        counts.append(torch.bincount(columns.index + 1)[1:].int())
    frame_indices = torch.repeat_interleave(torch.tensor(list(map(len, cells)))[1:])
    table = {"frame_indices": frame_indices, "cells": torch.cat(cells)}
    table |= {"point_counts": torch.cat(counts), "values": torch.zeros(len(frame_indices))}
    return frame_scores.attach_regions(table, size)


def make_region_basket(
    scores: Scores,
    budget: float,
    labelled: Scores | Iterable[FrameId] | None,
    exclude: Iterable[FrameId],
    cost: CostSpec,
    seed: int,
    class_names: Sequence[str],
    *,
    class_counts: ClassCounts | None = None,
    distinct_places: bool = True,
) -> RegionBasket:
    """Return the basket for these arguments of `pick`."""
    labelled_ids = labelled.ids if isinstance(labelled, Scores) else labelled
    is_labelled = _match_rows("labelled", () if labelled_ids is None else labelled_ids, scores)
    if not isinstance(labelled, Scores) or labelled.regions is None:
        labelled = scores.take(torch.from_numpy(np.flatnonzero(is_labelled)))
    is_candidate = np.isfinite(to_float_array(scores.values)) & (get_point_counts(scores) > 0)
    is_candidate &= ~is_labelled & ~_match_rows("exclude", exclude, scores)

    is_share = isinstance(budget, float | np.floating) and 0 < budget <= 1
    unit = cost if isinstance(cost, str) else None
    if unit == "frames":  # The default of `pick`.
        unit = "points" if is_share else "regions"
    costs = _resolve_region_costs(unit or cost, scores, is_candidate)
    if unit and is_share:
        budget = math.floor(round(budget * costs.sum(), 6))
    counts = _resolve_class_counts(class_counts, scores, labelled, class_names)
    arguments = costs, unit, budget, seed, class_names, counts, distinct_places
    return RegionBasket(scores, labelled, is_candidate, *arguments)


def _resolve_region_costs(cost: CostSpec, scores: Scores, is_candidate: BoolArray) -> FloatArray:
    if not isinstance(cost, str):
        return resolve_costs(cost, scores, is_candidate)
    if cost not in REGION_COST_UNITS:
        raise ValueError(f"cost must be 'points', 'regions' or each region's cost, got {cost!r}")
    if cost == "regions":
        return np.ones(len(scores))
    if scores.point_counts is None:
        raise ValueError("cost='points' requires scores.point_counts, got None")
    return to_float_array(scores.point_counts)


def _match_rows(argument: str, ids: Iterable[Any], scores: Scores) -> BoolArray:
    """Return [N]: whether each region of `scores`, or its frame, is among `ids`."""
    if isinstance(ids, str):
        raise TypeError(f"{argument} must be a list of ids, got the string {ids!r}")
    regions = scores.regions
    assert isinstance(regions, RegionIds)
    ids = ids.tolist() if isinstance(ids, torch.Tensor | np.ndarray) else list(ids)
    if invalid := [i for i in ids if not isinstance(i, str | int | np.integer)]:
        raise TypeError(f"{argument} must hold ids of regions or frames, got {invalid[0]!r}")
    rows = regions.find_rows(ids).numpy()
    unmatched_ids = {str(ids[index]) for index in np.flatnonzero(rows < 0)}
    for region_id in filter(is_region_id, unmatched_ids):
        if Region.parse_id(region_id).size != regions.size:
            raise ValueError(
                f"{argument} must hold regions of the scores' size, "
                f"{format_grid_name(regions.size)}, got {region_id!r}"
            )
    is_frame_matched = np.array([str(i) in unmatched_ids for i in regions.frame_ids], bool)
    is_matched: BoolArray = is_frame_matched[regions.frame_indices.numpy()]
    is_matched[rows[rows >= 0]] = True
    return is_matched


def _resolve_class_counts(
    counts: ClassCounts | None, scores: Scores, labelled: Scores, class_names: Sequence[str]
) -> FloatArray | None:
    """Return the labelled points by class: `counts`, or else those predicted in `labelled`."""
    if scores.histogram is None:
        return None
    class_count = scores.histogram.shape[1]
    if counts is None:
        has_classes = labelled.histogram is not None
        counts = count_predicted_points(labelled) if has_classes else np.zeros(class_count)
    elif isinstance(counts, Mapping):
        if unknown_names := counts.keys() - set(class_names):
            raise ValueError(
                f"class_counts must have keys among the class names {list(class_names)}, got "
                f"{sorted(map(str, unknown_names))}; pass class_names, or a count for each class"
            )
        counts = [counts.get(name, 0) for name in class_names]
    values = to_float_array(torch.as_tensor(counts, dtype=torch.float64))
    if values.shape != (class_count,):
        raise ValueError(f"class_counts must be [{class_count}], got {list(values.shape)}")
    validate_number("class_counts", float(values.min(initial=0)))
    validate_number("class_counts", float(values.sum()))
    return values
