"""Files stored by earlier releases must load. On failure, fix the reader, never the files."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

import dal3d
from dal3d.data import open_dataset
from dal3d.learners import load_checkpoint
from dal3d.loop import Results, make_study, run_study
from dal3d.loop.campaign import Campaign, CampaignView, compute_status
from dal3d.loop.storage.schema import DATABASE_FILENAME, FORMAT_VERSION


def copy_stored(name, tmp_path):
    return shutil.copytree(Path(__file__).with_name(name), tmp_path / "stored")


@pytest.fixture(params=["version-1", "version-2", "version-3"])
def root(request, tmp_path):
    return copy_stored(request.param, tmp_path)


@pytest.fixture
def expected(root):
    return json.loads((root / "expected.json").read_text("utf-8"))


def test_checkpoint_reproduces_logits(root, expected):
    model = load_checkpoint(root / "checkpoint.safetensors", "cpu")
    image = model.learner.input(open_dataset(root / "scans")[0])
    logits = model.network(image[None])[0].mean((1, 2))
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)
    assert model.history[-1].step == 2


def test_scores_load_and_select(root, expected):
    scores = dal3d.Scores.load(root / "scores.safetensors")
    assert (scores.ids, scores.drives) == (expected["ids"], expected["drives"])
    sums = {name: column.double().sum().item() for name, column in scores.to_columns().items()}
    assert sums == pytest.approx(expected["columns"])
    assert scores.settings["passes"] == 2
    assert len(set(dal3d.select(scores, budget=3))) == 3


def test_campaign_state_loads(root, expected):
    with Campaign(root / "campaign") as campaign:
        assert (campaign.get_states(), campaign.get_held_out()) == (
            expected["states"],
            expected["held_out"],
        )
        assert [list(item.ids) for item in campaign.get_exported_batches()] == expected["batches"]
        assert set(campaign.open_frames().ids) == expected["states"].keys()
        for name, versions in expected["labels"].items():
            loaded = [frame.boxes for frame in campaign.versions(name)]
            assert [[list(item.names), item.values.tolist()] for item in loaded] == versions
        assert len(expected["labels"][expected["corrected"]]) == 2
        (record,) = campaign.get_rounds()
        assert "ap_0.5" in record.metrics
        (model,) = campaign.store.models(record.models, "cpu")
        assert model.predict(campaign.open_frames()[0]).values.shape[1] == 7
        assert set(expected["batches"][1]) <= set(campaign.store.load_scores(campaign.run, 1).ids)
        assert not campaign.status().behind


def test_campaign_resumes(root, expected):
    name, values = expected["returned"]
    with Campaign(root / "campaign") as campaign:
        assert campaign.import_labels(root / "return").labelled == [name]
        loaded = campaign.labelled([name])[0].boxes.values
        torch.testing.assert_close(loaded, torch.tensor(values).reshape(-1, 7))
        batch = campaign.next_batch(2, device="cpu")
        assert (batch.number, [expected["states"][item] for item in batch.ids]) == (3, ["pool"] * 2)
        before, after = campaign.get_rounds()
        assert after.frames == before.frames + 1
        assert before.metrics.keys() == after.metrics.keys()
        assert campaign.export(root / "set") == {"train": after.frames, "test": 1}


def test_reader_does_not_migrate(root, expected):
    before = (root / "campaign" / DATABASE_FILENAME).read_bytes()
    with CampaignView(root / "campaign") as view:
        assert view.labelled().ids == list(expected["labels"])
        assert [pick.clip for pick in view.store.picks(view.run, 1)] == [None] * 2
        assert not compute_status(view).behind
    assert (root / "campaign" / DATABASE_FILENAME).read_bytes() == before


def test_replaced_scan_is_detected(root, expected):
    path = root / "scans" / expected["corrected"]
    path.write_bytes(path.read_bytes()[16:] + path.read_bytes()[:16])
    with (
        Campaign(root / "campaign") as campaign,
        pytest.raises(ValueError, match="is not the scan that was labelled"),
    ):
        campaign.export(root / "set")


def test_outside_campaign_loads(tmp_path):
    with Campaign(copy_stored("version-2", tmp_path) / "outside") as campaign:
        first, second = campaign.store.picks(campaign.run)
        assert (first.clip, second.clip) == (first.id, second.id)
        campaign.train()
        (record,) = campaign.get_rounds()
        assert (record.frames, record.metrics["NDS"], record.metrics["ap_0.7"]) == (2, 0.5, 1)


def test_version_1_study_resumes(tmp_path):
    root = copy_stored("version-1-study", tmp_path)
    expected = json.loads((root / "expected.json").read_text("utf-8"))
    with Results(root / "study") as results:
        assert list(results.curve(results.run("bald"))) == expected["curve"]
    study = make_study(expected["tables"] | {"stop": {"rounds": 2}}, root)
    with run_study(study, root / "study", device="cpu", progress=False) as results:
        *stored, new = results.rounds(run := results.run("bald"))
        assert [list(record.models) for record in stored] == expected["models"]
        assert [pick.id for pick in results.picks(run)][:-1] == expected["picks"]
        assert new.frames == 4


def test_newer_campaign_format_is_rejected(root):
    with closing(sqlite3.connect(root / "campaign" / DATABASE_FILENAME)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(ValueError, match="upgrade dal3d"):
        Campaign(root / "campaign")


def test_point_labels_open_whole_and_merge(tmp_path):
    """The campaign has a corrected frame, and a pending one that was sent with pre-labels."""
    root = copy_stored("points-version-1", tmp_path)
    with Campaign(root / "campaign") as campaign:
        (frame,) = campaign.labelled()
        assert frame.point_labels.tolist() == [1] * 4 + [2] * 8 + [0] * 12
        assert frame.point_instances.tolist() == [1] * 4 + [0] * 20
        assert frame.annotation.count_points() == 24
        assert campaign.import_labels(root / "first").earlier == [frame.id]
        assert campaign.import_labels(root / "pending").untouched == ["0.bin"]
        assert campaign.import_labels(root / "pending", accept_untouched=True).labelled == ["0.bin"]
        (path,) = root.glob("first/labels/*")
        path.write_bytes(bytes(4 * 20) + (10).to_bytes(4, "little") * 4)
        assert campaign.import_labels(root / "first").merged == [frame.id]
        merged_labels = campaign.labelled([frame.id])[0].point_labels
        assert merged_labels.tolist() == [1] * 4 + [2] * 8 + [0] * 8 + [1] * 4
