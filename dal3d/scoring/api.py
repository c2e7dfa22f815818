"""`score_pool`, the public entry point."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from dal3d.common.paths import PathLike
from dal3d.scoring.acquisition.options import ScoreOption, ScoreOptions
from dal3d.scoring.acquisition.reducer import ScoreReducer
from dal3d.scoring.acquisition.registry import TensorFunction
from dal3d.scoring.adapters import get_adapter_defaults
from dal3d.scoring.adapters.batch_keys import DEFAULT_BATCH_FORMAT
from dal3d.scoring.budget import SelectFunction, score_within_budget, validate_budget
from dal3d.scoring.defaults import AdapterDefaults
from dal3d.scoring.frame_ids import FrameId
from dal3d.scoring.job import ScoringJob, ScoringJobOptions
from dal3d.scoring.model.wrapper import CallFunction, unwrap_model
from dal3d.scoring.results.frame_metadata import FrameMetadata
from dal3d.scoring.results.resume import ResumeDirectory
from dal3d.scoring.results.scores import Scores
from dal3d.scoring.runner import BatchFunction
from dal3d.scoring.sampling.executor import PassExecutor, ReadFunction


def score_pool(
    model: nn.Module | Sequence[nn.Module],
    pool: Any,
    score: ScoreOption = "bald",
    passes: int = 20,
    aggregate: str | TensorFunction = "sum",
    batch_size: int | None = None,
    seed: int = 0,
    *,
    budget: float | None = None,
    select: SelectFunction | None = None,
    screening_passes: int = 4,
    region_size: float | None = None,
    scans: BatchFunction | None = None,
    kind: str | None = None,
    read: ReadFunction | None = None,
    call: CallFunction | None = None,
    preprocess: BatchFunction | None = None,
    outputs: str | Sequence[str] | None = None,
    dropout: Mapping[str, float] | None = None,
    embedding: str | bool = True,
    class_names: Sequence[str] | None = None,
    maps: bool = False,
    probabilities: bool = False,
    class_weights: Sequence[float] | Tensor | None = None,
    ignore_index: int | None = None,
    empty: float | Literal["auto"] | None = "auto",
    variance_over: Literal["objects", "all"] = "objects",
    min_confidence: float = 0.3,
    nms_iou: float | None = None,
    ids: Sequence[FrameId] | None = None,
    drives: Sequence[str] | None = None,
    times: Any = None,
    poses: Any = None,
    on_error: Literal["raise", "skip"] = "raise",
    out: PathLike | ResumeDirectory | None = None,
    settings: Mapping[str, Any] | None = None,
    shard: bool = True,
    reuse: bool = True,
    prefetch: bool = True,
    progress: bool = True,
) -> Scores:
    """Score each frame of `pool` by the uncertainty of `model`; higher means annotate first.

    Only dropout is enabled (Monte Carlo dropout). The model and torch's random state are restored
    afterwards. An error that stops scoring holds the finished frames as its `scores` attribute.
    A cell is the unit that the model predicts for: a sample, pixel, point, voxel, anchor or ROI.

    Args:
        model: A module, or a list of modules: an ensemble, run once each with dropout off.
        pool: A tensor, Dataset, DataLoader or iterable of batches, with N frames.
        score: The acquisition function: "bald", "entropy", "margin", "variation_ratio",
            "least_confidence", "total_variance", "temporal" (a detector's boxes that flicker or
            jump between consecutive frames), a name from `register_score`, or a function from
            probabilities [T, B, C, *cells] to [B, *cells]. A {score: weight} dict sums several,
            each divided by its standard deviation over the pool.
        passes: Number of dropout passes. A single pass runs with dropout off.
        aggregate: Reduction over a frame's cells: "sum", "mean", "max", "class_mean",
            "confidence", a name from `register_aggregate`, or a function from the scores [N] of
            a frame's valid cells to a number.
        batch_size: Frames per batch of a tensor or Dataset. Defaults to 4, or as many small
            samples as fill 256 KiB. Halved when the GPU runs out of memory.
        seed: Seeds the dropout masks, which are the same for all frames, and random loading.
        budget: The number of frames, or regions, that will be picked. Where it saves time, every
            frame gets a few passes, and only those that could still be picked get all `passes`.
        select: `select(scores, budget)` returns the ids that would be picked, as `dal3d.select`
            does; all of them get all `passes`. By default, those with the highest scores.
        screening_passes: With `budget`, the passes that every frame gets; 0 gives it all `passes`.
        region_size: Score each ground-plane column of this side, in metres, instead of each frame.
            It needs `Prediction.points`. `Prediction.regions` defines other regions.
        scans: `scans(batch)` returns each frame's points [N, 2 or more], or for
            `Prediction.regions` their region indices [N], given the batch before `preprocess`.
            `Scores.point_counts` then counts these, and not the cells.
        kind: The output type: "logits", "probs", "log_probs" or "sigmoid" (logits of independent
            classes). None takes the kind that `read` states or that the model applies to
            `outputs`, else logits; where that is doubtful, it raises.
        read: `read(output, batch)` returns a `Prediction`, for outputs that are not recognised.
        call: `call(model, batch)` runs the model, for batches that are not recognised.
        preprocess: `preprocess(batch)` runs once for each batch, on the model's device, and returns
            the batch that the model and `read` receive.
        outputs: Name of a module whose output is scored, skipping the rest of the model. With a
            list of names, `read` receives a dict.
        dropout: Dropout to insert after named modules for this call, as {name: p}.
        embedding: Name of a module whose output is the embedding. True takes the input of the
            first dropout; False stores none.
        class_names: The names of the classes; by default the model's `class_names`.
        maps: Whether to store each cell's score.
        probabilities: Whether to store a classifier's prediction in each pass, which the
            selectors "badge" and "batch_bald" need.
        class_weights: [C]; multiplies each cell's score by the weight of its predicted class.
        ignore_index: Cells that are predicted as this class are ignored.
        empty: Input pixels with this value in all channels are ignored, unless the prediction has
            its own mask. None ignores no pixel. "auto" means -1, and raises if a segmenter's
            input has zeroed pixels instead.
        variance_over: The cells of a detector that "total_variance" counts: "objects" for its
            detections, or "all" for every anchor or ROI.
        min_confidence: Minimum mean probability of a detection.
        nms_iou: Bird's-eye-view IoU above which the less confident of two boxes is suppressed.
            Defaults to the framework's own threshold, or else 0.1.
        ids: The frames' ids, in pool order. Defaults to `pool.ids`, or else positions.
        drives: Each frame's recording, in pool order. Selectors use `drives`, `times` and `poses`
            to space their picks; a pool from `open_dataset` supplies its own.
        times: [N], in seconds.
        poses: [N, 4, 4], from the sensor to the drive's fixed coordinate frame, in metres.
        on_error: For an unreadable frame or a non-finite output, "raise" a `FrameError`, or "skip"
            the frame and list it in `Scores.failed`. "skip" also covers a frame on which the model
            raises.
        out: A directory to write results to incrementally, and to resume from.
        settings: JSON values for anything else that affects the scores, such as preprocessing.
            Resuming requires equal `settings`.
        shard: Whether to split the pool across torchrun ranks. If so, all must make this call.
        reuse: Whether to compute only once what dropout does not affect.
        prefetch: Whether to load batches on a background thread.
        progress: Whether to show a progress bar.
    """
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', got {on_error!r}")
    validate_budget(budget, select, screening_passes)
    overrides = {
        "call": call,
        "read": read,
        "scans": scans,
        "outputs": outputs,
        "dropout": dropout,
        "embedding": None if embedding is True else embedding,
        "class_names": class_names,
        "nms_iou": nms_iou,
        "ids": ids,
        "drives": drives,
        "times": times,
        "poses": poses,
    }
    resolved = _apply_adapter(model, pool, passes, overrides, has_regions=region_size is not None)
    pool = pool if resolved.pool is None else resolved.pool
    class_names = _resolve_class_names(resolved.class_names, model)
    score_options = ScoreOptions(
        score,
        aggregate,
        kind,
        class_weights,
        empty,
        min_confidence,
        resolved.nms_iou,
        probabilities,
        variance_over,
        ignore_index,
        class_names,
        region_size,
    )
    reducer = ScoreReducer(score_options)
    model_options: dict[str, Any] = {
        "outputs": resolved.outputs,
        "dropout": resolved.dropout,
        "embedding": resolved.embedding or embedding,
    }
    functions: dict[str, Any] = {"call": resolved.call, "read": resolved.read}
    # An adapter's `scans` is for its own `points`.
    scans = scans if region_size is None else resolved.scans
    batch_functions = {"preprocess": preprocess, "scans": scans}
    create_executor = functools.partial(
        PassExecutor,
        model,
        seed=seed,
        reuse=reuse,
        fuse_head=not score_options.needs_logits,
        cell_features=region_size is not None,
        **model_options,
        **functions,
    )
    executor = create_executor(passes=passes)
    options = ScoringJobOptions(
        batch_size=batch_size,
        batch_format=resolved.batch_format or DEFAULT_BATCH_FORMAT,
        class_names=class_names,
        description=resolved.description,
        ids=resolved.ids,
        metadata=FrameMetadata.from_values(resolved.drives, resolved.times, resolved.poses),
        skip_errors=on_error == "skip",
        directory=out if out is None or isinstance(out, ResumeDirectory) else ResumeDirectory(out),
        shared_settings=model_options
        | {
            "maps": maps,
            "probabilities": probabilities,
            "settings": settings,
            "class_names": class_names,
        },
        local_settings=functions | batch_functions | {"functions": score_options.functions},
        **batch_functions,
        maps=maps,
        shard=shard,
        prefetch=prefetch,
        progress=progress,
    )
    job = ScoringJob(executor, reducer, pool, options)
    saves_passes = 0 < 2 * screening_passes < executor.pass_count and not executor.is_ensemble
    if budget is None or not saves_passes or not score_options.allows_screening:
        return job.run()
    screening = ScoringJob(create_executor(passes=screening_passes), reducer, pool, options)
    return score_within_budget(job, screening, budget, select)


def _resolve_class_names(class_names: Sequence[str] | None, model: Any) -> list[str] | None:
    """Return `class_names`, or else the list in that attribute of `model`, if it has one."""
    if isinstance(class_names, str):
        raise TypeError(f"class_names must be a list of names, got the string {class_names!r}")
    if class_names is not None:
        return list(map(str, class_names))
    member = next(iter(model), None) if isinstance(model, list | tuple) else model
    names = getattr(getattr(member, "module", member), "class_names", None)
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return list(names) if names and is_list else None


def _apply_adapter(
    model: Any, pool: Any, passes: int, overrides: dict[str, Any], *, has_regions: bool
) -> AdapterDefaults:
    """Return the caller's `overrides`, with the adapter's default for each that is None."""
    overrides = {name: value for name, value in overrides.items() if value is not None}
    is_ensemble = isinstance(model, list | tuple) or type(model) is nn.ModuleList
    member = next(iter(model), None) if is_ensemble else model
    if not isinstance(member, nn.Module):  # The executor reports it.
        return AdapterDefaults(**overrides)
    uses_dropout = not is_ensemble and passes != 1
    defaults = get_adapter_defaults(
        unwrap_model(member), pool, overrides, uses_dropout=uses_dropout, has_regions=has_regions
    )
    if defaults.read:  # The caller's `outputs` has selected the adapter's head.
        overrides.pop("outputs", None)
    return dataclasses.replace(defaults, **overrides)
