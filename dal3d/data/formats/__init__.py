"""Point-cloud formats, selected by suffix. Each is a module and an entry in `FORMATS`."""

import os
from collections.abc import Callable
from pathlib import Path

import torch

from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.formats import floats, las, npy, pcd, ply
from dal3d.data.limits import MAX_SCAN_BYTES, check_file_size
from dal3d.data.scan import Scan

FORMATS: dict[str, Callable[[Path], Scan]] = {
    ".bin": floats.read,
    ".pcd": pcd.read,
    ".ply": ply.read,
    ".las": las.read,
    ".laz": las.read,
    ".npy": npy.read,
}


def read_scan(path: str | os.PathLike[str], *, columns: int | None = None) -> Scan:
    """Read the points at `path`, and the float64 origin subtracted from world coordinates.

    `columns` is the number of floats per point in a `.bin` file: by default 4, or 5 in `.pcd.bin`.
    """
    path = path if isinstance(path, Path) else Path(path)
    read = FORMATS.get(path.suffix.lower())
    if read is None:
        raise ValueError(f"{path}: expected a scan file, ending in one of {', '.join(FORMATS)}")
    check_file_size(path, MAX_SCAN_BYTES)
    with prefix_errors_with_path(path):
        return floats.read(path, columns) if read is floats.read else read(path)


def read_points(path: str | os.PathLike[str], *, columns: int | None = None) -> torch.Tensor:
    """Read `path` as float32 [N, 4]: x, y, z and intensity (0 if the file has none).

    Every point is kept in file order, including missing returns. World coordinates are shifted
    towards zero; `read_scan` returns the offset, and describes `columns`.
    """
    return read_scan(path, columns=columns).points
