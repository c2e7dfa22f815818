"""Campaigns that pick regions, or propagate labels."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from dal3d.data import LabelOrigin, open_dataset
from dal3d.data.kitti_text import write_lines
from dal3d.data.region import compute_region_mask
from dal3d.learners import score_frames, train
from dal3d.loop.campaign import Campaign
from dal3d.loop.units import group_by_frame
from dal3d.report import read_report
from tests.learners.scenes import make_tiny_learner, write_drive
from tests.loop.campaign.campaign_fixtures import annotate_regions, start_campaign

LEARNER = make_tiny_learner("patch_mlp")


def label_batch(campaign, batch, truth):
    annotate_regions(batch.folder, truth, batch.ids)
    return campaign.import_labels(batch.folder, accept_untouched=True)


def test_campaign_picks_labels_and_reports_regions(data, truth, run):
    options = {"learner": LEARNER, "strategy": None, "test_drives": ["04"], "region_size": 4}
    with start_campaign("c", data, **options) as campaign:
        label_batch(campaign, first := campaign.next_batch(2000), truth)
        assert first.tests == 1
        printed = run("campaign", "next", "c", "--budget=12", "--cost=regions", "--quiet").out
        assert "12 regions of" in printed
        second = campaign.get_exported_batches()[1]
        assert not set(first.ids) & set(second.ids)
        with Path(second.folder, "regions.csv").open(newline="") as file:
            assert tuple(row["id"] for row in csv.DictReader(file)) == second.ids

        report = read_report("c", pictures=1)
        assert report.answer.headline.startswith("Label 12 regions next")
        (card,) = report.sections["Gallery"].cards
        titles = [image.title for image in card.images]
        assert titles == ["regions, bird's-eye view", "range", "prediction", "uncertainty"]
        assert {"Learning curves", "Picks", "Drives", "Classes queried"} <= report.sections.keys()

        assert set(label_batch(campaign, second, truth).regions) == set(second.ids)
        groups, point_count = group_by_frame(first.ids[:-1] + second.ids), 0
        for frame in campaign.training_set():
            mask = compute_region_mask(groups[frame.id], frame.points)
            assert frame.point_labels.equal(truth[frame.id].point_labels.where(mask, -1))
            point_count += int(mask.sum())
        record = campaign.train()
    assert (record.regions, record.points) == (len(first.ids) + 11, point_count)
    assert read_cost(run, "training")["points"] == point_count
    assert f"{point_count:,}" in run("campaign", "status", "c").out


def read_cost(run, use):
    return json.loads(run("campaign", "status", "c", "--json").out)["costs"][use]


def test_outside_scores_pick_regions_within_point_budget(data, truth, run, refused):
    model = train(LEARNER, truth[:2], progress=False)
    score_frames(model, truth, region_size=4.0, passes=2).save("regions.safetensors")
    run("campaign", "start", "c", data, "--tool=semantic-kitti", "--learner=none", "--no-labels")
    command = "campaign", "next", "c", "--budget=300", "--scores=regions.safetensors", "--quiet"
    assert "set --region-size" in refused(*command)
    assert "a column of 4 m" in run("campaign", "set", "c", "--region-size=4").out
    assert "next --test-frames" in run(*command).err
    with Campaign("c") as campaign:
        label_batch(campaign, campaign.get_exported_batches()[0], truth)
        assert 250 < campaign.status().costs["training"].points <= 300
        assert campaign.next_batch(50, test_frames=2).tests == 2
    assert "must stay that of" in refused("campaign", "set", "c", "--region-size=2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tool=cvat", "--region-size=2"], "cannot take regions"),
        (["--tool=kitti", "--propagate"], "propagate applies to point labels"),
        (["--tool=semantic-kitti", "--propagate"], "propagate requires poses"),
        (["--tool=semantic-kitti", "--region-size=-1"], "region_size must be"),
    ],
)
def test_start_rejects_unsupported_options(data, refused, options, message):
    assert message in refused("campaign", "start", "c", data, "--learner=none", *options)
    assert not Path("c").exists()


@pytest.fixture
def standstill():
    """One drive of 12 nearly equal scans with poses, of which the last are held out."""
    directory = write_drive(Path("still"), "00", 1)
    points = np.fromfile(directory / "velodyne/000000.bin", "<f4")
    for index in range(1, 12):
        (points + np.float32(index * 1e-4)).tofile(directory / f"velodyne/{index:06}.bin")
        shutil.copy(directory / "labels/000000.label", directory / f"labels/{index:06}.label")
    write_lines(
        directory / "poses.txt", [f"1 0 0 {-i / 10_000} 0 1 0 0 0 0 1 0" for i in range(12)]
    )
    write_lines(directory / "calib.txt", ["Tr: 1 0 0 0 0 1 0 0 0 0 1 0"])
    return open_dataset("still")


@pytest.mark.parametrize("unit_id", ["00/000001", "00/000001@8m:0:0"])
def test_propagated_labels_stay_apart_from_a_persons(standstill, unit_id, run):
    with start_campaign("c", "still", learner=LEARNER, propagate=True) as campaign:
        label_batch(
            campaign, batch := campaign.next_batch(frames=[unit_id], test_frames=1), standstill
        )
        campaign.reject(["00/000000"])
        source, *targets = campaign.training_set()
        assert targets
        assert not {frame.id for frame in targets} & {"00/000000", *campaign.get_held_out()}
        for frame in targets:
            is_covered = frame.annotation.coverage
            assert frame.point_labels[is_covered].equal(source.point_labels[is_covered])
            assert frame.annotation.count_points(LabelOrigin.PERSON) == 0

        record, status = campaign.train(), campaign.status()
        assert record.points == status.costs["training"].points == source.annotation.count_points()
        point_count = sum(int(frame.annotation.coverage.sum()) for frame in targets)
        assert (status.propagated.frames, status.propagated.points) == (len(targets), point_count)
        assert f"further {point_count:,} points" in run("campaign", "status", "c").out

        assert campaign.export("set") == {"train": 1, "test": 1, "propagated": len(targets)}
        assert [frame.labelled for frame in open_dataset("set")] == [True, True]
        origins = np.fromfile("set/sequences/00/origins/000001.origin", np.uint8)
        assert torch.from_numpy(origins).equal(targets[0].annotation.origins)
        assert (np.fromfile("set/sequences/00/propagated/000001.label", "<u4") > 0).sum() == (
            origins > 0
        ).sum()

        for path in Path(batch.folder, "labels").glob("*_000000_*"):  # Road becomes sidewalk.
            raw_labels = np.fromfile(path, "<u4")
            np.where(raw_labels == 40, 48, raw_labels).astype("<u4").tofile(path)
        assert campaign.import_labels(batch.folder).corrected == [source.id]
        assert campaign.status().propagated is None
        names = {
            standstill.class_names[i]
            for i in campaign.training_set()[1].annotation.classes.unique()
        }
        assert ("road" in names, "sidewalk" in names) == (False, True)


def test_rejecting_propagation_target_retrains(standstill):
    write_drive(Path("still"), "01", 1)
    with start_campaign("c", "still", learner=LEARNER, propagate=True, test_frames=0) as campaign:
        label_batch(campaign, campaign.next_batch(frames=["00/000001"]), standstill)
        campaign.reject(standstill.ids[3:])
        first = campaign.train()
        campaign.reject(["01/000000"])  # It has no propagated labels.
        assert (campaign.train(), campaign.status().behind) == (None, False)
        campaign.reject(["00/000002"])
        assert campaign.status().behind
        assert campaign.train().models != first.models
        campaign.release(["00/000002"])
        assert campaign.train().models == first.models
