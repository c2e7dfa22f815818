"""Describe the object that contributes most to each frame's score."""

from collections.abc import Sequence

import numpy as np

from dal3d.data.scan import Array
from dal3d.scoring.predictions.objects import Objects

_MIN_CONTRIBUTION = 0.02  # Expected errors; a frame whose objects all have fewer gets no reason.
# By term, for an object that is not reported and for one that is.
_TEMPLATES = {
    "threshold": 2 * ("has confidence {confidence:.2f}, against a threshold of {threshold:g}",),
    "flicker": (
        "is missed here (confidence {confidence:.2f}) but detected in neighbouring frames",
        "is detected here (confidence {confidence:.2f}) but not steadily in neighbouring frames",
    ),
    "jump": 2 * ("jumps {jump:.1f} m from its track",),
    "size_change": 2 * ("changes size between neighbouring frames",),
    "class_change": 2 * ("changes class between neighbouring frames",),
    "disagreement": (
        "is missed here (confidence {confidence:.2f}) but detected by the second model",
        "is detected here (confidence {confidence:.2f}) but not confirmed by the second model",
    ),
}


def describe_frames(
    objects: Objects,
    terms: dict[str, Array],
    class_names: Sequence[str],
    world_poses: Array | None,
    frame_count: int,
    min_confidence: float,
) -> list[str]:
    """Return a reason for each of `frame_count` frames, from the `terms` [M] of `objects`.

    `world_poses` [N, 4, 4], NaN where unknown, is given if the positions are in world coordinates.
    """
    totals = sum(terms.values(), np.zeros(len(objects.rows), np.float32))
    maxima = np.full(frame_count, _MIN_CONTRIBUTION, totals.dtype)
    np.maximum.at(maxima, objects.rows, totals)
    indices = np.flatnonzero(totals == maxima[objects.rows])
    indices = indices[np.unique(objects.rows[indices], return_index=True)[1]]
    best = objects.take(indices)
    templates = [_TEMPLATES[name] for name in terms]
    reasons = [""] * frame_count
    for row, class_index, location, term, is_reported, confidence, jump in zip(
        best.rows.tolist(),
        best.classes.tolist(),
        _format_locations(best.positions, None if world_poses is None else world_poses[best.rows]),
        np.argmax([term[indices] for term in terms.values()], axis=0).tolist(),
        best.is_reported.tolist(),
        best.confidences.tolist(),
        best.changes[:, 0].tolist(),
        strict=True,
    ):
        evidence = templates[term][is_reported].format(
            confidence=confidence, jump=jump, threshold=min_confidence
        )
        reasons[row] = f"{class_names[class_index]} {location} {evidence}"
    return reasons


def _format_locations(positions: Array, world_poses: Array | None) -> list[str]:
    local = positions
    if world_poses is not None:
        offsets = positions - world_poses[:, :2, 3]
        local = np.einsum("nji,nj->ni", world_poses[:, :2, :2], offsets)
    is_world = np.isnan(local[:, 0])
    x, y = np.where(is_world[:, None], positions, local).T.tolist()
    suffixes = (" m", " m in the world")
    return [
        f"at x={x:.1f}, y={y:.1f}{suffixes[index]}"
        for x, y, index in zip(x, y, is_world.tolist(), strict=True)
    ]
