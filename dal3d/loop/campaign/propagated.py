"""The size of the propagated labels, which `status` reports without reading a scan.

The labels themselves are derived from the current labels of their sources whenever they are used.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dal3d.common.hashing import compute_digest
from dal3d.data import AnnotatedFrame, Frame, LabelOrigin
from dal3d.loop.campaign.reader import CampaignView
from dal3d.loop.storage.writer import Store


@dataclass(frozen=True)
class PropagatedLabels:
    """The number of `points` with a propagated label, and of the `frames` that contain them."""

    frames: int
    points: int


def record_propagated_labels(
    view: CampaignView, store: Store, get_training_set: Callable[[], Iterable[Frame]]
) -> None:
    """Count the propagated labels of `view` in a note of `store`, unless that is up to date.

    `get_training_set` returns `view.training_set()`, which the caller may have derived already.
    """
    if view.config.propagate and get_propagated_labels(view) is None:
        digest = _compute_input_digest(view)
        counts = list(filter(None, _count_propagated_points(get_training_set())))
        store.set_note(
            "propagated", {"input": digest, "frames": len(counts), "points": sum(counts)}
        )


def get_propagated_labels(view: CampaignView) -> PropagatedLabels | None:
    """Return the recorded counts of `view`; None if there are none, or the labels have changed."""
    note = view.store.get_note("propagated") if view.config.propagate else None
    is_current = note and note["input"] == _compute_input_digest(view)
    return PropagatedLabels(note["frames"], note["points"]) if note and is_current else None


def _count_propagated_points(frames: Iterable[Frame]) -> Iterable[int]:
    annotations = (frame.annotation for frame in frames if isinstance(frame, AnnotatedFrame))
    return (annotation.count_points(LabelOrigin.PROPAGATED) for annotation in annotations)


def _compute_input_digest(view: CampaignView) -> str:
    versions = {unit_id: status.version for unit_id, status in view.get_training_labels().items()}
    return compute_digest([json.dumps([versions, view.get_trainable_ids()])])
