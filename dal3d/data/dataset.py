"""A directory as a lazy sequence of frames."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from dal3d.common.paths import normalise_path
from dal3d.data.formats import FORMATS
from dal3d.data.frame import Frame
from dal3d.data.frame_sequence import FrameSequence
from dal3d.data.label_files.label_map import VERSION_1_LABEL_MAP
from dal3d.data.layouts import LAYOUTS, find_listings
from dal3d.data.layouts.listing import LayoutOptions, Listing
from dal3d.data.layouts.ros_recording import RosRecording
from dal3d.data.scan import Array


class FrameDataset(FrameSequence):
    """A lazy `FrameSequence`. It stores only file names, and can be pickled."""

    def __init__(self, listings: list[Listing], rows: Array, columns: int | None) -> None:
        """Index `listings` by `rows` [frames, 2]: a listing's index, and a file's index in it."""
        self._listings = listings
        self._rows = rows
        self._columns = columns

    @cached_property
    def class_names(self) -> tuple[str, ...]:  # type: ignore[override]
        """The classes of the layout's labels; empty for plain directories of scans."""
        listings = sorted(
            (listing for listing in self._listings if type(listing) in LAYOUTS),
            key=lambda listing: LAYOUTS.index(type(listing)),
        )
        # A mixed tree uses the point classes: boxes store their own names.
        if indexed := [listing for listing in listings if listing.has_indexed_classes]:
            return max((listing.get_class_names() for listing in indexed), key=len)
        names = (name for listing in listings for name in listing.get_class_names())
        return tuple(dict.fromkeys(names))

    @cached_property
    def ids(self) -> list[str]:
        """The id of each frame."""
        return [listing.get_id(file) for listing, file in self._iterate_files()]

    @cached_property
    def drives(self) -> list[str]:
        """The drive of each frame."""
        return [listing.get_drive(file) for listing, file in self._iterate_files()]

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Frame]:
        return (listing.load_frame(file, self._columns) for listing, file in self._iterate_files())

    def _get_frame(self, index: int) -> Frame:
        listing_index, file_index = self._rows[index].tolist()
        listing: Listing = self._listings[listing_index]
        return listing.load_frame(listing.files[file_index], self._columns)

    def _take(self, indices: list[int] | slice) -> Self:
        return type(self)(self._listings, self._rows[indices], self._columns)

    def _iterate_files(self) -> Iterator[tuple[Listing, str]]:
        for listing_index, file_index in zip(*self._rows.T.tolist(), strict=True):
            listing = self._listings[listing_index]
            yield listing, listing.files[file_index]


def open_dataset(
    folder: str | os.PathLike[str],
    *,
    split: str | None = None,
    columns: int | None = None,
    proposals: str | os.PathLike[str] | None = None,
    classes: str | os.PathLike[str] | None = None,
    topic: str | None = None,
    sweeps: int | None = None,
    recordings: bool | None = None,
    require_scans: bool = True,
) -> FrameDataset:
    """List the frames at or below `folder`, in natural order, without reading any scan.

    `folder` may also be the file of a ROS recording. A tree gives either its recordings or its
    scan files, which may be extracted from them: by default the scan files, unless `topic` is
    given. `recordings=True` prefers the recordings, and `recordings=False` ignores them.
    `split` keeps one of the data set's published splits, such as "train" or "val". `columns` is
    the number of floats per point in `.bin` files: by default 4, or 5 in a `.pcd.bin`. `proposals`
    is a directory of a 2D detector's KITTI result files, which become the frames' `image_boxes`.
    `classes` is a `labels.xml`, or a YAML file with a `learning_map`, that defines point classes;
    by default the one in the data set's root. `topic` chooses among a recording's LiDAR topics.
    `sweeps` is the number of sweeps in each nuScenes frame, its keyframe included.
    `require_scans=False` also lists the nuScenes keyframes whose scan files are absent.
    """
    root = normalise_path(folder)
    if not root.exists():
        raise FileNotFoundError(f"{folder}: no such directory or recording")
    if recordings is None and topic is not None:
        recordings = True
    listings = _choose_recordings_or_scans(find_listings(root), recordings)
    if not listings and not root.is_dir():
        raise NotADirectoryError(
            f"{folder}: expected a directory of scans or a recording (.bag, .mcap, .db3), "
            "got a file of another type"
        )
    if not listings:
        raise ValueError(
            f"{folder}: found no scans ({', '.join(FORMATS)}) or recordings (.bag, .mcap, .db3) "
            "at or below this directory"
        )
    is_version_1 = classes == VERSION_1_LABEL_MAP
    options = LayoutOptions(
        root=root,
        topic=topic,
        sweeps=sweeps,
        label_map=None if classes is None or is_version_1 else normalise_path(classes),
        is_version_1=is_version_1,
        require_scans=require_scans,
    )
    listings = _configure_listings(listings, options)
    _report_empty_listings(listings)
    _check_unique_names(listings)
    if split is not None:
        listings = [replace(listing, files=listing.get_split_files(split)) for listing in listings]
        if not any(listing.files for listing in listings):
            raise ValueError(f"{folder}: none of its frames is in the split {split!r}")
    if proposals is not None:
        listings = _attach_proposals(listings, Path(proposals).expanduser().absolute())
    sizes = [len(listing.files) for listing in listings]
    listing_indices = np.repeat(np.arange(len(sizes)), sizes)
    file_indices = np.concatenate([np.arange(size) for size in sizes])
    return FrameDataset(
        listings, np.stack([listing_indices, file_indices], axis=1, dtype=np.int32), columns
    )


def _choose_recordings_or_scans(listings: list[Listing], recordings: bool | None) -> list[Listing]:
    """Keep one kind of `listings`. Only decoding every cloud could show that they are distinct."""
    bags: list[Listing] = [listing for listing in listings if type(listing) is RosRecording]
    scans = [listing for listing in listings if type(listing) is not RosRecording]
    if recordings is False or not bags:
        return scans
    if recordings or not any(map(_is_scan_sequence, scans)):
        if scans:
            warnings.warn(
                f"skipping scan files beside recordings, such as those in {scans[0].directory}; "
                "to use them, open their directory or pass recordings=False in Python",
                stacklevel=3,
            )
        return bags
    warnings.warn(
        f"skipping recordings beside scan files, such as {bags[0].directory}, since the scans may "
        "be extracted from them; to use the recordings instead, open them alone or pass --topic",
        stacklevel=3,
    )
    return scans


def _is_scan_sequence(listing: Listing) -> bool:
    """Test whether `listing` has a layout or numbered files, unlike a SLAM run's map.pcd."""
    numbered_files = (file for file in listing.files if any(map(str.isdecimal, file)))
    return type(listing) is not Listing or len(list(islice(numbered_files, 2))) == 2


def _configure_listings(listings: list[Listing], options: LayoutOptions) -> list[Listing]:
    """Pass `options` to the layout of each of `listings`, keeping their order."""
    layouts = dict.fromkeys(type(listing) for listing in listings)
    for name in ("topic", "sweeps"):
        value = getattr(options, name)
        if value is not None and not any(name in layout.option_names for layout in layouts):
            raise ValueError(
                f"{options.root}: got {name}={value!r}, which its layout does not use; omit {name}"
            )
    configured = {
        layout: iter(layout.configure([item for item in listings if type(item) is layout], options))
        for layout in layouts
    }
    return [next(configured[type(listing)]) for listing in listings]


def _report_empty_listings(listings: list[Listing]) -> None:
    """Warn of `listings` that give no frames for a stated reason; raise if none gives any."""
    if not (reasons := [listing.empty_reason for listing in listings if listing.empty_reason]):
        return
    message = reasons[0] + (f" (and {len(reasons) - 1} more without frames)" if reasons[1:] else "")
    if not any(listing.files for listing in listings):
        raise ValueError(message)
    warnings.warn(f"skipping {message}", stacklevel=3)


def _attach_proposals(listings: list[Listing], directory: Path) -> list[Listing]:
    """Point `listings` at `directory`, or at a subdirectory each, since their stems collide."""
    if not directory.is_dir():
        raise NotADirectoryError(
            f"proposals must be a directory of KITTI result files, got {directory}"
        )
    non_empty = [listing for listing in listings if listing.files]
    if len(non_empty) == 1 and not (directory / non_empty[0].name).is_dir():
        return [replace(non_empty[0], proposals=directory)]
    return [replace(listing, proposals=directory / listing.name) for listing in listings]


def _check_unique_names(listings: list[Listing]) -> None:
    """Reject `listings` with equal names, which arise because ids omit `sequences` and such."""
    directories: dict[tuple[str, bool], Path] = {}
    for listing in listings:
        other = directories.setdefault((listing.name, type(listing) is Listing), listing.directory)
        if other != listing.directory:
            raise ValueError(
                f"{other} and {listing.directory} would give their frames the same ids; "
                "rename one, or open them one at a time"
            )
