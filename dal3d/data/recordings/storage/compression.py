"""Bounded decompression, and the cache of decompressed chunks."""

import atexit
import bz2
import os
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path

import lz4.frame  # type: ignore[import-untyped]
import zstandard

from dal3d.common.atomic_io import make_temporary_path
from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.limits import check_record_size

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_CACHE_BYTES = 128 << 20
_MAX_FILE_RATIO = 1000  # Point clouds compress by a factor of 2 to 10.
_BLOCK_BYTES = 1 << 20


def decompress(data: bytes | memoryview, compression: str, size: int) -> bytes:
    """Decompress up to `size` bytes from `data`. Truncated `data` gives fewer."""
    check_record_size(size)
    try:
        match compression:
            case "zstd":
                decompressor = zstandard.ZstdDecompressor()
                return decompressor.stream_reader(data, read_across_frames=True).read(size)
            case "lz4":
                context = lz4.frame.create_decompression_context()
                return bytes(lz4.frame.decompress_chunk(context, data, max_length=size)[0])
            case "bz2":
                return bz2.BZ2Decompressor().decompress(data, size)
    except (zstandard.ZstdError, RuntimeError, OSError) as error:
        raise ValueError(f"its {compression} data is corrupt: {error}") from error
    raise ValueError(f"expected zstd, lz4 or bz2 compression, got {compression[:80]!r}")


def decompress_message(data: memoryview) -> memoryview:
    """Decompress `data`, a message of a ROS 2 bag in the compression mode `message`."""
    try:
        size = zstandard.frame_content_size(data)
    except zstandard.ZstdError as error:
        raise ValueError(f"its zstd data is corrupt: {error}") from error
    if size < 0:
        raise ValueError("expected a zstd frame that states its size")
    return memoryview(decompress(data, "zstd", size))


def _decompress_file(path: Path) -> Path:
    """Decompress the zstd file `path` to a temporary file, which lasts until the process exits."""
    directory = make_temporary_path(Path(tempfile.gettempdir(), "recording"))
    directory.mkdir(0o700)
    process_id = os.getpid()
    atexit.register(lambda: os.getpid() == process_id and shutil.rmtree(directory, True))
    target = directory / path.stem
    max_bytes = _MAX_FILE_RATIO * path.stat().st_size + _BLOCK_BYTES
    with zstandard.open(path, "rb") as source, target.open("wb") as output:
        try:
            while block := source.read(_BLOCK_BYTES):
                if output.tell() > max_bytes:
                    raise ValueError(f"a file may expand up to {_MAX_FILE_RATIO:,} times")
                output.write(block)
        except zstandard.ZstdError as error:
            raise ValueError(f"its zstd data is corrupt: {error}") from error
    return target


decompress_file = cache_by_file_version(_decompress_file, max_entries=1 << 20)


class ChunkCache:
    """The most recently used chunks, up to `max_bytes`. Threads wait for a chunk being loaded."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.clear()

    def clear(self) -> None:
        """Drop all chunks, and all locks, which a forked process may have inherited as held."""
        self._lock = threading.Lock()
        self._load_locks = weakref.WeakValueDictionary[Hashable, threading.Semaphore]()
        self._chunks = OrderedDict[Hashable, bytes]()
        self._size = 0

    def get_chunk(self, key: Hashable, load: Callable[[], bytes]) -> bytes:
        """Return the chunk `key`, calling `load` if it is not cached."""
        with self._lock:
            if key in self._chunks:
                self._chunks.move_to_end(key)
                return self._chunks[key]
            load_lock = self._load_locks.setdefault(key, threading.Semaphore())
        with load_lock:
            if (chunk := self._chunks.get(key)) is not None:
                return chunk
            chunk = load()
            with self._lock:
                self._chunks[key] = chunk
                self._size += len(chunk)
                while self._size > self.max_bytes and len(self._chunks) > 1:
                    self._size -= len(self._chunks.popitem(last=False)[1])
            return chunk


CHUNK_CACHE = ChunkCache(_CACHE_BYTES)
os.register_at_fork(after_in_child=CHUNK_CACHE.clear)
