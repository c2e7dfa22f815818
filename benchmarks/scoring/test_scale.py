"""SqueezeSegV2's memory by passes and frames, and its speed by ranks."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.scoring.helpers import build_model, score_pool
from benchmarks.scoring.job import RolledImagePool
from benchmarks.timing import Method
from dal3d.learners.segmentation.squeezeseg import SqueezeSegV2


def test_peak_memory(compare):
    score = partial(score_pool, build_model("cpu", SqueezeSegV2), batch_size=1)
    score(RolledImagePool(3))
    methods = {
        f"{count} frames, T={passes}": Method(
            partial(score, RolledImagePool(count), passes=passes), count
        )
        for count, passes in [(6, 20), (6, 5), (6, 100), (60, 20)]
    }
    compare("SqueezeSegV2's memory, a frame", methods, 1, memory=True, warm_up=False)


def run_ranks(world_size, frame_count):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
    command += ["--master-addr=127.0.0.1", "-m", "benchmarks.scoring.job", str(frame_count)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return float(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment))


def test_single_threaded_ranks(compare):
    methods = {
        f"world size {size}": Method(partial(run_ranks, size, 32), 32, returns_seconds=True)
        for size in (2, 1)
    }
    compare("SqueezeSegV2 under torchrun, a frame", methods, 1, warm_up=False)
