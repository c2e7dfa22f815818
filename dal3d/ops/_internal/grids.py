"""Validation of the cell sizes and bounds of grids."""

from collections.abc import Sequence

from dal3d.ops._internal.checks import TensorLike, as_numbers

MAX_AXIS_CELLS = 2**23  # float32 cannot distinguish more
MIN_LENGTH, MAX_LENGTH = 1e-30, 1e30

type Numbers = Sequence[float] | TensorLike


def as_sizes(name: str, size: float | Numbers, axis_count: int = 3) -> list[float]:
    """Expand `size`, one length or one per axis, to `axis_count` cell lengths."""
    sizes = as_numbers(size)
    if len(sizes) not in (1, axis_count) or not all(MIN_LENGTH <= x <= MAX_LENGTH for x in sizes):
        raise ValueError(
            f"{name} must be one length, or one for each of {', '.join('xyz'[:axis_count])}, "
            f"from {MIN_LENGTH} to {MAX_LENGTH}; got {size!r}"
        )
    return sizes if len(sizes) == axis_count else sizes * axis_count


def as_bounds(bounds: Numbers) -> list[float]:
    numbers = as_numbers(bounds)
    if len(numbers) == 6:
        x0, y0, z0, x1, y1, z1 = numbers
        is_ordered = x0 < x1 and y0 < y1 and z0 < z1
        if is_ordered and -MAX_LENGTH <= min(numbers) < max(numbers) <= MAX_LENGTH:
            return numbers
    raise ValueError(
        "bounds must be (xmin, ymin, zmin, xmax, ymax, zmax), finite and with each min below its "
        f"max; got {bounds!r}"
    )


def count_cells(low: float, high: float, size: float) -> int:
    """Compute round((`high` - `low`) / `size`) as spconv does: in float32, rounding halves up."""
    extent = _round_to_float32(_round_to_float32(high) - _round_to_float32(low))
    cell_count = int(_round_to_float32(extent / _round_to_float32(size)) + 0.5)
    if not 1 <= cell_count <= MAX_AXIS_CELLS:
        raise ValueError(
            f"a grid must have 1 to {MAX_AXIS_CELLS:,} cells along each axis, but bounds from "
            f"{low} to {high} at a size of {size} give {cell_count:,}; use the same unit for both"
        )
    return cell_count


def _round_to_float32(x: float) -> float:
    """Round `x` by Veltkamp's splitting, which torch.compile can trace."""
    scaled = x * (2**29 + 1)
    return scaled - (scaled - x)
