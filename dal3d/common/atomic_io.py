"""Atomic writes: a file or directory appears complete or not at all, even after a kill."""

import functools
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dal3d.common.paths import (
    PathLike,
    check_empty_directory,
    create_parent_directories,
    is_special_file,
)

# A temporary name holds its host and process ids, since many cluster file systems have no locks.
_TEMPORARY_NAME = re.compile(r"\..*\.dal3d-([0-9a-f]{8})-([0-9]{1,7})-[0-9a-f]{8}\.tmp")
_STALE_SECONDS = 24 * 3600


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file that replaces `path` once it is complete and synced to disk."""
    path = create_parent_directories(Path(path))
    if is_special_file(path):  # A device such as /dev/stdout cannot be replaced.
        yield path
        return
    with create_temporary_path(path) as temporary:
        yield temporary
        sync_file(temporary)
        temporary.replace(path)


@contextmanager
def create_directory_atomically(directory: PathLike) -> Iterator[Path]:
    """Yield a path at which to build a directory; it becomes the new or empty `directory`."""
    target = check_empty_directory(directory)
    with create_temporary_path(create_parent_directories(target)) as temporary:
        temporary.mkdir()
        yield temporary / "content"
        publish_directory(temporary / "content", target)


def publish_directory(source: Path, target: Path) -> None:
    """Rename `source` to `target`. Raises OSError if `target` exists and is not empty."""
    source.rename(create_parent_directories(target))


def remove_directory_atomically(directory: Path) -> None:
    """Delete `directory` so that a kill leaves it either complete or gone."""
    with create_temporary_path(directory) as temporary:
        directory.rename(temporary)


def sync_file(path: Path) -> None:
    """Flush the content of `path` to disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def create_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused hidden path beside `path`, and remove whatever is there on exit."""
    temporary = make_temporary_path(path)
    try:
        yield temporary
    finally:
        _remove_path(temporary)


def make_temporary_path(path: Path) -> Path:
    """Return an unused hidden path beside `path`. A later process removes it once it is stale."""
    _remove_stale_temporaries_once(path.parent.absolute(), os.getpid())
    owner = f"{_compute_host_id()}-{os.getpid()}-{secrets.token_hex(4)}"
    return path.with_name(f".{path.name[:50]}.dal3d-{owner}.tmp")


def remove_stale_temporaries(directory: Path) -> None:
    """Remove the temporaries in `directory` of exited processes; another host's after a day."""
    for path in directory.glob(".*.tmp"):
        if owner := _TEMPORARY_NAME.fullmatch(path.name):
            with suppress(OSError):  # Already removed, or owned by another user.
                is_old = time.time() - path.stat().st_mtime > _STALE_SECONDS
                if _has_exited(int(owner[2])) if owner[1] == _compute_host_id() else is_old:
                    _remove_path(path)


@functools.lru_cache
def _remove_stale_temporaries_once(directory: Path, process_id: int) -> None:
    """Clean `directory` once for each `process_id`, as a large directory is slow to list."""
    remove_stale_temporaries(directory)


def _remove_path(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _compute_host_id() -> str:
    """Hash the host name with the PID namespace, which differs between a host's containers."""
    name = socket.gethostname()
    with suppress(OSError):
        name += str(Path("/proc/self/ns/pid").readlink())
    return f"{zlib.crc32(name.encode()):08x}"


def _has_exited(process_id: int) -> bool:
    try:
        os.kill(process_id, 0)  # Signal 0 only checks that the process exists.
    except ProcessLookupError:
        return True
    return False
