"""What a model's outputs mean: their kind, anchors, classes, empty pixels and rows after NMS."""

import math

import pytest
import torch
from torch import nn

from dal3d import Scores, mc_predict, ops
from dal3d.scoring import Prediction
from tests.scoring.helpers import assert_close, score_pool


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


class DenseModel(nn.Module):
    def __init__(self, postprocess=lambda logits: logits, channel_count=3):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(4, 16, 3, padding=1), nn.ReLU(), nn.Dropout2d(0.2))
        self.head, self.direction = nn.Conv2d(16, channel_count, 1), nn.Conv2d(16, 2, 1)
        self.postprocess = postprocess

    def forward(self, images):
        features = self.backbone(images)
        logits, direction = self.head(features), self.direction(features)
        direction.softmax(1)
        return self.postprocess(logits)


IMAGES = torch.randn(3, 4, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("postprocess", "kind"),
    [
        (lambda logits: logits.sigmoid().flatten(1).topk(10).values, "sigmoid"),
        (lambda logits: torch.sigmoid(logits.permute(0, 2, 3, 1).contiguous()[0]), "sigmoid"),
        (lambda logits: logits.sigmoid_().missing_operator(), "sigmoid"),
        (lambda logits: nn.functional.softmax(logits, 1), "logits"),
    ],
)
def test_kind_follows_activation_after_outputs(postprocess, kind):
    model = DenseModel(postprocess)
    expected = score_pool(model, IMAGES, outputs="head", kind=kind).values
    scores = score_pool(model, IMAGES, outputs="head")
    assert_close(scores.values, expected)
    assert scores.settings["kind"] == kind
    options = {"outputs": ["head", "direction"], "read": lambda output, _: output["head"] * 1}
    assert_close(score_pool(model, IMAGES, **options).values, expected)


@pytest.mark.parametrize("postprocess", [lambda x: x > 0, lambda x: x.sigmoid() * x.softmax(1)])
def test_kind_without_evidence_is_refused(postprocess):
    with pytest.raises(ValueError, match="kind='sigmoid'"):
        score_pool(DenseModel(postprocess), IMAGES, outputs="head")


def test_kind_is_required_for_focal_loss_biases():
    model = DenseModel()
    nn.init.constant_(model.head.bias, -2.19)
    with pytest.raises(ValueError, match="kind='sigmoid'"):
        score_pool(model, IMAGES)

    def read(output, batch):
        return Prediction(logits=output, kind="sigmoid")

    expected = score_pool(model, IMAGES, kind="sigmoid").values
    assert_close(score_pool(model, IMAGES, read=read).values, expected)
    with pytest.raises(ValueError, match="omit kind"):
        score_pool(model, IMAGES, read=read, kind="logits")


def test_anchor_channels_are_split_by_class_names(tmp_path):
    model = DenseModel(channel_count=18)
    model.class_names = ["Car", "Pedestrian", "Cyclist"]
    passes = mc_predict(model, IMAGES).unflatten(2, (6, 3)).transpose(2, 3)
    expected = ops.score_cells(passes, kind="sigmoid")
    score_pool(model, IMAGES, kind="sigmoid", aggregate="mean").save(tmp_path / "s.safetensors")
    scores = Scores.load(tmp_path / "s.safetensors")
    assert_close(scores.values, expected.aggregate("mean"))
    assert torch.equal(scores.histogram, expected.histogram())
    assert scores.class_names == model.class_names
    with pytest.raises(ValueError, match="18 channels for 3 class_names"):
        score_pool(model, IMAGES)

    def read(output, batch):
        return Prediction(logits=output, boxes=make_anchors(384).expand(len(output), -1, -1))

    scores = score_pool(model, IMAGES, kind="sigmoid", read=read, min_confidence=0)
    assert scores.box_count.tolist() == [384] * 3


def test_stated_classes_determine_histograms():
    def read(output, batch):
        classes = torch.tensor([0, 2, 2, 2]).repeat(len(output), 8, 2)
        return Prediction(logits=output, classes=classes, class_count=3, kind="sigmoid")

    model = DenseModel(channel_count=1)
    scores = score_pool(model, IMAGES, read=read)
    assert scores.histogram.tolist() == [[16, 0, 48]] * 3
    without_first = score_pool(model, IMAGES, read=read, ignore_index=0)
    assert without_first.histogram.tolist() == [[0, 0, 48]] * 3
    assert_close(without_first.values, scores.class_scores[:, 2])


def test_zeroed_pixels_require_empty():
    model, is_valid = DenseModel(), torch.rand(3, 1, 8, 8) > 0.3
    with pytest.raises(ValueError, match="empty=0"):
        score_pool(model, IMAGES * is_valid)
    scores = score_pool(model, IMAGES * is_valid, empty=0)
    assert scores.histogram.sum(1).tolist() == is_valid.sum((1, 2, 3)).tolist()
    assert score_pool(model, IMAGES * is_valid, empty=None).histogram.sum() == 3 * 64


def make_anchors(anchor_count):
    """Return [anchor_count, 7] boxes of yaw 0 on a grid of 20 columns, 6 m apart."""
    index = torch.arange(anchor_count)
    anchors = torch.tensor([0.0, 0.0, -1.0, 3.9, 1.6, 1.5, 0.0]).repeat(anchor_count, 1)
    anchors[:, 0], anchors[:, 1] = 6 * (index // 20), 6 * (index % 20)
    return anchors


class AnchorHead(nn.Module):
    """Occupied anchors have logit 8 and a noisy centre; others have logit -8 and yaw 0 or pi."""

    def __init__(self, anchor_count):
        super().__init__()
        self.encoder, self.dropout = nn.Linear(1, 16), nn.Dropout(0.5)
        self.classifier, self.regressor = nn.Linear(1, 1), nn.Linear(16, 4, bias=False)
        nn.init.constant_(self.classifier.weight, 16.0)
        nn.init.constant_(self.classifier.bias, -8.0)
        self.register_buffer("anchors", make_anchors(anchor_count))

    def forward(self, occupancy):
        features = self.encoder(occupancy)
        noise = self.regressor(self.dropout(features) - features)
        centre = self.anchors[:, :3] + occupancy * noise[..., :3]
        yaw = (1 - occupancy) * math.pi * (noise[..., 3:] > 0)
        size = self.anchors[:, 3:6].expand_as(centre)
        return self.classifier(occupancy), torch.cat([centre, size, yaw], -1)


def test_total_variance_counts_only_likely_objects():
    occupancy = torch.zeros(2, 400, 1)
    occupancy[0, ::50] = 1
    model = AnchorHead(400)
    options = {
        "score": "total_variance",
        "kind": "sigmoid",
        "read": lambda output, _: Prediction(logits=output[0], boxes=output[1], class_axis=-1),
    }
    variances = ops.total_variance(mc_predict(model, occupancy)[1], angles=[6])
    assert_close(
        score_pool(model, occupancy, **options).values, (variances * occupancy[..., 0]).sum(1)
    )
    assert_close(
        score_pool(model, occupancy, variance_over="all", **options).values, variances.sum(1)
    )


class NmsDetector(nn.Module):
    """Returns each frame's first 8 boxes after NMS by centre distance on its best 40 anchors."""

    def __init__(self, anchor_count):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.5))
        self.classifier = nn.Linear(16, 1)
        self.register_buffer("anchors", make_anchors(anchor_count))

    def select_indices(self, logits):
        centres, kept_indices = self.anchors[:, :2].tolist(), []
        for index in logits[:, 0].topk(40).indices.tolist():
            if all(math.dist(centres[index], centres[other]) > 7 for other in kept_indices):
                kept_indices.append(index)
        return kept_indices[:8]

    def forward(self, features):
        detections = []
        for logits in self.classifier(self.encoder(features)):
            indices = self.select_indices(logits)
            detections.append({"logits": logits[indices], "boxes": self.anchors[indices]})
        return detections


def read_detections(output, batch):
    return Prediction(
        logits=[frame["logits"] for frame in output], boxes=[frame["boxes"] for frame in output]
    )


def test_constant_row_count_after_nms_is_refused():
    with pytest.raises(ValueError, match="NMS"):
        score_pool(NmsDetector(100), torch.randn(2, 100, 4), kind="sigmoid", read=read_detections)


@pytest.mark.parametrize(
    "activation", [lambda x: 1 / (1 + (-x).exp()), nn.functional.logsigmoid], ids=["manual", "log"]
)
def test_sigmoid_variants_are_not_scored_as_softmax(activation):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))
    model.register_forward_hook(lambda module, inputs, output: activation(output))
    with pytest.raises(ValueError, match="kind='sigmoid'"):
        score_pool(model, torch.randn(6, 4))
