import tomllib
from pathlib import Path

import pytest

from dal3d.loop import make_study, read_study
from tests.loop.study_fixtures import LEARNER, make_study_tables

PAPERS = Path(__file__).parents[3] / "studies" / "papers"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seed": 3}, "did you mean 'seeds'"),
        ({"strategy": {}}, "did you mean 'strategies'"),
        ({"stop": {"round": 3}}, r"\[stop\] .*did you mean 'rounds'"),
        ({"split": {"fold": 3}}, r"\[split\] .*did you mean 'folds'"),
        ({"data": {"simulate": {"drive": 3}}}, r"\[data\] .*did you mean 'drives'"),
        ({"learner": LEARNER | {"step": 3}}, r"\[learner\] .*did you mean 'steps'"),
        ({"strategies": {"randon": {}}}, "did you mean 'random'"),
        ({"strategies": {"mine": {}}}, 'needs a line like select = "top_k"'),
        ({"strategies": {"top_k": {"pases": 3}}}, r"\[strategies.top_k\] .*did you mean 'passes'"),
        ({"strategies": {"top_k": {"query": {"sise": 3}}}}, "did you mean 'size'"),
        ({"strategies": {"top_k": {"score": "balt"}}}, r"\[strategies.top_k\] score must be"),
        ({"strategies": {"top_k": {"passes": "20"}}}, "passes must be an integer"),
        ({"strategies": {"top_k": {"outliers": "1%"}}}, r"\[strategies.top_k\] outliers must be"),
        ({"strategies": {"top_k": {"class_weights": {"car": 2}}}}, "class_weights must be a list"),
        ({"strategies": {"random": {"passes": 3}}}, "runs no model"),
        ({"strategies": {"top_k": {"members": 2, "passes": 3}}}, "members or passes, not both"),
        ({"strategies": {"top_k": {"members": 2, "dropout": {"1": 0.2}}}}, "members or dropout"),
        ({"strategies": ["random"]}, "must be a table"),
        ({"strategies": {}}, "no strategy"),
        ({"query": {"size": 0}}, "1 or more"),
        ({"query": {"size": 5, "growth": 2}}, "not both"),
        ({"start": {}}, "needs size or per_class"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"seeds": 10**9}, "from 1 to 1000"),
        ({"measure": {"points": [2], "full": False}}, "need full = true"),
    ],
)
def test_invalid_table_raises(overrides, message):
    with pytest.raises(ValueError, match=message):
        make_study(make_study_tables("data", **overrides))


def test_strategy_overrides_shared_tables():
    overrides = {"select": "random", "query": {"growth": 2}, "learner": {"steps": 9}}
    config = make_study(make_study_tables("data", strategies={"own": overrides})).loop_configs[
        "own"
    ]
    assert (config.query.size, config.query.growth) == (None, 2)
    assert (config.learner.recipe.steps, config.learner.hidden) == (9, 8)


def test_default_seeds_cover_each_fold_once():
    study = make_study(
        {key: table for key, table in make_study_tables("data").items() if key != "seeds"}
    )
    assert study.seeds == tuple(range(study.split.folds)) == (0, 1, 2, 3, 4)


def test_none_unsets_value():
    tables = {"query": {"size": "none", "growth": 2}, "split": {"test": "none"}}
    study = make_study(make_study_tables("data", **tables))
    assert (study.loop_configs["bald"].query.size, study.split.test) == (None, None)


@pytest.mark.parametrize(
    ("line", "message"), [('folder = "C:\\data"', "single quotes"), ("columns =\xa05", r"=\\xa05")]
)
def test_toml_error_quotes_line(tmp_path, line, message):
    (path := tmp_path / "study.toml").write_text(f"[data]\n{line}\n", "utf-8")
    with pytest.raises(ValueError, match=rf"study\.toml: .*line 2.*{message}"):
        read_study(path)


def test_read_study_accepts_crlf_and_relative_paths(tmp_path):
    text = (PAPERS / "thesis-5.2.1-frozen.toml").read_text() + '[data]\nfolder = "../raw"\n'
    (path := tmp_path / "study.toml").write_text(text, "utf-8-sig", newline="\r\n")
    study = read_study(path)
    assert study.data.folder == str(tmp_path.parent / "raw")
    assert study.loop_configs["sum"].learner.frozen == str(tmp_path / "detector.safetensors")


@pytest.mark.parametrize("path", sorted(PAPERS.parent.glob("*.toml")), ids=lambda path: path.stem)
def test_project_studies_are_documented_with_random_baseline(path):
    study = read_study(path)
    assert all(map(study.get_baseline, study.loop_configs))
    pages = PAPERS.parents[1].glob("docs/*.md")
    assert any(path.name in page.read_text(encoding="utf-8") for page in pages)


@pytest.mark.parametrize("path", sorted(PAPERS.glob("*.toml")), ids=lambda path: path.stem)
def test_paper_studies_have_explicit_settings_and_matching_baselines(path):
    study = read_study(path)
    assert tomllib.loads(path.read_text())["learner"]["preset"] == "paper"
    assert path.name in (PAPERS.parents[1] / "docs" / "papers.md").read_text(encoding="utf-8")
    for name, config in study.loop_configs.items():
        baseline = study.loop_configs[study.get_baseline(name)]
        for part in ("learner", "start", "query"):
            assert getattr(baseline, part) == getattr(config, part)
        if config.strategy.needs_model:
            assert config.strategy.select == "top_k"
            assert config.strategy.scoring.keys() >= {"score", "aggregate"}
