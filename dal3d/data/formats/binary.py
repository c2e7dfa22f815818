"""The binary body of a scan file."""

import io
import os

import numpy as np

from dal3d.data.scan import Array


def read_remaining_bytes(file: io.BufferedReader) -> Array:
    """Read the rest of `file` as writable uint8, without the stdio stream of `np.fromfile`."""
    data = np.empty(os.fstat(file.fileno()).st_size - file.tell(), np.uint8)
    return data[: file.readinto(data.data)]
