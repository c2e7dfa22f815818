"""Maximum input sizes, listed in docs/limits.md."""

from pathlib import Path

MAX_POINTS = 250_000_000
MAX_SCAN_BYTES = 8 << 30
MAX_HEADER_BYTES = 64 << 10
MAX_TEXT_BYTES = 256 << 20
MAX_FEATHER_BYTES = 1 << 30
MAX_TABLE_BYTES = 16 << 30  # A nuScenes table.
MAX_SWEEPS = 100
MAX_YAML_BYTES = 1 << 20
MAX_SEQUENCE_FRAMES = 1_000_000
MAX_TEXT_VALUE = 1e30  # Sums of such values stay finite in float32.
MAX_RECORD_BYTES = 1 << 30  # A message or a decompressed chunk of a recording.


def check_point_count(point_count: int, point_bytes: int = 0) -> None:
    """Reject too large a scan: `point_count` records of `point_bytes`. Call before allocating."""
    if point_count > MAX_POINTS or point_count * point_bytes > MAX_SCAN_BYTES:
        raise ValueError(
            f"a scan may have up to {MAX_POINTS:,} points in {MAX_SCAN_BYTES >> 30} GiB, got "
            f"{point_count:,} points; split it into tiles, unless its header is corrupt"
        )


def check_file_size(path: Path, max_bytes: int) -> None:
    """Raise ValueError if the file at `path` is larger than `max_bytes`."""
    if (size := path.stat().st_size) > max_bytes:
        raise ValueError(
            f"{path}: this file type may have up to {max_bytes >> 20:,} MiB, got {size:,} bytes; "
            "check the path, or split the file"
        )


def check_record_size(size: int) -> None:
    """Reject a message or chunk of `size` bytes that is too large. Call before allocating."""
    if size > MAX_RECORD_BYTES:
        raise ValueError(
            f"a message or chunk may have up to {MAX_RECORD_BYTES >> 30} GiB, got {size:,} bytes; "
            "rewrite the recording with smaller chunks, unless it is corrupt"
        )
