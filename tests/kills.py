"""Interrupt a job: by SIGKILL at a random time or a chosen step, or by a full disk.

Each run is a fork, which avoids the time that torch takes to import.
"""

import errno
import gc
import itertools
import multiprocessing
import os
import random
import resource
import signal
import sqlite3
import sys
import threading
import time
import warnings
from pathlib import Path

import torch
from tqdm import tqdm

from dal3d.loop import Store

KILLED = -signal.SIGKILL
KILLS = int(os.environ.get("DAL3D_KILLS", "2"))
_FORKS = multiprocessing.get_context("fork")

# At its first use autograd starts a thread for each device that it sees, and then no fork can
# train. So it is first used here, before a test can make it see one.
if not torch.cuda.is_available():
    torch.ones((), requires_grad=True).backward()


class Fork:
    """Run `work()`, whose result is the exit status.

    step: it gets SIGKILL before this change to the disk or the database, counted from 0.
    full: from this write on, the disk is full.
    room: the limit on the size of its files.
    """

    def __init__(self, work, step=None, full=None, room=None):
        self.steps, self.seconds = _FORKS.RawValue("i"), _FORKS.RawValue("d")
        started = _FORKS.Event()

        def count_step():
            if self.steps.value == step:
                os.kill(os.getpid(), signal.SIGKILL)
            self.steps.value += 1

        def run_child():
            gc.disable()  # A collection would copy the parent's pages.
            torch.set_num_threads(1)
            tqdm.set_lock(threading.RLock())  # Forks share its own, and one may die holding it.
            sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
            if room is not None:
                sys.stderr = sys.stdout  # pytest keeps it in a file.
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            if full is not None:
                _simulate_full_disk(full)
            _call_before_each_change(count_step)
            started.set()
            start = time.monotonic()
            status = work()
            self.seconds.value = time.monotonic() - start
            os._exit(status or 0)

        self._process = _FORKS.Process(target=run_child)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._process.start()
        assert started.wait(120)

    def status(self, timeout=300):
        """Return the exit status, killing the process after `timeout` seconds."""
        self._process.join(timeout)
        self._process.kill()
        self._process.join()
        return self._process.exitcode


def iter_killed_runs(prepare):
    """Yield the directory of an uninterrupted run, and then those of killed ones.

    `prepare()` returns a new directory and the job for it. KILLS runs die at times spread over
    the work's time. Writing takes little of that, so as many more die at a step, or one at each.
    """
    directory, work = prepare()
    uninterrupted = Fork(work)
    assert uninterrupted.status() == 0
    yield directory
    rng, seconds, steps = random.Random(0), uninterrupted.seconds.value, uninterrupted.steps.value
    for part in range(KILLS):
        fraction = (part + rng.random()) / KILLS
        for attempt in itertools.count():
            directory, work = prepare()
            if (status := (fork := Fork(work)).status(fraction * seconds * 0.9**attempt)) != 0:
                break
            seconds = fork.seconds.value  # The job finished before the kill.
        assert status == KILLED
        yield directory
    for step in rng.sample(range(steps), min(steps, KILLS)):
        directory, work = prepare()
        assert Fork(work, step).status() == KILLED
        yield directory


def _is_file_creation(event, details):
    return event == "open" and details[2] & os.O_CREAT


def _call_before_each_change(count_step):
    transaction = Store.transaction

    def begin_traced_transaction(store):
        store._db.set_trace_callback(lambda sql: sql == "COMMIT" and count_step())
        store._db.execute("PRAGMA cache_size = 0")  # So that uncommitted rows reach the file.
        return transaction(store)

    def audit_event(event, details):
        if _is_file_creation(event, details) or event in ("os.rename", "os.remove", "os.rmdir"):
            count_step()

    Store.transaction = begin_traced_transaction
    sys.addaudithook(audit_event)


def _simulate_full_disk(write_count):
    """After `write_count` writes, fail each file creation, flush, rename and database change."""
    remaining_writes, insert, fsync = iter(range(write_count)), Store._insert, os.fsync

    def write(error=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):  # noqa: B008
        if next(remaining_writes, None) is None:
            raise error

    def audit_event(event, details):
        is_new_directory = event == "os.mkdir" and not Path(details[0]).exists()
        if _is_file_creation(event, details) or event == "os.rename" or is_new_directory:
            write()

    def insert_then_write(store, *args, **kwargs):
        with store.transaction():
            insert(store, *args, **kwargs)
            write(sqlite3.OperationalError("database or disk is full"))

    Store._insert, os.fsync = insert_then_write, lambda file: write() or fsync(file)
    sys.addaudithook(audit_event)
