"""Fingerprint the model and the pool, for comparison between ranks and with a resumed run.

The keys and digests are stored in settings.json: changing them makes existing runs unresumable.
"""

import copy
import random
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils import data

from dal3d.common.hashing import compute_digest
from dal3d.scoring.model.pytree import list_tensors
from dal3d.scoring.pool.collate import convert_batch
from dal3d.scoring.pool.indexed import IndexedPool, read_sample
from dal3d.scoring.pool.prefetch import preserve_host_generators
from dal3d.scoring.pool.sources import Pool
from dal3d.scoring.sampling.executor import PassExecutor

_SAMPLE_COUNT = 8
_SAMPLING_VERSION = 2  # Increase it when the same seed gives other dropout masks.


def compute_fingerprint(executor: PassExecutor, pool: Pool) -> dict[str, Any]:
    """Digest the weights, dropout rates and autocast state of `executor`, and `pool`."""
    models = [wrapper.model for wrapper in executor.wrappers]
    modules = [module for wrapper in executor.wrappers for module in wrapper.modules.values()]
    device = executor.device.type if executor.device else "cpu"
    frame_count = len(pool.source) if isinstance(pool, IndexedPool) else None
    return {
        "version of the dropout masks": _SAMPLING_VERSION,
        "weights": compute_digest(
            parameter for model in models for parameter in model.parameters()
        ),
        "dropout rates": compute_digest(
            repr(m.p) for m in modules if isinstance(getattr(m, "p", None), float | int)
        ),
        "autocast": torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device)),
        "pool": compute_digest([repr((frame_count, pool.ids)), *pool.get_fingerprint_tensors()]),
    }


def compute_sample_digests(pool: Pool) -> dict[str, str]:
    """Digest a few readable samples of `pool`, by position; none if two loads of them differ."""
    if not isinstance(pool, IndexedPool) or not len(pool.requested_positions):
        return {}
    indices = np.linspace(0, len(pool.requested_positions) - 1, _SAMPLE_COUNT, dtype=int)
    positions = sorted(set(pool.requested_positions[indices].tolist()))
    source = _copy_dataset(pool.source)
    with preserve_host_generators(), torch.random.fork_rng(devices=[]):
        digests = _hash_samples(source, positions)
        return digests if digests == _hash_samples(source, positions) else {}


def _hash_samples(source: Any, positions: list[int]) -> dict[str, str]:
    digests = {}
    for position in positions:
        torch.default_generator.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        with suppress(Exception):  # Scoring reports an unreadable sample.
            sample = convert_batch(read_sample(source, position))
            digests[str(position)] = compute_digest(list_tensors(sample))
    return digests


def _copy_dataset(source: Any) -> Any:
    """Copy `source` shallowly, so that a file that it opens lazily is not shared with a worker."""
    if not isinstance(source, data.Dataset) or hasattr(source, "__del__"):
        return source
    with suppress(Exception):
        source = copy.copy(source)
        if isinstance(source, data.Subset):
            source.dataset = _copy_dataset(source.dataset)
        elif isinstance(source, data.ConcatDataset):
            source.datasets = list(map(_copy_dataset, source.datasets))
    return source
