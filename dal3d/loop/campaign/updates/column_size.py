"""The columns that a data set's partial point labels cover, and the size of those columns."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from dal3d import ops
from dal3d.data import Frame
from dal3d.data.region import validate_region_size

# In a sequence of a campaign's export: the side in metres of its labelled columns.
REGION_SIZE_FILE = "origins/region_size.txt"

_CANDIDATE_SIZES = 0.1, 0.25, *(step / 2 for step in range(1, 33))
_SAMPLE_FRAME_COUNT = 8
# Every divisor of the true size fits too, and also fits some points that were labelled outside the
# regions. With this exponent, half the size must fit 19% more points to rank higher.
_SIZE_EXPONENT = 0.25


def find_covered_columns(points: Tensor, coverage: Tensor, size: float) -> tuple[Tensor, Tensor]:
    """Find the K columns of `size` metres whose `points` are all in `coverage`, bool [N].

    Returns their cells [K, 2], and each point's index among them or -1, as int32 [N].
    """
    # An export writes an invalid point as zeros, which moves it into the column (0, 0).
    columns = ops.find_regions(points, size, mask=coverage | points[:, :3].any(1))
    rows = columns.index.long() + 1  # Row 0 has the points that are in no column.
    is_covered = rows[~coverage].bincount(minlength=len(columns.cell) + 1) == 0
    is_covered[0] = False
    indices = (is_covered.cumsum(0, dtype=torch.int32) - 1).where(is_covered, -1)
    return columns.cell[is_covered[1:]], indices[rows]


def find_column_size(frames: Sequence[Frame]) -> float | None:
    """Return the size of the labelled columns of the partly labelled `frames`.

    Each frame has an entirely labelled column of that size. The result is None if no size fits.
    """
    for size in _generate_candidate_sizes(frames):
        if all(_count_fitting_points(frame, [size])[0] for frame in frames):
            return size
    return None


def _generate_candidate_sizes(frames: Sequence[Frame]) -> Iterator[float]:
    """Yield the sizes that the exports of `frames` state, then others by how well they fit."""
    paths = {frame.path.parent.parent / REGION_SIZE_FILE for frame in frames}
    yield from sorted({_read_region_size(path) for path in paths if path.exists()})
    sample = frames[:: len(frames) // _SAMPLE_FRAME_COUNT + 1]
    counts = torch.tensor([_count_fitting_points(frame, _CANDIDATE_SIZES) for frame in sample])
    scores = counts.sum(0) * torch.tensor(_CANDIDATE_SIZES) ** _SIZE_EXPONENT
    yield from (_CANDIDATE_SIZES[i] for i in scores.argsort(descending=True) if counts[:, i].all())


def _count_fitting_points(frame: Frame, sizes: Sequence[float]) -> list[int]:
    """Count the points of `frame` in entirely labelled columns, for each of `sizes`."""
    points, labels = frame.points, frame.point_labels
    assert labels is not None
    return [int((find_covered_columns(points, labels >= 0, size)[1] >= 0).sum()) for size in sizes]


def _read_region_size(path: Path) -> float:
    try:
        return validate_region_size(float(path.read_text("utf-8-sig")))
    except ValueError as error:
        raise ValueError(f"{path}: expected a number of metres in UTF-8: {error}") from error
