"""The temporal score of the detections that `score_pool` finds."""

import warnings
from dataclasses import replace

import numpy as np
import torch

from dal3d.scoring.predictions.boxes import PredictedBoxes
from dal3d.scoring.predictions.evidence import compute_evidence
from dal3d.scoring.predictions.terms import TEMPORAL_TERMS
from dal3d.scoring.predictions.timeline import DEFAULT_FRAME_RATE, Timeline
from dal3d.scoring.results.scores import Scores


def add_temporal_score(scores: Scores) -> Scores:
    """Return `scores` with the component "temporal" and its reasons, from `scores.detections`.

    Frames without times are taken to be consecutive. If their boxes form no tracks, this raises
    ValueError, or warns if another score still ranks the frames.
    """
    predictions, min_confidence = _convert_detections(scores), scores.settings["min_confidence"]
    times, is_assumed = scores.times, False
    if times is None or times.isnan().all():
        assert scores.positions is not None
        times, is_assumed = scores.positions.double() / DEFAULT_FRAME_RATE, True
    poses = None if scores.poses is None else scores.poses.numpy()
    timeline = Timeline.from_frames(predictions.drives, times.numpy(), poses, is_assumed=is_assumed)
    evidence = compute_evidence(predictions, timeline, min_confidence, term_names=TEMPORAL_TERMS)
    if not evidence.is_tracked.any() and (predictions.confidences >= min_confidence).any():
        message = (
            "score='temporal' needs consecutive frames of a drive, but the detections in the "
            f"{len(scores):,} frames form no tracks; check the pool's order, drives and times"
        )
        if len(scores.settings["score"]) == 1:
            raise ValueError(message)
        warnings.warn(message, stacklevel=1)
    values = torch.from_numpy(np.sum(list(evidence.terms.values()), axis=0))
    components = scores.components | {"temporal": values}
    return replace(scores, components=components, reasons=evidence.reasons)


def _convert_detections(scores: Scores) -> PredictedBoxes:
    assert scores.detections is not None
    is_box = scores.detections[..., 7] > 0
    table = scores.detections[is_box].numpy()
    classes = table[:, 8].astype(np.int32)
    names = scores.class_names or [f"Class {i}" for i in range(classes.max(initial=0) + 1)]
    return PredictedBoxes(
        list(map(str, scores.ids)),
        np.append(0, is_box.sum(1).cumsum(0)),
        table[:, :7],
        table[:, 7],
        classes,
        tuple(names),
        "lidar",
        scores.drives or [""] * len(scores),
    )
