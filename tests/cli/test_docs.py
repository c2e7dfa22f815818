"""Run the commands in the docs verbatim."""

import re
import shlex
import shutil
from pathlib import Path

import torch

from dal3d.learners import load_checkpoint
from tests.metrics.kitti_fixtures import write_kitti_frames
from tests.report.report_fixtures import BETTER, write_study

DOCS = Path(__file__).parents[2] / "docs"
FAST_OPTIONS = ["--steps=1", "--set=width=64", "--set=crop=none", "--set=batch_size=2"]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def test_command_line_examples_run(run, drives):
    shutil.copytree(drives, "DATA")
    shutil.rmtree("DATA/sequences/08")
    shutil.copytree("DATA/sequences/00", "DATA/sequences/08")
    for line in "".join(read_code_blocks("command-line.md", "sh")).splitlines():
        command, _, file = line.partition(" > ")
        # test_train.py and test_score.py cover torchrun, so a single process suffices here.
        arguments = shlex.split(re.split(r"dal3d(?:\.cli)? ", command)[1])
        if "torchrun" in command and arguments[0] == "train":
            Path("model.safetensors").unlink()
        output = run(*arguments, *FAST_OPTIONS * (arguments[0] == "train")).out
        if file:
            Path(file).write_text(output)
    assert len(Path("picks.txt").read_text().split()) == 4
    assert load_checkpoint("coarse.safetensors").learner.class_names[1:] == ("vehicle", "ground")
    assert load_checkpoint("roof.safetensors").learner.sensor.name == "roof"
    assert Path("scores/scores.csv").is_file()


def test_metrics_examples_run(run, tmp_path):
    Path("training").mkdir()
    write_kitti_frames(tmp_path)[0].rename("training/label_2")
    namespace = dict.fromkeys(
        ["truth", "predicted", "more_truth", "more_predicted"], torch.arange(3)
    )
    exec(
        "from dal3d.metrics import *\n" + "".join(read_code_blocks("metrics.md", "python")),
        namespace,
    )
    assert namespace["confusion"].counts.trace() == 6

    Path("ImageSets").mkdir()
    Path("ImageSets/val.txt").write_text("000000\n")
    (command,) = read_code_blocks("metrics.md", "sh")
    assert "100.00" in run(*command.split()[1:]).out

    (session,) = read_code_blocks("metrics.md", "console")
    _, (_, content), (command, expected) = (
        part.partition("\n")[::2] for part in session.split("$ ")
    )
    Path("curves.csv").write_text(content)
    assert run(*command.split()[1:]).out == expected


def test_report_example_runs(run, tmp_path):
    write_study(tmp_path / "runs" / "study", {"bald": [BETTER[:2]]})
    (command,) = read_code_blocks("report.md", "sh")
    assert run(*command.split()[1:]).out == "runs/study/report.html\n"
