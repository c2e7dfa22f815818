import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from dal3d import Scores, select
from dal3d.data import open_dataset
from dal3d.selection import get_strategy_names, pick, unscored
from tests.data.data_fixtures import write_file
from tests.data.recordings.recording_fixtures import (
    make_clouds,
    make_drive,
    make_image,
    write_recording,
)
from tests.selection.score_fixtures import make_simulated_scores


@pytest.fixture
def scores():
    scores = make_simulated_scores(40, drive_length=20)
    scores.save("scores.safetensors")
    return scores


@pytest.mark.parametrize("strategy", get_strategy_names("frames"))
def test_picks_match_library(strategy, run, scores):
    Path("sent.txt").write_text("\n".join(scores.ids[::7]))
    arguments = [f"--strategy={strategy}", "--cost=boxes", "--budget=30", "--seed=2", "--reasons"]
    output = run("select", "scores.safetensors", *arguments, "--labelled=sent.txt")
    picks = pick(scores, 30, strategy, cost="boxes", seed=2, labelled=scores.ids[::7])
    assert output.out.splitlines() == [f"{p.id}\t{p.reason}" for p in picks]


def test_strategy_options_and_labelled_score_file(run, scores):
    labelled = make_simulated_scores(5, seed=1, prefix="old")
    labelled.save("old.safetensors")
    arguments = ["--strategy=greedy", "--set=balance=2", "--set", "seconds = 0.5"]
    output = run("select", "scores.safetensors", *arguments, "--labelled=old.safetensors")
    assert output.out.split() == select(
        scores, 10, "greedy", labelled=labelled, balance=2, seconds=0.5
    )


@pytest.mark.parametrize("option", ["--exclude", "--labelled"])
def test_reasons_output_is_valid_id_file(option, run, scores):
    first = run("select", "scores.safetensors", "--budget=15", "--reasons").out
    Path("sent.txt").write_text(f"# sent\n{first}\nother \n", "utf-8-sig", newline="\r\n")
    remaining = run("select", "scores.safetensors", "--budget=99", option, "sent.txt")
    assert (
        sorted(remaining.out.split() + [row.split()[0] for row in first.splitlines()]) == scores.ids
    )
    assert "lacks 1 frame of sent.txt, such as 'other'" in remaining.err


@pytest.mark.parametrize("option", ["--exclude", "--labelled"])
def test_id_file_accepts_scan_paths(option, run):
    Scores(["000044", "000045"], torch.tensor([1.0, 2])).save("scores.safetensors")
    Path("sent.txt").write_text("points/000045.npy\n")
    output = run("select", "scores.safetensors", option, "sent.txt")
    assert (output.out.split(), "lacks" in output.err) == (["000044"], False)


def test_cold_start_without_model(run, refused, drives):
    frames = open_dataset(drives)
    expected = select(unscored(frames), 3, labelled=frames.ids[:4])
    assert run("select", drives, "--budget=3").out.split() == expected
    assert "needs a model's scores" in refused("select", drives, "--strategy=top_k")


@pytest.mark.parametrize("strategy", ["greedy", "k_centre", "spread"])
def test_score_accounts_for_labelled_frames(strategy, run, drives, checkpoints):
    command = ["score", drives, "--model", checkpoints[0], "--passes=3"]
    output = run(*command, f"--strategy={strategy}", "--reasons", "--budget=3")
    run(*command, "--include-labelled", "--out=all.safetensors")
    all_scores = Scores.load("all.safetensors")
    options = {
        "labelled": all_scores.take(range(4)),
        "class_names": open_dataset(drives).class_names,
    }
    picks = pick(all_scores.take(range(4, 9)), 3, strategy, **options)
    assert output.out.splitlines() == [f"{p.id}\t{p.reason}" for p in picks]


@pytest.mark.parametrize("directory", [".", "work"])
def test_saved_scores_reproduce_picks(directory, run, refused, drives, checkpoints):
    command = ["score", drives, "--model", checkpoints[0], "--passes=3", "--reasons", "--overwrite"]
    command += ["--resume=work"] * (directory == "work")
    select_command = ["select", f"{directory}/scores.safetensors", "--reasons"]
    first = run(*command).out
    assert re.search(r"class [a-z]", first)
    assert run(*select_command).out == first
    run(*command, "--strategy=top_k")  # top_k ignores the labelled frames.
    assert run(*select_command).out == first
    Path(directory, "scores.labelled.safetensors").unlink()
    assert "copy both" in refused(*select_command)


def test_invalid_options_for_csv_scores(refused, scores):
    scores.save("scores.csv")
    assert ".safetensors file does" in refused("select", "scores.csv", "--strategy=k_centre")
    assert "require a directory" in refused("select", "scores.csv", "--drive=0000")


def test_exclude_keeps_ids_that_start_with_hash(run):
    Scores(["#12/a", "#12/b", "c", "d"], torch.tensor([9.0, 5, 2, 1])).save("scores.safetensors")
    Path("excluded.txt").write_text("# comment\n#12/a\n#12/b\n")
    output = run("select", "scores.safetensors", "--exclude", "excluded.txt")
    assert output.out.split() == ["c", "d"]
    assert "lacks" not in output.err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require UTF-8 file names")
def test_file_names_need_not_be_utf8(run, checkpoints, drives):
    scan = open_dataset(drives)[0].path
    for name in b"caf\xe9/1.bin", b"caf\xe9/\xff.bin":
        write_file(Path("data", os.fsdecode(name)), scan.read_bytes())
    expected = {r"caf\xe9/1.bin", r"caf\xe9/\xff.bin"}
    assert set(run("select", "data", "--export=picks").out.split()) == expected
    assert (
        set(run("score", "data", "--model", checkpoints[0], "--passes=2").out.split()) == expected
    )
    assert run("select", "data", "--exclude=picks/ids.txt").out == ""


def test_export_writes_picks_of_recording(run, refused):
    messages = [*make_drive(12), *make_clouds(1, topic="/rear")]
    image = make_image(0.55, np.zeros((4, 6, 3), np.uint8))
    path = write_recording(Path("bags/a.bag"), [*messages, image])
    assert "/points, /rear; choose one with --topic" in refused("select", "bags")
    assert "is inside bags" in refused("select", "bags", "--export=bags/picks")
    ids = run("select", path, "--topic=/points", "--budget=3", "--export=picks").out.split()
    assert ids == Path("picks/ids.txt").read_text().split()
    frames = open_dataset(path, topic="/points").subset(ids)
    for frame, exported in zip(frames, open_dataset("picks"), strict=True):
        assert torch.equal(frame.points, exported.points)
        assert exported.path.with_suffix(".front_image_raw.png").is_file()
    assert "not empty" in refused("select", path, "--topic=/points", "--export=picks")


@pytest.mark.parametrize("command", ["select", "score", "predict"])
def test_label_map_option_chooses_between_two_files(command, run, refused, drives, checkpoints):
    shutil.copytree(drives, "data")
    for name in "ab":
        write_file(
            Path(f"data/{name}.yaml"), "labels: {0: void, 1: car}\nlearning_map: {0: 0, 1: 1}"
        )
    arguments = {
        "select": ["--budget", 1],
        "score": ["--model", checkpoints[0], "--budget", 1],
        "predict": ["--model", checkpoints[0], "--out", "predictions"],
    }[command]
    assert "--label-map" in refused(command, "data", *arguments)
    run(command, "data", *arguments, "--label-map", "data/a.yaml")
