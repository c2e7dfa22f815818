"""Importing labels from an annotation tool or a data set: classify each frame's, and store them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dal3d.common.progress import make_progress_bar
from dal3d.data import Annotation, Boxes, Frame
from dal3d.data.frame_sequence import FrameSequence
from dal3d.data.labelling import ClassNames, ImportedLabels, are_boxes_close, untouched
from dal3d.data.labelling.sent_labels import from_label_pairs
from dal3d.loop.campaign.config import CampaignConfig
from dal3d.loop.campaign.labels.store import compute_fingerprints, compute_version
from dal3d.loop.campaign.updates.column_size import find_column_size, find_covered_columns
from dal3d.loop.campaign.updates.point_merge import MergeMode, Outcome, PointReturn
from dal3d.loop.campaign.updates.update import LabelUpdate
from dal3d.loop.oracle import LabelStatus
from dal3d.loop.units import get_frame_id, parse_region

# A frame that is returned for several batches is reported under the first outcome that it has.
_OUTCOMES: tuple[Outcome, ...]
_OUTCOMES = "labelled", "corrected", "unchanged", "earlier", "untouched", "rejected"


@dataclass(frozen=True)
class ImportSummary:
    """The ids of an import's frames, by outcome. Only the first two outcomes change any state.

    labelled: the frame, or some of its regions, had no labels. `empty` lists those with no box,
        and `regions` the regions.
    corrected: its labels are new; the previous version is kept.
    unchanged: it has these labels already.
    untouched: there is no evidence that an annotator worked on it.
    earlier: these labels were replaced or rejected before.
    rejected: the frame is rejected.
    merged: besides its outcome, it keeps point labels of an earlier return that its file lacks.
    reverted: besides its outcome, its file undid point labels of an earlier return.
    """

    labelled: list[str] = field(default_factory=list)
    corrected: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    untouched: list[str] = field(default_factory=list)
    earlier: list[str] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    regions: list[str] = field(default_factory=list)
    merged: list[str] = field(default_factory=list)
    reverted: list[str] = field(default_factory=list)


class LabelImporter:
    """Compares labels with each frame's history, and adds the accepted ones to `update`.

    `accept_earlier` accepts labels that were replaced or rejected before.
    """

    def __init__(self, update: LabelUpdate, accept_earlier: bool = False) -> None:
        self._update, self._accept_earlier = update, accept_earlier
        self._outcomes: dict[str, Outcome] = {}
        self._empty_ids: list[str] = []
        self._omissions: dict[str, str] = {}

    def summarise(self) -> ImportSummary:
        history = self._update.history
        new_ids = (i for i in self._update.statuses if history.get_state(i) != "labelled")
        region_ids = [unit_id for unit_id in new_ids if unit_id not in self._outcomes]
        summary = ImportSummary(empty=self._empty_ids, regions=region_ids)
        for frame_id, outcome in (*self._outcomes.items(), *self._omissions.items()):
            getattr(summary, outcome).append(frame_id)
        return summary

    def add_from_tool(
        self,
        imported: Sequence[ImportedLabels],
        accepted_ids: Collection[str],
        confirmed_ids: Mapping[str, Collection[str]],
        mode: MergeMode,
    ) -> None:
        """Add the labels in `imported`, in batch order. Untouched ones need a confirmation.

        Point labels merge. Of a frame's boxes, edited ones take priority, then the later batch.

        accepted_ids: the frames and regions that the user accepted by name.
        confirmed_ids: by batch name, further units that count as checked.
        mode: as in `PointReturn`.
        """
        unedited, boxes = untouched(imported), []
        for item in imported:
            unit_ids = item.entry.regions or [item.id]
            accepted = [i for i in unit_ids if i in accepted_ids or item.id in accepted_ids]
            confirmed = [i for i in unit_ids if i in confirmed_ids.get(item.batch.name, ())]
            if item.boxes is not None:
                boxes.append((item, item in unedited and not (accepted or confirmed)))
                continue
            assert item.label_pairs is not None
            self._validate_same_scan(item)
            point_return = PointReturn(
                update=self._update,
                frame_id=item.id,
                labels=from_label_pairs(item.label_pairs),
                sent=item.entry.decode_sent_labels(),
                name=item.entry.name,
                region_ids=item.entry.regions,
                is_untouched=item in unedited,
                confirmed_ids=[*accepted, *confirmed],
                is_accepted=item.id in accepted_ids,
                mode=mode,
                accept_earlier=self._accept_earlier,
            )
            omission = point_return.find_omission()
            self._record_outcome(item, outcome := point_return.merge())
            if omission and outcome != "rejected":
                self._omissions[item.id] = omission
        latest = {item.id: item for item, _ in sorted(boxes, key=lambda pair: not pair[1])}
        for item, is_untouched in boxes:
            if latest[item.id] is item:
                self._record_outcome(item, self._add_boxes(item.id, item.annotation, is_untouched))

    def add_from_dataset(self, frames: FrameSequence, config: CampaignConfig) -> None:
        """Add the labels that `frames` have in their data set, in the classes of `config`."""
        classes, labelled = ClassNames(config.class_names), [f for f in frames if f.labelled]
        update, accept_earlier = self._update, self._accept_earlier
        size = self._find_stored_region_size() or config.region_size
        for frame in make_progress_bar(
            labelled, "reading labels", unit="frame", leave=False, disable=None
        ):
            labels = _read_dataset_labels(frame, frames.class_names, classes, config.labels)
            if labels is not None and labels.boxes is not None:
                self._outcomes[frame.id] = self._add_boxes(frame.id, labels)
            elif labels is not None:
                point_return = PointReturn(
                    update=update, frame_id=frame.id, labels=labels, accept_earlier=accept_earlier
                )
                if not labels.coverage.all() and update.get_state(frame.id) != "rejected":
                    size = size or find_column_size(self._filter_partial_frames(labelled))
                    columns = size and find_covered_columns(frame.points, labels.coverage, size)
                    if not (size and columns and len(columns[0])):
                        raise _make_size_error(frame, self._filter_partial_frames(labelled), size)
                    point_return = point_return.restrict_to_columns(size, *columns)
                self._outcomes[frame.id] = point_return.merge()
        changed_ids = set(map(get_frame_id, update.statuses))
        new_frames = [frame for frame in labelled if frame.id in changed_ids]
        for frame, fingerprint in zip(new_frames, compute_fingerprints(new_frames), strict=True):
            update.set_fingerprint(frame.id, update.get_version(frame.id) or "", fingerprint)

    def _find_stored_region_size(self) -> float | None:
        """Return the size of the regions that are sent or labelled, which all others must have."""
        update = self._update
        unit_ids = *update.history.events, *update.statuses
        used_ids = (i for i in unit_ids if update.get_state(i) in ("sent", "labelled"))
        return next((region.size for region in map(parse_region, used_ids) if region), None)

    def _filter_partial_frames(self, frames: Sequence[Frame]) -> list[Frame]:
        """Return those of `frames` whose labels are imported as regions."""
        return [
            frame
            for frame in frames
            if frame.partly_labelled
            and self._update.get_state(frame.id) != "rejected"
            and (labels := frame.point_labels) is not None
            and (labels > 0).any()
        ]

    def _record_outcome(self, item: ImportedLabels, outcome: Outcome) -> None:
        update, earlier_outcome = self._update, self._outcomes.get(item.id, outcome)
        self._outcomes[item.id] = min(earlier_outcome, outcome, key=_OUTCOMES.index)
        if outcome in ("labelled", "corrected") and (version := update.get_version(item.id)):
            update.set_fingerprint(
                item.id, version, update.get_fingerprint(item.id, item.entry.name)
            )

    def _validate_same_scan(self, item: ImportedLabels) -> None:
        """Check that `item` labels the scan of its frame's stored labels, which it merges with."""
        keys = item.entry.name, self._update.get_version(item.id) or ""
        if len({self._update.get_fingerprint(item.id, key) for key in keys} - {None}) > 1:
            raise ValueError(
                f"{item.file}: labels another scan than the stored labels of {item.id!r}, as the "
                "scan changed between their batches; remove this file, or reject the frame"
            )

    def _add_boxes(self, frame_id: str, labels: Annotation, is_untouched: bool = False) -> Outcome:
        """Replace the boxes of `frame_id` with `labels`, unless the outcome says otherwise."""
        update, version, boxes = self._update, compute_version(labels), labels.boxes
        assert boxes is not None
        state = update.get_state(frame_id)
        matches = [
            event.version == version or _is_equivalent(boxes, update.load(event.version).boxes)
            for event in update.history.get_versions(frame_id)
        ]
        if state == "rejected":
            return "rejected"
        if state == "labelled" and matches[-1]:
            return "unchanged"
        if is_untouched:
            return "untouched"
        if any(matches) and not self._accept_earlier:
            return "earlier"
        update.set_labels(frame_id, labels, {frame_id: LabelStatus(boxes=len(boxes))})
        if state != "labelled" and not boxes:
            self._empty_ids.append(frame_id)
        return "corrected" if state == "labelled" else "labelled"


def _make_size_error(frame: Frame, partial_frames: list[Frame], size: float | None) -> ValueError:
    """Describe why `frame`, one of `partial_frames`, has no labelled column of `size` metres."""
    ignore = "ignore the data set's labels (--no-labels)"
    if size and (fitting_size := find_column_size(partial_frames)):
        return ValueError(
            f"{frame.scan_ref}: is partly labelled in columns of {fitting_size:g} m, and no column "
            f"of the campaign's region_size={size:g} is labelled entirely; use a campaign with "
            f"region_size={fitting_size:g} (--region-size), or {ignore}"
        )
    return ValueError(
        f"the data set has partly labelled scans, such as {frame.scan_ref}, but no region_size "
        f"gives each an entirely labelled column; complete a column in each, or {ignore}"
    )


def _is_equivalent(boxes: Boxes, stored: Boxes | None) -> bool:
    """Return whether `boxes` are those of `stored`, up to rounding and order."""
    if stored is None or not are_boxes_close(boxes, stored):
        return False
    new_tracks, old_tracks = _sort_tracks(boxes), _sort_tracks(stored)
    if new_tracks and old_tracks and new_tracks != old_tracks:
        return False
    new, old = _get_kitti_attributes(boxes), _get_kitti_attributes(stored)
    return new is None or old is None or new == old


def _sort_tracks(boxes: Boxes) -> list[int]:
    """Return the track ids of `boxes`, if any, ordered by position."""
    if boxes.tracks is None:
        return []
    return boxes.tracks[boxes.values[:, :2].sum(1).argsort()].tolist()


def _get_kitti_attributes(boxes: Boxes) -> tuple[object, ...] | None:
    if boxes.occlusion is None or boxes.truncation is None or boxes.dont_care is None:
        return None
    pairs = zip(boxes.occlusion.tolist(), (100 * boxes.truncation).round().tolist(), strict=True)
    return sorted(pairs), sorted(boxes.dont_care.round().tolist())


def _read_dataset_labels(
    frame: Frame, dataset_classes: tuple[str, ...], classes: ClassNames, kind: str
) -> Annotation | None:
    """Read the labels of `frame`, and convert them from `dataset_classes` to `classes`."""
    labels = frame.boxes if kind == "boxes" else frame.point_labels
    instances = None if kind == "boxes" else frame.point_instances
    try:
        if isinstance(labels, Boxes):
            names = tuple(map(classes.get_canonical_name, labels.names))
            return Annotation.from_boxes(replace(labels, names=names, scores=None))
        if labels is None or instances is None or not (labels > 0).any():
            return None
        lookup, indices = np.zeros(len(dataset_classes), "<u2"), labels.numpy().clip(min=0)
        for label in np.flatnonzero(np.bincount(indices)[1:]) + 1:
            lookup[label] = classes.names.index(classes.get_canonical_name(dataset_classes[label]))
        columns = [lookup[indices], instances.numpy().astype("<u2")]
        return from_label_pairs(np.stack(columns, axis=1)).restrict(labels >= 0)
    except ValueError as error:
        raise ValueError(
            f"the labels of {frame.scan_ref}: {error}. Add it to the classes (--classes, or "
            "`dal3d campaign add-class`), or ignore the data set's labels (--no-labels)"
        ) from error
