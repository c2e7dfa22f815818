"""Pools that can only be iterated: lists of batches, generators and `IterableDataset`s."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from dal3d.scoring import torch_compat
from dal3d.scoring.defaults import BatchFormat
from dal3d.scoring.frame_ids import get_dataset_ids
from dal3d.scoring.model.pytree import copy_arrays, describe_tree, list_tensors
from dal3d.scoring.model.wrapper import get_model_input
from dal3d.scoring.pool.batch import (
    DEFAULT_BATCH_SIZE,
    LoadTask,
    PoolBatch,
    PoolShard,
    convert_to_tasks,
)
from dal3d.scoring.pool.collate import (
    collate_samples,
    contains_point_cloud,
    convert_batch,
    count_frames,
)
from dal3d.scoring.pool.digests import compute_batch_digests
from dal3d.scoring.pool.indexed import WHOLE_DATASET_SAMPLERS
from dal3d.scoring.pool.prefetch import LoadSeeder

_SHUFFLING_SAMPLERS = *WHOLE_DATASET_SAMPLERS, data.SubsetRandomSampler


class IterablePool:
    """An iterable of batches, whose frames get pool positions in iteration order."""

    requested_positions = None
    device = None

    def __init__(
        self,
        pool: Iterable[Any],
        batch_size: int | None,
        seeder: LoadSeeder,
        batch_format: BatchFormat,
    ) -> None:
        self.batch_format = batch_format
        batch_size = batch_size or DEFAULT_BATCH_SIZE
        _reject_shuffling(pool)
        self.ids = get_dataset_ids(getattr(pool, "dataset", pool))
        self._uses_default_collate = getattr(pool, "collate_fn", None) is data.default_collate
        _reject_scan_list(pool)
        seeder.seed_generators(-1)
        # Items are read ahead, and their source may overwrite one buffer for each.
        source = iter(pool) if isinstance(pool, list | tuple) else map(copy_arrays, pool)
        items = _iterate_seeded(source, seeder)
        yields_samples = isinstance(pool, data.IterableDataset)
        self.has_single_frame_lists = yields_samples and batch_size == 1
        head = list(itertools.islice(items, max(batch_size, 3) if yields_samples else 1))
        self.uses_global_rng = any(used_rng for _, used_rng in head)
        batches: Iterator[Any] = (item for item, _ in itertools.chain(head, items))
        if yields_samples:
            collate = functools.partial(collate_samples, ragged_fields=set())
            if head and contains_point_cloud(head[0][0]):
                collate([item for item, _ in head])  # Records the fields whose shapes differ.
            batches = map(collate, itertools.batched(batches, batch_size))
        self._first_batches = list(itertools.islice(batches, 1))  # Empty for an empty pool.
        self._batches = itertools.chain(self._first_batches, batches)

    def get_fingerprint_tensors(self) -> list[Tensor]:
        """Return the first frame of the first input tensor, to identify this pool."""
        inputs = [get_model_input(self._convert_batch(batch)) for batch in self._first_batches]
        return [leaves[0][:1] for leaves in map(list_tensors, inputs) if leaves and leaves[0].ndim]

    def iterate_tasks(self, shard: PoolShard) -> Iterator[LoadTask]:
        """Return tasks that load the remaining batches of `shard`."""
        return convert_to_tasks(self._iterate_batches(shard))

    def _iterate_batches(self, shard: PoolShard) -> Iterator[PoolBatch]:
        stored, start = shard.stored_digests, 0
        try:
            for index, batch in enumerate(map(self._convert_batch, self._batches)):
                positions = list(range(start, start + count_frames(batch, self.batch_format)))
                start += len(positions)
                if index % shard.world_size != shard.rank:
                    continue
                digests = {} if stored is None else compute_batch_digests(batch, positions)
                if stored and digests and digests.items() <= stored.items():
                    yield PoolBatch([], None, reused_positions=positions)
                else:
                    yield PoolBatch(positions, batch, digests=digests)
        except Exception as error:
            error.add_note(f"while loading the batch that starts at frame {start} of the pool")
            raise

    def _convert_batch(self, batch: Any) -> Any:
        # `default_collate` returns the fields of a tuple as a list.
        is_field_list = self._uses_default_collate and isinstance(batch, list)
        return convert_batch(tuple(batch) if is_field_list else batch)


def _iterate_seeded(items: Iterator[Any], seeder: LoadSeeder) -> Iterator[tuple[Any, bool]]:
    """Yield `(item, used_rng)` for `items`, seeding each. Only the first is checked for RNG use."""
    for index in itertools.count():
        seeder.seed_generators(index)
        rng_state = None if index else torch.get_rng_state()
        try:
            item = next(items)
        except StopIteration:
            return
        yield item, rng_state is not None and not torch.equal(rng_state, torch.get_rng_state())


def _reject_shuffling(pool: Any) -> None:
    sampler = torch_compat.get_sampler(pool)
    if isinstance(getattr(sampler, "sampler", sampler), _SHUFFLING_SAMPLERS):
        raise ValueError(
            f"pool is {describe_tree(pool)} that shuffles without exposing its sample indices; "
            "pass the Dataset, or a DataLoader that has a batch_size"
        )


def _reject_scan_list(pool: Any) -> None:
    """Raise if `pool` looks like a list of scans, whose points would be scored as frames."""
    if not isinstance(pool, list | tuple) or len(pool) < 2:
        return
    lengths = []
    for item in pool:
        inputs = item[0] if isinstance(item, tuple) and item else item
        shape: Sequence[int] = getattr(inputs, "shape", [])
        if len(shape) != 2 or not 3 <= shape[1] <= 6:
            return
        lengths.append(shape[0])
    # The pattern of lengths that `Tensor.split` and `Tensor.tensor_split` produce.
    is_split_tensor = lengths == sorted(lengths, reverse=True) and lengths[0] - lengths[-2] <= 1
    if not is_split_tensor and sum(lengths) >= 100 * len(lengths):
        raise ValueError(
            f"pool looks like a list of scans, with {min(lengths)} to {max(lengths)} points, but "
            "each item of a list is a batch, so each point would be scored as a frame. Wrap it in "
            "a Dataset, as in torch.utils.data.Subset(scans, range(len(scans))); or, if these are "
            "batches, pass iter(pool)"
        )
