"""Random kernel arguments: extreme values, unusual memory layouts and invalid values."""

import math

import numpy as np
import torch

COUNTS = (0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65)
EXTREMES = np.float32([math.nan, math.inf, -math.inf, 3e38, -3e38, 1e20, 2**31, 1e-40, 0, -0.0])
INVALID_VALUES = (
    *(None, "3", b"", True, 0, -1, 0.5, 1j, 2**31, 2**63, 10**400, 1e-300, 1e300),
    *(math.nan, math.inf, -math.inf, (), [[]], [None], {}, (1, 2), [math.nan] * 6, [10**400] * 3),
    *(np.float32(math.nan), np.int8(-128), np.zeros(()), np.zeros((0, 0)), np.zeros((2, 0, 7))),
    *(np.zeros((0, 2, 7)), np.zeros((3, 4), bool), np.zeros((3, 7), complex), np.array(["a"])),
    *(np.zeros((3, 7), np.longdouble), np.zeros((3, 7), np.uint16), np.zeros((1, 1, 1, 1, 1))),
    *(torch.zeros(3, 7, device="meta"), torch.eye(7).to_sparse(), torch.zeros(3, 7).cfloat()),
)


class ArgumentGenerator:
    """The random choices for one input. With `has_extremes`, arrays include non-finite values."""

    def __init__(self, rng):
        self.rng, self.choice, self.randint = rng, rng.choice, rng.randint
        self.numpy = np.random.default_rng(rng.getrandbits(64))
        self.has_extremes = rng.random() < 0.4
        self._injects_invalid = rng.random() < 0.15

    def make_floats(self, *shape, spread=1.0):
        values = self.numpy.standard_normal(shape, np.float32) * np.float32(spread)
        if self.rng.random() < 0.25:
            values = np.round(values * 2) / 2  # ties, and points on the edges of cells
        return self.inject_extremes(values)

    def inject_extremes(self, values):
        if self.has_extremes and values.size:
            for _ in range(self.choice((1, 2, 12))):
                values.flat[self.rng.randrange(values.size)] = self.choice(EXTREMES)
        return values

    def make_scans(self, spread=1.0):
        columns = self.choice((3, 4, 4, 5, 9))
        counts = [self.choice(COUNTS) for _ in range(self.choice((1, 1, 1, 2, 3)))]
        if self.rng.random() < 0.003:
            counts[0] = self.randint(200, 5000)
        return [self.make_floats(count, columns, spread=spread) for count in counts]

    def make_boxes(self, count):
        values = self.numpy.standard_normal((count, self.choice((7, 7, 9))), np.float32)
        values[:, 3:6] = np.abs(values[:, 3:6]) * 2 + 0.5
        if self.rng.random() < 0.25:
            values = np.round(values * 2) / 2
            values[:, 6] *= np.float32(math.pi)
        return self.inject_extremes(values)

    def make_mask(self, *shape):
        return self.numpy.random(shape) < 0.7 if self.rng.random() < 0.4 else None

    def randomize_layout(self, array):
        """Return the values of `array` in a random memory layout or container."""
        match self.rng.randrange(12):
            case 0:
                return np.asfortranarray(array)
            case 1:
                return array[::-1].copy()[::-1]
            case 2:
                return np.repeat(array, 2, -1)[..., ::2]
            case 3:
                return array.astype(array.dtype.newbyteorder())
            case 4:
                shift = self.choice((1, array.itemsize))
                memory = bytearray(shift) + array.tobytes()
                return np.ndarray(array.shape, array.dtype, memory, shift)
            case 5:
                order = self.rng.sample(range(array.ndim), array.ndim)
                return torch.from_numpy(array.transpose(order).copy().transpose(np.argsort(order)))
            case 6 if array.dtype.kind == "f":
                return torch._neg_view(torch.from_numpy(-array))  # as `.conj().imag` gives
            case 7 if array.dtype.kind == "f":
                return torch.tensor(array, requires_grad=True)
        return array

    def call(self, function, *arguments, **options):
        """Call `function`, sometimes with one invalid argument, in which case raise `NoResult`."""
        converted = {
            k: self._convert_argument(v) for k, v in [*enumerate(arguments), *options.items()]
        }
        is_invalid = self._injects_invalid and self.rng.random() < 0.8
        if is_invalid:
            key = self.choice(list(converted))
            translated = self._translate_far(
                arguments[key] if isinstance(key, int) else options[key]
            )
            converted[key] = translated if self.rng.random() < 0.3 else self.choice(INVALID_VALUES)
        try:
            result = function(*[converted.pop(i) for i in range(len(arguments))], **converted)
        except (ValueError, TypeError):
            if not is_invalid:
                raise
        if is_invalid:
            raise NoResult
        return result

    def _translate_far(self, value):
        """Convert arrays in `value` to float64, offset to world coordinates or far beyond."""
        if isinstance(value, list):
            return [self._translate_far(entry) for entry in value]
        if not isinstance(value, np.ndarray):
            return value
        return value.astype(np.float64) + self.choice((0, 5e6, -1e25, 1e300))

    def _convert_argument(self, value):
        if isinstance(value, list):
            return [self._convert_argument(entry) for entry in value]
        return self.randomize_layout(value) if isinstance(value, np.ndarray) else value


class NoResult(Exception):
    """The call handled an injected invalid argument, so there is no result to compare."""
