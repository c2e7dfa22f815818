"""Prefetch batches on a background thread, unless loading uses torch's global generator.

All threads share that generator, and each pass reseeds it. So a pool that uses it is loaded
between batches, on the scoring thread, with a seed for each position.
"""

import itertools
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_THREAD_NAME = "dal3d-load"
_PREFETCH_DEPTH = 2
_RANDOM_FUNCTIONS = frozenset(
    """rand rand_like randn randn_like randint randint_like randperm multinomial bernoulli normal
    poisson binomial bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_
    uniform_ dropout dropout1d dropout2d dropout3d _standard_gamma _sample_dirichlet""".split()  # noqa: SIM905
)


class _GlobalRngRequired(BaseException):
    """Loading needs torch's global generator. Not an `Exception`, which a dataset might catch."""


class _GlobalRngGuard(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_FUNCTIONS and kwargs.get("generator") is None:
            raise _GlobalRngRequired
        return func(*args, **kwargs)


def _is_prefetch_thread() -> bool:
    return threading.current_thread().name.startswith(_THREAD_NAME)


def forbid_global_rng() -> AbstractContextManager[Any]:
    """Abort a prefetch task before it uses the global generator; the scoring thread retries it."""
    return _GlobalRngGuard() if _is_prefetch_thread() else nullcontext()


@contextmanager
def preserve_host_generators() -> Iterator[None]:
    """Restore the global generators of NumPy and `random` on exit."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@dataclass(frozen=True)
class LoadSeeder:
    """Makes random loading depend only on `seed` and the pool position."""

    seed: int
    device: torch.device | None = None

    def seed_generators(self, position: int) -> None:
        """Seed NumPy, `random` and, except on the prefetch thread, torch for `position`."""
        seed = ((self.seed + 1) * 0x9E3779B1 + position) % 2**32
        np.random.seed(seed)
        random.seed(seed)
        if not _is_prefetch_thread():
            torch.default_generator.manual_seed(seed)
            if self.device and self.device.type == "cuda":
                torch.cuda.default_generators[self.device.index].manual_seed(seed)


class Prefetcher:
    """Runs load tasks in order: on one background thread if `enabled`, else on the caller's."""

    def __init__(self, device: torch.device | None, *, enabled: bool) -> None:
        self._thread: ThreadPoolExecutor | None = None
        if not enabled:
            return
        # A new thread defaults to GPU 0, where a collate_fn's .cuda() would put every rank's data.
        gpu_index = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
        self._thread = ThreadPoolExecutor(1, _THREAD_NAME, _select_gpu, (gpu_index,))
        if device == torch.device("cpu"):
            _disable_intra_op_threads(self._thread)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)
        self._thread = None

    def run_tasks[T](
        self, tasks: Iterator[Callable[[], T | None]], *, retryable: bool
    ) -> Iterator[T]:
        """Yield the results of `tasks` up to the first None.

        `retryable` means that a task loads the same batch when it is run again.
        """
        pending: deque[tuple[Callable[[], T | None], Future[T | None]]] = deque()
        # Until the first pass reseeds it, the state also reveals RNG use outside Python.
        rng_state = torch.get_rng_state() if retryable else None
        while self._thread:
            new_tasks = itertools.islice(tasks, 1 + _PREFETCH_DEPTH - len(pending))
            pending.extend((task, self._thread.submit(task)) for task in new_tasks)
            try:
                result = pending[0][1].result() if pending else None
                if rng_state is not None and not torch.equal(rng_state, torch.get_rng_state()):
                    raise _GlobalRngRequired
            except _GlobalRngRequired:
                self.close()
                break
            if result is None:
                return
            rng_state = None
            pending.popleft()
            yield result
        for task in itertools.chain((task for task, _ in pending), tasks):
            if (result := task()) is None:
                return
            yield result

    def run_task[T](self, task: Callable[[], T]) -> T:
        """Run `task` after the pending ones, since a dataset need not be thread-safe."""
        if self._thread:
            future = self._thread.submit(task)
            if not isinstance(future.exception(), _GlobalRngRequired):
                return future.result()
        return task()


def _select_gpu(index: int) -> None:
    if index >= 0:
        torch.cuda.set_device(index)


def _disable_intra_op_threads(thread: ThreadPoolExecutor) -> None:
    """Keep torch serial on `thread`: a second OpenMP team slows the model's by a quarter."""
    thread_count = torch.get_num_threads()
    thread.submit(torch.get_num_threads).result()  # A thread's first call resets its setting.
    thread.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(thread_count)  # The call above also changed the default for new threads.
