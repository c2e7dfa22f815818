"""Interleaved timing of several methods, so that a drift in the machine's speed affects all."""

import ctypes
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path


@dataclass(frozen=True)
class Method:
    """One way to do a comparison's work.

    run: the timed call. It must wait for its device.
    count: the number of items that `run` processes; times are reported per item.
    setup: an untimed call before each `run`, which receives its result.
    warm_up: a cheaper replacement for the untimed first `run`.
    returns_seconds: `run` times itself, as a subprocess does to exclude its start-up.
    """

    run: Callable
    count: int = 1
    setup: Callable | None = None
    warm_up: Callable | None = None
    returns_seconds: bool = False

    def measure(self, memory=False):
        """Return the seconds per item and, with `memory`, the rise of peak memory in MiB."""
        arguments = [self.setup()] if self.setup else []
        if memory:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        initial_megabytes, start_time = read_megabytes("VmRSS"), time.perf_counter()
        result = self.run(*arguments)
        seconds = result if self.returns_seconds else time.perf_counter() - start_time
        measurement = {"seconds": seconds / self.count}
        if memory:
            measurement["megabytes"] = read_megabytes("VmHWM") - initial_megabytes
        return measurement


def make_pool_method(function, pool, warm_up_count=1):
    """Return `function(pool)`, timed per item and warmed up on the first `warm_up_count`."""
    return Method(
        partial(function, pool), len(pool), warm_up=partial(function, pool[:warm_up_count])
    )


def read_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
