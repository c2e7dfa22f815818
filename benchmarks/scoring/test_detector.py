"""A two-stage detector with 300 ROIs and the thesis's three dropout layers of 512."""

import torch
from torch import nn

from benchmarks.scoring.helpers import (
    PASSES,
    build_model,
    copy_with_dropout,
    make_batch_method,
    make_dal3d_method,
    make_images,
)


class TwoStageDetector(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [(7, 32, 2), (32, 64, 2), (64, 64, 1), (64, 128, 1), (128, 128, 1)]
        convolutions = [nn.Conv2d(i, o, 3, stride, 1) for i, o, stride in widths]
        self.backbone = nn.Sequential(*(m for c in convolutions for m in (c, nn.ReLU())))
        self.rpn = nn.Conv2d(128, 1, 1)
        dense = [nn.Linear(inputs, 512) for inputs in (128, 512, 512)]
        self.refine = nn.Sequential(*(m for d in dense for m in (d, nn.ReLU(), nn.Dropout())))
        self.classify, self.regress = nn.Linear(512, 2), nn.Linear(512, 7)

    def extract_rois(self, bev):
        features = self.backbone(bev)
        best = self.rpn(features).flatten(1).topk(300).indices
        return features.flatten(2).transpose(1, 2).take_along_dim(best[..., None], 1)

    def run_heads(self, hidden):
        return {"logits": self.classify(hidden), "boxes": self.regress(hidden)}

    def forward(self, bev):
        return self.run_heads(self.refine(self.extract_rois(bev)))


def test_two_stage(compare, device):
    frame_count, batch_size = (64, 8) if device.type == "cuda" else (6, 1)
    model = build_model(device, TwoStageDetector)
    pool = make_images(frame_count, 7, 352, 400, device=device)
    peer = copy_with_dropout(model)

    def run_passes(batch):
        """Run the passes without computing scores."""
        rois = peer.extract_rois(batch)
        return torch.cat([peer.run_heads(peer.refine(rois))["logits"] for _ in range(PASSES)])

    score = {"bald": 1, "total_variance": 1}
    methods = {
        "dal3d": make_dal3d_method(model, pool, batch_size, score=score),
        "ROIs once, refinement 20 times": make_batch_method(run_passes, pool, batch_size),
    }
    compare(f"two-stage detector, a frame of {frame_count}, {device}", methods)
