"""Rounds of a model that was trained outside dal3d, and their evaluation.

Such a round has no checkpoint. It stores the user's metrics, and the model's boxes on all present
and planned test frames, so that it can be evaluated again as they are labelled.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dal3d.common.atomic_io import write_atomically
from dal3d.common.hashing import compute_digest
from dal3d.data import Boxes
from dal3d.data.frame_sequence import FrameSequence
from dal3d.data.labelling import ClassNames, are_boxes_close
from dal3d.learners.detector.evaluation import compute_detection_metrics
from dal3d.loop.campaign.batches.export import keep_known_boxes, sample_test_ids
from dal3d.loop.campaign.labels.store import load_arrays
from dal3d.loop.campaign.reader import CampaignView
from dal3d.loop.scorers import Scorer
from dal3d.loop.storage.schema import RoundRecord
from dal3d.loop.storage.writer import Store

type BoxesByFrame = dict[str, Boxes]

_SCORE_TOLERANCE = 2e-3


def _predict_test_frames(view: CampaignView, frames: FrameSequence, scorer: Scorer) -> BoxesByFrame:
    """Return the boxes of `scorer` on the test frames that are labelled, sent or yet to be sent."""
    states, classes = view.get_states(), ClassNames(view.config.class_names)
    available_ids = set(frames.ids)
    used_ids = (
        frame_id
        for frame_id, part in view.get_held_out().items()
        if part == "test" and states[frame_id] in ("sent", "labelled") and frame_id in available_ids
    )
    predictions = {}
    for frame in frames.subset(
        sorted([*used_ids, *sample_test_ids(view, frames)])
    ).without_labels():
        if isinstance(boxes := scorer.predict(frame), Boxes) and boxes.scores is not None:
            predictions[frame.id] = keep_known_boxes(boxes, classes)
    return predictions


def record_round(
    view: CampaignView,
    store: Store,
    frames: FrameSequence,
    scorer: Scorer | None,
    metrics: Mapping[str, Any] | None = None,
    number: int | None = None,
) -> RoundRecord | None:
    """Store the results of `scorer`, and `metrics`, as round `number`; None if there are none.

    By default they update the round of their model, or else the last one if the labels are the
    same, and otherwise add one.
    """
    predictions = _predict_test_frames(view, frames, scorer) if scorer else {}
    metrics = metrics or {}
    has_evaluate = scorer and type(scorer).evaluate is not Scorer.evaluate
    if scorer and has_evaluate and (test_ids := view.get_test_versions()):
        metrics = {**scorer.evaluate(view.labelled(test_ids, frames)), **metrics}
    metrics, rounds = _convert_metrics(metrics), store.rounds(view.run)
    if not (predictions or metrics):
        return None
    if number is None:
        record = _find_round(view, rounds, predictions, metrics)
    elif 0 <= number < len(rounds) and not rounds[number].models:
        record = rounds[number]
    else:
        numbers = [record.number for record in rounds if not record.models]
        raise ValueError(f"round must be that of an outside model, one of {numbers}; got {number}")
    keys = view.get_prediction_keys()
    if predictions:
        stored = _load_readable_predictions(view, record.number)
        if _is_same_model(stored, predictions):
            predictions = stored | predictions
        keys[record.number] = _save_predictions(view, predictions)
    record = replace(record, metrics=record.metrics | metrics)
    with store.transaction():
        store.set_note("predictions", keys)
        store.set_round(view.run, record)
    return record


def load_predictions(view: CampaignView, round_number: int) -> BoxesByFrame:
    if (key := view.get_prediction_keys().get(round_number)) is None:
        return {}
    arrays = load_arrays(_get_predictions_path(view, key))
    bounds = arrays["offsets"].tolist()
    return {
        frame_id: Boxes.from_arrays(
            arrays["values"][rows],
            tuple(arrays["names"][rows].tolist()),
            scores=arrays["scores"][rows],
        )
        for frame_id, rows in zip(
            arrays["ids"].tolist(), map(slice, bounds, bounds[1:]), strict=True
        )
    }


def evaluate_predictions(predictions: BoxesByFrame, labels: Mapping[str, Boxes]) -> dict[str, Any]:
    """Compute BEV and 3D AP on the frames of `labels`, averaged over the classes present in it."""
    if not (class_names := sorted({name for boxes in labels.values() for name in boxes.names})):
        raise ValueError(f"the {len(labels)} test frames hold no box")
    detections = [predictions[frame_id] for frame_id in labels]
    return compute_detection_metrics(list(labels.values()), detections, class_names)


def _find_round(
    view: CampaignView,
    rounds: list[RoundRecord],
    predictions: BoxesByFrame,
    metrics: dict[str, Any],
) -> RoundRecord:
    """Return the model's round among `rounds`, or else a new round on its labels.

    A model trained on the last export, unless the previous round did; then on all labels.
    """
    for record in reversed(rounds if predictions else ()):
        if _is_same_model(_load_readable_predictions(view, record.number), predictions):
            return record
    last_event, export_event = view.get_last_event(), view.store.get_note("export")
    last_round = rounds[-1] if rounds else None
    previous_labels = view.get_training_labels(last_round.seen) if last_round else None
    is_export_new = (
        export_event is not None
        and export_event >= (last_round.seen if last_round else 0)
        and view.get_training_labels(export_event) != previous_labels
    )
    seen = export_event if is_export_new else last_event
    labels = view.get_training_labels(seen)
    if last_round:
        adds_metrics = not last_round.metrics or metrics.items() <= last_round.metrics.items()
        if labels == previous_labels or (adds_metrics and not (predictions or is_export_new)):
            return last_round
    return RoundRecord.from_labels(len(rounds), labels, {}, (), seen)


def _load_readable_predictions(view: CampaignView, round_number: int) -> BoxesByFrame:
    try:
        return load_predictions(view, round_number)
    except (FileNotFoundError, ValueError):  # The curve reports it, and `evaluate` replaces it.
        return {}


def _is_same_model(first: BoxesByFrame, second: BoxesByFrame) -> bool:
    """Return whether both have the same boxes in their common frames, and there is such a box.

    The tolerance covers the rounding of a second inference run, or of another file format.
    """
    pairs = [(first[frame_id], second[frame_id]) for frame_id in first.keys() & second.keys()]
    return any(len(a) for a, _ in pairs) and all(
        are_boxes_close(a, b)
        and _get_scores(a).msort().allclose(_get_scores(b).msort(), atol=_SCORE_TOLERANCE)
        for a, b in pairs
    )


def _get_scores(boxes: Boxes) -> torch.Tensor:
    assert boxes.scores is not None
    return boxes.scores


def _save_predictions(view: CampaignView, predictions: BoxesByFrame) -> str:
    ids, groups = list(predictions), list(predictions.values())
    names = [name for boxes in groups for name in boxes.names]
    tensors = {
        "offsets": torch.tensor([0, *map(len, groups)]).cumsum(0),
        "values": torch.cat([boxes.values for boxes in groups]),
        "scores": torch.cat(list(map(_get_scores, groups))),
    }
    key = compute_digest([*ids, *names, *tensors.values()])
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    with write_atomically(_get_predictions_path(view, key)) as path, path.open("wb") as file:
        np.savez_compressed(file, ids=np.array(ids, str), names=np.array(names, str), **arrays)
    return key


def _get_predictions_path(view: CampaignView, key: str) -> Path:
    return view.directory / "predictions" / f"{key}.npz"


def _convert_metrics(metrics: Mapping[str, Any], is_nested: bool = False) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping) and not is_nested:
            converted[str(name)] = _convert_metrics(value, is_nested=True)
        elif isinstance(value, Real | torch.Tensor) and math.isfinite(value):
            converted[str(name)] = float(value)
        else:
            raise ValueError(f"the metric {name!r} must be a finite number, got {value!r}")
    return converted
