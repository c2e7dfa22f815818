"""Studies and campaigns estimate the sensor once, and keep what they stored."""

import dataclasses

import pytest

from dal3d.data import SENSORS, open_dataset
from dal3d.learners import make_learner
from dal3d.loop.campaign import Campaign
from dal3d.loop.config import LoopConfig, QueryConfig, StartConfig
from dal3d.loop.data_source import DataConfig
from dal3d.loop.storage.writer import Store
from dal3d.loop.stored_settings import get_learner_settings
from dal3d.loop.study.config import Study
from dal3d.loop.study.stored_learners import resolve_learners
from tests.learners.scenes import write_drive

PANDAR64_VERSION_1 = {
    "name": "pandar64",
    "beams": 64,
    "fov_up": 15.0,
    "fov_down": -25.0,
    "intensity_scale": 255.0,
}


def make_study(data, **settings):
    learner = make_learner("patch_mlp", **settings)
    config = LoopConfig(learner=learner, start=StartConfig(size=1), query=QueryConfig(size=1))
    return Study(loop_configs={"added": config, "old": config}, data=DataConfig(folder=str(data)))


def test_campaign_start_prints_and_stores_estimate(tmp_path, capsys):
    write_drive(tmp_path / "data", "00", 2, labelled=False)
    with Campaign.start(tmp_path / "c", tmp_path / "data", "semantic-kitti", test_frames=0):
        assert "estimated (16 rows" in capsys.readouterr().err
    with Campaign(tmp_path / "c") as campaign:
        assert len(campaign.config.to_loop_config().learner.sensor.elevations) == 16


def test_new_study_estimates_sensor(tmp_path):
    frames = open_dataset(write_drive(tmp_path / "data", "00", 2))
    with Store(tmp_path / "results") as store:
        study = resolve_learners(make_study(tmp_path / "data"), store, frames, False)
    assert (
        len(get_learner_settings(study.loop_configs["old"].learner)["learner.sensor"]["elevations"])
        == 16
    )


@pytest.mark.parametrize(
    ("sensor", "stored"),
    [("auto", {}), ("kitti", {}), ("pandar64", {"learner.sensor": PANDAR64_VERSION_1})],
)
def test_version_1_study_keeps_projection(tmp_path, monkeypatch, sensor, stored):
    frames = open_dataset(write_drive(tmp_path / "data", "00", 2))
    monkeypatch.setattr(Store, "rounds", lambda store, run: ["round 0"])
    with Store(tmp_path / "results") as store:
        store.add_run("old", 0, stored)
        study = resolve_learners(make_study(tmp_path / "data", sensor=sensor), store, frames, False)
    learner = study.loop_configs["old"].learner
    assert get_learner_settings(learner).get("learner.sensor") == stored.get("learner.sensor")
    assert learner.sensor == dataclasses.replace(SENSORS[learner.sensor.name], elevations=())
    if sensor == "auto":
        assert study.loop_configs["added"].learner == learner
