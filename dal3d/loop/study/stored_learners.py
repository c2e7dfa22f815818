"""Each strategy's learner as a study trains it: with the preset and sensor that it started with."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dal3d.common.config import build_config
from dal3d.data import SENSORS, Frame, Sensor
from dal3d.data.sensor.description import AUTO_SENSOR
from dal3d.learners import Learner
from dal3d.learners.registry import restore_version_1_settings
from dal3d.loop.storage.writer import Store
from dal3d.loop.study.config import Study

type StoredSettings = dict[str, dict[str, Any]]  # Of each strategy that has a round, by name.


def resolve_learners(study: Study, store: Store, frames: Sequence[Frame], progress: bool) -> Study:
    """Return `study` with the presets and sensors in `store`, or sensors estimated from `frames`.

    Neither a revised preset nor a new estimator then changes a run that has started.
    """
    stored = {run.name: run.settings for run in store.get_runs() if store.rounds(run)}
    learners = {name: config.get_learner() for name, config in study.loop_configs.items()}
    is_version_1 = not (store.get_note("study") or {}).get("redraw_folds")  # Later ones set it.
    learners = _restore_version_1_presets(learners, stored, is_version_1)
    learners = _resolve_sensors(learners, stored, frames, progress)
    configs = {name: replace(c, learner=learners[name]) for name, c in study.loop_configs.items()}
    return replace(study, loop_configs=configs)


def _restore_version_1_presets(
    learners: dict[str, Learner], stored: StoredSettings, is_version_1: bool
) -> dict[str, Learner]:
    """A started run keeps its preset, and a new strategy trains like those it is compared with."""
    settings_by_type = {
        type(learner): stored[name]
        for name, learner in learners.items()
        if name in stored and is_version_1
    }
    restored = dict(learners)
    for name, learner in learners.items():
        if (settings := stored.get(name, settings_by_type.get(type(learner)))) is not None:
            fields = {key.removeprefix("learner."): value for key, value in settings.items()}
            restored[name] = restore_version_1_settings(learner, fields)
    return restored


def _resolve_sensors(
    learners: dict[str, Any], stored: StoredSettings, frames: Sequence[Frame], progress: bool
) -> dict[str, Learner]:
    """Give `learners` their `stored` sensors, and estimate "auto" ones once per type of learner."""
    estimates: dict[type, Sensor] = {}
    resolved = dict(learners)
    # Started runs come first, so that a new strategy shares their estimate.
    for name, learner in sorted(learners.items(), key=lambda item: item[0] not in stored):
        sensor = getattr(learner, "sensor", None)
        if sensor not in (AUTO_SENSOR, *SENSORS.values()) or getattr(learner, "frozen", None):
            continue
        if name in stored:
            fields = stored[name].get("learner.sensor")
            stored_sensor = build_config(Sensor, fields) if fields else SENSORS["kitti"]
            if sensor == AUTO_SENSOR:
                estimates.setdefault(type(learner), stored_sensor)
            if learner.sensor.name in (AUTO_SENSOR.name, stored_sensor.name):
                sensor = stored_sensor
        elif sensor == AUTO_SENSOR:
            if type(learner) not in estimates:
                estimates[type(learner)] = learner.fit_sensor(frames, verbose=progress).sensor
            sensor = estimates[type(learner)]
        resolved[name] = replace(learner, sensor=sensor)
    return resolved
