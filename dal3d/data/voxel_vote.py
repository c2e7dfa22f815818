"""Transfer of classes between two point clouds, through the voxels that they share."""

import numba
import numpy as np
from numpy.typing import NDArray

COARSE_VOXEL_SIZE = 0.4
_SUBDIVISION = 2  # A coarse voxel's side holds 2 ** _SUBDIVISION fine voxels.
_AXIS_BITS = 21
_EMPTY = -1
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@numba.njit(cache=True, nogil=True)
def vote_in_voxels(
    source_points: NDArray[np.float32],
    classes: NDArray[np.int16],
    target_points: NDArray[np.float32],
) -> NDArray[np.int16]:
    """Return the class of each of `target_points` [N, 3 or more], or -1 for none.

    A point takes the class of the `source_points` [M, 3] in its coarse voxel if they all agree,
    and otherwise of those in its fine voxel if they do. `classes` [M] may be -1.
    """
    labels = np.full(len(target_points), -1, np.int16)
    source_keys, target_keys = _compute_keys(source_points), _compute_keys(target_points)
    is_open = np.ones(len(target_points), np.bool_)
    is_voting = np.ones(len(source_points), np.bool_)
    axis_mask = ((1 << _AXIS_BITS) - 1) >> _SUBDIVISION << _SUBDIVISION
    coarse_mask = axis_mask | axis_mask << _AXIS_BITS | axis_mask << 2 * _AXIS_BITS
    for mask in coarse_mask, -1:
        # Open addressing, at most half full.
        bits = max(12, int(np.log2(2 * is_voting.sum() + 1)) + 1)
        keys, votes = np.full(1 << bits, _EMPTY), np.full(1 << bits, -1, np.int16)
        slots = np.empty(len(source_points), np.int32)
        for i, key in enumerate(source_keys):
            if is_voting[i] and key != _EMPTY:
                slot = slots[i] = _find_slot(keys, bits, key & mask)
                is_unanimous = keys[slot] == _EMPTY or votes[slot] == classes[i]
                keys[slot], votes[slot] = key & mask, classes[i] if is_unanimous else -1
        for i, key in enumerate(source_keys):
            is_voting[i] = is_voting[i] and key != _EMPTY and votes[slots[i]] < 0
        for i, key in enumerate(target_keys):
            if is_open[i] and key != _EMPTY:
                slot = _find_slot(keys, bits, key & mask)
                labels[i], is_open[i] = votes[slot], keys[slot] != _EMPTY and votes[slot] < 0
    return labels


@numba.njit(cache=True)
def _compute_keys(points: NDArray[np.float32]) -> NDArray[np.int64]:
    """Pack each point's fine voxel into an integer; _EMPTY if it is not finite or out of range."""
    keys = np.empty(len(points), np.int64)
    scale, offset = (1 << _SUBDIVISION) / COARSE_VOXEL_SIZE, 1 << _AXIS_BITS - 1
    for i in range(len(points)):
        x, y, z = points[i, 0] * scale, points[i, 1] * scale, points[i, 2] * scale
        key = int(x + offset) | int(y + offset) << _AXIS_BITS | int(z + offset) << 2 * _AXIS_BITS
        keys[i] = key if 0 < abs(x) + abs(y) + abs(z) < offset else _EMPTY
    return keys


@numba.njit(cache=True, inline="always")
def _find_slot(keys: NDArray[np.int64], bits: int, key: int) -> int:
    """Return the slot of the table `keys` [2 ** bits] that holds `key`, or where it belongs."""
    slot = np.int64(np.uint64(key) * _HASH_MULTIPLIER >> np.uint64(64 - bits))
    while keys[slot] != _EMPTY and keys[slot] != key:
        slot = (slot + 1) & (len(keys) - 1)
    return int(slot)
