"""Campaigns around a model that is trained outside dal3d, and clips."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from dal3d import Scores
from dal3d.data import Boxes, open_dataset
from dal3d.data.kitti_text import write_lines
from dal3d.loop import ModuleScorer, Strategy
from dal3d.loop.campaign import Campaign, CampaignView, PredictionFiles
from dal3d.loop.campaign.file_scorer import format_export_name
from dal3d.report import read_report
from tests.loop.campaign.box_campaign import (
    CAR,
    label_batch,
    start_outside,
    write_predictions,
    write_scans,
    write_three_drives,
)
from tests.loop.campaign.campaign_fixtures import get_file_stem, read_manifest

TOP_K = Strategy(select="top_k")


@pytest.fixture
def outside(scratch):
    write_three_drives()
    with start_outside(strategy=TOP_K) as campaign:
        yield campaign


def get_curve(campaign, metric="ap_0.5"):
    return [(record.frames, record.metrics.get(metric)) for record in campaign.get_rounds()]


def make_scores(ids):
    """Score `ids` in ascending order."""
    return Scores(list(ids), torch.arange(len(ids), dtype=torch.float32))


def test_predictions_give_prelabels_and_curve(outside):
    first = outside.next_batch(5, predictions=write_predictions("old", offset=1.5))
    for row in read_manifest(first.folder):
        path = Path(first.folder, "label_2", f"{get_file_stem(row)}.txt")
        assert path.exists() == (row["use"] == "train")
        assert row["use"] == "test" or len(path.read_text().splitlines()) == 1
    label_batch(outside, first)
    outside.export("set")
    label_batch(outside, outside.next_batch(5, predictions="old"))
    assert get_curve(outside) == [(0, 0)]  # The same model adds no round.

    outside.next_batch(5, predictions=write_predictions("new"))
    assert get_curve(outside) == [(0, 0), (4, 1)]  # It trained on the export, not on all 8.
    assert outside.status().test_frames == 2
    report = read_report("c", pictures=1)
    assert {"Learning curves", "Picks", "Gallery"} <= report.sections.keys()


def test_earlier_model_does_not_replace_last_round(outside):
    label_batch(outside, outside.next_batch(5, predictions=write_predictions("old", offset=1.5)))
    label_batch(outside, outside.next_batch(5, predictions=write_predictions("new")))
    assert outside.evaluate("old").number == 0
    assert outside.evaluate(write_predictions("new-again", offset=1e-3)).number == 1
    assert get_curve(outside) == [(0, 0), (4, 1)]


def test_deleted_predictions_can_be_replaced(outside):
    label_batch(outside, outside.next_batch(5, predictions=write_predictions("old", offset=1.5)))
    next(Path("c/predictions").iterdir()).unlink()
    outside.next_batch(5, predictions=write_predictions("new"))
    assert get_curve(outside) == [(0, None), (4, 1)]
    outside.evaluate("old", round_number=0)
    assert get_curve(outside) == [(0, 0), (4, 1)]


def test_each_detector_has_its_own_kind(outside, run, refused):
    write_predictions("probs")
    for path in Path(write_predictions("logits")).rglob("*.txt"):
        path.write_text(path.read_text().replace("Car 0.9", "Car 2.2"))
    command = "campaign next c --budget=2 --predictions=logits --predictions=probs --kind=logits"
    assert "a kind for each path" in refused(*command.split())
    assert "2 frames picked" in run(*command.split(), "--kind=probs").out


def test_unmapped_class_is_reported(outside):
    outside.add_classes(["Truck"])
    write_predictions("mixed", drives=["day0"], name="lorry")
    with pytest.warns(UserWarning, match="no class lorry, and no box has class Truck"):
        outside.next_batch(2, predictions=write_predictions("mixed", drives=["day1"]))


def test_status_counts_test_frames_without_predictions(outside, run):
    label_batch(outside, outside.next_batch(10))
    missing_id, _ = outside.get_test_versions()
    Path(write_predictions("results"), missing_id).with_suffix(".txt").unlink()
    output = run("campaign", "evaluate", "c", "--predictions=results").out
    assert "the same 1 test frame.\nOmitted 1 test frame" in output


@pytest.mark.parametrize("second_drive", [False, True])
def test_kitti_export_gives_no_frame_the_name_of_another(second_drive):
    write_scans("scans/day0", range(20))
    write_scans("scans/day1", range(2 * second_drive), 100)
    with start_outside(test_drives=[], test_frames=0) as campaign:
        ids = [f"day0/{index:06}.bin" for index in range(10, 14)]
        label_batch(campaign, campaign.next_batch(frames=ids))
        campaign.export("set", layout="kitti")
    expected = [0, 1, 20, 21] if second_drive else [10, 11, 12, 13]
    assert list(map(int, Path("set/ImageSets/train.txt").read_text().split())) == expected


def test_prelabels_of_a_clip_form_tracks():
    write_three_drives()
    with Campaign.start(
        "c", "scans", "sustechpoints", "none", clip_frames=5, test_frames=0
    ) as campaign:
        files = PredictionFiles(write_predictions("results"), min_confidence=0.15)
        batch = campaign.next_batch(2, cost="clips", predictions=files)
    paths = sorted(Path(batch.folder, "label").iterdir())
    object_ids = [[box["obj_id"] for box in json.loads(path.read_text())] for path in paths]
    assert object_ids == [["1", "2"]] * 5 + [["3", "4"]] * 5


def test_own_metrics_give_curve(outside, run, refused):
    for expected in "0.4", "0.6":
        label_batch(outside, outside.next_batch(5))
        output = run("campaign", "evaluate", "c", "--metric", f"NDS={expected}").out
    assert re.search(r"0 +4 +4 +0\.400\n +1 +8 +8 +0\.600\n", output.replace("\n1", "\n 1"))
    run("campaign", "evaluate", "c", "--metric=NDS=0.5", "--round=0")
    assert get_curve(outside, "NDS") == [(4, 0.5), (8, 0.6)]
    assert "Learning curves" in read_report("c", pictures=0).sections
    assert "must be a finite number" in refused("campaign", "evaluate", "c", "--metric=NDS=nan")
    assert "NAME=NUMBER" in refused("campaign", "evaluate", "c", "--metric=NDS=0,5")
    assert "one of [0, 1]" in refused("campaign", "evaluate", "c", "--metric=a=1", "--round=2")
    assert "got neither" in refused("campaign", "evaluate", "c")


def test_predictions_on_an_export_are_matched(outside):
    label_batch(outside, outside.next_batch(5))
    assert outside.export("set", unlabelled=True) == {"train": 4, "test": 1, "unlabelled": 25}
    (test_id,) = outside.get_test_versions()
    assert Path("set/ImageSets/val.txt").read_text().split() == [format_export_name(test_id)]
    assert len(open_dataset("set", split="train")) == 4
    line = " ".join(map(str, CAR))
    write_lines(Path("val", f"{format_export_name(test_id)}.txt"), [f"{line} vehicle 0.9"])
    with pytest.raises(ValueError, match="--rename"):
        outside.evaluate("val")
    record = outside.evaluate(PredictionFiles("val", renames={"vehicle": "Car"}))
    assert (record.frames, record.metrics["ap_3d_0.7"]) == (4, 1)


def test_saved_scores_never_pick_held_out_frames(outside, run, refused):
    make_scores(outside.open_frames().ids).save("scores.csv")
    run("campaign", "next", "c", "--budget=2", "--scores=scores.csv")
    assert outside.get_exported_batches()[0].ids == ("day1/000009.bin", "day1/000008.bin")
    make_scores(range(30)).save("positions.safetensors")
    message = refused("campaign", "next", "c", "--budget=2", "--scores=positions.safetensors")
    assert "must have the campaign's frame ids" in message


def test_framework_ids_and_boxes_are_accepted(outside):
    names = [i.replace("/", "_").removesuffix(".bin") for i in outside.open_frames().ids]
    boxes = dict.fromkeys(names, Boxes(torch.tensor([CAR]), ("Car",), scores=torch.ones(1)))
    batch = outside.next_batch(3, scores=make_scores(names), predictions=boxes)
    assert batch.ids[:2] == ("day1/000009.bin", "day1/000008.bin")
    assert len(list(Path(batch.folder, "label_2").iterdir())) == 2
    assert get_curve(outside) == [(0, None)]


def test_listed_frames_are_picked_in_order(outside, run, refused):
    ids = ["day1/000003.bin", "day2/000000.bin", "day0/000007.bin", "day0/000001.bin"]
    write_lines(Path("list.txt"), ids)
    assert "Skipped 1 listed frame" in run("campaign", "next", "c", "--frames=list.txt").err
    (batch,) = outside.get_exported_batches()
    assert (batch.ids[:3], batch.tests) == ((ids[0], *ids[2:]), 1)
    assert "no frame of the pool is listed" in refused("campaign", "next", "c", "--frames=list.txt")
    assert "budget is required" in refused("campaign", "next", "c")


def test_trainer_fits_on_training_frames_only(outside):
    class Detector(ModuleScorer):
        def predict(self, frame):
            assert not frame.labelled
            return Boxes(torch.tensor([CAR]), ("car",), scores=torch.ones(1))

        def evaluate(self, frames):
            return {"test_count": len(frames)}

    class ClusterJob:
        def fit(self, frames):
            self.ids = frames.ids
            torch.manual_seed(0)
            network = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 3))
            return Detector(network, lambda frame: frame.points[0] / 50, passes=2)

    rows = label_batch(outside, outside.next_batch(5, trainer=(trainer := ClusterJob())))
    batch = outside.next_batch(2, trainer=trainer)
    assert set(trainer.ids) == {row["id"] for row in rows if row["use"] == "train"}
    assert all(float(row["score"]) > 0 for row in read_manifest(batch.folder))
    assert (get_curve(outside), get_curve(outside, "test_count")) == ([(4, 1)], [(4, 1)])


def test_clips_do_not_span_labelled_frames(outside):
    label_batch(outside, outside.next_batch(frames=["day1/000007.bin"]))
    ids = outside.open_frames().ids
    batch = outside.next_batch(2, cost="clips", clip_frames=3, scores=make_scores(ids))
    clips = [(row["id"], row["clip"]) for row in read_manifest(batch.folder)]
    assert clips == [(i, ids[13]) for i in ids[13:16]] + [(i, ids[18]) for i in ids[18:20]]


@pytest.mark.parametrize(
    ("options", "frame_count", "test_count"),
    [("--budget=10", 5, 5), ("--budget=12", 10, 2), ("--budget=3 --cost=clips", 10, 5)],
)
def test_clip_budget_is_spent_on_whole_clips(options, frame_count, test_count, run):
    write_three_drives()
    run(
        "campaign",
        "start",
        "c",
        "scans",
        "--tool=cvat",
        "--learner=none",
        "--clip-frames=5",
        "--test-drive=day2",
    )
    output = run("campaign", "next", "c", *options.split()).out
    assert f"{frame_count} frames in {frame_count // 5} clip" in output
    with CampaignView("c") as view:
        assert view.get_exported_batches()[0].tests == test_count
    clips = [row["clip"] for row in read_manifest("c/batches/001")]
    assert all(clips[clips.index(clip) :][:5] == [clip] * 5 for clip in set(clips) - {""})


def test_learner_settings_require_a_learner(outside, refused, run):
    assert "has no learner" in refused("campaign", "set", "c", "--set=steps=3")
    assert "Car, Bus" in run("campaign", "add-class", "c", "Bus").out
