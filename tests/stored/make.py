"""python -m tests.stored.make DIRECTORY: stores campaigns, scores and a checkpoint, all simulated.

The release of format version 1 wrote `version-1-study`, from the tables in its expected.json, and
`points-version-1`, a campaign for point labels on three random scans.
Run it once for each new format version. Never regenerate a released version's files.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from dal3d.common.paths import create_parent_directories
from dal3d.data import open_dataset, simulate
from dal3d.data.kitti_text import write_lines
from dal3d.learners import make_learner, save_checkpoint, score_frames, train
from dal3d.loop import Store, Strategy
from dal3d.loop.campaign import Campaign
from dal3d.loop.campaign.source_registration import save_sources
from tests.loop.campaign.box_campaign import CAR, label_batch
from tests.loop.campaign.campaign_fixtures import annotate_batch

DETECTOR = {"channels": (4, 4, 4), "hidden": 8, "proposals": 8, "resolution": 1.6}
SEGMENTER = {"channels": 2, "width": 32, "crop": None}
SHORT_TRAINING = {"steps": 2, "batch_size": 2, "mixed_precision": False}
SCENES = {"drives": 4, "frames": 3, "stride": 20, "width": 16}


def make_campaign(root, scratch):
    """Create a campaign in `root`, with one corrected batch and one pending in `return`."""
    truth = {}
    for frame in simulate(scratch / "objects", layout="kitti-object", **SCENES):
        truth[name := f"{frame.drive}/{frame.path.name}"] = frame
        frame.points.numpy()[::9].tofile(create_parent_directories(root / "scans" / name))
    learner = make_learner("bev_detector", min_confidence=0.01, **DETECTOR, **SHORT_TRAINING)
    strategy = Strategy(select="greedy", scoring={"passes": 2})
    directory = root / "campaign"
    with Campaign.start(directory, root / "scans", "kitti", learner, strategy=strategy) as campaign:
        first = Path(campaign.next_batch(5).folder)
        annotate_batch(first, "kitti", truth)
        campaign.import_labels(first)
        largest_file = max(first.glob("label_2/*"), key=lambda file: file.stat().st_size)
        write_lines(largest_file, largest_file.read_text().splitlines()[1:])
        (corrected,) = campaign.import_labels(first).corrected
        second = Path(campaign.next_batch(2).folder)
        for file in second.glob("label_2/*"):
            file.unlink()
        (returned,) = annotate_batch(second, "kitti", truth, slice(1))
        shutil.copytree(second / "label_2", root / "return" / "label_2")
        pool = [name for name, state in campaign.get_states().items() if state == "pool"]
        campaign.reject([name for name in pool if name not in campaign.get_held_out()][:1])
        sources = [replace(source, path="/moved/scans") for source in campaign.get_sources()]
        labels = {
            name: [[frame.boxes.names, frame.boxes.values.tolist()] for frame in versions]
            for name in campaign.labelled().ids
            if (versions := campaign.versions(name))
        }
        expected = {
            "states": campaign.get_states(),
            "held_out": campaign.get_held_out(),
            "labels": labels,
            "batches": [batch.ids for batch in campaign.get_exported_batches()],
            "corrected": corrected,
            "returned": [returned, truth[returned].boxes.values.tolist()],
        }
    compact_campaign(directory, sources)
    return expected


def make_outside_campaign(root):
    """Create a campaign with clips and one outside round on the scans in `root`."""
    directory, options = (
        root / "outside",
        {"classes": ["Car"], "test_drives": ["03"], "clip_frames": 2},
    )
    with Campaign.start(directory, root / "scans", "kitti", "none", **options) as campaign:
        label_batch(campaign, campaign.next_batch(3))
        with tempfile.TemporaryDirectory() as scratch:
            for frame_id in campaign.get_held_out():
                write_lines(
                    Path(scratch, f"{frame_id}.txt"), [f"{' '.join(map(str, CAR))} Car 0.9"]
                )
            campaign.evaluate(scratch, {"NDS": 0.5})
        sources = [replace(source, path="/moved/scans") for source in campaign.get_sources()]
    compact_campaign(directory, sources)


def compact_campaign(directory, sources):
    with Store(directory) as store:
        save_sources(store, sources)
        store._execute("PRAGMA page_size = 512")
        store._execute("VACUUM")
    for name in "batches", "locks":
        shutil.rmtree(directory / name)


def make_model_and_scores(root, scratch):
    frames = simulate(scratch / "points", **SCENES)
    model = train(make_learner("salsanext", **SEGMENTER, **SHORT_TRAINING), frames, progress=False)
    save_checkpoint(model, root / "checkpoint.safetensors")
    scores = score_frames(model, frames, passes=2, embedding=True, progress=False)
    scores.save(root / "scores.safetensors")
    image = model.learner.input(open_dataset(root / "scans")[0])
    return {
        "logits": model.network.eval()(image[None])[0].mean((1, 2)).tolist(),
        "ids": scores.ids,
        "drives": scores.drives,
        "columns": {
            name: column.double().sum().item() for name, column in scores.to_columns().items()
        },
    }


if __name__ == "__main__":
    (root := Path(sys.argv[1]).absolute()).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        expected = make_campaign(root, Path(scratch)) | make_model_and_scores(root, Path(scratch))
    make_outside_campaign(root)
    write_lines(root / "expected.json", [json.dumps(expected)])
