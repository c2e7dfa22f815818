"""Scoring with real gloo ranks on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.scoring.helpers import (
    FrameCounter,
    NamedDataset,
    assert_close,
    make_classifier,
    score_pool,
)
from tests.scoring.rank_program import LARGE_POOL, X, read_regions

PROGRAM = ["-m", "tests.scoring.rank_program"]
ROOT = Path(__file__).parents[2]
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    """Run the "calls" scenario on three torchrun ranks and return each rank's results."""
    directory = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "3"]
    address = ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    command = [*torchrun, *address, *PROGRAM, "calls", directory]
    subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, check=True, timeout=300)
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize(
    ("call", "ids", "shard_sizes"),
    [
        ("tensor", list(range(11)), [4, 4, 3]),
        ("small", [0, 1], [1, 1, 0]),
        ("empty", [], [0, 0, 0]),
        ("stream", list(range(11)), [4, 4, 3]),
        ("subset sampler", list(range(11)), [4, 4, 3]),
        ("ddp", NamedDataset(X).ids, [4, 4, 3]),
    ],
)
def test_ranks_score_disjoint_shards_and_gather_results(rank_results, call, ids, shard_sizes):
    expected = score_pool(FrameCounter(make_classifier()), X).values[: len(ids)]
    assert [rank[call].get("error", rank[call]["frames"]) for rank in rank_results] == shard_sizes
    for rank in rank_results:
        assert rank[call]["ids"] == ids
        assert_close(torch.tensor(rank[call]["values"]), expected)


@pytest.mark.parametrize(
    ("call", "pool", "options"),
    [
        ("budget", LARGE_POOL[:60], {"budget": 3}),
        ("regions", X, {"read": read_regions, "region_size": 1.0}),
    ],
)
def test_sharding_does_not_change_result(rank_results, call, pool, options):
    expected = score_pool(FrameCounter(make_classifier()), pool, **options)
    for rank in rank_results:
        assert expected.ids == rank[call].get("error", rank[call].get("ids"))
        assert_close(torch.tensor(rank[call]["values"]), expected.values)


def test_skipped_frame_reaches_every_rank(rank_results):
    assert [(len(r["skip"]["ids"]), r["skip"]["failed"]) for r in rank_results] == [
        (10, ["08/000004"])
    ] * 3


def test_shard_false_scores_independently(rank_results):
    assert [rank["unsharded"]["ids"] for rank in rank_results] == [[0], [0, 1], [0, 1, 2]]


def test_rank_failure_propagates_to_all_ranks(rank_results):
    errors = [rank["failure"]["error"] for rank in rank_results]
    assert errors[0].startswith("FrameError: frame '08/000001'")
    assert errors[1] == errors[2] == f"RuntimeError: rank 0 failed with {errors[0]}"
    assert rank_results[1]["failure"]["frames"] < 1000  # Its shard has 1,333 frames.


def test_mismatched_weights_raise_on_all_ranks(rank_results):
    assert all("(weights:" in rank["other weights"]["error"] for rank in rank_results)


def test_killed_job_resumes_with_fewer_ranks(tmp_path):
    environment = ENVIRONMENT | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": find_free_port(),
        "WORLD_SIZE": "2",
    }
    command = [sys.executable, *PROGRAM, "long_run", tmp_path]
    processes = [
        subprocess.Popen(command, cwd=ROOT, env=environment | {"RANK": rank}) for rank in "01"
    ]
    try:
        while len(list(tmp_path.glob("out/parts/*.safetensors"))) < 2:
            assert processes[1].poll() is None
            time.sleep(0.02)
        processes[1].kill()
        processes[0].wait(120)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert "error" in json.loads((tmp_path / "0.json").read_text())

    model = FrameCounter(make_classifier())
    scores = score_pool(model, NamedDataset(LARGE_POOL), out=tmp_path / "out", batch_size=64)
    assert 0 < model.frame_count < len(LARGE_POOL)
    assert scores.ids == NamedDataset(LARGE_POOL).ids
    assert_close(scores.values, score_pool(model, LARGE_POOL, batch_size=64).values)
