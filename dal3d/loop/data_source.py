"""Where frames come from, and the fingerprints that identify a data set after it has moved.

A study reads one fixed, labelled data set (`DataConfig`). A campaign reads directories that may
grow (`ScanDirectory`). The fields of both are stored in the results directory.
"""

import functools
import inspect
import os
import shutil
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from posixpath import dirname
from typing import Any, Literal, Self

import numpy as np
from torch import Tensor

from dal3d.common.config import validate_choice
from dal3d.common.hashing import compute_digest, compute_file_digest
from dal3d.common.paths import PathLike, normalise_path
from dal3d.common.progress import make_progress_bar
from dal3d.data import Frame, open_dataset, simulate, single_objects
from dal3d.data.formats import FORMATS
from dal3d.data.frame_sequence import FrameSequence
from dal3d.data.label_files.label_map import VERSION_1_LABEL_MAP
from dal3d.data.recordings.frame import ScanMessage
from dal3d.data.simulation.output_directory import SIMULATION_FILENAME

# The value of a field that a stored `DataConfig` or `ScanDirectory` of format version 1 lacks.
VERSION_1_FIELDS = {"label_map": VERSION_1_LABEL_MAP}
_FINGERPRINT_FRAME_COUNT = 32
_CHECKSUM_SCAN_COUNT = 16
_CHECKSUM_BYTES = 1 << 16


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The `[data]` table of a study.

    simulate: arguments of `simulate`, which writes to `folder` or else to the results directory.
    unit: whether frames or single objects are picked.
    columns, proposals, sweeps: as for `open_dataset`.
    label_map: its `classes`.
    """

    folder: str | None = None
    simulate: Mapping[str, Any] | None = None
    unit: Literal["frames", "objects"] = "frames"
    columns: int | None = None
    proposals: str | None = None
    sweeps: int | None = None
    label_map: str | None = None

    def __post_init__(self) -> None:
        _, *parameters = inspect.signature(simulate).parameters  # The first is the output path.
        for name in self.simulate or ():
            validate_choice("simulator setting", name, [p for p in parameters if p != "progress"])

    def get_directory(self, results_directory: Path) -> Path:
        if self.folder is None and self.simulate is None:
            raise ValueError("[data] needs a folder or simulate; or pass --data")
        return results_directory / "simulated" if self.folder is None else Path(self.folder)

    def with_stored_label_map(self, stored: Mapping[str, Any] | None) -> Self:
        """Keep the classes of format version 1 if the note `stored` has them, and none is set."""
        if stored and {**VERSION_1_FIELDS, **stored}["label_map"] == VERSION_1_LABEL_MAP:
            return replace(self, label_map=self.label_map or VERSION_1_LABEL_MAP)
        return self

    def is_simulated(self, results_directory: Path) -> bool:
        return (self.get_directory(results_directory) / SIMULATION_FILENAME).is_file()

    def prepare(self, results_directory: Path, progress: bool) -> None:
        """Simulate the drives, if configured, for the study in `results_directory`."""
        directory = self.get_directory(results_directory)
        if self.simulate is None:
            return
        if self.folder is None and directory.exists() and not self.is_simulated(results_directory):
            shutil.rmtree(directory)  # Partial output of a killed run.
        simulate(directory, **self.simulate, progress=progress)

    def open_frames(self, results_directory: Path, split: str | None = None) -> FrameSequence:
        """Return the fully labelled frames of `split` (by default all), or their objects."""
        path = self.get_directory(results_directory)
        dataset = open_dataset(
            path,
            split=split,
            columns=self.columns,
            proposals=self.proposals,
            classes=self.label_map,
            sweeps=self.sweeps,
            recordings=False,  # They have no labels.
        )
        labelled = [frame for frame in dataset if frame.labelled]
        frames = FrameSequence((f for f in labelled if not f.partly_labelled), dataset.class_names)
        if not frames:
            scope = f" of the split {split!r}" if split else ""
            expected = "a label for every point" if labelled else "labels"
            raise ValueError(
                f"{path}: none of the {len(dataset)} frames{scope} has {expected}, which a study "
                "needs"
            )
        if split is None and (partial_count := len(labelled) - len(frames)):
            warnings.warn(
                f"{path}: skipping {partial_count:,} of {len(labelled):,} labelled frames, since a "
                "study needs a label for every point",
                stacklevel=1,
            )
        return single_objects(frames) if self.unit == "objects" else frames


@dataclass(frozen=True, kw_only=True)
class ScanDirectory:
    """A read-only directory of scans, or a recording, in a campaign.

    name: prefixes its frame ids and drives, with a colon; empty for the first directory.
    path, relative: its absolute path, and its path from the campaign, in case both move together.
    labels: whether the label files in it are imported.
    recordings: whether its recordings are read instead of its scan files; None until it is
        registered. Format version 1 read scan files, and lacks this.
    path_id_labels: whether frames with paths as ids have the labels of a layout that is recognised
        later. Format version 1 read fewer layouts, and lacks this.
    sample: checksums of a few scans by id, which distinguish it from data with the same ids.
    """

    name: str = ""
    path: str = ""
    relative: str = ""
    columns: int | None = None
    topic: str | None = None
    sweeps: int | None = None
    label_map: str | None = None
    recordings: bool | None = False
    labels: bool = True
    path_id_labels: bool = False
    sample: dict[str, str] = field(default_factory=dict)

    def with_path(self, directory: PathLike, campaign_directory: Path) -> Self:
        path = normalise_path(directory)
        validate_outside_data(campaign_directory, path)
        return replace(self, path=str(path), relative=os.path.relpath(path, campaign_directory))

    def with_checksums(self, frames: Sequence[Frame]) -> Self:
        sample = frames[:: len(frames) // _CHECKSUM_SCAN_COUNT + 1]
        recordings = self.recordings
        if recordings is None and frames:
            recordings = isinstance(frames[0].scan_ref, ScanMessage)
        return replace(
            self,
            recordings=recordings,
            sample={frame.id: _compute_checksum(frame) for frame in sample},
        )

    def find_directory(self, campaign_directory: Path) -> Path | None:
        """Return `path`, or `relative` from `campaign_directory`, or None if neither exists."""
        candidates = Path(self.path), normalise_path(campaign_directory / self.relative)
        return next(filter(Path.exists, candidates), None)

    def open_frames(
        self, directory: Path, token: str | None = None, known_ids: Collection[str] = ()
    ) -> FrameSequence:
        """List the frames in `directory`, except exported copies, whose names contain `token`.

        Frames keep their `known_ids`, even if `directory` was then read as plain files.
        """
        dataset = open_dataset(
            directory,
            columns=self.columns,
            classes=self.label_map,
            topic=self.topic,
            sweeps=self.sweeps,
            recordings=self.recordings,
        )
        frames = [frame for frame in dataset if token is None or f"-{token}_" not in frame.id]
        if known_ids:
            frames = self._restore_path_ids(frames, directory, known_ids)
        if self.name:
            frames = [
                replace(f, id=self._add_prefix(f.id), drive=self._add_prefix(f.drive).strip(":"))
                for f in frames
            ]
        return FrameSequence(frames, dataset.class_names)

    def _add_prefix(self, name: str) -> str:
        return f"{self.name}:{name}" if self.name else name

    def _restore_path_ids(
        self, frames: list[Frame], directory: Path, known_ids: Collection[str]
    ) -> list[Frame]:
        """Use relative paths as ids in each directory where `known_ids` has such an id."""
        paths = {
            frame.id: frame.path.relative_to(directory).as_posix()
            for frame in frames
            if self._add_prefix(frame.id) not in known_ids and frame.path.is_relative_to(directory)
        }
        drives = {dirname(path) for path in paths.values() if self._add_prefix(path) in known_ids}
        paths = {frame_id: path for frame_id, path in paths.items() if dirname(path) in drives}
        frames = [
            replace(f, id=paths[f.id], drive=dirname(paths[f.id])) if f.id in paths else f
            for f in frames
        ]
        # A layout omits some scans, such as nuScenes' sweeps, that were registered as plain files.
        prefix, listed_ids = self._add_prefix(""), {frame.id for frame in frames}
        ids = (i.removeprefix(prefix) for i in known_ids if i.startswith(prefix))
        unlisted_ids = (i for i in ids if i not in listed_ids and _is_path_id(i))
        return frames + [
            Frame(i, dirname(i), directory / i, self.columns)
            for i in unlisted_ids
            if (directory / i).is_file()
        ]

    def filter_importable(self, frames: FrameSequence) -> FrameSequence:
        """Return those of this directory's `frames` whose label files are imported."""
        if self.path_id_labels:
            return frames
        return FrameSequence((f for f in frames if not _is_path_id(f.id)), frames.class_names)

    def match_checksums(self, frames: Iterable[Frame]) -> bool | None:
        """Return whether most sampled scans among `frames` are unchanged; None if there is none."""
        matches = [_compute_checksum(f) == self.sample[f.id] for f in frames if f.id in self.sample]
        return 2 * sum(matches) > len(matches) if matches else None


def open_sources(
    sources: Sequence[ScanDirectory],
    campaign_directory: Path,
    token: str,
    known_ids: Collection[str],
) -> dict[str, FrameSequence]:
    """Return the frames of the existing `sources` by name. A scan in two belongs to the first."""
    resolve_path = functools.cache(os.path.realpath)
    owners: dict[str, str] = {}
    frames_by_source = {}
    for source in sources:
        if (directory := source.find_directory(campaign_directory)) is None:
            continue
        frames, name = source.open_frames(directory, token, known_ids), source.name
        if source.match_checksums(frames) is False:
            raise ValueError(
                f"{directory} holds other scans than the campaign registered under these ids; "
                "restore them, or set their new path with `dal3d campaign move`"
            )
        if len(sources) > 1:
            owned = (
                f for f in frames if owners.setdefault(resolve_path(get_container(f)), name) == name
            )
            frames = FrameSequence(owned, frames.class_names)
        frames_by_source[name] = frames
    return frames_by_source


def get_container(frame: Frame) -> Path:
    """Return the recording or the directory that holds the scan of `frame` and its neighbours."""
    return frame.path if isinstance(frame.scan_ref, ScanMessage) else frame.path.parent


def validate_outside_data(directory: Path, data_directory: Path) -> None:
    if directory.resolve().is_relative_to(data_directory.resolve()):
        raise ValueError(
            f"{directory} is inside the data directory {data_directory}, where exported scans "
            "would be read as new data; choose a directory outside it"
        )


def compute_data_fingerprint(frames: FrameSequence) -> dict[str, Any]:
    """Identify `frames`, regardless of their path, by all ids and the content of a sample."""
    indices = np.unique(np.linspace(0, len(frames) - 1, _FINGERPRINT_FRAME_COUNT, dtype=int))
    return {
        "frames": len(frames),
        "ids and drives": compute_digest(["\n".join(f"{f.id}\t{f.drive}" for f in frames)]),
        "content": compute_digest(x for i in indices.tolist() for x in _iter_content(frames[i])),
    }


def compute_labels_digest(frames: FrameSequence, progress: bool) -> str:
    """Hash every label and image box of `frames`, regardless of how the files are formatted."""
    parents = dict.fromkeys(getattr(frame, "parent", frame) for frame in frames)
    bar = make_progress_bar(
        parents, "reading labels", unit="frame", leave=False, delay=3, disable=not progress
    )
    return compute_digest(item for frame in bar for item in _iter_labels(frame))


def _iter_labels(frame: Frame) -> Iterator[Tensor | str]:
    yield str(frame.label)
    for values in frame.point_labels, frame.point_instances:
        if values is not None:
            yield values.int()
    if (image_boxes := frame.image_boxes) is not None:
        yield image_boxes
    if (boxes := frame.boxes) is not None:
        # Rounded to millimetres, as the last bits depend on the machine that transformed them.
        yield repr((boxes.names, np.rint(1000 * boxes.values.numpy()).astype(int).tolist()))
        if boxes.image_boxes is not None:
            yield boxes.image_boxes


def _iter_content(frame: Frame) -> Iterator[Tensor | str]:
    yield frame.points if (image := frame.image) is None else image
    yield str(frame.label)
    yield from (values for values in (frame.point_labels, frame.image_boxes) if values is not None)
    if (boxes := frame.boxes) is not None:
        # Sizes only: the last bits of positions depend on the machine that transformed them.
        yield from boxes.names
        yield boxes.values[:, 3:6]


def _is_path_id(frame_id: str) -> bool:
    """Return whether `frame_id` is that of a plain scan file; a layout's ids have no suffix."""
    return frame_id.lower().endswith(tuple(FORMATS))


def _compute_checksum(frame: Frame) -> str:
    if isinstance(scan_ref := frame.scan_ref, ScanMessage):
        return scan_ref.compute_fingerprint()
    return compute_file_digest(frame.path, max_bytes=_CHECKSUM_BYTES)
