import json
import re
import shlex
from pathlib import Path
from unittest.mock import Mock

import pytest

from dal3d.cli import main
from dal3d.loop import Results, Store
from dal3d.loop.study import demo
from dal3d.report import read_report
from tests.learners.objects import write_images

STUDIES_PAGE = Path(__file__).parents[2] / "docs" / "studies.md"
STUDY = """
seeds = 2
split = { by = "published", test = "test" }
start = { size = 6 }
query = { size = 12 }
measure = { levels = [0, 1.5] }
strategies = { random = {}, top_k = { passes = 2 } }
[learner]
name = "fashion_cnn"
channels = 2
hidden = 8
batch_size = 8
steps = 8
learning_rate = 0.05
"""


def shrink_study(text):
    """Return the study in `text` with fewer seeds, scans and steps."""
    for name, value in ("seeds", 1), ("drives", 3), ("frames", 10), ("width", 256), ("rounds", 1):
        text = re.sub(rf"\b{name} = \d+", f"{name} = {value}", text)
    text = re.sub(r"steps = \d+\n", "", text).replace("[learner]", "[learner]\nsteps = 3")
    return re.sub(r"size = (\[.*?\]|\d+)", "size = 4", text)


def test_run_results_and_distil_agree(run, refused):
    write_images(Path("images"), 30)
    Path("tiny.toml").write_text(STUDY)
    assert "pass --data" in refused("run", "tiny.toml")
    assert "no such directory" in refused("run", "tiny.toml", "--data=missing")
    assert not Path("runs").exists()
    first_seed = run("run", "tiny.toml", "--data=images", "--seed=1")
    assert "seed 1, top_k, round 2: 30 frames, balanced_accuracy 0." in first_seed.err
    assert "2 of 4 runs are unfinished" in first_seed.err

    output = run("run", "tiny.toml", "--data=images", "--quiet")
    assert "round" not in output.err
    rows = [" ".join(line.split()) for line in output.out.splitlines() if line.startswith("top_k")]
    assert rows[0].startswith("top_k 0.000 2/2 6 0% ")
    assert rows[1] == "top_k 1.500 0/2 >30 - -"
    assert rows[2].startswith("top_k random ")
    assert run("results", "runs/tiny").out == output.out

    def read_json_results(*options):
        return json.loads(run("results", "runs/tiny", "--json", *options).out)

    rounds, curves = (
        read_json_results("--rounds", "--metric=accuracy"),
        read_json_results("--curves", "--metric=accuracy"),
    )
    assert [row["frames"] for row in curves] == [6, 18, 30, 30] * 2
    assert all(Path(row["checkpoint"]).is_file() for row in rounds)
    full = [row["value"] for row in rounds if row["round"] == "full"]
    assert min(full) > 0.3
    assert curves[3]["value"] == pytest.approx(sum(full) / 4)
    assert read_json_results("--metric=accuracy", "--points=5")[0]["value"] == pytest.approx(
        sum(full) / 4 - 0.05
    )
    assert "did you mean 'accuracy'" in refused("results", "runs/tiny", "--metric=acuracy")

    run("distil", "runs/tiny", "--share=1", "--strategy=top_k", "--seed=0", "--metric=accuracy")
    top_k_rounds = [row for row in rounds if (row["strategy"], row["seed"]) == ("top_k", 0)]
    min_frame_count = min(
        row["frames"] for row in top_k_rounds if row["value"] >= top_k_rounds[-1]["value"]
    )
    with Results("runs/tiny") as results:
        picks = results.picks(results.run("top_k"))[:min_frame_count]
    assert Path("distilled.txt").read_text().split() == sorted(pick.id for pick in picks)
    assert "--overwrite" in refused("distil", "runs/tiny")
    assert "no round reached 9" in refused("distil", "runs/tiny", "--share=9", "--out=other.txt")


def test_run_reports_missing_settings_and_interruption(run, refused, monkeypatch, capsys):
    write_images(Path("images"), 9)
    text = STUDY.replace("seeds = 2", "seeds = 1").replace("random = {}, ", "")
    Path("tiny.toml").write_text(text.replace('test = "test"', 'test = "20%"'))
    assert "[split] test: split must be train or test" in refused(
        "run", "tiny.toml", "--data=images"
    )
    Path("tiny.toml").write_text(text.replace("levels = [0, 1.5]", "full = false"))
    with monkeypatch.context() as patch:
        patch.setattr("dal3d.loop.Loop.learn", Mock(side_effect=KeyboardInterrupt))
        assert main(["run", "tiny.toml", "--data=images"]) == 130
    assert "run again to resume" in capsys.readouterr().err
    assert (
        run("run", "tiny.toml", "--data=images").out == run("results", "runs/tiny", "--curves").out
    )
    assert "add [strategies.random]" in run("results", "runs/tiny", "--level=0").err
    with Store("campaign") as store:
        store.set_note("campaign", {})
    assert "dal3d campaign status" in refused("results", "campaign")


def test_studies_page_examples_run(run):
    blocks = re.findall(r"```(\w+)\n(.*?)```", STUDIES_PAGE.read_text(encoding="utf-8"), re.S)
    for kind, code in blocks:
        code = re.sub(r"(share[ =])0\.\d+", r"\g<1>0.001", code)
        if kind == "toml":
            Path("study.toml").write_text(shrink_study(code))
        elif kind == "sh":
            for line in code.splitlines():
                run(*shlex.split(line)[1:], *["--steps=2"] * (" train " in line))
        else:
            exec(code, {})
    assert len(Path("subset.txt").read_text().split()) in (4, 8)
    assert Path("model.safetensors").is_file()


def test_demo_prints_picks_and_resumes(run, monkeypatch):
    Path("small.toml").write_text(shrink_study(demo.STUDY_PATH.read_text(encoding="utf-8")))
    monkeypatch.setattr(demo, "STUDY_PATH", Path("small.toml"))
    output = run("demo", "--out=out").out
    assert "The data is simulated." in output
    assert "out/report.html\n`dal3d demo --regions`" in output
    with Results("out") as results:
        states = results.get_states(results.run("default"))
    sent = [name for name, state in states.items() if state == "sent"]
    assert sorted(re.findall(r"^\d{6}", output, re.M)) == sent
    assert len(sent) == 4
    report = Path("out/report.html").read_text("utf-8")
    assert all(name in report for name in sent)
    assert "<h2>Trajectories</h2>" in report
    assert max(map(len, output.splitlines())) <= 100
    assert not re.search(r"class \d", output)
    monkeypatch.setattr("dal3d.report.write_report", lambda directory: directory / "report.html")

    with Path("out/study.toml").open("a") as file:
        file.write("[strategies.even]\n")
    assert run("demo", "--out=out").out == output
    log = run("run", "out/study.toml", "--out=out").err
    assert set(re.findall(r"seed 0, (\w+)", log)) == {"even"}


def test_regions_demo_prints_regions_and_distils_by_points(run, monkeypatch):
    text = demo.REGIONS_STUDY_PATH.read_text(encoding="utf-8")
    for name, value in ("seeds", 1), ("drives", 2), ("frames", 2), ("width", 64), ("steps", 1):
        text = re.sub(rf"\b{name} = \d+", f"{name} = {value}", text)
    text = text.replace("rounds = 2", "rounds = 1").replace("size = 4000", "size = 200")
    Path("small.toml").write_text(text.replace("8000, 24000", "200"))
    monkeypatch.setattr(demo, "REGIONS_STUDY_PATH", Path("small.toml"))
    monkeypatch.setattr("dal3d.report.write_report", lambda directory: directory / "report.html")
    output = run("demo", "--regions").out
    with Results("dal3d-demo-regions") as results:
        states = results.get_region_states(default_run := results.run("default"))
        point_count = results.rounds(default_run)[0].points
    sent_ids = {unit_id for unit_id, state in states.items() if state == "sent"}
    printed_ids = re.findall(r"^\S+@\S+", output, re.M)
    assert len(sent_ids.intersection(printed_ids)) == min(len(sent_ids), 10) > 0
    assert max(map(len, output.splitlines())) <= 100
    assert f": {point_count} of " in run("distil", "dal3d-demo-regions", "--share=0.001").out
    charts = read_report("dal3d-demo-regions", pictures=0).charts
    assert sum(charts["class-counts"].plot.args[0]["default"]) == pytest.approx(400, abs=40)
