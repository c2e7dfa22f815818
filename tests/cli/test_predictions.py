"""`dal3d score --predictions` and `dal3d predict`."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from dal3d import Scores
from dal3d.data import open_dataset
from dal3d.data.kitti_text import format_object_calibration, write_lines
from dal3d.data.label_files.label_map import read_label_map
from dal3d.learners import load_checkpoint, save_checkpoint, train
from dal3d.scoring import read_predictions
from tests.cli.test_docs import read_code_blocks
from tests.learners.detector.detector_fixtures import make_frame, make_tiny_detector
from tests.scoring.predictions.fixtures import make_rows, write_rows


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    path = tmp_path_factory.mktemp("detector") / "model.safetensors"
    save_checkpoint(train(make_tiny_detector(min_confidence=0.1), [make_frame(0)]), path)
    return path


@pytest.fixture
def tracking():
    """A KITTI tracking sequence of three scans, with poses."""
    write_lines(Path("DATA/calib/0001.txt"), format_object_calibration())
    write_lines(Path("DATA/poses/0001.txt"), [f"0 0 1 {i} 0 1 0 0 -1 0 0 5" for i in range(3)])
    Path("DATA/velodyne/0001").mkdir(parents=True)
    for index in range(3):
        make_frame(index).points.numpy().tofile(f"DATA/velodyne/0001/{index:06}.bin")
    return open_dataset("DATA")


def test_score_predictions_prints_picks_that_select_reproduces(run):
    rows = make_rows()
    del rows[10][1]
    write_rows(Path("results/day"), rows)
    picks = run("score", "--predictions=results", "--budget=2", "--reasons").out
    assert picks.startswith("day/000010\tCar at x=30.0, y=-5.0 m is missed here")
    assert run("select", "scores.safetensors", "--budget=2", "--reasons").out == picks
    assert Scores.load("scores.csv").reasons[10].startswith("Car at")


def test_score_predictions_excludes_labelled_frames(run, drives):
    for drive in ("00", "08"):
        write_rows(Path("results", drive), make_rows(4))
    output = run("score", drives, "--predictions=results")
    assert sorted(output.out.split()) == [f"08/{index:06}" for index in range(4)]
    assert "Skipped 08/000004: no prediction" in output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--predictions=p --passes=3", "--passes cannot be combined"),
        ("--predictions=p --drive=08", "--drive requires DATA"),
        ("DATA --model=m --kind=logits", "--kind requires --predictions"),
        ("--predictions=absent", "absent: no such file"),
    ],
)
def test_score_refuses_unusable_options(arguments, message, refused):
    assert message in refused("score", *arguments.split())


@pytest.mark.parametrize("format_name", ["lidar", "kitti", "kitti-tracking", "nuscenes"])
def test_predicted_boxes_round_trip(format_name, run, detector, tracking):
    run("predict", "DATA", "--model", detector, "--format", format_name)
    predictions = read_predictions("predictions").match(tracking.ids)
    for frame in tracking:
        actual = predictions.get_boxes(frame)
        expected = load_checkpoint(detector).predict(frame)
        assert actual.names == expected.names != ()
        torch.testing.assert_close(actual.values, expected.values, atol=1e-4, rtol=0)
        torch.testing.assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)


def test_predicted_point_labels_round_trip(run, refused, checkpoints, drives):
    run("predict", drives, "--drive=08", "--model", checkpoints[0])
    path = Path("predictions/labels/08/000001.label")
    label_map = read_label_map(Path("predictions/labels.xml"))
    model = load_checkpoint(checkpoints[0])
    assert label_map.names[1:] == model.learner.class_names[1:]
    expected = model.predict(open_dataset(drives)["08/000001"])
    assert label_map.to_class_indices(np.fromfile(path, "<u4"), path).tolist() == expected.tolist()
    assert "not empty" in refused("predict", drives, "--model", checkpoints[0])


def test_failed_predict_leaves_no_directory(refused, detector, tracking):
    Path("DATA/velodyne/0001/000002.bin").write_bytes(b"abc")
    assert "000002.bin" in refused("predict", "DATA", "--model", detector)
    assert [path.name for path in Path().iterdir()] == ["DATA"]


def test_predictions_examples_run(run, detector, tracking):
    shutil.copy(detector, "model.safetensors")
    for name in ("results", "other"):
        write_rows(Path(name, "0001"), [[[*r[:8], 3] for r in rows] for rows in make_rows(3)])
    write_rows(Path("results/0001"), make_rows(3))
    for line in "".join(read_code_blocks("predictions.md", "sh")).splitlines():
        if line.startswith("dal3d"):
            run(*shlex.split(line)[1:], *["--overwrite"] * line.startswith("dal3d score"))
    namespace = {}
    exec("".join(read_code_blocks("predictions.md", "python")), namespace)
    assert len(namespace["scores"]) == 3
