"""Digests and JSON forms of settings, for comparing a run with a stored one.

Stored campaigns, studies and resume directories hold these values, so they must not change.
"""

import functools
import hashlib
import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dal3d.common.paths import PathLike

if TYPE_CHECKING:
    from torch import Tensor

_DIGEST_LENGTH = 16


def compute_digest(items: Iterable["Tensor | str"]) -> str:
    """Hash the strings and tensors in `items`, with their lengths, dtypes and shapes."""
    import torch

    hasher = hashlib.sha256()
    for item in items:
        if isinstance(item, str):
            hasher.update(f"{len(item)}:{item}".encode(errors="surrogatepass"))
        else:
            hasher.update(f"{item.dtype}{list(item.shape)}".encode())
            flat = item.detach().cpu().to_dense().flatten()
            flat = flat.clone(memory_format=torch.contiguous_format)
            hasher.update(flat.view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:_DIGEST_LENGTH]


def compute_file_digest(path: PathLike, max_bytes: int | None = None) -> str:
    """Hash the content of the file `path`, or only its first `max_bytes` bytes."""
    with Path(path).open("rb") as file:
        if max_bytes is None:
            hasher = hashlib.file_digest(file, "sha256")
        else:
            hasher = hashlib.sha256(file.read(max_bytes))
    return hasher.hexdigest()[:_DIGEST_LENGTH]


def to_json_value(value: Any) -> Any:
    """Convert `value` to what a JSON round trip gives; an array or function becomes a digest."""
    import numpy as np
    import torch

    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, functools.partial):
        return to_json_value([value.func, value.args, value.keywords])
    if isinstance(value, torch.Tensor | np.ndarray):
        return compute_digest([torch.as_tensor(value)])
    if code := getattr(value, "__code__", None):
        captured = inspect.getclosurevars(value).nonlocals.values()
        candidates = [*code.co_consts, *captured, *(value.__defaults__ or ())]
        constants = [c for c in candidates if isinstance(c, str | float | int | torch.Tensor)]
        return compute_digest([code.co_code.hex(), repr((code.co_names, to_json_value(constants)))])
    return value if isinstance(value, str | float | int | None) else type(value).__qualname__


def describe_differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """List the keys whose values differ between `stored` and `current`; empty if none does."""
    return "; ".join(
        f"{key}: {stored.get(key)!r} there, {current.get(key)!r} here"
        for key in {**stored, **current}
        if stored.get(key) != current.get(key)
    )
