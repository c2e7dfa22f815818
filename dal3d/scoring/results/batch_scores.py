"""The results of one batch, as the reducer hands them to the accumulator."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

type FinishFunction = Callable[[dict[str, Tensor]], dict[str, Tensor]]


class BatchScores(NamedTuple):
    """One batch's results."""

    columns: dict[str, Tensor]  # Columns of `Scores`, still on the device.
    maps: list[Tensor]  # The first score of each frame's cells; empty unless requested.
    regions: dict[str, Tensor] | None  # The result of `RegionReducer.compute_columns`.
    # If set, it turns `columns` into the final ones, and accepts those of many batches at once.
    finish: FinishFunction | None = None
