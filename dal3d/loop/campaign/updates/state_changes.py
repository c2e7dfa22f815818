"""Manual changes of state: reject, release and restore. A frame's change includes its regions."""

from collections.abc import Iterable
from functools import cached_property

from torch import Tensor

from dal3d.data import Annotation, FrameSequence, Region
from dal3d.data.labelling import ManifestEntry
from dal3d.loop.campaign.reader import CampaignView
from dal3d.loop.campaign.updates.point_merge import distribute_costs
from dal3d.loop.campaign.updates.update import LabelUpdate
from dal3d.loop.oracle import FrameState, LabelStatus
from dal3d.loop.units import get_frame_id, group_unit_ids


class StateEditor:
    """Adds changes of the units of `view` to `update`. Methods return the ids that changed."""

    def __init__(self, view: CampaignView, update: LabelUpdate) -> None:
        self._view, self._update = view, update

    def release(self, ids: Iterable[str]) -> list[str]:
        return self._set_state(self._add_regions(ids), ("sent", "rejected"), "pool")

    def reject(self, ids: Iterable[str]) -> list[str]:
        update, unit_ids = self._update, self._add_regions(ids)
        test_versions = self._view.get_test_versions()  # These frames must stay labelled whole.
        for unit_id in unit_ids:
            frame_id = get_frame_id(unit_id)
            states = update.get_state(unit_id), update.get_state(frame_id)
            is_indivisible = states == ("pool", "labelled") or frame_id in test_versions
            if is_indivisible and frame_id not in unit_ids:
                raise ValueError(
                    f"cannot reject the region {unit_id!r}: its frame was labelled whole; import "
                    f"a correction, or reject {frame_id!r}"
                )
        labelled = group_unit_ids(i for i in unit_ids if update.get_state(i) == "labelled")
        changed_ids = self._set_state(unit_ids, ("pool", "sent", "labelled"), "rejected")
        for frame_id, region_ids in labelled.items():
            if version := update.get_version(frame_id):  # Other regions remain.
                annotation = self._remove_regions(update.load(version), region_ids)
                self._set_labels(frame_id, annotation, {}, version)
        return changed_ids

    def restore(self, ids: Iterable[str]) -> list[str]:
        """Give the units `ids` their last labels back, below any that their frames have now."""
        update, history = self._update, self._update.history
        revoked_ids = [i for i in self._add_regions(ids) if self._is_revoked(i)]
        for frame_id, unit_ids in group_unit_ids(revoked_ids).items():
            statuses = {unit_id: update.get_last_labels(unit_id) for unit_id in unit_ids}
            versions = {status.version for status in statuses.values()}
            ordered = [e.version for e in history.get_versions(frame_id) if e.version in versions]
            annotation = update.load(ordered[0])
            for version in ordered[1:]:
                annotation = annotation.merge(update.load(version))
            if frame_id not in statuses:
                others = {*history.unit_ids[frame_id]} - {frame_id, *statuses}
                annotation = self._remove_regions(annotation, filter(self._is_revoked, others))
                self._set_state([frame_id], ("rejected",), "pool")
            if current_version := update.get_version(frame_id):
                annotation = annotation.merge(update.load(current_version))
            self._set_labels(frame_id, annotation, statuses, ordered[-1])
        return revoked_ids

    def _is_revoked(self, unit_id: str) -> bool:
        had_labels = self._update.history.get_last_labels(unit_id) is not None
        return had_labels and self._update.get_state(unit_id) != "labelled"

    def _add_regions(self, ids: Iterable[str]) -> list[str]:
        """Return `ids`, and the regions of the frames among them that are in use or had labels."""
        history, given_ids = self._update.history, list(ids)
        region_ids = (
            unit_id
            for frame_id in given_ids
            for unit_id in history.unit_ids.get(frame_id, ())
            if history.get_state(unit_id) != "pool" or history.get_last_labels(unit_id)
        )
        return list(dict.fromkeys([*given_ids, *region_ids]))

    def _set_state(
        self, ids: Iterable[str], from_states: tuple[FrameState, ...], state: FrameState
    ) -> list[str]:
        changed_ids = [i for i in ids if self._update.get_state(i) in from_states]
        for unit_id in changed_ids:
            self._update.set_status(unit_id, LabelStatus(state))
        return changed_ids

    def _set_labels(
        self, frame_id: str, annotation: Annotation, statuses: dict[str, LabelStatus], source: str
    ) -> None:
        """Store `annotation`, which is derived from the version `source`, with `statuses`."""
        update = self._update
        if annotation.boxes is None:
            statuses = update.get_labels(frame_id) | statuses
            statuses = distribute_costs(frame_id, statuses, annotation)
        version = update.set_labels(frame_id, annotation, statuses)
        update.set_fingerprint(frame_id, version, update.get_fingerprint(frame_id, source))

    def _remove_regions(self, annotation: Annotation, region_ids: Iterable[str]) -> Annotation:
        for region_id in region_ids:
            annotation = annotation.restrict(~self._compute_mask(region_id))
        return annotation

    def _compute_mask(self, region_id: str) -> Tensor:
        """Return the points of `region_id` from its manifest, since the scan may be unavailable."""
        if region_id not in self._entries:  # It was labelled in the data set, and never sent.
            return Region.parse_id(region_id).contains(self._frames[get_frame_id(region_id)].points)
        entry = self._view.attach_sent_labels(self._entries[region_id])
        return entry.decode_sent_labels().compute_mask([entry.regions.index(region_id)])

    @cached_property
    def _entries(self) -> dict[str, ManifestEntry]:
        entries = (entry for batch in self._view.get_manifests() for entry in batch.frames)
        return {region_id: entry for entry in entries for region_id in entry.regions}

    @cached_property
    def _frames(self) -> FrameSequence:
        return self._view.open_frames()
