import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset

import dal3d
from dal3d.data import open_dataset
from dal3d.scoring.adapters import predict_labels
from tests.scoring.adapters import references
from tests.scoring.adapters.checkouts.stubs import POINTCEPT_STUBS, enter_checkout

SPUNET = "semantic_kitti/semseg-spunet-v1m1-0-base.py"
PTV3 = "nuscenes/semseg-pt-v3m1-0-base.py"


@pytest.fixture(scope="module")
def checkout():
    with enter_checkout("DAL3D_POINTCEPT", POINTCEPT_STUBS) as root:
        yield root


def load_config(checkout, name):
    from pointcept.utils.config import Config

    return Config.fromfile(str(checkout / "configs" / name))


def build_loader(config, sample_data, directory, split="val", grid_size=0.8):
    """Load two scans of SemanticKITTI, or nuScenes' one, in voxels of `grid_size` to save time."""
    from pointcept.datasets import build_dataset, collate_fn

    options, indices = config.data[split], [3, 7]
    options.data_root = str(directory)
    if options.type == "NuScenesDataset":
        info, indices = references.make_nuscenes_info(sample_data)[0], [0]
        (directory / "info").mkdir()
        (directory / "info/nuscenes_infos_10sweeps_val.pkl").write_bytes(pickle.dumps([info]))
    else:
        (directory / "dataset").symlink_to(sample_data / "semantic-kitti")
    for transform in options.transform:
        if transform.type == "GridSample":
            transform.grid_size = grid_size
    if split == "test":
        options.test_cfg.voxelize.grid_size = grid_size * 2
    collate = collate_fn if split == "val" else list
    return DataLoader(Subset(build_dataset(options), indices), batch_size=2, collate_fn=collate)


def build_model(config, batch):
    from pointcept.models import build_model

    torch.manual_seed(0)
    model = build_model(config.model)
    return references.calibrate_batch_norms(model, lambda: model(dict(batch)))


def load_samples(loader):
    """Return a loader over fixed samples, since GridSample picks each voxel's point at random."""
    np.random.seed(0)
    samples = list(loader.dataset)
    for sample in samples:
        del sample["segment"]
    return DataLoader(samples, batch_size=2, collate_fn=loader.collate_fn)


def compute_loop_bald(model, sample, pass_count):
    return references.compute_bald(
        lambda: model(dict(sample))["seg_logits"].softmax(1)[None],
        pass_count,
        references.compute_softmax_entropy,
    )


@pytest.mark.parametrize("split", ["val", "test"])
def test_spunet_gives_ids_and_metadata(checkout, sample_data, tmp_path, split):
    from pointcept.models import build_model

    config = load_config(checkout, SPUNET)
    loader = build_loader(config, sample_data, tmp_path, split)
    scores = dal3d.score_pool(build_model(config.model), loader, passes=3)
    frames = open_dataset(sample_data / "semantic-kitti", split="val")
    assert scores.ids == ["08_000003", "08_000007"]
    assert scores.drives == ["08", "08"]
    assert scores.times.tolist() == [frames[3].time, frames[7].time]
    torch.testing.assert_close(scores.poses[1], frames[7].pose)
    assert scores.histogram.shape == (2, 19)
    assert scores.embedding.shape == (2, 96)
    assert "Pointcept, dropout 0.2 added after backbone.dec.0" in scores.plan


@pytest.mark.parametrize(("name", "split"), [(SPUNET, "val"), (SPUNET, "test"), (PTV3, "val")])
def test_regions_are_in_scan_coordinates(checkout, sample_data, tmp_path, name, split):
    from pointcept.datasets.transform import CenterShift, PositiveShift
    from pointcept.models import build_model

    config = load_config(checkout, name)
    loader = build_loader(config, sample_data, tmp_path, split, grid_size=2.0)
    dataset, indices = loader.dataset.dataset, loader.dataset.indices
    dataset.transform.transforms[:0] = [PositiveShift(), CenterShift()]
    scores = dal3d.score_pool(build_model(config.model), loader, passes=2, region_size=8)
    scans = [dataset.get_data(index)["coord"] for index in indices]
    expected = [
        int(scores.regions.get_region(row).contains(scans[frame_index]).sum())
        for row, frame_index in enumerate(scores.regions.frame_indices)
    ]
    assert scores.point_counts.tolist() == expected
    assert sum(expected) > 0.9 * sum(map(len, scans))  # A column without a voxel has no region.


def test_spunet_predicts_class_of_each_point(checkout, sample_data, tmp_path):
    from pointcept.models import build_model

    config = load_config(checkout, SPUNET)
    labels = predict_labels(build_model(config.model), build_loader(config, sample_data, tmp_path))
    frames = open_dataset(sample_data / "semantic-kitti", split="val")
    assert list(labels) == ["08_000003", "08_000007"]
    assert labels["08_000007"].shape == (len(frames[7].points),)


def test_spunet_matches_plain_loop(checkout, sample_data, tmp_path):
    config = load_config(checkout, SPUNET)
    loader = load_samples(build_loader(config, sample_data, tmp_path))
    model = build_model(config, loader.dataset[0])
    scores = dal3d.score_pool(model, loader, passes=10)
    print(scores.plan)
    model.backbone.final.register_forward_pre_hook(
        lambda _, args: args[0].replace_feature(F.dropout(args[0].features, 0.2))
    )
    expected = torch.cat([compute_loop_bald(model, sample, 10) for sample in loader.dataset])
    references.assert_matches_loop("SpUNet", scores.values, expected, 0.15)


def test_ptv3_matches_plain_loop(checkout, sample_data, tmp_path):
    from timm.layers import DropPath

    config = load_config(checkout, PTV3)
    loader = load_samples(build_loader(config, sample_data, tmp_path, grid_size=2.0))
    model = build_model(config, loader.dataset[0])
    for module in model.modules():  # The order is not dropout: dal3d keeps it fixed in all passes.
        vars(module)["shuffle_orders"] = False
    scores = dal3d.score_pool(model, loader, passes=20)
    print(scores.plan)
    assert "added" not in scores.plan
    for module in model.modules():
        module.training = isinstance(module, DropPath)
    expected = compute_loop_bald(model, loader.dataset[0], 20)
    references.assert_matches_loop("PTv3", scores.values, expected, 0.15)


def test_ptv3_gives_ids_and_metadata(checkout, sample_data, tmp_path):
    from pointcept.models import build_model

    config = load_config(checkout, PTV3)
    loader = build_loader(config, sample_data, tmp_path, grid_size=2.0)
    scores = dal3d.score_pool(build_model(config.model), loader, passes=2)
    info, pose = references.make_nuscenes_info(sample_data)
    assert (scores.ids, scores.drives) == (["scan"], [references.NUSCENES_LOG])
    assert scores.times.tolist() == [info["timestamp"]]
    np.testing.assert_allclose(scores.poses[0], pose, atol=1e-9)
    assert scores.histogram.shape == (1, 16)
    assert scores.embedding.shape == (1, 64)


def test_ptv3_scores_do_not_depend_on_batch(checkout, sample_data, tmp_path):
    config = load_config(checkout, PTV3)
    config.model.backbone.enable_flash = False  # The patch size then follows the smallest frame.
    kitti = build_loader(load_config(checkout, SPUNET), sample_data, tmp_path, grid_size=3.0)
    loader = load_samples(kitti)
    model = build_model(config, loader.dataset[0])
    together = dal3d.score_pool(model, loader, passes=3)
    alone = dal3d.score_pool(model, Subset(loader.dataset, [1]), passes=3)
    torch.testing.assert_close(together.values[1:], alone.values)
