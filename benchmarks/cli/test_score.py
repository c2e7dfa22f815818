"""The commands from files or a recording to picks, beside their network or their reading alone.

A command runs in this process, so its time excludes importing torch. Like the commands, these
benchmarks change glibc's allocator permanently, so they run only when this directory is named.
"""

import itertools
from functools import partial

import pytest
import torch

from benchmarks.scoring.helpers import make_dal3d_method, make_plain_method
from benchmarks.timing import Method
from dal3d.cli import main
from dal3d.cli.allocator import configure_allocator
from dal3d.data import open_dataset
from dal3d.data.recordings.storage.compression import CHUNK_CACHE
from dal3d.learners import Model, make_learner, save_checkpoint
from dal3d.learners.folding import fold_batch_norm
from dal3d.ops import spherical_projection
from tests.data.recordings.recording_fixtures import make_cloud, write_recording


@pytest.fixture(autouse=True)
def allocator(request):
    if not any("benchmarks/cli" in argument for argument in request.config.args):
        pytest.skip("run separately: pytest benchmarks/cli")
    configure_allocator()


def run_command(*arguments):
    assert main(list(map(str, arguments))) == 0


def test_score(compare, scan, device, tmp_path):
    frame_count, batch_size = (2048, 16) if device.type == "cuda" else (24, 1)
    torch.manual_seed(0)
    learner = make_learner("squeezesegv2", width=1024, label_names=[*map(str, range(20))])
    model = Model(learner, learner.network().eval().to(device))
    save_checkpoint(model, tmp_path / "model")
    (scans := tmp_path / "scans").mkdir()
    scan.numpy().tofile(scans / "0.bin")
    for index in range(1, frame_count):
        (scans / f"{index}.bin").hardlink_to(scans / "0.bin")

    def make_command(data, *options):
        options += f"--model={tmp_path}/model", f"--out={tmp_path}/scores.csv", f"--device={device}"
        command = partial(run_command, "score", data, *options, "--overwrite", "--quiet")
        return Method(command, frame_count)

    methods = {"dal3d score, .bin files": make_command(scans)}
    if device.type == "cuda":
        methods["8 workers"] = make_command(scans, "--workers=8")
    else:
        clouds = [make_cloud(index / 10, scan.numpy()) for index in range(frame_count)]
        methods["lz4 bag"] = make_command(write_recording(tmp_path / "lz4.bag", clouds))
    network = fold_batch_norm(model.network)
    pool = spherical_projection(scan, width=1024).image.to(device).expand(frame_count, -1, -1, -1)
    options = {"embedding": False, "read": learner.read}
    methods["20 passes in memory"] = make_dal3d_method(network, pool, batch_size, **options)
    methods["1 plain pass"] = make_plain_method(network, pool[: frame_count // 2], batch_size)
    compare(f"SqueezeSegV2 to picks, a frame of {frame_count}, {device}", methods)


def test_select_from_recording(compare, sample_data, tmp_path):
    path = sample_data / "recordings/husky/husky_benches_fragment.mcap"
    exports = (f"--export={tmp_path}/{index}" for index in itertools.count())
    methods = {
        "dal3d select --export": Method(
            lambda _: run_command("select", path, "--budget=10", next(exports)),
            setup=CHUNK_CACHE.clear,
        ),
        "decoding every cloud": Method(
            lambda _: [len(frame.points) for frame in open_dataset(path)], setup=CHUNK_CACHE.clear
        ),
    }
    compare("10 of a recording's 60 clouds", methods)
