"""A study's configuration, and the parser of its TOML file."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dal3d import selection
from dal3d.common.config import build_config, validate_choice
from dal3d.common.paths import PathLike, normalise_path, prefix_errors_with_path
from dal3d.data.text_files import read_text
from dal3d.learners import Learner, make_learner
from dal3d.loop.config import (
    SCORING_OPTIONS,
    LoopConfig,
    QueryConfig,
    StartConfig,
    StopConfig,
    Strategy,
)
from dal3d.loop.data_source import DataConfig
from dal3d.loop.evaluation import MetricConfig
from dal3d.loop.splits import SplitConfig

_MAX_SEED_COUNT = 1000
_STUDY_TABLES = {
    "data": DataConfig,
    "split": SplitConfig,
    "stop": StopConfig,
    "measure": MetricConfig,
}
_OVERRIDABLE_TABLES = ("learner", "start", "query")
_TABLES = ("data", "split", *_OVERRIDABLE_TABLES, "stop", "measure", "strategies")
# A strategy that sets one of a table's mutually exclusive keys replaces the study's choice.
_EXCLUSIVE_KEYS = {"start": {"size", "per_class"}, "query": {"size", "growth"}}
_PATH_KEYS = ("folder", "proposals", "label_map", "weights", "frozen")
_SCORING_KEYS = (*SCORING_OPTIONS, "batch_size", "workers", "on_error")


@dataclass(frozen=True, kw_only=True)
class Study:
    """An experiment that runs each of `loop_configs`, keyed by strategy name, with every seed.

    A strategy in `seed_counts` runs with only that many of the first `seeds`.
    """

    loop_configs: Mapping[str, LoopConfig]
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4)  # One for each fold.
    seed_counts: Mapping[str, int] = field(default_factory=dict)
    data: DataConfig = field(default_factory=DataConfig)
    split: SplitConfig = field(default_factory=SplitConfig)
    stop: StopConfig = field(default_factory=StopConfig)
    measure: MetricConfig = field(default_factory=MetricConfig)

    def __post_init__(self) -> None:
        if not self.loop_configs:
            raise ValueError("the study has no strategy; add one, such as [strategies.random]")
        if not 0 < len(set(self.seeds)) == len(self.seeds) or not all(
            type(seed) is int and 0 <= seed < 2**63 for seed in self.seeds
        ):
            raise ValueError(f"seeds must be distinct integers from 0, got {list(self.seeds)}")
        for name, count in self.seed_counts.items():
            if type(count) is not int or not 1 <= count <= len(self.seeds):
                raise ValueError(
                    f"[strategies.{name}] seed_count must be from 1 to the study's "
                    f"{len(self.seeds)} seeds, got {count!r}"
                )
        has_fixed_part = self.split.validation or self.split.test or self.split.by == "published"
        if self.measure.on == "validation" and not has_fixed_part:
            raise ValueError('[measure] on = "validation" needs [split] validation or test')
        for name in self.measure.against:
            validate_choice("strategy for [measure] against", name, self.loop_configs)
        for name, config in self.loop_configs.items():
            if not (config.start.size or config.start.per_class):
                raise ValueError(f"[start] needs size or per_class, and has neither for {name}")
            if config.query.cost == "clips":
                raise ValueError(
                    f'[query] cost = "clips" is only for campaigns; count "frames" for {name}'
                )
            if not (config.query.size or config.query.growth):
                raise ValueError(f"[query] needs size or growth, and has neither for {name}")

    def get_seeds(self, name: str) -> tuple[int, ...]:
        """Return the seeds that the strategy `name` runs with."""
        return self.seeds[: self.seed_counts.get(name)]

    def get_baseline(self, name: str) -> str | None:
        """Return the random strategy closest to `name`: by learner, then start, then query."""
        configs = self.loop_configs
        config = configs[name]

        def compare_tables(other: str) -> list[bool]:
            return [getattr(configs[other], k) != getattr(config, k) for k in _OVERRIDABLE_TABLES]

        candidates = [key for key in configs if configs[key].strategy.select == "random"]
        return name if name in candidates else min(candidates, key=compare_tables, default=None)


def read_study(path: PathLike) -> Study:
    """Read the study in the TOML file `path`. Paths in it are relative to that file."""
    path = Path(path)
    text = read_text(path)
    with prefix_errors_with_path(path):
        return make_study(_parse_toml(text), path.parent)


def make_study(settings: Mapping[str, Any], base: PathLike = ".") -> Study:
    """Build a study from `settings`, a study file's tables, whose paths are relative to `base`."""
    for name in settings:
        validate_choice("table or key", name, ("seeds", *_TABLES))
    tables = {name: _get_table(settings, name) for name in _TABLES}
    fields: dict[str, Any] = {}
    for name, config_type in _STUDY_TABLES.items():
        with _prefix_errors_with_table(name):
            fields[name] = build_config(config_type, _resolve_paths(tables[name], base))
    if "seeds" in settings:
        fields["seeds"] = _parse_seeds(settings["seeds"])
    shared = {}
    for name in _OVERRIDABLE_TABLES:
        with _prefix_errors_with_table(name):
            shared[name] = _build_overridable(name, tables[name], base)
    configs, seed_counts = {}, {}
    for name in tables["strategies"]:
        with _prefix_errors_with_table(f"strategies.{name}"):
            table = _get_table(tables["strategies"], name)
            if "seed_count" in table:
                seed_counts[name] = table["seed_count"]
            overrides = {
                key: _build_overridable(key, _merge_tables(key, tables, table), base)
                for key in _OVERRIDABLE_TABLES
                if key in table
            }
            configs[name] = LoopConfig(strategy=_build_strategy(name, table), **shared | overrides)
    return Study(loop_configs=configs, seed_counts=seed_counts, **fields)


def _parse_toml(text: str) -> dict[str, Any]:
    """Parse `text`. An error includes the line's repr, which reveals invisible characters."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if not (match := re.search(r"at line (\d+)", str(error))):
            raise
        line = text.split("\n")[int(match[1]) - 1][:200]
        hint = "; put a path with \\ in single quotes" if "\\" in line else ""
        raise ValueError(f"{error}: {line!r}{hint}") from error


def _build_strategy(name: str, table: Mapping[str, Any]) -> Strategy:
    if (select := table.get("select", name)) == "default":
        select = selection.DEFAULT_STRATEGY
    try:
        validate_choice("selector", str(select), selection.SELECTORS)
    except ValueError as error:
        hint = "" if "select" in table else '. A custom name needs a line like select = "top_k"'
        raise ValueError(f"{error}{hint}") from None
    options = selection.SELECTORS[select].options
    known_keys = ["select", "members", "seed_count", *options, *_SCORING_KEYS, *_OVERRIDABLE_TABLES]
    for key in table:
        validate_choice("setting", key, known_keys)
    return Strategy(
        select=select,
        options={key: value for key, value in table.items() if key in options},
        scoring={key: value for key, value in table.items() if key in _SCORING_KEYS},
        members=table.get("members", 1),
    )


@contextmanager
def _prefix_errors_with_table(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"[{name}] {error}") from error


def _get_table(parent: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(table := parent.get(name, {}), Mapping):
        raise ValueError(f"{name} must be a table, such as [{name}], got {table!r}")
    return table


def _parse_seeds(seeds: Any) -> tuple[int, ...]:
    if type(seeds) is int and 1 <= seeds <= _MAX_SEED_COUNT:
        return tuple(range(seeds))
    if isinstance(seeds, list | tuple) and {*map(type, seeds)} == {int}:
        return tuple(seeds)
    raise ValueError(f"seeds must be a count from 1 to {_MAX_SEED_COUNT}, or a list, got {seeds!r}")


def _resolve_paths(table: Mapping[str, Any], base: PathLike) -> dict[str, Any]:
    """Expand ~ and $VARIABLES in the paths of `table`, and make them absolute from `base`."""
    return dict(table) | {
        key: str(normalise_path(base / Path(os.path.expandvars(value)).expanduser()))
        for key, value in table.items()
        if key in _PATH_KEYS and isinstance(value, str | Path) and value != "none"
    }


def _merge_tables(
    name: str, study_tables: Mapping[str, Any], strategy_table: Mapping[str, Any]
) -> dict[str, Any]:
    overrides, exclusive_keys = _get_table(strategy_table, name), _EXCLUSIVE_KEYS.get(name, set())
    dropped_keys = set() if exclusive_keys.isdisjoint(overrides) else exclusive_keys
    return {k: v for k, v in study_tables[name].items() if k not in dropped_keys} | dict(overrides)


def _build_overridable(name: str, table: Mapping[str, Any], base: PathLike) -> Any:
    table = _resolve_paths(table, base)
    if name == "learner":
        return _build_learner(table)
    return build_config(StartConfig if name == "start" else QueryConfig, table)


def _build_learner(table: Mapping[str, Any]) -> Learner:
    settings = dict(table)
    if not isinstance(name := settings.pop("name", None), str):
        raise ValueError(f'needs a line like name = "squeezesegv2", and has {list(table)}')
    if not isinstance(preset := settings.pop("preset", None), str | None):
        raise ValueError(f"preset must be a string, got {preset!r}")
    return make_learner(name, preset, **settings)
