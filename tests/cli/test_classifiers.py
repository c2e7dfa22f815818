import json
import re
from pathlib import Path

import pytest

from dal3d.data import open_dataset
from dal3d.learners import load_checkpoint, score_frames
from dal3d.scoring import Scores
from tests.data.data_fixtures import write_file
from tests.learners.objects import format_result_line, write_images, write_objects

TINY_OPTIONS = ["--steps=40", "--set=batch_size=8", "--set=channels=4", "--device=cpu"]
MODEL_OPTION = ["--model", "model.safetensors"]


def test_fashion_train_evaluate_and_score(run, tmp_path):
    data = write_images(tmp_path / "images", 12)
    assert (
        "after 40 steps"
        in run("train", data, "--split=train", "--learner=fashion_cnn", *TINY_OPTIONS).out
    )
    metrics = json.loads(
        run("evaluate", "model", data, "--split=test", *MODEL_OPTION, "--json").out
    )
    assert metrics["accuracy"] > 0.6
    picks = run(
        "score", data, "--split=test", "--include-labelled", *MODEL_OPTION, "--budget=3"
    ).out
    assert picks.count("test/") == 3


def test_frustum_scores_unlabelled_frames_from_proposals(run, refused, tmp_path):
    data = write_objects(tmp_path / "street", 8)
    run("train", data, "--learner=frustum", *TINY_OPTIONS)
    assert "box_mse" in run("evaluate", "model", data, *MODEL_OPTION).out
    frames = open_dataset(data)
    expected = score_frames(load_checkpoint("model.safetensors"), frames).values
    for frame in frames:
        lines = map(format_result_line, frame.image_boxes.tolist())
        write_file(tmp_path / "proposals" / f"{frame.id}.txt", "".join(lines))
        (data / "label_2" / f"{frame.id}.txt").unlink()
    assert "has no boxes in the camera image" in refused("score", data, *MODEL_OPTION)
    run("score", data, *MODEL_OPTION, "--proposals=proposals", "--budget=2")
    assert Scores.load("scores.csv").values.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_object_picks_round_trip_through_id_file(run):
    write_objects(Path("kitti"), 4)
    run("train", "kitti", "--objects", "--learner=frustum", "--steps=1", "--set=channels=1")
    arguments = "kitti", "--objects", "--model=model.safetensors"
    picks = run("score", *arguments, "--budget=4", "--passes=2", "--reasons").out
    assert len(re.findall(r"^00000[1-3]/[0-2]\t", picks, re.M)) == 4
    assert re.search(r"class [a-z_]+,", picks)
    Path("picks.txt").write_text(picks)
    assert "on 4 labelled" in run("evaluate", "model", *arguments, "--frames=picks.txt").err
