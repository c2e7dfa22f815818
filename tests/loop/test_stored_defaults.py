"""A run resumes with the defaults that it stored, whatever those of the release are."""

from dataclasses import replace

from dal3d.loop import SCORING_OPTIONS, Results
from dal3d.selection import SELECTORS
from tests.learners.objects import write_images
from tests.loop.study_fixtures import run_small_study


def test_resumed_study_and_its_new_seeds_use_stored_defaults(images, tmp_path, monkeypatch):
    greedy, strategies = SELECTORS["greedy"], {"default": {"passes": 3}}
    with monkeypatch.context() as patch:
        patch.setitem(SELECTORS, "greedy", replace(greedy, learner_score=None))
        patch.setitem(greedy.choose.__kwdefaults__, "novelty", 0.0)
        expected = run_small_study(images, tmp_path / "old", strategies=strategies, seeds=2)
        run_small_study(images, tmp_path / "resumed", strategies=strategies, stop={"rounds": 1})
    assert run_small_study(images, tmp_path / "resumed", strategies=strategies, seeds=2) == expected
    run_small_study(images, tmp_path / "new", strategies=strategies)
    for name, score in ("resumed", "bald"), ("new", "margin"):
        with Results(tmp_path / name) as results:
            assert results.load_scores(results.run("default"), 2).settings["score"] == {score: 1}


def test_only_new_runs_screen_the_pool(tmp_path_factory, tmp_path, monkeypatch):
    images = write_images(tmp_path_factory.mktemp("images"), 60)
    strategies = {"default": {"passes": 12, "score": "least_confidence"}}
    with monkeypatch.context() as patch:  # As a release without the option stored its run.
        options = tuple(name for name in SCORING_OPTIONS if name != "screening_passes")
        patch.setattr("dal3d.loop.config.SCORING_OPTIONS", options)
        run_small_study(images, tmp_path / "old", strategies=strategies, stop={"rounds": 1})
    for name, pass_counts in ("old", [12]), ("new", [4, 12]):
        run_small_study(images, tmp_path / name, strategies=strategies)
        with Results(tmp_path / name) as results:
            scores = results.load_scores(results.run("default"), 2)
            assert scores.pass_counts.unique().tolist() == pass_counts
