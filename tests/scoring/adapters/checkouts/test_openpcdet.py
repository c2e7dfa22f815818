import contextlib
import logging
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import dal3d
from dal3d.data import open_dataset
from dal3d.scoring.adapters import predict_labels
from tests.scoring.adapters import references
from tests.scoring.adapters.checkouts.stubs import OPENPCDET_STUBS, enter_checkout

POINTPILLARS = "kitti_models/pointpillar.yaml"
SECOND = "kitti_models/second.yaml"
MULTI_HEAD_SECOND = "kitti_models/second_multihead.yaml"
CENTERPOINT = "nuscenes_models/cbgs_voxel01_res3d_centerpoint.yaml"
VOXEL_RCNN = "kitti_models/voxel_rcnn_car.yaml"
# Smaller than the configs' ranges, to save time.
KITTI_RANGE = [0, -6.4, -3, 12.8, 6.4, 1]
NUSCENES_RANGE = [-12.8, -6.4, -5, 12.8, 6.4, 3]


@pytest.fixture(scope="module")
def checkout():
    with enter_checkout("DAL3D_OPENPCDET", OPENPCDET_STUBS) as root:
        yield root


def load_config(checkout, name):
    from easydict import EasyDict
    from pcdet.config import cfg_from_yaml_file

    with contextlib.chdir(checkout / "tools"):
        return cfg_from_yaml_file(f"cfgs/{name}", EasyDict())


def build_loader(config, sample_data, directory, kitti_ids=None, training=False):
    from pcdet.datasets import build_dataloader

    options = config.DATA_CONFIG
    if options.DATASET == "KittiDataset":
        for name in ("training", "mapping"):
            (directory / name).symlink_to(sample_data / "kitti-object" / name)
        image = {"image_shape": np.array([375, 1242])}
        ids = kitti_ids or references.list_kitti_ids(sample_data)[:2]
        infos = [{"point_cloud": {"lidar_idx": name}, "image": image} for name in ids]
    else:
        options.VERSION, options.MAX_SWEEPS = "", 1
        infos = [references.make_nuscenes_info(sample_data)[0]]
    for step in options.DATA_PROCESSOR:  # The plain loop must see the same voxels.
        if step.NAME == "shuffle_points":
            step.SHUFFLE_ENABLED["test"] = False
    options.DATA_AUGMENTOR.AUG_CONFIG_LIST = []
    (directory / options.INFO_PATH["test"][0]).write_bytes(pickle.dumps(infos))
    return build_dataloader(
        options,
        config.CLASS_NAMES,
        batch_size=2,
        dist=False,
        root_path=directory,
        workers=0,
        logger=logging.getLogger(__name__),
        training=training,
    )[1]


def iterate_batches(loader):
    from pcdet.models import load_data_to_gpu

    for batch in loader:
        load_data_to_gpu(batch)
        yield batch


def build_model(config, loader):
    from pcdet.models import build_network

    torch.manual_seed(0)
    return build_network(config.MODEL, len(config.CLASS_NAMES), loader.dataset).eval()


def build_random_detector(checkout, name, sample_data, directory):
    """Return the model, loader and only batch of the config `name`, with random weights."""
    config = load_config(checkout, name)
    is_kitti = name.startswith("kitti")
    config.DATA_CONFIG.POINT_CLOUD_RANGE = KITTI_RANGE if is_kitti else NUSCENES_RANGE
    if name == VOXEL_RCNN:  # The config detects only cars; take SECOND's three classes.
        second = load_config(checkout, SECOND)
        config.CLASS_NAMES, config.MODEL.DENSE_HEAD = second.CLASS_NAMES, second.MODEL.DENSE_HEAD
        config.MODEL.ROI_HEAD.NMS_CONFIG.TEST.update(NMS_PRE_MAXSIZE=24, NMS_POST_MAXSIZE=32)
    loader = build_loader(config, sample_data, directory)
    model, (batch,) = build_model(config, loader), iterate_batches(loader)
    references.calibrate_batch_norms(model, lambda: run_modules(model.module_list, batch))
    return model, loader, batch


@torch.no_grad()
def run_modules(modules, batch):
    batch = dict(batch)
    for module in modules:
        batch = module(batch)
    return batch


@torch.no_grad()
def predict_probabilities(head, features):
    """Return the probabilities [B, cells * classes] of `head` for the batch dict `features`."""
    if hasattr(head, "heads_list"):
        shared = head.shared_conv(features["spatial_features_2d"])
        logits = [task.hm(shared) for task in head.heads_list]
    else:
        logits = head(dict(features))["batch_cls_preds"]
    logits = logits if isinstance(logits, list) else [logits]
    return torch.cat([part.flatten(1) for part in logits], 1).sigmoid()


@pytest.mark.parametrize("name", [POINTPILLARS, SECOND, MULTI_HEAD_SECOND, CENTERPOINT])
def test_one_stage_detector_matches_plain_loop(checkout, sample_data, tmp_path, name):
    model, loader, batch = build_random_detector(checkout, name, sample_data, tmp_path)
    scores = dal3d.score_pool(model, loader)
    print(scores.plan)
    assert scores.ids == batch["frame_id"].tolist()
    assert list(scores.class_names) == model.class_names
    assert scores.box_histogram.shape == (len(scores), len(model.class_names))
    assert scores.embedding.shape == (len(scores), model.backbone_2d.num_bev_features)
    assert "OpenPCDet, dropout 0.2 added after backbone_2d" in scores.plan

    features = run_modules(model.module_list[:-1], batch)

    def sample_probabilities():
        dropped = F.dropout2d(features["spatial_features_2d"], 0.2)
        return predict_probabilities(model.dense_head, features | {"spatial_features_2d": dropped})

    expected = references.compute_bald(sample_probabilities, 40)
    references.assert_matches_loop(name, scores.values, expected, 0.2)
    if hasattr(model.dense_head, "conv_cls"):
        options = {"outputs": "dense_head.conv_cls", "dropout": {"backbone_2d": 0.2}}
        named = dal3d.score_pool(model, loader, kind="sigmoid", **options)
        assert named.box_histogram.equal(scores.box_histogram)
    entropy = dal3d.score_pool(model, loader, "entropy", passes=1).values
    probabilities = predict_probabilities(model.dense_head, features).double()
    references.assert_matches_loop(
        f"{name} entropy", entropy, references.compute_sigmoid_entropy(probabilities), 1e-4
    )


def test_centerpoint_boxes_and_metadata_match_openpcdet(checkout, sample_data, tmp_path):
    model, loader, batch = build_random_detector(checkout, CENTERPOINT, sample_data, tmp_path)
    with torch.no_grad():
        (detections,), _ = model(dict(batch))
    references.assert_has_detections(
        references.predict_cells(model, batch),
        detections["pred_boxes"][:, :7],
        detections["pred_scores"],
        detections["pred_labels"] - 1,
    )
    scores = dal3d.score_pool(model, loader, "entropy", passes=1)
    info, pose = references.make_nuscenes_info(sample_data)
    assert scores.drives == [references.NUSCENES_LOG]
    assert scores.times.tolist() == [info["timestamp"]]
    np.testing.assert_allclose(scores.poses[0], pose, atol=1e-9)


def test_voxel_rcnn_matches_plain_loop(checkout, sample_data, tmp_path):
    model, loader, batch = build_random_detector(checkout, VOXEL_RCNN, sample_data, tmp_path)
    head = model.roi_head
    torch.nn.init.normal_(head.cls_pred_layer.weight, std=0.1)
    scores = dal3d.score_pool(model, loader)
    print(scores.plan)
    assert "added" not in scores.plan
    exact = dal3d.score_pool(model, loader, "entropy", passes=1)
    with torch.no_grad():
        output = dict(batch)
        detections, _ = model(output)
        pooled = head.roi_grid_pool(output).flatten(1)
    is_proposal = output["rois"].abs().sum(2) > 0
    assert not is_proposal.all()
    classes = F.one_hot(output["roi_labels"] - 1, 3) * is_proposal[..., None]
    assert scores.histogram.tolist() == classes.sum(1).tolist()
    for frame, histogram in zip(detections, exact.box_histogram, strict=True):
        labels = frame["pred_labels"][frame["pred_boxes"][:, 3] > 0.01] - 1
        assert histogram.round().tolist() == labels.bincount(minlength=3).tolist()

    for module in head.modules():
        module.training = isinstance(module, torch.nn.Dropout)

    def sample_probabilities():
        logits = head.cls_pred_layer(head.cls_fc_layers(head.shared_fc_layer(pooled)))
        return logits.view(is_proposal.shape).sigmoid() * is_proposal

    expected = references.compute_bald(sample_probabilities, 40)
    references.assert_matches_loop(VOXEL_RCNN, scores.values, expected, 0.25)


def test_pretrained_pointpillars_box_counts_match_openpcdet(checkout, sample_data, tmp_path):
    config = load_config(checkout, POINTPILLARS)
    ids = references.list_kitti_ids(sample_data)[::48]
    loader = build_loader(config, sample_data, tmp_path, ids)
    model = build_model(config, loader)
    model.load_state_dict(load_file(sample_data / "pointpillars/kitti.safetensors"))
    with torch.no_grad():
        detections = [frame for batch in iterate_batches(loader) for frame in model(batch)[0]]
    expected = [int((frame["pred_scores"] >= 0.3).sum()) for frame in detections]
    print("OpenPCDet:", expected, [len(frame["pred_scores"]) for frame in detections])

    exact = dal3d.score_pool(model, loader, "entropy", passes=1)
    assert exact.box_count.tolist() == expected
    scores = dal3d.score_pool(model, loader)
    print("dal3d, with dropout:", scores.box_count.tolist(), scores.plan)
    assert (scores.box_count - exact.box_count).abs().sum() <= 0.2 * sum(expected)

    labels = predict_labels(model, torch.utils.data.Subset(loader.dataset, [3]))
    torch.testing.assert_close(
        labels[ids[3]].values, detections[3]["pred_boxes"], atol=1e-3, rtol=0
    )
    assert labels[ids[3]].names[0] == "Car"

    frames = {frame.id: frame for frame in open_dataset(sample_data / "kitti-object")}
    assert scores.ids == ids
    assert scores.drives == [frames[name].drive for name in ids]
    assert scores.times.tolist() == [frames[name].time for name in ids]


def test_training_loader_is_refused(checkout, sample_data, tmp_path):
    config = load_config(checkout, POINTPILLARS)
    config.DATA_CONFIG.INFO_PATH["train"] = config.DATA_CONFIG.INFO_PATH["test"]
    loader = build_loader(config, sample_data, tmp_path, training=True)
    with pytest.raises(ValueError, match="training=False"):
        dal3d.score_pool(build_model(config, loader), loader)
