import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from dal3d.learners import LEARNERS, Learner, Loss, Recipe, save_checkpoint, train
from dal3d.loop import LockBusyError, Store
from dal3d.loop.campaign import AnnotationCost, Campaign, CampaignView, compute_status
from dal3d.loop.splits import hold_out_drives
from tests.data.data_fixtures import write_file
from tests.learners.scenes import make_tiny_learner
from tests.loop.campaign.campaign_fixtures import (
    annotate_batch,
    get_file_stem,
    read_files,
    read_manifest,
    start_campaign,
)

TOOL = "semantic-kitti"
SENSOR = 'sensor={name="toy", beams=16, fov_up=3.0, fov_down=-25.0}'


def test_sent_frames_are_repicked_only_after_release(campaign):
    first, second = campaign.next_batch(10), campaign.next_batch(10)
    assert [row["use"] for row in read_manifest(first.folder)] == (["train"] * 4 + ["test"]) * 2
    assert len({*first.ids, *second.ids}) == 20
    with pytest.raises(ValueError, match="the pool is empty"):
        campaign.next_batch(1)
    campaign.reject(first.ids[:1])
    campaign.release(first.ids[1:3])
    assert set(campaign.next_batch(10).ids) == set(first.ids[1:3])
    assert [batch.waiting for batch in campaign.status().batches] == [7, 10, 2]


def test_rounds_share_held_out_test_set(campaign, truth):
    for _ in range(2):
        batch = campaign.next_batch(5)
        test_file = Path(
            batch.folder, "labels", f"{get_file_stem(read_manifest(batch.folder)[-1])}.label"
        )
        assert not test_file.exists()
        annotate_batch(batch.folder, TOOL, truth)
        campaign.import_labels(batch.folder)
    campaign.train()
    tests = list(campaign.get_test_versions())
    assert [name[:2] for name in tests] == ["04", "04"]
    status = campaign.status()
    for record in status.rounds:
        (model,) = campaign.store.models(record.models)
        assert record.metrics["accuracy"] == model.evaluate(truth.subset(tests))["accuracy"]
        assert not any(
            name[:2] == "04" for name in campaign.store.get_training_ids(campaign.run, record)
        )
    assert [record.frames for record in status.rounds] == [4, 8]
    assert (status.costs["training"], status.costs["test"]) == (
        AnnotationCost(8, 8),
        AnnotationCost(2, 2),
    )
    assert not status.behind
    campaign.reject(tests[:1])
    assert campaign.status().behind
    assert campaign.train() is None
    assert campaign.status().test_frames == 1


def test_test_frame_count_is_capped(data):
    with start_campaign("c", data, test_frames=1) as campaign:
        assert [campaign.next_batch(8).tests for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    ("sizes", "labels", "tests", "unused"),
    [
        ([10] * 10, 0, 20, 0),
        ([10] * 3, 0, 10, 0),
        ([1000] * 100, 0, 5000, 0),
        ([1000], 0, 200, 50),
        ([50, 50], 0, 10, 5),
        ([10] * 5, 10, 10, 0),
        ([4], 0, 0, 0),
    ],
)
def test_hold_out_drives_part_sizes(sizes, labels, tests, unused):
    drives = {f"{d}/{n}": str(d) for d, size in enumerate(sizes) for n in range(size)}
    labelled = set(list(drives)[:labels])
    held_out = hold_out_drives(drives, labelled, (), 100, 0)
    assert [list(held_out.values()).count(part) for part in ("test", "unused")] == [tests, unused]
    assert labelled.isdisjoint(held_out)  # The only drive with labels is kept for training.


def test_merged_class_checkpoint_picks_and_prelabels(campaign, truth, run, refused):
    merged = make_tiny_learner(classes={"ground": ("road", "parking"), "car": ("car",)})
    save_checkpoint(model := train(merged, truth[:2], progress=False), "merged.safetensors")
    run(
        "campaign",
        "next",
        campaign.directory,
        "--budget=1",
        "--model=merged.safetensors",
        "--out=out",
    )
    campaign.import_labels("out", accept_untouched=True)
    (frame,) = campaign.labelled()
    assert frame.point_labels.equal(torch.tensor([0, 9, 1])[model.predict(frame)])
    run("campaign", "start", "boxes", "data", "--tool=kitti", "--test-frames=0", "--set", SENSOR)
    message = refused("campaign", "next", "boxes", "--budget=1", "--model=merged.safetensors")
    assert "kitti labels boxes, which salsanext does not predict" in message


def test_box_budget_requires_model(campaign, truth):
    with pytest.raises(ValueError, match="requires a model"):
        campaign.next_batch(500, cost="boxes")
    annotate_batch(directory := campaign.next_batch(2).folder, TOOL, truth)
    campaign.import_labels(directory)
    assert len(campaign.next_batch(5, cost="boxes").ids) == 5  # Each frame has one car.


def test_corrupt_scan_is_reported_and_rejectable(campaign, truth, run, refused):
    campaign.reject(truth.ids[2:])
    write_file(truth[1].path, b"cut")
    message = refused("campaign", "next", campaign.directory, "--budget=2")
    assert f"{truth[1].path}" in message
    campaign.reject(truth.ids[1:2])
    annotate_batch(directory := campaign.next_batch(2).folder, TOOL, truth)
    assert campaign.import_labels(directory).labelled == truth.ids[:1]
    campaign.release(truth.ids[1:3])
    output = run("campaign", "next", campaign.directory, "--budget=2")
    assert "Could not score 1 frame, such as 00/000001" in output.err


def test_export_rejects_occupied_directories(campaign, data):
    write_file(Path("work/notes.txt"), "mine")
    with pytest.raises(FileExistsError):
        campaign.next_batch(2, "work")
    with pytest.raises(FileExistsError):
        start_campaign("work", data)
    with pytest.raises(FileExistsError):
        start_campaign(campaign.directory, data)
    with pytest.raises(ValueError, match="inside the data directory"):
        campaign.next_batch(2, data / "out")
    assert read_files("work") == {Path("notes.txt"): b"mine"}
    assert campaign.status().counts["sent"] == 0


def test_import_succeeds_during_picking(campaign, truth):
    annotate_batch(directory := campaign.next_batch(2).folder, TOOL, truth)
    with Store(campaign.directory) as other, other.lock("picking"):
        with pytest.raises(LockBusyError):
            campaign.next_batch(2)
        assert len(campaign.import_labels(directory).labelled) == 2


def test_manifest_escapes_csv_formulas(truth):
    Path("scans").mkdir()
    shutil.copyfile(truth[0].path, "scans/=cmd().bin")
    with start_campaign("c", "scans") as campaign:
        assert read_manifest(campaign.next_batch(1).folder)[0]["id"] == "'=cmd().bin"


@dataclass(frozen=True, kw_only=True)
class MeanPointLearner(Learner):
    """Classifies a scan by its mean point. It has no `predict` or `evaluate`."""

    def network(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2))

    def input(self, frame):
        return frame.points.mean(0)

    def examples(self, frames):
        return [(self.input(frame), (frame.point_labels == 1).any().long()) for frame in frames]

    def loss(self, network, batch):
        return Loss(nn.functional.cross_entropy(network(batch[0]), batch[1]))


def test_custom_learner_runs_without_predict_or_evaluate(data, truth, monkeypatch):
    monkeypatch.setitem(LEARNERS, "counter", MeanPointLearner)
    learner = MeanPointLearner(recipe=Recipe(steps=2, batch_size=2))
    with start_campaign("c", data, learner=learner, strategy="greedy") as campaign:
        annotate_batch(directory := campaign.next_batch(5).folder, TOOL, truth)
        campaign.import_labels(directory)
        assert read_manifest(campaign.next_batch(2).folder)[0]["score"]
    monkeypatch.delitem(LEARNERS, "counter")
    with CampaignView("c") as view:
        assert compute_status(view).fault == "MeanPointLearner has no evaluate method"
    with Campaign("c") as campaign, pytest.raises(ValueError, match="--plugin"):
        campaign.next_batch(2)
