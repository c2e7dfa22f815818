"""Dropout masks that depend only on the seed, the pass, the site and the index within a frame."""

import functools
import math
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

_SHARED_TABLE_SIZE = 1 << 19  # Values in all passes, for masks over several axes.
_MIN_SHARED_PATTERNS = 1024
_MAX_EXPANDED_VALUES = 1 << 20  # A mask with up to this many values in all passes is expanded once.
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15 - (1 << 64)


@dataclass(frozen=True)
class MaskLayout:
    """The index that each element of a site's input has within its frame.

    Attributes:
        shape: The mask's shape, which broadcasts against the input.
        feature_axis: The axis of the features or channels.
        row_axis: The axis, if any, along which several frames have several indices each.
        row_indices: The int64 index within its frame of each position on `row_axis`.
        shared_axes: The axes that have one value whatever their length.
    """

    shape: tuple[int, ...]
    feature_axis: int
    row_axis: int | None = None
    row_indices: bytes = b""
    shared_axes: frozenset[int] = field(default=frozenset(), compare=False)

    def get_indices(self, axis: int) -> npt.NDArray[np.int64]:
        """Return the index within its frame of each position on `axis`."""
        if axis == self.row_axis:
            return np.frombuffer(self.row_indices, np.int64).copy()
        return np.arange(self.shape[axis])


class DropoutMask:
    """One site's multipliers in all passes: 0 for a dropped unit and `scale` for a kept one.

    Each unit is dropped in `p * pass_count` passes, rounded at random. With `p=None`, its values
    are uniform instead, one in each of `pass_count` equal intervals of (0, 1).

    A unit's values depend on its index and not on the lengths of the axes, so trailing padding
    changes nothing. The units of the first row have a pattern each. The others hash to a pattern
    of a shared table and a rotation of its passes, which makes any two uncorrelated.
    """

    def __init__(
        self,
        site: str,
        layout: MaskLayout,
        p: float | None,
        scale: float,
        *,
        pass_count: int,
        seed: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.shape, self.p, self.scale, self.dtype = layout.shape, p, scale, dtype
        self.pass_count, self._device = pass_count, device
        key, axis = (seed, zlib.crc32(site.encode())), layout.feature_axis
        indices = [layout.get_indices(i) for i in range(len(self.shape))] or [np.arange(1)]
        patterns = _sample_stratified(key, int(indices[axis].max(initial=0)) + 1, pass_count, p)
        # [pass_count, features]: the first row, which is all of a mask that `is_featurewise`.
        self.keep = torch.from_numpy(patterns.take(indices[axis], 1)).to(device)
        unit_count = math.prod(self.shape)
        self.is_featurewise = unit_count == len(indices[axis])
        if not self.is_featurewise:
            self._table = _sample_shared_table(seed, pass_count, p, device)
            self._offsets = _hash_indices(key, indices, self._table.shape[1], device)
            first_row = [np.flatnonzero((i == axis) | (x == 0)) for i, x in enumerate(indices)]
            self._first_row = [torch.from_numpy(x).to(device) for x in np.ix_(*first_row)]
            self._first_row_shape = self._first_row[axis].shape
        is_small = unit_count * pass_count <= _MAX_EXPANDED_VALUES
        self._expanded = self._expand_factors(slice(None)) if is_small else None

    @property
    def first_factors(self) -> Tensor:
        """The multipliers [*shape] of the first pass."""
        return self.get_factors(slice(1))[0] if self._expanded is None else self._expanded[0]

    @functools.cached_property
    def minority_features(self) -> tuple[Tensor, ...]:
        """Each pass's indices into `keep`: of the dropped features if p < 0.5, else of the kept."""
        is_minority = self.keep != (self.p is not None and self.p < 0.5)
        indices: tuple[Tensor, ...] = is_minority.nonzero()[:, 1].split(is_minority.sum(1).tolist())
        return indices

    def get_factors(self, passes: slice) -> Tensor:
        """Return the multipliers [t, *shape] of the t `passes`."""
        return self._expand_factors(passes) if self._expanded is None else self._expanded[passes]

    def _expand_factors(self, passes: slice) -> Tensor:
        values = first_row = self.keep[passes]
        if not self.is_featurewise:
            values = self._table[passes][:, self._offsets].view(len(first_row), *self.shape)
            index: Any = slice(None), *self._first_row
            values[index] = first_row.view(len(first_row), *self._first_row_shape)
        return (values.to(self.dtype) * self.scale).view(len(values), *self.shape)


@functools.lru_cache(maxsize=64)
def _sample_stratified(
    key: tuple[int, ...], unit_count: int, pass_count: int, p: float | None
) -> npt.NDArray[Any]:
    """Return [`pass_count`, `unit_count`]: True where a pass keeps a unit, or uniform values."""
    uniform = np.random.default_rng(key).random((unit_count, pass_count + 1))
    ranks, jitter = uniform[:, 1:].argsort(axis=1), uniform[:, :1]
    if p is None:
        values: npt.NDArray[Any] = (
            ((ranks + jitter) / pass_count).clip(1e-7, 1 - 1e-7).astype(np.float32)
        )
    else:
        values = ranks >= np.floor(p * pass_count + jitter)
    return np.ascontiguousarray(values.T)


@functools.lru_cache(maxsize=64)
def _sample_shared_table(
    seed: int, pass_count: int, p: float | None, device: torch.device
) -> Tensor:
    """Return [`pass_count`, `pass_count` * patterns]: each rotation of each pattern's passes."""
    pattern_count = max(_MIN_SHARED_PATTERNS, _SHARED_TABLE_SIZE // pass_count)
    table = _sample_stratified.__wrapped__((seed, 0, 0, 1), pattern_count, pass_count, p)
    doubled = torch.from_numpy(table).flatten().repeat(2).to(device)
    return doubled.unfold(0, table.size, pattern_count)[:pass_count]  # A view.


def _hash_indices(
    key: tuple[int, int], indices: list[npt.NDArray[np.int64]], limit: int, device: torch.device
) -> Tensor:
    """Hash each combination of the axes' `indices` to an int32 below `limit`, flattened."""
    codes = torch.zeros((), dtype=torch.int64, device=device)
    for axis, values in enumerate(indices):
        random = np.random.PCG64([*key, axis + 1]).random_raw(int(values.max(initial=0)) + 1)
        codes = codes[..., None] ^ torch.from_numpy(random[values].view(np.int64)).to(device)
    high_bits = codes.mul_(_HASH_MULTIPLIER).bitwise_right_shift_(33).bitwise_and_((1 << 31) - 1)
    return high_bits.mul_(limit).bitwise_right_shift_(31).flatten().int()
