"""Sample-size and time limits, which bound a report's cost on large results."""

import time
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np


def subsample_items[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return a reproducible random sample of at most `max_count` of `items`, in their order."""
    if len(items) <= max_count:
        return list(items)
    # With a constant seed, every batch would be sampled at the same ranks.
    rng = np.random.default_rng(zlib.crc32(ascii(items[0]).encode()))
    indices = np.sort(rng.choice(len(items), max_count, replace=False))
    return [items[index] for index in indices.tolist()]


def iterate_with_timeout[T](items: Iterable[T], seconds: float, min_count: int = 1) -> Iterator[T]:
    """Yield `items` until `seconds` have passed, but at least the first `min_count`."""
    deadline = time.monotonic() + seconds
    for index, item in enumerate(items):
        if index >= min_count and time.monotonic() > deadline:
            return
        yield item
