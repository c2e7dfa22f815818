"""The learning curve. A campaign's test set grows, so every round is evaluated on it again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import torch

from dal3d.data import AnnotatedFrame, Annotation, Boxes
from dal3d.data.frame_sequence import FrameSequence
from dal3d.learners import Model
from dal3d.loop.campaign.outside_rounds import BoxesByFrame, evaluate_predictions, load_predictions
from dal3d.loop.campaign.reader import CampaignView
from dal3d.loop.evaluation import compute_evaluation_digest, evaluate_checkpoint
from dal3d.loop.storage.schema import RoundRecord
from dal3d.loop.storage.writer import Store

# Enough for the curve to stay current while a test set is filled in five batches.
MAX_EVALUATED_MODELS = 5

type LabelVersions = dict[str, str]


def update_curve(
    view: CampaignView,
    store: Store,
    frames: FrameSequence,
    device: torch.device,
    restore_models: Callable[[RoundRecord], bool],
    max_models: int | None = None,
) -> None:
    """Store every round's metrics on the test frames of `view` in the note "curve" of `store`.

    With `max_models`, only about that many checkpoints run on new test frames, however many rounds
    there are. The curve keeps its earlier test frames until every round has been evaluated.

    An evaluation error must not block the next batch, so it is stored for the status to report.
    """
    rounds, faults = store.rounds(view.run), list[str]()
    note = {"tests": compute_evaluation_digest(test_set := view.get_test_versions())}
    predictions: dict[int, BoxesByFrame] = {}
    for number in sorted(view.get_prediction_keys(), reverse=True):
        with _collect_fault(faults):
            boxes = load_predictions(view, number)
            # The curve uses the test frames that every outside model has predictions for.
            if covered := {i: version for i, version in test_set.items() if i in boxes}:
                test_set, predictions[number] = covered, boxes
    omitted_count = len(view.get_test_versions()) - len(test_set)
    get_test_frames = cache(lambda: view.labelled(test_set, frames))

    def get_cached_metrics(key: str, versions: LabelVersions) -> dict[str, Any] | None:
        return store.get_cached_metrics(key, compute_evaluation_digest(versions))

    def evaluate_round(record: RoundRecord, versions: LabelVersions) -> dict[str, Any]:
        if record.number in predictions:
            key = view.get_prediction_keys()[record.number]
            if (metrics := get_cached_metrics(key, versions)) is None:
                labels = {f.id: cast(Boxes, f.boxes) for f in get_test_frames().subset(versions)}
                metrics = evaluate_predictions(predictions[record.number], labels)
                store.cache_metrics(key, compute_evaluation_digest(versions), metrics)
            return metrics
        if not (record.models and versions):
            return {}
        if (metrics := get_cached_metrics(record.models[0], versions)) is not None:
            return metrics
        if not restore_models(record):
            raise ValueError(
                f"the checkpoint of round {record.number} was deleted, and its labels or settings "
                "have changed since"
            )
        load_frames = partial(_restrict_classes, get_test_frames().subset(versions))
        return evaluate_checkpoint(store, record.models[0], versions, load_frames, device)

    def find_unevaluated(versions: LabelVersions) -> list[RoundRecord]:
        return [r for r in rounds if r.models and get_cached_metrics(r.models[0], versions) is None]

    curve, shown, target = view.get_curve(), test_set, test_set
    if max_models and len(find_unevaluated(test_set)) > max_models:
        earlier_shown, earlier_target = curve.get("shown", {}), curve.get("target", {})
        if earlier_shown and earlier_shown.items() <= test_set.items():  # None was corrected.
            if earlier_target != earlier_shown and earlier_target.items() <= test_set.items():
                target = earlier_target
            # A deleted checkpoint is restored, or reported, once the curve needs it.
            queue = [
                r for r in find_unevaluated(target) if store.get_model_path(r.models[0]).exists()
            ]
            for record in queue[:max_models]:
                with _collect_fault(faults):
                    evaluate_round(record, target)
            shown = earlier_shown if len(queue) > max_models else target
    metrics: list[dict[str, Any]] = [{} for _ in rounds]
    for record in rounds:
        with _collect_fault(faults):
            metrics[record.number] = evaluate_round(record, shown)
    counts = {"frames": len(shown), "rounds": len(rounds), "omitted": omitted_count}
    counts["deferred"] = len(test_set) - len(shown)
    results = {"fault": next(iter(faults), None), "metrics": metrics}
    store.set_note("curve", note | counts | results | {"shown": shown, "target": target})


@contextmanager
def _collect_fault(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        faults.append(str(error))


def is_curve_stale(view: CampaignView, round_count: int) -> bool:
    """Return whether the curve of `view` covers other test frames or not `round_count` rounds."""
    curve, digest = view.get_curve(), compute_evaluation_digest(view.get_test_versions())
    return (curve.get("tests"), curve.get("rounds")) != (digest, round_count)


def _restrict_classes(frames: FrameSequence, model: Model) -> FrameSequence:
    """Hide the classes of `frames` that were added after `model` was trained."""
    names = model.learner.label_names
    if not 0 < len(names) < len(frames.class_names):
        return frames
    restricted = (
        replace(frame, labels=partial(_keep_classes, frame, names))
        for frame in cast(Iterable[AnnotatedFrame], frames)
    )
    return FrameSequence(restricted, names)


def _keep_classes(frame: AnnotatedFrame, names: tuple[str, ...]) -> Annotation:
    """Return the annotation of `frame` in the classes `names`, a prefix of the campaign's."""
    annotation = frame.annotation
    if (boxes := annotation.boxes) is not None:
        rows = [row for row, name in enumerate(boxes.names) if name in names]
        return Annotation.from_boxes(Boxes(boxes.values[rows], tuple(boxes.names[r] for r in rows)))
    assert annotation.classes is not None
    return annotation.restrict(annotation.classes < len(names))
