"""Classes, settings and dal3d's own defaults that change while a campaign runs."""

import dataclasses
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dal3d import selection
from dal3d.data import Sensor
from dal3d.learners import LEARNERS, make_learner
from dal3d.loop import Strategy
from dal3d.loop.campaign import Campaign
from tests.data.labelling.batch_fixtures import BOXES, get_label_path, write_box_labels
from tests.learners.scenes import BUILDING, SENSOR
from tests.loop.campaign.campaign_fixtures import (
    annotate_batch,
    get_file_stem,
    read_manifest,
    start_campaign,
)

TOOL = "semantic-kitti"


def test_add_box_class_applies_to_pending_batch(data, run, refused):
    learner = make_learner("bev_detector", sensor=SENSOR, steps=1, batch_size=1, resolution=1.6)
    boxes = {"tool": "cvat", "learner": learner, "classes": ["Car"]}
    with start_campaign("c", data, test_drives=["04"], **boxes) as campaign:
        campaign.next_batch(5, "out")
        names = [get_file_stem(row) for row in read_manifest("out")]
        write_box_labels(Path("out"), "cvat", names[0], BOXES.take(slice(1)))
        campaign.import_labels("out")
        campaign.train()
        for name in names[1:]:
            write_box_labels(Path("out"), "cvat", name, BOXES)
        assert "add-class" in refused("campaign", "import", "c", "out")
        assert "1 frame had labels" in run("campaign", "add-class", "c", "Traffic cone").err
        assert len(campaign.import_labels("out").labelled) == 4
        batch = campaign.next_batch(2)
        old, new = campaign.get_rounds()
    assert "Traffic cone" in Path(batch.folder, "meta.json").read_text()
    assert "from the most similar frame" in read_manifest(batch.folder)[0]["reason"]
    assert "ap_0.5" in old.metrics
    assert list(new.metrics["class_ap_0.5"]) == ["Car", "Traffic cone"]


def test_add_point_class_keeps_earlier_metrics(data, truth):
    with start_campaign(
        "c", data, classes=["ignored", "road", "car"], test_drives=["04"]
    ) as campaign:
        ids = annotate_batch(campaign.next_batch(5, "out").folder, TOOL, truth)
        for row in read_manifest("out"):
            raw = np.fromfile(file := get_label_path(Path("out"), TOOL, get_file_stem(row)), "<u4")
            np.where(raw == BUILDING, 0, raw).astype("<u4").tofile(file)
        campaign.import_labels("out")
        campaign.train()
        (before,) = campaign.get_rounds()
        campaign.add_classes(["building"])
        annotate_batch("out", TOOL, truth)
        assert campaign.import_labels("out").corrected == ids
        campaign.train()
        old, new = campaign.get_rounds()
    assert old.metrics == before.metrics
    assert list(new.metrics["iou"]) == ["road", "car", "building"]


def test_change_updates_learner_and_strategy(campaign, truth, run):
    before = campaign.config
    annotate_batch(directory := campaign.next_batch(3).folder, TOOL, truth)
    run("campaign", "set", "campaign", "--set=steps=1", "--strategy=top_k", "--passes=3")
    campaign.import_labels(directory)
    assert "picked by top_k" in run("campaign", "next", "campaign", "--budget=2").out
    (model,) = campaign.store.models(campaign.get_rounds()[0].models)
    assert model.history[-1].step == 1
    assert campaign.store.load_scores(campaign.run, 1).settings["passes"] == 3
    campaign.change(before.strategy, steps=2)
    assert campaign.config == before


def test_set_clears_only_conflicting_options(campaign, run, refused):
    def run_set(*arguments):
        output = run("campaign", "set", "campaign", *arguments).out
        with Campaign("campaign") as reopened:
            return reopened.config.strategy, output.partition("Cleared ")[2].partition(", which")[0]

    score = {"score": "entropy"}
    campaign.change(first := Strategy(select="top_k", options={"outliers": 0.1}, scoring=score))
    passes = replace(first, scoring=score | {"passes": 3})
    assert run_set("--passes=3") == (passes, "")
    assert run_set("--strategy=top_k", "--members=1", "--set=steps=1") == (passes, "")
    assert run_set("--members=2") == (replace(first, members=2), "passes=3")
    assert "not both" in refused("campaign", "set", "campaign", "--passes=3", "--members=2")
    power = Strategy(select="power", scoring=score, members=2)
    assert run_set("--strategy=power") == (power, "outliers=0.1")
    assert run_set("--passes=3") == (replace(power, scoring=passes.scoring, members=1), "members=2")
    assert run_set("--strategy=random") == (Strategy(select="random"), "score=entropy, passes=3")
    assert "runs no model" in refused("campaign", "set", "campaign", "--passes=3")


@pytest.mark.parametrize(("old", "new"), [("top_k", "greedy"), ("greedy", "top_k")])
def test_campaign_ignores_changed_release_defaults(data, truth, monkeypatch, old, new):
    monkeypatch.setattr(selection, "DEFAULT_STRATEGY", old)
    with start_campaign("c", data, strategy=None) as campaign:
        annotate_batch(directory := campaign.next_batch(3).folder, TOOL, truth)
        before = campaign.config

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class UpdatedLearner(LEARNERS["salsanext"]):
        sensor: Sensor = SENSOR
        lovasz: float = 7.0
        novelty: int = 1

    choose = selection.SELECTORS["greedy"].choose
    monkeypatch.setattr(selection, "DEFAULT_STRATEGY", new)
    monkeypatch.setitem(choose.__kwdefaults__, "variety", 2.0)
    monkeypatch.setitem(LEARNERS, "salsanext", UpdatedLearner)
    scoring = selection.SELECTORS[old].scoring | {"passes": 2}
    monkeypatch.setitem(
        selection.SELECTORS, old, replace(selection.SELECTORS[old], scoring=scoring)
    )
    with Campaign("c") as campaign:
        assert campaign.config == before
        campaign.import_labels(directory)
        reason = read_manifest(campaign.next_batch(2).folder)[0]["reason"]
        (model,) = campaign.store.models(campaign.get_rounds()[0].models)
    assert ("from the most similar frame" in reason) == (old == "greedy")
    assert model.learner.lovasz == before.learner_fields["lovasz"]
