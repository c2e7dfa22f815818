"""`dal3d evaluate`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from dal3d.cli.allocator import configure_allocator
from dal3d.cli.options import dataset, general
from dal3d.cli.output import log_message, print_json, print_table
from dal3d.common.formatting import format_count

app = typer.Typer(help="Evaluate a checkpoint, detections or label savings.")

KittiLabelsArgument = Annotated[
    Path, typer.Argument(metavar="LABELS", help="A directory of KITTI label files (label_2).")
]
KittiResultsArgument = Annotated[
    Path, typer.Argument(metavar="RESULTS", help="A directory of KITTI result files.")
]


@app.command("model")
def evaluate_model(
    directory: dataset.DataArgument,
    checkpoint: Annotated[
        Path, typer.Option("--model", metavar="FILE", help="A checkpoint from `dal3d train`.")
    ],
    full: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A segmenter trained on all labels; adds each IoU minus its mIoU."
        ),
    ] = None,
    split: dataset.SplitOption = None,
    drives: dataset.DrivesOption = None,
    id_file: dataset.IdFileOption = None,
    columns: dataset.ColumnsOption = None,
    proposals: dataset.ProposalsOption = None,
    topic: dataset.TopicOption = None,
    sweeps: dataset.SweepsOption = None,
    label_map: dataset.LabelMapOption = None,
    objects: dataset.ObjectsFlag = False,
    device: general.DeviceOption = None,
    as_json: general.JsonFlag = False,
) -> None:
    """Evaluate a checkpoint on the labelled frames in DATA."""
    configure_allocator()
    from dal3d.learners import load_checkpoint

    model = load_checkpoint(checkpoint, device)
    full_model = load_checkpoint(full, device) if full else None
    if full_model and (names := full_model.learner.class_names) != model.learner.class_names:
        raise ValueError(f"--full must have the classes of --model, got {', '.join(names)}")
    frames = dataset.open_frames(
        directory,
        split,
        drives,
        id_file,
        columns,
        proposals,
        objects,
        topic=topic,
        sweeps=sweeps,
        label_map=label_map,
        labelled_only=True,
    )
    log_message(f"Evaluating on {format_count(len(frames), 'labelled frame')}.")
    metrics = model.evaluate(frames)
    if full_model:
        if "iou" not in metrics or (miou := full_model.evaluate(frames).get("miou")) is None:
            raise ValueError("--full compares IoUs, so both checkpoints must be segmenters")
        metrics["iou_deviation"] = {name: iou - miou for name, iou in metrics["iou"].items()}
    rows = []
    for name, value in metrics.items():
        entries = value.items() if isinstance(value, dict) else [("", value)]
        rows += [[f"{name} {key}", _format_number(number, ".3f")] for key, number in entries]
    _print_metrics(metrics, rows, as_json)


@app.command("kitti")
def evaluate_kitti_ap(
    labels: KittiLabelsArgument,
    results: KittiResultsArgument,
    recall_points: Annotated[int, typer.Option(metavar="N", help="40 or 11.")] = 40,
    id_file: dataset.IdFileOption = None,
    as_json: general.JsonFlag = False,
) -> None:
    """Compute the KITTI benchmark's AP, in percent.

    Without --frames, it evaluates the frames that have a result file.
    """
    from dal3d.metrics import kitti_ap

    ids = dataset.read_ids(id_file) if id_file else None
    ap = kitti_ap(labels, results, recall_points, frames=ids)
    rows = [
        [name, view, *(_format_number(value, ".2f") for value in by_difficulty.values())]
        for name, by_view in ap.items()
        for view, by_difficulty in by_view.items()
    ]
    header = ["class", "view", "easy", "moderate", "hard"]
    _print_metrics(ap, [header, *rows], as_json, left_columns=2)


@app.command("ap")
def evaluate_plain_ap(
    labels: KittiLabelsArgument,
    results: KittiResultsArgument,
    mode: Annotated[str, typer.Option(metavar="NAME", help="3d or bev.")] = "3d",
    id_file: dataset.IdFileOption = None,
    as_json: general.JsonFlag = False,
) -> None:
    """Compute plain AP per class at IoU 0.1, 0.3, 0.5 and 0.7."""
    from dal3d.metrics import plain_ap

    ids = dataset.read_ids(id_file) if id_file else None
    ap = plain_ap(labels, results, mode=mode, frames=ids)
    header = ["class", *(f"IoU {iou}" for iou in next(iter(ap.values())))]
    rows = [
        [name, *(_format_number(value, ".3f") for value in by_iou.values())]
        for name, by_iou in ap.items()
    ]
    _print_metrics(ap, [header, *rows], as_json)


@app.command("savings")
def evaluate_savings(
    curves: Annotated[
        Path, typer.Argument(metavar="CSV", help="One row per round: strategy, labels, value.")
    ],
    level: Annotated[float, typer.Option(metavar="VALUE", help="The metric value to reach.")],
    baseline: Annotated[
        str, typer.Option(metavar="NAME", help="The strategy to compare with.")
    ] = "random",
    lower_is_better: Annotated[
        bool, typer.Option("--lower-is-better", help="The metric is an error or a loss.")
    ] = False,
    as_json: general.JsonFlag = False,
) -> None:
    """Compute the labels that each strategy needs and saves."""
    from dal3d import metrics

    label_counts = {
        name: metrics.labels_needed(*curve, level, higher_is_better=not lower_is_better)
        for name, curve in metrics.read_curves(curves).items()
    }
    baseline = baseline.lower()
    if baseline not in label_counts:
        raise ValueError(f"--baseline must be one of {', '.join(label_counts)}, got {baseline!r}")
    savings, rows = {}, [["strategy", "labels", "efficiency", "saved"]]
    for name, label_count in label_counts.items():
        savings[name] = {
            "labels": label_count,
            "efficiency": metrics.labelling_efficiency(label_count, label_counts[baseline]),
            "saved": metrics.share_saved(label_count, label_counts[baseline]),
        }
        rows.append([name, *map(_format_number, savings[name].values(), (".0f", ".3f", ".1%"))])
    _print_metrics(savings, rows, as_json)


def _format_number(value: float, format_spec: str) -> str:
    return format(value, format_spec) if math.isfinite(value) else "-"


def _print_metrics(
    metrics: dict[Any, Any], rows: list[list[str]], as_json: bool, left_columns: int = 1
) -> None:
    if as_json:
        print_json(metrics)
    else:
        print_table(rows, left_columns=left_columns)
