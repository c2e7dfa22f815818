import pickle
from operator import attrgetter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dal3d.data import open_dataset
from dal3d.data.layouts.listing import sort_naturally
from tests.data.data_fixtures import make_scan, write_file

IDS = ["top.bin", "day2/scan2.bin", "day2/scan10.bin", "day2/städte/1.bin", "day10/scan1.BIN"]


@pytest.fixture
def tree(tmp_path):
    for count, name in enumerate(IDS, 1):
        write_file(tmp_path / "drives" / name, make_scan(count))
    return tmp_path / "drives"


def test_subdirectories_become_drives(tree):
    frames = open_dataset(str(tree))
    assert frames.ids == [frame.id for frame in frames] == IDS
    assert frames.drives == ["", "day2", "day2", "day2/städte", "day10"]
    assert [len(frame.points) for frame in frames] == [1, 2, 3, 4, 5]
    assert frames.class_names == ()
    assert not frames[0].labelled
    assert attrgetter("time", "pose", "point_labels", "boxes")(frames[0]) == (None,) * 4


@given(st.lists(st.tuples(st.integers(0, 10**12), st.integers(0, 120)), unique=True), st.booleans())
def test_sort_naturally_orders_numbers(pairs, padded):
    name = "a{:013}_{:03}.bin" if padded else "a{}_{}.bin"
    names = [name.format(*pair) for pair in pairs]
    assert sort_naturally(names) == [name.format(*pair) for pair in sorted(pairs)]


def test_open_skips_non_scan_files(tree):
    for name in ("._top.bin", ".trash/1.bin", "__MACOSX/1.bin", "notes.txt", "gt_database/1.bin"):
        write_file(tree / name, b"x")
    assert open_dataset(tree).ids == IDS


def test_ids_stable_after_move(tree):
    moved = tree.rename(tree.with_name("elsewhere"))
    write_file(moved / "day1/scan1.bin", make_scan())
    write_file(moved / "top.npy", b"")
    frames = open_dataset(moved)
    assert len(set(frames.ids)) == len(IDS) + 2
    assert [len(frames[name].points) for name in IDS] == [1, 2, 3, 4, 5]


def test_open_follows_symlinks_without_cycles(tree, tmp_path):
    write_file(tmp_path / "disk/1.bin", make_scan())
    (tree / "linked").symlink_to(tmp_path / "disk")
    (tree / "day2/up").symlink_to(tree)
    assert open_dataset(tree).ids == [*IDS, "linked/1.bin"]


def test_velodyne_directory_keeps_sibling_drives(tree):
    write_file(tree / "velodyne/000000.bin", make_scan())
    assert open_dataset(tree).ids == ["000000", *IDS]


def test_dataset_loads_in_workers_after_chdir(tree, monkeypatch):
    monkeypatch.chdir(tree)
    frames = pickle.loads(pickle.dumps(open_dataset(".")))
    monkeypatch.chdir(tree.parent)
    assert pickle.loads(pickle.dumps(frames[1])) == frames[1]
    loader = torch.utils.data.DataLoader(
        frames, batch_size=None, num_workers=1, collate_fn=attrgetter("id", "points")
    )
    assert [(name, len(points)) for name, points in loader] == list(
        zip(IDS, range(1, 6), strict=True)
    )


def test_open_reads_lazily(tree):
    write_file(tree / "top.bin", b"bad")
    frame = open_dataset(tree)[0]
    with pytest.raises(ValueError, match=r"top\.bin"):
        _ = frame.points


def test_open_rejects_invalid_arguments(tree):
    with pytest.raises(FileNotFoundError, match="absent"):
        open_dataset(tree / "absent")
    with pytest.raises(NotADirectoryError, match="got a file"):
        open_dataset(tree / "top.bin")
    with pytest.raises(ValueError, match="found no scans"):
        open_dataset(write_file(tree / "empty/notes.txt", "").parent)
    with pytest.raises(ValueError, match="no published splits"):
        open_dataset(tree, split="train")
