"""Plain Monte Carlo dropout, and the sample data in the forms that the frameworks read."""

import json

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch import nn

import dal3d
from dal3d.scoring.adapters.registry import find_adapter

NUSCENES_LOG = "n015-2018-07-24-11-22-45+0800"


def calibrate_batch_norms(model, run_model):
    """Fit the BatchNorms of a randomly initialised `model` in `run_model()`, then return it.

    Otherwise its activations vanish, and all passes nearly agree.
    """
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.train().momentum = 1.0
    with torch.no_grad():
        run_model()
    return model.eval()


def compute_sigmoid_entropy(probabilities):
    """Return the sum of the binary entropies of `probabilities` [B, ...] for each frame."""
    entropy = torch.special.entr(probabilities) + torch.special.entr(1 - probabilities)
    return entropy.flatten(1).sum(1)


def compute_softmax_entropy(probabilities):
    """Return the sum of the entropies of the rows of `probabilities` [B, R, C] for each frame."""
    return torch.special.entr(probabilities).flatten(1).sum(1)


@torch.no_grad()
def compute_bald(predict_probabilities, pass_count, compute_entropy=compute_sigmoid_entropy):
    """Return each frame's summed BALD over `pass_count` calls of `predict_probabilities`."""
    torch.manual_seed(0)
    passes = torch.stack([predict_probabilities().double() for _ in range(pass_count)])
    return compute_entropy(passes.mean(0)) - sum(map(compute_entropy, passes)) / pass_count


def assert_matches_loop(name, values, expected, tolerance):
    """Assert that dal3d's scores `values` are within the relative `tolerance` of `expected`."""
    print(f"{name}: dal3d / plain loop = {(values / expected).tolist()}")
    torch.testing.assert_close(values.double(), expected, rtol=tolerance, atol=0)


def predict_cells(model, batch):
    """Return the Prediction of the adapter of `model` for `batch`, with dropout off."""
    head = find_adapter(model).find_head()
    predictions = []

    def read(output, batch):
        predictions.append(head.read(output, batch))
        return predictions[-1]

    dal3d.score_pool(model, [batch], "entropy", passes=1, outputs=head.outputs, read=read)
    return predictions[0]


def assert_has_detections(prediction, boxes, scores, classes):
    """Assert that the first frame of `prediction` has a cell for each of these K detections."""
    assert len(classes.unique()) > 1
    distances, cells = torch.cdist(boxes.double(), prediction.boxes[0].double()).min(1)
    assert distances.max() < 1e-3
    torch.testing.assert_close(prediction.logits[0, cells, classes.long()].sigmoid(), scores)


def read_nuscenes_scan(sample_data):
    """Return the nuScenes sample's path, time in seconds, LiDAR-to-car and car-to-world."""
    root = sample_data / "nuscenes"
    (path,) = (root / "samples/LIDAR_TOP").iterdir()

    def find_record(table, key, value):
        records = json.loads((root / f"v1.0-mini/{table}.json").read_text())
        return next(record for record in records if record[key] == value)

    def find_transform(table):
        record, matrix = find_record(table, "token", scan[f"{table}_token"]), np.eye(4)
        matrix[:3, :3] = Rotation.from_quat(record["rotation"], scalar_first=True).as_matrix()
        matrix[:3, 3] = record["translation"]
        return matrix

    scan = find_record("sample_data", "filename", f"samples/LIDAR_TOP/{path.name}")
    time = scan["timestamp"] / 1e6
    return path, time, find_transform("calibrated_sensor"), find_transform("ego_pose")


def make_nuscenes_info(sample_data):
    """Return the nuScenes sample's info, as OpenPCDet and Pointcept store it, and its pose."""
    path, time, lidar_to_car, car_to_world = read_nuscenes_scan(sample_data)
    info = {
        "lidar_path": str(path),
        "token": "sample",
        "lidar_token": "scan",
        "sweeps": [],
        "ref_from_car": np.linalg.inv(lidar_to_car),
        "car_from_global": np.linalg.inv(car_to_world),
        "timestamp": time,
    }
    return info, car_to_world @ lidar_to_car


def list_kitti_ids(sample_data):
    """Return the ids of the KITTI object frames that have a scan."""
    return sorted(path.stem for path in (sample_data / "kitti-object/training/velodyne").iterdir())


def assert_regions_cover_frames(scores, point_counts):
    """Check that each frame's regions sum to its score, and hold nearly all of its points."""
    indices = scores.regions.frame_indices
    sums = indices.bincount(scores.values).float()
    torch.testing.assert_close(sums, scores.frames.values, rtol=1e-3, atol=1e-6)
    assert indices.bincount(scores.point_counts).tolist() == pytest.approx(point_counts, rel=0.01)
    assert scores.embedding.shape == (len(scores), 16)
