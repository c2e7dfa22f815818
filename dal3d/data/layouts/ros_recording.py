"""ROS 1 bags, ROS 2 bags and MCAP files. `dal3d.data.recordings` reads them."""

import warnings
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Self

from dal3d.data.frame import Frame
from dal3d.data.layouts.listing import (
    DirectoryEntries,
    LayoutOptions,
    Listing,
    escape_undecodable,
    sort_naturally,
)
from dal3d.data.recordings.frame import RecordingFrame, ScanMessage
from dal3d.data.recordings.recording import Recording
from dal3d.data.recordings.splits import get_recording_name, group_split_files, is_ros2_directory
from dal3d.data.recordings.storage import STORAGE_FORMATS, open_storage
from dal3d.data.recordings.storage.base import Topic
from dal3d.data.recordings.topics import NoLidarTopicError, TopicSelector


@dataclass(frozen=True, eq=False)
class RosRecording(Listing):
    """One file of a recording: `directory` is the file, and `files` are its message indices.

    An id contains the file's name, so that it stays the same when other parts are added or removed.
    """

    drive: str = ""
    topic: Topic | None = None
    recording_paths: tuple[Path, ...] = ()

    option_names = ("topic",)

    @classmethod
    def detect(cls, entries: DirectoryEntries) -> list[Self]:
        suffixes = tuple(STORAGE_FORMATS)
        names = {name for name in entries.files if name.lower().endswith(suffixes)}
        # `ros2 bag play` leaves a decompressed copy beside a compressed file.
        names -= {f"{name}.zstd" for name in names}
        return [
            cls(entries.path / name, "/".join((*entries.relative_parts, name)), [])
            for name in sort_naturally(names)
        ]

    @classmethod
    def is_exclusive(cls, entries: DirectoryEntries) -> bool:
        return False

    @classmethod
    def configure(cls, listings: list[Self], options: LayoutOptions) -> list[Self]:
        selector = TopicSelector(options.topic)
        by_path = {listing.directory: listing for listing in listings}
        return [
            listing
            for _, paths in groupby(by_path, lambda path: path.parent)
            for parts in group_split_files(list(paths))
            for listing in cls._list_messages([by_path[path] for path in parts], selector)
        ]

    @classmethod
    def _list_messages(cls, parts: list[Self], selector: TopicSelector) -> list[Self]:
        """Fill in the listings of the `parts` of one recording."""
        paths = tuple(part.directory for part in parts)
        try:
            topic = selector.select_topic(Recording(*paths))
        except NoLidarTopicError as error:
            return [replace(parts[0], empty_reason=str(error)), *parts[1:]]
        drive = parts[0].name
        if is_ros2_directory(paths[0].parent):
            drive = drive.rpartition("/")[0] or escape_undecodable(get_recording_name(paths[0]))
        listings = []
        for part in parts:
            storage = open_storage(part.directory)
            files = [f"{index:06}" for index in range(storage.message_counts.get(topic, 0))]
            if storage.is_truncated:
                warnings.warn(
                    f"{part.directory} is truncated; using its {len(files)} complete point clouds",
                    stacklevel=1,
                )
            listings.append(
                replace(part, files=files, drive=drive, topic=topic, recording_paths=paths)
            )
        return listings

    def get_drive(self, file: str) -> str:
        return self.drive

    def make_frame(self, file: str, columns: int | None) -> Frame:
        assert self.topic is not None
        return RecordingFrame(
            self.get_id(file),
            self.drive,
            self.directory,
            proposals=self.proposals,
            message=ScanMessage(self.directory, self.topic, int(file)),
            recording_paths=self.recording_paths,
        )
