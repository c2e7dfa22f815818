"""NumPy arrays: [N, 3 or more], an organised [H, W, 3 or more], or records with named fields."""

from pathlib import Path
from tokenize import TokenError

import numpy as np

from dal3d.data.limits import check_point_count
from dal3d.data.scan import Scan

_MAX_COLUMNS = 64


def read(path: Path) -> Scan:
    """Read the `.npy` file at `path`. Pickled objects are rejected."""
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
            trailing_byte = file.read(1)
    # A header that declares too large a shape fails to allocate, or gets untouched pages.
    except (ValueError, TypeError, OverflowError, MemoryError, SyntaxError, TokenError) as error:
        raise ValueError(f"is truncated, or not an array of numbers ({error})") from error
    if trailing_byte:
        raise ValueError("has more bytes than its header's array; save one array in a file")
    if array.dtype.names:
        check_point_count(array.size)
        return Scan.from_records(array.ravel())
    if array.dtype.kind not in "fiu":
        raise ValueError(f"expected real numbers, got {array.dtype}")
    if array.ndim not in (2, 3) or not 3 <= array.shape[-1] <= _MAX_COLUMNS:
        raise ValueError(
            f"expected [N, 3 to {_MAX_COLUMNS}] with one row per point, got {list(array.shape)}"
            + ("; did you mean to save points.T?" if array.ndim == 2 and len(array) >= 3 else "")
        )
    return Scan.from_rows(array.reshape(-1, array.shape[-1]))
