"""Populate a simulation's output directory without changing or removing any existing file."""

import errno
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dal3d.common.atomic_io import create_temporary_path, remove_stale_temporaries

SIMULATION_FILENAME = "simulation.json"
_STAGING_NAME = "simulating"
_COMMIT_TIMEOUT_SECONDS, _POLL_SECONDS = 10.0, 0.02


def populate_directory(
    root: Path, settings: dict[str, Any], byte_count: int, write: Callable[[Path], None]
) -> None:
    """Call `write` to create about `byte_count` bytes in a staging directory inside `root`.

    Its entries then move into `root`. Nothing changes if `root` already contains the simulation
    with `settings`, or receives it from a concurrent process.
    """
    if root.is_file():
        raise NotADirectoryError(f"{root}: expected a new or empty directory, got a file")
    root.mkdir(parents=True, exist_ok=True)
    remove_stale_temporaries(root)
    if _contains_simulation(root, settings):
        return
    try:
        _require_empty(root)
        _require_free_space(root, byte_count)
        # Inside `root`, which may be a mount point or the working directory.
        with create_temporary_path(root / _STAGING_NAME) as staging:
            staging.mkdir()
            write(staging)
            _commit_staged_entries(staging, settings)
    except OSError:
        _wait_for_commits(root)
        if not _contains_simulation(root, settings):
            raise


def _contains_simulation(root: Path, settings: dict[str, Any]) -> bool:
    """Return whether `root` contains a complete simulation with `settings`."""
    try:
        return bool(json.loads((root / SIMULATION_FILENAME).read_bytes()) == settings)
    except (FileNotFoundError, ValueError):
        return False


def _commit_staged_entries(staging: Path, settings: dict[str, Any]) -> None:
    """Move the entries of `staging` to its parent, and the file of `settings` last.

    Of two concurrent runs, the slower fails at the first entry, because a rename cannot replace a
    non-empty directory.
    """
    entries = sorted(staging.iterdir())
    (staging / SIMULATION_FILENAME).write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
    _require_empty(staging.parent)
    for entry in (*entries, staging / SIMULATION_FILENAME):
        entry.rename(staging.with_name(entry.name))


def _wait_for_commits(root: Path) -> None:
    """Wait until no staging directory in `root` has a settings file, which marks a commit."""
    deadline = time.monotonic() + _COMMIT_TIMEOUT_SECONDS
    while (
        any(root.glob(f".{_STAGING_NAME}.*/{SIMULATION_FILENAME}")) and time.monotonic() < deadline
    ):
        time.sleep(_POLL_SECONDS)


def _require_free_space(root: Path, byte_count: int) -> None:
    if byte_count > (free_bytes := shutil.disk_usage(root).free):
        raise OSError(
            errno.ENOSPC,
            f"{root}: the scans need {byte_count / 1e9:,.1f} GB, "
            f"but {free_bytes / 1e9:,.1f} GB is free; lower drives, frames or width",
        )


def _require_empty(root: Path) -> None:
    # Readers skip the staging directories of other runs, since they are hidden.
    names = sorted(
        entry.name for entry in root.iterdir() if not entry.name.startswith(f".{_STAGING_NAME}")
    )
    if names:
        description = (
            f"another simulation (see its {SIMULATION_FILENAME})"
            if SIMULATION_FILENAME in names
            else repr(names[0])
        )
        raise FileExistsError(
            f"{root}: already holds {description}; choose a new or empty directory"
        )
