import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dal3d
from dal3d.data import open_dataset
from dal3d.scoring.adapters import predict_labels
from tests.scoring.adapters import references
from tests.scoring.adapters.checkouts.stubs import MMDETECTION3D_STUBS, enter_checkout

POINTPILLARS = "pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class.py"
FPN_POINTPILLARS = "pointpillars/pointpillars_hv_fpn_sbn-all_8xb4-2x_nus-3d.py"
CENTERPOINT = "centerpoint/centerpoint_pillar02_second_secfpn_8xb4-cyclic-20e_nus-3d.py"
FLIP = {"type": "RandomFlip3D", "sync_2d": False, "flip_ratio_bev_vertical": 0.01}
MINKUNET = "minkunet/minkunet34_w32_spconv_8xb2-laser-polar-mix-3x_semantickitti.py"


@pytest.fixture(scope="module")
def checkout():
    with enter_checkout("DAL3D_MMDETECTION3D", MMDETECTION3D_STUBS) as root:
        from mmdet3d.utils import register_all_modules

        register_all_modules()
        yield root


def build_loader(config, sample_data, directory, kitti_count=2):
    from mmengine.runner import Runner

    options = config.test_dataloader
    options.update(batch_size=2, num_workers=0, persistent_workers=False)
    options.dataset.update(data_root=str(directory), ann_file="infos.pkl", load_eval_anns=False)
    if options.dataset.type == "KittiDataset":
        for name in ("training", "mapping"):
            (directory / name).symlink_to(sample_data / "kitti-object" / name)
        options.dataset.data_prefix.pts = "training/velodyne"
        infos = [
            {"lidar_points": {"lidar_path": f"{name}.bin", "num_pts_feats": 4}}
            for name in references.list_kitti_ids(sample_data)[5 : 5 + kitti_count]
        ]
    else:
        path, time, lidar_to_car, car_to_world = references.read_nuscenes_scan(sample_data)
        lidar = {"lidar_path": str(path), "num_pts_feats": 5, "lidar2ego": lidar_to_car.tolist()}
        infos = [{"lidar_points": lidar, "timestamp": time, "ego2global": car_to_world.tolist()}]
    categories = {name: index for index, name in enumerate(config.class_names)}
    contents = {"metainfo": {"categories": categories}, "data_list": infos}
    (directory / "infos.pkl").write_bytes(pickle.dumps(contents))
    return Runner.build_dataloader(options)


def crop_pillars(config, size):
    """Keep the first `size` x `size` pillars of the config's range, to save time."""
    prefix = "pts_" if "pts_bbox_head" in config.model else ""
    layer = config.model.data_preprocessor.voxel_layer
    start = (0.0, -6.4) if prefix == "" else (-6.4, -6.4)
    bounds = list(layer.point_cloud_range)
    bounds[:2], bounds[3:5] = start, [value + size * layer.voxel_size[0] for value in start]
    layer.point_cloud_range = config.model[f"{prefix}voxel_encoder"].point_cloud_range = bounds
    config.model[f"{prefix}middle_encoder"].output_shape = [size, size]


def build_detector(checkout, name, sample_data, directory):
    """Return the model, loader and only batch of the config `name`, with random weights."""
    from mmdet3d.registry import MODELS
    from mmengine import Config

    config = Config.fromfile(checkout / "configs" / name)
    crop_pillars(config, 96)
    loader = build_loader(config, sample_data, directory)
    torch.manual_seed(0)
    model, (batch,) = MODELS.build(config.model), loader
    references.calibrate_batch_norms(model, lambda: predict_probabilities(model, batch, 0))
    return model, loader, batch


@torch.no_grad()
def extract_features(model, batch):
    inputs = model.data_preprocessor(batch, False)["inputs"]
    if hasattr(model, "pts_bbox_head"):
        return model.extract_pts_feat(inputs["voxels"])
    return model.extract_feat(inputs)


@torch.no_grad()
def predict_probabilities(model, batch, p, features=None):
    """Return the probabilities [B, cells * classes], with dropout `p` before the head."""
    head = getattr(model, "pts_bbox_head", None) or model.bbox_head
    output = head([F.dropout2d(level, p) for level in features or extract_features(model, batch)])
    logits = [task[0]["heatmap"] for task in output] if hasattr(head, "task_heads") else output[0]
    return torch.cat([part.flatten(1) for part in logits], 1).sigmoid()


@pytest.mark.parametrize("name", [POINTPILLARS, FPN_POINTPILLARS, CENTERPOINT])
def test_detector_matches_plain_loop(checkout, sample_data, tmp_path, name):
    model, loader, batch = build_detector(checkout, name, sample_data, tmp_path)
    scores = dal3d.score_pool(model, loader)
    print(scores.plan)
    class_names = list(loader.dataset.metainfo["classes"])
    assert list(scores.class_names) == class_names
    assert scores.box_histogram.shape == (len(scores), len(class_names))
    assert len(scores.embedding) == len(scores)
    assert "MMDetection3D, dropout 0.2 added after" in scores.plan

    features = extract_features(model, batch)
    expected = references.compute_bald(
        lambda: predict_probabilities(model, batch, 0.2, features), 40
    )
    references.assert_matches_loop(name, scores.values, expected, 0.2)
    entropy = dal3d.score_pool(model, loader.dataset, "entropy", passes=1).values
    probabilities = predict_probabilities(model, batch, 0, features).double()
    references.assert_matches_loop(
        f"{name} entropy", entropy, references.compute_sigmoid_entropy(probabilities), 1e-4
    )


@pytest.mark.parametrize("name", [POINTPILLARS, FPN_POINTPILLARS, CENTERPOINT])
def test_decoded_boxes_match_mmdetection3d(checkout, sample_data, tmp_path, name):
    model, loader, batch = build_detector(checkout, name, sample_data, tmp_path)
    with torch.no_grad():
        detections = model.test_step(batch)[0].pred_instances_3d
    boxes = detections.bboxes_3d
    boxes = torch.cat([boxes.gravity_center, boxes.dims, boxes.yaw[:, None]], 1)
    references.assert_has_detections(
        references.predict_cells(model, batch), boxes, detections.scores_3d, detections.labels_3d
    )
    labels = next(iter(predict_labels(model, loader).values()))
    torch.testing.assert_close(labels.values, boxes)
    assert labels.names[0] == loader.dataset.metainfo["classes"][detections.labels_3d[0]]


def test_minkunet_scores_frames_and_regions(checkout, sample_data, tmp_path):
    from mmdet3d.registry import MODELS
    from mmengine import Config
    from mmengine.runner import Runner

    config = Config.fromfile(checkout / "configs" / MINKUNET)
    config.model.data_preprocessor.voxel_layer.voxel_size = [1.5] * 3  # To save time.
    options = config.test_dataloader
    options.update(batch_size=2, num_workers=0, persistent_workers=False)
    options.dataset.update(data_root=str(tmp_path), ann_file="infos.pkl")
    (tmp_path / "sequences").symlink_to(sample_data / "semantic-kitti/sequences")
    infos = [
        {
            "lidar_points": {"lidar_path": f"sequences/08/velodyne/{name}.bin"},
            "pts_semantic_mask_path": f"sequences/08/labels/{name}.label",
        }
        for name in ("000003", "000007")
    ]
    (tmp_path / "infos.pkl").write_bytes(pickle.dumps({"metainfo": {}, "data_list": infos}))
    model, loader = MODELS.build(config.model), Runner.build_dataloader(options)
    (batch,) = loader
    references.calibrate_batch_norms(model, lambda: model.test_step(batch))
    scores = dal3d.score_pool(model, loader, region_size=8.0)
    print(scores.plan)
    scans = batch["inputs"]["points"]
    references.assert_regions_cover_frames(scores, list(map(len, scans)))
    assert (scores.frames.ids, scores.frames.drives) == (["000003", "000007"], ["08", "08"])
    assert len(scores.class_names) == 19
    for transform in {"type": "GlobalRotScaleTrans"}, {"type": "RandomJitterPoints"}, FLIP:
        options.dataset.pipeline.insert(1, transform)
        with pytest.raises(ValueError, match=f"moves points in {transform['type']}"):
            dal3d.score_pool(model, Runner.build_dataloader(options), region_size=8.0)
        del options.dataset.pipeline[1]
    assert predict_labels(model, loader)["000007"].shape == (len(scans[1]),)

    with torch.no_grad():
        inputs = model.data_preprocessor(batch, False)["inputs"]
        features = model.extract_feat(inputs)[inputs["voxels"]["coors"][:, 0] == 1]
    expected = references.compute_bald(
        lambda: model.decode_head(F.dropout(features, 0.2)).softmax(1)[None],
        40,
        references.compute_softmax_entropy,
    )
    references.assert_matches_loop("MinkUNet", scores.frames.values[1:], expected, 0.15)


def test_kitti_dataset_gives_ids_and_metadata(checkout, sample_data, tmp_path):
    model, loader, _ = build_detector(checkout, POINTPILLARS, sample_data, tmp_path)
    scores = dal3d.score_pool(model, loader, passes=2)
    frames = {frame.id: frame for frame in open_dataset(sample_data / "kitti-object")}
    assert scores.ids == references.list_kitti_ids(sample_data)[5:7]
    assert scores.drives == [frames[name].drive for name in scores.ids]
    assert scores.times.tolist() == [frames[name].time for name in scores.ids]


def test_nuscenes_dataset_gives_ids_and_metadata(checkout, sample_data, tmp_path):
    model, loader, _ = build_detector(checkout, CENTERPOINT, sample_data, tmp_path)
    scores = dal3d.score_pool(model, loader, passes=2)
    path, time, lidar_to_car, car_to_world = references.read_nuscenes_scan(sample_data)
    assert (scores.ids, scores.drives) == ([path.stem], [references.NUSCENES_LOG])
    assert scores.times.tolist() == [time]
    np.testing.assert_allclose(scores.poses[0], car_to_world @ lidar_to_car, atol=1e-9)
