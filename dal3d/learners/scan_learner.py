"""Learners that preprocess batches of raw scans on the network's device."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dal3d.data import Frame
from dal3d.learners.base import Learner, get_device, is_overridden
from dal3d.learners.loading import choose_worker_count, iter_device_batches


@dataclass(frozen=True, kw_only=True)
class ScanLearner(Learner):
    """Splits `input` into `load`, which runs in a prefetch thread, and batched `preprocess`."""

    @abstractmethod
    def load(self, frame: Frame) -> Any:
        """Read and validate the raw input of `frame`, without reading its labels."""

    @abstractmethod
    def preprocess(self, scans: Sequence[Any]) -> Tensor | list[Tensor]:
        """Compute the network's input for `scans` from `load`, on their device."""

    def input(self, frame: Frame) -> Tensor:
        return self.preprocess([self.load(frame)])[0]

    @property
    def has_custom_input(self) -> bool:
        """Whether a subclass overrides `input`, which `preprocess` then cannot replace."""
        return is_overridden(self, "input")

    def choose_scan_batch_size(self, frames: Sequence[Frame], device: torch.device) -> int | None:
        """Return the number of raw scans per batch of scoring; None to use `input` instead."""
        return None if self.has_custom_input else self.choose_batch_size(device)

    def iter_evaluation_batches[T](
        self, load: Callable[[Frame], T], network: nn.Module, frames: Sequence[Frame]
    ) -> Iterator[tuple[Sequence[Frame], list[T]]]:
        """Yield batches of `frames` with the result of `load` for each, on `network`'s device."""
        device = get_device(network)
        batch_size = self.choose_batch_size(device)
        workers = choose_worker_count(device) if len(frames) > batch_size else 0
        return iter_device_batches(load, frames, batch_size, device, workers)
