"""Flat JSON settings, which a results directory stores to detect a changed configuration."""

import dataclasses
from pathlib import Path
from typing import Any

from dal3d.common.hashing import compute_file_digest, describe_differences, to_json_value
from dal3d.data import SENSORS, Sensor
from dal3d.learners import Learner
from dal3d.learners.registry import get_learner_name

DEFAULT_PREFIX = "default "  # Marks the key of an option that the user did not set.


def is_version_1(settings: dict[str, Any]) -> bool:
    """Return whether a run's `settings` were stored in format version 1, which lacks this key."""
    return f"{DEFAULT_PREFIX}variance_over" not in settings


def diff_settings(stored: dict[str, Any], current: dict[str, Any]) -> str:
    """Describe how `stored` and `current`, from `LoopConfig.to_settings`, differ; "" if equal.

    A default option is never a difference, because a run keeps the defaults that it stored.
    """
    ignored = {key for key in stored.keys() | current.keys() if key.startswith(DEFAULT_PREFIX)}
    return describe_differences(
        {key: value for key, value in stored.items() if key not in ignored},
        {key: value for key, value in current.items() if key not in ignored},
    )


def get_learner_settings(learner: Learner) -> dict[str, Any]:
    settings = {"learner.name": get_learner_name(learner)}
    settings |= get_non_default_fields(learner, "learner")
    if "learner.sensor" in settings and isinstance(sensor := vars(learner)["sensor"], Sensor):
        settings["learner.sensor"] = to_json_value(sensor.to_dict())
        if sensor == SENSORS["kitti"]:  # The default of format version 1, which omits it.
            del settings["learner.sensor"]
    if isinstance(frozen_path := settings.get("learner.frozen"), str):
        settings["learner.frozen"] = compute_checkpoint_digest(frozen_path)
    return settings


def compute_checkpoint_digest(path: str) -> str:
    """Hash the checkpoint at `path` by content, so that it may be moved but not modified."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path}: no such file; `dal3d train` writes a checkpoint")
    return compute_file_digest(path)


def get_non_default_fields(config: Any, prefix: str) -> dict[str, Any]:
    """Return the fields of the dataclass `config` that were changed, keyed "`prefix`.name".

    Defaults are omitted so that a field added by a release leaves stored results valid.
    """
    settings: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if value == (field.default_factory() if callable(field.default_factory) else field.default):
            continue
        if field.name == "recipe":
            settings |= get_non_default_fields(value, prefix)
            continue
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = dataclasses.asdict(value)
        settings[f"{prefix}.{field.name}"] = to_json_value(value)
    return settings
