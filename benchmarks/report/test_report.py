"""The report of studies of 10,000 and 100,000 full-size scans, beside reading their results.

The scans are links to one simulated drive; metrics, picks and scores are synthetic. Only the
gallery's frames are scored, by an untrained SqueezeSegV2 at 64 x 1024.
"""

import dataclasses
import os

import numpy as np
import pytest
import torch

from dal3d.data import open_dataset, simulate
from dal3d.data.frame_sequence import FrameSequence
from dal3d.learners import Model, make_learner, save_checkpoint, score_frames
from dal3d.loop import (
    BatchRecord,
    DataConfig,
    LabelStatus,
    Results,
    RoundRecord,
    Store,
    compute_data_fingerprint,
)
from dal3d.loop.storage.score_sample import subsample_scores
from dal3d.report import write_report
from dal3d.scoring import Scores
from dal3d.selection import Pick

FRAME_COUNT, SEED_COUNT, ROUND_COUNT = 2000, 3, 10
STRATEGIES = {"random": 0.25, "top_k": 0.3, "greedy": 0.4}  # The convergence rate of each curve.


def write_pool(root, drive_count):
    simulate(root / "one", 1, 10)
    source, rng = root / "one" / "sequences" / "00", np.random.default_rng(0)
    for drive in range(drive_count):
        directory = root / "pool" / "sequences" / f"{drive:02}"
        for subdirectory, suffix in ("velodyne", "bin"), ("labels", "label"):
            (directory / subdirectory).mkdir(parents=True)
            for n in range(FRAME_COUNT):
                os.link(
                    source / subdirectory / f"{n % 10:06}.{suffix}",
                    directory / subdirectory / f"{n:06}.{suffix}",
                )
        os.link(source / "calib.txt", directory / "calib.txt")
        np.savetxt(directory / "times.txt", np.arange(FRAME_COUNT) / 10, "%.1f")
        poses = np.tile(np.eye(4)[:3], (FRAME_COUNT, 1, 1))
        heading = rng.normal(0, 0.05, FRAME_COUNT).cumsum()
        poses[:, 0, 3], poses[:, 2, 3] = np.sin(heading).cumsum(), np.cos(heading).cumsum()
        np.savetxt(directory / "poses.txt", poses.reshape(FRAME_COUNT, 12), "%.3f")
    return root / "pool"


def write_study(directory, data):
    frames, rng = FrameSequence(open_dataset(data)), np.random.default_rng(0)
    batch_size = len(frames) // 50
    learner = make_learner("squeezesegv2", width=1024, augmentations=("pixel_dropout",))
    learner = learner.fitted(frames[:2])
    model = Model(learner, learner.network().eval())
    with Store(directory) as store, store.transaction():
        save_checkpoint(model, store.get_model_path("model"))
        store.add_frames(frames)
        for name, rate in STRATEGIES.items():
            for seed in range(SEED_COUNT):
                run, order = store.add_run(name, seed, {}), rng.permutation(frames.ids).tolist()
                for number in range(ROUND_COUNT):
                    ids = order[number * batch_size :][:batch_size]
                    picks = [Pick(frame_id, 1.0, 1.0, "A reason. " * 10) for frame_id in ids]
                    batch = BatchRecord(
                        number, number - 1 if number else None, batch_size, len(frames)
                    )
                    store.add_batch(run, batch, picks)
                    store.add_events(run, dict.fromkeys(ids, LabelStatus(boxes=9)))
                    value = 0.6 * (1 - np.exp(-rate * (number + 1))) + rng.normal(0, 0.005)
                    record = make_round(
                        number, (number + 1) * batch_size, value, learner.class_names
                    )
                    store.set_round(run, record)
                store.finish_run(
                    run, "rounds", make_round(-1, len(frames), 0.55, learner.class_names)
                )
                if (name, seed) == ("greedy", 0):
                    scores = make_scores(model, frames, [*ids, *order[-batch_size:]])
                    subsample_scores(scores, picks, 0).save(store.get_scores_path(run, number))
        store.set_note("source", dataclasses.asdict(DataConfig(folder=str(data))))
        store.set_note("data", compute_data_fingerprint(frames))
        store.set_note("study", {"baselines": dict.fromkeys(STRATEGIES, "random")})
    return directory


def make_round(number, frame_count, value, names):
    by_class = {name: value * (0.5 + i / len(names)) for i, name in enumerate(names[1:])}
    metrics = {"miou_present": value, "iou": by_class}
    return RoundRecord(number, frame_count, 9 * frame_count, metrics, ("model",), seen=2**40)


def make_scores(model, frames, ids):
    computed = score_frames(model, frames.subset(ids[:6]), progress=False)
    rows = torch.arange(len(ids)) % len(computed)
    noise = torch.randn(len(ids), computed.embedding.shape[1]) * computed.embedding.std()
    noise[: len(computed)] = 0  # The gallery requires that the model reproduces these rows.
    return Scores(
        ids,
        computed.values[rows],
        components={name: values[rows] for name, values in computed.components.items()},
        embedding=computed.embedding[rows] + noise,
        settings=computed.settings,
    )


@pytest.mark.parametrize("drive_count", [5, 50])
def test_write_report(compare, benchmark, tmp_path, drive_count):
    directory = write_study(tmp_path / "study", write_pool(tmp_path, drive_count))

    def write():
        benchmark.extra_info["bytes"] = write_report(directory, device="cpu").stat().st_size

    def read_results():
        with Results(directory) as results:
            return [(results.rounds(run), results.picks(run)) for run in results.get_runs()]

    methods = {"dal3d": write, "reading rounds and picks": read_results}
    compare(f"the report of {drive_count * FRAME_COUNT:,} frames", methods, 1, warm_up=False)
    assert benchmark.extra_info["bytes"] < 10e6
