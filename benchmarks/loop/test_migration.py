"""Opening a store of format version 1 for writing, which migrates it, beside a current one."""

import itertools
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from benchmarks.timing import Method
from dal3d.loop import Store
from dal3d.loop.storage.schema import DATABASE_FILENAME, MIGRATIONS


def write_version_1(directory, frame_count):
    """Write a store of `frame_count` frames, with a tenth of them labelled."""
    directory.mkdir()
    ids = [f"{index // 1000}/{index % 1000:06}" for index in range(frame_count)]
    with closing(sqlite3.connect(directory / DATABASE_FILENAME)) as database, database:
        database.executescript(";".join([*MIGRATIONS[0], "PRAGMA user_version = 1"]))
        database.executemany("INSERT INTO frames VALUES (?, '')", zip(ids))
        event = "INSERT INTO events VALUES (NULL, 1, ?, 'labelled', 9, '', 0)"
        database.executemany(event, zip(ids[::10]))
    return directory


@pytest.mark.parametrize("frame_count", [1000, 1_000_000])
def test_migrate_store(compare, tmp_path, frame_count):
    source = write_version_1(tmp_path / "source", frame_count)
    directories = (tmp_path / str(index) for index in itertools.count())

    def copy_source():
        directory = shutil.copytree(source, next(directories))
        os.sync()  # Or the migration's commit would flush the copy.
        return directory

    Store(current := copy_source()).close()
    methods = {
        "dal3d, version 1": Method(lambda directory: Store(directory).close(), setup=copy_source),
        "current version": lambda: Store(current).close(),
    }
    compare(f"opening a store of {frame_count:,} frames", methods)
