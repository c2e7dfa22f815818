"""Symbolic axes. An axis is a row-major product of factors, so it survives any aligned reshape."""

import math
from collections.abc import Iterable, Sequence

from torch import Tensor


class AxisFactor:
    """An index range of `length`, other than 1. Factors that are indexed together form one set.

    Attributes:
        mixed_at: The number of dropout sites before the latest operator that combined, moved or
            selected its indices.
        is_feature: Whether it indexes the outputs of a linear layer or `Conv1d`.
        is_batch: Whether index i is frame i.
        frame_indices: [`length`]: the frame of each index, if it indexes concatenated rows.
    """

    __slots__ = ("frame_indices", "is_batch", "is_feature", "length", "mixed_at", "replacement")

    def __init__(self, length: int, mixed_at: int = 0, *, is_feature: bool = False) -> None:
        self.length, self.mixed_at, self.is_feature = length, mixed_at, is_feature
        self.is_batch = False
        self.frame_indices: Tensor | None = None
        self.replacement: Axis = ()  # Its set's representative, or the two factors of a split.

    @property
    def has_frames(self) -> bool:
        """Whether the frame of each index is known."""
        return self.is_batch or self.frame_indices is not None


type Axis = tuple[AxisFactor, ...]  # Empty for length 1.


def make_axis(length: int, mixed_at: int = 0, *, is_feature: bool = False) -> Axis:
    """Return an axis of `length` that is unrelated to any other."""
    return () if length == 1 else (AxisFactor(length, mixed_at, is_feature=is_feature),)


def get_length(axis: Axis) -> int:
    """Return the number of indices of `axis`."""
    return axis[0].length if len(axis) == 1 else math.prod([factor.length for factor in axis])


def resolve_factors(axis: Iterable[AxisFactor]) -> list[AxisFactor]:
    """Return the current factors of `axis`, after all unifications and splits."""
    resolved = []
    for factor in axis:
        while len(factor.replacement) == 1:
            factor = factor.replacement[0]
        if factor.replacement:
            resolved += resolve_factors(factor.replacement)
        else:
            resolved.append(factor)
    return resolved


def unify_axes(first: Axis, second: Axis) -> None:
    """Record that `first` and `second`, of equal length, are indexed together."""
    left, right = list(first[::-1]), list(second[::-1])
    while left and right:
        kept, other = _pop_factor(left), _pop_factor(right)
        if kept.length != other.length:
            shorter, longer = sorted((kept.length, other.length))
            if not shorter or longer % shorter:
                return
            _split_factor(kept if kept.length > other.length else other, shorter)
            left.append(kept)
            right.append(other)
        elif kept is not other:
            kept.mixed_at = max(kept.mixed_at, other.mixed_at)
            kept.is_feature |= other.is_feature
            kept.is_batch |= other.is_batch
            if kept.frame_indices is None:
                kept.frame_indices = other.frame_indices
            other.replacement = (kept,)


def regroup_axes(axes: Sequence[Axis], shape: Sequence[int], mixed_at: int) -> list[Axis]:
    """Return `axes` reshaped to `shape`. New factors replace those that `shape` cuts across."""
    pending = [factor for axis in axes for factor in axis][::-1]
    regrouped = []
    for length in shape:
        group, remaining = [], length
        while remaining > 1:
            factor = _pop_factor(pending)
            if remaining % factor.length == 0:
                group.append(factor)
                remaining //= factor.length
            elif factor.length % remaining == 0:
                _split_factor(factor, remaining)
                pending.append(factor)
            else:
                pending.append(AxisFactor(factor.length * _pop_factor(pending).length, mixed_at))
        regrouped.append(tuple(group))
    return regrouped


def _pop_factor(stack: list[AxisFactor]) -> AxisFactor:
    while (factor := stack.pop()).replacement:
        stack += factor.replacement[::-1]
    return factor


def _split_factor(factor: AxisFactor, outer_length: int) -> None:
    """Replace `factor` by factors of `outer_length` and the quotient, with unknown frames."""
    factor.replacement = tuple(
        AxisFactor(length, factor.mixed_at, is_feature=factor.is_feature)
        for length in (outer_length, factor.length // outer_length)
    )
