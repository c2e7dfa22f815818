"""`dal3d score`."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dal3d.cli import score_files
from dal3d.cli.allocator import configure_allocator
from dal3d.cli.options import dataset, general, predictions, selection
from dal3d.cli.output import is_rank_zero, log_message
from dal3d.common.formatting import format_count
from dal3d.common.paths import is_special_file

if TYPE_CHECKING:
    from dal3d.data import FrameSequence
    from dal3d.scoring import FrameId, Scores

_MAX_LOGGED_FAILURES = 5
_PREDICTION_OPTIONS = {"kinds", "min_confidence", "classes", "frame_rate"}
_DATA_OPTIONS = {
    "split",
    "drives",
    "id_file",
    "columns",
    "topic",
    "sweeps",
    "label_map",
    "include_labelled",
}
_MODEL_OPTIONS = {"checkpoints", "score", "aggregate", "passes", "resume", "on_error", "proposals"}
_MODEL_OPTIONS |= {"objects", "batch_size", "workers", "device", "screening_passes", "region_size"}


def score_dataset(
    context: typer.Context,
    directory: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DATA]",
            help="A data set, a ROS recording, or a directory of either or of scans. With "
            "--predictions it is optional, and supplies times, poses and the labelled frames.",
        ),
    ] = None,
    checkpoints: Annotated[
        list[Path] | None,
        typer.Option(
            "--model",
            metavar="FILE",
            help="A checkpoint from `dal3d train`. Repeat for an ensemble.",
        ),
    ] = None,
    prediction_paths: Annotated[
        list[Path] | None,
        typer.Option(
            "--predictions",
            metavar="PATH",
            help="A detector's result files, instead of --model. Repeat for a second detector.",
        ),
    ] = None,
    kinds: predictions.KindsOption = None,
    min_confidence: predictions.MinConfidenceOption = 0.5,
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", metavar="NAME", help="Score this predicted class. Repeatable."),
    ] = None,
    frame_rate: Annotated[
        float | None,
        typer.Option(metavar="HZ", help="The frame rate of predictions without times."),
    ] = None,
    budget: selection.BudgetOption = 10,
    strategy: selection.StrategyOption = None,
    cost: selection.CostOption = "frames",
    settings: selection.StrategySettingsOption = None,
    reasons: selection.ReasonsFlag = False,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A .csv or .safetensors file, instead of scores.csv and scores.safetensors.",
        ),
    ] = None,
    score: Annotated[
        str,
        typer.Option(
            "--score",
            metavar="NAME",
            help="The acquisition function: bald, entropy, margin, variation_ratio, "
            "least_confidence, total_variance or temporal; or a weighted sum, such as "
            "bald=1,total_variance=0.5.",
        ),
    ] = "bald",
    aggregate: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="The per-frame reduction: sum, mean, max, class_mean or confidence.",
        ),
    ] = "sum",
    passes: Annotated[int, typer.Option(metavar="N", help="Monte Carlo dropout passes.")] = 20,
    screening_passes: Annotated[
        int,
        typer.Option(
            metavar="N",
            help="The passes for frames that cannot be picked within --budget, where that saves "
            "time; 0 gives every frame all passes.",
        ),
    ] = 4,
    region_size: Annotated[
        float | None,
        typer.Option(
            metavar="METRES", help="Score ground-plane columns of this side, instead of frames."
        ),
    ] = None,
    resume: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Store partial results in DIR, and resume from them."),
    ] = None,
    on_error: Annotated[
        str, typer.Option(metavar="NAME", help="If a frame cannot be scored: raise or skip.")
    ] = "raise",
    include_labelled: Annotated[
        bool, typer.Option("--include-labelled", help="Also score frames that have labels.")
    ] = False,
    split: dataset.SplitOption = None,
    drives: dataset.DrivesOption = None,
    id_file: dataset.IdFileOption = None,
    columns: dataset.ColumnsOption = None,
    topic: dataset.TopicOption = None,
    sweeps: dataset.SweepsOption = None,
    label_map: dataset.LabelMapOption = None,
    proposals: dataset.ProposalsOption = None,
    objects: dataset.ObjectsFlag = False,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="Frames per batch; by default the learner's.")
    ] = None,
    workers: Annotated[
        int, typer.Option(metavar="N", min=0, help="Loader processes, for a slow disk or format.")
    ] = 0,
    seed: general.SeedOption = 0,
    device: general.DeviceOption = None,
    overwrite: general.OverwriteFlag = False,
    quiet: general.QuietFlag = False,
) -> None:
    """Score the frames in DATA, and print those to label, best first."""
    _validate_usage(context)
    paths = score_files.resolve_output_paths(out, resume, checkpoints or [], overwrite)
    configure_allocator()
    from dal3d.selection import DEFAULT_STRATEGY

    strategy = strategy or DEFAULT_STRATEGY
    request = selection.SelectionRequest(budget, strategy, cost, settings, seed, reasons)
    request.validate_unit(region_size is not None)
    frames = None
    if directory is not None:
        filters = directory, split, drives, id_file, columns, proposals, objects
        frames = dataset.open_frames(
            *filters,
            topic=topic,
            sweeps=sweeps,
            label_map=label_map,
            require_scans=not prediction_paths,
        )
    if prediction_paths:
        from dal3d.scoring import score_predictions

        scores = score_predictions(
            prediction_paths,
            min_confidence,
            kind=kinds,
            data=frames,
            classes=classes,
            frame_rate=frame_rate,
        )
        _report_prediction_scores(
            scores, None if include_labelled else frames, request, paths, overwrite
        )
        return

    from dal3d import learners
    from dal3d.scoring.results.resume import TemporaryResumeDirectory

    assert directory
    assert checkpoints
    assert frames is not None
    torch_device = learners.choose_device(device)
    models = [learners.load_checkpoint(path, torch_device) for path in checkpoints]
    pool, labelled = (frames, None) if include_labelled else dataset.split_pool_and_labelled(frames)
    temporary = None
    if not resume and not is_special_file(paths[0]):
        temporary = TemporaryResumeDirectory(paths[0].with_name(f"{paths[0].name}.progress"))
    writes_safetensors = bool(resume) or any(map(score_files.is_safetensors, paths))
    options: dict[str, Any] = {
        "score": _parse_score_weights(score) if "=" in score else score,
        "passes": passes,
        "aggregate": aggregate,
        "batch_size": batch_size,
        "workers": workers,
        "seed": seed,
        "on_error": on_error,
        "embedding": writes_safetensors,
        "progress": not quiet,
        "region_size": region_size,
        # Picked regions lie in nearly every frame.
        "screening_passes": screening_passes if region_size is None else 0,
        **request.selector.scoring,
    }

    @functools.cache
    def score_labelled_frames() -> "Scores | None":
        if not labelled or not (writes_safetensors or request.selector.needs_labelled):
            return None
        # They only guide the selection.
        overrides: dict[str, Any] = {"on_error": "skip", "budget": 0, "shard": False}
        labelled_scores = learners.score_frames(models, labelled, **options | overrides)
        for frame_id, cause in list(labelled_scores.failed.items())[:_MAX_LOGGED_FAILURES]:
            log_message(f"Selection ignores the labelled frame {frame_id}: {cause}")
        return labelled_scores

    def select_ids(scores: "Scores", budget: float) -> list["FrameId"]:
        picks = request.compute_picks(scores, budget, labelled=score_labelled_frames())
        return [pick.id for pick in picks]

    # Frame ids alone do not identify the data, so a resumed run also compares these stored keys.
    source = {"folder": str(directory.resolve()), "columns": columns}
    source["proposals"] = str(proposals.resolve()) if proposals else None
    source |= {name: value for name, value in (("topic", topic), ("sweeps", sweeps)) if value}
    with _translate_scoring_errors(temporary.root if temporary else resume):
        scores = learners.score_frames(
            models,
            pool,
            budget=request.budget,
            select=select_ids,
            out=resume or temporary,
            settings=source,
            **options,
        )
    if not is_rank_zero():
        return
    _report_failures(scores)
    labelled_scores = score_labelled_frames()
    contents = scores, labelled_scores
    saved_paths = [score_files.save_scores(path, *contents, overwrite) for path in paths]
    if resume:
        path = resume / "scores.safetensors"
        saved_paths.append(score_files.save_scores(path, *contents, overwrite=True))
    if temporary:
        temporary.remove()
    rows = format_count(len(scores), "frame" if scores.regions is None else "region")
    log_message(
        f"Wrote the scores of {rows} to {' and '.join(map(str, saved_paths))} "
        f"(scored on {torch_device})."
    )
    request.print_picks(scores, labelled=labelled_scores)


def _validate_usage(context: typer.Context) -> None:
    """Require DATA and --model, or --predictions, and reject options that would have no effect."""
    given = {
        parameter.name: parameter.opts[0]
        for parameter in context.command.params
        if context.params[str(parameter.name)] not in (parameter.default, (), [])
    }
    if "prediction_paths" in given:
        unused, reason = _MODEL_OPTIONS, "cannot be combined with --predictions"
        if "directory" not in given and given.keys() & _DATA_OPTIONS:
            unused, reason = _DATA_OPTIONS, "requires DATA"
    elif given.keys() >= {"directory", "checkpoints"}:
        unused, reason = _PREDICTION_OPTIONS, "requires --predictions"
    else:
        context.fail("Missing DATA and --model FILE, or --predictions PATH.")
    for name, option in given.items():
        if name in unused:
            context.fail(f"{option} {reason}.")


def _report_prediction_scores(
    scores: "Scores",
    frames: "FrameSequence | None",
    request: selection.SelectionRequest,
    paths: list[Path],
    overwrite: bool,
) -> None:
    """Save `scores` to `paths` and print the picks, apart from the labelled ones of `frames`."""
    log_message(f"Scored {scores.plan}.")
    labelled_scores = None
    if frames is not None:
        pool: set[FrameId] = set(dataset.split_pool_and_labelled(frames)[0].ids)
        failed = {frame_id: cause for frame_id, cause in scores.failed.items() if frame_id in pool}
        pool_rows = [row for row, frame_id in enumerate(scores.ids) if frame_id in pool]
        labelled_rows = [row for row, frame_id in enumerate(scores.ids) if frame_id not in pool]
        labelled_scores = replace(scores.take(labelled_rows), failed={}) or None
        scores = replace(scores.take(pool_rows), failed=failed)
    _report_failures(scores)
    saved_paths = [score_files.save_scores(p, scores, labelled_scores, overwrite) for p in paths]
    log_message(
        f"Wrote the scores of {format_count(len(scores), 'frame')} to "
        f"{' and '.join(map(str, saved_paths))}."
    )
    request.print_picks(scores, labelled=labelled_scores)


@contextmanager
def _translate_scoring_errors(resume_directory: Path | None) -> Iterator[None]:
    """Restate errors in terms of options, and report partial results in `resume_directory`."""
    from dal3d.scoring import FrameError
    from dal3d.scoring.results.resume import SettingsMismatchError

    try:
        yield
    except SettingsMismatchError as error:
        raise ValueError(f"--resume {resume_directory} {error.reason}") from error
    except BaseException as error:
        finished = getattr(error, "scores", None)
        scored_count = 0 if finished is None else len(finished.get_frame_scores())
        if scored_count and resume_directory and resume_directory.exists():
            log_message(
                f"The scores of {format_count(scored_count, 'frame')} are in {resume_directory}; "
                "run again to resume."
            )
        if isinstance(error, FrameError):
            raise ValueError(
                f"frame {error.frame!r}: {error.reason}. Pass --on-error skip to skip it"
            ) from error
        raise


def _parse_score_weights(text: str) -> dict[str, float]:
    terms = text.split(",")
    weights = dict(selection.parse_named_number("--score", term, "bald=1") for term in terms)
    if len(weights) < len(terms):
        raise ValueError(f"--score must name each score once, got {text!r}")
    return weights


def _report_failures(scores: "Scores") -> None:
    """Log the failed frames of `scores`, or raise if all frames failed."""
    failures = list(scores.failed.items())
    if failures and not len(scores):
        raise ValueError("no frame could be scored. The first is {}: {}".format(*failures[0]))
    for frame_id, cause in failures[:_MAX_LOGGED_FAILURES]:
        log_message(f"Skipped {frame_id}: {cause}")
    if (omitted_count := len(failures) - _MAX_LOGGED_FAILURES) > 0:
        log_message(f"Skipped {omitted_count:,} more; the score file lists all.")
