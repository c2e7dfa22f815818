"""Starting a campaign on partly labelled scans, or adding them: the hold-out and the columns."""

from pathlib import Path

import numpy as np
import pytest

from dal3d.data import LabelOrigin, Region, open_dataset
from dal3d.loop.splits import hold_out_drives
from tests.data.data_fixtures import write_file
from tests.loop.campaign.campaign_fixtures import start_campaign

OPTIONS = {"learner": "none", "labels": True, "test_frames": 0}


def write_partial_scan(root, drive, size=4.0, stray_count=0):
    """Label the column (0, 0) of `size`, and `stray_count` other points. Return the label count."""
    points = np.random.default_rng(int(drive)).uniform(-8, 8, (2000, 4)).astype("<f4")
    points[:, 2:] = -1, 0.5
    coverage = Region("", (0, 0), size).contains(points).numpy()
    coverage[np.flatnonzero(points[:, 0] < 0)[:stray_count]] = True
    points[np.flatnonzero(~coverage)[0]] = 0  # An invalid point, as an export writes it.
    sequence = Path(root, "sequences", drive)
    write_file(sequence / "velodyne/000000.bin", points.tobytes())
    write_file(sequence / "labels/000000.label", (40 * coverage).astype("<u4").tobytes())
    origins = (LabelOrigin.PERSON * coverage).astype("u1")
    write_file(sequence / "origins/000000.origin", origins.tobytes())
    return int(coverage.sum())


def count_labels(campaign):
    return sum(int((frame.point_labels >= 0).sum()) for frame in campaign.labelled())


@pytest.mark.parametrize(("size", "stray_count"), [(4.0, 0), (2.5, 5)])
def test_start_derives_column_size_from_coverage(size, stray_count):
    label_count = write_partial_scan("data", "00", size, stray_count)
    with start_campaign("c", "data", **OPTIONS) as campaign:
        assert list(campaign.get_training_labels()) == [Region("00/000000", (0, 0), size).id]
        assert count_labels(campaign) == label_count
        campaign.change(region_size=size)
        assert campaign.add()[1].unchanged == ["00/000000"]


def test_export_stores_column_size():
    label_count = write_partial_scan("data", "00", 3.3, 200)
    with start_campaign("first", "data", region_size=3.3, **OPTIONS) as campaign:
        campaign.export("export")
    with start_campaign("second", "export", **OPTIONS) as campaign:
        assert list(campaign.get_training_labels()) == ["00/000000@3.3m:0:0"]
        assert count_labels(campaign) == label_count
    Path("export/sequences/00/origins/region_size.txt").write_text("3,3")
    with pytest.raises(ValueError, match=r"region_size\.txt: expected a number"):
        start_campaign("third", "export", **OPTIONS)


def test_conflicting_region_size_raises_in_start_and_add():
    write_partial_scan("data", "00")
    write_partial_scan("large", "01", 8.0)
    message = "columns of 4 m, and no column of the campaign's region_size=8"
    with pytest.raises(ValueError, match=message):
        start_campaign("c", "data", region_size=8, **OPTIONS)
    with start_campaign("c", "large", region_size=8, **OPTIONS) as campaign:
        with pytest.raises(ValueError, match=message):
            campaign.add("data")
        assert list(campaign.get_states()) == ["01/000000"]


def test_partly_covered_columns_stay_in_pool_and_keep_labels():
    label_count = write_partial_scan("data", "00")
    with start_campaign("c", "data", region_size=3, **OPTIONS) as campaign:
        assert list(campaign.get_training_labels()) == ["00/000000@3m:0:0"]
        assert count_labels(campaign) == label_count
        assert campaign.next_batch(frames=["00/000000@3m:1:0"]).ids == ("00/000000@3m:1:0",)


def test_start_holds_out_drive_without_partial_labels():
    for drive in range(5):
        write_partial_scan("data", f"{drive:02}")
    Path("data/sequences/03/labels/000000.label").unlink()
    with start_campaign("c", "data", **OPTIONS | {"test_frames": 1}) as campaign:
        assert campaign.get_held_out() == {"03/000000": "test"}


@pytest.mark.parametrize("is_added", [False, True])
def test_partial_frame_is_test_frame_only_once_labelled_whole(is_added):
    write_partial_scan("data", "00")
    if not is_added:
        write_partial_scan("data", "01")
    options = OPTIONS | {"test_frames": 1, "test_drives": ["01"]} if not is_added else OPTIONS
    with start_campaign("c", "data", **options) as campaign:
        if is_added:
            write_partial_scan("data", "01")
            campaign.add(test_drives=["01"])
        assert campaign.get_test_versions() == {}
        assert campaign.export("partial") == {"train": 1, "unused": 1}
        directory = Path(campaign.next_batch(1, test_frames=1).folder)
        for path in directory.glob("velodyne/*"):
            write_file(directory / f"labels/{path.stem}.label", np.full(2000, 10, "<u4").tobytes())
        campaign.import_labels(directory)
        with pytest.raises(ValueError, match="was labelled whole"):
            campaign.reject(["01/000000@4m:0:0"])
        assert campaign.export("whole") == {"train": 1, "test": 1}
        assert not any(frame.partly_labelled for frame in open_dataset("whole"))


@pytest.mark.parametrize(
    ("drive_labels", "expected"),
    [
        # A character per frame: labelled (w)hole, (p)artly or not (-); (t)est or (u)nused.
        ("pp pp pp -- pp pp pp pp pp pp", ".. .. .. tt .. .. .. .. .. .."),
        ("pp -- ww pw pp pp", ".. .. tt .. .. .."),
        ("pppppppppppp ----------", "............ .......utt"),
        ("-----ppppp", "ttu......."),
        ("p--------p", ".........."),
    ],
)
def test_hold_out_drives_draws_partial_labels_last(drive_labels, expected):
    drives = {str(i): str(drive_labels[:i].count(" ")) for i in range(len(drive_labels))}
    drives = {i: drive for i, drive in drives.items() if drive_labels[int(i)] != " "}
    labelled_ids = {i for i in drives if drive_labels[int(i)] != "-"}
    partial_ids = {i for i in drives if drive_labels[int(i)] == "p"}
    held_out = hold_out_drives(drives, labelled_ids, (), 2, 0, partial_ids)
    parts = (
        held_out.get(str(i), ".")[0] if str(i) in drives else " " for i in range(len(expected))
    )
    assert "".join(parts) == expected


def test_hold_out_drives_limits_partial_frames():
    drives = {f"{drive}/{index}": str(drive) for drive in range(20) for index in range(5)}
    partial_ids = {
        f"{drive}/{index}" for drive in range(20) for index in range(1 + 4 * (drive < 5))
    }
    held_out = hold_out_drives(drives, partial_ids, (), 100, 0, partial_ids)
    assert 0 < len(partial_ids & held_out.keys()) <= 0.2 * len(partial_ids)
