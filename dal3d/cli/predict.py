"""`dal3d predict`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dal3d.cli.options import dataset, general
from dal3d.cli.output import log_message
from dal3d.common.formatting import format_count

if TYPE_CHECKING:
    from dal3d.data import Frame


def predict_dataset(
    directory: dataset.DataArgument,
    checkpoint: Annotated[
        Path, typer.Option("--model", metavar="FILE", help="A checkpoint from `dal3d train`.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="A new or empty directory for the files.")
    ] = Path("predictions"),
    format_name: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="NAME",
            help="For a detector: lidar (the default), kitti, kitti-tracking or nuscenes.",
        ),
    ] = None,
    min_confidence: Annotated[
        float, typer.Option(metavar="X", min=0, max=1, help="Write boxes from this confidence.")
    ] = 0.1,
    split: dataset.SplitOption = None,
    drives: dataset.DrivesOption = None,
    id_file: dataset.IdFileOption = None,
    columns: dataset.ColumnsOption = None,
    topic: dataset.TopicOption = None,
    sweeps: dataset.SweepsOption = None,
    label_map: dataset.LabelMapOption = None,
    device: general.DeviceOption = None,
    quiet: general.QuietFlag = False,
) -> None:
    """Write a model's boxes or point labels for DATA."""
    from itertools import chain

    import torch

    from dal3d import learners
    from dal3d.common.atomic_io import create_directory_atomically
    from dal3d.common.progress import make_progress_bar
    from dal3d.data import Boxes
    from dal3d.scoring.predictions.writer import write_predictions

    frames = dataset.open_frames(
        directory, split, drives, id_file, columns, topic=topic, sweeps=sweeps, label_map=label_map
    )
    model = learners.load_checkpoint(checkpoint, learners.choose_device(device))
    if hasattr(model.learner, "min_confidence"):
        settings: dict[str, Any] = {"min_confidence": min_confidence}
        model = replace(model, learner=replace(model.learner, **settings))
    with create_directory_atomically(out) as staging:
        staging.mkdir()
        bar = make_progress_bar(
            frames, "predicting", unit="frame", leave=False, disable=quiet or None
        )
        remaining: Iterator[tuple[Frame, Any]] = ((frame, model.predict(frame)) for frame in bar)
        frame, first = next(remaining)
        predictions = chain([(frame, first)], remaining)
        if isinstance(first, Boxes) and first.scores is not None:
            write_predictions(staging, predictions, format_name or "lidar")
        elif isinstance(first, torch.Tensor) and first.shape == frame.points.shape[:1]:
            if format_name:
                raise ValueError(f"--format is for detectors, but {checkpoint} labels points")
            _write_point_labels(staging, predictions, model.learner.class_names)
        else:
            raise ValueError(
                f"--model must be a detector or a segmenter, but {checkpoint} is a "
                f"{type(model.learner).__name__}"
            )
    log_message(f"Wrote the predictions for {format_count(len(frames), 'frame')} to {out}.")


def _write_point_labels(
    directory: Path, predictions: Iterable[tuple["Frame", Any]], class_names: Sequence[str]
) -> None:
    """Write SemanticKITTI label files, and the `labels.xml` that names their ids."""
    import numpy as np

    from dal3d.data.kitti_text import write_lines
    from dal3d.data.labelling import ClassNames
    from dal3d.data.labelling.tools.semantic_kitti import SemanticKittiTool
    from dal3d.scoring.predictions.writer import validate_file_id

    writer = SemanticKittiTool(ClassNames(class_names))
    for frame, classes in predictions:
        pairs = np.pad(classes.numpy().astype(np.uint16)[:, None], ((0, 0), (0, 1)))
        writer.write_labels(directory, validate_file_id(frame.id), pairs)
    write_lines(directory / "labels.xml", [writer.format_label_map()])
