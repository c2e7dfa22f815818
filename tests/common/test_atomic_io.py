import os
import time

import pytest

from dal3d.common.atomic_io import (
    create_directory_atomically,
    remove_directory_atomically,
    write_atomically,
)
from tests.kills import KILLED, Fork


def write_text(path, text="new"):
    with write_atomically(path) as temporary:
        temporary.write_text(text)


def kill_before_rename(path):
    assert Fork(lambda: write_text(path), step=1).status() == KILLED


def test_write_removes_temporaries_of_killed_writers(tmp_path):
    (tmp_path / ".mine.tmp").touch()
    os.utime(tmp_path / ".mine.tmp", (0, 0))
    kill_before_rename(tmp_path / "a")
    assert len(list(tmp_path.iterdir())) == 2
    write_text(tmp_path / "b")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine.tmp", "b"]


def test_write_keeps_temporary_of_running_writer(tmp_path):
    with write_atomically(tmp_path / "a") as temporary:
        temporary.write_text("last")
        os.utime(temporary, (0, 0))
        assert Fork(lambda: write_text(tmp_path / "a")).status() == 0
    assert [path.read_text() for path in tmp_path.iterdir()] == ["last"]


def test_write_keeps_temporary_of_other_host_for_one_day(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "elsewhere")
        kill_before_rename(tmp_path / "a")
    (temporary,) = tmp_path.iterdir()
    for hours, is_kept in (23, True), (25, False):
        os.utime(temporary, (time.time() - 3600 * hours,) * 2)
        assert Fork(lambda: write_text(tmp_path / "a")).status() == 0
        assert temporary.exists() == is_kept


def test_create_directory_publishes_only_on_success(tmp_path):
    with pytest.raises(KeyError), create_directory_atomically(tmp_path / "a") as root:  # noqa: PT012
        root.mkdir()
        raise KeyError
    assert list(tmp_path.iterdir()) == []
    with create_directory_atomically(tmp_path / "a") as root:
        write_text(root / "file")
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "a", tmp_path / "a" / "file"]
    with pytest.raises(FileExistsError, match="is not empty"):
        create_directory_atomically(tmp_path / "a").__enter__()


@pytest.mark.parametrize("step", range(4))
def test_remove_directory_leaves_all_files_or_none_after_kill(step, tmp_path):
    paths = [tmp_path / "run" / name for name in "abc"]
    for path in paths:
        write_text(path)
    assert Fork(lambda: remove_directory_atomically(tmp_path / "run"), step).status() == KILLED
    assert [path.exists() for path in paths] == [step == 0] * 3
