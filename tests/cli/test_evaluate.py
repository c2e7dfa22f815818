import json
from pathlib import Path

import pytest

from dal3d.data import open_dataset
from dal3d.learners import load_checkpoint
from tests.metrics.kitti_fixtures import format_kitti_line, write_kitti_frames

CURVES = """strategy,labels,value
random,100,0.5
random,400,0.9
bald,100,0.8
bald,100,0.95
bald,50,0.1
margin,400,0.7
"""


def test_model_matches_library_metrics(run, drives, checkpoints):
    command = ["evaluate", "model", drives, "--model", checkpoints[0]]
    expected = load_checkpoint(checkpoints[0]).evaluate(open_dataset(drives)[:4])
    output = json.loads(run(*command, "--json").out)
    assert output["miou_present"] == pytest.approx(expected["miou_present"])
    assert output["iou"]["truck"] is None
    assert f"accuracy {expected['accuracy']:.3f}" in " ".join(run(*command).out.split())


def test_savings_table_and_errors(run, refused):
    Path("curves.csv").write_text(CURVES)
    command = ["evaluate", "savings", "curves.csv", "--level=0.85"]
    assert [row.split() for row in run(*command).out.splitlines()[1:]] == [
        ["random", "400", "1.000", "0.0%"],
        ["bald", "100", "0.250", "75.0%"],
        ["margin", "-", "-", "-"],
    ]
    assert "one of random, bald, margin" in refused(*command, "--baseline=even")
    Path("curves.csv").write_text(CURVES + "bald,200,0,9\n")
    assert "curves.csv, line 8" in refused(*command)


def test_kitti_and_plain_ap(run, tmp_path):
    directories = write_kitti_frames(tmp_path, results=[format_kitti_line("Car", 0, 0.9)])
    assert "Car 3d 98.04 98.04 98.04" in " ".join(
        run("evaluate", "kitti", *directories).out.split()
    )
    assert "Car 0.980 0.980 0.980 0.980" in " ".join(
        run("evaluate", "ap", *directories).out.split()
    )
    Path("val.txt").write_text("0\n")  # Spreadsheets drop leading zeros.
    output = run("evaluate", "kitti", *directories, "--frames=val.txt", "--json")
    assert json.loads(output.out)["Car"]["bev"]["hard"] == 100


def test_model_reports_iou_deviation_from_full_model(run, drives, checkpoints):
    metrics, full = (
        load_checkpoint(path).evaluate(open_dataset(drives)[:4]) for path in checkpoints
    )
    command = ["evaluate", "model", drives, "--model", checkpoints[0], "--full", checkpoints[1]]
    deviation = json.loads(run(*command, "--json").out)["iou_deviation"]
    assert deviation["road"] == pytest.approx(metrics["iou"]["road"] - full["miou"])
    assert deviation["truck"] is None
