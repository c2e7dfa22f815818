"""The 3D box labels of one frame."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from dal3d.data.scan import Array

UNKNOWN_OCCLUSION = 3


@dataclass(frozen=True, eq=False)
class Boxes:
    """K labelled objects. A field that the data set lacks is None.

    values: float32 [K, 7]: x, y, z of the centre, length, width, height, yaw; in the LiDAR frame.
    names: each object's class.
    truncation: float32 [K], from 0 (inside the image) to 1.
    occlusion: int64 [K]: 0 visible, 1 partly occluded, 2 largely occluded, 3 unknown.
    image_boxes: float32 [K, 4]: left, top, right, bottom, in pixels.
    scores: float32 [K], in a detector's results.
    tracks: int64 [K], track ids, constant within a drive.
    rotations: float32 [K, 3, 3], from box to LiDAR axes, including any roll and pitch.
    dont_care: float32 [D, 4], image regions that were left unlabelled.
    """

    values: torch.Tensor
    names: tuple[str, ...]
    truncation: torch.Tensor | None = None
    occlusion: torch.Tensor | None = None
    image_boxes: torch.Tensor | None = None
    scores: torch.Tensor | None = None
    tracks: torch.Tensor | None = None
    dont_care: torch.Tensor | None = None
    rotations: torch.Tensor | None = None

    @classmethod
    def from_arrays(
        cls, values: Array, names: tuple[str, ...], **optional_fields: Array | None
    ) -> Self:
        """Copy `values` [K, 7] and `optional_fields` into float32 or int64 tensors."""

        def to_tensor(array: Array) -> torch.Tensor:
            dtype = np.float32 if array.dtype.kind == "f" else np.int64
            return torch.from_numpy(array.astype(dtype, order="C"))

        tensors = {
            name: to_tensor(array) for name, array in optional_fields.items() if array is not None
        }
        return cls(to_tensor(values), names, **tensors)

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: slice = slice(None)) -> Self:
        """Copy the objects in `rows`, by default all, and all of `dont_care`."""
        fields = dict(vars(self))
        for name, value in fields.items():
            if isinstance(value, torch.Tensor):
                fields[name] = value.clone() if name == "dont_care" else value[rows].clone()
        fields["names"] = self.names[rows]
        return type(self)(**fields)
