"""The stream of training batches."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from dal3d.learners.base import Learner, is_overridden
from dal3d.learners.datasets import BatchDataset, BatchOptions
from dal3d.learners.loading import map_prefetched
from dal3d.scoring.model.pytree import map_tensors
from dal3d.scoring.pool.collate import pin_batch


def has_example_overrides(learner: Learner) -> bool:
    """Return whether `learner` overrides a method that needs examples one at a time."""
    return is_overridden(learner, "augment") or is_overridden(learner, "collate")


def iter_batches(
    learner: Learner,
    examples: Sequence[Any] | BatchDataset,
    options: BatchOptions,
    rank: int = 0,
    world_size: int = 1,
) -> Generator[Any]:
    """Yield the shard of each batch that belongs to `rank`, on `options.device`, indefinitely.

    Each sample of a sequence has a generator derived from the seed and its position, and each rank
    draws the full batches of a `BatchDataset`. The result therefore depends on neither
    `world_size` nor `options.workers`.
    """
    if isinstance(examples, BatchDataset) and not has_example_overrides(learner):
        for batch in examples.iter_batches(options):
            yield tuple(tensor[rank::world_size] for tensor in batch)
        return
    if isinstance(examples, BatchDataset) and not isinstance(examples, Sequence):
        raise TypeError(
            f"{type(learner).__name__} overrides augment or collate, but its base class builds "
            "whole batches and calls neither; move that code to augment_batch (classifiers) or to "
            "loss, which receive each batch as tensors"
        )

    def load_batch(job: tuple[int, Sequence[int]]) -> Any:
        step, indices = job
        draws = list(enumerate(indices, step * len(indices)))[rank::world_size]
        augmented = [
            learner.augment(
                examples[index], np.random.default_rng((options.seed, 1, draw)), examples
            )
            for draw, index in draws
        ]
        return pin_batch(learner.collate(augmented), options.device)

    jobs = enumerate(options.iter_index_batches(len(examples)))
    with closing(map_prefetched(load_batch, jobs, options.workers)) as batches:
        for batch in batches:
            yield map_tensors(lambda tensor: tensor.to(options.device, non_blocking=True), batch)
