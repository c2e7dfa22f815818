"""The registry of selectors, keyed by strategy name."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Concatenate

from dal3d.selection.regions.balanced import select_balanced
from dal3d.selection.regions.redal import select_redal
from dal3d.selection.state import Basket
from dal3d.selection.strategies.badge import select_badge
from dal3d.selection.strategies.batch_bald import select_batch_bald
from dal3d.selection.strategies.greedy.selector import select_greedy
from dal3d.selection.strategies.k_centre import select_k_centre
from dal3d.selection.strategies.ranking import select_power, select_random, select_top_k
from dal3d.selection.strategies.spacing import select_even, select_spread

DEFAULT_STRATEGY = "greedy"
COLD_START_STRATEGY = "spread"  # The default for frames that no model has scored.
REGION_STRATEGY = "balanced"  # Takes the place of `DEFAULT_STRATEGY` for regions.
_ANY_UNIT = "frames", "regions"
_REGION_TRAITS: dict[str, Any] = {
    "scoring": {"embedding": True},
    "supports_streaming": False,
    "units": ("regions",),
}


@dataclass(frozen=True)
class Selector:
    """A query strategy and its requirements.

    Attributes:
        choose: `choose(basket, **options)` picks frames until the basket is full.
        needs_model: If False, it accepts `unscored(frames)`.
        needs_labelled: Whether it uses the labelled frames' scores.
        scoring: The options of `score_pool` that it requires.
        learner_score: The default acquisition function of a study or campaign that trains a
            learner, if it differs from that of `score_pool`.
        supports_streaming: Whether it may select again from its earlier picks, as `Stream` does.
        units: The rows that `choose` accepts: "frames", "regions" or both. For regions, one of
            frames that needs no model picks the scans, whose regions are then sampled at random.
    """

    choose: Callable[Concatenate[Basket, ...], None]
    needs_model: bool = True
    needs_labelled: bool = False
    scoring: dict[str, Any] = field(default_factory=dict)
    supports_streaming: bool = True
    units: tuple[str, ...] = ("frames",)
    learner_score: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The default of each keyword argument of `choose`, and of `pick`'s `outliers`."""
        _, *parameters = inspect.signature(self.choose).parameters.values()
        return {parameter.name: parameter.default for parameter in parameters} | {"outliers": 0.0}


SELECTORS = {
    "random": Selector(select_random, needs_model=False, units=_ANY_UNIT),
    "even": Selector(select_even, needs_model=False, needs_labelled=True, supports_streaming=False),
    "spread": Selector(select_spread, needs_model=False, needs_labelled=True),
    "top_k": Selector(select_top_k, units=_ANY_UNIT),
    "power": Selector(select_power, units=_ANY_UNIT),
    "k_centre": Selector(select_k_centre, needs_labelled=True, scoring={"embedding": True}),
    "badge": Selector(select_badge, scoring={"embedding": True, "probabilities": True}),
    "batch_bald": Selector(select_batch_bald, scoring={"probabilities": True}),
    "greedy": Selector(
        select_greedy, needs_labelled=True, scoring={"embedding": True}, learner_score="margin"
    ),
    "balanced": Selector(select_balanced, **_REGION_TRAITS),
    "redal": Selector(select_redal, **_REGION_TRAITS),
}


def get_strategy_names(unit: str) -> list[str]:
    """Return the keys of `SELECTORS` that can pick `unit`, which is "frames" or "regions"."""
    return [name for name, s in SELECTORS.items() if unit in s.units or not s.needs_model]


def validate_unit(strategy: str, unit: str) -> None:
    """Raise ValueError unless the selector `strategy` can pick `unit`."""
    if strategy not in (names := get_strategy_names(unit)):
        fix = "set region_size" if unit == "frames" else "omit region_size"
        raise ValueError(
            f"strategy {strategy!r} cannot pick {unit}; {fix}, or use one of {', '.join(names)}"
        )


def get_selector(strategy: str, options: Iterable[str] = ()) -> Selector:
    """Return the selector named `strategy`, and raise unless it accepts all of `options`."""
    if strategy not in SELECTORS:
        raise ValueError(f"strategy must be one of {', '.join(SELECTORS)}, got {strategy!r}")
    selector = SELECTORS[strategy]
    for name in options:
        if name not in selector.options:
            valid_names = ", ".join(selector.options)
            raise TypeError(f"strategy {strategy!r} has no option {name!r}; it has {valid_names}")
    return selector
