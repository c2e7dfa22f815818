"""`score_predictions`: match the files to frames, score them, and build `Scores`."""

import math
import os
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from dal3d.common.config import validate_choice
from dal3d.common.paths import PathLike
from dal3d.data import Frame, open_dataset
from dal3d.data.frame_sequence import as_frame_sequence
from dal3d.data.scan import Array
from dal3d.scoring.frame_ids import FrameId
from dal3d.scoring.predictions.boxes import PredictedBoxes
from dal3d.scoring.predictions.reader import Source, read_detectors
from dal3d.scoring.predictions.timeline import Timeline, infer_times
from dal3d.scoring.results.frame_metadata import FrameMetadata
from dal3d.scoring.results.scores import Scores

_MAX_CLASS_COUNT = 1000
_MIN_CLASS_WEIGHT = 0.25


def score_predictions(
    path: Source | Sequence[Source],
    min_confidence: float = 0.5,
    *,
    kind: str | Sequence[str | None] | None = None,
    data: PathLike | Iterable[Frame] | None = None,
    classes: Sequence[str] | None = None,
    frame_rate: float | None = None,
) -> Scores:
    """Score frames by the errors that a detector's prediction files suggest. No scan is read.

    A frame's value estimates its missed and false objects, discounted for the objects to label. It
    is the sum of `Scores.components`, and `Scores.reasons` names the object that adds most.

    Args:
        path: The predictions, in a format of `read_predictions`. A second path in a list is another
            model's, whose disagreement is evidence of the first one's errors.
        min_confidence: The confidence from which the detector reports a box. Keep weaker boxes in
            the files: they are evidence too.
        kind: "logits" if the scores are logits, or a list with one kind for each path.
        data: The data set, or its frames, for ids, drives, times and poses. Those of its frames
            that have no prediction are in `Scores.failed`.
        classes: The classes to score, with equal weights. By default all count, the rare ones less,
            since `select` favours those in turn.
        frame_rate: Frames per second, where neither `data` nor the file names give times; by
            default 10, or 2 for nuScenes results.
    """
    from dal3d.scoring.predictions.evidence import compute_evidence  # Imports numba.

    if not 0 < min_confidence < 1:
        raise ValueError(
            f"min_confidence must be a probability between 0 and 1, got {min_confidence}"
        )
    if frame_rate is not None and not 1 <= frame_rate < math.inf:
        raise ValueError(f"frame_rate must be at least 1 frame per second, got {frame_rate}")
    models = _select_classes(read_detectors(path, kind), classes)
    metadata, failed = FrameMetadata(), dict[FrameId, str]()
    if data is not None:
        if isinstance(data, str | os.PathLike):
            data = open_dataset(data, require_scans=False)
        frames = as_frame_sequence(data)
        models = [model.match(frames.ids) for model in models]
        metadata = FrameMetadata.from_frames(frames.subset(models[0].ids))
        failed = {frame_id: "no prediction" for frame_id in frames.ids if frame_id not in models[0]}
    predictions, second_model = _align_models(*models)

    drives = metadata.drives or predictions.drives
    times, is_assumed = infer_times(predictions, metadata.times, frame_rate)
    poses = None if metadata.poses is None else metadata.poses.numpy()
    timeline = Timeline.from_frames(drives, times, poses, is_assumed=is_assumed)
    box_histogram = _count_boxes(predictions, min_confidence)
    evidence = compute_evidence(
        predictions,
        timeline,
        min_confidence,
        second_model=second_model,
        class_weights=None if classes else _compute_class_weights(box_histogram.sum(0).numpy()),
    )
    if is_assumed:
        times = np.where(evidence.is_tracked, times, np.nan)
    components = {name: torch.from_numpy(term) for name, term in evidence.terms.items()}
    return Scores(
        list(predictions.ids),
        torch.stack(list(components.values())).sum(0),
        positions=torch.arange(len(predictions)),
        components=components,
        box_count=box_histogram.sum(1).int(),
        box_histogram=box_histogram,
        class_scores=torch.from_numpy(evidence.class_scores),
        drives=drives if any(drives) else None,
        times=None if np.isnan(times).all() else torch.from_numpy(times),
        poses=metadata.poses,
        failed=failed,
        plan=f"predictions, with tracks in {evidence.is_tracked.sum():,} of {len(times):,} frames",
        settings={"score": "predictions", "min_confidence": min_confidence},
        reasons=evidence.reasons,
        class_names=list(predictions.class_names),
    )


def _select_classes(
    models: list[PredictedBoxes], classes: Sequence[str] | None
) -> list[PredictedBoxes]:
    """Index the boxes of `models` by `classes`, or else by the first model's classes."""
    if isinstance(classes, str):
        classes = [classes]
    names = {name.casefold(): name for name in reversed(models[0].class_names)}
    other_names = {name.casefold(): name for name in models[-1].class_names}
    if names and other_names and not names.keys() & other_names.keys():
        raise ValueError(
            f"the two models share no class name: {list(models[0].class_names)} and "
            f"{list(models[-1].class_names)}; write the same names in both"
        )
    names = other_names | names
    if len(names) > _MAX_CLASS_COUNT:
        raise ValueError(
            f"predictions may have up to {_MAX_CLASS_COUNT:,} classes, got {len(names):,}; check "
            "the order of the columns"
        )
    for name in classes or ():
        if name.casefold() not in names:
            validate_choice("predicted class", name, sorted(names.values()))
    selected = sorted({names[name.casefold()] for name in classes or names})
    return [model.rename_classes(selected) for model in models]


def _align_models(
    first: PredictedBoxes, second: PredictedBoxes | None = None
) -> tuple[PredictedBoxes, PredictedBoxes | None]:
    """Give `second` the frames of `first`, with the id "" for those that it lacks."""
    if second is None:
        return first, None
    if first.coordinates != second.coordinates and len(first.values) and len(second.values):
        raise ValueError(
            f"the two models' boxes must be in the same coordinates, got {first.coordinates} and "
            f"{second.coordinates}; write both in one format"
        )
    if first.sequences:  # Its file ends at its last box, so the other's may have later frames.
        first = first.match(sorted({*first.ids, *second.ids}))
    if second.ids != first.ids:
        second = second.match(first.ids)
        row_by_id = dict(zip(second.ids, range(len(second)), strict=True))
        second = second.take([row_by_id.get(frame_id, -1) for frame_id in first.ids])
    return first, second


def _compute_class_weights(box_counts: Array) -> Array:
    """Return the square root [C] of each of `box_counts` over the largest, with a lower bound."""
    return np.asarray(np.sqrt(box_counts / box_counts.max(initial=1)).clip(_MIN_CLASS_WEIGHT))


def _count_boxes(predictions: PredictedBoxes, min_confidence: float) -> torch.Tensor:
    """Return [N, C], each frame's boxes of each class that reach `min_confidence`."""
    shape = len(predictions), len(predictions.class_names)
    cells = predictions.box_rows * shape[1] + predictions.classes
    counts = np.bincount(
        cells[predictions.confidences >= np.float32(min_confidence)], None, math.prod(shape)
    )
    return torch.from_numpy(counts.reshape(shape)).float()
