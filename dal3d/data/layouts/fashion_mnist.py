"""Fashion-MNIST's idx files, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from io import BufferedIOBase
from pathlib import Path
from typing import Self

import numpy as np
import torch

from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.frame import Frame
from dal3d.data.layouts.listing import DirectoryEntries, Listing
from dal3d.data.scan import Array, Scan

_IMAGE_FILENAME = re.compile(r"(train|t10k)-images[-.]idx3-ubyte(\.gz)?")
_SPLIT_BY_PREFIX = {"train": "train", "t10k": "test"}
_MAX_BYTES = 1 << 30
_MAX_SAMPLES = 10**7
_MAX_GZIP_RATIO = 1032
_CLASS_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


@contextmanager
def _open_idx(path: Path, axis_count: int) -> Iterator[tuple[BufferedIOBase, list[int]]]:
    """Yield the file at `path`, positioned after its header, and its shape of `axis_count` axes."""
    with (
        prefix_errors_with_path(path),
        gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file,
    ):
        try:
            magic, *shape = struct.unpack(f">{axis_count + 1}I", file.read(4 * axis_count + 4))
            if magic != 0x800 + axis_count:
                raise ValueError(
                    f"expected an idx{axis_count}-ubyte file, got the signature {magic:#x}"
                )
            if math.prod(shape) > _MAX_BYTES or shape[0] > _MAX_SAMPLES:
                raise ValueError(
                    f"its header declares {shape}, over the limits of {_MAX_SAMPLES} samples "
                    f"and {_MAX_BYTES} bytes"
                )
            max_size = path.stat().st_size * (_MAX_GZIP_RATIO if path.suffix == ".gz" else 1)
            if not 0 < math.prod(shape) <= max_size:
                raise ValueError(
                    f"is too small for its header's {shape} bytes; truncated or corrupt"
                )
            yield file, shape
        except (struct.error, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"the file is truncated or corrupt: {error}") from error


def _read_idx(path: Path, axis_count: int) -> Array:
    with _open_idx(path, axis_count) as (file, shape):
        data = file.read(math.prod(shape) + 1)
        if len(data) != math.prod(shape):
            raise ValueError(f"expected {shape} bytes, got {len(data)}; truncated or corrupt")
        return np.frombuffer(data, np.uint8).reshape(shape)


@cache_by_file_version
def _count_images(path: Path) -> int:
    with _open_idx(path, 3) as (_, shape):
        return shape[0]


@cache_by_file_version
def _read_images(path: Path) -> Array:
    return _read_idx(path, 3)


@cache_by_file_version
def _read_labels(path: Path) -> Array:
    labels = _read_idx(path, 1)
    if labels.max(initial=0) >= len(_CLASS_NAMES):
        raise ValueError(f"{path}: expected Fashion-MNIST's classes 0 to 9, got {labels.max()}")
    return labels


@lru_cache
def _list_label_paths(image_path: Path) -> list[Path]:
    name = image_path.name.replace("images", "labels").replace("idx3", "idx1")
    return [image_path.with_name(name.removesuffix(".gz") + suffix) for suffix in ("", ".gz")]


class FashionMnistFrame(Frame):
    @property
    def _index(self) -> int:
        return int(self.id.rpartition("/")[2])

    @property
    def _label_path(self) -> Path | None:
        return next(filter(Path.exists, _list_label_paths(self.path)), None)

    @property
    def scan(self) -> Scan:
        raise ValueError(f"{self.id} in {self.path} is an image, not a scan; use .image")

    @property
    def image(self) -> torch.Tensor:
        return torch.from_numpy(_read_images(self.path)[self._index, None].copy())

    @property
    def labelled(self) -> bool:
        return self._label_path is not None

    @property
    def label(self) -> int | None:
        if (path := self._label_path) is None:
            return None
        labels, count = _read_labels(path), _count_images(self.path)
        if len(labels) != count:
            raise ValueError(f"{path}: expected {count} labels, one per image, got {len(labels)}")
        return int(labels[self._index])


class FashionMnist(Listing):
    """A split: `directory` is the idx file of images, and `files` are the image indices."""

    class_names = _CLASS_NAMES
    has_indexed_classes = True

    @classmethod
    def detect(cls, entries: DirectoryEntries) -> list[Self]:
        # torchvision keeps an unpacked copy beside each archive, which sorts first.
        matches = sorted(
            filter(None, map(_IMAGE_FILENAME.fullmatch, entries.files)), key=lambda name: name[0]
        )
        listings = []
        for prefix, split in _SPLIT_BY_PREFIX.items():
            if name := next((name[0] for name in matches if name[1] == prefix), None):
                numbers = [f"{index:05}" for index in range(_count_images(entries.path / name))]
                listings.append(
                    cls(entries.path / name, "/".join((*entries.relative_parts, split)), numbers)
                )
        return listings

    def make_frame(self, file: str, columns: int | None) -> Frame:
        return FashionMnistFrame(self.get_id(file), self.name, self.directory)

    def get_split_files(self, name: str) -> list[str]:
        if name not in _SPLIT_BY_PREFIX.values():
            raise ValueError(f"split must be train or test, got {name!r}")
        return self.files if self.name.endswith(name) else []
