"""Unit ids, by which the loop stores picks and states: the id of a frame, or of a region."""

from collections.abc import Iterable

from dal3d.data.region import Region, is_region_id


def parse_region(unit_id: str) -> Region | None:
    """Return the region that `unit_id` names, or None if it names a frame."""
    return Region.parse_id(unit_id) if is_region_id(unit_id) else None


def get_frame_id(unit_id: str) -> str:
    """Return the id of the frame that `unit_id` is, or is a region of."""
    return unit_id.rpartition("@")[0] if is_region_id(unit_id) else unit_id


def group_unit_ids(unit_ids: Iterable[str]) -> dict[str, list[str]]:
    """Return `unit_ids` by frame id, in order of first appearance."""
    groups: dict[str, list[str]] = {}
    for unit_id in unit_ids:
        groups.setdefault(get_frame_id(unit_id), []).append(unit_id)
    return groups


def group_by_frame(unit_ids: Iterable[str]) -> dict[str, list[Region]]:
    """Return the regions among `unit_ids` by frame id, in order of first appearance.

    The list is empty for a frame that is itself among `unit_ids`, since it contains its regions.
    """
    return {
        frame_id: [] if frame_id in ids else list(map(Region.parse_id, ids))
        for frame_id, ids in group_unit_ids(unit_ids).items()
    }


def sort_unit_ids(unit_ids: Iterable[str], frame_indices: dict[str, int]) -> list[str]:
    """Sort `unit_ids` by `frame_indices` and then by id, omitting those of other frames."""
    keys = ((frame_indices.get(get_frame_id(unit_id), -1), unit_id) for unit_id in unit_ids)
    return [unit_id for index, unit_id in sorted(keys) if index >= 0]
