import json
import math
import os
import random
import sys

import pytest
import torch

from dal3d.data import open_dataset, read_kitti_boxes
from dal3d.scoring import read_predictions, score_predictions
from tests.scoring.predictions.fixtures import make_frame

LINE = "10 2 -1 4 1.8 1.5 0.5 Car 0.75"
KITTI_LINE = "Car -1 -1 0 0 0 9 9 1.5 1.8 4 -2 1.75 10 0.5 0.75"
BOX = {
    "translation": [100, 20, 1],
    "size": [1.8, 4, 1.5],
    "rotation": [math.cos(1), 0, 0, math.sin(1)],
    "velocity": [math.nan, math.nan],
    "detection_name": "car",
    "detection_score": 0.75,
}


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"\ufeff{LINE}\r\n",
        f"# x y z l w h yaw class score\n\n  {LINE.replace(' ', '\t')} \n\n",
        "10 2 -1 4 1.8 1.5 0.5 0.75 Car\n",
    ],
)
def test_lidar_text_variants_give_same_box(text, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode())
    (tmp_path / "b.txt").touch()
    predictions = read_predictions(tmp_path)
    boxes = predictions.get_boxes(make_frame("a"))
    assert (predictions.ids, boxes.names, boxes.scores.tolist()) == (["a", "b"], ("Car",), [0.75])
    assert boxes.values[0].tolist() == pytest.approx([10, 2, -1, 4, 1.8, 1.5, 0.5])
    assert len(predictions.get_boxes(make_frame("b"))) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINE[:-5], "line 1: .*labels, which lack the score"),
        (f"{LINE}\n{LINE} 1", "line 2: expected 9 columns"),
        (f"{LINE}\n\n{LINE.replace('1.8', 'nan')}", "line 3: expected finite"),
        (f"{LINE}\n{LINE.replace('1.8', '1,8')}", "line 2: "),
        (f"\n{LINE}\n{LINE.replace('1.8', '-1')}", "line 3: .*sizes of 0 or more"),
        ("10 2 -1 4 1.8 1.5 0.5 1 1", "a class name and a score"),
        (f"1e9 -1 {KITTI_LINE}", "line 1: expected a frame number"),
    ],
)
def test_malformed_text_error_names_line(text, message, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(ValueError, match=rf"a\.txt.*{message}"):
        read_predictions(tmp_path)


def test_scores_outside_unit_range_need_kind(tmp_path):
    (tmp_path / "a.txt").write_text(LINE.replace("0.75", "2"))
    with pytest.raises(ValueError, match="kind='logits'"):
        read_predictions(tmp_path)
    assert read_predictions(tmp_path, "logits").confidences == pytest.approx([0.880797])


def test_tracking_file_has_frames_without_lines(tmp_path):
    (tmp_path / "0001.txt").write_text(f"2 7 {KITTI_LINE}\n0 7 {KITTI_LINE}\n")
    predictions = read_predictions(tmp_path)
    assert predictions.ids == ["0001/000000", "0001/000001", "0001/000002"]
    assert predictions.tracks.tolist() == [7, 7]
    matched = predictions.match(["0001/000002", "0001/000003", "0002/000000"])
    assert (matched.ids, matched.offsets.tolist()) == (["0001/000002", "0001/000003"], [0, 1, 1])
    with pytest.raises(ValueError, match="no calibration"):
        matched.get_boxes(make_frame("0001/000002"))


def test_match_ignores_directories_and_suffix_unless_ambiguous(tmp_path):
    (tmp_path / "7.txt").write_text(LINE)
    predictions = read_predictions(tmp_path)
    assert predictions.match(["day1/7.pcd", "day1/17.pcd"]).ids == ["day1/7.pcd"]
    with pytest.raises(ValueError, match="matches 2 frames"):
        predictions.match(["day1/7", "day2/7"])
    with pytest.raises(ValueError, match="no prediction belongs"):
        predictions.match(["8"])


def test_drive_named_data_does_not_hide_other_drives(tmp_path):
    for drive in ("data", "night"):
        (tmp_path / drive).mkdir()
        (tmp_path / drive / "1.txt").write_text(LINE)
    assert read_predictions(tmp_path).ids == ["data/1", "night/1"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require UTF-8 file names")
def test_file_name_need_not_be_utf8(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.txt")).write_text(LINE)
    assert read_predictions(tmp_path).ids == [r"caf\xe9"]


def test_nuscenes_boxes_move_to_lidar_coordinates(tmp_path):
    (tmp_path / "r.json").write_text(json.dumps({"meta": {}, "results": {"a": [BOX], "b": []}}))
    frame = make_frame("scene/a", x=90, yaw=math.pi / 2)
    boxes = read_predictions(tmp_path / "r.json").match([frame.id]).get_boxes(frame)
    assert boxes.values[0].tolist() == pytest.approx([20, -10, 1, 4, 1.8, 1.5, 2 - math.pi / 2])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "expected nuScenes results"),
        ({"results": {"a": [BOX | {"size": [1, 2]}]}}, "sample a: .*size"),
        ({"results": {"a": [BOX | {"detection_score": None}]}}, "sample a: .*detection_score"),
    ],
)
def test_malformed_json_error_names_sample(content, message, tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        read_predictions(tmp_path)


def test_real_kitti_results_agree_with_label_reader(sample_data):
    frames = open_dataset(sample_data / "kitti-object")
    predictions = read_predictions(sample_data / "kitti-results/b").match(frames.ids)
    for frame in frames.subset(predictions.ids):
        path = sample_data / f"kitti-results/b/data/{frame.id}.txt"
        actual, expected = predictions.get_boxes(frame), read_kitti_boxes(path, frame.calibration)
        assert actual.names == expected.names
        torch.testing.assert_close(actual.values, expected.values, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", f"{LINE}\n{LINE}\n"),
        ("a.txt", f"0 1 {KITTI_LINE}\n1 1 {KITTI_LINE}\n"),
        ("a.json", json.dumps({"results": {"a": [BOX], "b": [BOX]}})),
    ],
    ids=["lidar", "kitti-tracking", "nuscenes"],
)
def test_corrupt_file_gives_finite_scores_or_names_file(name, text, tmp_path):
    rng, path = random.Random(0), tmp_path / name
    insertions = [
        b"",
        b" ",
        b"\n",
        b"\r",
        b"\xff",
        b"\0",
        b"e29",
        b"e400",
        b"-",
        b"nan",
        b"#",
        b'"',
    ]
    for _ in range(150):
        content = bytearray(text.encode())
        for _ in range(rng.randint(1, 2)):
            start = rng.randrange(len(content))
            content[start : start + rng.randint(0, 3)] = rng.choice(insertions)
        path.write_bytes(content)
        try:
            values, message = score_predictions(path).values, name
        except ValueError as error:
            values, message = torch.zeros(1), str(error)
        assert values.isfinite().all(), content
        assert name in message, content
