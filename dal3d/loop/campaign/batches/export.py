"""Exporting picks and test frames for the annotation tool, with pre-labels and a manifest."""

import csv
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, groupby
from pathlib import Path
from typing import cast

import torch

from dal3d.common.atomic_io import sync_file
from dal3d.common.csv_io import escape_csv_formula
from dal3d.common.progress import make_progress_bar
from dal3d.data import Annotation, Boxes, LabelOrigin
from dal3d.data.frame_sequence import FrameSequence
from dal3d.data.labelling import Batch, ClassNames, Prelabels, write_batch
from dal3d.learners import Learner, Model
from dal3d.loop.campaign.batches import staging
from dal3d.loop.campaign.config import CampaignConfig, map_prelabel_classes
from dal3d.loop.campaign.labels.store import LabelledFrame, compute_fingerprints
from dal3d.loop.campaign.reader import CampaignView, ExportedBatch
from dal3d.loop.frame_states import FrameStateTracker
from dal3d.loop.oracle import LabelStatus
from dal3d.loop.scorers import Scorer
from dal3d.loop.seeds import derive_seed, shuffle_items
from dal3d.loop.storage.schema import PickRecord
from dal3d.loop.storage.writer import Store
from dal3d.scoring import assign_tracks

_TEST_REASON = "Sampled at random from the held-out frames, to evaluate the models."


def sample_test_ids(view: CampaignView, frames: FrameSequence) -> list[str]:
    """Return, in export order, the held-out `frames` that would complete the test set of `view`."""
    config, states, drives = view.config, view.get_states(), view.store.get_frame_drives()
    ids = [frame_id for frame_id, part in view.get_held_out().items() if part == "test"]
    # The drives held out at the start share the quota under None; each later one has its own.
    groups = {i: drives[i] if drives[i] in config.later_tests else None for i in ids}
    quotas = Counter[str | None]({None: config.test_frames})
    for drive, count in config.later_tests.items():
        quotas[drive] = count
    quotas.subtract(groups[i] for i in ids if states[i] in ("sent", "labelled"))
    sample, available_ids = [], set(frames.ids)
    for frame_id in shuffle_items(ids, derive_seed(config.seed, "test frames")):
        if (
            states[frame_id] == "pool"
            and frame_id in available_ids
            and quotas[groups[frame_id]] > 0
        ):
            quotas[groups[frame_id]] -= 1
            sample.append(frame_id)
    return sample


def export_batch(
    view: CampaignView,
    store: Store,
    destination: Path,
    frames: FrameSequence,
    model: Model | Scorer | None,
    progress: bool,
) -> ExportedBatch:
    """Write the unexported picks, pre-labelled by `model`, and test frames to `destination`."""
    config, picks, query = view.config, view.get_unexported_picks(), store.get_batches(view.run)[-1]
    number, test_count = len(view.get_exported_batches()) + 1, store.get_note("staging")["tests"]
    train_ids, test_ids = [pick.id for pick in picks], sample_test_ids(view, frames)[:test_count]
    try:
        path = staging.begin_staging(view, store, destination, test_count)
        name = staging.get_batch_name(view, number)
        frame_picks = {pick.frame_id: pick for pick in reversed(picks)}  # Each frame's best.
        groups = groupby(sorted(frame_picks.values()), lambda pick: pick.clip or pick.id)
        units = [[pick.frame_id for pick in group] for _, group in groups]
        frames = frames.subset(_interleave_ids(units, test_ids))
        clips = units if picks[0].clip else []
        regions = [region for pick in picks if (region := pick.region)]
        fingerprints = compute_fingerprints(frames)
        prelabels = _predict_prelabels(model, frames, set(test_ids), config)
        prelabels = _merge_stored_labels(_link_clips(prelabels, frames, clips), frames, view)
        with make_progress_bar(
            prelabels, "writing", total=len(frames), unit="frame", disable=not progress
        ) as bar:
            manifest = write_batch(
                config.tool,
                path,
                frames,
                config.class_names,
                bar,
                name=name,
                clips=clips,
                regions=regions,
            )
        _write_manifest_csv(path / "manifest.csv", manifest, frame_picks, query.scored > 0)
        if regions:
            _write_regions_csv(path / "regions.csv", manifest, picks, query.scored > 0)
        for file in filter(Path.is_file, path.rglob("*")):
            sync_file(file)
        with store.transaction():
            ids = (*train_ids, *test_ids)
            batch = ExportedBatch(number, str(destination), query.number, ids, len(test_ids))
            staging.record_batch(view, store, batch)
            entries = tuple(replace(entry, sent="") for entry in manifest.frames)
            store.set_note(f"batch-{number}", replace(manifest, frames=entries).to_json())
            for entry in manifest.frames:
                if entry.sent:
                    store.set_note(f"sent {entry.name}", entry.sent)
            keys = ((entry.id, entry.name) for entry in manifest.frames)
            store.set_fingerprints(dict(zip(keys, fingerprints, strict=True)))
            states = view.get_states()  # Another process may have imported labels.
            sent = {i: LabelStatus("sent") for i in test_ids if states[i] == "pool"}
            FrameStateTracker(store, view.test_run).record(sent)
    except (OSError, ValueError, TypeError) as error:
        staging.discard_staging(view)
        error.add_note(
            f"(Batch {number} is picked, but not written to {destination}. Fix the error, or "
            "reject the frame that caused it, and request the next batch again.)"
        )
        raise
    return staging.publish_batch(view, store, path, destination)


def keep_known_boxes(boxes: Boxes, classes: ClassNames, min_confidence: float = 0.0) -> Boxes:
    """Return those of the predicted `boxes` that are of `classes` and reach `min_confidence`."""
    is_kept = torch.tensor([name in classes for name in boxes.names], dtype=torch.bool)
    scores = None if boxes.scores is None else boxes.scores.detach().cpu().float()
    if scores is not None:
        is_kept &= scores >= min_confidence
    names = tuple(map(classes.get_canonical_name, compress(boxes.names, is_kept.tolist())))
    return Boxes(
        boxes.values.detach().cpu().float()[is_kept],
        names,
        scores=None if scores is None else scores[is_kept],
        tracks=None if boxes.tracks is None else boxes.tracks.cpu()[is_kept],
    )


def _interleave_ids(train_units: list[list[str]], test_ids: list[str]) -> list[str]:
    """Merge `train_units` and `test_ids` in order, so that every prefix has both in proportion."""
    groups = train_units, [[frame_id] for frame_id in test_ids]
    positions = [(n / len(units), unit) for units in groups for n, unit in enumerate(units, 1)]
    return [i for _, unit in sorted(positions, key=lambda item: item[0]) for i in unit]


def _predict_prelabels(
    model: Model | Scorer | None, frames: FrameSequence, test_ids: set[str], config: CampaignConfig
) -> Iterator[Prelabels]:
    """Yield each frame's pre-labels. `test_ids` get none, which would bias their labels."""
    classes = ClassNames(config.class_names)
    if isinstance(model, Scorer):
        for frame in frames.without_labels():
            predicted = None if frame.id in test_ids else model.predict(frame)
            if isinstance(predicted, Boxes):
                predicted = keep_known_boxes(predicted, classes, model.min_confidence)
            yield predicted
        return
    if model is None or type(model.learner).predict is Learner.predict:
        yield from [None] * len(frames)
        return
    class_map = map_prelabel_classes(model.learner, classes, config.labels)
    lookup = torch.tensor([classes.names.index(name) for name in class_map.values()])
    for frame in frames:
        if frame.id in test_ids:
            yield None
        elif isinstance(labels := model.predict(frame), Boxes):
            yield replace(labels, names=tuple(class_map.get(name, name) for name in labels.names))
        else:
            yield lookup[torch.as_tensor(labels).cpu()] if config.labels == "points" else labels


def _merge_stored_labels(
    prelabels: Iterator[Prelabels], frames: FrameSequence, view: CampaignView
) -> Iterator[Prelabels]:
    """Yield the `prelabels` of `frames`, below the labels that a frame has from earlier regions."""
    labelled = view.labelled(filter(view.load_history().get_labelled_ids, frames.ids), frames)
    labelled_ids = set(labelled.ids)
    for frame_id, predicted in zip(frames.ids, prelabels, strict=True):
        if view.config.labels != "points" or frame_id not in labelled_ids:
            yield predicted
            continue
        frame = cast(LabelledFrame, labelled[frame_id])
        frame.verify_scan()
        if predicted is None:
            yield frame.annotation
        else:
            annotation = Annotation.from_point_labels(predicted, origin=LabelOrigin.PRELABEL)
            yield annotation.merge(frame.annotation)


def _link_clips(
    prelabels: Iterator[Prelabels], frames: FrameSequence, clips: list[list[str]]
) -> Iterator[Prelabels]:
    """Yield the `prelabels` of `frames`, with track ids for the boxes of `clips` that lack them."""
    clip_by_id = {frame_id: clip[0] for clip in clips for frame_id in clip}
    pairs = zip(frames, prelabels, strict=True)
    for clip, group in groupby(pairs, lambda pair: clip_by_id.get(pair[0].id)):
        if clip is None:
            yield from (labels for _, labels in group)
            continue
        by_id = {frame.id: labels for frame, labels in group}
        boxes = {i: labels for i, labels in by_id.items() if isinstance(labels, Boxes)}
        if len(boxes) > 1 and not any(map(_has_tracks, boxes.values())):
            by_id |= zip(boxes, assign_tracks(frames.subset(boxes), [*boxes.values()]), strict=True)
        yield from by_id.values()


def _has_tracks(boxes: Boxes) -> bool:
    return boxes.tracks is not None and bool((boxes.tracks >= 0).any())


def _write_manifest_csv(
    path: Path, manifest: Batch, picks_by_id: Mapping[str, PickRecord], is_scored: bool
) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["rank", "id", "file", "use", "score", "reason", "sha256", "clip"])
        for rank, entry in enumerate(manifest.frames, 1):
            use, score, reason, clip = "test", None, _TEST_REASON, ""
            if pick := picks_by_id.get(entry.id):
                use, score, reason = "train", pick.score if is_scored else None, pick.reason
                clip = escape_csv_formula(pick.clip or "")
            id_cell, reason_cell = escape_csv_formula(entry.id), escape_csv_formula(reason)
            writer.writerow(
                [rank, id_cell, entry.scan, use, score, reason_cell, entry.sha256, clip]
            )


def _write_regions_csv(
    path: Path, manifest: Batch, picks: Sequence[PickRecord], is_scored: bool
) -> None:
    scan_files = {entry.id: entry.scan for entry in manifest.frames}
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["rank", "id", "file", "xmin", "ymin", "xmax", "ymax", "score", "reason"])
        for rank, pick in enumerate(picks, 1):
            bounds = (f"{edge:.10g}" for edge in (pick.region and pick.region.bounds) or ())
            names = escape_csv_formula(pick.id), scan_files[pick.frame_id]
            score = pick.score if is_scored else None
            writer.writerow([rank, *names, *bounds, score, escape_csv_formula(pick.reason)])
