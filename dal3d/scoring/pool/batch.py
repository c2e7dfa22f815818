"""The types that pools and the shard runner exchange."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

DEFAULT_BATCH_SIZE = 4

type Positions = npt.NDArray[np.int64]  # Indices of frames in the pool.
type LoadTask = Callable[[], PoolBatch | None]  # Returns None at the end of the pool.


class ReadFailure(NamedTuple):
    """A dataset's error, as text that can be sent from a DataLoader worker."""

    cause: str
    traceback: str


@dataclass(frozen=True)
class PoolBatch:
    """A collated batch, its frames' pool positions, and the positions that failed to load."""

    positions: list[int]
    data: Any
    read_failures: dict[int, ReadFailure] = field(default_factory=dict)
    digests: dict[int, int] = field(default_factory=dict)  # By position; only for a resumable run.
    reused_positions: list[int] = field(default_factory=list)  # Unchanged, so left out of `data`.


@dataclass(frozen=True)
class PoolShard:
    """The part of a pool that one rank loads."""

    requested_positions: Positions | None  # Of all ranks, sorted; None for an iterable pool.
    stored_digests: dict[int, int] | None  # Of frames with a stored score; None without `out`.
    rank: int
    world_size: int

    def get_positions(self) -> Positions:
        """Return this rank's positions. They are contiguous, since a recording is read in order."""
        assert self.requested_positions is not None
        return np.array_split(self.requested_positions, self.world_size)[self.rank]


def convert_to_tasks(batches: Iterator[PoolBatch]) -> Iterator[LoadTask]:
    """Return endless tasks that each load the next of `batches`."""
    return itertools.repeat(lambda: next(batches, None))
