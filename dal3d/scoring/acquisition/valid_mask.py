"""Decide which cells of a prediction are scored."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from dal3d.scoring.model.cell_layout import CellLayout
from dal3d.scoring.model.prediction import Prediction
from dal3d.scoring.model.pytree import list_tensors
from dal3d.scoring.model.wrapper import get_model_input

_EMPTY = -1.0  # As `spherical_projection` marks empty pixels.
_MIN_ZEROED_FRACTION = 0.01
_MIN_REPEATED_FRACTION = 0.05
_MIN_RANGE_CHANNELS = 4  # An RGB image may have saturated regions.
_SAMPLED_PIXEL_COUNT = 251


def compute_valid_mask(
    prediction: Prediction, layout: CellLayout, batch: Any, empty: float | str | None
) -> Tensor | None:
    """Return a bool mask of `layout.shape`, or None if all cells are valid.

    The mask of `prediction` takes precedence. Otherwise a pixel of the range image in `batch` is
    invalid if it equals `empty` in every channel.
    """
    if prediction.mask is not None:
        device = (prediction.boxes if prediction.logits is None else prediction.logits).device
        mask: Tensor = prediction.mask.to(device, torch.bool).reshape(layout.shape)
        return mask
    if empty is None or len(layout.cell_shape) != 2:
        return None
    image = _find_range_image(get_model_input(batch), layout)
    return (
        None
        if image is None
        else torch.ne(image, _EMPTY if isinstance(empty, str) else empty).any(1)
    )


def validate_empty_value(layout: CellLayout, batch: Any, *, is_first_batch: bool) -> bool:
    """Raise if a frame of `batch` has pixels of zeros, which may or may not be empty.

    Return whether `batch` marks empty pixels with -1, so that later batches need no check.
    """
    if len(layout.cell_shape) != 2:
        return False
    image = _find_range_image(get_model_input(batch), layout)
    if image is None or image.shape[1] < 2 or not image.numel():
        return False
    if torch.eq(image, _EMPTY).all(1).any():
        return True
    fraction = float(torch.eq(image, 0).all(1).float().mean((1, 2)).max())
    if fraction >= _MIN_ZEROED_FRACTION:
        raise ValueError(
            f"{fraction:.0%} of a frame's pixels are 0 in every channel; pass empty=0 if they "
            "hold no point, as from SalsaNext's and RangeNet's loaders, or empty=None to score them"
        )
    if is_first_batch and image.shape[1] >= _MIN_RANGE_CHANNELS:
        _reject_repeated_pixel(image[0])
    return False


def _reject_repeated_pixel(image: Tensor) -> None:
    """Raise if many pixels of `image` [C, H, W] are equal, as normalised empty ones are."""
    pixels = image.flatten(1).T
    indices = torch.linspace(0, len(pixels) - 1, min(len(pixels), _SAMPLED_PIXEL_COUNT)).long()
    (value, count), *others = Counter(map(tuple, pixels[indices].tolist())).most_common()
    is_continuous = 2 * len(others) > len(indices) - count > 0  # Unlike one-hot channels.
    if is_continuous and count > 2 + _MIN_REPEATED_FRACTION * len(indices):
        raise ValueError(
            f"{count / len(indices):.0%} of a frame's pixels equal "
            f"{[round(channel, 3) for channel in value[:8]]}; if they hold no point, pass "
            "read=lambda output, batch: Prediction(logits=output, mask=...), else empty=None"
        )


def _find_range_image(inputs: Any, layout: CellLayout) -> Tensor | None:
    """Return the image in `inputs` that matches `layout` in size and has the most channels."""
    if isinstance(inputs, list) and all(getattr(frame, "ndim", 0) == 3 for frame in inputs):
        has_equal_shapes = len({frame.shape for frame in inputs}) == 1
        inputs = torch.stack(inputs) if has_equal_shapes else None
    images = [
        tensor
        for tensor in list_tensors(inputs)
        if tensor.is_floating_point() and tensor.shape[:1] + tensor.shape[2:] == layout.shape
    ]
    return max(images, key=lambda image: image.shape[1], default=None)
