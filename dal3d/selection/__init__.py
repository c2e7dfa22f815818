"""Query strategies for active learning: select the frames to annotate from their scores."""

from dal3d.selection.api import pick, select, unscored
from dal3d.selection.regions.arguments import REGION_COST_UNITS
from dal3d.selection.registry import (
    COLD_START_STRATEGY,
    DEFAULT_STRATEGY,
    REGION_STRATEGY,
    SELECTORS,
    Selector,
    get_strategy_names,
    validate_unit,
)
from dal3d.selection.state import Basket, Pick
from dal3d.selection.stream import Stream
from dal3d.selection.units import QueryUnit

__all__ = [
    "COLD_START_STRATEGY",
    "DEFAULT_STRATEGY",
    "REGION_COST_UNITS",
    "REGION_STRATEGY",
    "SELECTORS",
    "Basket",
    "Pick",
    "QueryUnit",
    "Selector",
    "Stream",
    "get_strategy_names",
    "pick",
    "select",
    "unscored",
    "validate_unit",
]
