"""Adding scan directories to a campaign, and updating their paths."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from dal3d.common.config import validate_choice
from dal3d.common.paths import PathLike
from dal3d.data import Frame, SensorMismatchError
from dal3d.learners import Learner
from dal3d.loop.campaign.reader import CampaignView
from dal3d.loop.data_source import ScanDirectory, get_container
from dal3d.loop.leakage import find_identical_scans, find_leaking_frames
from dal3d.loop.splits import HeldOut, find_held_out_drives
from dal3d.loop.storage.writer import Store

_MAX_VALIDATED_SCANS = 200


def validate_learner_input(learner: Learner | None, frames: Sequence[Frame]) -> None:
    """Preprocess one of `frames` per drive and format, so a wrong sensor in `learner` fails now."""
    samples = list({(f.drive, f.path.suffix): f for f in reversed(frames)}.values())[::-1]
    for frame in samples[:: len(samples) // _MAX_VALIDATED_SCANS + 1]:
        try:
            learner.input(frame) if learner else frame.scan
        except SensorMismatchError as error:
            error.add_note("A campaign has one sensor: --sensor, or else the first scans' own.")
            raise
        except ValueError:
            if frame is frames[0]:  # Other corrupt scans are reported on use, and can be rejected.
                raise


def validate_poses(frames: Sequence[Frame]) -> None:
    """Check that one of `frames` has a pose, without which no label is propagated."""
    if all(frame.pose is None for frame in frames):
        raise ValueError(
            "propagate requires poses, but no drive has any; add a poses.txt to each sequence, "
            "or use recordings with odometry"
        )


def validate_test_drives(
    view: CampaignView, new_frames: Sequence[Frame], test_drives: Sequence[str]
) -> None:
    """Check that `test_drives` exist in `view` or `new_frames`, and that none has been used."""
    frame_drives = view.store.get_frame_drives()
    used_drives = {frame_drives[i] for i in (*view.load_history().unit_ids, *view.get_held_out())}
    known_drives = dict.fromkeys([*(frame.drive for frame in new_frames), *frame_drives.values()])
    for drive in test_drives:
        validate_choice("drive", drive, known_drives)
        if drive in used_drives:
            raise ValueError(
                f"the drive {drive!r} is held out already, or has frames that were sent, labelled "
                "or rejected; a test drive must be one that no model can have seen"
            )


def hold_out_new_frames(
    view: CampaignView,
    frames: Sequence[Frame],
    new_ids: Collection[str],
    test_drives: Sequence[str],
) -> HeldOut:
    """Return the parts of `frames` that leave the pool when `new_ids` and `test_drives` join."""
    stored, known_drives = view.get_held_out(), view.store.get_frame_drives()
    frame_drives = {frame.id: frame.drive for frame in frames}
    part_by_drive = dict.fromkeys(find_held_out_drives(known_drives, stored), "unused")
    part_by_drive |= {
        known_drives[i]: part
        for i, part in stored.items()
        if part == "test" and known_drives[i] in part_by_drive
    }
    part_by_drive |= dict.fromkeys(test_drives, "test")
    added = {
        frame_id: part_by_drive[drive]
        for frame_id, drive in (known_drives | frame_drives).items()
        if drive in part_by_drive and frame_id not in stored
    }
    if not (stored or added):
        return {}
    identical_scans = find_identical_scans(frames, {*new_ids, *added})
    leaking_ids = find_leaking_frames(frame_drives, stored | added, identical_scans, new_ids)
    if used_ids := view.load_history().unit_ids.keys() & set(leaking_ids):
        raise ValueError(
            f"a held-out drive has the same scans as {frame_drives[min(used_ids)]!r}, whose frame "
            f"{min(used_ids)!r} was sent, labelled or rejected; remove the copy, or choose another "
            "test drive"
        )
    return added | dict.fromkeys(leaking_ids, "unused")


def save_sources(store: Store, sources: Iterable[ScanDirectory]) -> None:
    store.set_note("sources", list(map(asdict, sources)))


def append_source(view: CampaignView, new_source: ScanDirectory) -> list[ScanDirectory]:
    """Return the sources of `view`, plus `new_source` unless one of them contains it already."""
    sources, token, path = view.get_sources(), view.config.token, Path(new_source.path)
    known_ids = view.store.get_frame_drives()
    for source in sources:
        directory = source.find_directory(view.directory)
        if directory and _is_inside(path, directory):
            parents = set(map(get_container, source.open_frames(directory, token)))
            if any(_is_inside(parent, path) for parent in parents):
                return sources
        elif _holds_scans(source, path, token, known_ids) and not (
            directory and _is_inside(directory, path)
        ):
            raise ValueError(
                f"{path} holds the same scans as {source.path}; if they have moved, run "
                "`dal3d campaign move`"
            )
    name = new_source.name or path.name
    if not name or ":" in name or any(name == source.name for source in sources):
        raise ValueError(
            "the directory's name prefixes its frame ids, so it must be unique and contain no "
            f"colon, got {name!r}; pass another with --name"
        )
    return [*sources, replace(new_source, name=name)]


def move_source(view: CampaignView, directory: PathLike) -> list[ScanDirectory]:
    """Return the sources of `view`, with a new path for the one whose scans are in `directory`."""
    sources = view.get_sources()
    for index, source in enumerate(sources):
        moved = source.with_path(directory, view.directory)
        if _holds_scans(source, Path(moved.path), view.config.token, view.store.get_frame_drives()):
            return [*sources[:index], moved, *sources[index + 1 :]]
    raise ValueError(
        f"{directory} does not hold the scans of {' or '.join(s.path for s in sources)}; "
        "pass the new path of that directory itself, not a parent or a subdirectory"
    )


def _holds_scans(source: ScanDirectory, path: Path, token: str, known_ids: Collection[str]) -> bool:
    try:
        frames = source.open_frames(path, token, known_ids)
    except ValueError:  # The options of `source`, such as its topic, do not apply to `path`.
        return False
    return bool(source.match_checksums(frames))


def _is_inside(path: Path, directory: Path) -> bool:
    return path.resolve().is_relative_to(directory.resolve())
