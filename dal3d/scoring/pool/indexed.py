"""Pools with random access: a tensor, a map-style Dataset, or a DataLoader over one."""

import functools
import itertools
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from dal3d.data import Frame, FrameDataset
from dal3d.scoring.defaults import BatchFormat
from dal3d.scoring.frame_ids import get_dataset_ids
from dal3d.scoring.model.pytree import copy_arrays, list_tensors
from dal3d.scoring.model.wrapper import get_model_input
from dal3d.scoring.pool.batch import (
    DEFAULT_BATCH_SIZE,
    LoadTask,
    PoolBatch,
    PoolShard,
    Positions,
    ReadFailure,
    convert_to_tasks,
)
from dal3d.scoring.pool.collate import collate_samples, contains_point_cloud, convert_batch
from dal3d.scoring.pool.digests import Digests, compute_batch_digests, compute_input_digest
from dal3d.scoring.pool.prefetch import LoadSeeder, forbid_global_rng

# Small samples fill a batch of this many bytes, since each batch has a fixed cost in Python.
_TARGET_BATCH_BYTES = 1 << 18
_MAX_DEFAULT_BATCH_SIZE = 1024
WORKER_OPTIONS = "num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor"
# Samplers that reorder or shard the whole dataset, and do not define a subset of it.
WHOLE_DATASET_SAMPLERS = data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler


class IndexedPool:
    """Loads any list of pool positions as a batch."""

    uses_global_rng = False  # The prefetcher detects this while loading.

    def __init__(
        self, pool: Any, batch_size: int | None, seeder: LoadSeeder, batch_format: BatchFormat
    ) -> None:
        self.batch_format = batch_format
        self.on_load: Callable[[list[int]], None] | None = None  # Gets each batch's positions.
        self._loader: Any = pool if isinstance(pool, data.DataLoader) else None
        self.source = pool if self._loader is None else cast(Any, self._loader.dataset)
        self.device = pool.device if isinstance(pool, Tensor) else None
        self.ids = get_dataset_ids(self.source)
        self.uses_workers = bool(self._loader is not None and self._loader.num_workers)
        self.batch_size = batch_size or DEFAULT_BATCH_SIZE
        self.requested_positions: Positions = np.arange(len(self.source), dtype=np.int64)
        self._seeder = None if _is_deterministic(self.source) else seeder
        self._collate: Any = batch_format.get_collate(self.source)
        self._ragged_fields: set[str] | None = {""} if isinstance(pool, FrameDataset) else None
        if self._loader is not None:
            self._copy_loader_options(self._loader)
        elif batch_size is None and self._collate is None and self._ragged_fields is None:
            self.batch_size = self._choose_batch_size()
        self.has_single_frame_lists = self._collate is None and batch_size == 1
        self._has_custom_collate = self._collate not in (None, data.default_collate)
        if self._has_custom_collate:
            self._seeder = seeder

    def get_fingerprint_tensors(self) -> list[Tensor]:
        """Return contents that identify this pool and need no loading."""
        return _get_fingerprint_tensors(self.source)

    def iterate_tasks(self, shard: PoolShard) -> Iterator[LoadTask]:
        """Return a task that loads each remaining batch of `shard`."""
        positions, size = shard.get_positions().tolist(), self.batch_size
        stored = shard.stored_digests
        groups = [positions[start : start + size] for start in range(0, len(positions), size)]
        if not self.uses_workers:
            return (functools.partial(self.load_batch, group, stored) for group in groups)
        cpu_seeder = self._seeder and LoadSeeder(self._seeder.seed)
        batches = data.DataLoader(
            _WorkerDataset(self.source, self._collate, cpu_seeder, stored),
            batch_sampler=groups,
            collate_fn=_return_unchanged,
            **{name: getattr(self._loader, name) for name in WORKER_OPTIONS},
        )
        return convert_to_tasks(iter(batches))

    def load_batch(self, positions: list[int], stored: Digests | None = None) -> PoolBatch:
        """Load and collate the samples at the sorted `positions`; see `_load_batch`."""
        if isinstance(self.source, Tensor | np.ndarray) and self._loader is None:
            return self._load_rows(positions, stored)
        collate = self._collate or self._collate_samples
        batch = _load_batch(
            self.source,
            positions,
            collate,
            self._seeder,
            guard_collate=self._has_custom_collate,
            stored=stored,
        )
        if self.on_load:
            self.on_load(batch.positions + batch.reused_positions)
        return batch

    def _load_rows(self, positions: list[int], stored: Digests | None) -> PoolBatch:
        """Do what `load_batch` does for a tensor or array, without a loop over its rows."""
        is_span = positions[-1] + 1 - positions[0] == len(positions)
        index = slice(positions[0], positions[-1] + 1) if is_span else positions
        rows = convert_batch(self.source[index])
        digests = {} if stored is None else compute_batch_digests(rows, positions)
        reused = [p for p, digest in digests.items() if stored.get(p) == digest] if stored else []
        if len(reused) == len(positions):
            return PoolBatch([], None, reused_positions=reused)
        if reused:
            positions = sorted(set(positions) - set(reused))
            rows = convert_batch(self.source[positions])
        return PoolBatch(positions, rows, {}, digests, reused)

    def _choose_batch_size(self) -> int:
        """Size batches by the first sample, unless it may be a scan, since scans vary in size."""
        if len(self.source) <= DEFAULT_BATCH_SIZE:
            return DEFAULT_BATCH_SIZE
        is_stacked = isinstance(self.source, Tensor | np.ndarray | data.TensorDataset)
        sample = _load_batch(self.source, [0], lambda samples: samples[0], self._seeder).data
        inputs = get_model_input(sample)
        if not isinstance(inputs, Tensor) or (inputs.ndim == 2 and not is_stacked):
            return DEFAULT_BATCH_SIZE
        byte_count = sum(tensor.numel() * tensor.element_size() for tensor in list_tensors(sample))
        sample_count = _TARGET_BATCH_BYTES // byte_count if inputs.numel() > 1 else 0
        return min(max(DEFAULT_BATCH_SIZE, sample_count), _MAX_DEFAULT_BATCH_SIZE)

    def _copy_loader_options(self, loader: data.DataLoader[Any]) -> None:
        """Take the collate function, batch size and samples of `loader`, but not its order."""
        self._collate = loader.collate_fn
        batch_sampler: Any = loader.batch_sampler
        if type(batch_sampler) is data.BatchSampler:
            self.batch_size, sampler = batch_sampler.batch_size, batch_sampler.sampler
            if isinstance(sampler, (data.SequentialSampler, *WHOLE_DATASET_SAMPLERS)):
                return
        else:
            groups = list(batch_sampler)
            self.batch_size = max(map(len, groups), default=1)
            sampler = itertools.chain(*groups)
        self.requested_positions = np.unique(np.fromiter(sampler, np.int64))

    def _collate_samples(self, samples: list[Any]) -> Any:
        if self._ragged_fields is None:
            ragged_fields = self._ragged_fields = set()
            # The first scans may be equally long by chance, so compare with a few others.
            if contains_point_cloud(samples[0]):
                size = len(self.source)
                _load_batch(
                    self.source,
                    sorted({0, size // 2, size - 1}),
                    lambda others: collate_samples([*samples, *others], ragged_fields),
                    self._seeder,
                )
        return collate_samples(samples, self._ragged_fields)


def read_sample(source: Any, position: int) -> Any:
    """Return `source[position]`, or its points if it is a `Frame`."""
    sample = source[position]
    return sample.points if isinstance(sample, Frame) else sample


def _load_batch(
    source: Any,
    positions: list[int],
    collate: Callable[[list[Any]], Any],
    seeder: LoadSeeder | None,
    *,
    guard_collate: bool = False,
    stored: Digests | None = None,
) -> PoolBatch:
    """Collate the readable samples of `source` at `positions`, and record the others' errors.

    `guard_collate` marks `collate` as user code, which may use torch's global generator. With
    `stored`, each sample is digested, and left out if it has its stored digest.
    """
    samples, failures, digests, reused = {}, {}, {}, []
    if not seeder and hasattr(source, "load_samples"):
        with suppress(Exception):  # The loop below then finds the samples that fail.
            source = dict(zip(positions, source.load_samples(positions), strict=True))
    with forbid_global_rng() if seeder else nullcontext():
        for position in positions:
            if seeder:
                seeder.seed_generators(position)
            try:
                samples[position] = read_sample(source, position)
            except Exception as error:
                # A one-word message, such as a KeyError's, is unclear without its type.
                cause = str(error) if " " in str(error) else f"{type(error).__name__}: {error}"
                failures[position] = ReadFailure(cause, traceback.format_exc())
            if stored is not None and position in samples:
                digest = compute_input_digest(samples[position])
                if digest is None:  # Such as a path, which `collate` reads.
                    digest = compute_input_digest(collate([samples[position]]))
                if digest is not None and digest == stored.get(position):
                    reused.append(position)
                    del samples[position]
                elif digest is not None:
                    digests[position] = digest
    if not samples:
        return PoolBatch([], None, failures, digests, reused)
    with forbid_global_rng() if guard_collate else nullcontext():
        batch = collate(list(samples.values()))
    if guard_collate:  # It may overwrite one buffer for each batch, and batches are read ahead.
        batch = copy_arrays(batch)
    # `default_collate` returns the fields of a tuple as a list.
    if isinstance(batch, list) and collate is data.default_collate:
        batch = tuple(batch)
    return PoolBatch(list(samples), convert_batch(batch), failures, digests, reused)


@dataclass
class _WorkerDataset(data.Dataset[Any]):
    """Loads whole batches in a DataLoader worker."""

    source: Any
    collate: Any
    seeder: LoadSeeder | None
    stored: Digests | None

    def __getitems__(self, positions: list[int]) -> PoolBatch:
        return _load_batch(self.source, positions, self.collate, self.seeder, stored=self.stored)


def _return_unchanged[T](batch: T) -> T:
    return batch


def _is_deterministic(source: Any) -> bool:
    if type(source) is data.Subset:
        return _is_deterministic(source.dataset)
    is_declared = getattr(source, "is_deterministic", False) is True
    return is_declared or type(source) in (
        Tensor,
        np.ndarray,
        list,
        data.TensorDataset,
        FrameDataset,
    )


def _get_fingerprint_tensors(source: Any) -> list[Tensor]:
    if isinstance(source, data.Subset):
        indices = torch.as_tensor(np.fromiter(source.indices, np.int64))
        return [indices, *_get_fingerprint_tensors(source.dataset)]
    if isinstance(source, data.ConcatDataset | data.TensorDataset):
        parts = source.tensors if isinstance(source, data.TensorDataset) else source.datasets
        return [tensor for part in parts for tensor in _get_fingerprint_tensors(part)]
    if isinstance(source, Tensor | np.ndarray):
        return list_tensors(convert_batch(source[:: max(1, len(source) // 16)]))
    return []
