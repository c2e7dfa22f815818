from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import dal3d
from dal3d.data import open_dataset
from dal3d.scoring.adapters import predict_labels
from tests.scoring.adapters import references, stand_ins
from tests.scoring.adapters.stand_ins import (
    DefaultDataset,
    DefaultSegmentor,
    DefaultSegmentorV2,
    PointTransformerV3,
    SpUNetBase,
)


def make_loader(dataset=None, **options):
    dataset = DefaultDataset() if dataset is None else dataset
    return DataLoader(dataset, batch_size=2, collate_fn=stand_ins.collate_points, **options)


def compute_loop_bald(predict_logits):
    def compute_frame_bald(index):
        features = DefaultDataset()[index]["feat"]
        return references.compute_bald(
            lambda: predict_logits(features).softmax(1)[None],
            100,
            references.compute_softmax_entropy,
        )

    return torch.cat(list(map(compute_frame_bald, range(3))))


def test_spunet_matches_plain_loop():
    model = DefaultSegmentor(backbone := SpUNetBase())
    scores = dal3d.score_pool(model, make_loader(), passes=64)
    expected = compute_loop_bald(
        lambda x: backbone.final(F.dropout(backbone.dec[0](backbone.dec[1](x).relu()), 0.2))
    )
    references.assert_matches_loop("stand-in", scores.values, expected, 0.15)
    assert scores.ids == ["scan_0", "scan_1", "scan_2"]
    assert scores.histogram.sum(1).tolist() == [20, 21, 22]
    assert scores.plan.endswith("Pointcept, dropout 0.2 added after backbone.dec.0")


@pytest.mark.parametrize("p", [0.3, 0.0])
def test_transformer_matches_plain_loop_on_single_frames(p):
    model = DefaultSegmentorV2(PointTransformerV3(p))
    scores = dal3d.score_pool(model, make_loader(), passes=64)
    expected = compute_loop_bald(
        lambda x: model.seg_head(F.dropout(model.backbone.layers(x), 0 if p else 0.2))
    )
    references.assert_matches_loop("stand-in", scores.values, expected, 0.15)
    assert scores.embedding.shape == (3, 16)
    assert ("added" in scores.plan) == (p == 0)


def test_test_mode_dataset_is_scored_without_augmentation():
    model, dataset = DefaultSegmentor(SpUNetBase()), DefaultDataset(test_mode=True)
    augmentations = dataset.aug_transform
    scores = dal3d.score_pool(model, DataLoader(dataset, collate_fn=list))
    assert scores.values.equal(dal3d.score_pool(model, make_loader()).values)
    assert dataset.aug_transform is augmentations


def test_loader_over_list_is_scored_frame_by_frame():
    model, dataset = DefaultSegmentorV2(PointTransformerV3(0.3)), DefaultDataset()
    scores = dal3d.score_pool(model, make_loader([dataset[index] for index in range(3)]))
    assert scores.values.equal(dal3d.score_pool(model, dataset).values)


def test_loader_sampler_is_respected():
    scores = dal3d.score_pool(DefaultSegmentor(SpUNetBase()), make_loader(sampler=[2, 0]))
    assert scores.ids == ["scan_0", "scan_2"]


def test_repeating_or_cropping_dataset_is_refused():
    model, cropped = DefaultSegmentor(SpUNetBase()), DefaultDataset(test_mode=True)
    cropped.test_crop = list
    with pytest.raises(ValueError, match=r"test_cfg\.crop"):
        dal3d.score_pool(model, cropped)
    with pytest.raises(ValueError, match="loop=2"):
        dal3d.score_pool(model, DefaultDataset(loop=2))


def test_augmenting_dataset_is_refused():
    dataset = DefaultDataset()
    dataset.transform = SimpleNamespace(transforms=[type("RandomRotate", (), {})()])
    with pytest.raises(ValueError, match="training transform RandomRotate"):
        dal3d.score_pool(DefaultSegmentor(SpUNetBase()), dataset)


class ShiftedDataset(DefaultDataset):
    """Keeps every other point of a scan along x, and moves it by 100 m."""

    def __init__(self):
        super().__init__()
        self.transform = SimpleNamespace(transforms=[self.sample_points, self.collect_inputs])

    @staticmethod
    def sample_points(sample):
        return {"coord": sample["coord"][::2] + 100, "segment": sample["segment"][::2]}

    @staticmethod
    def collect_inputs(sample):
        coord = torch.from_numpy(sample["coord"]).float()
        return {"coord": coord, "feat": F.pad(coord, (0, 1)) / 100, "offset": torch.tensor([6])}

    def __getitem__(self, index):
        return self.transform({"coord": np.arange(12)[:, None] * np.eye(3)[0]})


def test_regions_are_in_scan_coordinates():
    model = DefaultSegmentor(SpUNetBase())
    scores = dal3d.score_pool(model, make_loader(ShiftedDataset(), sampler=[1]), region_size=8)
    assert scores.ids == ["scan_1@8m:0:0", "scan_1@8m:1:0"]
    assert (scores.point_counts.tolist(), scores.histogram.sum(1).tolist()) == ([8, 4], [4, 2])
    with pytest.raises(ValueError, match="must be a Pointcept data set or its DataLoader"):
        dal3d.score_pool(model, [DefaultDataset()[0]], region_size=8)


def test_semantic_kitti_dataset_gives_metadata(sample_data):
    frames = open_dataset(sample_data / "semantic-kitti")[4:84:79]
    dataset = stand_ins.derive_class("SemanticKITTIDataset", DefaultDataset)(
        [str(frame.path) for frame in frames]
    )
    scores = dal3d.score_pool(DefaultSegmentor(SpUNetBase()), make_loader(dataset))
    assert scores.drives == ["00", "08"]
    assert scores.times.tolist() == [frame.time for frame in frames]
    assert scores.poses.equal(torch.stack([frame.pose for frame in frames]))


def test_waymo_dataset_gives_metadata(tmp_path):
    (directory := tmp_path / "segment-1/2500000").mkdir(parents=True)
    np.save(directory / "pose.npy", stand_ins.make_translation(7))
    dataset = stand_ins.derive_class("WaymoDataset", DefaultDataset)([str(directory)])
    scores = dal3d.score_pool(DefaultSegmentor(SpUNetBase()), dataset)
    assert (scores.drives, scores.times.tolist()) == (["segment-1"], [2.5])
    assert scores.poses[0, 0, 3] == 7


def test_predict_labels_maps_voxels_to_points():
    model = DefaultSegmentor(SpUNetBase())
    expected = model.backbone(DefaultDataset()[1]).argmax(1).repeat(2)
    assert predict_labels(model, make_loader())["scan_1"].equal(expected)
    with pytest.raises(ValueError, match="return_inverse=True"):
        predict_labels(model, DefaultDataset(test_mode=True))
