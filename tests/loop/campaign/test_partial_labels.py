"""Returns of point labels merge, and only a person's work counts."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from dal3d.data import Frame, LabelOrigin, Region, open_dataset
from dal3d.loop import DataConfig, Scorer
from tests.data.data_fixtures import write_file
from tests.loop.campaign.campaign_fixtures import start_campaign

CLASSES = "ignored", "car", "road", "building"
FRAME_ID = "a.bin"
# A label file is written as text, with a character for each point. "-" marks the surroundings.
RAW_IDS = {"0": 0, "c": 10, "r": 40, "b": 50, "-": 299}


class RoadScorer(Scorer):
    def score(self, frames, options):
        raise NotImplementedError

    def predict(self, frame: Frame):
        return torch.full([8], CLASSES.index("road"))


@pytest.fixture
def campaign():
    """One scan of 8 points, in 4 columns of 2."""
    points = np.array([[x + 0.5, 1, -1, 0.5] for x in range(8)], "<f4")
    write_file(Path("scans", FRAME_ID), points.tobytes())
    with start_campaign("c", "scans", learner="none", classes=CLASSES, test_frames=0) as campaign:
        yield campaign


def get_region_id(column):
    return Region(FRAME_ID, (column, 0), 2.0).id


def send(campaign, columns=None, prelabels=True):
    """Export `columns`, or the whole scan, with every point pre-labelled as road."""
    ids = [FRAME_ID] if columns is None else list(map(get_region_id, columns))
    return Path(campaign.next_batch(frames=ids, models=RoadScorer(), prelabels=prelabels).folder)


def get_label_path(directory):
    return directory / "labels" / f"{next(directory.glob('velodyne/*')).stem}.label"


def read_label_file(path):
    characters = {raw_id: character for character, raw_id in RAW_IDS.items()}
    return "".join(characters[raw_id] for raw_id in np.fromfile(path, "<u4").tolist())


def submit(campaign, directory, text, **options):
    """Import the label file `text`, and return the outcomes."""
    np.array([RAW_IDS[character] for character in text], "<u4").tofile(get_label_path(directory))
    summary = campaign.import_labels(directory, **options)
    return ", ".join(name for name, ids in vars(summary).items() if ids == [FRAME_ID])


def read_labels(campaign):
    return "".join("0crb."[label] for label in campaign.labelled()[0].point_labels.tolist())


@pytest.mark.parametrize(
    ("prelabels", "first", "second"),
    [
        (False, "ccc00000", "00000bbb"),
        (False, "cbbbb000", "0bbbbbcc"),  # The parts overlap.
        (True, "cccrrrrr", "rrrrrbbb"),
        (True, "ccc00000", "00000bbb"),  # The pre-labels were not loaded.
        (True, "cccrrrrr", "00000bbb"),
        (True, "rrrrr000", "00000rrr"),
    ],
)
def test_second_partial_return_keeps_first(campaign, prelabels, first, second):
    directory, expected = send(campaign, prelabels=prelabels), first[:5] + second[5:]
    assert submit(campaign, directory, first) == "labelled"
    assert submit(campaign, directory, second) == "corrected, merged"
    assert read_labels(campaign) == expected
    assert [submit(campaign, directory, text) for text in (first, second)] == ["unchanged"] * 2
    assert read_labels(campaign) == expected


def test_correction_changes_reverts_and_erases_labels(campaign):
    directory = send(campaign)
    submit(campaign, directory, "ccccccrr")
    assert submit(campaign, directory, "br0cccrr") == "corrected, reverted"
    assert read_labels(campaign) == "br0cccrr"
    assert submit(campaign, directory, "ccccccrr") == "earlier"
    assert submit(campaign, directory, "ccccccrr", earlier=True) == "corrected"
    assert read_labels(campaign) == "ccccccrr"
    assert submit(campaign, directory, "rrrrrrrr") == "untouched"
    assert submit(campaign, directory, "rrrrrrrr", accept=[FRAME_ID]) == "corrected"
    assert read_labels(campaign) == "rrrrrrrr"


def test_merge_restores_copy_that_was_taken_as_corrected(campaign):
    directory = send(campaign)
    submit(campaign, directory, "bbbbcrrr")
    assert submit(campaign, directory, "bbbbrrrc") == "corrected, reverted"
    assert submit(campaign, directory, "bbbbcrrr", merge=True) == "corrected"
    assert read_labels(campaign) == "bbbbcrrc"
    with pytest.raises(ValueError, match="merge cannot be combined"):
        campaign.import_labels(directory, merge=True, overwrite=True)


@pytest.mark.parametrize(
    "option", ["overwrite", "merge", "earlier", "accept_untouched", "version 1"]
)
def test_unopened_copy_never_replaces_labels(campaign, option):
    directory, options = send(campaign), {option: True}
    if option == "version 1":  # It stored only a digest of the pre-labels.
        campaign.store.set_note(f"sent {get_label_path(directory).stem}", "")
        options = {}
    submit(campaign, directory, "ccrrrrrr")
    assert submit(campaign, directory, "rrrrrrrr", **options) == "untouched"
    assert read_labels(campaign) == "ccrrrrrr"


@pytest.mark.parametrize("overwrite", [False, True])
def test_correction_keeps_labels_of_another_batch(campaign, overwrite):
    first, second = send(campaign, [0]), send(campaign, [1])
    submit(campaign, first, "ccb-----")
    submit(campaign, second, "--cr----")
    submit(campaign, first, "cc------", overwrite=overwrite)
    assert read_labels(campaign) == "cccr...."


def test_regions_and_changed_points_alone_count_as_work(campaign):
    directory = send(campaign, [0, 2])
    assert read_label_file(get_label_path(directory)) == "rr--rr--"
    assert campaign.import_labels(directory).untouched == [FRAME_ID]
    shutil.move("scans", "elsewhere")  # An import needs no scans.
    assert [submit(campaign, directory, "crb-rr0-") for _ in range(2)] == ["labelled", "unchanged"]
    shutil.move("elsewhere", "scans")
    assert read_labels(campaign) == "crb.rr.."
    status = campaign.status()
    cost = status.costs["training"]
    assert (cost.frames, cost.regions, cost.points) == (1, 2, 5)
    assert (status.counts["pool"], status.region_counts["labelled"]) == (1, 2)
    campaign.export("set")
    assert open_dataset("set")[0].point_labels.tolist() == [1, 2, 3, -1, 2, 2, -1, -1]
    assert submit(campaign, directory, "cr--rr0-") == "unchanged, merged"
    assert submit(campaign, directory, "cr--rr0-", overwrite=True) == "corrected"
    assert read_labels(campaign) == "cr..rr.."


def test_later_batch_of_same_scan_merges(campaign):
    first = send(campaign, [0])
    submit(campaign, first, "cc------")
    second = send(campaign, [3])
    assert submit(campaign, first, "cb------") == "corrected"
    assert submit(campaign, second, "------cr") == "labelled"
    assert read_labels(campaign) == "cb....cr"
    assert campaign.import_labels("c/batches").unchanged == [FRAME_ID]
    whole = send(campaign)
    assert read_label_file(get_label_path(whole)) == "cbrrrrcr"
    submit(campaign, first, "bb------")  # The whole scan was sent with the earlier label.
    assert submit(campaign, whole, "cbrcrrcr") == "labelled"
    assert read_labels(campaign) == "bbrcrrcr"
    assert campaign.status().costs["training"].points == 8
    assert len(campaign.versions(FRAME_ID)) == 5


def test_one_import_merges_two_batches(campaign):
    for column, text in (0, "cc------"), (1, "--bb----"):
        np.array([RAW_IDS[c] for c in text], "<u4").tofile(get_label_path(send(campaign, [column])))
    summary = campaign.import_labels("c/batches")
    assert (summary.labelled, summary.regions) == ([FRAME_ID], [*map(get_region_id, (0, 1))])
    assert read_labels(campaign) == "ccbb...."


def test_blank_region_stays_pending(campaign):
    directory = send(campaign, [0, 1, 2], prelabels=False)
    submit(campaign, directory, "c00000--")
    assert campaign.get_pending_ids() == {1: [*map(get_region_id, (1, 2))]}
    submit(campaign, directory, "00bb00--")
    assert read_labels(campaign) == "c0bb...."
    assert submit(campaign, directory, "00bb00--", accept_untouched=True) == "labelled"
    assert campaign.get_pending_ids() == {1: []}


def test_blank_scan_can_be_confirmed(campaign):
    directory = send(campaign, [0], prelabels=False)
    assert campaign.import_labels(directory).untouched == [FRAME_ID]
    assert campaign.import_labels(directory, accept_untouched=True).regions == [get_region_id(0)]


def test_sparse_blank_region_is_finished_with_its_scan():
    points = np.array([[x, 1, -1, 0.5] for x in [*np.linspace(0.1, 1.9, 10), 3, 5]], "<f4")
    write_file(Path("scans", FRAME_ID), points.tobytes())
    with start_campaign("c", "scans", learner="none", classes=CLASSES, test_frames=0) as campaign:
        directory = send(campaign, [0, 1], prelabels=False)
        submit(campaign, directory, "cccccccccc0-")
        assert campaign.get_pending_ids() == {1: []}
        submit(campaign, directory, "ccccccccccb-")
        assert read_labels(campaign) == "ccccccccccb."


def test_accepting_one_region_leaves_other_prelabels_out(campaign):
    campaign.import_labels(send(campaign, [0, 1]), accept=[get_region_id(1)])
    assert read_labels(campaign) == "..rr...."
    assert campaign.labelled()[0].annotation.count_points(LabelOrigin.PRELABEL) == 0


def test_rejected_region_loses_labels_until_restored(campaign):
    directory, region_ids = send(campaign, [0, 1]), [*map(get_region_id, (0, 1))]
    submit(campaign, directory, "ccbb---c")
    assert campaign.reject(region_ids[:1]) == region_ids[:1]
    assert submit(campaign, directory, "cbbr---c") == "corrected, reverted"
    assert read_labels(campaign) == "..br...c"
    campaign.release(region_ids[:1])
    submit(campaign, directory, "cbbr---c")
    assert read_labels(campaign) == "..br...c"
    assert campaign.restore(region_ids[:1]) == region_ids[:1]
    assert read_labels(campaign) == "ccbr...c"
    assert campaign.reject([FRAME_ID]) == [FRAME_ID, *region_ids]
    assert (submit(campaign, directory, "cbbr---c"), len(campaign.labelled())) == ("rejected", 0)
    assert campaign.restore([FRAME_ID]) == region_ids
    assert read_labels(campaign) == "ccbr...c"
    assert campaign.status().costs["training"].points == 5


@pytest.mark.parametrize("columns", [(2, 1, 0), (0, 1, 2)])
def test_cost_counts_labels_once_after_regions_are_rejected(campaign, columns):
    """The frame has one instance, and two labelled points outside its three regions."""
    path = get_label_path(directory := send(campaign, [0, 1, 2]))
    np.array([40] * 6 + [10 | 1 << 16] * 2, "<u4").tofile(path)
    campaign.import_labels(directory)
    for change in campaign.reject, campaign.restore:
        for column in columns:
            change([get_region_id(column)])
            cost = campaign.status().costs["training"]
            assert (cost.frames, cost.regions, cost.boxes, cost.points) == (1, 3, 1, 8)
    assert sum(status.points for status in campaign.get_training_labels().values()) == 8


def test_export_keeps_coverage_for_campaigns_and_studies(campaign):
    submit(campaign, send(campaign, [0, 1]), "c0bb---c")
    campaign.export("set")
    (frame,) = open_dataset("set")
    assert frame.point_labels.tolist() == [1, 0, 3, 3, -1, -1, -1, 1]
    with pytest.raises(ValueError, match="has a label for every point"):
        DataConfig(folder="set").open_frames(Path())

    options = {"learner": "none", "labels": True, "test_frames": 0}
    with start_campaign("second", "set", **options) as second:
        status = second.status()
        assert (status.counts["pool"], status.counts["labelled"]) == (1, 0)
        assert (status.costs["given"].regions, status.costs["given"].points) == (2, 5)
        assert second.add()[1].unchanged == [frame.id]
        assert read_labels(second) == "c0bb...c"
        second.reject([f"{frame.id}@2m:0:0"])
        assert read_labels(second) == "..bb...c"
        submit(second, Path(second.next_batch(1).folder), "ccbbrrrc")
        assert [cost.frames for cost in second.status().costs.values()] == [1, 0, 0]
        second.export("whole/more")
    shutil.copytree("set", "whole/part")
    with pytest.warns(UserWarning, match="skipping 1 of 2 labelled frames"):
        assert len(DataConfig(folder="whole").open_frames(Path())) == 1


def test_reject_refuses_region_of_whole_frame(campaign):
    submit(campaign, send(campaign), "ccrrrrrr")
    with pytest.raises(ValueError, match="was labelled whole"):
        campaign.reject([get_region_id(0)])


def test_regions_of_changed_scan_do_not_merge(campaign):
    points, directories = np.fromfile("scans/a.bin", "<f4"), []
    for name in "bcd":
        write_file(Path(f"scans/{name}.bin"), points.tobytes())
    campaign.add()
    for column in range(2):
        write_file(Path("scans/b.bin"), (points + column / 8).tobytes())
        batch = campaign.next_batch(frames=[f"b.bin@2m:{column}:0"])
        directories.append(Path(batch.folder))
    submit(campaign, directories[0], "cc------")
    with pytest.raises(ValueError, match="labels another scan"):
        submit(campaign, directories[1], "--cc----")
