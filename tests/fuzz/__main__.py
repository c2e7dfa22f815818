"""Run the fuzzers: `python -m tests.fuzz --count 100000 [NAME ...]`. Input n has seed n."""

import argparse
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch

from tests.fuzz.targets import GROUPS, TARGETS

CPU_TIMEOUT_SECONDS = 10  # per input
MAX_MEMORY_BYTES = 2 << 30


def run_worker(name, stop_seed, seed, finding_count, directory):
    """Run the fuzzer `name` from `seed` to `stop_seed`. A crash or timeout ends this process."""
    torch.set_num_threads(1)
    warnings.simplefilter("error", RuntimeWarning)
    if "asan" not in os.environ.get("LD_PRELOAD", ""):  # ASan reserves terabytes
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    seen = set()
    while seed.value < stop_seed:
        signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
        try:
            TARGETS[name](random.Random(seed.value), directory)
        except BaseException as error:  # a panic in Rust is not an Exception
            finding_count.value += 1
            frames = traceback.extract_tb(error.__traceback__)
            location = " > ".join(f"{Path(f.filename).name}:{f.lineno}" for f in frames[1:][-4:])
            if (signature := (type(error), location)) not in seen:
                seen.add(signature)
                print(f"  {name}, seed {seed.value}, {location}: {error!r:.400}", flush=True)
        seed.value += 1


def run_fuzzer(name, start, count):
    context = multiprocessing.get_context("fork")
    seed, finding_count = context.RawValue("q", start), context.RawValue("q", 0)
    start_times = os.times()
    with tempfile.TemporaryDirectory() as directory:
        while seed.value < start + count:
            arguments = name, start + count, seed, finding_count, Path(directory)
            worker = context.Process(target=run_worker, args=arguments)
            worker.start()
            worker.join()
            if worker.exitcode:
                outcome = "hung" if worker.exitcode == -signal.SIGPROF else "crashed"
                print(f"  {name}, seed {seed.value}: {outcome} ({worker.exitcode})", flush=True)
                finding_count.value += 1
                seed.value += 1
    seconds = sum(os.times()[2:4]) - sum(start_times[2:4])
    print(f"{name}: {count:,} inputs, {finding_count.value} findings, {seconds:.1f} s", flush=True)
    return finding_count.value


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*GROUPS, *TARGETS], help="default: all")
    parser.add_argument("--count", type=int, default=1000, help="inputs for each fuzzer")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    names = [
        name for argument in options.names or GROUPS for name in GROUPS.get(argument, [argument])
    ]
    return int(sum(run_fuzzer(name, options.start, options.count) for name in names) > 0)


if __name__ == "__main__":
    sys.exit(main())
