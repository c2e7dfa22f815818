"""The picks on each drive's timeline and trajectory."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from dal3d.data import Frame
from dal3d.data.scan import Array
from dal3d.report.document import Chart, PartUnavailableError, Section
from dal3d.report.limits import subsample_items
from dal3d.report.plots import plot_timeline, plot_trajectory
from dal3d.report.poses import PoseGetter, make_pose_getter
from dal3d.report.sources.base import ReportSource, cache_result

_MAX_TIMELINES = 14
_MAX_TRAJECTORIES = 6
_MAX_POSITIONS = 400


def build_timeline(source: ReportSource) -> Section:
    ids_by_drive, groups = _group_ids_by_drive(source), _group_ids_by_state(source)
    drives = sorted(list(ids_by_drive)[:_MAX_TIMELINES])
    timelines = {drive: _sort_ids_by_time(source, drive) or ids_by_drive[drive] for drive in drives}
    indices = {
        name: {
            drive: [index for index, frame_id in enumerate(ids) if frame_id in group]
            for drive, ids in timelines.items()
        }
        for name, group in groups.items()
    }
    lengths = {drive: len(ids) for drive, ids in timelines.items()}
    plot = partial(plot_timeline, lengths, indices, xlabel=f"{source.unit[:-1]} of the drive")
    picked_drives = {source.frame_drives[pick.frame_id] for pick in source.get_current_picks()}
    caption = f"These picks come from {len(picked_drives):,} of the {len(ids_by_drive):,} drives."
    if len(drives) < len(ids_by_drive):
        caption += f" The {len(drives)} with the most picks are shown."
    if not all(_sort_ids_by_time(source, drive) for drive in drives):
        caption += " Drives without timestamps are ordered by frame name."
    chart = Chart("timeline", "Timeline", caption, plot, height=min(1 + 0.4 * len(drives), 3.9))
    text = "Frames that are close in time are likely to show the same scene."
    return Section("Picks by drive", text, [chart], column_count=1)


def build_trajectories(source: ReportSource) -> Section:
    groups, frames, charts = _group_ids_by_state(source), source.open_frames(), list[Chart]()
    available_ids = set(frames.ids)
    for drive, ids in _group_ids_by_drive(source).items():
        if len(charts) == _MAX_TRAJECTORIES:
            break
        endpoints = [frames[i] for i in (ids[0], ids[-1]) if i in available_ids]
        if not (get_pose := make_pose_getter(endpoints)):
            continue
        ids = [i for i in _sort_ids_by_time(source, drive) or ids if i in available_ids]
        route_ids = [*ids[:: -(-len(ids) // _MAX_POSITIONS)], ids[-1]]
        ids_by_group = {name: [i for i in ids if i in group] for name, group in groups.items()}
        markers = {
            name: _get_positions(frames.subset(subsample_items(group, _MAX_POSITIONS)), get_pose)
            for name, group in ids_by_group.items()
        }
        caption = "A sample of its picks." * (max(map(len, ids_by_group.values())) > _MAX_POSITIONS)
        route = _get_positions([frames[i] for i in route_ids], get_pose)
        plot = partial(plot_trajectory, route, markers)
        charts.append(Chart(f"drive-{drive}", f"Drive {drive}", caption, plot, 3.7, 2.6))
    if not charts:
        raise PartUnavailableError("the drives have no poses")
    text = "The drives with the most picks, in bird's-eye view."
    return Section("Trajectories", text, charts, column_count=3)


def _get_positions(frames: Sequence[Frame], get_pose: PoseGetter) -> Array:
    return np.reshape([pose[:2, 3] for pose in map(get_pose, frames) if pose is not None], (-1, 2))


def _group_ids_by_state(source: ReportSource) -> dict[str, set[str]]:
    picked_ids = {pick.frame_id for pick in source.get_current_picks()}
    return {
        "to label" if source.has_pending_picks else "last batch": picked_ids,
        "labelled before": source.labelled_frame_ids - picked_ids,
    }


@cache_result
def _sort_ids_by_time(source: ReportSource, drive: str) -> list[str] | None:
    """Return the ids of `drive` in time order, or None if any frame has no timestamp.

    Ids do not imply an order: KITTI's object frames are numbered at random.
    """
    with suppress(OSError, ValueError):
        frames = source.open_frames().subset(_group_ids_by_drive(source)[drive])
        times = {frame.id: time for frame in frames if (time := frame.time) is not None}
        if len(times) == len(frames):
            return sorted(times, key=times.__getitem__)
    return None


@cache_result
def _group_ids_by_drive(source: ReportSource) -> dict[str, list[str]]:
    """Return the ids of each drive in the pool of `source`, by descending pick count."""
    frame_drives = source.frame_drives
    ids_by_drive: dict[str, list[str]] = {frame_drives[i]: [] for i in source.frame_states}
    for frame_id, drive in frame_drives.items():  # With held-out frames, to keep indices correct.
        if drive in ids_by_drive:
            ids_by_drive[drive].append(frame_id)
    if not any(ids_by_drive):
        raise PartUnavailableError("the data set has no drive names")
    pick_counts = Counter(frame_drives[pick.frame_id] for pick in source.get_current_picks())
    return dict(sorted(ids_by_drive.items(), key=lambda item: -pick_counts[item[0]]))
