import dataclasses
import shutil

import pytest
import torch

from dal3d.learners import Model, load_checkpoint
from dal3d.loop import LockBusyError, Results, Store, make_study, run_study
from dal3d.loop.storage import score_sample
from dal3d.loop.study import runner
from dal3d.metrics import Confusion
from dal3d.selection import SELECTORS, pick
from tests.learners.objects import write_images, write_objects
from tests.learners.scenes import TINY, write_drive
from tests.loop.study_fixtures import (
    BALD,
    LEARNER,
    make_study_tables,
    read_outcome,
    run_small_study,
)
from tests.selection.score_fixtures import make_simulated_scores

RANDOM = {"strategies": {"random": {}}}
INITIAL_ROUND_ONLY = RANDOM | {"stop": {"rounds": 0}, "measure": {"full": False}}
FRUSTUM = {"name": "frustum", "channels": 1, "hidden": 8, "steps": 1, "batch_size": 2}
NO_FULL = {"measure": {"full": False}}


def get_picked_ids(outcome, batch=None):
    return [item.id for item in outcome["picks"] if batch in (None, item.batch)]


def test_strategies_share_initial_set_and_cached_models(images, tmp_path, training_calls):
    outcome = run_small_study(images, tmp_path, seeds=2)
    assert sorted(len(frames) for _, frames in training_calls) == sorted(
        [6, 10, 10, 14, 14, 30] * 2
    )
    for seed in (0, 1):
        random, bald = outcome["random", seed], outcome["bald", seed]
        assert get_picked_ids(random, 0) == get_picked_ids(bald, 0)
        assert get_picked_ids(random, 1) != get_picked_ids(bald, 1)
        assert len(set(get_picked_ids(bald))) == 14
    assert get_picked_ids(outcome["random", 0], 0) != get_picked_ids(outcome["random", 1], 0)
    assert all(name.startswith("train/") for _, frames in training_calls for name in frames)
    with Results(tmp_path) as results:
        bald = results.run("bald", 1)
        scores = results.load_scores(bald, 1)
        assert len(scores) == 24
        best = [scores.ids[row] for row in scores.values.argsort(descending=True, stable=True)[:4]]
        assert best == get_picked_ids(outcome["bald", 1], 1)
        assert results.load_scores(results.run("random"), 1) is None
        assert results.get_training_ids(bald, results.rounds(bald)[2]) == training_calls[-1][1]


def test_extended_study_trains_only_new_rounds(images, tmp_path, training_calls):
    run_small_study(images, tmp_path / "grown", **RANDOM, stop={"rounds": 1})
    additions = [(RANDOM, 1), (RANDOM, 0), ({}, 2), ({"seeds": 2}, 6)]
    for overrides, new in additions:
        training_calls.clear()
        grown = run_small_study(images, tmp_path / "grown", **overrides)
        assert len(training_calls) == new
    assert grown == run_small_study(images, tmp_path / "whole", seeds=2)


@pytest.mark.parametrize(
    ("overrides", "frames", "reason"),
    [
        ({"stop": {"rounds": 0}}, [6], "rounds"),
        ({"stop": {"budget": 13}}, [6, 10], "budget"),
        ({"stop": {"target": 0.0}}, [6], "target"),
        ({"stop": {}, "query": {"growth": 3}}, [6, 18, 30], "pool"),
        ({"stop": {"rounds": 3}, "query": {"size": [1, 2]}}, [6, 7, 9, 11], "rounds"),
    ],
)
def test_stop_criteria_end_run(images, tmp_path, overrides, frames, reason):
    outcome = run_small_study(images, tmp_path, **RANDOM, **NO_FULL, **overrides)["random", 0]
    assert (outcome["frames"], outcome["stopped"]) == (frames, reason)


def test_loss_metric_is_minimised(images, tmp_path, monkeypatch):
    losses = iter([0.9, 0.4, 0.3])
    monkeypatch.setattr(Model, "evaluate", lambda *_: {"loss": next(losses)})
    assert run_small_study(images, tmp_path, **RANDOM, stop={"target": 0.5})["random", 0][
        "frames"
    ] == [6, 10]
    with Results(tmp_path, shares=[2]) as results:
        assert results.savings()[0].frames.needed == pytest.approx(6 + 4 * 0.3 / 0.5)


def test_per_class_start_is_balanced(images, tmp_path):
    outcome = run_small_study(
        images, tmp_path, **RANDOM, **NO_FULL, start={"per_class": 2}, stop={"rounds": 0}
    )
    assert sorted(int(name[-5:]) % 3 for name in get_picked_ids(outcome["random", 0])) == [
        0,
        0,
        1,
        1,
        2,
        2,
    ]


def test_incremental_training_starts_from_last_round(images, tmp_path, training_calls):
    outcome = run_small_study(
        images, tmp_path, **RANDOM, **NO_FULL, query={"size": 4, "incremental": True}
    )
    assert [isinstance(start, Model) for start, _ in training_calls] == [False, True, True]
    (key,) = outcome["random", 0]["models"][1]
    before = load_checkpoint(tmp_path / "models" / f"{key}.safetensors", "cpu")
    torch.testing.assert_close(
        training_calls[2][0].network.state_dict(), before.network.state_dict()
    )


def test_first_ensemble_member_equals_single_model(images, tmp_path):
    strategies = {"random": {}, "ensemble": {"select": "top_k", "members": 3}}
    outcome = run_small_study(
        images, tmp_path, **NO_FULL, strategies=strategies, stop={"rounds": 1}
    )
    members = outcome["ensemble", 0]["models"][0]
    assert len(set(members)) == 3
    assert members[:1] == outcome["random", 0]["models"][0]
    with Results(tmp_path) as results:
        assert results.load_scores(results.run("ensemble"), 1).settings["passes"] == 3


def test_candidates_limit_scored_frames(images, tmp_path):
    run_small_study(
        images, tmp_path, **NO_FULL, strategies={"bald": BALD}, query={"size": 4, "candidates": 9}
    )
    with Results(tmp_path) as results:
        assert [batch.scored for batch in results.get_batches(results.run("bald"))] == [0, 9, 9]


def test_baseline_matches_overridden_learner(images, tmp_path, training_calls):
    wide = {"learner": {"hidden": 9}}
    strategies = {"random": {}, "bald": BALD | wide, "wide": {"select": "random"} | wide}
    run_small_study(images, tmp_path, strategies=strategies, stop={"rounds": 0})
    assert [start.hidden for start, _ in training_calls] == [8, 8, 9, 9]
    with Results(tmp_path) as results:
        assert results.get_baseline("bald") == "wide"


def test_pretrained_weights_are_identified_by_content(images, tmp_path, training_calls):
    first, last = run_small_study(images, tmp_path / "a", **RANDOM, **NO_FULL)["random", 0][
        "models"
    ][::2]

    def run_from(key, name):
        shutil.copy(tmp_path / "a" / "models" / f"{key}.safetensors", tmp_path / name)
        start = {"size": 6, "weights": str(tmp_path / name)}
        return run_small_study(images, tmp_path / "b", **RANDOM, **NO_FULL, start=start)

    assert run_from(*first, "one") == run_from(*first, "moved")
    pretrained = load_checkpoint(tmp_path / "one", "cpu").network.state_dict()
    torch.testing.assert_close(training_calls[-1][0].network.state_dict(), pretrained)
    with pytest.raises(ValueError, match=r"start\.weights"):
        run_from(*last, "one")


def test_changed_settings_are_rejected_without_data_loss(images, tmp_path, monkeypatch):
    directory = tmp_path / "results"
    before = run_small_study(images, directory)
    moved = shutil.copytree(images, tmp_path / "moved")
    assert run_small_study(moved, directory) == before
    for overrides, message in (
        ({"learner": LEARNER | {"steps": 4}}, "learner.steps: 3 there, 4 here"),
        ({"query": {"size": 5}}, "size of query 1: 4 there, 5 here"),
        ({"strategies": {"bald": BALD | {"passes": 4}}}, "strategy.scoring"),
        ({"split": {"by": "random", "test": 9}}, "another split"),
        ({"data": {"folder": str(write_images(tmp_path / "more", 31))}}, "another data"),
    ):
        with pytest.raises(ValueError, match=message):
            run_small_study(images, directory, **overrides)

    top_k = SELECTORS["top_k"]
    updated_selector = dataclasses.replace(top_k, choose=lambda state, new=1: top_k.choose(state))
    monkeypatch.setitem(SELECTORS, "top_k", updated_selector)
    assert run_small_study(images, directory) == before
    monkeypatch.setitem(SELECTORS, "top_k", dataclasses.replace(top_k, scoring={"nms_iou": 0.2}))
    assert run_small_study(images, directory) == before
    assert read_outcome(directory) == before


@pytest.mark.parametrize(("old", "new"), [("Car", "Van"), (" 1.70 ", " 1.71 ")])
def test_edited_labels_are_detected(tmp_path, monkeypatch, old, new):
    monkeypatch.setattr("dal3d.loop.data_source._FINGERPRINT_FRAME_COUNT", 1)
    data, tables = write_objects(tmp_path / "data", 8), {"split": {"by": "random", "test": 3}}
    tables |= INITIAL_ROUND_ONLY | {"learner": FRUSTUM, "start": {"size": 4}}
    before = run_small_study(data, tmp_path / "results", **tables)
    file = next(path for path in sorted(data.glob("label_2/*")) if old in path.read_text())
    file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert run_small_study(data, tmp_path / "results", **tables) == before
    file.write_text(file.read_text("utf-8").replace(old, new, 1), "utf-8")
    with pytest.raises(ValueError, match="another set of labels"):
        run_small_study(data, tmp_path / "results", **tables)
    assert read_outcome(tmp_path / "results") == before


def test_data_is_replaceable_before_first_round(images, tmp_path):
    directory, wrong = tmp_path / "results", write_objects(tmp_path / "objects", 8)
    with pytest.raises(ValueError, match=r"has no image.*\n\(strategy random, seed 0\)"):
        run_small_study(wrong, directory, **INITIAL_ROUND_ONLY, split={"by": "random"})
    with Store(directory) as store, store.lock_seed(0), pytest.raises(LockBusyError):
        run_small_study(images, directory, **INITIAL_ROUND_ONLY)
    assert run_small_study(images, directory, **INITIAL_ROUND_ONLY) == run_small_study(
        images, tmp_path / "new", **INITIAL_ROUND_ONLY
    )


def test_simulation_is_replaceable_before_first_round(tmp_path):
    scenes = {"drives": 2, "frames": 1, "width": 16}
    with pytest.raises(ValueError, match="frustum is for the KITTI object layout"):
        run_small_study(
            None,
            tmp_path,
            **INITIAL_ROUND_ONLY,
            split={},
            learner=FRUSTUM,
            data={"simulate": scenes},
        )
    data = {"simulate": scenes | {"layout": "kitti-object"}}
    with pytest.raises(ValueError, match="has no image"):
        run_small_study(None, tmp_path, **INITIAL_ROUND_ONLY, split={}, data=data)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"learner": LEARNER | {"steps": 1}}, "other settings"), ({"split": {}}, "another split")],
)
def test_study_fails_if_replaced_before_locking(images, tmp_path, monkeypatch, overrides, message):
    def run_after_other_study(seed_runner, seed):
        monkeypatch.undo()
        run_small_study(images, tmp_path, **INITIAL_ROUND_ONLY, **overrides)
        return seed_runner(seed)

    monkeypatch.setattr(runner._SeedRunner, "__call__", run_after_other_study)
    with pytest.raises(ValueError, match=message):
        run_small_study(images, tmp_path, **INITIAL_ROUND_ONLY)


def test_study_rejects_campaign_directory(images, tmp_path):
    with Store(tmp_path) as store:
        store.add_run("campaign", 0, {})
    before = (tmp_path / "state.sqlite").read_bytes()
    with pytest.raises(FileExistsError, match="holds a campaign"):
        run_small_study(images, tmp_path)
    assert (tmp_path / "state.sqlite").read_bytes() == before


def test_settings_are_replaceable_before_first_query(images, tmp_path, training_calls):
    with pytest.raises(ValueError, match="boxes"):
        run_small_study(images, tmp_path, strategies={"bald": BALD | {"score": "total_variance"}})
    assert run_small_study(images, tmp_path)["bald", 0]["frames"] == [6, 10, 14]
    assert len(training_calls) == 6


def test_seeds_argument_runs_subset(images, tmp_path):
    study = make_study(make_study_tables(images, seeds=[3, 5], stop={"rounds": 0}, **RANDOM))
    with run_study(study, tmp_path, seeds=[5], progress=False, device="cpu") as results:
        assert [item.stopped for item in results.get_runs()] == [None, "rounds"]
        assert results.savings()[0].frames.seeds == 1
    with pytest.raises(ValueError, match="no seed '4'"):
        run_study(study, tmp_path, seeds=[4])


def test_seed_count_limits_strategy(images, tmp_path):
    tables = {"seeds": [5, 3], "stop": {"rounds": 0}}
    strategies = {"random": {}, "bald": BALD | {"seed_count": 1}}
    outcome = run_small_study(images, tmp_path, **tables, strategies=strategies)
    assert outcome.keys() == {("random", 3), ("random", 5), ("bald", 5)}
    with Results(tmp_path, points=[1]) as results:
        assert [row.frames.seeds for row in results.savings()] == [2, 1]
    with pytest.raises(ValueError, match="seed_count must be from 1 to the study's 1 seeds, got 2"):
        run_small_study(images, tmp_path, strategies={"random": {"seed_count": 2}})


def test_results_pool_folds_and_compare_with_even_spacing(tmp_path):
    for drive in "00", "01", "02":
        write_drive(tmp_path / "data", drive, 2)
    tables = {"seeds": 3, "split": {}, "start": {"size": 1}, "query": {"size": 1}}
    tables |= {"learner": {"name": "patch_mlp", "width": 64, "steps": 2, "batch_size": 2}}
    tables |= {"stop": {"rounds": 1}, "strategies": {"random": {}, "even": {}, "spread": {}}}
    run_small_study(tmp_path / "data", tmp_path / "study", **tables)
    with Results(tmp_path / "study") as results:
        runs, frames = results.get_runs_by_strategy()["random"], results.open_frames()
        confusions = []
        for run in runs:
            (model,) = results.models(run.full.models, "cpu")
            confusions += [
                Confusion.of(frame.point_labels, model.predict(frame), 20, 0)
                for frame in frames.subset(results.get_held_out(run.seed))
            ]
        curve = results.compute_mean_curve([[run.full] for run in runs])
        expected = sum(confusions[1:], confusions[0]).miou_present
        assert (curve.values[0, 0], curve.jackknife.drive_count) == (pytest.approx(expected), 3)
        assert {(r.strategy, r.baseline) for r in results.compute_extra_savings()} == {
            ("spread", "even")
        }
        pairs = [(row.strategy, row.baseline) for row in results.compute_areas()]
        assert pairs == [("even", "random"), ("spread", "random"), ("spread", "even")]


def test_score_sample_keeps_picks_and_drives(monkeypatch):
    monkeypatch.setattr(score_sample, "MAX_SAMPLE_BYTES", 10_000)
    scores = make_simulated_scores(300)
    picks = pick(scores, 5)
    kept = score_sample.subsample_scores(scores, picks, 0)
    assert 5 < len(kept) < 50
    assert {item.id for item in picks} < set(kept.ids)
    assert kept.drives == [name.partition("/")[0] for name in kept.ids]


def assert_runs_on(device, tables, directory):
    """Run one query per strategy on `device`, and check the default strategy's scores."""
    study = make_study(tables | {"stop": {"rounds": 1}})
    with run_study(study, directory, device=device, progress=False) as results:
        for item in results.get_runs():
            assert results.curve(item)[0] == [6, 10]
        assert {row.strategy for row in results.savings()} == set(study.loop_configs)
        scores = results.load_scores(results.run("default"), 1)
    assert scores.values.min() > 0
    torch.testing.assert_close(scores.class_scores.sum(1), scores.values, rtol=1e-4, atol=1e-5)


def test_classifier_study_runs_on_device(images, tmp_path, device):
    strategies = {name: {"passes": 3} for name in ("default", "k_centre", "badge", "batch_bald")}
    strategies |= {"random": {}, "top_k": {"members": 2, "query": {"incremental": True}}}
    assert_runs_on(device, make_study_tables(images, strategies=strategies), tmp_path)


@pytest.mark.parametrize(
    "network", [{"name": "squeezesegv2"}, {"name": "salsanext", "channels": 2}]
)
def test_segmenter_study_runs_on_device(network, tmp_path, device):
    for drive in "00", "01", "02":
        write_drive(tmp_path / "data", drive, 5)
    tables = {"learner": TINY | network, "split": {}, "strategies": {"default": {"passes": 3}}}
    assert_runs_on(device, make_study_tables(tmp_path / "data", **tables), tmp_path / "results")


def test_savings_omit_levels_that_need_the_full_model(images, tmp_path):
    run_small_study(images, tmp_path, stop={"rounds": 0}, measure={"full": False})
    with Results(tmp_path, full=True, points=(2,), levels=(0.1,)) as results:
        assert {row.level for row in results.savings()} == {"0.1"}


def test_study_excludes_copy_of_test_drive_and_picks_clips(tmp_path):
    for drive in "00", "01":
        write_drive(tmp_path / "data", drive, 4)
    shutil.copytree(tmp_path / "data/sequences/01", tmp_path / "data/sequences/02")
    overrides = {
        "split": {"test": ["01"]},
        "learner": {"name": "patch_mlp", "width": 64, "steps": 2, "batch_size": 2},
        "start": {"size": 2},
        "query": {"size": 2, "clip_frames": 2},
        "strategies": {"bald": {"select": "top_k", "passes": 2}},
        "measure": {"full": False},
    }
    outcome = run_small_study(tmp_path / "data", tmp_path / "study", **overrides)["bald", 0]
    assert outcome["stopped"] == "pool"
    assert sorted((pick.id, pick.clip) for pick in outcome["picks"]) == [
        (f"00/{index:06}", f"00/{index // 2 * 2:06}") for index in range(4)
    ]
