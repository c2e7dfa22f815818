"""Exchange results, progress and errors between the ranks of a torchrun job."""

import atexit
import functools
import os
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dal3d.common.distributed import get_rank_and_world_size, reject_unlaunched_tasks

_FINISHED, _FAILED, _FRAME_COUNT = range(3)  # Columns of the status tensor.
# A rank may wait as long as another takes to load; one that dies closes its connections. This is
# about the most that a 32-bit count of milliseconds holds.
_TIMEOUT = timedelta(days=24)


class _RemoteRankError(Exception):
    """Another rank has failed, so this one stops its task."""


class RankGroup:
    """The ranks that share a pool; a single rank without `shard` or torchrun.

    Each rank keeps one status all-reduce in flight and polls it between batches. All ranks see
    the same sequence of statuses, so all stop at the same one: when every rank has finished or any
    has failed. No rank waits longer than another's batch, and no collective is left pending.
    """

    def __init__(self, shard: bool) -> None:
        self._group: Any = _get_gloo_group() if shard else None
        self.rank: int = self._group.rank() if self._group else 0
        self.world_size: int = self._group.size() if self._group else 1
        self.remote_frame_count = 0  # Frames scored by the other ranks.
        self._frame_count = 0
        self._status = torch.zeros(self.world_size, 3, dtype=torch.int64)
        self._pending_status: Any = None

    def gather[T](self, task: Callable[[], T]) -> list[T]:
        """Run `task` and return every rank's result. If it raises on one rank, raise on all."""
        if self._group is None:
            return [task()]
        result, error = None, None
        self._status.zero_()
        try:
            result = task()
        except _RemoteRankError:
            pass
        except Exception as raised:
            error = raised
        while self._pending_status or not (self._status[:, _FINISHED].all() or self._has_failed()):
            if self._pending_status is None:
                self._send_status(finished=True, failed=error is not None)
            self._wait_for_status()
        if not self._has_failed():
            return self._gather_objects(result)
        messages = self._gather_objects(error and f"{type(error).__name__}: {error}")
        if error:
            raise error
        rank, message = next((rank, message) for rank, message in enumerate(messages) if message)
        raise RuntimeError(f"rank {rank} failed with {message}")

    def poll_status(self, frame_count: int) -> None:
        """Publish this rank's `frame_count` without blocking; raise if another rank has failed.

        A long task passed to `gather` must call this regularly.
        """
        self._frame_count = frame_count
        if self._group is None:
            return
        if self._pending_status:
            if not self._pending_status.is_completed():
                return
            self._wait_for_status()
            if self._has_failed():
                raise _RemoteRankError
            frame_counts = self._status[:, _FRAME_COUNT]
            self.remote_frame_count = int(frame_counts.sum() - frame_counts[self.rank])
        self._send_status(finished=False, failed=False)

    def _has_failed(self) -> bool:
        return bool(self._status[:, _FAILED].any())

    def _send_status(self, *, finished: bool, failed: bool) -> None:
        self._status.zero_()[self.rank] = torch.tensor([finished, failed, self._frame_count])
        self._pending_status = self._group.allreduce([self._status])

    def _wait_for_status(self) -> None:
        self._pending_status.wait()
        self._pending_status = None

    def _gather_objects(self, value: Any) -> list[Any]:
        payload = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        sizes = torch.zeros(self.world_size, dtype=torch.int64)
        sizes[self.rank] = len(payload)
        self._group.allreduce([sizes]).wait()
        values = []
        for rank, size in enumerate(sizes.tolist()):
            buffer = payload if rank == self.rank else torch.empty(size, dtype=torch.uint8)
            self._group.broadcast(buffer, rank).wait()
            values.append(value if rank == self.rank else pickle.loads(buffer.numpy().data))
        return values


def _get_gloo_group() -> Any:
    if not dist.is_available():
        return None
    if dist.is_initialized():
        return _create_subgroup(dist.group.WORLD) if dist.get_world_size() > 1 else None
    reject_unlaunched_tasks()
    return _create_standalone_group() if get_rank_and_world_size()[1] > 1 else None


@functools.lru_cache(maxsize=1)
def _create_subgroup(default_group: Any) -> Any:
    """Create one gloo group per `default_group`, which is only the cache key.

    Results are on the CPU, and a separate group keeps the caller's collectives in order.
    """
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


@functools.cache
def _create_standalone_group() -> Any:
    """Create a group from torchrun's environment, leaving the default group to the caller."""
    store, rank, world_size = next(dist.rendezvous("env://", timeout=_TIMEOUT))  # type: ignore[attr-defined]
    # The group's threads must end before Python does, or freeing a tensor aborts the process.
    atexit.register(_create_standalone_group.cache_clear)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"dal3d/{attempt}", store)  # type: ignore[attr-defined]
    return dist.ProcessGroupGloo(store, rank, world_size, _TIMEOUT)
