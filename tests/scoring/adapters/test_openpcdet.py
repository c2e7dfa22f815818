import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset

import dal3d
from dal3d.data import open_dataset
from dal3d.scoring import Prediction
from dal3d.scoring.adapters import predict_labels
from tests.scoring.adapters import references, stand_ins
from tests.scoring.adapters.stand_ins import (
    CLASS_NAMES,
    AnchorHeadTemplate,
    CenterHead,
    DatasetTemplate,
    Detector3DTemplate,
    VoxelRCNNHead,
)

NuScenesDataset = stand_ins.derive_class("NuScenesDataset", DatasetTemplate)
GRIDS = torch.stack([stand_ins.make_grid(index) for index in range(3)])


def make_loader(dataset=None):
    dataset = NuScenesDataset() if dataset is None else dataset
    return DataLoader(dataset, batch_size=2, collate_fn=DatasetTemplate.collate_batch)


@torch.no_grad()
def run_dense_head(model, p=0.0):
    features = model.eval().backbone_2d.blocks(GRIDS)
    return model.dense_head({"spatial_features_2d": F.dropout2d(features, p)})


def get_probabilities(output):
    logits = [maps["hm"] for maps in output["maps"]] if "maps" in output else None
    logits = logits or output["batch_cls_preds"]
    logits = logits if isinstance(logits, list) else [logits]
    return torch.cat([part.flatten(1) for part in logits], 1).sigmoid()


@pytest.mark.parametrize(
    "make_head",
    [AnchorHeadTemplate, lambda: AnchorHeadTemplate([[3], [1, 2]]), CenterHead],
    ids=["anchors", "multi-head anchors", "heatmaps"],
)
def test_one_stage_detector_matches_plain_loop(make_head):
    model = Detector3DTemplate(make_head())
    scores = dal3d.score_pool(model, make_loader(), passes=64)
    expected = references.compute_bald(lambda: get_probabilities(run_dense_head(model, 0.2)), 200)
    references.assert_matches_loop("stand-in", scores.values, expected, 0.15)
    assert list(scores.class_names) == CLASS_NAMES
    assert scores.box_histogram.shape == (3, 3)
    assert scores.plan.endswith("OpenPCDet, dropout 0.2 added after backbone_2d")
    torch.testing.assert_close(scores.embedding, model.backbone_2d.blocks(GRIDS).mean((2, 3)))


def test_box_count_applies_nms_threshold_of_config():
    model = Detector3DTemplate(AnchorHeadTemplate())
    scores = dal3d.score_pool(model, make_loader(), "entropy", passes=1, min_confidence=0.58)
    confidence = run_dense_head(model)["batch_cls_preds"].sigmoid().view(3, -1, 6).amax(2)
    assert scores.box_count.tolist() == (confidence >= 0.58).sum(1).tolist()  # One box per cell.
    assert scores.box_count.min() > 0
    assert scores.settings["nms_iou"] == 0.01
    assert scores.plan.endswith("OpenPCDet")


def test_heatmap_cell_decodes_to_box_and_class():
    model = Detector3DTemplate(CenterHead())
    prediction = references.predict_cells(model, {"voxels": GRIDS, "batch_size": 3})
    maps = {name: value[2, :, 4, 1] for name, value in run_dense_head(model)["maps"][0].items()}
    center = (maps["center"] + torch.tensor([1, 4])) * 4 + torch.tensor(stand_ins.ORIGIN)
    yaw = torch.atan2(maps["rot"][1:], maps["rot"][:1])
    expected = torch.cat([center, maps["center_z"], maps["dim"].exp(), yaw])
    torch.testing.assert_close(prediction.boxes[2, 4 * 6 + 1], expected)
    expected = F.pad(maps["hm"].sigmoid(), (2, 0))
    torch.testing.assert_close(prediction.logits[2, 4 * 6 + 1].sigmoid(), expected)


@pytest.mark.parametrize("p", [0.3, 0.0])
def test_two_stage_detector_takes_classes_from_roi_labels(p):
    model = Detector3DTemplate(AnchorHeadTemplate(), VoxelRCNNHead(p))
    scores = dal3d.score_pool(model, make_loader())
    labels = model.roi_head(run_dense_head(model))["roi_labels"][:, :5] - 1
    assert scores.histogram.tolist() == F.one_hot(labels, 3).sum(1).tolist()
    assert scores.box_histogram.shape == (3, 3)
    assert ("added after roi_head.shared_fc_layer" in scores.plan) == (p == 0)
    assert scores.values.min() > 0


def test_named_classification_layer_gives_classes_and_boxes():
    model = Detector3DTemplate(AnchorHeadTemplate())
    options = {"kind": "sigmoid", "outputs": "dense_head.conv_cls", "dropout": {"backbone_2d": 0.2}}
    scores = dal3d.score_pool(model, make_loader(), **options)
    expected = dal3d.score_pool(model, make_loader())
    assert scores.values.equal(expected.values)
    assert scores.box_histogram.equal(expected.box_histogram)


def test_unknown_head_error_shows_working_read():
    model = Detector3DTemplate(nn.Sequential(AnchorHeadTemplate()))
    with pytest.raises(ValueError, match="does not know the head Sequential") as error:
        dal3d.score_pool(model, make_loader())
    code = [line[4:] for line in str(error.value).splitlines() if line.startswith("    ")]
    names = {"dal3d": dal3d, "Prediction": Prediction, "model": model, "loader": make_loader()}
    code[-1] = f"scores = {code[-1][:-1]}, dropout={{'backbone_2d': 0.2}})"
    exec("\n".join(code), names)
    assert names["scores"].box_histogram.shape == (3, 3)
    assert names["scores"].ids[0] == stand_ins.make_scan_name(0)


def test_nuscenes_subset_gives_ids_and_metadata():
    pool = Subset(NuScenesDataset(), [2, 0])
    scores = dal3d.score_pool(Detector3DTemplate(AnchorHeadTemplate()), pool)
    assert scores.ids == [stand_ins.make_scan_name(2), stand_ins.make_scan_name(0)]
    assert scores.drives == [stand_ins.LOG] * 2
    assert scores.times.tolist() == [102, 100]
    np.testing.assert_allclose(scores.poses[:, :2, 3], [[20, 1], [0, 1]], atol=1e-9)


def test_waymo_dataset_gives_ids_and_metadata():
    dataset = stand_ins.derive_class("WaymoDataset", DatasetTemplate)(1)
    dataset.infos[0] = {
        "frame_id": "segment-1_000",
        "point_cloud": {"lidar_sequence": "segment-1"},
        "metadata": {"timestamp_micros": 2_500_000},
        "pose": stand_ins.make_translation(7),
    }
    scores = dal3d.score_pool(Detector3DTemplate(AnchorHeadTemplate()), dataset)
    assert (scores.ids, scores.drives) == (["segment-1_000"], ["segment-1"])
    assert (scores.times.tolist(), scores.poses[0, 0, 3]) == ([2.5], 7)


def test_kitti_dataset_gives_drives_and_times_from_mapping(sample_data):
    frames = open_dataset(sample_data / "kitti-object")[20:23]
    dataset = DatasetTemplate()
    dataset.kitti_infos = [{"point_cloud": {"lidar_idx": name}} for name in frames.ids]
    dataset.root_split_path = sample_data / "kitti-object/training"
    scores = dal3d.score_pool(Detector3DTemplate(AnchorHeadTemplate()), make_loader(dataset))
    assert (scores.ids, scores.drives) == (frames.ids, frames.drives)
    assert scores.times.tolist() == [frame.time for frame in frames]


def test_unknown_dataset_takes_ids_from_batches():
    model, loader = Detector3DTemplate(AnchorHeadTemplate()), make_loader(DatasetTemplate())
    scores = dal3d.score_pool(model, loader)
    assert scores.ids == list(map(stand_ins.make_scan_name, range(3)))
    assert scores.drives is None
    assert list(predict_labels(model, loader)) == scores.ids


def test_training_dataset_is_refused():
    with pytest.raises(ValueError, match="build it with training=False"):
        dal3d.score_pool(Detector3DTemplate(CenterHead()), NuScenesDataset(training=True))


def test_predict_labels_returns_final_detections():
    model = Detector3DTemplate(AnchorHeadTemplate())
    labels = predict_labels(model, make_loader())
    assert model.training
    expected = model.eval()({"voxels": GRIDS, "batch_size": 3})[0][2]
    boxes = labels[stand_ins.make_scan_name(2)]
    torch.testing.assert_close(boxes.values, expected["pred_boxes"])
    assert boxes.names == tuple(CLASS_NAMES[label - 1] for label in expected["pred_labels"])
    assert len(boxes) > 0
