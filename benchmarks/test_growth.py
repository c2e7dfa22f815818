"""Time and peak memory at ten times the usual points, frames, regions and rounds, all simulated."""

from functools import partial

import pytest
import torch
from torch import nn

import dal3d
from benchmarks.scans import resized, simulated_scan
from dal3d.data import open_dataset, simulate
from dal3d.learners import make_learner, score_frames, train
from dal3d.loop.campaign import Campaign
from dal3d.report import write_report
from tests.data.layouts.test_fashion_mnist import DEBIAN_COPY
from tests.learners.scenes import make_tiny_learner, write_drive
from tests.loop.campaign.campaign_fixtures import annotate_batch, annotate_regions
from tests.loop.study_fixtures import run_small_study


@pytest.fixture
def compare_scales(compare):
    def run(group, make_job):
        methods = {"dal3d": make_job(1), "ten times": make_job(10)}
        compare(f"growth in {group}", methods, 1, memory=True, warm_up=False)

    return run


def test_points(compare_scales, tmp_path):
    learner = make_learner("patch_mlp", label_names=[*map(str, range(20))])
    model = dal3d.learners.Model(learner, learner.network().eval())

    def make_job(scale):
        scan = resized(simulated_scan(), "a scan" if scale == 1 else "ten times a scan")
        scan[:, 3].clamp_(0, 1)
        (directory := tmp_path / str(scale)).mkdir()
        scan.numpy().tofile(directory / "0.bin")
        for frame in range(1, 40):
            (directory / f"{frame}.bin").hardlink_to(directory / "0.bin")
        frames = open_dataset(directory)
        score_frames(model, frames[:1], progress=False)
        return partial(score_frames, model, frames, progress=False)

    compare_scales("points: scoring 40 scans", make_job)


def test_frames_scored(compare_scales, tmp_path):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 10))

    def score_resume_and_select(pool):
        options = {"batch_size": 1024, "out": tmp_path / str(len(pool)), "progress": False}
        for _ in range(2):
            scores = dal3d.score_pool(model, pool, **options)
        return dal3d.select(scores, 1000)

    score_resume_and_select(torch.randn(2000, 16))
    compare_scales(
        "frames: scoring 100,000 to a directory, resuming, and picking 1,000",
        lambda scale: partial(score_resume_and_select, torch.randn(100_000 * scale, 16)),
    )


def test_campaign_frames(compare_scales, tmp_path):
    learner = make_tiny_learner("patch_mlp")

    def run_two_batches(root, truth, batch_size):
        directory, data = root / "campaign", root / "data"
        with Campaign.start(directory, data, "semantic-kitti", learner, labels=False) as campaign:
            for batch in root / "first", root / "second":
                campaign.next_batch(batch_size, batch, device="cpu")
                annotate_batch(batch, "semantic-kitti", truth)
                campaign.import_labels(batch)
            campaign.export(root / "export")

    def make_job(scale):
        root = tmp_path / str(scale)
        for drive in range(10):
            write_drive(root / "data", f"{drive:02}", 20 * scale)
        truth = open_dataset(root / "data")
        train(learner, truth[:2], progress=False)
        return partial(run_two_batches, root, truth, 10 * scale)

    compare_scales("frames: two batches of 10 from 200", make_job)


def test_campaign_regions(compare_scales, tmp_path):
    learner = make_learner("patch_mlp", sensor="kitti", width=64, steps=2)
    options = {"labels": False, "test_drives": ["04"], "region_size": 2, "propagate": True}

    def run_two_batches(root, truth, region_count):
        directory, data = root / "campaign", root / "data"
        with Campaign.start(directory, data, "semantic-kitti", learner, **options) as campaign:
            for batch in root / "first", root / "second":
                ids = campaign.next_batch(
                    region_count, batch, cost="regions", test_frames=1, device="cpu"
                ).ids
                annotate_regions(batch, truth, ids)
                campaign.import_labels(batch, accept_untouched=True)

    def make_job(scale):
        root = tmp_path / str(scale)
        truth = simulate(root / "data", 5, 4 * scale, width=64, progress=False)
        train(learner, truth[:2], progress=False)
        return partial(run_two_batches, root, truth, 50 * scale)

    compare_scales("regions: two batches of 50 from 20 scans, propagated", make_job)


@pytest.mark.skipif(not DEBIAN_COPY.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_rounds(compare_scales, tmp_path):
    def run_and_report_study(rounds):
        tables = {"split": {"by": "published", "test": 500, "pool": 2000}}
        tables |= {"stop": {"rounds": rounds}, "strategies": {"random": {}, "greedy": {}}}
        run_small_study(DEBIAN_COPY, tmp_path / str(rounds), **tables)
        write_report(tmp_path / str(rounds), device="cpu")

    run_and_report_study(1)
    compare_scales(
        "rounds: a study of 5, and its report",
        lambda scale: partial(run_and_report_study, 5 * scale),
    )
