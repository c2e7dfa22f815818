import csv
from pathlib import Path

import numpy as np
import pytest
import torch

from dal3d.data import open_dataset
from dal3d.data.labelling.tools.cuboids import encode_pcd
from dal3d.learners import load_checkpoint
from dal3d.loop.campaign import Campaign
from dal3d.loop.data_source import DataConfig
from tests.data.data_fixtures import write_file
from tests.data.labelling.batch_fixtures import (
    BOXES,
    NO_BOXES,
    assert_boxes_close,
    write_box_labels,
)
from tests.loop.campaign.campaign_fixtures import (
    annotate_batch,
    get_file_stem,
    read_files,
    read_manifest,
    start_campaign,
)

ANY_SENSOR = '--set=sensor={name="any", beams=64, fov_up=90, fov_down=-90, intensity_scale=1}'
FAST_SETTINGS = ["--set=steps=1", "--set=batch_size=1", "--set=resolution=1.6"]
UTM = np.array([456_789.3, 5_432_100.7, 115.2])


def read_frame_table(directory):
    with Path(directory, "frames.csv").open(newline="", encoding="utf-8") as file:
        return {Path(directory, row["file"]).absolute(): row for row in csv.DictReader(file)}


def test_point_labels_export_as_semantic_kitti_splits(campaign, truth, run):
    annotate_batch(directory := campaign.next_batch(5).folder, "semantic-kitti", truth)
    campaign.import_labels(directory)
    campaign.reject(campaign.training_set().ids[:1])
    assert "3 in the train split, and 1 test" in run("campaign", "export", "campaign", "set").out
    rows = read_frame_table("set")
    for split, ids in (
        ("train", campaign.training_set().ids),
        ("val", [*campaign.get_test_versions()]),
    ):
        frames = open_dataset("set", split=split)
        assert [rows[frame.path]["id"] for frame in frames] == ids
        for frame, expected in zip(frames, truth.subset(ids), strict=True):
            assert frame.points.equal(expected.points)
            assert frame.point_labels.equal(expected.point_labels)
            assert frame.point_instances.equal(expected.point_instances)
    before = read_files("set")
    with pytest.raises(FileExistsError):
        campaign.export("set")
    assert read_files("set") == before

    write_file(path := campaign.training_set()[-1].path, path.read_bytes()[16:])
    with pytest.raises(ValueError, match="not the scan that was labelled"):
        campaign.export("again")
    assert not list(Path().glob("*again*"))


def test_gap_frames_are_in_no_split(data):
    with start_campaign("c", data / "sequences/00", labels=True) as campaign:
        campaign.store.add_held_out(0, {"00/000002": "unused", "00/000003": "test"})
        assert campaign.export("set") == {"train": 2, "unused": 1, "test": 1}
    assert [len(open_dataset("set", split=split)) for split in (None, "train", "val")] == [4, 2, 1]


def test_boxes_export_as_kitti_from_mixed_formats_and_utm(truth, run):
    points = [frame.points.numpy() for frame in truth[:5]]
    write_file(Path("scans/a/0.bin"), points[0].tobytes())
    write_file(Path("scans/a/1.pcd"), encode_pcd(points[1]))
    for number, drive in (2, "b"), (3, "b"), (4, "c"):
        Path("scans", drive).mkdir(exist_ok=True)
        np.save(f"scans/{drive}/{number}.npy", points[number] + [*UTM, 0])
    start_command = (
        "campaign",
        "start",
        "c",
        "scans",
        "--tool=cvat",
        "--classes=Car; Traffic cone",
        *FAST_SETTINGS,
    )
    run(*start_command, "--test-drive=c")
    run("campaign", "next", "c", "--budget=5", "--out=out")
    for row in read_manifest("out"):
        write_box_labels(
            Path("out"), "cvat", get_file_stem(row), NO_BOXES if row["id"] == "b/3.npy" else BOXES
        )
    run("campaign", "import", "c", "out", "--accept=b/3.npy")
    run("campaign", "export", "c", "set")

    rows, frames = read_frame_table("set"), open_dataset("set")
    for frame, expected in zip(frames, points, strict=True):
        row = rows[frame.path]
        shift = [float(row[f"origin_{axis}"]) for axis in "xyz"] - UTM * (row["drive"] != "a")
        np.testing.assert_allclose(frame.points[:, :3].numpy() + shift, expected[:, :3], atol=1e-4)
        if row["id"] == "b/3.npy":
            assert len(frame.boxes) == 0
        else:
            assert frame.boxes.names == ("Car", "Traffic_cone")
            torch.testing.assert_close(frame.boxes.values, BOXES.values)
    assert [rows[frame.path]["id"] for frame in open_dataset("set", split="val")] == ["c/4.npy"]
    output = run(
        "train", "set", "--split=train", "--learner=bev_detector", ANY_SENSOR, *FAST_SETTINGS
    )
    assert "on 4 labelled frames" in output.err
    assert "Traffic_cone" in load_checkpoint("model.safetensors").learner.class_names


def test_custom_point_classes_round_trip(data):
    names = ("ignored", "mud", "car")
    with start_campaign("c", data, classes=names, test_frames=0) as campaign:
        campaign.next_batch(2, "batch")
        for frame in open_dataset("batch"):
            np.resize(np.array([301, 10], "<u4"), len(frame.points)).tofile(
                f"batch/labels/{frame.path.stem}.label"
            )
        campaign.import_labels("batch")
        campaign.export("set")
    study_frames = DataConfig(folder="set").open_frames(Path())
    assert (study_frames.class_names, study_frames[0].point_labels[:2].tolist()) == (names, [1, 2])
    with start_campaign("same", "set", labels=True, test_frames=0) as same:
        assert same.config.class_names == names
        assert same.labelled()[0].point_labels.equal(study_frames[0].point_labels)
    with start_campaign(
        "other", data, classes=["void", "car", "road", "mud"], test_frames=0
    ) as other:
        other.add("set")
        assert [frame.point_labels[:2].tolist() for frame in other.labelled()] == [[3, 1]] * 2


def test_real_kitti_labels_round_trip(sample_data):
    truth = open_dataset(sample_data / "kitti-object")
    with Campaign.start("c", sample_data / "kitti-object", "kitti", test_frames=0) as campaign:
        campaign.reject(truth.ids[3:])
        campaign.export("set")
    for frame, expected in zip(open_dataset("set"), truth[:3], strict=True):
        assert_boxes_close(frame.boxes, expected.boxes)
        for field in "truncation", "occlusion", "image_boxes", "dont_care":
            assert getattr(frame.boxes, field).equal(getattr(expected.boxes, field))
