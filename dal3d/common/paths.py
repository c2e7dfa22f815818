"""User-supplied paths, and the checks that all stored files share."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

type PathLike = str | os.PathLike[str]


def normalise_path(path: PathLike) -> Path:
    """Make `path` absolute, without `~` or `..`.

    Symbolic links are kept, because a link's own name, such as velodyne or 08, identifies a layout.
    """
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def join_to_parent(path: Path, relative_path: str) -> Path:
    """Return `relative_path`, such as "../poses.txt", from the directory that contains `path`.

    Results are cached, because building and hashing a Path costs several times more than its stat.
    """
    text = str(path)
    return _parse_normalised(text[: text.rfind(os.sep) + 1] + relative_path)


@functools.lru_cache(maxsize=1 << 15)
def _parse_normalised(text: str) -> Path:
    return Path(os.path.normpath(text))


def create_parent_directories(path: Path) -> Path:
    """Create the directory that contains `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def is_special_file(path: Path) -> bool:
    """Return whether `path` exists but is not a regular file, like /dev/null."""
    return path.exists() and not path.is_file()


def check_overwrite(path: PathLike, overwrite: bool) -> None:
    """Raise FileExistsError if `path` is a file and `overwrite` is false."""
    if not overwrite and Path(path).is_file():
        raise FileExistsError(f"{path} exists; choose another name, or pass overwrite=True")


def check_empty_directory(directory: PathLike) -> Path:
    """Return the resolved path of `directory`, which must be new or empty."""
    target = Path(directory).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{directory}: is not empty; choose a new or empty directory")
    return target


def check_format_version(name: object, version: int, max_version: int) -> None:
    """Reject the file `name` if a later release wrote it: `version` exceeds `max_version`."""
    if version > max_version:
        raise ValueError(
            f"{name} has format version {version}, and this dal3d reads up to {max_version}; "
            "upgrade dal3d"
        )


@contextmanager
def prefix_errors_with_path(path: object) -> Iterator[None]:
    """Prefix the message of any ValueError with `path`. The original is the new one's cause."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
