import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from dal3d.data import Boxes
from dal3d.learners import make_learner, train
from dal3d.loop.campaign import AnnotationCost
from tests.data.data_fixtures import write_file
from tests.data.labelling.batch_fixtures import (
    BOXES,
    CLASSES,
    NO_BOXES,
    assert_boxes_close,
    get_label_path,
    write_box_labels,
)
from tests.learners.scenes import SENSOR
from tests.loop.campaign.campaign_fixtures import (
    annotate_batch,
    get_file_stem,
    read_files,
    read_manifest,
    start_campaign,
)

MOVED = Boxes(BOXES.values + 0.5, CLASSES)


@pytest.fixture
def pending_batch(data, request):
    """A box campaign with three frames exported to `out`, their ids, and their file stems."""
    learner = make_learner("bev_detector", sensor=SENSOR, steps=1, batch_size=1, resolution=1.6)
    tool = getattr(request, "param", "kitti")
    with start_campaign(
        "c", data, tool=tool, learner=learner, classes=CLASSES, test_frames=0
    ) as campaign:
        ids = campaign.next_batch(3, "out").ids
        yield campaign, ids, [get_file_stem(row) for row in read_manifest("out")]


def test_empty_labels_differ_from_missing_file(pending_batch):
    campaign, ids, names = pending_batch
    write_box_labels(Path("out"), "kitti", names[0], NO_BOXES)
    result = campaign.import_labels("out")
    assert result.labelled == result.empty == [ids[0]]
    assert [campaign.get_states()[name] for name in ids] == ["labelled", "sent", "sent"]
    assert len(campaign.labelled()[0].boxes) == 0
    assert campaign.next_batch(1).number == 2  # With no box to train on, no model picks.


@pytest.mark.parametrize("pending_batch", ["cvat"], indirect=True)
def test_untouched_frames_require_confirmation(pending_batch, run):
    campaign, ids, names = pending_batch
    assert campaign.import_labels("out").untouched == list(ids)
    write_file(Path("checked.txt"), f"\ufeff {names[0]}.pcd \r\n")
    assert "1 as empty" in run("campaign", "import", "c", "out", "--accept-frames=checked.txt").out
    campaign.release([ids[1]])
    result = campaign.import_labels("out", accept_untouched=True)
    assert (result.unchanged, result.untouched, result.labelled) == tuple([name] for name in ids)


def test_accepted_prelabels_never_replace_annotations(campaign, truth):
    model = train(campaign.config.to_loop_config().learner, truth[:2], progress=False)
    batch = campaign.next_batch(2, "out", models=[model])
    shutil.copytree("out", "back")
    annotate_batch("back", "semantic-kitti", truth, slice(1))
    assert campaign.import_labels("back").untouched == [batch.ids[1]]
    result = campaign.import_labels("out", accept_untouched=True)
    assert (result.untouched, result.labelled) == tuple([name] for name in batch.ids)
    annotated, predicted = campaign.labelled(batch.ids)
    assert annotated.point_labels.equal(truth[annotated.id].point_labels)
    assert predicted.point_labels.equal(model.predict(truth[predicted.id]))
    assert campaign.get_rounds() == []


def test_correction_keeps_history_and_ignores_stale_import(pending_batch, run):
    campaign, ids, names = pending_batch
    write_box_labels(Path("out"), "kitti", names[0], BOXES)
    shutil.copytree("out", "old")
    campaign.import_labels("out")
    assert campaign.train().boxes == 2
    assert campaign.train() is None
    write_box_labels(Path("out"), "kitti", names[0], Boxes(BOXES.values + 0.004, CLASSES))
    assert campaign.import_labels("out").unchanged == [ids[0]]
    write_box_labels(Path("out"), "kitti", names[0], MOVED.take(slice(1)))
    assert campaign.import_labels("out").corrected == [ids[0]]
    assert campaign.status().behind
    assert campaign.train().boxes == 1
    assert campaign.import_labels("old").earlier == [ids[0]]
    first, second = campaign.versions(ids[0])
    assert_boxes_close(first.boxes, BOXES)
    assert_boxes_close(second.boxes, MOVED.take(slice(1)))
    assert run("campaign", "status", "c", "--frame", ids[0]).out.count(".npz") == 2
    assert campaign.import_labels("old", earlier=True).corrected == [ids[0]]
    assert campaign.status().costs["training"] == AnnotationCost(1, 2)


@pytest.mark.parametrize("fault", ["unknown class", "unknown frame", "line 1"])
def test_invalid_import_changes_no_file(pending_batch, fault, refused):
    _, _, names = pending_batch
    write_box_labels(Path("out"), "kitti", names[0], BOXES)
    bad = write_box_labels(Path("out"), "kitti", names[2], replace(BOXES, names=("Car", "Bus")))
    if fault == "unknown frame":
        bad = bad.rename(get_label_path(Path("out"), "kitti", "000001"))
    elif fault == "line 1":
        bad.write_text("Car 0 0")
    before = read_files("c")
    message = refused("campaign", "import", "c", "out")
    assert bad.name in message
    assert fault in message
    assert read_files("c") == before


def test_rename_maps_unknown_class(pending_batch, run):
    campaign, _, names = pending_batch
    write_box_labels(Path("out"), "kitti", names[0], replace(BOXES, names=("Van", "TRAFFIC cone")))
    run("campaign", "import", "c", "out", "--rename", "van = Car")
    assert_boxes_close(campaign.labelled()[0].boxes, BOXES)


def test_import_rejects_other_campaign_labels(campaign, data, truth):
    campaign.next_batch(2)
    with start_campaign("other", data, test_drives=["04"]) as other:
        annotate_batch(other.next_batch(2, "out").folder, "semantic-kitti", truth)
    with pytest.raises(ValueError, match="unknown frame"):
        campaign.import_labels("out")


def test_late_labels_apply_to_released_but_not_rejected_frames(pending_batch, run):
    campaign, ids, names = pending_batch
    run("campaign", "reject", "c", f"out/velodyne/{names[0]}.bin")
    assert "Released 2 frames" in run("campaign", "release", "c", "--batch=1").out
    for name in names[:2]:
        write_box_labels(Path("out"), "kitti", name, BOXES)
    result = campaign.import_labels("out")
    assert (result.rejected, result.labelled) == ([ids[0]], [ids[1]])
    assert campaign.release(ids) == [ids[0]]
    assert [campaign.get_states()[name] for name in ids] == ["pool", "labelled", "pool"]


def test_restore_recovers_rejected_labels(pending_batch, run):
    campaign, ids, names = pending_batch
    for boxes in BOXES, MOVED:
        write_box_labels(Path("out"), "kitti", names[0], boxes)
        campaign.import_labels("out")
    shutil.rmtree("out")
    campaign.reject(ids[:2])
    assert "1 had labels" in run("campaign", "release", "c", *ids[:2]).err
    assert "of 1 frame." in run("campaign", "restore", "c", *ids).out
    assert [campaign.get_states()[name] for name in ids] == ["labelled", "pool", "sent"]
    assert_boxes_close(campaign.labelled()[0].boxes, MOVED)
    assert campaign.restore(ids) == []


def test_occlusion_or_dont_care_change_is_correction(pending_batch):
    campaign, ids, names = pending_batch
    for name in names[:2]:
        file = write_box_labels(Path("out"), "kitti", name, BOXES)
    campaign.import_labels("out")
    file.write_text(file.read_text().replace("Car 0.00 0", "Car 0.00 2"))
    assert campaign.import_labels("out").corrected == [ids[1]]
    file.write_text(f"{file.read_text()}\nDontCare -1 -1 -10 1 2 3 4 -1 -1 -1 0 0 0 -10")
    assert campaign.import_labels("out").corrected == [ids[1]]
    first, second = (frame.boxes for frame in campaign.labelled(ids[:2]))
    assert (first.occlusion.tolist(), first.dont_care.tolist()) == ([0, 0], [])
    assert (second.occlusion.tolist(), second.dont_care.tolist()) == ([2, 0], [[1, 2, 3, 4]])


@pytest.mark.parametrize(
    ("pending_batch", "suffix"),
    [("kitti", ".csv"), ("cvat", ".pcd.json.txt")],
    indirect=["pending_batch"],
)
def test_import_rejects_wrong_label_suffix(pending_batch, suffix, refused):
    campaign, _, names = pending_batch
    file = write_box_labels(Path("out"), campaign.config.tool, names[0], BOXES)
    shutil.copyfile(file, f"{file}~")
    assert len(campaign.import_labels("out").labelled) == 1
    shutil.copyfile(file, file.with_name(names[0] + suffix))
    assert f"plain text named {file.name}" in refused("campaign", "import", "c", "out")


def test_replaced_scan_is_rejected(pending_batch, truth, refused):
    campaign, ids, names = pending_batch
    write_box_labels(Path("out"), "kitti", names[0], BOXES)
    campaign.import_labels("out")
    shutil.copyfile(truth[ids[1]].path, truth[ids[0]].path)  # As when a drive is renumbered.
    assert "not the scan that was labelled" in refused("campaign", "train", "c")
    assert "not the scan that was labelled" in refused("campaign", "export", "c", "set")
