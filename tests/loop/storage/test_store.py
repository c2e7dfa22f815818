import sqlite3
from contextlib import closing

import pytest

from dal3d.loop import LockBusyError, Results, Store, make_study, run_study
from dal3d.loop.storage.schema import DATABASE_FILENAME, FORMAT_VERSION
from tests.loop.study_fixtures import make_study_tables, read_outcome, run_small_study


def test_parallel_jobs_match_single_process(images, tmp_path):
    tables = {"seeds": 2, "strategies": {"random": {}}, "stop": {"rounds": 1}}
    study = make_study(make_study_tables(images, **tables))
    run_study(study, tmp_path / "two", jobs=2, device="cpu", progress=False).close()
    single_process = run_small_study(images, tmp_path / "one", **tables)
    for key, outcome in read_outcome(tmp_path / "two").items():
        assert (outcome["picks"], outcome["stopped"]) == (single_process[key]["picks"], "rounds")


def test_newer_format_is_rejected_unmodified(tmp_path):
    Store(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / DATABASE_FILENAME)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    before = (tmp_path / DATABASE_FILENAME).read_bytes()
    for opener in (Store, Results):
        with pytest.raises(ValueError, match=f"version {FORMAT_VERSION + 1}, .* upgrade dal3d"):
            opener(tmp_path)
    assert (tmp_path / DATABASE_FILENAME).read_bytes() == before


def test_foreign_directory_is_rejected(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"holds 'thesis\.txt'"):
        Store(tmp_path)
    with pytest.raises(FileNotFoundError, match="holds no dal3d results"):
        Results(tmp_path)
    (tmp_path / DATABASE_FILENAME).write_text(
        "This is no database, though long enough for one. " * 9
    )
    with pytest.raises(OSError, match="not a database"):
        Store(tmp_path)


def test_transaction_rolls_back_on_interrupt(tmp_path):
    def fail():
        with store.transaction():
            store.set_note("kept", 2)
            raise KeyboardInterrupt

    with Store(tmp_path) as store:
        store.set_note("kept", 1)
        with pytest.raises(KeyboardInterrupt):
            fail()
        assert store.get_note("kept") == 1


def test_lock_excludes_other_stores(tmp_path):
    with Store(tmp_path) as one, Store(tmp_path) as other:
        with one.lock("a"), pytest.raises(LockBusyError), other.lock("a", wait=False):
            pass
        with other.lock("a", wait=False):
            pass
