"""Scoring, training and import, killed and run again, equal an uninterrupted run."""

# ruff: noqa: F811 (fixtures come from other modules)

import itertools
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import chdir, closing, redirect_stdout
from functools import partial
from pathlib import Path

import pytest
import safetensors.numpy
import torch

from dal3d import Scores, select
from dal3d.cli import main
from dal3d.data import open_dataset
from dal3d.learners import LEARNERS, Recipe, save_checkpoint, train
from dal3d.loop import Results
from dal3d.loop.campaign import Campaign, CampaignView
from dal3d.loop.storage.schema import DATABASE_FILENAME
from tests.cli.conftest import scratch  # noqa: F401
from tests.data.labelling.batch_fixtures import create_zip
from tests.data.recordings.recording_fixtures import make_drive, write_recording
from tests.kills import KILLED, KILLS, Fork, iter_killed_runs
from tests.learners.centroid import Centroid
from tests.learners.scenes import make_tiny_learner
from tests.loop.campaign.box_campaign import (
    label_batch,
    start_outside,
    write_predictions,
    write_three_drives,
)
from tests.loop.campaign.campaign_fixtures import annotate_batch, annotate_regions, start_campaign
from tests.loop.campaign.conftest import data  # noqa: F401
from tests.loop.conftest import drives, images  # noqa: F401
from tests.loop.study_fixtures import REGION_TABLES, read_outcome, run_small_study
from tests.scoring.helpers import FrameCounter, NamedDataset, make_classifier, randn, score_pool
from tests.scoring.rank_program import read_regions

STUDY = {"seeds": 2, "query": {"size": 4, "incremental": True}, "stop": {"rounds": 1}}
# So small that kills land in what is stored, and not all in the network.
LEARNER = Centroid(recipe=Recipe(steps=4, batch_size=2))
HAS_GPU = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def configure_environment(request, monkeypatch, scratch):
    if HAS_GPU and request.function is not test_kills_with_gpu_hidden:
        pytest.skip("a fork cannot train once its parent has used a GPU")
    monkeypatch.setattr(
        "dal3d.scoring.results.accumulator._FETCH_INTERVAL_SECONDS", 0
    )  # A part for each batch.
    monkeypatch.setitem(LEARNERS, "centroid", Centroid)
    Path("before").mkdir()


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_kills_with_gpu_hidden():
    command = [sys.executable, "-m", "pytest", __file__]
    assert subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}).returncode == 0


def read_content(path):
    if path.name == DATABASE_FILENAME:
        with closing(sqlite3.connect(path)) as stored, closing(sqlite3.connect(":memory:")) as copy:
            stored.backup(copy)
            copy.execute("UPDATE events SET time = 0")
            return sorted(copy.iterdump())
    if path.suffix == ".safetensors":  # The order of its header is random.
        return {name: item.tobytes() for name, item in safetensors.numpy.load_file(path).items()}
    return path.read_bytes()


def list_files(directory):
    """List the files in `directory`, hidden ones included, so that leftover temporaries show."""
    return sorted(path.relative_to(directory) for path in directory.rglob("*") if path.is_file())


def read_contents(directory):
    return {name: read_content(directory / name) for name in list_files(directory)}


def get_modification_times(directory):
    """Map each model and label file in `directory` to its modification time."""
    paths = (*directory.glob("**/models/[!.]*"), *directory.glob("**/labels/*.npz"))
    return {path: path.stat().st_mtime_ns for path in paths}


def assert_resumes_after_kills(work, inspect_stage):
    """Kill `work()` in copies of the directory `before`, and then run it again in each.

    `inspect_stage(directory)` checks what a kill left, and names the stage that was reached.
    """
    numbers, stages = itertools.count(), Counter()

    def run_in_directory(directory):
        with chdir(directory):
            return work()

    def prepare():
        directory = shutil.copytree("before", Path(f"run-{next(numbers)}").absolute())
        return directory, partial(run_in_directory, directory)

    assert not prepare()[1]()  # Loads the lazy imports here, where the kills would land in them.
    runs = iter_killed_runs(prepare)
    expected = read_contents(next(runs))
    for number, directory in enumerate(runs):
        stages["timed" if number < KILLS else "step", inspect_stage(directory)] += 1
        finished = get_modification_times(directory)
        assert Fork(partial(run_in_directory, directory)).status() == 0
        assert read_contents(directory) == expected
        assert finished.items() <= get_modification_times(directory).items()
        shutil.rmtree(directory)
    print(*(f"{count:3} kills: {key}" for key, count in sorted(stages.items())), sep="\n")


def make_command_job(*arguments):
    def work():
        with Path("printed.txt").open("w") as file, redirect_stdout(file):
            return main([*map(str, arguments), "--device=cpu", "--quiet"])

    return work


def count_saved_scores(directory):
    return len(
        {name for file in directory.rglob("*.safetensors") for name in Scores.load(file).ids}
    )


def test_score_pool_resumes_after_kill():
    pool = NamedDataset(randn(24, 6))

    def work():
        model, missing = (
            FrameCounter(make_classifier()),
            len(pool) - count_saved_scores(Path("out")),
        )
        scores = score_pool(model, pool, out="out", batch_size=4, maps=True)
        assert model.frame_count == missing
        Path("picks.txt").write_text(str(select(scores, budget=5)))

    assert_resumes_after_kills(work, count_saved_scores)


@pytest.mark.parametrize(
    "options",
    [{"budget": 2, "passes": 6, "screening_passes": 2}, {"region_size": 1.0, "read": read_regions}],
    ids=["budget", "regions"],
)
def test_score_pool_options_resume_after_kill(options):
    pool = NamedDataset(randn(32, 6))

    def work():
        # Single frames, so that a resumed run rounds its scores identically.
        scores = score_pool(make_classifier(), pool, out="out", batch_size=1, **options)
        assert len(scores.pass_counts.unique()) == 1 + ("budget" in options)
        Path("picks.txt").write_text(str(select(scores, 2, "top_k")))

    assert_resumes_after_kills(work, count_saved_scores)


@pytest.fixture
def checkpoint(data):
    path = Path("model.safetensors").absolute()
    save_checkpoint(train(LEARNER, open_dataset(data), seed=1, progress=False), path)
    return path


@pytest.mark.parametrize("output_option", ["--resume=out", "--out=scores.csv"])
def test_score_command_resumes_after_kill(output_option, data, checkpoint):
    options = "--budget=3", "--passes=3", "--batch-size=4", "--include-labelled", "--overwrite"
    assert_resumes_after_kills(
        make_command_job("score", data, "--model", checkpoint, output_option, *options),
        count_saved_scores,
    )


@pytest.mark.parametrize("has_checkpoint", [False, True], ids=["new", "overwriting"])
def test_train_command_writes_atomically(has_checkpoint, data, checkpoint):
    if has_checkpoint:
        shutil.copy(checkpoint, "before")

    def inspect_stage(directory):
        before, after, now = (
            path.read_bytes() if (path := item / "model.safetensors").exists() else None
            for item in (Path("before"), Path("run-1"), directory)
        )
        assert now in (before, after)
        return "written" if now == after else "writing" if any(directory.glob(".*")) else "training"

    options = "--learner=centroid", "--steps=8", "--set=batch_size=2", "--overwrite"
    assert_resumes_after_kills(make_command_job("train", data, *options), inspect_stage)


def run_study(images, directory="study"):
    outcome = run_small_study(images, directory, **STUDY)
    assert [item["stopped"] for item in outcome.values()] == ["rounds"] * 4


def test_study_resumes_after_kill(images):
    assert_resumes_after_kills(
        partial(run_study, images),
        lambda directory: f"{len(get_modification_times(directory))} models",
    )


def test_region_study_resumes_after_kill(drives):
    query = REGION_TABLES["query"] | {"propagate": True}
    tables = {"data": {"folder": str(drives[0].path.parents[3])}, "measure": {"full": False}}
    tables |= REGION_TABLES | {"query": query, "split": {"folds": 2}}

    def work():
        (outcome,) = run_small_study(None, "study", **tables).values()
        assert outcome["stopped"] == "rounds"

    assert_resumes_after_kills(
        work, lambda directory: f"{len(get_modification_times(directory))} models"
    )


def test_study_survives_repeated_kills_and_concurrent_runs(images):
    run_study(images, "warm")
    assert Fork(partial(run_study, images, "uninterrupted")).status() == 0
    for step in itertools.count():
        if (status := Fork(partial(run_study, images, "killed"), step).status()) != KILLED:
            break
    assert (status, step > 5) == (0, True)
    assert read_contents(Path("killed")) == read_contents(Path("uninterrupted"))
    concurrent_runs = [Fork(partial(run_study, images, "shared")) for _ in range(2)]
    assert [item.status() for item in concurrent_runs] == [0, 0]
    assert read_outcome("shared") == read_outcome("uninterrupted")


@pytest.fixture
def returned(data):
    """The labels of 8 frames, which the campaign `before/c` waits for."""
    with start_campaign("before/c", data, learner=LEARNER, test_drives=["04"]) as campaign:
        out = Path(campaign.next_batch(8, "returned").folder)
    annotate_batch(out, "semantic-kitti", open_dataset(data))
    return out


@pytest.mark.parametrize("pack", [str, create_zip])
def test_campaign_import_is_atomic(returned, pack, monkeypatch):
    Path("before/tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", "tmp")  # A zip is unpacked in the directory of the run.

    def inspect_stage(directory):
        with CampaignView(directory / "c") as view:
            count = len(view.labelled())
        assert count in (0, 8)
        return f"{len(get_modification_times(directory))} files, {count} frames labelled"

    assert_resumes_after_kills(
        partial(main, ["campaign", "import", "c", pack(returned)]), inspect_stage
    )


def test_campaign_region_import_is_atomic(data):
    """The second return of a batch merges into the labels of the first."""
    truth = open_dataset(data)
    with start_campaign("before/c", data, learner="none", test_frames=0) as campaign:
        ids = [f"{frame_id}@8m:{x}:0" for frame_id in truth.ids[:2] for x in (-1, 0)]
        out = Path(campaign.next_batch(out="returned", frames=ids).folder)
        annotate_regions(out, truth, ids[::2])
        campaign.import_labels(out)
    annotate_regions(out, truth, ids[1::2])

    def inspect_stage(directory):
        with CampaignView(directory / "c") as view:
            count = len(view.get_training_labels())
        assert count in (2, 4)
        return f"{len(get_modification_times(directory))} files, {count} regions labelled"

    assert_resumes_after_kills(partial(main, ["campaign", "import", "c", str(out)]), inspect_stage)


def run_next_batch(batch_name, *options):
    """Run `campaign next` unless `batch_name` exists, in which case it would start a later one."""
    if not Path("c/batches", batch_name).exists():
        return main(["campaign", "next", "c", *options, "--quiet"])


def test_campaign_next_on_recording_resumes_after_kill():
    recording = write_recording(Path("drive.mcap").absolute(), make_drive(6))
    Campaign.start("before/c", recording, "semantic-kitti", "none", region_size=4).close()

    work = partial(run_next_batch, "001", "--budget=4", "--cost=regions")

    def inspect_stage(directory):
        with CampaignView(directory / "c") as view:
            return f"{len(view.store.picks(view.run))} picks"

    assert_resumes_after_kills(work, inspect_stage)


def test_campaign_next_resumes_after_kill(returned):
    assert main(["campaign", "import", "before/c", str(returned)]) == 0

    work = partial(run_next_batch, "002", "--budget=3", "--device=cpu")

    def inspect_stage(directory):
        with CampaignView(directory / "c") as view:
            return (
                f"{len(view.get_rounds())} rounds, {len(view.store.get_batches(view.run))} batches"
            )

    assert_resumes_after_kills(work, inspect_stage)


def test_campaign_next_on_regions_resumes_after_kill(data):
    """The query caches the cells of a whole frame, and the class counts of it and of a region."""
    truth, learner = open_dataset(data), make_tiny_learner("patch_mlp")
    options = {"learner": learner, "strategy": None, "candidates": 2, "test_frames": 0}
    with start_campaign("before/c", data, region_size=8, **options) as campaign:
        for index, unit_id in enumerate([truth.ids[0], f"{truth.ids[1]}@8m:0:0"]):
            out = campaign.next_batch(out=f"returned-{index}", frames=[unit_id]).folder
            annotate_regions(out, truth, [unit_id])
            campaign.import_labels(out)
        campaign.train(device="cpu")

    work = partial(run_next_batch, "003", "--budget=200", "--device=cpu")

    def inspect_stage(directory):
        with CampaignView(directory / "c") as view:
            return f"{len(view.store.get_batches(view.run))} batches"

    assert_resumes_after_kills(work, inspect_stage)


def test_study_migration_resumes_after_kill():
    root = shutil.copytree(Path(__file__).parent / "stored/version-1-study", Path("v1").absolute())
    shutil.move(root / "study", "before")
    tables = json.loads((root / "expected.json").read_text("utf-8"))["tables"]
    tables["data"] = {"folder": str(root / "data")}

    def work():
        (outcome,) = run_small_study(None, "study", **tables | {"split": {}}).values()
        assert outcome["frames"] == [2, 3]

    def inspect_stage(directory):
        with Results(directory / "study") as results:
            assert len(results.rounds(results.run("bald"))) == 2
            return f"the source has {len(results.get_note('source'))} fields"

    assert_resumes_after_kills(work, inspect_stage)


def test_campaign_next_with_predictions_resumes_after_kill():
    write_three_drives(4)
    with start_outside("before/c", clip_frames=2) as campaign:
        label_batch(campaign, campaign.next_batch(3, "returned"))
    predictions = Path(write_predictions("results")).absolute()

    def work():
        if not Path("c/batches/002").exists():
            return main(
                ["campaign", "next", "c", "--budget=3", f"--predictions={predictions}", "--quiet"]
            )

    def inspect_stage(directory):
        with CampaignView(directory / "c") as view:
            assert len(view.get_prediction_keys()) == len(view.get_rounds())
            return f"{len(view.get_rounds())} rounds, {len(view.get_exported_batches())} batches"

    assert_resumes_after_kills(work, inspect_stage)


def test_migration_survives_kill_at_each_step():
    stored = Path(__file__).parent / "stored/version-1"

    def migrate(directory):
        with Campaign(directory / "campaign") as campaign:
            campaign.labelled()

    assert (
        Fork(partial(migrate, expected := shutil.copytree(stored, Path("expected")))).status() == 0
    )
    for step in itertools.count():
        directory = shutil.copytree(stored, Path(f"run-{step}"))
        if (status := Fork(partial(migrate, directory), step).status()) != KILLED:
            break
        with CampaignView(directory / "campaign") as view:
            assert len(view.labelled()) == 5
        migrate(directory)
        assert read_contents(directory) == read_contents(expected)
    assert (status, step >= 2) == (0, True)
