"""Container formats, selected by suffix. Each is a module and an entry in `STORAGE_FORMATS`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.recordings.storage.base import Storage
from dal3d.data.recordings.storage.chunked import ChunkedStorage
from dal3d.data.recordings.storage.compression import decompress_file
from dal3d.data.recordings.storage.mcap_file import McapParser
from dal3d.data.recordings.storage.ros1_bag import BagParser
from dal3d.data.recordings.storage.sqlite_file import SqliteStorage

_open_bag = partial(ChunkedStorage, BagParser)
_open_mcap = partial(ChunkedStorage, McapParser)

STORAGE_FORMATS: dict[str, Callable[[Path], Storage]] = {
    ".bag": _open_bag,
    ".bag.active": _open_bag,
    ".mcap": _open_mcap,
    ".mcap.zstd": lambda path: _open_mcap(decompress_file(path)),
    ".db3": SqliteStorage,
    ".db3.zstd": lambda path: SqliteStorage(decompress_file(path)),
}


def get_storage_suffix(name: str) -> str:
    """Return the key of `STORAGE_FORMATS` that the file name `name` ends in, or ""."""
    return next(filter(name.lower().endswith, STORAGE_FORMATS), "")


def _open_storage(path: Path) -> Storage:
    with prefix_errors_with_path(path):
        return STORAGE_FORMATS[get_storage_suffix(path.name)](path)


open_storage = cache_by_file_version(_open_storage)
