"""Reports of studies and campaigns with trained models."""

import re
import shutil
from collections import Counter

import numpy as np
import pytest
from matplotlib.figure import Figure

from dal3d import learners
from dal3d.data import open_dataset, simulate
from dal3d.loop import Results, Store, Strategy, make_study, run_study
from dal3d.report import label_statistics, read_report, write_report
from dal3d.report.plots.scans import compute_bev_corners
from tests.learners.centroid import Centroid
from tests.learners.objects import write_images, write_objects
from tests.learners.scenes import TINY, make_tiny_learner, write_drive
from tests.loop.campaign.campaign_fixtures import annotate_batch, start_campaign
from tests.loop.study_fixtures import LEARNER
from tests.report.report_fixtures import BETTER, write_study

SEGMENTER = {"name": "salsanext", "channels": 2, "augmentations": ["pixel_dropout"], **TINY}
FRUSTUM = {"name": "frustum", "channels": 1, "hidden": 8, "batch_size": 8, "steps": 3}
BOX_SECTIONS = {"Objects queried"}


def run_test_study(directory, data, learner, **overrides):
    settings = {
        "seeds": 1,
        "data": {"folder": str(data)},
        "split": {"by": "random", "test": 4},
        "learner": learner,
        "start": {"size": 6},
        "query": {"size": 3},
        "stop": {"rounds": 1},
        "measure": {"full": False},
        "strategies": {"random": {}, "top_k": {"passes": 3}},
    }
    run_study(make_study(settings | overrides), directory, progress=False, device="cpu").close()
    return directory


def draw_chart(chart):
    return chart.plot(ax=Figure().add_subplot())


def draw_first_card(report):
    card = report.sections["Gallery"].cards[0]
    return {chart.title: draw_chart(chart) for chart in card.images}


def get_legend_labels(chart):
    return [text.get_text() for text in draw_chart(chart).get_legend().texts]


def get_top_score(report):
    return report.sections["Picks"].downloads[0].rows[0][4]


def write_drives(root):
    for drive in range(4):
        directory = write_drive(root, f"{drive:02}", 5)
        (directory / "calib.txt").write_text("Tr: 1 0 0 0 0 1 0 0 0 0 1 0\n")
        (directory / "poses.txt").write_text(
            "".join(f"1 0 0 {x} 0 1 0 0 0 0 1 0\n" for x in range(5))
        )
    return root


def test_segmenter_report_with_present_moved_and_changed_scans(tmp_path):
    data = write_drives(tmp_path / "data")
    directory = run_test_study(tmp_path / "study", data, SEGMENTER)
    report = read_report(directory)
    assert report.left_out.keys() == BOX_SECTIONS
    assert get_legend_labels(report.charts["tsne"]) == ["pool", "picked", "labelled", "augmented"]
    axes = draw_first_card(report)
    assert list(axes) == ["range", "prediction", "uncertainty"]
    cell_scores = axes["uncertainty"].images[0].get_array()
    assert cell_scores.sum() == pytest.approx(get_top_score(report), 1e-3)
    _, _, name, drive, *_ = report.sections["Picks"].downloads[0].rows[0]
    markers = draw_chart(report.charts[f"drive-{drive}"]).lines[1].get_xydata()
    assert int(name[-1]) in np.hypot(*markers.T)  # Frame n is n metres from the start.

    data.rename(tmp_path / "moved")
    without_scans = read_report(directory)
    expected_sections = [
        "Learning curves",
        "Labels saved",
        "Picks",
        "Drives",
        "t-SNE",
        "Classes learnt",
    ]
    assert list(without_scans.sections) == expected_sections
    assert "--data" in without_scans.left_out["Gallery"]
    assert str(tmp_path) not in without_scans.left_out["Gallery"]
    assert read_report(directory, data=tmp_path / "moved", pictures=1).left_out == report.left_out
    scan_directory = (
        shutil.copytree(tmp_path / "moved", tmp_path / "other") / "sequences/00/velodyne"
    )
    (np.fromfile(scan_directory / "000000.bin", np.float32) / 2).tofile(
        scan_directory / "000000.bin"
    )
    with pytest.raises(OSError, match="differ from those"):
        read_report(directory, data=tmp_path / "other")


def test_frustum_report_shows_frustums_and_class_counts(tmp_path, monkeypatch):
    data = write_objects(tmp_path / "data", 24)
    directory = run_test_study(tmp_path / "study", data, FRUSTUM)
    report = read_report(directory, pictures=1)
    assert {"distance", "orientation", "occlusion", "class-queries"} <= report.charts.keys()
    with Results(directory) as results:
        picked = [open_dataset(data)[pick.id] for pick in results.picks(results.run("top_k"))]
    groups = {"Car": "small_vehicle", "Pedestrian": "human", "Truck": "truck"}
    expected = Counter(groups[name] for frame in picked for name in frame.boxes.names)
    counts, classes = report.charts["class-counts"].plot.args
    assert Counter(dict(zip(classes, counts["top_k"], strict=True))) == expected

    (frustums,) = draw_first_card(report)["uncertainty"].collections
    x, y = picked[6].boxes.values[:, :2].numpy().T
    far_ends = np.array([path.vertices[2:4].mean(0) for path in frustums.get_paths()])
    assert np.sort(far_ends[:, 1] / far_ends[:, 0]) == pytest.approx(np.sort(y / x), abs=0.06)

    monkeypatch.setitem(label_statistics.MAX_FRAMES, "objects", 12)
    assert "Estimated from" in read_report(directory, pictures=0).sections["Classes queried"].text


def test_detector_report_on_simulated_data(tmp_path):
    simulate(tmp_path / "data", 2, 7, stride=20, width=128, layout="kitti-object")
    learner = {"name": "bev_detector", "steps": 1, "batch_size": 2, "channels": [2, 2, 2]}
    learner |= {"hidden": 8, "proposals": 6, "resolution": 1.0, "min_confidence": 0.0}
    strategies = {"top_k": {"passes": 2, "score": "entropy", "min_confidence": 0.0}}
    directory = run_test_study(
        tmp_path / "study", tmp_path / "data", learner, strategies=strategies
    )
    report = read_report(directory, pictures=1)
    assert "simulated data" in report.tags
    assert "simulated" in report.answer.text
    assert "augmented" in get_legend_labels(report.charts["tsne"])
    axes = draw_first_card(report)
    with Results(directory) as results:
        run = results.run("top_k")
        (model,) = results.models(results.rounds(run)[0].models, "cpu")
        boxes = model.predict(results.open_frames()[results.picks(run, 1)[0].id]).values
    outlines = [path.vertices[:4] for path in axes["prediction"].collections[0].get_paths()]
    assert np.allclose(outlines, compute_bev_corners(boxes))
    assert len(axes["uncertainty"].collections[0].get_paths()) >= len(boxes) > 0

    with_poses = simulate(
        tmp_path / "with_poses", 2, 7, stride=20, width=16
    )  # This layout has poses.
    route, _ = report.charts["drive-01"].plot.args
    assert np.allclose(route[:7], [frame.pose[:2, 3].tolist() for frame in with_poses[7:]])


def test_timeline_orders_frames_by_timestamp(tmp_path):
    data = write_drive(tmp_path / "data", "00", 60)
    np.savetxt(data / "times.txt", np.arange(60)[::-1])
    frames = open_dataset(tmp_path / "data")
    directory = write_study(tmp_path / "study", {"bald": [BETTER[:2]]}, ids=frames.ids)
    assert "ordered by frame name" in read_report(directory).charts["timeline"].caption
    with Store(directory) as store:
        store.set_note("source", {"folder": str(tmp_path / "data")})
    _, groups = read_report(directory, pictures=0).charts["timeline"].plot.args
    assert groups["last batch"] == {"00": list(range(40, 50))}


def test_image_classifier_report(tmp_path):
    split = {"by": "published", "test": "test"}
    directory = run_test_study(
        tmp_path / "study", write_images(tmp_path / "data", 18), LEARNER, split=split
    )
    page = write_report(directory, pictures=2).read_text("utf-8")
    assert page.count("data:image/png") == 2
    assert "Labelled samples by class" in page


class EvaluatedCentroid(Centroid):
    def evaluate(self, network, frames):
        return {"loss": 0.5}


def test_custom_learner_report_with_and_without_plugin(tmp_path, monkeypatch):
    monkeypatch.setitem(learners.LEARNERS, "custom", EvaluatedCentroid)
    learner = {"name": "custom", "steps": 2, "batch_size": 2}
    directory = run_test_study(tmp_path / "study", write_drives(tmp_path / "data"), learner)
    report = read_report(directory, pictures=1)
    assert list(draw_first_card(report)) == ["bird's-eye view"]
    assert get_legend_labels(report.charts["tsne"]) == ["pool", "picked", "labelled"]
    assert report.left_out["Classes learnt"] == "the learner has no per-class metric"
    monkeypatch.delitem(learners.LEARNERS, "custom")
    without_plugin = read_report(directory, pictures=1)
    assert without_plugin.sections.keys() == report.sections.keys()
    assert "--plugin" in without_plugin.left_out["Predictions and uncertainty in the gallery"]


def test_campaign_report_follows_each_batch(tmp_path):
    data, directory = write_drives(tmp_path / "data"), tmp_path / "campaign"
    with start_campaign(directory, data, test_drives=["03"]) as campaign:
        assert "request the next batch" in read_report(directory).answer.headline
        first = campaign.next_batch(8)
        report = read_report(directory, pictures=1)
        assert report.answer.headline == f"Label 8 frames next, starting with {first.ids[0]}"
        assert list(draw_first_card(report)) == ["bird's-eye view"]
        annotate_batch(first.folder, "semantic-kitti", open_dataset(data), slice(1, None))
        campaign.import_labels(first.folder)
        scoring = {"passes": 2, "aggregate": "max", "dropout": {"backbone": 0.5}}
        campaign.change(Strategy(scoring=scoring))
        second = campaign.next_batch(3)
        campaign.change(Strategy(scoring=scoring | {"aggregate": "mean"}))

        report = read_report(directory, pictures=2)
        assert next(iter(report.sections)) == "Picks"
        rows = report.sections["Picks"].downloads[0].rows
        picks = second.ids[: len(second.ids) - second.tests]
        assert [(row[0], row[2]) for row in rows] == [(1, first.ids[0]), *((2, i) for i in picks)]
        assert [len(card.images) for card in report.sections["Gallery"].cards] == [1, 3]
        assert re.search(r"for class [a-z]", rows[-1][-1])
        assert "no random" in report.left_out["Labels saved"]
        assert "cannot measure" in report.answer.text
        assert {"curve-frames", "class-counts", "class-metric", "tsne"} <= report.charts.keys()

        # Labelled frames are omitted unless their embedding layer is the pool's.
        campaign.change(Strategy(scoring=scoring | {"embedding": "backbone"}))
        assert get_legend_labels(read_report(directory, pictures=0).charts["tsne"]) == [
            "pool",
            "picked",
        ]

        # Picks by an external model must not show the campaign's predictions.
        campaign.release([first.ids[0], *second.ids])
        external_model = learners.train(
            make_tiny_learner(), open_dataset(data), seed=5, progress=False
        )
        campaign.next_batch(2, models=[external_model])
        report = read_report(directory, pictures=1)
        assert (
            "cannot be reproduced" in report.left_out["Predictions and uncertainty in the gallery"]
        )
    with pytest.raises(ValueError, match="campaign move"):
        read_report(directory, data=data)
    shutil.rmtree(data)
    assert "campaign move" in read_report(directory).left_out["Gallery"]
