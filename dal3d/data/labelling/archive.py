"""Listing and extraction of the files in a return: a directory, a zip or a single file."""

import itertools
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dal3d.common.atomic_io import create_temporary_path
from dal3d.common.paths import create_parent_directories
from dal3d.data.label_files.cvat_kitti_raw import FRAME_LIST_FILE, TRACKLET_FILE
from dal3d.data.labelling.validation import replace_error_message
from dal3d.data.layouts import SYSTEM_DIRECTORIES
from dal3d.data.layouts.listing import DirectoryEntries

MAX_FILES = 1_000_000
# What zipfile raises for a corrupt or encrypted archive.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError)


@dataclass(frozen=True)
class ReturnedFile:
    """One file of a return.

    path: its path in messages; a zip member is appended to the zip's path.
    directories: the names of the directories from the return's root down to the file.
    member: its zip entry, or None for a file on disk.
    """

    path: Path
    directories: tuple[str, ...]
    member: zipfile.ZipInfo | None = None

    @property
    def size(self) -> int:
        if self.member:
            return self.member.file_size
        if not self.path.is_file():
            raise ValueError(f"{self.path}: expected a file, got a broken link or a device")
        return self.path.stat().st_size


def list_files(path: Path) -> list[ReturnedFile]:
    """List the files of the return at `path` in a stable order, except hidden and system files."""
    if path.is_dir():
        iterator = _walk_directory(path)
    elif not path.exists():
        raise FileNotFoundError(f"{path}: does not exist; expected a directory or a zip")
    elif path.suffix.lower() == ".zip" or (path.is_file() and zipfile.is_zipfile(path)):
        iterator = _list_zip_members(path)
    else:
        paths = [path]
        if path.name == TRACKLET_FILE and path.with_name(FRAME_LIST_FILE).exists():
            paths.append(path.with_name(FRAME_LIST_FILE))
        return [ReturnedFile(file_path, (path.absolute().parent.name,)) for file_path in paths]
    if len(files := list(itertools.islice(iterator, MAX_FILES + 1))) > MAX_FILES:
        raise ValueError(f"{path}: has over {MAX_FILES:,} files; pass the path of the return alone")
    return files


@contextmanager
def extract_files(path: Path, files: list[ReturnedFile]) -> Iterator[dict[ReturnedFile, Path]]:
    """Yield a path on disk for each of `files`, extracting them if `path` is a zip.

    A ValueError in the block is rewritten to name the zip member, not its temporary copy.
    """
    if not any(file.member for file in files):
        yield {file: file.path.absolute() for file in files}
        return
    with create_temporary_path(Path(tempfile.gettempdir(), "return")) as temporary:
        temporary.mkdir(0o700)
        # One level down, so that a lookup in a file's parent directory stays inside `temporary`.
        root = temporary / "return"
        targets = {file: root / file.path.relative_to(path) for file in files}
        with _open_zip(path) as archive:
            for file, target in targets.items():
                if file.member:
                    _extract_member(archive, file.member, file.path, target)
        try:
            yield targets
        except ValueError as error:
            message = str(error).replace(os.fspath(root), os.fspath(path))
            raise replace_error_message(error, message) from error


def _walk_directory(root: Path) -> Iterator[ReturnedFile]:
    stack, visited = [DirectoryEntries.read(root, (root.resolve().name,))], {root.resolve()}
    while stack:
        entries = stack.pop()
        for name in sorted(entries.files):
            yield ReturnedFile(entries.path / name, entries.relative_parts)
        for name in sorted(set(entries.subdirectories) - SYSTEM_DIRECTORIES, reverse=True):
            if (resolved := (entries.path / name).resolve()) not in visited:
                visited.add(resolved)
                stack.append(
                    DirectoryEntries.read(entries.path / name, (*entries.relative_parts, name))
                )


def _list_zip_members(path: Path) -> Iterator[ReturnedFile]:
    with _open_zip(path) as archive:
        members = archive.infolist()
    for member in members:
        # The built-in archiver of Windows writes backslashes.
        member_name = member.filename.replace("\\", "/")
        parts = [part for part in member_name.split("/") if part not in ("", ".")]
        is_hidden = any(part[0] == "." or part in SYSTEM_DIRECTORIES for part in parts)
        if parts and not is_hidden and not member_name.endswith("/"):
            yield ReturnedFile(path.joinpath(*parts), ("", *parts[:-1]), member)


@contextmanager
def _open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _ZIP_ERRORS as error:
        raise ValueError(f"{path}: is truncated, corrupt or encrypted: {error}") from error


def _extract_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, display_path: Path, target: Path
) -> None:
    # Only for these methods does zipfile stop decompressing at the declared size.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(
            f"{display_path}: is not compressed with deflate; "
            "extract the zip and pass the directory"
        )
    if member.header_offset < 0:
        raise zipfile.BadZipFile(f"{member.filename[:200]!r} has a negative offset")
    with archive.open(member) as source, create_parent_directories(target).open("wb") as output:
        shutil.copyfileobj(source, output)
