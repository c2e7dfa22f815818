import shutil
from pathlib import Path

import numpy as np
import pytest

from dal3d.data import SensorMismatchError
from dal3d.loop.campaign import AnnotationCost, Campaign
from tests.learners.scenes import write_drive
from tests.loop.campaign.campaign_fixtures import (
    annotate_batch,
    read_files,
    read_manifest,
    start_campaign,
)


def test_existing_labels_train_and_evaluate_first_model(data):
    write_drive(data, "05", 4, labelled=False)
    before = read_files(data)
    with start_campaign(
        "c", data, labels=True, classes=["unlabeled", " Road", "CAR", "building"]
    ) as campaign:
        batch = campaign.next_batch(2)
        status = campaign.status()
        assert campaign.labelled()[0].point_labels.unique().tolist() == [1, 2, 3]
    assert all(row["score"] and row["id"][:2] == "05" for row in read_manifest(batch.folder))
    assert (status.rounds[0].frames, status.test_frames) == (16, 4)
    assert status.costs == {
        "training": AnnotationCost(0, 0),
        "test": AnnotationCost(0, 0),
        "given": AnnotationCost(20, 20),
    }
    assert read_files(data) == before


def test_failed_start_is_retryable(data):
    with pytest.raises(ValueError, match=r"000000\.bin: unknown class 'building'"):
        start_campaign("c", data, labels=True, classes=["ignored", "road", "car"])
    with pytest.raises(ValueError, match="there is no drive '4'"):
        start_campaign("c", data, labels=True, test_drives=["4"])
    assert not read_files("c/labels")
    start_campaign("c", data).close()


def test_add_preserves_existing_ids(campaign, data, truth, run, refused):
    write_drive(data, "07", 2)
    scan_directory = data / "sequences/04/velodyne"
    shutil.copyfile(scan_directory / "000000.bin", scan_directory / "000009.bin")
    assert campaign.add(data / "sequences/07")[0] == ["04/000009", "07/000000", "07/000001"]
    assert campaign.get_held_out()["04/000009"] == "test"
    write_drive(Path("june"), "11", 1).rename("june/sequences/00")
    output = run("campaign", "add", campaign.directory, "june").out
    assert output == "Added 1 frame, from june:00/000000 on.\nImported the labels of 1 frame.\n"
    assert campaign.add("june")[0] == campaign.add()[0] == []
    assert campaign.open_frames().ids[:20] == truth.ids
    assert "move" in refused("campaign", "add", campaign.directory, shutil.copytree(data, "copy"))

    shutil.rmtree("june")
    assert "the data directory is missing" in refused("campaign", "train", campaign.directory)
    run("campaign", "reject", campaign.directory, "--drive=june:00")
    assert len(campaign.open_frames()) == 23


def test_added_drive_is_held_out_only_on_request(data, run, refused):
    with start_campaign("c", data, test_drives=["04"], test_frames=1) as campaign:
        used = campaign.next_batch(5).ids[0][:2]
        write_drive(data, "05", 4)
        write_drive(data, "06", 4)
        assert "no model can have seen" in refused("campaign", "add", "c", "--test-drive", used)
        output = run("campaign", "add", "c", "--test-drive=06", "--test-frames=2").out
        assert "Held out 4 frames" in output
        batch = campaign.next_batch(40)
    assert [name[:2] for name in batch.ids[-batch.tests :]] == ["06", "06"]
    assert [name[:2] for name in batch.ids].count("05") == 4
    assert [name[:2] for name in batch.ids].count("06") == 2


def test_add_rejects_sensor_mismatch(campaign, data, truth, refused):
    write_drive(data, "05", 1)
    bright = truth[0].points.numpy() * np.float32([1, 1, 1, 255])
    bright.tofile(write_drive(data, "06", 1) / "velodyne/000000.bin")
    assert "06/velodyne/000000.bin does not fit" in refused("campaign", "add", campaign.directory)
    with pytest.raises(SensorMismatchError):
        start_campaign("c", data)


def test_add_parent_directory_skips_known_scans(data):
    with start_campaign("c", data / "sequences/00") as campaign:
        assert len(campaign.add(data)[0]) == 16
        assert len(campaign.open_frames()) == 20


def test_move_updates_data_path(campaign, data, truth, run, refused):
    annotate_batch(out := campaign.next_batch(3).folder, "semantic-kitti", truth)
    data.rename("elsewhere")
    assert len(campaign.import_labels(out).labelled) == 3
    assert "campaign move" in refused("campaign", "next", campaign.directory, "--budget=2")
    write_drive(Path("other"), "09", 4).rename("other/sequences/00")
    assert "does not hold the scans" in refused("campaign", "move", campaign.directory, "other")
    run("campaign", "move", campaign.directory, "elsewhere")
    assert campaign.next_batch(2).number == 2
    Path("elsewhere").rename("gone")
    Path("other").rename("elsewhere")
    assert "holds other scans" in refused("campaign", "train", campaign.directory)


def test_campaign_and_data_move_together(data):
    with start_campaign("a/campaign", shutil.move(data, "a/data")) as campaign:
        campaign.next_batch(1)
    with Campaign(Path("a").rename("b") / "campaign") as campaign:
        assert len(campaign.open_frames()) == 20
        assert Path(campaign.get_exported_batches()[0].folder).is_dir()


def test_add_ignores_exported_scans(campaign, data):
    shutil.copytree(campaign.next_batch(2).folder, data / "returned")
    assert campaign.add()[0] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("start c data --tool labelme", "tool must be one of cvat"),
        ("start c data --tool cvat --learner salsanext", "cvat labels boxes"),
        ("start c data --tool cvat --classes Car,car", "must differ by more than case"),
        ("start c data --tool semantic-kitti --classes car,road", "Put 'ignored' before it"),
        ("start c data --tool semantic-kitti --sensor vlp-16", "--sensor"),
        ("start c data --tool cvat --strategy best", "there is no selector 'best'"),
        ("start c data --tool cvat --members 2", "must share its proposals"),
        ("start c data --tool cvat --set frozen=none.safetensors", "no such file"),
        ("start data/c data --tool cvat", "inside the data directory"),
        ("next c --budget 1", "holds no dal3d results"),
        ("next campaign --budget 0", "budget must be an integer, 1 or more"),
        ("import campaign data", "has sent no batch yet"),
        ("reject campaign 00/000000 00/7", "has no frame '00/7'"),
        ("release campaign", "no frames specified"),
        ("export campaign c", "has no labels yet"),
        ("export campaign data/c", "inside the data directory"),
        ("add-class campaign CAR", "must differ by more than case"),
        ("add campaign --test-drive 04", "is held out already"),
        ("add campaign --test-drive 4", "there is no drive '4'"),
        ("set campaign", "no change specified"),
        ("set campaign --set step=3", "did you mean 'steps'"),
        ("set campaign --set label_names=1", "add-class"),
    ],
)
def test_invalid_command_changes_no_state(campaign, arguments, message, refused):
    assert message in refused("campaign", *arguments.split())
    assert not Path("c").exists()
    assert campaign.get_history() == {}
    with Campaign(campaign.directory) as reopened:
        assert reopened.config == campaign.config
