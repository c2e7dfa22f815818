"""Running a study's seeds in worker processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from dal3d.learners import LEARNERS
from dal3d.learners.registry import get_learner_name
from dal3d.loop.config import LoopConfig
from dal3d.selection import SELECTORS

_worker_task: Callable[[int], bool]


def run_in_processes(
    task: Callable[[int], bool],
    seeds: list[int],
    process_count: int,
    configs: Iterable[LoopConfig],
    setup: Callable[[], None] | None,
) -> list[int]:
    """Call `task` on each of `seeds` in parallel, and return those for which it returned False.

    The workers exit when this call fails or its process dies.
    """
    # A spawned process lacks the learners and selectors that the user registered.
    learners: dict[str, Any] = {}
    selectors: dict[str, Any] = {}
    for config in configs:
        learners[get_learner_name(config.get_learner())] = type(config.learner)
        selectors |= {key: SELECTORS[key] for key in (config.start.select, config.strategy.select)}
    context = multiprocessing.get_context("spawn")  # CUDA and OpenMP are not fork-safe.
    reader, writer = context.Pipe(duplex=False)  # Workers exit when the writer closes.
    arguments = task, learners, selectors, setup, reader
    worker_count = min(process_count, len(seeds))
    with (
        reader,
        writer,
        ProcessPoolExecutor(worker_count, context, _init_worker, arguments) as pool,
    ):
        try:
            futures = {pool.submit(_run_task, seed): seed for seed in seeds}
            return sorted(futures[f] for f in as_completed(futures) if not f.result())
        except BaseException as error:
            writer.close()
            if isinstance(error, BrokenProcessPool):
                raise OSError(
                    "a job died, perhaps for lack of memory; run the command again to resume"
                ) from error
            raise


def _init_worker(
    task: Callable[[int], bool],
    learners: dict[str, Any],
    selectors: dict[str, Any],
    setup: Callable[[], None] | None,
    parent_pipe: Connection,
) -> None:
    def wait_and_exit() -> None:
        with suppress(EOFError, OSError):
            parent_pipe.recv_bytes()
        os._exit(1)

    global _worker_task
    _worker_task = task
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_and_exit, daemon=True).start()
    torch.set_num_threads(1)
    LEARNERS.update(learners)
    SELECTORS.update(selectors)
    if setup:
        setup()


def _run_task(seed: int) -> bool:
    return _worker_task(seed)
