"""Model-free selectors that space picks along each drive."""

import heapq
import math

import numpy as np

from dal3d.selection.drive_distances import DriveDistances, DriveTable
from dal3d.selection.lazy_greedy import fill_greedily
from dal3d.selection.numerics import BoolArray, FloatArray, RowIndices, format_magnitude
from dal3d.selection.state import Basket

_UNVISITED_DRIVE_METRES = 1e9


def select_even(basket: Basket) -> None:
    """Fill `basket` with every n-th frame, with one n for all drives, counting labelled frames."""
    drives = DriveTable(basket.scores, basket.labelled)
    order = drives.ranks.argsort(kind="stable")
    is_taken = np.arange(len(order)) >= drives.pool_size
    while not basket.is_full:  # One iteration, unless frames differ in cost.
        pick_count = max(1, int(basket.remaining_budget / basket.costs[basket.is_candidate].mean()))
        rows = order[(is_taken | np.pad(basket.is_candidate, (0, len(basket.labelled))))[order]]
        for row, step in _space_picks(
            rows, is_taken[rows], drives.drive_indices[rows], pick_count, basket.rng
        ):
            reason = f"Evenly spaced: 1 in {format_magnitude(step)} of its drive."
            is_taken[row] = basket.take(row, reason)


def _space_picks(
    rows: RowIndices,
    is_taken: BoolArray,
    drive_indices: RowIndices,
    pick_count: int,
    rng: np.random.Generator,
) -> list[tuple[int, float]]:
    """Apportion `pick_count` among the runs of untaken `rows` by length; return (row, step)s."""
    # Element i of these masks compares frame i with frame i - 1.
    same_drive = np.r_[False, drive_indices[1:] == drive_indices[:-1], False]
    is_free = np.r_[False, ~is_taken, False]
    same_run = same_drive & is_free[:-1] & is_free[1:]
    starts = np.flatnonzero(~is_taken & ~same_run[:-1])
    ends = np.flatnonzero(~is_taken & ~same_run[1:]) + 1
    before, after = same_drive[starts] / 2, same_drive[ends] / 2  # A taken neighbour counts 0.5.
    lengths, neighbours = ends - starts + before + after, before + after
    counts = np.zeros(len(starts), np.int64)
    priorities = zip(-lengths / (neighbours + 0.5), rng.random(len(starts)), strict=True)
    queue = [(priority, tie_break, run) for run, (priority, tie_break) in enumerate(priorities)]
    heapq.heapify(queue)
    for _ in range(min(pick_count, int((~is_taken).sum()))):  # Sainte-Laguë's method
        _, tie_break, run = heapq.heappop(queue)
        counts[run] += 1
        if counts[run] < ends[run] - starts[run]:
            priority = -lengths[run] / (counts[run] + neighbours[run] + 0.5)
            heapq.heappush(queue, (priority, tie_break, run))
    picks = []
    for run in np.flatnonzero(counts).tolist():
        step = lengths[run] / (counts[run] + neighbours[run])
        phase = 0.5 + before[run] if neighbours[run] else rng.random()
        offsets = (np.arange(counts[run]) + phase) * step - before[run]
        picks += [(row, step) for row in rows[starts[run] + offsets.astype(np.int64)].tolist()]
    # Shuffled, so that a prefix of the picks is not all from one drive.
    return [picks[index] for index in rng.permutation(len(picks))]


def select_spread(basket: Basket) -> None:
    """Fill `basket` by farthest-point sampling in each drive: by pose, else time, else order.

    A drive with no labelled or picked frame first gets a random one.
    """
    drives = DriveTable(basket.scores, basket.labelled)
    has_poses = drives.compute_complete_mask(drives.positions)
    has_times = drives.compute_complete_mask(drives.times)
    metres_per_second, metres_per_frame = _estimate_speeds(drives, has_poses, has_times)
    coordinates = np.zeros((1 if drives.positions is None else 3, len(has_poses)))
    if not (has_poses | has_times).all():
        coordinates[0] = drives.ranks * metres_per_frame
    if drives.times is not None:
        coordinates[0, has_times] = drives.times[has_times] * metres_per_second
    if drives.positions is not None:
        coordinates[:, has_poses] = drives.positions[:, has_poses]
    distances, tie_break_noise = DriveDistances(drives, coordinates), basket.sample_uniform()

    def compute_gains(rows: RowIndices) -> FloatArray:
        noise = tie_break_noise[rows]
        return np.minimum(distances(rows), _UNVISITED_DRIVE_METRES * (1 + noise)) + 1e-9 * noise

    def record_pick(row: int) -> str:
        metres = distances(np.array([row]))[0]
        distances.add_frame(row)
        if math.isinf(metres):
            return "The first pick of its drive."
        units = ("m", 1.0), ("s", metres_per_second), ("frames", metres_per_frame)
        unit, metres_per_unit = units[0 if has_poses[row] else 1 if has_times[row] else 2]
        distance = format_magnitude(metres / metres_per_unit)
        return f"{distance} {unit} from any labelled or picked frame of its drive."

    fill_greedily(basket, compute_gains, record_pick)


def _estimate_speeds(
    drives: DriveTable, has_poses: BoolArray, has_times: BoolArray
) -> tuple[float, float]:
    """Return metres per second and per frame, for the drives that lack poses.

    They are the means of the drives that have poses. If none has, only their ratio matters.
    """
    if has_poses.all() or (has_times.all() and not has_poses.any()):
        return 1.0, 1.0  # All drives are compared in one unit.
    metres_per_frame = drives.compute_mean_step(drives.positions, has_poses) or 1.0
    seconds_per_frame = (
        drives.compute_mean_step(drives.times, has_times & has_poses)
        or drives.compute_mean_step(drives.times, has_times)
        or 1.0
    )
    return metres_per_frame / seconds_per_frame, metres_per_frame
