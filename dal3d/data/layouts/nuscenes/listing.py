"""Detection of a nuScenes root, and a listing for each of its scenes."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Self

from dal3d.data.frame import Frame
from dal3d.data.label_files.label_map import LabelMap, find_label_map, read_label_map
from dal3d.data.layouts.listing import DirectoryEntries, LayoutOptions, Listing, sort_naturally
from dal3d.data.layouts.nuscenes.frame import NuScenesFrame, get_tables
from dal3d.data.limits import MAX_SWEEPS

_SCAN_DIRECTORY = ("samples", "LIDAR_TOP")
# The numbers of the published validation scenes, as inclusive ranges. The rest are for training.
_VALIDATION_RANGES = (
    *((3, 3), (12, 18), (35, 36), (38, 39), (92, 110), (221, 221), (268, 278), (329, 332)),
    *((344, 346), (519, 524), (552, 565), (625, 627), (629, 630), (632, 638), (770, 771)),
    *((775, 775), (777, 778), (780, 784), (794, 800), (802, 802), (904, 917), (919, 931)),
    *((962, 963), (966, 969), (971, 972), (1059, 1073)),
)
VALIDATION_SCENES = frozenset(
    f"scene-{number:04}" for first, last in _VALIDATION_RANGES for number in range(first, last + 1)
)
_MINI_VALIDATION_SCENES = frozenset({"scene-0103", "scene-0916"})


def _has_tables(directory: Path) -> bool:
    return all((directory / name).is_file() for name in ("sample_data.json", "scene.json"))


@dataclass(frozen=True, eq=False, kw_only=True)
class NuScenes(Listing):
    """A scene of the tables in `directory`. `files` are sample tokens.

    keyframes: each sample token's scan file, relative to the root, and its time in microseconds.
    """

    scene_name: str
    keyframes: dict[str, tuple[str, float]] = field(repr=False)
    sweep_count: int = 1
    label_map: LabelMap | None = None

    scan_directory = _SCAN_DIRECTORY
    option_names = ("sweeps",)

    @classmethod
    def detect(cls, entries: DirectoryEntries) -> list[Self]:
        if not entries.relative_parts and "sample_data.json" in entries.files:
            directories = [entries.path]  # One version was opened.
        else:
            has_samples = "samples" in entries.subdirectories
            names = [name for name in entries.subdirectories if has_samples or name[:3] == "v1."]
            # The mini version repeats scenes of trainval. Unlabelled scenes go last.
            names.sort(key=lambda name: (name.endswith("test"), name.endswith("mini"), name))
            directories = [entries.path / name for name in names]
        listings: dict[str, Self] = {}
        for directory in filter(_has_tables, directories):
            tables = get_tables(directory)
            for name in sort_naturally(tables.scenes.keys() - listings.keys()):
                rows = [tables.keyframes[token] for token in tables.scenes[name]]
                keyframes = {
                    row.sample_token: (tables.check_filename(row.filename), row.timestamp)
                    for row in rows
                }
                prefix = "/".join((*entries.relative_parts, name))
                listings[name] = cls(
                    directory, prefix, list(keyframes), scene_name=name, keyframes=keyframes
                )
        return list(listings.values())

    def is_within(self, directory: Path) -> bool:
        return True  # The scans are not in `self.directory`.

    @classmethod
    def configure(cls, listings: list[Self], options: LayoutOptions) -> list[Self]:
        sweep_count = 1 if options.sweeps is None else options.sweeps
        if not (isinstance(sweep_count, int) and 1 <= sweep_count <= MAX_SWEEPS):
            raise ValueError(f"sweeps must be from 1 to {MAX_SWEEPS}, got {sweep_count!r}")
        configured = []
        for directory, scenes in groupby(listings, lambda listing: listing.directory):
            tables, root = get_tables(directory), directory.parent
            path = options.label_map or find_label_map([root])
            label_map = read_label_map(path) if path and tables.lidarseg_files else None
            if sweep_count > 1:  # Once, before threads or worker processes would each do it.
                tables.load_sweeps()
            configured += [
                replace(
                    scene,
                    files=scene._list_present_files() if options.require_scans else scene.files,
                    sweep_count=sweep_count,
                    label_map=label_map,
                )
                for scene in scenes
            ]
        if not any(listing.files for listing in configured):
            raise ValueError(
                f"{options.root}: found none of the scans that its tables list, such as "
                f"{next(iter(listings[0].keyframes.values()))[0]}"
            )
        return configured

    def _list_present_files(self) -> list[str]:
        """List the samples whose scan exists: the data set is published in several archives."""
        root = self.directory.parent
        return [
            token
            for token in self.files
            if os.path.exists(f"{root}/{self.keyframes[token][0]}")  # noqa: PTH110
        ]

    @cached_property
    def unsupported_labels(self) -> dict[str, str]:
        return {}

    @property
    def has_indexed_classes(self) -> bool:  # type: ignore[override]
        return bool(get_tables(self.directory).lidarseg_files)

    def get_class_names(self) -> tuple[str, ...]:
        tables = get_tables(self.directory)
        if tables.lidarseg_files:
            return (self.label_map or tables.label_map).names
        return tables.box_class_names

    def make_frame(self, file: str, columns: int | None) -> Frame:
        filename, timestamp = self.keyframes[file]
        return NuScenesFrame(
            self.get_id(file),
            self.name,
            self.directory.parent / filename,
            columns,
            self.proposals,
            table_directory=self.directory,
            scene_name=self.scene_name,
            sample_token=file,
            timestamp=timestamp,
            sweep_count=self.sweep_count,
            label_map=self.label_map,
        )

    def get_split_files(self, name: str) -> list[str]:
        if name not in ("train", "val", "test"):
            raise ValueError(f"split must be one of train, val, test, got {name!r}")
        version = self.directory.name
        scenes = _MINI_VALIDATION_SCENES if version.endswith("mini") else VALIDATION_SCENES
        split = "val" if self.scene_name in scenes else "train"
        return self.files if name == ("test" if version.endswith("test") else split) else []


class NuScenesScans(Listing):
    """The LiDAR keyframes of a root that has no tables, without its radar scans."""

    @classmethod
    def detect(cls, entries: DirectoryEntries) -> list[Self]:
        directory = entries.path.joinpath(*_SCAN_DIRECTORY)
        if "samples" not in entries.subdirectories or not directory.is_dir():
            return []
        parts = *entries.relative_parts, *_SCAN_DIRECTORY
        return super().detect(DirectoryEntries.read(directory, parts))

    @cached_property
    def unsupported_labels(self) -> dict[str, str]:
        # Only the tables relate point label files to scans.
        path = self.directory.parents[1] / "lidarseg"
        return (
            dict.fromkeys(self.files, f"{path} (without the v1.0 tables)") if path.exists() else {}
        )
