"""Compiled loops that link boxes into tracks, and match those of two detectors."""

import math

import numba
import numpy as np

from dal3d.data.scan import Array

_MAX_GAP_FRAMES = 10  # A track ends after this many frames without a box,
_MAX_GAP_SECONDS = 1.05  # or after this time.
_POSITION_TOLERANCE = 1.2  # Metres: the detector's localisation error.
_SPEED_TOLERANCE = 4.0  # m/s: the error of a track's velocity.
_NEW_TRACK_SPEED = 35.0  # m/s along the heading of a vehicle whose velocity is not yet known.
_VEHICLE_LENGTH = 3.5  # Metres; shorter objects are slower in proportion.
_TURN_TOLERANCE = 0.15  # rad/s: the error of the sensor's turn rate, without poses.
_CLASS_CHANGE_COST = 0.5
_WINDOW_SECONDS = 0.35  # The time constant of the weights of neighbouring frames.

_compile = numba.njit(nogil=True, error_model="numpy", cache=True)


def sort_within_frames(offsets: Array, values: Array) -> Array:
    """Return the indices [K] that sort `values` [K] within each frame of `offsets` [N + 1]."""
    frame_indices = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    return np.lexsort((values, frame_indices))


@_compile
def _bisect_rows(rows: Array, order: Array, start: int, end: int, minimum: float) -> int:
    """Return the first index in `start:end` at which `rows[order, 0]` reaches `minimum`."""
    while start < end:
        middle = (start + end) // 2
        start, end = (middle + 1, end) if rows[order[middle], 0] < minimum else (start, middle)
    return start


@_compile
def link_boxes(
    offsets: Array,
    times: Array,
    is_first: Array,
    is_world: Array,
    boxes: Array,
    velocities: Array,
    classes: Array,
    is_confident: Array,
    x_order: Array,
    max_count: int,
) -> Array:
    """Return the index [K] of each box's predecessor in its track, or -1.

    A track moves at constant velocity, and takes the nearest box within an elliptical gate.

    Args:
        offsets: [N + 1], as in `PredictedBoxes`, for frames in time order.
        times: [N], in seconds.
        is_first: [N], whether a frame starts a sequence.
        is_world: [N], whether its boxes are in world coordinates, not the sensor's.
        boxes: [K, 4], x, y, yaw and length.
        velocities: [K, 2] as the detector predicts them, or [0, 2].
        classes: [K].
        is_confident: [K]. Confident boxes and tracks are matched first.
        x_order: [K], from `sort_within_frames` for the boxes' x.
        max_count: At least the number of boxes in any frame.
    """
    previous = np.full(len(boxes), -1, np.int64)
    capacity = (_MAX_GAP_FRAMES + 2) * max_count
    # Each open track's last box, that box's frame, its box count, and its velocity.
    last_boxes, last_frames = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    lengths, speeds = np.empty(capacity, np.int64), np.empty((capacity, 2))
    track_count = 0
    scene_speed = np.zeros(2)  # Without poses, the median track's velocity estimates ego motion.
    for frame in range(len(times)):
        start, end = offsets[frame], offsets[frame + 1]
        if is_first[frame]:
            track_count = 0
            scene_speed[0] = scene_speed[1] = 0
        open_count = 0
        for track in range(track_count):
            age = frame - last_frames[track]
            seconds = times[frame] - times[last_frames[track]]
            max_age = min(_MAX_GAP_FRAMES, 2 * lengths[track])
            if age <= 2 or (age <= max_age and seconds <= _MAX_GAP_SECONDS):
                last_boxes[open_count], last_frames[open_count] = last_boxes[track], frame - age
                lengths[open_count] = lengths[track]
                for axis in range(2):
                    speeds[open_count, axis] = speeds[track, axis]
                open_count += 1
        track_count = open_count

        pairs = []
        for track in range(track_count):
            last = last_boxes[track]
            x, y, yaw, length = boxes[last]
            seconds = times[frame] - times[last_frames[track]]
            across = along = _POSITION_TOLERANCE + _SPEED_TOLERANCE * seconds
            if lengths[track] == 1 and not len(velocities):
                along += _NEW_TRACK_SPEED * seconds * min(1.0, length / _VEHICLE_LENGTH)
            if not is_world[frame]:
                turn = _TURN_TOLERANCE * seconds * math.hypot(x, y)
                across, along = math.hypot(across, turn), math.hypot(along, turn)
            x, y = x + speeds[track, 0] * seconds, y + speeds[track, 1] * seconds
            cos, sin = math.cos(yaw), math.sin(yaw)
            for rank in range(_bisect_rows(boxes, x_order, start, end, x - along), end):
                box = x_order[rank]
                dx, dy = boxes[box, 0] - x, boxes[box, 1] - y
                if dx > along:
                    break
                if abs(dy) > along:
                    continue
                cost = math.hypot((cos * dx + sin * dy) / along, (cos * dy - sin * dx) / across)
                cost += _CLASS_CHANGE_COST * (classes[box] != classes[last])
                if cost < 1:
                    cost += 0.25 * (2 - is_confident[box] - is_confident[last])
                    cost += 0.25 * (lengths[track] == 1) + 0.05 * (frame - last_frames[track])
                    pairs.append((cost, track, box))
        pairs.sort()

        steady_tracks = []
        for _, track, box in pairs:
            last = last_boxes[track]
            if last >= start or previous[box] >= 0:
                continue
            seconds = times[frame] - times[last_frames[track]]
            gain = max(1 / lengths[track], min(1.0, 0.25 + 1.5 * seconds))
            for axis in range(2):
                speed = (boxes[box, axis] - boxes[last, axis]) / seconds
                speed = velocities[box, axis] if len(velocities) else speed
                speeds[track, axis] += gain * (speed - speeds[track, axis])
            previous[box], last_boxes[track], last_frames[track] = last, box, frame
            lengths[track] += 1
            if is_confident[box] and lengths[track] > 2 and not is_world[frame]:
                steady_tracks.append(track)
        for axis in range(2 if steady_tracks else 0):
            ordered = sorted([speeds[track, axis] for track in steady_tracks])
            scene_speed[axis] = ordered[len(ordered) // 2]
        for box in range(start, end):
            if previous[box] < 0:
                last_boxes[track_count], last_frames[track_count] = box, frame
                lengths[track_count] = 1
                for axis in range(2):
                    speed = velocities[box, axis] if len(velocities) else scene_speed[axis]
                    speeds[track_count, axis] = speed
                track_count += 1
    return previous


@_compile
def fill_gaps(
    frame_count: int, rows: Array, previous: Array, positions: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """Insert an element in each frame that a track skips, with an interpolated position.

    `rows`, `previous` and `positions` describe the K boxes. Returns, for the M elements in frame
    order: the box at or after each, whether it is that box, and those three arrays.
    """
    cursors = np.zeros(frame_count + 1, np.int64)
    for box in range(len(rows)):
        first_row = rows[box] if previous[box] < 0 else rows[previous[box]] + 1
        for row in range(first_row, rows[box] + 1):
            cursors[row + 1] += 1
    for row in range(frame_count):
        cursors[row + 1] += cursors[row]
    count = cursors[-1]
    sources, is_box = np.empty(count, np.int64), np.empty(count, np.bool_)
    new_rows, new_previous = np.empty(count, np.int64), np.empty(count, np.int64)
    new_positions, indices = np.empty((count, 2), np.float32), np.empty(len(rows), np.int64)
    for box in range(len(rows)):
        start, last = (box, -1) if previous[box] < 0 else (previous[box], indices[previous[box]])
        for row in range(min(rows[start] + 1, rows[box]), rows[box] + 1):
            index = cursors[row]
            cursors[row] += 1
            sources[index], is_box[index] = box, row == rows[box]
            new_rows[index], new_previous[index], last = row, last, index
            fraction = (rows[box] - row) / max(1, rows[box] - rows[start])
            for axis in range(2):
                step = positions[start, axis] - positions[box, axis]
                new_positions[index, axis] = positions[box, axis] + fraction * step
        indices[box] = last
    return sources, is_box, new_rows, new_previous, new_positions


@_compile
def sum_neighbours(values: Array, times: Array, previous: Array) -> Array:
    """Sum `values` [K] over the other elements of each chain, with weights that decay with time.

    `previous` [K] is the lower index of each element's predecessor, or -1; `times` is [K].
    """
    before, after = np.zeros(len(values), np.float32), np.zeros(len(values), np.float32)
    for index in range(len(values)):
        other = previous[index]
        if other >= 0:
            weight = math.exp((times[other] - times[index]) / _WINDOW_SECONDS)
            before[index] = weight * (before[other] + values[other])
    for index in range(len(values) - 1, -1, -1):
        other = previous[index]
        if other >= 0:
            weight = math.exp((times[other] - times[index]) / _WINDOW_SECONDS)
            after[other] = weight * (after[index] + values[index])
    return before + after


@_compile
def match_objects(
    offsets: Array,
    objects: Array,
    other_offsets: Array,
    others: Array,
    x_order: Array,
    metres: float,
) -> Array:
    """Pair `objects` [K, 3] with `others` of the same frame within `metres`.

    Both hold x, y and a group. Pairs are formed by ascending distance, those within a group first.
    `x_order` is from `sort_within_frames` for the x of `others`. Returns each object's partner [K],
    or -1.
    """
    partners = np.full(len(objects), -1, np.int64)
    is_taken = np.zeros(len(others), np.bool_)
    for frame in range(len(offsets) - 1):
        pairs = []
        start, end = other_offsets[frame], other_offsets[frame + 1]
        for index in range(offsets[frame], offsets[frame + 1]):
            first = _bisect_rows(others, x_order, start, end, objects[index, 0] - metres)
            for rank in range(first, end):
                other = x_order[rank]
                dx, dy = others[other, 0] - objects[index, 0], others[other, 1] - objects[index, 1]
                if dx > metres:
                    break
                cost = (dx * dx + dy * dy) / metres**2
                if cost < 1:
                    pairs.append((cost + (objects[index, 2] != others[other, 2]), index, other))
        pairs.sort()
        for _, index, other in pairs:
            if partners[index] < 0 and not is_taken[other]:
                partners[index], is_taken[other] = other, True
    return partners
