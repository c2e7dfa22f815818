"""The selection options of `dal3d score` and `dal3d select`."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dal3d.cli.output import log_message

if TYPE_CHECKING:
    from dal3d.scoring import Scores
    from dal3d.scoring.frame_ids import FrameId
    from dal3d.selection import Pick, Selector

BudgetOption = Annotated[
    float,
    typer.Option(
        metavar="N",
        min=0,
        help="The annotation budget, in the unit of --cost. For regions, a number below 1 is a "
        "share of the pool.",
    ),
]
StrategyOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="greedy (the default), spread (the default without a model), top_k, power, "
        "k_centre, badge, batch_bald, even or random.",
    ),
]
CostOption = Annotated[
    str,
    typer.Option(
        metavar="NAME",
        help="The budget's unit: frames or boxes (as predicted); for regions, regions or points.",
    ),
]
StrategySettingsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=NUMBER", help="A strategy option, such as balance=2. Repeatable."
    ),
]
ReasonsFlag = Annotated[
    bool, typer.Option("--reasons", help="Print a tab and the reason after each id.")
]


@dataclass(frozen=True)
class SelectionRequest:
    """The options' values. Construction validates them, so errors surface before scoring."""

    budget: float
    strategy: str
    cost: str
    settings: list[str] | None
    seed: int
    print_reasons: bool

    def __post_init__(self) -> None:
        from dal3d.selection import REGION_COST_UNITS
        from dal3d.selection.api import validate_seed
        from dal3d.selection.registry import get_selector

        if self.cost not in ("frames", "boxes", *REGION_COST_UNITS):
            raise ValueError(f"--cost must be frames, boxes, regions or points, got {self.cost!r}")
        if float(self.budget).is_integer():
            vars(self)["budget"] = int(self.budget)
        elif not self.budget < 1:
            raise ValueError(f"--budget must be an integer, or a share below 1, got {self.budget}")
        validate_seed(self.seed)
        get_selector(self.strategy, self._parse_settings())

    @property
    def selector(self) -> "Selector":
        from dal3d.selection import SELECTORS

        return SELECTORS[self.strategy]

    def validate_unit(self, has_regions: bool) -> None:
        """Check that the options apply to frames, or with `has_regions` to regions."""
        from dal3d.selection import DEFAULT_STRATEGY, REGION_COST_UNITS, validate_unit

        if not has_regions and (self.cost in REGION_COST_UNITS or 0 < self.budget < 1):
            option = (
                f"--cost {self.cost}" if self.cost in REGION_COST_UNITS else "a --budget below 1"
            )
            raise ValueError(f"{option} needs region scores, from `dal3d score --region-size`")
        if has_regions and self.cost == "boxes":
            raise ValueError("--cost must be regions or points for region scores, got 'boxes'")
        if self.strategy != DEFAULT_STRATEGY:
            validate_unit(self.strategy, "regions" if has_regions else "frames")

    def compute_picks(self, scores: "Scores", budget: float, **options: Any) -> list["Pick"]:
        """Return the picks from `scores` within `budget`. `options` go to `selection.pick`."""
        from dal3d import selection

        options |= self._parse_settings() | {"cost": self.cost, "seed": self.seed}
        return selection.pick(scores, budget, self.strategy, **options)

    def print_picks(self, scores: "Scores", **options: Any) -> list["FrameId"]:
        """Print the picks from `scores` and return their ids. `options` go to `selection.pick`."""
        self.validate_unit(scores.regions is not None)
        picks = self.compute_picks(scores, self.budget, **options)
        noun = "frames" if scores.regions is None else "regions"
        unit = noun if self.cost == "frames" else self.cost
        if (total_cost := round(sum(pick.cost for pick in picks))) < self.budget // 1:
            log_message(
                f"No more {noun} fit: the picks cost {total_cost:,} of {self.budget:,} {unit}."
            )
        if picks:
            log_message(f"{noun.capitalize()} to label, best first:")
            lines = (
                f"{pick.id}\t{pick.reason}" if self.print_reasons else pick.id for pick in picks
            )
            print(*lines, sep="\n")
        return [pick.id for pick in picks]

    def _parse_settings(self) -> dict[str, Any]:
        return dict(parse_named_number("--set", text, "beta=2") for text in self.settings or ())


def parse_named_number(option: str, text: str, example: str) -> tuple[str, float]:
    """Parse `text` as KEY=NUMBER. `option` and `example` appear in the error message."""
    key, _, value = text.partition("=")
    with suppress(ValueError):
        number = float(value)
        return key.strip(), int(number) if number.is_integer() else number
    raise ValueError(f"{option} must be KEY=NUMBER, such as {example}, got {text!r}")
