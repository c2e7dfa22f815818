from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import dal3d
from dal3d.scoring.adapters import predict_labels
from dal3d.scoring.adapters.mmdetection3d import MMDetection3DAdapter
from tests.scoring.adapters import references, stand_ins
from tests.scoring.adapters.stand_ins import Anchor3DHead, Base3DDetector, Det3DDataset

BATCH = MMDetection3DAdapter.collate_samples([Det3DDataset()[index] for index in range(3)])


def make_centerpoint():
    return Base3DDetector(stand_ins.make_mmdetection3d_center_head(), "pts_")


@torch.no_grad()
def run_head(model, p=0.0):
    backbone, neck, head = model.eval().children()
    (features,) = neck(backbone(torch.stack(BATCH["inputs"]["points"])))
    return head([F.dropout2d(features, p)])


@pytest.mark.parametrize("site", ["neck", "pts_neck"])
def test_detector_matches_plain_loop(site):
    model = Base3DDetector(Anchor3DHead()) if site == "neck" else make_centerpoint()

    def sample_probabilities():
        output = run_head(model, 0.2)
        logits = output[0] if site == "neck" else [task[0]["heatmap"] for task in output]
        return torch.cat(logits, 1).sigmoid()

    scores = dal3d.score_pool(model, Det3DDataset(), passes=64)
    expected = references.compute_bald(sample_probabilities, 200)
    references.assert_matches_loop("stand-in", scores.values, expected, 0.15)
    assert list(scores.class_names) == stand_ins.CLASS_NAMES
    assert (scores.box_histogram.shape, scores.embedding.shape) == ((3, 3), (3, 16))
    assert scores.plan.endswith(f"MMDetection3D, dropout 0.2 added after {site}")


def test_anchor_boxes_are_centred_and_directed():
    model = Base3DDetector(Anchor3DHead())
    boxes = references.predict_cells(model, BATCH).boxes
    _, (deltas,), (directions,) = run_head(model)
    expected = stand_ins.make_anchors() + 0.01 * stand_ins.flatten_anchors(deltas, 7)
    expected[..., 2] += expected[..., 5] / 2
    expected[..., 6] += torch.pi * stand_ins.flatten_anchors(directions, 2).argmax(2)
    torch.testing.assert_close(boxes, expected)


def test_heatmap_cell_decodes_to_box_and_class():
    model = make_centerpoint()
    prediction = references.predict_cells(model, BATCH)
    maps = {name: value[2, :, 4, 1] for name, value in run_head(model)[1][0].items()}
    center = (maps["reg"] + torch.tensor([1, 4])) * 4 + torch.tensor(stand_ins.ORIGIN)
    yaw = torch.atan2(maps["rot"][:1], maps["rot"][1:])
    cell = 36 + 4 * 6 + 1
    expected = torch.cat([center, maps["height"], maps["dim"].exp(), yaw])
    torch.testing.assert_close(prediction.boxes[2, cell], expected)
    expected = F.pad(maps["heatmap"].sigmoid(), (1, 0))
    torch.testing.assert_close(prediction.logits[2, cell].sigmoid(), expected)


def test_dataset_gives_ids_and_metadata():
    scores = dal3d.score_pool(make_centerpoint(), Det3DDataset())
    assert scores.ids == list(map(stand_ins.make_scan_name, range(3)))
    assert scores.drives == [stand_ins.LOG] * 3
    assert scores.times.tolist() == [100, 101, 102]
    np.testing.assert_allclose(scores.poses[:, :2, 3], [[0, 1], [10, 1], [20, 1]])


def test_repeated_file_names_get_their_directories():
    dataset = Det3DDataset(["data/a/points/0.bin", "data/b/points/0.bin"])
    assert dal3d.score_pool(make_centerpoint(), dataset).ids == ["a/points/0", "b/points/0"]


def test_training_dataset_is_refused():
    with pytest.raises(ValueError, match=r"test_mode=False.*cfg\.test_dataloader"):
        dal3d.score_pool(make_centerpoint(), Det3DDataset(test_mode=False))


def test_head_with_other_outputs_is_unknown():
    class ShapeAwareHead(Anchor3DHead):
        def forward_single(self, features):
            return super().forward_single(features)[::-1]

    with pytest.raises(ValueError, match=r"(?s)head ShapeAwareHead.*def read.*outputs='bbox_head'"):
        dal3d.score_pool(Base3DDetector(ShapeAwareHead()), Det3DDataset())


def test_predict_labels_centres_boxes():
    boxes = predict_labels(make_centerpoint(), Det3DDataset())[stand_ins.make_scan_name(1)]
    assert (boxes.values.tolist(), boxes.names) == ([[1, 2, 6, 4, 5, 6, 0.5]], ("Cyclist",))


def test_regions_reject_pipeline_that_moves_points():
    def load_points(sample):
        return {"points": torch.arange(24.0).view(8, 3)}

    def drop_points(sample):
        return {"points": sample["points"][:3]}

    class GlobalAlignment:
        def __call__(self, sample):
            return {"points": sample["points"] + 0.5}

    class ScanDataset(list):
        pipeline = SimpleNamespace(transforms=[load_points, drop_points])
        get_data_info = list.__getitem__

    adapter, loader = MMDetection3DAdapter(None), DataLoader(ScanDataset([{}]))
    assert adapter.prepare_region_pool(loader) is loader
    loader.dataset.pipeline.transforms.append(GlobalAlignment())
    with pytest.raises(ValueError, match="moves points in GlobalAlignment"):
        adapter.prepare_region_pool(loader)
