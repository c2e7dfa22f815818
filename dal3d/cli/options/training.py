"""Options that configure a learner."""

import tomllib
from typing import Annotated, Any

import typer

PresetOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="small (the default; minutes on a CPU) or paper (needs a GPU)."
    ),
]
SensorOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="kitti, nuscenes, vlp-16, ...; by default estimated from the scans."
    ),
]
LearnerSettingsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="A learner setting, such as batch_size=8. Repeatable."
    ),
]


def parse_learner_settings(settings: list[str] | None, sensor: str | None) -> dict[str, Any]:
    """Convert `settings` (from --set) and `sensor` to keyword arguments of `make_learner`."""
    overrides = dict(map(_parse_setting, settings or ()))
    return overrides if sensor is None else overrides | {"sensor": sensor}


def _parse_setting(text: str) -> tuple[str, Any]:
    """Parse `text` as KEY=VALUE, where VALUE is TOML, `none`, or an unquoted string."""
    key, separator, value = (part.strip() for part in text.partition("="))
    if not separator:
        raise ValueError(f"--set must be KEY=VALUE, such as batch_size=8, got {text!r}")
    key, keyword = key.replace("-", "_"), value.lower()
    if keyword in ("none", "true", "false"):
        return key, None if keyword == "none" else keyword == "true"
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        if value.startswith(("[", "{")):
            raise ValueError(
                f"--set {key} must be TOML, with quoted strings, "
                f"""such as --set 'inputs=["range", "z"]'; got {value}"""
            ) from None
        return key, value
