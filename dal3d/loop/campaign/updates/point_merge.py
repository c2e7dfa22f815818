"""A three-way merge of a returned point label file into its frame's annotation.

A file may be returned many times: as work proceeds, with corrections, or as several annotators'
copies. Its base is the most similar of the file as sent and its earlier returns. The points that
differ from the base are edits, and replace stored labels; the others only fill gaps. So a
correction can revert or erase a label, while a second copy, or a stale one, does neither.

The content cannot always tell a copy from a correction. A file that lacks labels of an earlier
return is therefore reported, whether they were kept or reverted, and either can be overridden.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Literal

import torch
from torch import Tensor

from dal3d.data import Annotation, Region
from dal3d.data.labelling.sent_labels import SentLabels, find_classified_points, find_differences
from dal3d.loop.campaign.labels.store import compute_version
from dal3d.loop.campaign.updates.update import LabelUpdate
from dal3d.loop.oracle import LabelStatus, count_instances

type Outcome = Literal["labelled", "corrected", "unchanged", "untouched", "earlier", "rejected"]
type MergeMode = Literal["overwrite", "merge"] | None


@dataclass(frozen=True, kw_only=True)
class PointReturn:
    """One label file of the frame `frame_id`, to be merged into `update`.

    labels: the file's content.
    sent: what the annotator was sent; None for a data set's own file, which has no other copies.
    region_ids: the regions that the file was sent for, and `name` is its stem; or else none.
    is_untouched: whether it equals what was sent.
    is_accepted: whether the user accepted the frame by name.
    confirmed_ids: the units that count as checked, with or without an edit.
    accept_earlier: whether a return that was replaced or rejected before takes effect again.
    mode: "overwrite" replaces the file's earlier returns, and "merge" takes it as a separate copy,
        which reverts and erases nothing. By default its content decides.
    """

    update: LabelUpdate
    frame_id: str
    labels: Annotation
    sent: SentLabels | None = None
    name: str = ""
    region_ids: Sequence[str] = ()
    is_untouched: bool = False
    is_accepted: bool = False
    confirmed_ids: Collection[str] = ()
    accept_earlier: bool = False
    mode: MergeMode = None

    def restrict_to_columns(self, size: float, cells: Tensor, indices: Tensor) -> "PointReturn":
        """Return a data set's file that labels only some points as a return of regions.

        `cells` and `indices` are those of `find_covered_columns` for `size`. The other columns
        stay in the pool, although their labels are stored too.
        """
        ids = [Region(self.frame_id, cell, size).id for cell in cells.tolist()]
        sent = replace(self._sent, region_indices=indices)
        name = f"data set {self.frame_id}"
        return replace(self, sent=sent, name=name, region_ids=ids, confirmed_ids=ids)

    def merge(self) -> Outcome:
        """Add the changes that the file makes, if any, to `update`."""
        update, stored_version = self.update, self.update.get_version(self.frame_id)
        rejected_indices = self._find_indices([i for i in self._unit_ids if self._is_rejected(i)])
        if len(rejected_indices) == len(self._unit_ids):
            return "rejected"
        if stored_version == self._version and update.get_state(self.frame_id) == "labelled":
            return "unchanged"
        indices = [i for i in self._find_finished_indices() if i not in rejected_indices]
        has_new_units = any(update.get_state(self._unit_ids[i]) != "labelled" for i in indices)
        if not (indices or (stored_version and self.region_ids and not self.is_untouched)):
            return "earlier" if self._is_known and not self.is_untouched else "untouched"
        revoked_ids = [i for i in self._unit_ids if update.history.get_last_labels(i)]
        excluded_indices = {*rejected_indices, *self._find_indices(revoked_ids)} - {*indices}
        is_allowed = ~self._sent.compute_mask(list(excluded_indices))
        merged = work = self._sent.extract_work(self.labels, indices).restrict(is_allowed)
        if self._stored:
            merged = work.merge(self._stored.restrict(~(self._edits & is_allowed)))
        is_applied = not self._is_known or self.accept_earlier or self.mode
        if has_new_units or (is_applied and compute_version(merged) != stored_version):
            self._store(merged, indices)
            return "labelled" if has_new_units else "corrected"
        if not self._is_known:
            return "untouched" if self.is_untouched else "unchanged"
        is_replaced = find_differences(self.labels, merged) & self._new_labels & is_allowed
        return "earlier" if is_replaced.any() else "unchanged"

    def find_omission(self) -> Literal["merged", "reverted"] | None:
        """Return what `merge` does with the labels of earlier returns that a new file lacks.

        They are kept ("merged"), or replaced with what was sent ("reverted"). Call it first.
        """
        if self._is_known or self.is_untouched or self.mode or not (self._stored and self._returns):
            return None
        is_lacking = find_differences(self.labels, self._stored) & ~self._new_labels
        is_lacking &= self._match_stored(self._returns) & find_classified_points(self._stored)
        if (is_lacking & ~self._edits).any():
            return "merged"
        return "reverted" if (is_lacking & ~self._changes).any() else None

    def _is_rejected(self, unit_id: str) -> bool:
        return "rejected" in (self.update.get_state(unit_id), self.update.get_state(self.frame_id))

    def _find_indices(self, unit_ids: Collection[str]) -> list[int]:
        id_set = set(unit_ids)
        return [index for index, unit_id in enumerate(self._unit_ids) if unit_id in id_set]

    def _find_finished_indices(self) -> list[int]:
        """Return the indices of the units that count as a person's work."""
        unit_ids = set(self.confirmed_ids)
        if not self.is_untouched:
            indices = self._sent.find_finished_regions(self.labels) if self.region_ids else [0]
            unit_ids.update(self._unit_ids[index] for index in indices)
        if self._is_known and not self.accept_earlier:  # Rejected labels must not come back.
            unit_ids = {i for i in unit_ids if not self.update.history.get_last_labels(i)}
        if self._is_known or not self.is_untouched:
            unit_ids.update(self.update.get_labels(self.frame_id))
        return self._find_indices(unit_ids)

    @cached_property
    def _edits(self) -> Tensor:
        """bool [N]: the points at which the file replaces stored labels."""
        assert self._stored is not None
        if self.is_untouched and not self.is_accepted:  # Nobody may have opened it.
            return torch.zeros_like(self._changes)
        if self.mode == "merge":
            return self._new_labels
        bases = [self._sent.prelabels, *reversed(self._returns)]
        # A data set's file has no other copies, and accepted pre-labels have no edits to go by.
        is_only_copy = self.sent is None or self.is_untouched
        if self.mode == "overwrite" or (self.accept_earlier if self._is_known else is_only_copy):
            return self._new_labels | self._match_stored(bases)
        base = min(bases, key=lambda b: int(find_differences(self.labels, b).count_nonzero()))
        # What is reverted or erased must be the base's own label, not one from another file.
        edits = find_differences(self.labels, base) & self._new_labels | self._match_stored([base])
        previous = self._returns[-1] if base is bases[0] and self._returns else base
        has_class, had_class = map(find_classified_points, (self.labels, previous))
        erased_count = int((had_class & ~has_class).count_nonzero())
        if erased_count and (has_class & ~had_class).any():  # Each labels a part of the scan.
            return has_class & (edits | ~find_classified_points(self._stored))
        return edits if 2 * erased_count < had_class.count_nonzero() else edits & has_class

    def _match_stored(self, bases: Sequence[Annotation]) -> Tensor:
        """Return the points whose stored label is that of one of `bases`, and not the file's."""
        assert self._stored is not None
        matches = reduce(torch.logical_or, (~find_differences(self._stored, b) for b in bases))
        return matches & find_differences(self.labels, self._stored)

    @cached_property
    def _stored(self) -> Annotation | None:
        """The frame's labels before the merge."""
        version = self.update.get_version(self.frame_id)
        return next(iter(self._load_versions([version] if version else [])), None)

    @cached_property
    def _returns(self) -> list[Annotation]:
        return self._load_versions(self._known_versions)

    def _load_versions(self, versions: list[str]) -> list[Annotation]:
        """Load those of `versions` that fit the file. A data set's scan may have changed."""
        shape = self.labels.origins.shape
        return [item for item in map(self.update.load, versions) if item.origins.shape == shape]

    def _store(self, merged: Annotation, indices: list[int]) -> None:
        update, statuses = self.update, {self.frame_id: LabelStatus()}
        if self.region_ids:
            costs = self._sent.count_region_labels(merged, len(self.region_ids))
            statuses = update.get_labels(self.frame_id)
            statuses |= {
                self.region_ids[i]: LabelStatus("labelled", 0, "", *costs[i]) for i in indices
            }
        statuses = distribute_costs(self.frame_id, statuses, merged)
        version = update.set_labels(self.frame_id, merged, statuses)
        # The history has a whole frame's returns, as long as each is its entire annotation.
        if self.region_ids or version != self._version or self._noted_versions:
            update.notes[self._note_name] = [*self._known_versions, update.save(self.labels)]

    @property
    def _unit_ids(self) -> Sequence[str]:
        return self.region_ids or [self.frame_id]

    @cached_property
    def _sent(self) -> SentLabels:
        return self.sent or SentLabels.decode("", len(self.labels.origins))

    @cached_property
    def _changes(self) -> Tensor:
        return find_differences(self.labels, self._sent.prelabels)

    @cached_property
    def _new_labels(self) -> Tensor:
        """bool [N]: the points that the file gives a class, and not as they were sent."""
        return self._changes & find_classified_points(self.labels)

    @cached_property
    def _version(self) -> str:
        return compute_version(self.labels)

    @property
    def _is_known(self) -> bool:
        return self._version in self._known_versions

    @property
    def _note_name(self) -> str:
        return f"returns {self.name if self.region_ids else self.frame_id}"

    @cached_property
    def _noted_versions(self) -> list[str]:
        name = self._note_name
        return self.update.notes.get(name) or self.update.store.get_note(name) or []

    @cached_property
    def _known_versions(self) -> list[str]:
        """The versions of the file's earlier returns, oldest first."""
        if self._noted_versions or self.region_ids:
            return self._noted_versions
        events = self.update.history.events.get(self.frame_id, ())
        return [event.version for event in events if event.state == "labelled"]


def distribute_costs(
    frame_id: str, statuses: dict[str, LabelStatus], annotation: Annotation
) -> dict[str, LabelStatus]:
    """Make the costs in `statuses`, of the labelled units of `frame_id`, sum to `annotation`'s.

    One unit takes the instances, and the points that were labelled outside all regions.
    """
    instance_count = count_instances(annotation.point_labels, annotation.point_instances)
    totals = LabelStatus(boxes=instance_count, points=annotation.count_points())
    if frame_id in statuses:  # Its cost includes that of its regions.
        return statuses | {frame_id: totals}
    *others, last_id = sorted(statuses, key=lambda unit_id: statuses[unit_id].points or 0)
    distributed, remaining_points = {}, totals.points or 0
    for unit_id in others:  # A restored region may have been the one that took the extra points.
        points = min(statuses[unit_id].points or 0, remaining_points)
        distributed[unit_id] = replace(statuses[unit_id], boxes=0, points=points)
        remaining_points -= points
    last = replace(statuses[last_id], boxes=totals.boxes, points=remaining_points)
    return distributed | {last_id: last}
