"""Options that open a data set and filter its frames."""

from collections.abc import Container
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dal3d.cli.output import log_message
from dal3d.common.formatting import format_count

if TYPE_CHECKING:
    from dal3d.data.frame_sequence import FrameSequence

DataArgument = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="A data set, a ROS recording, or a directory of either or of scans."
    ),
]
SplitOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use a published split, such as train or val.")
]
DrivesOption = Annotated[
    list[str] | None,
    typer.Option("--drive", metavar="NAME", help="Use this drive, such as 08. Repeatable."),
]
IdFileOption = Annotated[
    Path | None,
    typer.Option("--frames", metavar="FILE", help="Use the frames in FILE, one id per line."),
]
ColumnsOption = Annotated[
    int | None, typer.Option(metavar="N", help="Floats per point in .bin files; by default 4.")
]
ProposalsOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A 2D detector's KITTI result files, as frustum's boxes."),
]
TopicOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The LiDAR topic, if a recording has several.")
]
SweepsOption = Annotated[
    int | None, typer.Option(metavar="N", help="Sweeps to accumulate into a nuScenes keyframe.")
]
LabelMapOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The labels.xml or YAML file that names point classes."),
]
ObjectsFlag = Annotated[
    bool, typer.Option("--objects", help="Treat each image box as a frame, for frustum.")
]


def read_ids(path: Path, known_ids: Container[str] = ()) -> list[str]:
    """Read the unique ids in `path`, one per line.

    A line that starts with # is a comment unless it is in `known_ids`. Text after a tab, where
    `--reasons` prints, is ignored.
    """
    from dal3d.data.text_files import read_text

    lines = (line.strip().partition("\t")[0].split() for line in read_text(path).splitlines())
    ids = dict.fromkeys(" ".join(words) for words in lines if words)
    return [frame_id for frame_id in ids if frame_id[0] != "#" or frame_id in known_ids]


def open_frames(
    directory: Path,
    split: str | None,
    drives: list[str] | None,
    id_file: Path | None,
    columns: int | None = None,
    proposals: Path | None = None,
    objects: bool = False,
    *,
    topic: str | None = None,
    sweeps: int | None = None,
    label_map: Path | None = None,
    require_scans: bool = True,
    labelled_only: bool = False,
) -> "FrameSequence":
    """Open the data set in `directory`, restricted to `split`, `drives` and the ids in `id_file`.

    `objects` makes each image box a frame, and `labelled_only` drops unlabelled frames. The other
    arguments go to `open_dataset`.
    """
    from dal3d.common.config import validate_choice
    from dal3d.common.paths import prefix_errors_with_path
    from dal3d.data import open_dataset, single_objects

    frames: FrameSequence = open_dataset(
        directory,
        split=split,
        columns=columns,
        proposals=proposals,
        classes=label_map,
        topic=topic,
        sweeps=sweeps,
        require_scans=require_scans,
    )
    if objects:
        frames = single_objects(frames)
    if id_file is not None:
        ids = read_ids(id_file, set(frames.ids))
        with prefix_errors_with_path(id_file):
            if not ids:
                raise ValueError("expected one frame id per line, got an empty file")
            frames = frames.subset(ids)
    if drives:
        available_drives = dict.fromkeys(frames.drives)
        for drive in drives:
            validate_choice("drive", drive, available_drives)
        pairs = zip(frames.ids, frames.drives, strict=True)
        frames = frames.subset(frame_id for frame_id, drive in pairs if drive in drives)
    return _filter_labelled(frames, directory) if labelled_only else frames


def _filter_labelled(frames: "FrameSequence", directory: Path) -> "FrameSequence":
    """Return the labelled ones among `frames`; raise, naming `directory`, if there are none."""
    labelled = frames.subset(frame.id for frame in frames if frame.labelled)
    if not labelled:
        raise ValueError(
            f"{directory}: none of the {len(frames)} frames has labels; expected point labels in "
            "DRIVE/labels/N.label for DRIVE/velodyne/N.bin, boxes in labels/N.txt for "
            "points/N.npy, or another layout of docs/formats.md"
        )
    return labelled


def split_pool_and_labelled(frames: "FrameSequence") -> tuple["FrameSequence", "FrameSequence"]:
    """Split `frames` into (pool, labelled). If all have labels, all go to the pool."""
    labelled_ids = dict.fromkeys(frame.id for frame in frames if frame.labelled)
    if len(labelled_ids) == len(frames):
        log_message("All frames have labels; treating them as unlabelled.")
        labelled_ids = {}
    elif labelled_ids:
        log_message(f"Excluding {format_count(len(labelled_ids), 'labelled frame')}.")
    pool_ids = (frame_id for frame_id in frames.ids if frame_id not in labelled_ids)
    return frames.subset(pool_ids), frames.subset(labelled_ids)
