"""The state of one selection: candidate frames, their costs, the remaining budget and the picks."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from torch import Tensor

from dal3d.data.region import Region
from dal3d.scoring import FrameId, Scores
from dal3d.selection.numerics import BoolArray, FloatArray, RowIndices, to_float_array
from dal3d.selection.units import QueryUnit

_BUDGET_TOLERANCE = 1e-9  # Relative, so that ten frames of cost 0.1 fit a budget of 1.


@dataclass(frozen=True)
class Pick:
    """A frame, clip or region to annotate, with its score, its cost and a reason."""

    id: FrameId
    score: float
    cost: float
    reason: str
    clip: QueryUnit | None = None
    region: Region | None = None

    @property
    def unit(self) -> QueryUnit:
        """What to annotate: the region, the clip's frames, or else the frame `id` alone."""
        if self.region:
            return QueryUnit(self.id, (self.region.frame_id,), self.region)
        return self.clip or QueryUnit(self.id, (self.id,))


def has_positional_ids(scores: Scores) -> bool:
    return scores.positions is not None and scores.ids == scores.positions.tolist()


class Basket:
    """The selection state. A selector calls `take` or `take_by` until `is_full`.

    Attributes:
        scores: The scores of the pool's N frames. A row is an index into them.
        labelled: The scores of the labelled frames; may be empty.
        values: [N], `scores.values` as float64.
        costs: [N], each frame's cost in the budget's unit.
        is_frame_budget: Whether that unit is frames or clips, whatever they contain.
        is_candidate: [N], whether a frame is allowed, not yet picked, and within the budget.
        remaining_budget: The budget minus the cost of `picks`.
        class_names: The class names for reasons; may be empty.
    """

    def __init__(
        self,
        scores: Scores,
        labelled: Scores,
        is_candidate: BoolArray,
        costs: FloatArray,
        is_frame_budget: bool,
        budget: float,
        seed: int,
        class_names: Sequence[str],
    ) -> None:
        self.scores, self.labelled, self.seed = scores, labelled, seed
        self.class_names = class_names
        self.values = to_float_array(scores.values)
        self.costs, self.is_frame_budget = costs, is_frame_budget
        self.is_candidate = is_candidate
        self.remaining_budget = budget * (1 + _BUDGET_TOLERANCE)
        self.rng = np.random.default_rng(seed)
        self.picks: list[Pick] = []
        self._candidate_count = self._max_cost = math.inf
        self._drop_over_budget_candidates()

    @property
    def is_full(self) -> bool:
        return self._candidate_count == 0

    @property
    def candidate_rows(self) -> RowIndices:
        return np.flatnonzero(self.is_candidate)

    def take(self, row: int, reason: str) -> bool:
        """Pick the frame at `row` with `reason`; return False if it is not a candidate."""
        if not self.is_candidate[row]:
            return False
        if self.scores.reasons and (evidence := self.scores.reasons[row]):
            reason = f"{evidence}. {reason}"
        self.picks.append(self._make_pick(row, reason))
        self.is_candidate[row] = False
        self.remaining_budget -= self.picks[-1].cost
        self._candidate_count -= 1
        self._drop_over_budget_candidates()
        return True

    def take_by(self, keys: FloatArray, reason: Callable[[int], str]) -> None:
        """Fill the basket by descending `keys` [N], ties in pool order, with `reason(row)`."""
        while not self.is_full:
            rows = self.candidate_rows
            max_count = int(min(len(rows), self.remaining_budget / self.costs[rows].min()))
            threshold = np.partition(keys[rows], -max_count)[-max_count]
            rows = rows[keys[rows] >= threshold]
            for row in rows[np.argsort(-keys[rows], kind="stable")[:max_count]].tolist():
                if self.is_candidate[row]:
                    self.take(row, reason(row))

    def sample_uniform(self) -> FloatArray:
        """Return [N] uniform samples in (0, 1), each a function of `seed` and the frame's id."""
        bits = self._hash_rows()
        bits += np.random.SeedSequence(self.seed).generate_state(1, np.uint64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        samples: FloatArray = ((bits >> np.uint64(12)) + 0.5) / 2.0**52
        return samples

    def require_column(self, name: str) -> Tensor:
        """Return the field `name` of `scores`, which the `score_pool` option `name` enables."""
        column: Tensor | None = getattr(self.scores, name)
        if column is None:
            raise ValueError(
                f"this strategy requires scores.{name}, got None; score with {name}=True. "
                "A .csv file does not store it, and a .safetensors file does"
            )
        return column

    def _make_pick(self, row: int, reason: str) -> Pick:
        return Pick(self.scores.ids[row], float(self.values[row]), float(self.costs[row]), reason)

    def _hash_rows(self) -> npt.NDArray[np.uint64]:
        return hash_ids(self.scores.ids)

    def _drop_over_budget_candidates(self) -> None:
        if self.remaining_budget < self._max_cost or math.isinf(self._candidate_count):
            self.is_candidate &= self.costs <= self.remaining_budget
            self._candidate_count = int(np.count_nonzero(self.is_candidate))
            if math.isinf(self._max_cost):
                self._max_cost = float(self.costs.max(where=self.is_candidate, initial=0))
            self._max_cost = min(self._max_cost, self.remaining_budget)  # An upper bound suffices.


def hash_ids(ids: Sequence[FrameId]) -> npt.NDArray[np.uint64]:
    """Return the CRC-32 of each of `ids`."""
    encoded_ids = (str(frame_id).encode(errors="surrogatepass") for frame_id in ids)
    return np.fromiter(map(zlib.crc32, encoded_ids), np.uint64, len(ids))
