"""Learners by name. The package's `__init__` registers the built-in ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dal3d.common.config import build_config, get_field_names, validate_choice
from dal3d.learners.base import Learner
from dal3d.learners.config import Recipe

# A checkpoint names its learner by its key here, so it can never choose code to import.
LEARNERS: dict[str, type[Learner]] = {}


def make_learner(name: str, preset: str | None = None, **settings: Any) -> Learner:
    """Create a learner from a preset.

    Args:
        name: A key of `LEARNERS`.
        preset: A key of the learner's `presets`; by default the first.
        settings: Overrides for any field of the learner or of its `Recipe`.
    """
    validate_choice("learner", name, LEARNERS)
    cls = LEARNERS[name]
    preset = preset or next(iter(cls.presets))
    validate_choice("preset", preset, cls.presets)
    values = {**cls.presets[preset], **settings}
    if "plateau_size" not in settings and settings.keys() & {"steps", "epochs"}:
        values["plateau_size"] = None  # An explicit duration does not shrink with few labels.
    learner_keys = [key for key in get_field_names(cls) if key != "recipe"]
    recipe_keys = get_field_names(Recipe)
    for key in values:
        validate_choice("setting", key, learner_keys + recipe_keys)
    recipe = {key: values.pop(key) for key in list(values) if key not in learner_keys}
    return build_config(cls, {**values, "recipe": recipe})


def restore_version_1_settings[T: Learner](learner: T, stored: Mapping[str, Any]) -> T:
    """Undo the default preset's revisions in `learner`, for a run that started before them.

    `stored` holds that run's non-default settings by field name. A setting is restored only if
    `learner` has the current preset's value, and `stored` that of format version 1.
    """
    preset = next(iter(learner.presets.values()))
    for name, old_value in learner.version_1_settings.items():
        owner = learner.recipe if name in get_field_names(Recipe) else learner
        default = getattr(type(owner), name)
        is_unset = getattr(owner, name) == preset.get(name, default)
        if is_unset and stored.get(name, default) == old_value:
            restored: Any = replace(owner, **{name: old_value})
            learner = restored if owner is learner else replace(learner, recipe=restored)
    return learner


def get_learner_name(learner: Learner) -> str:
    """Return the key of `LEARNERS` under which the exact type of `learner` is registered."""
    for name, cls in LEARNERS.items():
        if cls is type(learner):
            return name
    raise ValueError(
        "a checkpoint needs the learner's name; first set "
        f"dal3d.learners.LEARNERS['name'] = {type(learner).__name__}"
    )
