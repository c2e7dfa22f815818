from pathlib import Path

import numpy as np
import pytest
import torch

from dal3d import learners
from dal3d.data import open_dataset
from dal3d.learners import load_checkpoint
from tests.learners.centroid import Centroid
from tests.learners.scenes import SENSOR

TINY_OPTIONS = [
    "--learner=salsanext",
    "--steps=2",
    "--set=channels=2",
    "--set=width=64",
    "--set=batch_size=2",
    '--set=sensor={name = "toy", beams = 16, fov_up = 3, fov_down = -25}',
]


def test_train_uses_labelled_frames_and_is_reproducible(run, drives):
    command = [
        "train",
        drives,
        *TINY_OPTIONS,
        "--device=cpu",
        "--set=crop=None",
        "--set=optimizer=sgd",
    ]
    output = run(*command)
    assert "on 4 labelled frames" in output.err
    assert output.out.startswith("Wrote model.safetensors after 2 steps")
    learner = load_checkpoint("model.safetensors").learner
    assert (learner.sensor, learner.crop, learner.recipe.optimizer) == (SENSOR, None, "sgd")
    assert learner.class_names[:2] == ("ignored", "car")
    run(*command, "--out=again")
    assert Path("again").read_bytes() == Path("model.safetensors").read_bytes()


def test_train_on_export_with_custom_point_classes(run, drives):
    names = ("ignored", "mud", "car")
    start_options = "--tool=semantic-kitti", f"--classes={','.join(names)}", "--test-frames=0"
    run("campaign", "start", "c", drives / "sequences/08", *start_options)
    run("campaign", "next", "c", "--budget=2", "--out=batch")
    for frame in open_dataset("batch"):
        labels = np.where(frame.points[:, 3] > 0.6, 10, 301).astype("<u4")
        labels.tofile(f"batch/labels/{frame.path.stem}.label")
    run("campaign", "import", "c", "batch")
    run("campaign", "export", "c", "set")
    run("train", "set", "--split=train", *TINY_OPTIONS)
    assert load_checkpoint("model.safetensors").learner.class_names == names
    assert (
        "iou mud" in run("evaluate", "model", "set/sequences/00", "--model=model.safetensors").out
    )


def test_existing_checkpoint_requires_overwrite(run, refused, drives):
    Path("model.safetensors").write_text("existing")
    assert "--overwrite" in refused("train", drives, *TINY_OPTIONS)
    assert Path("model.safetensors").read_text() == "existing"
    run("train", drives, *TINY_OPTIONS, "--overwrite")
    assert load_checkpoint("model.safetensors").history[-1].step == 2


def test_concurrently_created_checkpoint_is_preserved(run, drives, monkeypatch):
    train = learners.train

    def create_file_and_train(*arguments, **options):
        Path("model.safetensors").write_text("another run's")
        return train(*arguments, **options)

    monkeypatch.setattr(learners, "train", create_file_and_train)
    assert "model-2.safetensors" in run("train", drives, *TINY_OPTIONS).out
    assert Path("model.safetensors").read_text() == "another run's"
    assert load_checkpoint("model-2.safetensors").history[-1].step == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--drive=08"], "none of the 5 frames has labels"),
        (["--drive=8"], "did you mean '08'"),
        (["--set=steps"], "KEY=VALUE"),
        (["--set=inputs=[x, y]"], "quoted strings"),
        (["--set=learning_rate=0,01"], "must be a number, got '0,01'"),
        (["--sensor=vlp16"], "pass --sensor"),
        (["--device=gpu"], "'cpu', 'cuda'"),
        (["--device=cuda:99"], "torch sees"),
        (["--seed=-1"], "seed must be"),
        (["--out=."], "is a directory"),
        (["--out", __file__ + "/model"], "cannot write"),
    ],
)
def test_invalid_options_write_nothing(arguments, message, refused, drives):
    assert message in refused("train", drives, *TINY_OPTIONS, *arguments)
    assert not list(Path().iterdir())


def test_two_ranks_match_single_process(run, torchrun, drives):
    """Centroid has no BatchNorm or active dropout, whose results depend on each rank's shard."""
    Path("plain.py").write_text(
        "from dal3d.learners import LEARNERS\n"
        "from tests.learners.centroid import Centroid\n"
        "LEARNERS['plain'] = Centroid\n"
    )
    settings = {
        "steps": 6,
        "period": 2,
        "batch_size": 2,
        "dropout": False,
        "mixed_precision": False,
    }
    command = ["train", drives, "--learner=plain", *(f"--set={k}={v}" for k, v in settings.items())]
    (line,) = torchrun("--plugin=plain", *command)
    assert line.startswith("Wrote model.safetensors after 6 steps")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(learners.LEARNERS, "plain", Centroid)
        run(*command, "--out=single", "--device=cpu")
        distributed, single = load_checkpoint("model.safetensors"), load_checkpoint("single")
    torch.testing.assert_close(distributed.network.state_dict(), single.network.state_dict())
    assert [p.loss for p in distributed.history] == pytest.approx(
        [p.loss for p in single.history], 1e-5
    )
