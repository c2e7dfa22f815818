"""`sensor_msgs/Image` as a PNG file."""

import io
import re
from typing import Any

import numpy as np

from dal3d.data.scan import Array

# Each encoding's Pillow mode, Pillow raw mode and bytes per pixel.
_PILLOW_MODES = {
    "rgb8": ("RGB", "RGB", 3),
    "bgr8": ("RGB", "BGR", 3),
    "8UC3": ("RGB", "BGR", 3),
    "rgba8": ("RGB", "RGBX", 4),
    "bgra8": ("RGB", "BGRX", 4),
    "mono8": ("L", "L", 1),
    "8UC1": ("L", "L", 1),
    "mono16": ("I;16", "I;16", 2),
}
# The offsets of Y, U and V in the four bytes of two pixels.
_YUV_OFFSETS = {"yuv422": (1, 0, 2), "uyvy": (1, 0, 2), "yuv422_yuy2": (0, 1, 3), "yuyv": (0, 1, 3)}
_match_bayer = re.compile(r"bayer_(rggb|bggr|gbrg|grbg)(8|16)").fullmatch


def is_camera_encoding(encoding: str) -> bool:
    """Test whether `encode_png` converts `encoding`. Depth images are not camera images."""
    return encoding in _PILLOW_MODES or encoding in _YUV_OFFSETS or bool(_match_bayer(encoding))


def encode_png(message: Any) -> bytes:
    """Encode the deserialised Image `message` as the content of a PNG file."""
    from PIL import Image

    if bayer := _match_bayer(message.encoding):
        pixels = _get_pixels(message, int(bayer[2]) // 8)
        image = Image.fromarray(_demosaic(pixels[..., 0 if message.is_bigendian else -1], bayer[1]))
    elif offsets := _YUV_OFFSETS.get(message.encoding):
        rows = _get_pixels(message, 2).reshape(message.height, -1)
        chroma = [rows[:, offset::4].repeat(2, axis=1) for offset in offsets[1:]]
        planes = np.dstack([rows[:, offsets[0] :: 2], *chroma])
        image = Image.frombytes("YCbCr", planes.shape[1::-1], planes.tobytes()).convert("RGB")
    else:
        mode, raw_mode, pixel_bytes = _PILLOW_MODES[message.encoding]
        raw_mode = "I;16B" if mode == "I;16" and message.is_bigendian else raw_mode
        data = _get_pixels(message, pixel_bytes).tobytes()
        image = Image.frombytes(mode, (message.width, message.height), data, "raw", raw_mode)
    image.save(output := io.BytesIO(), "PNG", compress_level=1)
    return output.getvalue()


def _get_pixels(message: Any, pixel_bytes: int) -> Array:
    """Return uint8 [height, width, `pixel_bytes`], without the padding of rows."""
    height, row_bytes, data = message.height, message.width * pixel_bytes, message.data
    if not 0 < height * row_bytes <= len(data) or len(data) % height:
        raise ValueError(
            f"expected {message.width} x {height} pixels of {message.encoding}, "
            f"got {len(data)} bytes"
        )
    return np.reshape(data.reshape(height, -1)[:, :row_bytes], (height, -1, pixel_bytes))


def _demosaic(mosaic: Array, pattern: str) -> Array:
    """Interpolate uint8 [H, W, 3] bilinearly from `mosaic`, whose 2 x 2 colours are `pattern`."""
    planes = np.zeros((*mosaic.shape, 3), np.uint16)
    for index, colour in enumerate(pattern):
        cells = slice(index // 2, None, 2), slice(index % 2, None, 2)
        planes[(*cells, "rgb".index(colour))] = mosaic[cells]
    padded = np.pad(planes, ((1, 1), (1, 1), (0, 0)), "reflect")
    rows = padded[:-2] + 2 * padded[1:-1] + padded[2:]
    sums = rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:]
    return np.asarray(sums // np.array([4, 8, 4], np.uint16), np.uint8)
