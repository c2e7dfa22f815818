import csv
import shutil
from pathlib import Path

import pytest
import torch

from dal3d import Scores, select
from dal3d.data import open_dataset
from dal3d.learners import load_checkpoint, save_checkpoint, score_frames, train
from dal3d.scoring.acquisition.registry import AGGREGATES, SCORES
from dal3d.scoring.results.accumulator import ScoreAccumulator
from tests.learners.scenes import make_tiny_learner, write_drive

POOL = [f"08/00000{i}" for i in range(5)]
OUTPUT_FILES = ["scores.csv", "scores.safetensors", "scores.labelled.safetensors"]


@pytest.fixture
def score(drives, checkpoints):
    return ["score", drives, "--model", checkpoints[0]]


@pytest.fixture
def scored_ids(monkeypatch):
    """A list that receives the id of each frame on which a model runs."""
    recorded_ids, add_batch = [], ScoreAccumulator.add_batch

    def record_batch(self, positions, ids, *args):
        recorded_ids.extend(ids)
        add_batch(self, positions, ids, *args)

    monkeypatch.setattr(ScoreAccumulator, "add_batch", record_batch)
    return recorded_ids


@pytest.fixture
def damaged(drives):
    """Copy `drives` to damaged/, truncate frame 08/000003, and return its path."""
    shutil.copytree(drives, "damaged")
    path = Path("damaged/sequences/08/velodyne/000003.bin")
    path.write_bytes(path.read_bytes()[:-3])
    return path


def read_rows(path="scores.csv"):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_score_prints_best_unlabelled_frames(run, score):
    output = run(*score, "--budget=3", "--strategy=top_k")
    assert [row["id"] for row in read_rows()] == POOL
    best = sorted(read_rows(), key=lambda row: -float(row["score"]))[:3]
    assert output.out == "".join(f"{row['id']}\n" for row in best)
    assert "Excluding 4 labelled frames" in output.err
    assert run("select", "scores.csv", "--budget=3", "--strategy=top_k").out == output.out

    Path("sent.txt").write_text(output.out)
    remaining = run("select", "scores.csv", "--exclude=sent.txt")
    assert sorted(remaining.out.split() + output.out.split()) == POOL
    assert "No more frames fit: the picks cost 2 of 10 frames" in remaining.err
    assert "scores.csv has no classes or embeddings" in remaining.err


@pytest.mark.parametrize(
    ("arguments", "frame_count"),
    [(["--include-labelled"], 9), (["--drive=00"], 4), (["--split=val"], 5), (["--frames=ids"], 2)],
)
def test_pool_filter_options(arguments, frame_count, run, score):
    Path("ids").write_bytes(b"\xef\xbb\xbf08/000004 \r\n\r\n08/000001\r\n08/000004")
    assert len(run(*score, *arguments).out.split()) == len(read_rows()) == frame_count


@pytest.mark.parametrize("members", [1, 2])
def test_options_and_ensembles_match_library_scores(members, run, drives, checkpoints, device):
    options = {"score": "margin", "aggregate": "max", "passes": 3, "seed": 5}
    arguments = [f"--{name}={value}" for name, value in options.items()]
    arguments += [f"--model={path}" for path in checkpoints[:members]]
    output = run("score", drives, *arguments, f"--device={device}", "--out=all.safetensors")
    models = [load_checkpoint(path, device) for path in checkpoints[:members]]
    frames = open_dataset(drives)
    expected = score_frames(models, frames.subset(POOL), **options)
    labelled = score_frames(models, [frame for frame in frames if frame.labelled], **options)
    saved = Scores.load("all.safetensors")
    torch.testing.assert_close(saved.values, expected.values)
    assert output.out.split() == select(saved, 10, labelled=labelled)


def test_weighted_score_sum(run, score):
    run(*score, "--score=bald=1, margin=0.5", "--passes=2", "--out=sum.safetensors")
    assert Scores.load("sum.safetensors").settings["score"] == {"bald": 1, "margin": 0.5}


@pytest.mark.parametrize("name", OUTPUT_FILES)
def test_existing_files_require_overwrite(name, run, refused, score, checkpoints):
    Path(name).write_text("existing")
    assert "--overwrite" in refused(*score)
    assert "replace the checkpoint" in refused(*score, "--overwrite", "--out", checkpoints[0])
    assert Path(name).read_text() == "existing"
    run(*score, "--overwrite")
    assert len(read_rows()) == 5


def test_corrupt_frame_raises_or_is_skipped(run, refused, checkpoints, damaged):
    command = ["score", "damaged", "--model", checkpoints[0]]
    error = refused(*command)
    assert "08/000003" in error
    assert "--on-error skip" in error
    output = run(*command, "--on-error=skip")
    assert sorted(output.out.split()) == POOL[:3] + POOL[4:]
    assert "Skipped 08/000003" in output.err
    assert [row["id"] for row in read_rows() if row["error"]] == ["08/000003"]


def test_score_resumes_by_default(run, refused, score, drives, checkpoints, damaged, scored_ids):
    command = ["score", "damaged", "--model", checkpoints[0]]
    refused("score", "damaged", "--model", checkpoints[1])
    refused(*command)
    assert len(list(Path("scores.csv.progress").iterdir())) == 2
    shutil.copy(drives / damaged.relative_to("damaged"), damaged)
    scored_ids.clear()
    output = run(*command).out
    assert POOL[0] not in scored_ids
    assert POOL[3] in scored_ids
    assert output == run(*score, "--out=expected.csv").out
    torch.testing.assert_close(*(Scores.load(p).values for p in ("scores.csv", "expected.csv")))
    assert {path.name for path in Path().iterdir()} == {"damaged", "expected.csv", *OUTPUT_FILES}


def test_partial_results_of_changed_scans_are_discarded(run, refused, checkpoints, damaged):
    command = ["score", "damaged", "--model", checkpoints[0]]
    refused(*command)
    for name in ("000000", "000003"):
        shutil.copy(damaged.with_stem("000004"), damaged.with_stem(name))
    run(*command)
    assert float(read_rows()[0]["score"]) == pytest.approx(float(read_rows()[4]["score"]))


def test_workers_do_not_change_scores(run, checkpoints, damaged):
    command = ["score", "damaged", "--model", checkpoints[0], "--on-error=skip"]
    assert run(*command, "--workers=1", "--out=workers.csv").out == run(*command).out
    assert read_rows("workers.csv") == read_rows()


def test_resume_scores_only_remaining_frames(
    run, refused, score, drives, checkpoints, damaged, scored_ids
):
    command = ["score", "damaged", "--model", checkpoints[0], "--resume=work", "--batch-size=1"]
    assert "08/000003" in refused(*command)
    shutil.copy(drives / damaged.relative_to("damaged"), damaged)
    shutil.copy(damaged, damaged.with_stem("000001"))
    scored_ids.clear()
    run(*command)
    assert [i for i in scored_ids if i in POOL] == [POOL[1], *POOL[3:]]
    shutil.copy(drives / damaged.relative_to("damaged").with_stem("000001"), damaged.parent)
    assert run(*command).out == run(*score).out
    torch.testing.assert_close(*(Scores.load(p).values for p in ("work/scores.csv", "scores.csv")))

    assert "--resume work holds scores made with other settings" in refused(*command, "--seed=1")
    assert "weights" in refused("score", "damaged", "--model", checkpoints[1], "--resume=work")
    assert "folder" in refused(*score, "--resume=work")


def test_two_ranks_match_single_process(run, torchrun, score):
    assert torchrun(*score, "--out=shared.csv") == run(*score, "--device=cpu").out.split()
    torch.testing.assert_close(*(Scores.load(p).values for p in ("shared.csv", "scores.csv")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget=-1"], "--budget"),
        (["--bugdet=1"], "--budget"),
        (["--strategy=best"], "greedy"),
        (["--strategy=power", "--set=alpha=1"], "it has beta"),
        (["--set=beta"], "KEY=NUMBER"),
        (["--cost=hours"], "frames, boxes, regions or points"),
        (["--strategy=badge"], "for classifiers"),
        (["--score=bald=1,margin"], "KEY=NUMBER"),
        (["--score=bald=1,bald=2"], "each score once"),
        (["--score=balds"], "bald"),
        (["--aggregate=median"], "mean"),
        (["--passes=1"], "at least 2 passes"),
        (["--batch-size=0"], "batch_size"),
        (["--model=missing"], "missing: no such file"),
        (["--model", __file__], "not a dal3d checkpoint"),
        (["--resume", __file__], "must name a directory"),
        (["--out=scores.xlsx"], ".csv or .safetensors"),
    ],
)
def test_invalid_options_write_nothing(arguments, message, refused, score):
    assert message in refused(*score, *arguments)
    assert not list(Path().iterdir())


def test_real_scans_end_to_end(run, refused, sample_data):
    directory = sample_data / "semantic-kitti"
    run("train", directory, "--drive=04", "--steps=2", "--set=batch_size=1", "--set=width=128")
    picks = run(
        "score", directory, "--split=val", "--model=model.safetensors", "--budget=4"
    ).out.split()
    assert len({*picks}) == 4
    assert {*picks} < {row["id"] for row in read_rows()} == {f"08/00000{i}" for i in range(10)}

    Path("other").mkdir()
    shutil.copy(sample_data / "formats" / "nuscenes.pcd.bin", "other")
    for on_error in ("raise", "skip"):
        arguments = ["--model=model.safetensors", "--out=other.csv", "--on-error", on_error]
        assert "does not fit the sensor 'kitti'" in refused("score", "other", *arguments)


def test_registered_functions_run_by_name(run, score, monkeypatch):
    monkeypatch.setattr(SCORES, "_functions", {"two": lambda passes: 2 * passes[0].sum(1)})
    monkeypatch.setattr(AGGREGATES, "_functions", {"triple_max": lambda cells: 3 * cells.max()})
    run(*score, "--score=two", "--aggregate=triple_max", "--passes=2")
    assert Scores.load("scores.safetensors").values.sub(6).abs().max() < 1e-3


def test_score_picks_regions_within_point_budget(run, refused, drives, checkpoints):
    command = ["score", drives, "--model", checkpoints[0], "--passes=3"]
    budget = ["--budget=0.1", "--cost=points"]
    picks = run(*command, "--region-size=4", *budget).out
    scores, frames = Scores.load("scores.safetensors"), open_dataset(drives)
    regions = list(map(scores.get_region, picks.split()))
    point_count = sum(region.contains(frames[region.frame_id].points).sum() for region in regions)
    assert 0.09 < point_count / scores.point_counts.sum() <= 0.1
    assert run("select", "scores.safetensors", *budget).out == picks
    assert len(run("select", "scores.csv", "--budget=3", "--strategy=top_k").out.split()) == 3
    assert "--region-size" in refused(*command, *budget, "--overwrite")


def test_score_gives_all_passes_to_picks(run):
    write_drive(Path("data"), "00", 2)
    write_drive(Path("data"), "08", 32, labelled=False)
    model = train(make_tiny_learner("salsanext", steps=2), open_dataset("data")[:2])
    save_checkpoint(model, "model.safetensors")
    options = "--passes=5", "--screening-passes=2", "--budget=2", "--batch-size=32"
    picks = run("score", "data", "--model=model.safetensors", *options).out
    scores = Scores.load("scores.safetensors")
    assert [scores.pass_counts[scores.ids.index(name)] for name in picks.split()] == [5, 5]
    assert scores.pass_counts.median() == 2
    assert run("select", "scores.safetensors", "--budget=2").out == picks
