"""The entry points of selection: validate arguments, find the candidates, and run a selector."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from dal3d.data import Frame
from dal3d.data.path_ids import resolve_path_ids
from dal3d.scoring import FrameId, FrameMetadata, Scores, validate_unique_ids
from dal3d.selection import registry
from dal3d.selection.clips import ClipTable
from dal3d.selection.costs import CostSpec, resolve_costs
from dal3d.selection.numerics import BoolArray, FloatArray, to_float_array, validate_number
from dal3d.selection.regions.arguments import find_columns, make_region_basket
from dal3d.selection.regions.cold_start import select_by_scan
from dal3d.selection.state import Basket, Pick, has_positional_ids

_UNSCORED_PLAN = "no model"  # The `Scores.plan` that `unscored` sets.


def unscored(frames: Sequence[Frame], region_size: float | None = None) -> Scores:
    """Return zero scores with the ids, drives, times and poses of `frames`, for a cold start.

    With `region_size`, each scan is read, and the rows are its columns of that size in metres.
    """
    ids = list(getattr(frames, "ids", None) or (frame.id for frame in frames))
    scores = Scores(
        ids, torch.zeros(len(ids)), plan=_UNSCORED_PLAN, **vars(FrameMetadata.from_frames(frames))
    )
    return scores if region_size is None else find_columns(scores, frames, region_size)


def select(
    scores: Scores,
    budget: float = 100,
    strategy: str | None = None,
    *,
    labelled: Scores | Iterable[FrameId] | None = None,
    cost: CostSpec = "frames",
    seed: int = 0,
    exclude: Iterable[FrameId] = (),
    **options: Any,
) -> list[FrameId]:
    """Return the ids of the frames or regions in `scores` to annotate within `budget`, best first.

    `dal3d.selection.pick` documents the arguments.
    """
    picks = pick(
        scores,
        budget,
        strategy,
        labelled=labelled,
        cost=cost,
        seed=seed,
        exclude=exclude,
        **options,
    )
    return [unit_id for picked in picks for unit_id in picked.unit.member_ids]


def pick(
    scores: Scores,
    budget: float = 100,
    strategy: str | None = None,
    *,
    labelled: Scores | Iterable[FrameId] | None = None,
    cost: CostSpec = "frames",
    seed: int = 0,
    exclude: Iterable[FrameId] = (),
    outliers: float = 0.0,
    class_names: Sequence[str] = (),
    clip_frames: int | None = None,
    **options: Any,
) -> list[Pick]:
    """Return the frames to annotate within `budget`, best first, each with a reason.

    No frame is picked twice, nor one that is labelled, excluded, failed or has no finite score.

    With region scores, the picks are regions, and `labelled` and `exclude` name regions or whole
    frames. `cost` is "points" or "regions", and a float `budget` up to 1.0 is a share of the pool;
    by default an integer counts regions, and a share counts points. Two more options apply:
    `class_counts`, the true number of labelled points by class name or index, and
    `distinct_places=False`, which allows a place that another scan's pick or label covers.

    Args:
        scores: From `score_pool`, or from `unscored` before there is a model.
        budget: The maximum total cost, in the unit of `cost`.
        strategy: A key of `SELECTORS`. Defaults to `DEFAULT_STRATEGY`, or `COLD_START_STRATEGY` for
            unscored frames.
        labelled: The labelled frames' scores from the same model, or their ids if they are in
            `scores`. Picks avoid similar frames and favour the classes that they lack.
        cost: "frames"; "boxes", as predicted and at least 1 per frame; or a number per frame, as a
            sequence, a dict by id, or a function of `scores`.
        seed: The random seed.
        exclude: Ids that are not picked and do not affect other picks.
        outliers: The fraction of the pool, from the highest score down, that is dropped.
        class_names: One name per class, for the reasons. Defaults to those of `scores`.
        clip_frames: Pick clips of up to this many consecutive frames. A clip costs the sum of its
            frames' costs, or 1 with cost="clips".
        options: The selector's keyword arguments.
    """
    validate_scores(scores)
    is_regional = scores.regions is not None
    validate_budget(budget, cost, allow_share=is_regional)
    validate_seed(seed)
    validate_number("outliers", outliers)
    if clip_frames is not None and (type(clip_frames) is not int or clip_frames < 1):
        raise ValueError(f"clip_frames must be an integer of at least 1, got {clip_frames!r}")
    if outliers >= 1:
        raise ValueError(f"outliers must be a fraction below 1, such as 0.01, got {outliers}")
    is_unscored = scores.plan == _UNSCORED_PLAN
    strategy = strategy or (
        registry.COLD_START_STRATEGY if is_unscored else registry.DEFAULT_STRATEGY
    )
    if is_regional and strategy == registry.DEFAULT_STRATEGY:
        strategy = registry.REGION_STRATEGY
    region_keys = ("class_counts", "distinct_places") if is_regional else ()
    region_options = {key: options.pop(key) for key in region_keys if key in options}
    selector = registry.get_selector(strategy, options)
    registry.validate_unit(strategy, "regions" if is_regional else "frames")
    if is_unscored and selector.needs_model:
        model_free = ", ".join(
            name for name, other in registry.SELECTORS.items() if not other.needs_model
        )
        raise ValueError(
            f"strategy {strategy!r} needs a model's scores; with none, use {model_free}"
        )
    class_names = class_names or scores.class_names or ()
    if is_regional:
        if clip_frames:
            raise ValueError("clip_frames requires scores of whole frames, got region scores")
        arguments = labelled, exclude, cost, int(seed), class_names
        regions = make_region_basket(scores, budget, *arguments, **region_options)
        if outliers and not is_unscored:
            _drop_outliers(regions.compute_mean_scores(), is_kept := regions.is_candidate, outliers)
            regions.keep_candidates(is_kept)
        choose = selector.choose
        if not regions.is_full:
            (choose if "regions" in selector.units else select_by_scan(choose))(regions, **options)
        return regions.picks

    excluded_ids = _to_id_set("exclude", exclude, scores) | scores.failed.keys()
    if isinstance(labelled, Scores):
        excluded_ids |= _get_labelled_ids(labelled, scores)
    else:
        labelled_ids = _to_id_set("labelled", () if labelled is None else labelled, scores)
        labelled = scores.take(find_rows(labelled_ids, scores))
        excluded_ids |= labelled_ids
    is_candidate = np.isfinite(values := to_float_array(scores.values))
    is_candidate[find_rows(excluded_ids, scores)] = False
    if outliers and not is_unscored:
        _drop_outliers(values, is_candidate, outliers)
    unit = cost if isinstance(cost, str) else None
    is_clip_budget = unit == "clips" and clip_frames is not None
    costs = resolve_costs("frames" if is_clip_budget else cost, scores, is_candidate)
    clips = ClipTable(scores, labelled, is_candidate, clip_frames) if clip_frames else None
    if clips:
        scores = clips.aggregate_scores()
        costs = np.ones(len(scores)) if is_clip_budget else clips.sum_costs(costs)
        is_candidate = np.ones(len(scores), bool)
    is_frame_budget = unit in ("frames", "clips")
    basket = Basket(
        scores, labelled, is_candidate, costs, is_frame_budget, budget, int(seed), class_names
    )
    if not basket.is_full:
        selector.choose(basket, **options)
    return clips.attach_frames(basket.picks) if clips else basket.picks


def validate_scores(scores: Scores) -> None:
    if not isinstance(scores, Scores):
        raise TypeError(
            f"scores must be what score_pool returns, got a {type(scores).__name__}; wrap scores "
            "of your own as dal3d.Scores(ids, values), or frames as selection.unscored(frames)"
        )
    validate_unique_ids(scores.get_frame_scores().ids, "scores")


def validate_budget(budget: float, cost: CostSpec, *, allow_share: bool = False) -> None:
    validate_number("budget", budget)
    if isinstance(cost, str) and budget != int(budget) and not (allow_share and budget < 1):
        expected = "an integer" + ", or a share up to 1.0," * allow_share
        raise TypeError(f"budget must be {expected} for cost={cost!r}, got {budget!r}")


def validate_seed(seed: int) -> None:
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or seed < 0:
        raise ValueError(f"seed must be an integer of at least 0, got {seed!r}")


def _to_id_set(argument: str, ids: Iterable[FrameId], scores: Scores) -> set[FrameId]:
    if isinstance(ids, str):
        raise TypeError(f"{argument} must be a list of ids, got the string {ids!r}")
    try:  # A tensor's elements hash by identity, so they would match nothing.
        id_set = {
            frame_id if isinstance(frame_id, str) else operator.index(frame_id) for frame_id in ids
        }
    except TypeError as error:
        raise TypeError(f"{argument} must be a list of ids, strings or integers: {error}") from None
    string_flags = {isinstance(frame_id, str) for frame_id in id_set}
    if id_set and len(scores) and isinstance(scores.ids[0], str) not in string_flags:
        raise TypeError(
            f"{argument} must hold ids like {scores.ids[0]!r}, got {next(iter(id_set))!r}"
        )
    aliases = resolve_path_ids(id_set, scores.ids)
    return {aliases.get(frame_id, frame_id) for frame_id in id_set}


def _get_labelled_ids(labelled: Scores, scores: Scores) -> set[FrameId]:
    """Return the ids in `labelled` that must not be picked from `scores`.

    If both use positions as ids, an id denotes the same frame only if its embeddings (or else its
    scores) match.
    """
    if not has_positional_ids(labelled):
        return _to_id_set("labelled", [*labelled.ids, *labelled.failed], scores)
    if not has_positional_ids(scores):
        return set(labelled.ids)
    shared_ids, pool_rows, labelled_rows = np.intersect1d(
        scores.ids, labelled.ids, return_indices=True
    )
    a, b = scores.embedding, labelled.embedding
    if a is None or b is None or a.shape[1:] != b.shape[1:]:
        a, b = scores.values[:, None], labelled.values[:, None]
    a, b = (x[rows].float().nan_to_num(0, 0, 0) for x, rows in ((a, pool_rows), (b, labelled_rows)))
    return set(shared_ids[((a - b).norm(dim=1) <= 1e-3 * a.norm(dim=1)).numpy()].tolist())


def find_rows(ids: set[FrameId], scores: Scores) -> list[int]:
    return [row for row, frame_id in enumerate(scores.ids) if frame_id in ids] if ids else []


def _drop_outliers(values: FloatArray, is_candidate: BoolArray, fraction: float) -> None:
    """Clear `is_candidate` for the top `fraction` of `values`, except ties with a kept frame."""
    if is_candidate.any():
        last_kept_index = -1 - int(fraction * is_candidate.sum())
        is_candidate &= (
            values <= np.partition(values[is_candidate], last_kept_index)[last_kept_index]
        )
