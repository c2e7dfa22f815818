"""Split each object's probability of an error into named terms."""

from dataclasses import replace

import numpy as np

from dal3d.data.scan import Array
from dal3d.scoring.predictions import tracking
from dal3d.scoring.predictions.objects import Objects, sigmoid

TEMPORAL_TERMS = ("flicker", "jump", "size_change", "class_change")
# For each column of `Objects.changes`: the change that is noise, the change that counts fully, and
# the fraction of a missed object that it then counts as.
_CHANGE_SCALES = {
    "jump": (0.4, 1.2, 0.4),
    "size_change": (0.1, 0.3, 0.4),
    "class_change": (0, 1, 0.8),
}
_MATCH_METRES = 2.0
_SHIFT_SCALE = (0.5, _MATCH_METRES, 0.4)
_UNSEEN_LOG_ODDS = -3.0  # That an object exists where the first model has no box or track.
_SECOND_MODEL_WEIGHT = 3.0  # The range of the log odds that a second model adds.


def compute_terms(objects: Objects) -> dict[str, Array]:
    """Return the terms [M] of `objects` for one model: "threshold" and `TEMPORAL_TERMS`."""
    probabilities = sigmoid(objects.log_odds)
    threshold = np.minimum(probabilities, objects.prior)
    terms = {"threshold": threshold, "flicker": probabilities - threshold}
    for (name, scale), changes in zip(_CHANGE_SCALES.items(), objects.changes.T, strict=True):
        terms[name] = (1 - probabilities) * _apply_ramp(changes, *scale)
    return terms


def compare_models(
    objects: Objects, others: Objects, has_others: Array
) -> tuple[Objects, dict[str, Array]]:
    """Revise `objects` by a second model's `others`, in the frames of the mask `has_others` [N].

    Returns `objects`, followed by those that only the second model reports, and their terms.
    """
    other_offsets, other_rows = _get_match_inputs(others, len(has_others))
    partners = tracking.match_objects(
        *_get_match_inputs(objects, len(has_others)),
        other_offsets,
        other_rows,
        tracking.sort_within_frames(other_offsets, other_rows[:, 0]),
        _MATCH_METRES,
    )
    is_extra = others.is_reported.copy()
    is_extra[partners[partners >= 0]] = False
    extra = others.take(is_extra)
    zeros = np.zeros(len(extra.rows), np.float32)
    objects = objects.concatenate(
        replace(
            extra,
            confidences=zeros,
            is_reported=zeros > 0,
            prior=zeros,
            log_odds=zeros + _UNSEEN_LOG_ODDS,
            changes=np.zeros_like(extra.changes),
        )
    )
    partners = np.append(partners, np.flatnonzero(is_extra))

    # The second model's probability that the object exists moves the log odds either way.
    existence = np.append(others.compute_existence(), np.float32(0))[partners]
    votes = np.where(objects.is_reported, 0.5 - existence, existence - 0.5)
    revised = sigmoid(objects.log_odds + _SECOND_MODEL_WEIGHT * votes * has_others[objects.rows])
    terms = compute_terms(objects)
    terms["flicker"][len(partners) - len(zeros) :] = 0
    terms["threshold"] = np.minimum(terms["threshold"], revised)
    terms["flicker"] = np.minimum(terms["flicker"], revised - terms["threshold"])
    terms["disagreement"] = revised - terms["threshold"] - terms["flicker"]

    paired = np.flatnonzero(objects.is_reported & np.append(others.is_reported, False)[partners])
    distances = np.hypot(*(objects.positions[paired] - others.positions[partners[paired]]).T)
    differences = _apply_ramp(distances, *_SHIFT_SCALE)
    differences += 0.5 * (objects.classes[paired] != others.classes[partners[paired]])
    terms["disagreement"][paired] += (1 - revised[paired]) * differences
    return objects, terms


def _get_match_inputs(objects: Objects, frame_count: int) -> tuple[Array, Array]:
    groups = (2 * objects.classes + objects.is_reported).astype(np.float32)
    offsets = np.searchsorted(objects.rows, np.arange(frame_count + 1))
    return offsets, np.column_stack([objects.positions, groups])


def _apply_ramp(values: Array, start: float, end: float, height: float) -> Array:
    return np.asarray(height * ((values - start) / (end - start)).clip(0, 1))
