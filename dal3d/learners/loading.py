"""Loading of raw scans ahead of the network: prefetch threads, and uploads to a GPU."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from dal3d.scoring.model.pytree import list_tensors
from dal3d.scoring.pool.collate import move_to_device, pin_batch


def map_prefetched[T, R](
    function: Callable[[T], R], items: Iterable[T], workers: int
) -> Generator[R]:
    """Yield `function` of each of `items` in order, computed ahead by `workers` threads, if any."""
    if workers == 0:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(workers, "dal3d-load")
    try:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def iter_device_batches[T, R](
    load: Callable[[T], R], frames: Sequence[T], batch_size: int, device: torch.device, workers: int
) -> Iterator[tuple[Sequence[T], list[R]]]:
    """Yield batches of `frames` with the result of `load` for each, on `device`.

    Meanwhile `workers` threads load and upload the next batches.
    """
    upload_samples = create_uploader(device)

    def load_batch(batch: Sequence[T]) -> tuple[Sequence[T], list[R]]:
        return batch, upload_samples([load(frame) for frame in batch])

    yield from map_prefetched(load_batch, itertools.batched(frames, batch_size), workers)


def choose_worker_count(device: torch.device) -> int:
    """Return the number of prefetch threads for `device`. On a CPU, the network uses every core."""
    return min(8, torch.get_num_threads() + 1) if device.type == "cuda" else 0


def create_uploader(device: torch.device) -> Callable[[list[Any]], list[Any]]:
    """Return a function that copies samples to `device`, for the caller's current stream.

    In a prefetch thread, it copies from pinned memory while that stream computes.
    """
    if device.type != "cuda":
        return list
    compute_stream, copy_stream = torch.cuda.current_stream(device), _get_copy_stream(device)

    def upload_samples(samples: list[Any]) -> list[Any]:
        pinned = pin_batch(samples, device)
        with torch.cuda.stream(copy_stream):
            uploaded: list[Any] = move_to_device(pinned, device)
        copy_stream.synchronize()
        for tensor in list_tensors(uploaded):
            tensor.record_stream(compute_stream)  # Defers the reuse of its memory.
        return uploaded

    return upload_samples


@functools.cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    # High priority has its own pool of streams, so no CUDA graph is captured on this one.
    return torch.cuda.Stream(device, priority=-1)
