"""Checksums of loaded frames, by which a resumed run finds the scores that are still valid."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from dal3d.scoring.model.pytree import list_tensors
from dal3d.scoring.pool.collate import convert_batch, slice_batch

type Digests = Mapping[int, int]  # By pool position.


def compute_input_digest(sample: Any) -> int | None:
    """Return the CRC-32 of all tensors and arrays in `sample`, or None if it has none."""
    digest = None
    for tensor in list_tensors(convert_batch(sample)):
        digest = zlib.crc32(_get_bytes(tensor), zlib.crc32(_encode_header(tensor), digest or 0))
    return digest


def compute_batch_digests(batch: Any, positions: list[int]) -> dict[int, int]:
    """Return a digest for each frame of `batch`: the whole batch's, if it cannot be sliced."""
    count = len(positions)
    if isinstance(batch, Tensor) and count:  # The same digests, with one conversion for all frames.
        header, content = zlib.crc32(_encode_header(batch[0])), _get_bytes(batch)
        size = len(content) // count
        return {
            position: zlib.crc32(content[index * size : (index + 1) * size], header)
            for index, position in enumerate(positions)
        }
    frames: list[Any] = []
    with suppress(LookupError):
        frames = [slice_batch(batch, count, slice(i, i + 1)) for i in range(count)]
    digests = list(map(compute_input_digest, frames)) or [compute_input_digest(batch)] * count
    return {p: digest for p, digest in zip(positions, digests, strict=True) if digest is not None}


def _encode_header(tensor: Tensor) -> bytes:
    return f"{tensor.dtype}{list(tensor.shape)}".encode()


def _get_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().to_dense().flatten()
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data
