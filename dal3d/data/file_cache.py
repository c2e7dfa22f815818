"""A cache of parsed files that is invalidated when a file changes."""

import functools
import time
from collections.abc import Callable
from pathlib import Path

# Entries in a cache of per-frame files: twice the number of KITTI's labelled frames.
FRAME_FILE_CACHE_SIZE = 1 << 14
_CLOCK_TICK_NS = 20_000_000  # Two writes within one tick produce equal timestamps.


def get_file_version(path: Path) -> tuple[int, ...] | None:
    """Return a key that changes with the content of `path`; None if it was just modified."""
    status = path.stat()
    if abs(time.time_ns() - status.st_mtime_ns) < _CLOCK_TICK_NS:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cache_by_file_version[T](read: Callable[..., T], max_entries: int = 256) -> Callable[..., T]:
    """Cache `read(*paths)` until one of the files changes, keeping `max_entries` results."""

    @functools.lru_cache(maxsize=max_entries)
    def read_version(paths: tuple[Path, ...], versions: object) -> T:
        return read(*paths)

    @functools.wraps(read)
    def read_current(*paths: Path) -> T:
        versions = tuple(map(get_file_version, paths))
        return read(*paths) if None in versions else read_version(paths, versions)

    return read_current
