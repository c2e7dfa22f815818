"""Three rounds through the CLI, on real scans that are annotated from ground truth."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from dal3d.cli import main
from dal3d.data import open_dataset
from dal3d.data.labelling import TOOLS, are_boxes_close
from dal3d.loop.campaign import CampaignView
from tests.data.labelling.batch_fixtures import create_zip, get_label_path
from tests.kills import KILLED, Fork
from tests.loop.campaign.campaign_fixtures import annotate_batch, read_files, read_manifest

SETTINGS = {
    "boxes": ["steps=2", "batch_size=2", "resolution=0.8", "min_confidence=0.01", "proposals=8"],
    "points": ["steps=2", "batch_size=2", "width=32", "crop=none", "channels=2"],
}


def copy_scans(sample_data, kind):
    """Copy five drives of `sample_data` to `data`, and return the labelled frames by new id."""
    frames = open_dataset(sample_data / ("kitti-object" if kind == "boxes" else "semantic-kitti"))
    drives = {}
    for frame in frames:
        drives.setdefault(frame.drive, []).append(frame)
    truth = {}
    for number, members in enumerate(sorted(drives.values(), key=len)[-5:]):
        for frame in members[:5]:
            truth[name := f"drive{number}/{frame.path.name}"] = frame
            Path("data", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(frame.path, Path("data", name))
    return truth


def run_with_fault(*arguments, **fault):
    return Fork(lambda: main(["campaign", *map(str, arguments)]), **fault).status()


@pytest.mark.parametrize("tool", ["cvat", "semantic-kitti"])
def test_three_rounds_survive_kills_and_full_disk(tool, sample_data, run):
    kind = TOOLS[tool].labels
    truth = copy_scans(sample_data, kind)
    scans = read_files("data")
    settings = [f"--set={setting}" for setting in SETTINGS[kind]]
    settings += ["--learner=salsanext"] * (kind == "points")
    run("campaign", "start", "c", "data", "--tool", tool, "--passes=2", *settings)

    def read_status():
        return json.loads(run("campaign", "status", "c", "--json").out)

    sent = []
    for number in 1, 2, 3:
        out, next_command = (
            Path(f"c/batches/{number:03}"),
            ("next", "c", "--budget=5", "--device=cpu"),
        )
        if number == 2:
            run("campaign", "train", "c")
            assert run_with_fault(*next_command, room=200_000) == 1
            assert read_status()["unwritten"] == 4
            assert run_with_fault(*next_command, step=8) == KILLED
            assert not out.exists()
        run("campaign", *next_command)
        rows = read_manifest(out)
        assert [row["use"] for row in rows] == ["train"] * 4 + ["test"]
        assert all(row["reason"] for row in rows)
        assert [bool(row["score"]) for row in rows] == [number > 1] * 4 + [False]
        for row in rows:
            assert hashlib.sha256((out / row["file"]).read_bytes()).hexdigest() == row["sha256"]
        if number > 1:  # Unedited pre-labels are not imported.
            assert "Labelled 0 frames; 5 pending" in run("campaign", "import", "c", out).out

        sent += annotate_batch(out, tool, truth, slice(2))
        assert "Labelled 2 frames; 3 pending" in run("campaign", "import", "c", out).out
        sent += annotate_batch(out, tool, truth, slice(2, None))
        if number == 2:
            before = read_status()
            assert run_with_fault("import", "c", out, full=4) == 1
            assert run_with_fault("import", "c", out, step=4) == KILLED
            assert read_status() == before
        packed = create_zip(get_label_path(out, tool, "any").parent.absolute())
        assert "Labelled 3 frames; 0 pending" in run("campaign", "import", "c", packed).out
        assert "Unchanged: 5 frames" in run("campaign", "import", "c", out).out

    assert "on the same 3 test frames" in run("campaign", "train", "c").out
    final = read_status()
    assert final["counts"] == {"pool": 8, "sent": 0, "labelled": 15, "rejected": 0, "held out": 2}
    assert [record["frames"] for record in final["rounds"]] == [4, 8, 12]
    assert all(record["metrics"] for record in final["rounds"])
    assert len(set(sent)) == 15
    assert read_files("data") == scans
    assert not list(Path("c/batches").glob(".*"))
    with CampaignView("c") as view:
        for frame in view.labelled(sent):
            if kind == "boxes":
                assert are_boxes_close(frame.boxes, truth[frame.id].boxes)
            else:
                assert torch.equal(frame.point_labels, truth[frame.id].point_labels)
    if kind == "boxes":
        box_count = final["costs"]["training"]["boxes"] + final["costs"]["test"]["boxes"]
        assert box_count == sum(len(truth[name].boxes) for name in sent)
