"""A summary of a campaign's progress. Field names are keys of `dal3d campaign status --json`."""

from collections import Counter
from dataclasses import dataclass, field
from functools import reduce

from dal3d.data import Annotation
from dal3d.data.region import is_region_id
from dal3d.loop.campaign.batches.staging import find_unwritten_ids
from dal3d.loop.campaign.curve import is_curve_stale
from dal3d.loop.campaign.labels.history import EventHistory
from dal3d.loop.campaign.labels.store import get_labels_path, load_annotation
from dal3d.loop.campaign.propagated import PropagatedLabels, get_propagated_labels
from dal3d.loop.campaign.reader import CampaignView, ExportedBatch
from dal3d.loop.campaign.updates.point_merge import distribute_costs
from dal3d.loop.evaluation import flatten_metrics
from dal3d.loop.oracle import LabelStatus
from dal3d.loop.splits import HeldOut, find_held_out_drives
from dal3d.loop.storage.schema import RoundRecord
from dal3d.loop.units import get_frame_id


@dataclass(frozen=True)
class AnnotationCost:
    """A number of `frames`, and of the `boxes` in them (instances, for point labels).

    regions: those that were labelled separately. Their frames count among `frames`.
    points: those that a person labelled; None for boxes, and with labels from format version 1.
    """

    frames: int
    boxes: int
    regions: int = 0
    points: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class BatchStatus:
    """An exported batch of `frames` frames, of which `waiting` still await labels.

    regions, waiting_regions: the same for its regions, if it has any.
    """

    number: int
    folder: str
    frames: int
    waiting: int
    regions: int = 0
    waiting_regions: int = 0


@dataclass(frozen=True, kw_only=True)
class CampaignStatus:
    """Frame counts, annotation cost and the learning curve.

    counts: frames in "pool", "sent", "labelled" and "rejected"; the rest are "held out".
        A frame stays in the pool while only regions of it are sent or labelled.
    region_counts: regions in "sent", "labelled" and "rejected".
    propagate: whether labels are propagated.
    propagated: their size; None until a training or an export has derived them from the labels.
    costs: of the labels requested for "training" and "test", and of those "given" with the data.
        Rejected labels still count.
    unwritten: the frame count of a batch whose export was interrupted.
    rounds: the learning curve, evaluated on `test_frames` frames.
    omitted_test_frames: further labelled test frames, for which a round has no prediction.
    deferred_test_frames: further ones, on which not every round has been evaluated yet.
    fault: the error message, if the evaluation failed.
    held_drives: the drives that test frames come from.
    whole_drives: whether each of those drives is held out entirely.
    behind: whether there are labels that the curve does not reflect yet.
    model: the path of the latest checkpoint; None if the last round is an outside model's.
    user_metric_names: the names of the metrics that the user supplied.
    """

    counts: dict[str, int]
    region_counts: dict[str, int]
    propagate: bool
    propagated: PropagatedLabels | None
    costs: dict[str, AnnotationCost]
    batches: list[BatchStatus]
    unwritten: int
    rounds: list[RoundRecord]
    test_frames: int
    omitted_test_frames: int
    deferred_test_frames: int
    fault: str | None
    held_drives: list[str]
    whole_drives: bool
    behind: bool
    model: str | None
    user_metric_names: list[str]


def compute_status(view: CampaignView) -> CampaignStatus:
    """Summarise `view`. This needs neither the scans nor the learner's code."""
    held_out, frame_drives = view.get_held_out(), view.store.get_frame_drives()
    counts = Counter(
        "held out" if state == "pool" and frame_id in held_out else state
        for frame_id, state in view.get_states().items()
    )
    history = view.load_history()
    region_counts = Counter(history.get_state(i) for i in history.events if i not in frame_drives)
    batches, pending_ids = view.get_exported_batches(), view.get_pending_ids()
    rounds, curve = view.get_rounds(), view.get_curve()
    held_drives = dict.fromkeys(
        frame_drives[frame_id] for frame_id, part in held_out.items() if part == "test"
    )
    return CampaignStatus(
        counts={key: counts[key] for key in ("pool", "sent", "labelled", "rejected", "held out")},
        region_counts={key: region_counts[key] for key in ("sent", "labelled", "rejected")},
        propagate=view.config.propagate,
        propagated=get_propagated_labels(view),
        costs=_compute_costs(view, held_out),
        batches=[_summarise_batch(batch, pending_ids[batch.number]) for batch in batches],
        unwritten=len(set(map(get_frame_id, find_unwritten_ids(view)))),
        rounds=rounds,
        test_frames=curve.get("frames", 0),
        omitted_test_frames=curve.get("omitted", 0),
        deferred_test_frames=curve.get("deferred", 0),
        fault=curve.get("fault"),
        held_drives=list(held_drives),
        whole_drives=held_drives.keys() <= find_held_out_drives(frame_drives, held_out),
        behind=_has_new_labels(view, rounds)
        or (bool(rounds) and is_curve_stale(view, len(rounds))),
        model=str(view.store.get_model_path(rounds[-1].models[0]))
        if rounds and rounds[-1].models
        else None,
        user_metric_names=sorted(
            {n for r in view.store.rounds(view.run) for n in flatten_metrics(r.metrics)}
        ),
    )


def _compute_costs(view: CampaignView, held_out: HeldOut) -> dict[str, AnnotationCost]:
    history = view.load_history()
    labels: dict[str, dict[str, LabelStatus]] = {"training": {}, "test": {}, "given": {}}
    for frame_id, unit_ids in history.unit_ids.items():
        sent_ids = {i for i in unit_ids if any(e.state == "sent" for e in history.events[i])}
        requested_use = "test" if frame_id in held_out else "training"
        for unit_id, status in _load_frame_costs(view, history, frame_id).items():
            was_sent = bool(sent_ids) if unit_id == frame_id else unit_id in sent_ids
            labels[requested_use if was_sent else "given"][unit_id] = status
    totals = {use: RoundRecord.from_labels(0, labels[use], {}, (), 0) for use in labels}
    return {
        use: AnnotationCost(r.frames, r.boxes, r.regions, r.points) for use, r in totals.items()
    }


def _load_frame_costs(
    view: CampaignView, history: EventHistory, frame_id: str
) -> dict[str, LabelStatus]:
    """Return the cost of each unit of `frame_id` that ever had labels. No label counts twice."""
    events = sorted(filter(None, map(history.get_last_labels, history.unit_ids[frame_id])))
    statuses = {event.id: event.to_status() for event in events}
    # Rejecting a region moves the costs that it shared with its frame to the remaining regions.
    if len(versions := dict.fromkeys(event.version for event in events)) > 1:
        loaded = [load_annotation(get_labels_path(view.directory, v)) for v in versions]
        same_scan = (item for item in loaded if item.origins.shape == loaded[-1].origins.shape)
        statuses = distribute_costs(frame_id, statuses, reduce(Annotation.merge, same_scan))
    return {frame_id: statuses[frame_id]} if frame_id in statuses else statuses


def _summarise_batch(batch: ExportedBatch, pending_ids: list[str]) -> BatchStatus:
    frames, waiting = (len(set(map(get_frame_id, ids))) for ids in (batch.ids, pending_ids))
    regions = (sum(map(is_region_id, ids)) for ids in (batch.ids, pending_ids))
    return BatchStatus(batch.number, batch.folder, frames, waiting, *regions)


def _has_new_labels(view: CampaignView, rounds: list[RoundRecord]) -> bool:
    """Return whether the training set of `view` may differ from that of the last of `rounds`."""
    if not (labels := view.get_training_labels()) or not rounds:
        return bool(labels)
    if labels != view.get_training_labels(seen := rounds[-1].seen):
        return True
    if not (view.config.propagate and rounds[-1].models):
        return False
    history = view.load_history()  # A rejected frame receives no propagated labels.
    return any(
        (history.get_state(i) == "rejected") != (history.get_state(i, seen) == "rejected")
        for i in history.unit_ids.keys() - view.get_held_out().keys()
    )
