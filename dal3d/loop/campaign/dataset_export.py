"""Export a campaign's labels and scans as an OpenPCDet, KITTI or SemanticKITTI data set."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import torch

from dal3d.common.atomic_io import create_directory_atomically
from dal3d.common.config import validate_choice
from dal3d.common.csv_io import escape_csv_formula
from dal3d.common.paths import create_parent_directories
from dal3d.common.progress import make_progress_bar
from dal3d.data import AnnotatedFrame, Annotation, Frame, LabelOrigin, OpenPcdetWriter
from dal3d.data.kitti_text import write_lines
from dal3d.data.labelling import ClassNames
from dal3d.data.labelling.sent_labels import to_label_pairs
from dal3d.data.labelling.tools.kitti import KittiTool, write_kitti_frame
from dal3d.data.labelling.tools.semantic_kitti import SemanticKittiTool, zero_invalid_points
from dal3d.data.scan import Array
from dal3d.loop.campaign.file_scorer import format_export_name, remove_scan_suffix
from dal3d.loop.campaign.reader import CampaignView
from dal3d.loop.campaign.updates.column_size import REGION_SIZE_FILE
from dal3d.loop.units import parse_region

# SemanticKITTI defines its splits by sequence number; 22 is in none.
_SEQUENCE_BY_USE = {"train": "00", "propagated": "00", "test": "08", "unused": "22"}
_IMAGE_SET_BY_USE = {"train": "train", "test": "val"}


class _OpenPcdetWriter:
    def __init__(self, root: Path, classes: ClassNames, ids: Collection[str]) -> None:
        self._writer = OpenPcdetWriter(root, classes.names)

    def write_frame(self, frame: Frame, points: Array, labels: Annotation | None, use: str) -> str:
        boxes = labels.boxes if labels else None
        name, split = format_export_name(frame.id), _IMAGE_SET_BY_USE.get(use, use)
        self._writer.write_frame(name, torch.from_numpy(points), boxes, split)
        return f"points/{name}.npy"

    def write_metadata(self) -> None:
        self._writer.finish()


class _KittiObjectWriter:
    def __init__(self, root: Path, classes: ClassNames, ids: Collection[str]) -> None:
        # Predictions on the export are matched by name, so no file may get another frame's.
        stems = {i: remove_scan_suffix(i).rpartition("/")[2] for i in ids}
        counts = Counter(stems.values())
        is_numbered = all(len(stem) == 6 and stem.isdecimal() for stem in counts)
        self._stems = stems if is_numbered and len(counts) == len(stems) else {}
        self._numbers = (s for s in map("{:06}".format, itertools.count()) if counts[s] != 1)
        self._root, self._tool = root, KittiTool(classes)
        self._uses: dict[str, str] = {}

    def write_frame(self, frame: Frame, points: Array, labels: Annotation | None, use: str) -> str:
        assert labels is not None
        self._uses[stem := self._stems.get(frame.id) or next(self._numbers)] = use
        file = f"training/{self._tool.scan_file.format(stem)}"
        create_parent_directories(self._root / file).write_bytes(self._tool.encode_scan(points))
        write_kitti_frame(self._root / "training", stem, frame, labels.boxes)
        return file

    def write_metadata(self) -> None:
        for use, split in _IMAGE_SET_BY_USE.items():
            stems = (stem for stem, frame_use in self._uses.items() if frame_use == use)
            write_lines(self._root / "ImageSets" / f"{split}.txt", stems)


class _SemanticKittiWriter:
    writes_propagated = False

    def __init__(self, root: Path, classes: ClassNames, ids: Collection[str]) -> None:
        self._root, self._tool = root, SemanticKittiTool(classes)
        self._counts: Counter[str] = Counter()

    def write_frame(self, frame: Frame, points: Array, labels: Annotation | None, use: str) -> str:
        assert labels is not None
        if len(points) != len(labels.origins):
            raise ValueError(
                f"{frame.scan_ref}: has {len(points)} points, but had {len(labels.origins)} when "
                "it was labelled; restore the scan, or reject the frame"
            )
        sequence = f"sequences/{_SEQUENCE_BY_USE[use]}"
        stem = f"{self._counts[sequence]:06}"
        self._counts[sequence] += 1
        # As a sequence of their own, neighbours of training frames could be split from them.
        scan_file = "propagated/{}.bin" if use == "propagated" else self._tool.scan_file
        file = f"{sequence}/{scan_file.format(stem)}"
        content = zero_invalid_points(points).tobytes()
        create_parent_directories(self._root / file).write_bytes(content)
        if use != "propagated":  # Whoever reads `labels` takes them for a person's.
            person_labels = labels.restrict(labels.origins == LabelOrigin.PERSON)
            self._tool.write_labels(self._root / sequence, stem, to_label_pairs(person_labels))
        contents = {}
        if self.writes_propagated and use in ("train", "propagated"):
            contents[f"propagated/{stem}.label"] = self._tool.encode_labels(to_label_pairs(labels))
        if contents or labels.count_points(LabelOrigin.PERSON) < len(points):
            contents[f"origins/{stem}.origin"] = labels.origins.numpy().tobytes()
        for name, content in contents.items():
            create_parent_directories(self._root / sequence / name).write_bytes(content)
        return file

    def write_metadata(self) -> None:
        write_lines(self._root / "labels.xml", [self._tool.format_label_map()])


class _PropagatedWriter(_SemanticKittiWriter):
    writes_propagated = True


_WRITERS: dict[str, dict[str, type[_KittiObjectWriter | _OpenPcdetWriter | _SemanticKittiWriter]]]
_WRITERS = {
    "boxes": {"kitti": _KittiObjectWriter, "openpcdet": _OpenPcdetWriter},
    "points": {"semantic-kitti": _SemanticKittiWriter},
}


def export_dataset(
    view: CampaignView,
    get_training_set: Callable[[], Iterable[Frame]],
    directory: Path,
    layout: str | None,
    unlabelled: bool,
    progress: bool,
) -> dict[str, int]:
    """Write the frames of `view` to `directory`, and return the frame count per use.

    `get_training_set` is `view.training_set`, or its cache. `Campaign.export` documents
    `layout` and `unlabelled`.
    """
    held_out, config, all_frames = view.get_held_out(), view.config, view.open_frames()
    writers, states = _WRITERS[config.labels], view.get_states()
    is_outside = unlabelled or not config.has_learner or bool(view.get_prediction_keys())
    layout = layout or list(writers)[-1 if is_outside else 0]
    validate_choice(f"layout for {config.labels} named", layout, writers)
    if unlabelled and layout != "openpcdet":
        raise ValueError(f"unlabelled frames require the layout 'openpcdet', got {layout!r}")
    frames, writer_class = list(view.labelled(frames=all_frames)), writers[layout]
    labelled_ids = {frame.id for frame in frames}
    if config.propagate:
        frames = list({frame.id: frame for frame in (*frames, *get_training_set())}.values())
        writer_class = _PropagatedWriter
    if unlabelled:
        frames += all_frames.subset(i for i in all_frames.ids if states[i] in ("pool", "sent"))
    if not frames:
        raise ValueError(f"{view.directory} has no labels yet; run `dal3d campaign import` first")
    counts: Counter[str] = Counter()
    history, region_sizes = view.load_history(), {}
    with (
        create_directory_atomically(directory) as root,
        create_parent_directories(root / "frames.csv").open("w", newline="", encoding="utf-8") as f,
    ):
        writer, table = writer_class(root, ClassNames(config.class_names), states), csv.writer(f)
        table.writerow(["file", "id", "drive", "use", "origin_x", "origin_y", "origin_z"])
        for frame in make_progress_bar(frames, "writing", unit="frame", disable=not progress):
            use, scan = held_out.get(frame.id, "train"), frame.scan
            labels = frame.annotation if isinstance(frame, AnnotatedFrame) else None
            if frame.id not in labelled_ids:
                use = "unlabelled" if labels is None else "propagated"
            elif states[frame.id] != "labelled":  # Only regions of it are labelled.
                use = "unused" if use == "test" else use
                for region in filter(None, map(parse_region, history.get_labelled_ids(frame.id))):
                    region_sizes[_SEQUENCE_BY_USE[use]] = region.size
            file = writer.write_frame(frame, scan.points.numpy(), labels, use)
            names = escape_csv_formula(frame.id), escape_csv_formula(frame.drive)
            table.writerow([file, *names, use, *scan.origin.tolist()])
            counts[use] += 1
        writer.write_metadata()
        for sequence, size in region_sizes.items():
            write_lines(root / "sequences" / sequence / REGION_SIZE_FILE, [str(size)])
    return dict(counts)
