from pathlib import Path

import pytest

from dal3d.common.paths import check_format_version, check_overwrite, join_to_parent, normalise_path


def test_normalise_path_keeps_symlinks(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "08").symlink_to(tmp_path.parent)
    assert normalise_path("~/a/../08") == normalise_path("08/.") == tmp_path / "08"


@pytest.mark.parametrize(
    ("path", "relative_path", "expected"),
    [("/08/velodyne/0.bin", "../poses.txt", "/08/poses.txt"), ("/a", "b", "/b"), ("a", ".", ".")],
)
def test_join_to_parent_starts_at_directory(path, relative_path, expected):
    assert join_to_parent(Path(path), relative_path) == Path(expected)


def test_format_version_rejects_newer():
    check_format_version("a", 2, 2)
    with pytest.raises(ValueError, match="a has format version 3, and this dal3d reads up to 2"):
        check_format_version("a", 3, 2)


def test_check_overwrite_rejects_existing_file(tmp_path):
    check_overwrite(path := tmp_path / "a", overwrite=False)
    path.touch()
    check_overwrite(path, overwrite=True)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        check_overwrite(path, overwrite=False)
