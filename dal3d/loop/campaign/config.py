"""A campaign's stored configuration, from which its `LoopConfig` is built."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from dal3d.common.config import build_config
from dal3d.data import Frame, FrameSequence
from dal3d.data.label_files.label_map import IGNORE_NAMES
from dal3d.data.labelling import ClassNames, get_tool_class
from dal3d.data.labelling.tools import validate_region_support
from dal3d.data.layouts.kitti_object import KittiObject
from dal3d.data.layouts.semantic_kitti import SemanticKitti
from dal3d.learners import LEARNERS, Learner, RangeSegmenter, make_learner
from dal3d.learners.detector import BevDetector
from dal3d.learners.registry import get_learner_name
from dal3d.loop.config import CostUnit, LoopConfig, QueryConfig, StartConfig, Strategy
from dal3d.loop.stored_settings import compute_checkpoint_digest
from dal3d.loop.units import parse_region
from dal3d.selection.registry import COLD_START_STRATEGY, get_selector

NO_LEARNER = "none"  # The models are trained outside dal3d.
DEFAULT_LEARNERS = {"boxes": "bev_detector", "points": "squeezesegv2"}
_LEARNER_TYPES = {"boxes": BevDetector, "points": RangeSegmenter}
_DEFAULT_CLASSES = {
    "boxes": KittiObject.class_names,
    "points": SemanticKitti.class_names,
}
_PRESERVED_FIELDS = (
    *("candidates", "test_frames", "seed", "later_tests", "token"),
    *("clip_frames", "region_size", "propagate"),
)


@dataclass(frozen=True, kw_only=True)
class CampaignConfig:
    """Plain values, which can be read without the learner's code and ignore new defaults.

    learner, learner_fields: the learner's registered name or `NO_LEARNER`, and all of its settings.
    later_tests: the number of test frames from each drive that was held out after the start.
    token: part of every exported file name, so that another campaign's labels cannot be imported.
    """

    tool: str
    class_names: tuple[str, ...]
    learner: str
    learner_fields: dict[str, Any]
    strategy: Strategy
    candidates: int | None
    test_frames: int
    seed: int
    clip_frames: int | None = None
    region_size: float | None = None
    propagate: bool = False
    later_tests: dict[str, int] = field(default_factory=dict)
    token: str = field(default_factory=lambda: secrets.token_hex(3))

    def __post_init__(self) -> None:
        for name in ("test_frames", "seed"):
            if type(value := getattr(self, name)) is not int or value < 0:
                raise ValueError(f"{name} must be an integer, 0 or more, got {value!r}")
        if self.region_size is not None:
            validate_region_support(self.tool)
        if self.propagate and self.labels != "points":
            raise ValueError(
                f"propagate applies to point labels, but the tool {self.tool} labels {self.labels}"
            )

    @property
    def labels(self) -> Literal["boxes", "points"]:
        return get_tool_class(self.tool).labels

    @property
    def has_learner(self) -> bool:
        return self.learner != NO_LEARNER

    def to_loop_config(
        self, cost: CostUnit | None = None, clip_frames: int | None = None
    ) -> LoopConfig:
        """Build the loop's configuration, with budgets in `cost`. It needs the learner's code.

        `cost` defaults to frames, or points for regions. `clip_frames` overrides the stored value.
        """
        if self.has_learner and self.learner not in LEARNERS:
            raise ValueError(
                f"the campaign's learner {self.learner!r} is not registered; import its module "
                "first (`dal3d --plugin MODULE campaign ...`)"
            )
        strategy = self.strategy
        if strategy.needs_model:  # One corrupt scan must not discard all other scores.
            strategy = replace(strategy, scoring={"on_error": "skip", **strategy.scoring})
        clip_frames = self.clip_frames if clip_frames is None else clip_frames
        learner = (
            build_config(LEARNERS[self.learner], self.learner_fields) if self.has_learner else None
        )
        return LoopConfig(
            learner=learner,
            start=StartConfig(select=COLD_START_STRATEGY),
            query=QueryConfig(
                cost=cost or ("frames" if self.region_size is None else "points"),
                region_size=self.region_size,
                propagate=self.propagate,
                candidates=self.candidates,
                clip_frames=None if clip_frames == 1 else clip_frames,
            ),
            strategy=strategy,
        )

    def with_listed_units(self, unit_ids: Sequence[str]) -> "CampaignConfig":
        """Return a copy that picks the kind of unit in `unit_ids`: frames, or regions of a size."""
        sizes = {region.size if region else 0 for region in map(parse_region, unit_ids)}
        if len(sizes) > 1 or None in sizes:
            raise ValueError(
                "frames must list either whole frames, or columns of one size such as "
                f"'FRAME@2m:3:-4', got {unit_ids[0]!r} and {len(unit_ids) - 1:,} more"
            )
        if not sizes or (size := sizes.pop() or None) == self.region_size:
            return self
        return replace(self, region_size=size, clip_frames=None)

    def with_overrides(
        self,
        settings: Mapping[str, Any],
        strategy: str | Strategy | None,
        classes: Sequence[str],
        **changed_fields: Any,
    ) -> "CampaignConfig":
        """Return a copy with new learner `settings`, `strategy` or fields, or added `classes`."""
        # A stored learner that lacks a newer field has that field's default, not the preset's.
        stored_learner = self.to_loop_config().learner
        if "label_names" in settings:
            raise ValueError("label_names cannot be set; `dal3d campaign add-class` adds a class")
        # New classes are appended, since point labels are stored as indices into the list.
        added_names = ClassNames(classes).names if classes else ()
        names = ClassNames([*self.class_names, *added_names]).names
        fields = {
            **(dataclasses.asdict(stored_learner) if stored_learner else {}),
            "label_names": names,
        }
        learner = build_learner(
            self.learner,
            None,
            {**fields.pop("recipe"), **fields, **settings} if self.has_learner else settings,
        )
        preserved = {name: getattr(self, name) for name in _PRESERVED_FIELDS} | changed_fields
        return make_config(self.tool, learner, names, strategy or self.strategy, **preserved)

    def with_fitted_sensor(self, frames: Sequence[Frame]) -> "CampaignConfig":
        """Return a copy whose learner's sensor, if "auto", is estimated from `frames`."""
        if (learner := self.to_loop_config().learner) is None:
            return self
        learner = learner.fit_sensor(frames, verbose=True)
        return replace(self, learner_fields=dataclasses.asdict(learner))


def build_learner(name: str, preset: str | None, settings: Mapping[str, Any]) -> Learner | str:
    """Call `make_learner`, or return `NO_LEARNER` if that is `name`."""
    if name != NO_LEARNER:
        return make_learner(name, preset, **settings)
    if preset or settings:
        unused = next(iter(settings), "preset")
        raise ValueError(f"the campaign has no learner, so {unused} would have no effect")
    return NO_LEARNER


def make_config(
    tool: str,
    learner: str | Learner | None,
    classes: Sequence[str] | None,
    strategy: str | Strategy | None,
    dataset: FrameSequence | None = None,
    **fields: Any,
) -> CampaignConfig:
    """Fill in defaults for `learner`, `classes` and `strategy`, and validate them for `tool`.

    The default classes are those of `dataset`, if it has any for the tool's kind of labels.
    """
    tool_class = get_tool_class(tool)
    kind = tool_class.labels
    if not isinstance(learner, Learner):
        learner = build_learner(learner or DEFAULT_LEARNERS[kind], None, {})
    if not isinstance(strategy, Strategy):
        strategy = Strategy(select=strategy) if strategy else Strategy()
    get_selector(strategy.select, strategy.options)
    if isinstance(learner, Learner):
        validate_learner_kind(learner, tool)
        classes = classes or learner.label_names
    names = ClassNames(classes or _choose_default_classes(dataset, kind))
    tool_class(names)  # Raises if its format cannot represent these classes.
    fields |= {"learner": NO_LEARNER, "learner_fields": {}}
    if isinstance(learner, Learner):
        learner = _configure_learner(learner, names, kind, strategy)
        fields |= {
            "learner": get_learner_name(learner),
            "learner_fields": dataclasses.asdict(learner),
        }
    config = CampaignConfig(tool=tool, class_names=names.names, strategy=strategy, **fields)
    config.to_loop_config()
    return config


def _choose_default_classes(dataset: FrameSequence | None, kind: str) -> Sequence[str]:
    names: Sequence[str] = dataset.class_names if dataset else ()
    is_point_list = bool(names) and names[0].casefold() in (*IGNORE_NAMES, "noise")
    if kind == "points":
        return names if is_point_list else _DEFAULT_CLASSES[kind]
    if dataset and is_point_list:  # Its boxes, if any, have classes of their own.
        names = sorted({name for f in dataset if (boxes := f.boxes) for name in boxes.names})
    return _DEFAULT_CLASSES[kind] if set(names) <= set(_DEFAULT_CLASSES[kind]) else names


def _configure_learner(
    learner: Learner, names: ClassNames, kind: str, strategy: Strategy
) -> Learner:
    """Return `learner` with the class `names`, validated for labels of `kind` and `strategy`."""
    if learner.label_names not in ((), names.names):
        raise ValueError(
            f"classes must be the learner's label_names ({', '.join(learner.label_names)}), "
            f"got {', '.join(names.names)}"
        )
    learner = replace(learner, label_names=names.names)
    map_prelabel_classes(learner, names, kind)
    if isinstance(learner, BevDetector) and learner.frozen is not None:
        compute_checkpoint_digest(learner.frozen)  # Raises if the file is missing.
        return replace(learner, frozen=str(Path(learner.frozen).absolute()))
    if isinstance(learner, BevDetector) and strategy.members > 1:
        raise ValueError(
            "an ensemble of detectors must share its proposals; leave members at 1, or pass a "
            "pretrained first stage with --set frozen=CHECKPOINT"
        )
    return learner


def validate_learner_kind(learner: Learner, tool: str) -> None:
    """Check that a built-in `learner` predicts the labels of `tool`. Custom ones are accepted."""
    kind = get_tool_class(tool).labels
    is_built_in = type(learner).__module__.startswith("dal3d.")
    is_kind_known = is_built_in or isinstance(learner, (*_LEARNER_TYPES.values(),))
    if is_kind_known and not isinstance(learner, _LEARNER_TYPES[kind]):
        raise ValueError(
            f"{tool} labels {kind}, which {get_learner_name(learner)} does not predict from a "
            f"scan; choose another tool, or a learner such as {DEFAULT_LEARNERS[kind]}"
        )


def map_prelabel_classes(learner: Learner, classes: ClassNames, kind: str) -> dict[str, str]:
    """Map each class of `learner` to one of `classes`; a merged class maps to its first member."""
    groups = getattr(learner, "classes", None)
    groups = groups if isinstance(groups, dict) else {}
    class_map = {}
    for index, name in enumerate(learner.class_names):
        if index == 0 and kind == "points":
            class_map[name] = classes.names[0]
        elif index > 0 or name != "background":
            if not (matches := [n for n in (name, *groups.get(name, ())) if n in classes]):
                raise ValueError(
                    f"the model predicts {name!r}, which is not among the campaign's classes "
                    f"({', '.join(classes.names)})"
                )
            class_map[name] = classes.get_canonical_name(matches[0])
    return class_map
