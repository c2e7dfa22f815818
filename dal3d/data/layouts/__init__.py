"""Data set layouts, detected from directory names. Each is a module and an entry in `LAYOUTS`."""

import os
from collections.abc import Iterator
from pathlib import Path

from dal3d.data.label_files.unsupported import is_label_directory
from dal3d.data.layouts.argoverse2 import Argoverse2
from dal3d.data.layouts.box_files import CvatSly, OpenPcdetCustom, SustechPointsScene
from dal3d.data.layouts.fashion_mnist import FashionMnist
from dal3d.data.layouts.kitti_object import KittiObject
from dal3d.data.layouts.kitti_raw import CvatKittiRaw, KittiRaw
from dal3d.data.layouts.kitti_tracking import KittiTracking
from dal3d.data.layouts.listing import DirectoryEntries, Listing, sort_naturally
from dal3d.data.layouts.nuscenes import NuScenes, NuScenesScans
from dal3d.data.layouts.rellis import Rellis, RellisVelodyne
from dal3d.data.layouts.ros_recording import RosRecording
from dal3d.data.layouts.semantic_kitti import SemanticKitti

# In order of precedence.
LAYOUTS: tuple[type[Listing], ...] = (
    KittiTracking,
    KittiObject,
    SemanticKitti,
    Rellis,
    RellisVelodyne,
    CvatKittiRaw,
    KittiRaw,
    NuScenes,
    NuScenesScans,
    Argoverse2,
    OpenPcdetCustom,
    SustechPointsScene,
    CvatSly,
    FashionMnist,
    RosRecording,
)

SYSTEM_DIRECTORIES = {
    "__MACOSX",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
    "@eaDir",
}


def find_listings(directory: Path) -> list[Listing]:
    """Return a listing for each directory of frames at or below `directory`, in natural order."""
    if not directory.is_dir():
        return list(
            RosRecording.detect(DirectoryEntries(directory.parent, (), [], [directory.name]))
        )
    for layout in LAYOUTS:
        # `directory` may be the scan directory itself, with labels and poses further up.
        scan_parts = layout.scan_directory
        for depth in range(1, len(scan_parts) + 1):
            if len(directory.parts) > depth and directory.match("/".join(scan_parts[:depth])):
                detected = layout.detect(DirectoryEntries.read(directory.parents[depth - 1]))
                if listings := [listing for listing in detected if listing.is_within(directory)]:
                    return list(listings)
    return _drop_label_directories(list(_walk_tree(directory, (), frozenset())))


def _drop_label_directories(listings: list[Listing]) -> list[Listing]:
    """Drop `listings` such as labels/N.npy, whose files are the labels of another one's scans."""
    if not any(is_label_directory(listing.directory.name) for listing in listings):
        return listings
    label_directories = {
        os.path.dirname(path)  # noqa: PTH120
        for listing in listings
        if not is_label_directory(listing.directory.name)
        for path in listing.unsupported_labels.values()
    }
    return [
        listing
        for listing in listings
        if not is_label_directory(listing.directory.name)
        or str(listing.directory) not in label_directories
    ]


def _walk_tree(
    directory: Path, parts: tuple[str, ...], ancestors: frozenset[Path]
) -> Iterator[Listing]:
    real_path = directory.resolve()
    if real_path in ancestors:  # a symlink cycle
        return
    entries = DirectoryEntries.read(directory, parts)
    for layout in LAYOUTS:
        if listings := layout.detect(entries):
            yield from listings
            if layout.is_exclusive(entries):
                return
            for name in layout.get_claimed_names(entries):
                entries.subdirectories.remove(name)
    yield from Listing.detect(entries)
    # KITTI's unlabelled `testing` follows its labelled `training`.
    for name in sorted(sort_naturally(entries.subdirectories), key=lambda name: name == "testing"):
        # OpenPCDet and MMDetection3D keep cropped objects in gt_database, as .bin files.
        if name not in SYSTEM_DIRECTORIES and "gt_database" not in name:
            yield from _walk_tree(directory / name, (*parts, name), ancestors | {real_path})
