"""The base classes of layouts. `Listing` itself serves directories of unlabelled scans."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

from dal3d.data.formats import FORMATS
from dal3d.data.frame import Frame
from dal3d.data.label_files.unsupported import UnsupportedLabelsFrame, find_unsupported_labels
from dal3d.data.layouts.filename_time import has_filename_times, parse_filename_time
from dal3d.data.text_files import read_lines

_NUMBER = re.compile(r"(\d+)")
_ZERO_DIGITS = str.maketrans("123456789", "0" * 9)
# Spreadsheets drop leading zeros, and lists made with ls keep suffixes.
_match_split_entry = re.compile(r"(?=.)0*+([\w.+-]*?)(\.(bin|npy|pcd|txt|png))?").fullmatch


@dataclass(frozen=True, kw_only=True)
class LayoutOptions:
    """The arguments of `open_dataset` that only some layouts use; None where not given.

    root: the opened directory or file.
    label_map: the file passed as `classes`.
    is_version_1: whether `classes` is `VERSION_1_LABEL_MAP`.
    """

    root: Path
    topic: str | None = None
    sweeps: int | None = None
    label_map: Path | None = None
    is_version_1: bool = False
    require_scans: bool = True


class TimestampedFrame(Frame):
    """A frame whose file name contains its time."""

    @property
    def time(self) -> float | None:
        return parse_filename_time(self.path.name)


@dataclass(frozen=True)
class DirectoryEntries:
    """The non-hidden entries of `path`; `relative_parts` is its path from the opened directory."""

    path: Path
    relative_parts: tuple[str, ...]
    subdirectories: list[str]
    files: list[str]

    @classmethod
    def read(cls, path: Path, parts: tuple[str, ...] = ()) -> Self:
        subdirectories: list[str] = []
        files: list[str] = []
        with os.scandir(path) as entries:
            for entry in entries:
                if (name := entry.name)[0] != ".":
                    (subdirectories if entry.is_dir() else files).append(name)
        return cls(path, parts, subdirectories, files)

    def list_scan_files(self) -> list[str]:
        suffixes = tuple(FORMATS)
        return sort_naturally(name for name in self.files if name.lower().endswith(suffixes))


@dataclass(frozen=True, eq=False)
class Listing:
    """The `files` in `directory`, whose ids start with `name`. A layout is a subclass."""

    directory: Path
    name: str
    files: list[str]
    proposals: Path | None = None
    # Why a listing has no files: an error if no listing has any, and otherwise a warning.
    empty_reason: str = field(default="", kw_only=True)

    frame_type: ClassVar[type[Frame]] = Frame
    class_names: ClassVar[tuple[str, ...]] = ()
    # Whether labels are indices into the class names, as point labels are; boxes store names.
    has_indexed_classes: ClassVar[bool] = False
    # The scan directory, relative to the directory that `detect` recognises.
    scan_directory: ClassVar[tuple[str, ...]] = ()
    # The name of the directory with a label file per scan, and the suffix of those files.
    label_location: ClassVar[tuple[str, str] | None] = None
    # The `LayoutOptions` that `configure` applies. An option that no listing applies is an error.
    option_names: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", escape_undecodable(self.name))

    @classmethod
    def detect(cls, entries: DirectoryEntries) -> list[Self]:
        """Return the listings in `entries`; empty if the directory has another layout."""
        scans = entries.list_scan_files()
        return [cls(entries.path, "/".join(entries.relative_parts), scans)] if scans else []

    @classmethod
    def is_exclusive(cls, entries: DirectoryEntries) -> bool:
        """Test whether all of `entries` belong to this data set, so that the search skips them."""
        return True

    @classmethod
    def get_claimed_names(cls, entries: DirectoryEntries) -> tuple[str, ...]:
        """Return the subdirectories that the search skips where the layout is not exclusive."""
        return cls.scan_directory[:1]

    @classmethod
    def configure(cls, listings: list[Self], options: LayoutOptions) -> list[Self]:
        """Apply `options` to all `listings` of this layout in a tree. Return one for each."""
        return listings

    def is_within(self, directory: Path) -> bool:
        """Test whether opening `directory`, a part of `scan_directory`, includes this listing."""
        return self.directory.is_relative_to(directory)

    def get_class_names(self) -> tuple[str, ...]:
        """Return the classes of the labels; override it where the data set's files name them."""
        return self.class_names

    @cached_property
    def box_names(self) -> tuple[str, ...]:
        """The classes of all frames' boxes, in alphabetical order. This reads every label file."""
        names: set[str] = set()
        for file in self.files:
            with suppress(ValueError):  # Raised again when that frame's labels are used.
                names.update(getattr(self.make_frame(file, None).boxes, "names", ()))
        return tuple(sorted(names))

    def get_key(self, file: str) -> str:
        """Return the last id component of `file`. The suffix distinguishes a.bin from a.ply."""
        return file

    def get_id(self, file: str) -> str:
        key = escape_undecodable(self.get_key(file))
        return f"{self.name}/{key}" if self.name else key

    def get_drive(self, file: str) -> str:
        return self.name

    def make_frame(self, file: str, columns: int | None) -> Frame:
        path = self.directory / file
        return self._frame_type(
            self.get_id(file), self.get_drive(file), path, columns, self.proposals
        )

    def load_frame(self, file: str, columns: int | None) -> Frame:
        """Return `make_frame`'s frame, with labels that raise if its label file is unsupported."""
        frame = self.make_frame(file, columns)
        if (path := self.unsupported_labels.get(file)) and not frame.labelled:
            return UnsupportedLabelsFrame.wrap(frame, label_path=path)
        return frame

    @cached_property
    def unsupported_labels(self) -> dict[str, str]:
        """For each file that has one, the path of a label file that the layout does not read."""
        return find_unsupported_labels(self.directory, self.files, self.label_location)

    @cached_property
    def _frame_type(self) -> type[Frame]:
        is_timestamped = self.frame_type is Frame and has_filename_times(self.files)
        return TimestampedFrame if is_timestamped else self.frame_type

    def get_split_files(self, name: str) -> list[str]:
        """Return the files in the data set's published split `name`."""
        raise ValueError(f"{self.directory} has no published splits; use subset() or omit split")


class NumberedListing(Listing):
    """A published layout, in which a scan and its labels share a stem."""

    @classmethod
    def from_directory(cls, directory: Path, parts: tuple[str, ...]) -> list[Self]:
        """List the scans in `directory`, skipping copies in a second format. `parts` prefix ids."""
        if not (files := DirectoryEntries.read(directory).list_scan_files()):
            return []
        if "/".join([*files, ""]).count(f"{Path(files[0]).suffix}/") < len(files):
            by_stem: dict[str, str] = {}
            for file in files:
                by_stem.setdefault(file.rpartition(".")[0], file)
            files = list(by_stem.values())
        return [cls(directory, "/".join(parts), files)]

    def get_key(self, file: str) -> str:
        return file.rpartition(".")[0]

    def filter_by_split_list(self, split_directory: Path, name: str) -> list[str]:
        """Return the files whose stems are in the list `name`.txt of `split_directory`."""
        if not (path := split_directory / f"{name}.txt").exists():
            available = ", ".join(sorted(file.stem for file in split_directory.glob("[!.]*.txt")))
            raise ValueError(
                f"split must name a list in {split_directory} ({available or 'none'}), got {name!r}"
            )
        listed_keys = set()
        for line, tokens in read_lines(path):
            if not (entry := _match_split_entry(text := " ".join(tokens))):
                raise ValueError(f"{path}, line {line}: expected a name like 000123, got {text!r}")
            listed_keys.add(entry[1])
        return [file for file in self.files if self.get_key(file).lstrip("0") in listed_keys]


def escape_undecodable(name: str) -> str:
    r"""Write each byte of the file name `name` that is not UTF-8 as \xNN, so that it is text."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort `names` with numbers by value, so that scan2 precedes scan10."""
    ordered = sorted(names)
    # Names that differ only in their digits, as zero-padded ones do, are in order already.
    if ordered:
        patterns = ("/".join(ordered) + "/").translate(_ZERO_DIGITS)
        if patterns != patterns[: len(ordered[0]) + 1] * len(ordered):
            ordered.sort(key=_make_natural_key)
    return ordered


def _make_natural_key(name: str) -> str:
    # A number sorts by its length, then by its digits.
    parts = _NUMBER.split(name.casefold())
    for index in range(1, len(parts), 2):
        digits = parts[index].lstrip("0")
        parts[index] = f"0{chr(len(digits))}{digits}"
    return "".join(parts)
