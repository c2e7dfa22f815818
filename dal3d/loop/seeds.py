"""Seed derivation and seeded shuffling."""

import numpy as np

from dal3d.common.hashing import compute_digest


def derive_seed(*keys: str | int) -> int:
    """Return a 31-bit seed that depends only on `keys`. Changing a key changes the picks."""
    return int(compute_digest(map(str, keys)), 16) % 2**31


def shuffle_items[T](items: list[T], seed: int) -> list[T]:
    return [items[i] for i in np.random.default_rng(seed).permutation(len(items)).tolist()]
