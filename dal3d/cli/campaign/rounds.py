"""`next`, `import`, `export`, `train` and `evaluate`: the steps of a round."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from dal3d.cli.allocator import configure_allocator
from dal3d.cli.campaign.arguments import (
    CampaignArgument,
    ClipFramesOption,
    format_unit_count,
    open_campaign,
    parse_assignments,
)
from dal3d.cli.campaign.status import print_status
from dal3d.cli.options import dataset, general
from dal3d.cli.options.predictions import KindsOption, MinConfidenceOption
from dal3d.cli.output import format_truncated_list, log_message
from dal3d.common.formatting import format_count

if TYPE_CHECKING:
    from dal3d.loop import CostUnit
    from dal3d.loop.campaign import (
        CampaignStatus,
        CampaignView,
        ExportedBatch,
        ImportSummary,
        PredictionFiles,
    )

PredictionsOption = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="Your detector's prediction files; twice for two detectors."),
]
RenameOption = Annotated[
    list[str] | None,
    typer.Option(metavar="OLD=NEW", help="Read boxes of class OLD as NEW. Repeatable."),
]

# Keyed by field of `ImportSummary`.
_OUTCOME_HINTS = {
    "corrected": "The previous labels are kept.",
    "unchanged": "",
    "untouched": "Skipped, since they show no edits. If an annotator checked them, pass "
    "--accept FRAME, or --accept-untouched for all pending frames.",
    "earlier": "Skipped, since these labels were replaced or rejected. To revert, pass --earlier.",
    "rejected": "Skipped; release them first.",
    "merged": "Their files lack labels of an earlier return, which are kept. To drop those, "
    "import these files again with --overwrite.",
    "reverted": "Their files undo labels of an earlier return. If that was another annotator's "
    "copy, import it again with --merge.",
}


def export_next_batch(
    directory: CampaignArgument,
    budget: Annotated[
        int | None, typer.Option(metavar="N", help="The annotation budget, in the unit of --cost.")
    ] = None,
    cost: Annotated[
        str | None,
        typer.Option(
            metavar="UNIT",
            help="frames (the default), boxes or clips; for regions, points (default) or regions.",
        ),
    ] = None,
    clip_frames: ClipFramesOption = None,
    test_frames: Annotated[
        int | None,
        typer.Option(metavar="N", help="Send N test frames beyond the budget, not a fifth of it."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new directory; by default CAMPAIGN/batches/N."),
    ] = None,
    checkpoints: Annotated[
        list[Path] | None,
        typer.Option(
            "--model", metavar="FILE", help="Use this checkpoint, and do not train. Repeatable."
        ),
    ] = None,
    predictions: PredictionsOption = None,
    kinds: KindsOption = None,
    min_confidence: MinConfidenceOption = 0.5,
    rename: RenameOption = None,
    scores: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Pick by these saved scores.")
    ] = None,
    id_file: Annotated[
        Path | None,
        typer.Option(
            "--frames", metavar="FILE", help="Pick the frames or regions in FILE, best first."
        ),
    ] = None,
    no_train: Annotated[bool, typer.Option("--no-train", help="Reuse the last model.")] = False,
    no_prelabels: Annotated[
        bool, typer.Option("--no-prelabels", help="Export the scans without pre-labels.")
    ] = False,
    device: general.DeviceOption = None,
    quiet: general.QuietFlag = False,
) -> None:
    """Train on new labels, pick a batch, and export it to the tool."""
    from dal3d.loop.campaign.batches.staging import find_unwritten_ids

    configure_allocator()
    with open_campaign(directory) as campaign:
        if unit_ids := find_unwritten_ids(campaign):
            log_message(f"Resuming the interrupted export of {format_unit_count(unit_ids)}.")
        ids = dataset.read_ids(id_file, campaign.store.get_frame_drives()) if id_file else None
        batch = campaign.next_batch(
            budget,
            out,
            cost=cast("CostUnit | None", cost),
            test_frames=test_frames,
            clip_frames=clip_frames,
            models=checkpoints or (),
            predictions=_build_prediction_files(predictions, kinds, rename, min_confidence),
            scores=scores,
            frames=ids,
            train=not no_train,
            prelabels=not no_prelabels,
            device=device,
            progress=not quiet,
        )
        _print_batch(campaign, batch, ids)


def import_labels(
    directory: CampaignArgument,
    path: Annotated[
        Path, typer.Argument(metavar="LABELS", help="The tool's output directory or zip file.")
    ],
    accept_untouched: Annotated[
        bool,
        typer.Option("--accept-untouched", help="Accept all pending frames that are unedited."),
    ] = False,
    accept: Annotated[
        list[str] | None,
        typer.Option(metavar="FRAME", help="Accept this frame even if unedited. Repeatable."),
    ] = None,
    accept_frames: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Like --accept, with one frame per line.")
    ] = None,
    earlier: Annotated[
        bool, typer.Option("--earlier", help="Accept labels that were replaced or rejected before.")
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace each point label file's earlier returns."),
    ] = False,
    merge: Annotated[
        bool,
        typer.Option("--merge", help="Add each point label file's edits, and undo no others."),
    ] = False,
    rename: RenameOption = None,
) -> None:
    """Import the labels from the annotation tool."""
    renames = _parse_renames(rename)
    from dal3d.data.labelling import UnknownClassError

    accepted_ids = [*(accept or ()), *(dataset.read_ids(accept_frames) if accept_frames else ())]
    with open_campaign(directory) as campaign:
        try:
            summary = campaign.import_labels(
                path,
                accept_untouched=accept_untouched,
                accept=accepted_ids,
                earlier=earlier,
                overwrite=overwrite,
                merge=merge,
                renames=renames,
            )
        except UnknownClassError as error:
            error.add_note("(Pass --rename OLD=NEW, or run `dal3d campaign add-class`.)")
            raise
        _print_import_summary(summary, campaign.status())


def train_round(
    directory: CampaignArgument,
    device: general.DeviceOption = None,
    quiet: general.QuietFlag = False,
) -> None:
    """Train and update the learning curve, without picking a batch."""
    configure_allocator()
    with open_campaign(directory) as campaign:
        if campaign.train(device=device, progress=not quiet) is None:
            has_learner = campaign.config.has_learner
            log_message(
                "There are no new labels to train on."
                if has_learner
                else "The campaign has no learner; train your own model on `dal3d campaign export`."
            )
        print_status(campaign.status(), campaign.config.labels)


def evaluate_model(
    directory: CampaignArgument,
    predictions: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Its predictions on the held-out frames.")
    ] = None,
    kinds: KindsOption = None,
    rename: RenameOption = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option("--metric", metavar="NAME=NUMBER", help="A metric of your own. Repeatable."),
    ] = None,
    round_number: Annotated[
        int | None, typer.Option("--round", metavar="N", help="Update this earlier round.")
    ] = None,
) -> None:
    """Add your own model's results to the learning curve."""
    expected = "NAME=NUMBER, such as mAP=0.61"
    texts = parse_assignments("--metric", metrics, expected)
    try:
        values = {name.strip(): float(text) for name, text in texts.items()}
    except ValueError:
        raise ValueError(f"--metric must be {expected}, got {metrics}") from None
    files = _build_prediction_files([predictions] if predictions else None, kinds, rename)
    with open_campaign(directory) as campaign:
        record = campaign.evaluate(files, values, round_number=round_number)
        frames = format_count(record.frames, "frame")
        print(f"Recorded as round {record.number}, trained on {frames}.\n")
        print_status(campaign.status(), campaign.config.labels, next(iter(values), None))


def export_labelled_frames(
    directory: CampaignArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty directory.")],
    layout: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="For boxes: kitti, or openpcdet (the default with no learner)."
        ),
    ] = None,
    unlabelled: Annotated[
        bool, typer.Option("--unlabelled", help="Write the unlabelled scans too, to predict on.")
    ] = False,
    quiet: general.QuietFlag = False,
) -> None:
    """Write the labelled frames as a data set to train on."""
    with open_campaign(directory) as campaign:
        counts = campaign.export(out, layout=layout, unlabelled=unlabelled, progress=not quiet)
    print(
        f"Wrote {format_count(sum(counts.values()), 'frame')} to {out}: {counts.get('train', 0):,} "
        f"in the train split, and {format_count(counts.get('test', 0), 'test frame')} in val."
    )
    if campaign.config.propagate:
        frames = format_count(counts.get("propagated", 0), "frame")
        print(
            "labels/ has a person's labels alone. propagated/ adds the propagated ones, and has "
            f"the scans of the {frames} with only those."
        )


def _parse_renames(texts: list[str] | None) -> dict[str, str]:
    return parse_assignments("--rename", texts, "OLD=NEW, such as Bus=Truck")


def _build_prediction_files(
    paths: list[Path] | None,
    kinds: list[str] | None,
    rename: list[str] | None,
    min_confidence: float = 0.5,
) -> "PredictionFiles | None":
    from dal3d.loop.campaign import PredictionFiles

    if not paths:
        if kinds or rename:
            raise ValueError("--kind and --rename require --predictions")
        return None
    if len(paths) > 2:
        raise ValueError(f"--predictions takes one or two detectors, got {len(paths)}")
    other = paths[1] if paths[1:] else None
    return PredictionFiles(paths[0], other, kinds, min_confidence, _parse_renames(rename))


def _print_batch(
    view: "CampaignView", batch: "ExportedBatch", listed_ids: list[str] | None
) -> None:
    from dal3d.loop.units import get_frame_id

    scores = view.store.load_scores(view.run, batch.picked)
    if scores is not None and scores.failed:
        frame_id, cause = next(iter(scores.failed.items()))
        failures = format_count(len(scores.failed), "frame")
        log_message(f"Could not score {failures}, such as {frame_id}: {cause}")
    method = "without a model"
    if scores is not None:
        method = f"by {view.config.to_loop_config().strategy.select}"
    if listed_ids is not None:
        method = "from the list"
        if skipped := sorted(set(view.resolve_frame_ids(listed_ids)).difference(batch.ids)):
            log_message(
                f"Skipped {format_count(len(skipped), 'listed frame')}, not in the pool or over "
                f"the budget: {format_truncated_list(skipped)}"
            )
    records = view.store.picks(view.run, batch.picked)
    picks = format_unit_count(picked_ids := batch.ids[: len(batch.ids) - batch.tests])
    if clips := {pick.clip for pick in records if pick.clip}:
        picks += f" in {format_count(len(clips), 'clip')}"
    if has_regions := records[0].region is not None:
        picks += f" of {format_count(len(set(map(get_frame_id, picked_ids))), 'frame')}"
    tests = f" and {format_count(batch.tests, 'test frame')}" if batch.tests else ""
    print(f"Batch {batch.number} is in {batch.folder}: {picks} picked {method}{tests}.")
    if (
        has_regions
        and view.config.test_frames
        and not any(b.tests for b in view.get_exported_batches())
        and not view.get_test_versions()
    ):
        log_message(
            "The learning curve needs test frames, which are labelled whole and exceed this "
            "budget; `next --test-frames N` adds some."
        )


def _print_import_summary(summary: "ImportSummary", status: "CampaignStatus") -> None:
    labelled, pending = format_count(len(summary.labelled), "frame"), f"{status.counts['sent']:,}"
    if any(status.region_counts.values()):
        labelled += f", with {format_count(len(summary.regions), 'region')}"
        pending = format_count(status.region_counts["sent"], "region")
        pending += f" and {format_count(status.counts['sent'], 'whole frame')}"
    empty = f", {len(summary.empty):,} as empty" if summary.empty else ""
    print(f"Labelled {labelled}{empty}; {pending} pending.")
    if summary.regions and status.region_counts["sent"]:
        print("If the pending regions have nothing to label, import again with --accept-untouched.")
    for outcome, hint in _OUTCOME_HINTS.items():
        if ids := getattr(summary, outcome):
            frames = f"{format_count(len(ids), 'frame')} ({format_truncated_list(ids)})"
            print(f"{outcome.capitalize()}: {frames}. {hint}".strip())
