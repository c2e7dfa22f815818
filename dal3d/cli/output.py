"""Output: results go to stdout or a file, messages to stderr. Under torchrun only rank 0 writes."""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from dal3d.common.distributed import get_rank_and_world_size
from dal3d.common.paths import is_special_file


def is_rank_zero() -> bool:
    return get_rank_and_world_size()[0] == 0


def log_message(text: str) -> None:
    if is_rank_zero():
        print(text, file=sys.stderr)


def format_truncated_list(names: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `names`, and append how many were omitted."""
    omitted_count = len(names) - max_count
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(names[:max_count]) + suffix


def print_table(rows: Sequence[Sequence[str]], align: str = ">", left_columns: int = 1) -> None:
    """Print `rows`, with the first `left_columns` aligned left and the rest by `align`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            f"{cell:{'<' if index < left_columns else align}{widths[index]}}"
            for index, cell in enumerate(row)
        ]
        print("  ".join(cells).rstrip())


def print_json(value: object) -> None:
    """Print `value` as JSON, with null for NaN and infinity."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def validate_output_path(path: Path, overwrite: bool) -> None:
    """Raise if `path` is not writable, or exists without `overwrite`. Call before long work."""
    if not is_rank_zero():
        return
    if path.is_dir():
        raise IsADirectoryError(f"--out must name a file, but {path} is a directory")
    if path.is_file() and not overwrite:
        raise FileExistsError(f"{path} exists; choose another name with --out, or pass --overwrite")
    if is_special_file(path):
        return
    ancestor = next(directory for directory in path.absolute().parents if directory.exists())
    try:
        tempfile.TemporaryFile(dir=ancestor).close()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def find_unused_path(path: Path, overwrite: bool) -> Path:
    """Return `path`, or a numbered sibling if it was created since `validate_output_path`."""
    candidate, number = path, 1
    while candidate.is_file() and not overwrite:
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
    if candidate != path:
        log_message(f"{path} was created during the run, and is not overwritten.")
    return candidate
