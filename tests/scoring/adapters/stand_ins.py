"""Small models and data sets with the class names, attributes and keys of the real frameworks.

`checkouts` runs the same checks on the frameworks themselves.
"""

from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

CLASS_NAMES = ["Car", "Pedestrian", "Cyclist"]
SIZE, CELL_SIZE, ORIGIN = 6, 4.0, (-8.0, 2.0)  # A SIZE x SIZE grid, in metres.
LOG = "n015-2018-07-24-11-22-45+0800"


def make_grid(index):
    return torch.randn(4, SIZE, SIZE, generator=torch.Generator().manual_seed(index))


def make_scan_name(index):
    return f"{LOG}__LIDAR_TOP__{index}.pcd"


def make_translation(x, y=0.0):
    matrix = np.eye(4)
    matrix[:2, 3] = x, y
    return matrix


def make_nuscenes_info(index):
    """Describe a car at x = 10 * `index`, turned by 90 degrees, with its LiDAR 1 m ahead."""
    return {
        "lidar_path": f"samples/LIDAR_TOP/{make_scan_name(index)}.bin",
        "timestamp": 100.0 + index,
        "ref_from_car": make_translation(-1),
        "car_from_global": np.linalg.inv(make_car_pose(index)),
    }


def make_car_pose(index):
    pose = make_translation(10 * index)
    pose[:2, :2] = [[0, -1], [1, 0]]
    return pose


def make_anchors():
    """Return two anchors of 1 m for each cell, [SIZE * SIZE * 2, 7]."""
    y, x, yaw = torch.cartesian_prod(*map(torch.arange, (SIZE, SIZE, 2))).float().T
    ones = torch.ones_like(x)
    return torch.stack([x * CELL_SIZE, y * CELL_SIZE, 0 * x, ones, ones, ones, yaw], 1)


def flatten_anchors(values, width):
    return values.permute(0, 2, 3, 1).reshape(len(values), -1, width)


def make_backbone():
    return nn.Sequential(nn.Conv2d(4, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())


class SeparateHead(nn.ModuleDict):
    def __init__(self, **widths):
        super().__init__({name: nn.Conv2d(16, width, 1) for name, width in widths.items()})
        next(self.children()).weight.data *= 0.1  # Centres stay near their cells.

    def forward(self, features):
        return {name: layer(features) for name, layer in self.items()}


# OpenPCDet


class DatasetTemplate(Dataset):
    def __init__(self, frame_count=3, training=False):
        self.infos, self.training = list(map(make_nuscenes_info, range(frame_count))), training

    def __len__(self):
        return len(self.infos)

    def __getitem__(self, index):
        return {"frame_id": make_scan_name(index), "voxels": make_grid(index).double().numpy()}

    @staticmethod
    def collate_batch(samples):
        batch = {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}
        return batch | {"batch_size": len(samples), "gt_boxes": np.ones((len(samples), 1, 8))}


class BaseBEVBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = make_backbone()

    def forward(self, batch):
        batch["spatial_features_2d"] = self.blocks(batch["voxels"])
        return batch


class AnchorHeadTemplate(nn.Module):
    def __init__(self, class_groups=None):
        super().__init__()
        self.conv_cls, self.conv_box = nn.Conv2d(16, 2 * 3, 1), nn.Conv2d(16, 2 * 7, 1)
        self.class_groups = class_groups

    def forward(self, batch):
        features = batch["spatial_features_2d"]
        logits = flatten_anchors(self.conv_cls(features), 3)
        if self.class_groups:
            labels = batch["multihead_label_mapping"] = list(map(torch.tensor, self.class_groups))
            logits = [part[..., i - 1] for part, i in zip(logits.chunk(2, 1), labels, strict=True)]
        batch["batch_cls_preds"] = logits
        deltas = flatten_anchors(self.conv_box(features), 7)
        batch["batch_box_preds"] = make_anchors() + 0.01 * deltas
        return batch


class CenterHead(nn.Module):
    """OpenPCDet's. Its first head predicts the last class."""

    feature_map_stride, voxel_size = 8, (CELL_SIZE / 8, CELL_SIZE / 8, 0.2)
    point_cloud_range = np.array([*ORIGIN, -5, 16, 26, 3], np.float32)

    def __init__(self):
        super().__init__()
        self.model_cfg = {"POST_PROCESSING": {"NMS_CONFIG": {"NMS_THRESH": 0.2}}}
        self.class_id_mapping_each_head = [torch.tensor([2]), torch.tensor([0, 1])]
        self.heads_list = nn.ModuleList(
            SeparateHead(center=2, center_z=1, dim=3, rot=2, hm=count) for count in (1, 2)
        )

    def forward(self, batch):
        batch["maps"] = [head(batch["spatial_features_2d"]) for head in self.heads_list]
        return batch


class VoxelRCNNHead(nn.Module):
    """Refines the five best anchors, and pads them to eight."""

    def __init__(self, p):
        super().__init__()
        self.shared_fc_layer = nn.Sequential(nn.Linear(7, 32), nn.ReLU(), nn.Dropout(p))
        self.cls_pred_layer, self.reg_pred_layer = nn.Linear(32, 1), nn.Linear(32, 7)

    def forward(self, batch):
        confidence, labels = batch["batch_cls_preds"].max(2)
        best = confidence.topk(5).indices
        rois = F.pad(batch["batch_box_preds"].take_along_dim(best[..., None], 1), (0, 0, 0, 3))
        batch["rois"], batch["roi_labels"] = rois, F.pad(labels.gather(1, best), (0, 3)) + 1
        hidden = self.shared_fc_layer(rois.flatten(0, 1) / 10)
        batch["batch_cls_preds"] = self.cls_pred_layer(hidden).view(len(rois), -1, 1)
        batch["batch_box_preds"] = rois + 0.01 * self.reg_pred_layer(hidden).view(rois.shape)
        return batch


class Detector3DTemplate(nn.Module):
    def __init__(self, dense_head, roi_head=None):
        super().__init__()
        self.model_cfg = {"POST_PROCESSING": {"NMS_CONFIG": {"NMS_THRESH": 0.01}}}
        self.class_names = CLASS_NAMES
        self.backbone_2d, self.dense_head, self.roi_head = BaseBEVBackbone(), dense_head, roi_head

    def forward(self, batch):
        assert "gt_boxes" not in batch
        assert batch["batch_size"] == len(batch["voxels"])
        for module in self.children():
            batch = module(batch)
        detections = []
        for logits, boxes in zip(batch["batch_cls_preds"], batch["batch_box_preds"], strict=True):
            scores, labels = logits.sigmoid().max(1)
            kept = scores > 0.6
            detections.append(
                {
                    "pred_boxes": boxes[kept],
                    "pred_scores": scores[kept],
                    "pred_labels": labels[kept] + 1,
                }
            )
        return detections, {}


# MMDetection3D


class Det3DDataset(Dataset):
    def __init__(self, paths=None, test_mode=True):
        self.paths = paths or [make_nuscenes_info(index)["lidar_path"] for index in range(3)]
        self.test_mode, self.metainfo = test_mode, {"classes": CLASS_NAMES}

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        # A real sample holds its box class, which has a `to` method, and tensors.
        sample = SimpleNamespace(box_type_3d=torch.Tensor, pcd_rotation=torch.eye(3))
        return {"inputs": {"points": make_grid(index)}, "data_samples": sample}

    def get_data_info(self, index):
        return {
            "sample_idx": index,
            "lidar_points": {"lidar_path": self.paths[index], "lidar2ego": make_translation(1)},
            "timestamp": 100.0 + index,
            "ego2global": make_car_pose(index).tolist(),
        }


class Anchor3DHead(nn.Module):
    num_classes, box_code_size, use_sigmoid_cls = 3, 7, True
    use_direction_classifier, dir_offset, dir_limit_offset = True, -torch.pi / 2, 0
    prior_generator = SimpleNamespace(grid_anchors=lambda sizes, device: [make_anchors()])
    bbox_coder = SimpleNamespace(decode=lambda anchors, deltas: anchors + 0.01 * deltas)

    def __init__(self):
        super().__init__()
        self.test_cfg = {"nms_thr": 0.01}
        self.conv_cls, self.conv_reg, self.conv_dir_cls = (
            nn.Conv2d(16, 2 * width, 1) for width in (3, 7, 2)
        )

    def forward_single(self, features):
        return [layer(features) for layer in self.children()]

    def forward(self, levels):
        return tuple([output] for output in self.forward_single(levels[0]))


def make_mmdetection3d_center_head():
    class CenterHead(nn.Module):
        norm_bbox = True
        bbox_coder = SimpleNamespace(
            out_size_factor=8, voxel_size=[CELL_SIZE / 8] * 2, pc_range=ORIGIN
        )

        def __init__(self):
            super().__init__()
            self.test_cfg, self.num_classes = {"nms_thr": 0.2}, [1, 2]
            self.class_names = [CLASS_NAMES[:1], CLASS_NAMES[1:]]
            self.task_heads = nn.ModuleList(
                SeparateHead(reg=2, height=1, dim=3, rot=2, heatmap=count) for count in (1, 2)
            )

        def forward_single(self, features):
            return [task(features) for task in self.task_heads]

        def forward(self, levels):
            return tuple([maps] for maps in self.forward_single(levels[0]))

    CenterHead.forward_single.__qualname__ = "CenterHead.forward_single"
    return CenterHead()


class Neck(nn.Module):
    def forward(self, features):
        return [features * 2]


class Base3DDetector(nn.Module):
    def __init__(self, head, prefix=""):
        super().__init__()
        for name, module in {
            "backbone": make_backbone(),
            "neck": Neck(),
            "bbox_head": head,
        }.items():
            self.add_module(prefix + name, module)

    def data_preprocessor(self, batch, training):
        inputs = {"voxels": torch.stack(batch["inputs"]["points"])}
        return {"inputs": inputs, "data_samples": batch["data_samples"]}

    def forward(self, inputs, data_samples, mode):
        assert mode == "predict"
        backbone, neck, head = self.children()
        head(neck(backbone(inputs["voxels"])))
        box = SimpleNamespace(tensor=torch.tensor([[1.0, 2, 3, 4, 5, 6, 0.5, 9, 9]]))
        instances = SimpleNamespace(
            bboxes_3d=box, scores_3d=torch.ones(1), labels_3d=torch.tensor([2])
        )
        return [SimpleNamespace(pred_instances_3d=instances) for _ in data_samples]


# Pointcept


class DefaultDataset(Dataset):
    def __init__(self, data_list=("a", "b", "c"), test_mode=False, loop=1):
        self.data_list, self.test_mode, self.loop = data_list, test_mode, loop
        self.aug_transform = [lambda sample: sample | {"feat": -sample["feat"]}]
        self.test_crop = None

    def __len__(self):
        return len(self.data_list) * self.loop

    def get_data_name(self, index):
        return f"scan_{index}"

    def __getitem__(self, index):
        features = make_grid(index).view(-1, 4)[: 20 + index]
        sample = {"feat": features, "offset": torch.tensor([len(features)])}
        if self.test_mode:
            return {"fragment_list": [augment(sample) for augment in self.aug_transform]}
        inverse = torch.arange(len(features)).repeat(2)
        return sample | {"segment": torch.zeros(len(features)), "inverse": inverse}


def collate_points(samples):
    batch = {key: torch.cat([sample[key] for sample in samples]) for key in samples[0]}
    return batch | {"offset": batch["offset"].cumsum(0)}


class SpUNetBase(nn.Module):
    def __init__(self):
        super().__init__()
        self.dec = nn.ModuleList([nn.Linear(8, 16), nn.Linear(4, 8)])
        self.final = nn.Linear(16, 5)

    def forward(self, batch):
        return self.final(self.dec[0](self.dec[1](batch["feat"]).relu()))


class Point(dict):
    __getattr__ = dict.get


class PointTransformerV3(nn.Module):
    """Like the real one, its output for a frame depends on the other frames of the batch."""

    def __init__(self, p):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(p), nn.Linear(8, 16))

    def forward(self, point):
        return Point(point, feat=self.layers(point["feat"]) * len(point["offset"]))


class DefaultSegmentor(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def forward(self, batch):
        assert "segment" not in batch
        return {"seg_logits": self.backbone(batch)}


class DefaultSegmentorV2(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.seg_head, self.backbone = nn.Linear(16, 5), backbone

    def forward(self, batch):
        assert "segment" not in batch
        return {"seg_logits": self.seg_head(self.backbone(batch)["feat"])}


def derive_class(name, base):
    """Return a subclass of `base` called `name`, which is how the adapters recognise it."""
    return type(name, (base,), {})
