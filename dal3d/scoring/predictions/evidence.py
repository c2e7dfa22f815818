"""Turn one or two models' boxes into each frame's score terms."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from dal3d.data.scan import Array
from dal3d.scoring.predictions.boxes import WEAK_FRACTION, PredictedBoxes
from dal3d.scoring.predictions.objects import Objects, find_objects
from dal3d.scoring.predictions.reasons import describe_frames
from dal3d.scoring.predictions.terms import compare_models, compute_terms
from dal3d.scoring.predictions.timeline import Timeline

_MAX_FRAME_BOXES = 2000
# A frame's expected errors are divided by (1 + objects / 2) to this power, since each object takes
# time to label.
_COST_EXPONENT = 0.3


@dataclass(frozen=True)
class FrameEvidence:
    """For N frames in the predictions' order.

    Attributes:
        terms: float32 [N] by name; the score is their sum.
        class_scores: float32 [N, C], the score by class.
        reasons: The object that contributes most, or "".
        is_tracked: [N], whether the temporal terms apply.
    """

    terms: dict[str, Array]
    class_scores: Array
    reasons: list[str]
    is_tracked: Array


def compute_evidence(
    predictions: PredictedBoxes,
    timeline: Timeline,
    min_confidence: float,
    *,
    second_model: PredictedBoxes | None = None,
    term_names: Collection[str] | None = None,
    class_weights: Array | None = None,
) -> FrameEvidence:
    """Score the frames of `predictions` by the terms `term_names`, by default all.

    `second_model` has the same classes and frames, with the id "" for each that it lacks.
    `class_weights` [C] multiplies the terms of each class's objects.
    """
    frame_count, class_count = len(predictions), len(predictions.class_names)
    objects, is_tracked = _find_sorted_objects(predictions, timeline, min_confidence)
    if second_model is None:
        terms = compute_terms(objects)
    else:
        others, _ = _find_sorted_objects(second_model, timeline, min_confidence)
        has_others = np.fromiter(map(bool, second_model.ids), bool, frame_count)
        objects, terms = compare_models(objects, others, has_others[timeline.order])
    terms = {name: term for name, term in terms.items() if not term_names or name in term_names}
    if class_weights is not None:
        object_weights = class_weights[objects.classes]
        for name in terms.keys() - {"class_change"}:  # That one involves two classes.
            terms[name] *= object_weights

    rows = timeline.order[objects.rows]
    weights = (
        1 + np.bincount(rows, objects.compute_existence(), frame_count) / 2
    ) ** -_COST_EXPONENT
    class_scores = np.bincount(
        rows * class_count + objects.classes, sum(terms.values()), frame_count * class_count
    ).reshape(frame_count, class_count)
    world_poses = None
    if predictions.coordinates == "world":
        poses = np.eye(4) if timeline.poses is None else timeline.poses
        world_poses = np.where(timeline.has_pose[:, None, None], poses, np.nan)
    reasons = describe_frames(
        objects, terms, predictions.class_names, world_poses, frame_count, min_confidence
    )
    ranks = np.argsort(timeline.order)
    return FrameEvidence(
        {
            name: (np.bincount(rows, term, frame_count) * weights).astype(np.float32)
            for name, term in terms.items()
        },
        (class_scores * weights[:, None]).astype(np.float32),
        [reasons[rank] for rank in ranks.tolist()],
        is_tracked[ranks],
    )


def _find_sorted_objects(
    predictions: PredictedBoxes, timeline: Timeline, min_confidence: float
) -> tuple[Objects, Array]:
    is_kept = predictions.confidences >= np.float32(WEAK_FRACTION * min_confidence)
    predictions = predictions.filter_boxes(is_kept)
    counts = np.diff(predictions.offsets)
    if counts.max() > _MAX_FRAME_BOXES:
        raise ValueError(
            f"a frame may have up to {_MAX_FRAME_BOXES:,} boxes of confidence "
            f"{WEAK_FRACTION * min_confidence:g} or more, got {counts.max():,} in "
            f"{predictions.ids[counts.argmax()]!r}; apply non-maximum suppression first"
        )
    return find_objects(predictions.take(timeline.order), timeline, min_confidence)
