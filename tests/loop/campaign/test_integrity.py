"""Labels stay with their scans, test frames stay out of training, and models can be rebuilt."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dal3d.data import open_dataset
from dal3d.data.kitti_text import write_lines
from dal3d.data.labelling.tools.cuboids import encode_pcd
from dal3d.loop import Store
from dal3d.loop.campaign import Campaign
from dal3d.loop.splits import hold_out_drives
from tests.data.data_fixtures import make_scan, write_file
from tests.learners.scenes import make_tiny_learner, write_drive
from tests.loop.campaign.box_campaign import (
    CAR,
    label_batch,
    start_outside,
    write_scans,
    write_three_drives,
)
from tests.loop.campaign.campaign_fixtures import annotate_batch, read_manifest, start_campaign


def get_pool_ids(campaign):
    return [i for i, state in campaign.store.get_states(campaign.run).items() if state == "pool"]


def test_export_refuses_renumbered_scans():
    write_three_drives(4)
    with start_outside() as campaign:
        label_batch(campaign, campaign.next_batch(12))
        write_scans("scans/day1", range(4), first_seed=99)
        with pytest.raises(
            ValueError, match=r"day1/000000\.bin: is not the scan that was labelled"
        ):
            campaign.export("set")
        write_scans("scans/day1", range(4), first_seed=100)
        assert campaign.export("set") == {"train": 8, "test": 2}


def test_training_refuses_changed_scan_of_given_labels(data):
    with start_campaign("c", data, labels=True, test_frames=0) as campaign:
        path = campaign.training_set()[3].path
        path.write_bytes(path.read_bytes()[:-4] + b"\0" * 4)
        with pytest.raises(ValueError, match="is not the scan that was labelled"):
            campaign.train()


def test_labels_belong_to_the_scan_of_their_own_batch():
    write_scans("scans/day0", [0])
    with start_outside(test_drives=(), test_frames=0) as campaign:
        write_scans("scans/day0", range(3))
        campaign.add()
        first = campaign.next_batch(frames=["day0/000001.bin"])
        campaign.release(first.ids)
        write_scans("scans/day0", [1], first_seed=50)
        campaign.next_batch(frames=first.ids)
        label_batch(campaign, first)
        with pytest.raises(ValueError, match="is not the scan that was labelled"):
            campaign.export("set")


def test_linked_test_drive_is_not_in_pool():
    write_three_drives(4)
    Path("scans/latest").symlink_to("day2")
    with start_outside() as campaign:
        assert {i.partition("/")[0] for i in get_pool_ids(campaign)} == {"day0", "day1"}
        assert campaign.status().held_drives == ["day2"]


@pytest.mark.parametrize("suffix", [".npy", ".pcd"])
def test_converted_copy_of_test_frame_is_not_in_pool(suffix):
    write_three_drives(4)
    points = make_scan(seed=201)[::-1].round(2) * [1, 1, 1, 255]  # That of day2/000001.bin.
    points = np.vstack([points, np.zeros((3, 4))]).astype("<f4")
    for drive, scan in ("copy", points), ("other", points * 1.01):
        path = write_file(Path(f"scans/{drive}/0{suffix}"), encode_pcd(scan))
        if suffix == ".npy":
            np.save(path, scan)
    with start_outside() as campaign:
        assert {i.partition("/")[0] for i in get_pool_ids(campaign)} == {"day0", "day1", "other"}


def test_added_copy_excludes_only_its_neighbours():
    write_three_drives(4)
    with start_outside() as campaign:
        write_scans("delivery", range(1, 60), first_seed=500)
        shutil.copy("scans/day2/000002.bin", "delivery/000000.bin")
        campaign.add("delivery")
        assert get_pool_ids(campaign)[8:] == [f"delivery:{i:06}.bin" for i in range(51, 60)]


def test_copy_of_training_drive_cannot_become_test_drive():
    write_three_drives(4)
    with start_outside() as campaign:
        campaign.next_batch(frames=["day0/000001.bin"])
        shutil.copytree("scans/day0", "scans/day3")
        with pytest.raises(ValueError, match="has the same scans as 'day0'"):
            campaign.add(test_drives=["day3"])


def test_empty_scans_are_not_copies():
    write_three_drives(4)
    for drive in "day0", "day2":
        Path("scans", drive, "000003.bin").write_bytes(bytes(160))
    with start_outside() as campaign:
        assert len(get_pool_ids(campaign)) == 8


@pytest.mark.parametrize(
    ("initial", "added", "expected"),
    [(range(0, 60, 2), range(1, 60, 2), ()), (range(30), range(30, 90), range(80, 90))],
    ids=["interleaved", "appended"],
)
def test_scans_added_near_test_frames_are_not_in_pool(initial, added, expected):
    write_scans("scans/day1", initial)
    with start_outside(test_drives=()) as campaign:
        before = get_pool_ids(campaign)
        write_scans("scans/day1", added)
        campaign.add()
        assert get_pool_ids(campaign) == before + [f"day1/{i:06}.bin" for i in expected]


@pytest.mark.parametrize("unlabelled_drive", ["first", "second"])
def test_hold_out_leaves_unlabelled_frames_in_pool(unlabelled_drive):
    drives = {str(i): "first" if i < 24 else unlabelled_drive for i in range(29)}
    held_out = hold_out_drives(drives, set(list(drives)[:24]), (), 100, 0)
    assert "test" in held_out.values()
    assert all(int(frame_id) < 24 for frame_id in held_out)


def test_deleted_checkpoints_are_rebuilt(campaign, truth):
    for _ in range(2):
        annotate_batch(directory := campaign.next_batch(5).folder, "semantic-kitti", truth)
        campaign.import_labels(directory)
    reference = shutil.copytree(campaign.directory, "reference")
    shutil.rmtree(campaign.directory / "models")
    campaign.train()
    with Campaign(reference) as expected:
        expected.train()
        assert campaign.get_rounds() == expected.get_rounds()
    assert all(record.metrics for record in campaign.get_rounds())

    shutil.rmtree(campaign.directory / "models")
    campaign.change(steps=3)
    assert all(row["score"] for row in read_manifest(campaign.next_batch(2).folder))
    assert [bool(record.metrics) for record in campaign.get_rounds()] == [True] * 3


def test_next_batch_evaluates_bounded_number_of_models(monkeypatch):
    for drive in range(2):
        write_drive(Path("data"), f"{drive:02}", 24)
    monkeypatch.setattr("dal3d.loop.campaign.campaign.MAX_EVALUATED_MODELS", 2)
    truth, model_counts, loaded_keys = open_dataset("data"), [], set()
    load_models = Store.models
    monkeypatch.setattr(
        Store,
        "models",
        lambda store, keys, *a: loaded_keys.update(keys) or load_models(store, keys, *a),
    )
    options = {
        "learner": make_tiny_learner("patch_mlp"),
        "strategy": "random",
        "test_drives": ["01"],
    }
    with start_campaign("c", "data", **options) as campaign:
        for _ in range(7):
            loaded_keys.clear()
            annotate_batch(directory := campaign.next_batch(3).folder, "semantic-kitti", truth)
            model_counts.append(len(loaded_keys))
            campaign.import_labels(directory, accept_untouched=True)
        status = campaign.status()
        assert max(model_counts) == 3
        assert all(record.metrics for record in status.rounds)
        assert (status.test_frames, status.deferred_test_frames) == (3, 3)
        campaign.train()
        assert (campaign.status().test_frames, campaign.status().deferred_test_frames) == (7, 0)


def test_curve_runs_each_model_once_per_test_frame(campaign, truth, monkeypatch):
    learner_type, calls = type(campaign.config.to_loop_config().learner), []
    iterate = learner_type.iter_statistics
    monkeypatch.setattr(
        learner_type, "iter_statistics", lambda *args: calls.extend(args[-1]) or iterate(*args)
    )
    for _ in range(3):
        annotate_batch(directory := campaign.next_batch(4).folder, "semantic-kitti", truth)
        campaign.import_labels(directory)
    campaign.train()
    assert len(calls) == 3 * 3
    first = campaign.get_rounds()[0]
    (model,) = campaign.store.models(first.models)
    expected = model.evaluate(campaign.labelled(campaign.get_test_versions()))
    assert first.metrics["accuracy"] == expected["accuracy"]


@pytest.mark.parametrize("is_version_1", [False, True])
def test_ids_survive_recognition_of_a_layout(is_version_1, truth):
    for index in range(3):
        path = Path("scans/points", f"{index}.npy")
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, truth[index].points.numpy())
    with start_outside(test_drives=(), test_frames=0) as campaign:
        ids = list(campaign.get_states())
        write_lines(Path("scans/labels/0.txt"), [f"{' '.join(map(str, CAR))} Car"])
        assert open_dataset("scans").ids != ids
        if is_version_1:  # It ignored these label files, so they must not replace any labels.
            (source,) = campaign.store.get_note("sources")
            del source["path_id_labels"]
            campaign.store.set_note("sources", [source])
        new_ids, summary = campaign.add()
        assert (new_ids, summary.labelled) == ([], [] if is_version_1 else ids[:1])
        assert campaign.open_frames().ids == ids


def test_scans_survive_a_layout_that_omits_them():
    for seed, name in enumerate(["lidar/0.pcd", "aux_lidar/front/0.pcd"]):
        write_file(Path("scans", name), encode_pcd(make_scan(seed=seed)))
    with start_outside(test_drives=(), test_frames=0) as campaign:
        write_file(Path("scans/label/0.json"), b"[]")
        assert (len(open_dataset("scans")), len(campaign.open_frames())) == (1, 2)


def test_campaign_on_recording_exports_its_scans(sample_data):
    bag = next((sample_data / "recordings/husky").rglob("*.bag"), sample_data / "recordings/husky")
    topic = open_dataset(bag)[0].scan_ref.topic.name
    with Campaign.start("c", bag, "kitti", "none", topic=topic, clip_frames=3) as campaign:
        label_batch(campaign, batch := campaign.next_batch(4))
        assert campaign.export("set") == {"train": 3, "test": 1}
        assert campaign.labelled(batch.ids)[0].boxes.values[0].tolist() == pytest.approx(
            CAR, abs=1e-3
        )
        shutil.copytree(sample_data / "recordings/husky", "delivery")
        shutil.copytree(sample_data / "recordings/livox", "livox")
        assert len(campaign.add("livox")[0]) == 15
        with pytest.raises(ValueError, match="holds the same scans"):
            campaign.add("delivery")


def test_recording_of_extracted_test_drive_is_not_in_pool(sample_data):
    recording = sample_data / "recordings/livox"
    write_three_drives(4)
    np.save("scans/day2/extracted.npy", open_dataset(recording)[3].points.numpy())
    with start_outside() as campaign:
        assert len(campaign.add(recording)[0]) == 15
        assert len(get_pool_ids(campaign)) == 8
