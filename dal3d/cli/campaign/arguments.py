"""Arguments that several subcommands take."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dal3d.common.formatting import format_count

if TYPE_CHECKING:
    from dal3d.loop.campaign import Campaign

CampaignArgument = Annotated[
    Path, typer.Argument(metavar="CAMPAIGN", help="The campaign's directory.")
]
ClipFramesOption = Annotated[
    int | None, typer.Option(metavar="N", help="Pick clips of up to N consecutive frames.")
]


def parse_assignments(option: str, texts: list[str] | None, expected: str) -> dict[str, str]:
    """Split each of the `texts` of `option` at its first "=". `expected` describes the form."""
    if any("=" not in text for text in texts or ()):
        raise ValueError(f"{option} must be {expected}, got {texts}")
    return dict(text.split("=", 1) for text in texts or ())


def format_unit_count(unit_ids: Collection[str]) -> str:
    """Count the frames and the regions among `unit_ids`, as in "2 frames and 30 regions"."""
    from dal3d.data.region import is_region_id

    region_count = sum(map(is_region_id, unit_ids))
    counts = {"frame": len(unit_ids) - region_count, "region": region_count}
    return " and ".join(format_count(n, unit) for unit, n in counts.items() if n) or "0 frames"


def open_campaign(directory: Path) -> "Campaign":
    from dal3d.loop.campaign import Campaign

    return Campaign(directory)
