"""Sequences of training examples and network inputs."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dal3d.data import Frame, FrameDataset
from dal3d.data.scan import Array


@dataclass(frozen=True)
class Lazy(Sequence[Any]):
    """`function(frame)` for each of `frames`, computed on access; also a pool for `score_pool`."""

    function: Callable[[Frame], Any]
    frames: Sequence[Frame]
    # True lets `score_pool` skip seeding the global generators for each frame.
    is_deterministic: bool = field(default=False, kw_only=True)

    @property
    def source_frames(self) -> Sequence[Frame]:
        """The frames from which `score_pool` reads drives, times and poses."""
        return self.frames

    @cached_property
    def ids(self) -> list[str]:
        frames = self.frames
        return frames.ids if isinstance(frames, FrameDataset) else [frame.id for frame in frames]

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return replace(self, frames=self.frames[index])
        return self.function(self.frames[index])


@dataclass(frozen=True)
class BatchedLazy(Lazy):
    """A `Lazy` with a `batch_function`, which maps many frames faster than `function` does each."""

    batch_function: Callable[[Sequence[Frame]], Sequence[Any]]
    is_deterministic: bool = field(default=True, kw_only=True)

    def load_samples(self, indices: Sequence[int]) -> Sequence[Any]:
        """Return the items at `indices`. `score_pool` calls it once per batch."""
        return self.batch_function([self.frames[index] for index in indices])


@dataclass(frozen=True)
class BatchOptions:
    """How a training run draws its `step_count` batches. `workers` counts prefetch threads."""

    batch_size: int
    step_count: int
    seed: int
    device: torch.device
    workers: int = 0

    def create_generator(self) -> torch.Generator:
        """Create the generator of the augmentations, on `device`."""
        seed = np.random.default_rng((self.seed, 1)).integers(2**63)
        return torch.Generator(self.device).manual_seed(int(seed))

    def iter_index_batches(self, example_count: int) -> Iterator[tuple[int, ...]]:
        """Yield full batches of indices, from concatenated shuffled epochs of `example_count`."""
        rng = np.random.default_rng((self.seed, 0))
        epochs = (rng.permutation(example_count).tolist() for _ in itertools.count())
        return itertools.batched(itertools.chain.from_iterable(epochs), self.batch_size)


class BatchDataset(ABC):
    """Training examples that are drawn and augmented as whole batches, on the network's device.

    Training calls `Learner.augment` and `Learner.collate` only if a subclass overrides either,
    which requires a dataset that is also a `Sequence`.
    """

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of examples in an epoch."""

    @abstractmethod
    def iter_batches(self, options: BatchOptions) -> Iterator[tuple[Tensor, ...]]:
        """Yield batches indefinitely. Axis 0 of each tensor has `options.batch_size` entries."""

    def estimate_labelled_size(self) -> float:
        """Return the number of examples, with a partly labelled one as its labelled fraction."""
        return len(self)


@dataclass(frozen=True, eq=False)
class ArrayDataset(BatchDataset):
    """In-memory `columns` with one row per example. An epoch visits `rows`, which may repeat.

    `augment` maps a batch of the columns, and a generator, to the batch that the loss receives.
    """

    columns: tuple[Array, ...]
    rows: Array
    augment: Callable[[tuple[Tensor, ...], torch.Generator], tuple[Tensor, ...]]

    def __len__(self) -> int:
        return len(self.rows)

    def iter_batches(self, options: BatchOptions) -> Iterator[tuple[Tensor, ...]]:
        columns = [torch.from_numpy(column).to(options.device) for column in self.columns]
        generator = options.create_generator()
        for indices in options.iter_index_batches(len(self)):
            rows = torch.from_numpy(self.rows.take(indices)).to(options.device, non_blocking=True)
            yield self.augment(tuple(column.index_select(0, rows) for column in columns), generator)
