"""Rank entry point for test_distributed.py; the arguments are SCENARIO and DIRECTORY."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from dal3d import Prediction
from tests.scoring.helpers import FrameCounter, NamedDataset, make_classifier, randn, score_pool

X = randn(11, 6)
LARGE_POOL = randn(400, 6)


class SlowDataset(NamedDataset):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


def read_regions(output, batch):
    return Prediction(logits=output[..., None], points=batch[:, None, :3])


def try_scoring(model, pool, **options):
    initial_count = model.frame_count
    try:
        scores = score_pool(options.pop("wrapped", model), pool, **options)
    except Exception as error:
        return {
            "error": f"{type(error).__name__}: {error}",
            "frames": model.frame_count - initial_count,
        }
    return {
        "ids": list(scores.ids),
        "values": scores.values.tolist(),
        "failed": list(scores.failed),
        "frames": model.frame_count - initial_count,
    }


def run_calls(rank, directory):
    model = FrameCounter(make_classifier())
    results = {
        "tensor": try_scoring(model, X),
        "small": try_scoring(model, X[:2]),
        "empty": try_scoring(model, X[:0]),
        "stream": try_scoring(model, iter(X.split(2))),
        "subset sampler": try_scoring(model, DataLoader(X, 2, sampler=range(rank, 11, 3))),
        "skip": try_scoring(
            model, NamedDataset(X, broken={4}), on_error="skip", out=directory / "out"
        ),
        "budget": try_scoring(model, LARGE_POOL[:60], budget=3, out=directory / "budget"),
        "regions": try_scoring(model, X, read=read_regions, region_size=1.0),
        "unsharded": try_scoring(model, X[: rank + 1], shard=False),
        "failure": try_scoring(model, SlowDataset(LARGE_POOL.repeat(10, 1), broken={1})),
        "other weights": try_scoring(FrameCounter(make_classifier(seed=rank)), X),
    }
    dist.init_process_group("gloo")
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    model.module[1].running_mean += rank
    results["ddp"] = try_scoring(model, NamedDataset(X), wrapped=wrapped)
    assert model.module[1].running_mean[0] == rank
    dist.barrier()
    dist.destroy_process_group()
    return results


def run_long_job(rank, directory):
    return try_scoring(
        FrameCounter(make_classifier()), SlowDataset(LARGE_POOL), out=directory / "out"
    )


if __name__ == "__main__":
    rank, directory = int(os.environ["RANK"]), Path(sys.argv[2])
    result = {"calls": run_calls, "long_run": run_long_job}[sys.argv[1]](rank, directory)
    (directory / f"{rank}.json").write_text(json.dumps(result))
