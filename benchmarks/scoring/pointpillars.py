"""The dense part of PointPillars on KITTI's 496 x 432 grid, with class and box heads."""

import torch
from torch import nn

import dal3d

ANCHOR_COUNT, CLASS_COUNT, BOX_WIDTH = 6, 3, 7


def make_block(convolution):
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU())


def make_stage(inputs, outputs, layer_count):
    first = nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False)
    others = [nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False) for _ in range(layer_count - 1)]
    return nn.Sequential(*map(make_block, [first, *others]))


class PointPillarsDense(nn.Module):
    def __init__(self):
        super().__init__()
        stages = [(64, 64, 4), (64, 128, 6), (128, 256, 6)]
        self.stages = nn.ModuleList(make_stage(*stage) for stage in stages)
        self.upsample = nn.ModuleList(
            make_block(nn.ConvTranspose2d(64 * stride, 128, stride, stride, bias=False))
            for stride in (1, 2, 4)
        )
        self.dropout = nn.Dropout2d(0.2)
        self.classify = nn.Conv2d(384, ANCHOR_COUNT * CLASS_COUNT, 1)
        self.regress = nn.Conv2d(384, ANCHOR_COUNT * BOX_WIDTH, 1)
        nn.init.constant_(self.classify.bias, -4.6)  # The usual prior of 1% objects.

    def extract_features(self, bev):
        maps = []
        for stage, upsample in zip(self.stages, self.upsample, strict=True):
            bev = stage(bev)
            maps.append(upsample(bev))
        return torch.cat(maps, 1)

    def run_heads(self, features):
        features = self.dropout(features)
        logits, boxes = (
            head(features).permute(0, 2, 3, 1) for head in (self.classify, self.regress)
        )
        return dal3d.Prediction(
            logits=logits.reshape(len(features), -1, CLASS_COUNT),
            boxes=boxes.reshape(len(features), -1, BOX_WIDTH),
            kind="sigmoid",
            class_axis=-1,
        )

    def forward(self, bev):
        return self.run_heads(self.extract_features(bev))


@torch.no_grad()
def set_object_fraction(model, bev, fraction):
    """Shift the class head so that `fraction` of the anchors of `bev` reach a confidence of 0.3.

    With the prior bias alone, a random model finds no object and no box would be needed.
    """
    logits = model(bev).logits.amax(2)
    model.classify.bias += torch.tensor(0.3).logit().item() - logits.quantile(1 - fraction)
