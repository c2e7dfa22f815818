"""Ray casting. Shapes are upright, so a column of beams meets one in a single vertical slice.

The sensor is at the origin of a level frame. A ray's depth is measured along the ground, and its
slope is its rise per metre of depth. Arrays of rays are float32 [columns, beams].
"""

import math

import numba
import numpy as np

from dal3d.data.scan import Array
from dal3d.data.simulation.shapes import BOX, ELLIPSOID

MAX_RANGE = 80.0
_RANGE_NOISE = 0.01
_SMOOTH_INTENSITY_NOISE, _ROUGH_INTENSITY_NOISE = 0.04, 0.08  # Walls; leaves.
_BASE_DROP_RATE = 0.01
_DARK_DROP_RATE = 0.5  # For a black surface at MAX_RANGE.

# NumPy's error model lets the loops over beams vectorise.
_compile = numba.njit(nogil=True, error_model="numpy")


@_compile
def cast_rays(
    shapes: Array,
    azimuths: Array,
    slopes: Array,
    penetrations: Array,
    depths: Array,
    shape_indices: Array,
) -> Array:
    """Lower `depths` to each ray's first hit, and write that shape's index to `shape_indices`.

    `azimuths` [columns, 2] are cosines and sines of evenly spaced angles from zero. `penetrations`
    is each ray's penetration depth, in units of a shape's free path. Returns, for each outline, the
    fraction of its rays that earlier shapes blocked.
    """
    column_count, beam_count = slopes.shape
    occluded_fractions = np.empty(len(shapes))
    enter, leave = np.empty(beam_count, np.float32), np.empty(beam_count, np.float32)
    zero, one = np.float32(0), np.float32(1)
    for index in range(len(shapes)):
        shape = shapes[index]
        primitive, free_path = shape["primitive"], np.float32(shape["free_path"])
        bottom, top = np.float32(shape["bottom"]), np.float32(shape["top"])
        half_length, half_width = shape["length"] / 2, shape["width"] / 2
        radius, distance = math.hypot(half_length, half_width), math.hypot(shape["x"], shape["y"])
        first, last = 0, column_count
        if distance > radius:
            bearing, half_angle = math.atan2(shape["y"], shape["x"]), math.asin(radius / distance)
            first = math.ceil((bearing - half_angle) / math.tau * column_count)
            last = math.ceil((bearing + half_angle) / math.tau * column_count)

        # In the shape's own frame, scaled so that it spans -1 to 1.
        cos, sin = math.cos(shape["heading"]), math.sin(shape["heading"])
        xx, xy, yx, yy = cos / half_length, sin / half_length, -sin / half_width, cos / half_width
        x, y = xx * shape["x"] + xy * shape["y"], yx * shape["x"] + yy * shape["y"]
        ray_count = blocked_count = 0
        for unwrapped in range(first, last):
            column = (
                unwrapped + column_count
                if unwrapped < 0
                else unwrapped - column_count
                if unwrapped >= column_count
                else unwrapped
            )
            dx = xx * azimuths[column, 0] + xy * azimuths[column, 1]
            dy = yx * azimuths[column, 0] + yy * azimuths[column, 1]
            squared_norm = dx * dx + dy * dy
            if primitive == BOX:
                near = max((x * np.sign(dx) - 1) / abs(dx), (y * np.sign(dy) - 1) / abs(dy))
                far = min((x * np.sign(dx) + 1) / abs(dx), (y * np.sign(dy) + 1) / abs(dy))
                if (dx == 0 and abs(x) > 1) or (dy == 0 and abs(y) > 1):
                    continue
            else:
                middle = (x * dx + y * dy) / squared_norm
                half = math.sqrt(max(middle * middle - (x * x + y * y - 1) / squared_norm, 0.0))
                near, far = middle - half, middle + half
            if far <= max(near, 0.0):
                continue

            if primitive == ELLIPSOID:
                # The slice is an ellipse; scale it to a circle, and measure from its centre.
                centre, depth_scale = np.float32((near + far) / 2), np.float32(2 / (far - near))
                height_scale = np.float32(
                    2 * depth_scale / (top - bottom) / math.sqrt(squared_norm)
                )
                height = np.float32((top + bottom) / 2)
                for beam in range(beam_count):
                    rise = slopes[column, beam] * height_scale
                    offset = (slopes[column, beam] * centre - height) * height_scale
                    scale = one / (depth_scale * depth_scale + rise * rise)
                    closest = centre - rise * offset * scale
                    chord = np.sqrt(max(scale * (one - (offset * depth_scale) ** 2 * scale), zero))
                    enter[beam], leave[beam] = closest - chord, closest + chord
            else:
                for beam in range(beam_count):
                    inverse_slope = one / slopes[column, beam]
                    enter[beam] = max(
                        np.float32(near), min(bottom * inverse_slope, top * inverse_slope)
                    )
                    leave[beam] = min(
                        np.float32(far), max(bottom * inverse_slope, top * inverse_slope)
                    )

            if free_path == math.inf:
                for beam in range(beam_count):
                    if enter[beam] < leave[beam]:
                        ray_count += 1
                        blocked_count += depths[column, beam] < enter[beam] - 0.05
                continue
            for beam in range(beam_count):
                depth = max(enter[beam], zero) + free_path * penetrations[column, beam]
                previous_depth, shape_index = depths[column, beam], shape_indices[column, beam]
                hit = depth < min(leave[beam], previous_depth)
                depths[column, beam] = depth if hit else previous_depth
                shape_indices[column, beam] = np.int32(index) if hit else shape_index
        occluded_fractions[index] = blocked_count / max(ray_count, 1)
    return occluded_fractions


@_compile
def measure_returns(
    shapes: Array,
    azimuths: Array,
    slopes: Array,
    depths: Array,
    shape_indices: Array,
    range_noise: Array,
    intensity_noise: Array,
    drop_samples: Array,
    gains: Array,
    to_sensor: Array,
    points: Array,
    point_shapes: Array,
) -> int:
    """Write the returns to `points` and their shapes to `point_shapes`, and return the count.

    Returns are ordered by beam. `range_noise` and `intensity_noise` are standard normal, and
    `drop_samples` uniform. A shape whose intensity is NaN gives no return.
    """
    count = 0
    for beam in range(slopes.shape[1]):
        for column in range(slopes.shape[0]):
            shape_index, slope = shape_indices[column, beam], slopes[column, beam]
            if shape_index < 0 or math.isnan(shapes[shape_index]["intensity"]):
                continue
            range_per_depth = math.sqrt(1 + slope * slope)
            depth = (
                depths[column, beam] + _RANGE_NOISE * range_noise[column, beam] / range_per_depth
            )
            relative_range = depth * range_per_depth / MAX_RANGE
            noise_scale = (
                _ROUGH_INTENSITY_NOISE
                if shapes[shape_index]["free_path"] > 0.02
                else _SMOOTH_INTENSITY_NOISE
            )
            intensity = (
                shapes[shape_index]["intensity"] * gains[beam]
                + noise_scale * intensity_noise[column, beam]
            )
            drop_rate = _BASE_DROP_RATE + _DARK_DROP_RATE * relative_range * max(
                1 - intensity / 0.2, 0.0
            )
            if relative_range > 1 or drop_samples[column, beam] < drop_rate:
                continue
            x, y, z = depth * azimuths[column, 0], depth * azimuths[column, 1], depth * slope
            for axis in range(3):
                points[count, axis] = (
                    to_sensor[axis, 0] * x + to_sensor[axis, 1] * y + to_sensor[axis, 2] * z
                )
            points[count, 3] = np.rint(100 * min(max(intensity, 0.0), 0.99)) / 100
            point_shapes[count] = shape_index
            count += 1
    return count
