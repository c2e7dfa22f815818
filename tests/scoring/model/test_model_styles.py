"""Idioms of research code, such as random point sampling, `squeeze()` and shared heads."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dal3d import mc_predict
from dal3d.scoring import Prediction
from tests.scoring.helpers import FunctionModel, assert_close, make_segmenter, randn, score_pool

POINTS = randn(5, 24, 4)


def make_point_model(forward):
    layers = {"encoder": nn.Linear(4, 16), "head": nn.Linear(16, 3), "gate": nn.Linear(16, 6)}
    return FunctionModel(forward, drop=nn.Dropout(0.3), **layers)


def sample_by_batch(points):
    indices = torch.randint(24, (len(points), 6))
    return points[torch.arange(len(points))[:, None], indices]


def sample_by_frame(points):
    return torch.stack([frame[torch.randperm(24)[:6]] for frame in points])


@pytest.mark.parametrize("sample_points", [sample_by_batch, sample_by_frame])
def test_random_point_sampling_ignores_batch_position(sample_points):
    model = make_point_model(lambda net, x: net.head(net.drop(net.encoder(sample_points(x)))))
    values = score_pool(model, POINTS[:1].repeat(5, 1, 1)).values
    assert values[0] > 0
    assert_close(values, values[0].expand(5))


def test_squeezed_single_frame_is_scored():
    classifier = make_point_model(lambda net, x: net.head(net.drop(net.encoder(x).amax(1))))
    for model, pool in ((classifier, POINTS), (make_segmenter(), randn(5, 5, 4, 6))):
        expected = score_pool(model, pool)
        scores = score_pool(model, pool, call=lambda model, batch: model(batch).squeeze())
        assert_close(scores.values, expected.values)
        assert torch.equal(scores.histogram, expected.histogram)


def test_features_before_logits_require_read():
    def forward(net, x):
        features = net.drop(net.encoder(x).amax(1))
        return features, net.head(features)

    model = make_point_model(forward)
    with pytest.raises(ValueError, match=r"hidden layer.*read="):
        score_pool(model, POINTS)
    scores = score_pool(model, POINTS, read=lambda output, batch: output[::-1])
    assert scores.histogram.shape == (5, 3)


def test_negative_biases_of_gate_do_not_require_kind():
    def forward(net, x):
        features = net.drop(net.encoder(x))
        return net.head(features * net.gate(features).sigmoid()[..., :1])

    model = make_point_model(forward)
    nn.init.constant_(model.gate.bias, -2)
    assert score_pool(model, POINTS).settings["kind"] == "logits"


def select_in_numpy(logits, confidences):
    return logits[confidences.numpy().argsort()[:8]]


def select_and_pad(logits, confidences):
    kept = logits[confidences > confidences.mean()]
    return F.pad(kept, (0, 0, 0, 24 - len(kept)))


def select_into_buffer(logits, confidences):
    indices = (confidences > confidences.mean()).nonzero()[:, 0].tolist()
    padded = logits.new_zeros(24, 3)
    padded[: len(indices)] = logits[indices]
    return padded


@pytest.mark.parametrize("select_rows", [select_in_numpy, select_and_pad, select_into_buffer])
def test_selected_logits_without_boxes_are_refused(select_rows):
    def score_model(selects_after_dropout):
        def forward(net, x):
            logits = net.head(net.drop(net.encoder(x)))
            confidences = (logits if selects_after_dropout else x)[..., 0]
            return list(map(select_rows, logits, confidences))

        return score_pool(make_point_model(forward), POINTS, passes=6)

    assert score_model(False).values.min() > 0
    with pytest.raises(ValueError, match="ROIs differ between passes"):
        score_model(True)


def test_selection_beside_dense_logits_is_accepted():
    def forward(net, x):
        logits = net.head(net.drop(net.encoder(x)))
        return logits, logits[logits[..., 0] > 0]

    assert score_pool(make_point_model(forward), POINTS, passes=6).values.min() > 0


def test_zeroed_pixels_in_later_batch_require_empty():
    images = randn(9, 5, 8, 8)
    images[6, :, 0, :2] = 0
    with pytest.raises(ValueError, match="empty=0"):
        score_pool(make_segmenter(), images)


def test_normalised_empty_pixels_require_mask():
    images = randn(2, 5, 8, 8) * (randn(2, 1, 8, 8, seed=2) > -1) - randn(5, 1, 1, seed=3)
    with pytest.raises(ValueError, match=r"pixels equal.*mask=.*empty=None"):
        score_pool(make_segmenter(), images)
    assert score_pool(make_segmenter(), images, empty=None).histogram.sum() == 2 * 64
    one_hot = F.one_hot(images.argmax(1), 5).movedim(-1, 1).float()
    assert score_pool(make_segmenter(), one_hot).histogram.sum() == 2 * 64


def segment_points(net, points):
    return net.head(net.drop(net.encoder(points)))


def test_prediction_finds_classes_on_last_axis():
    model = make_point_model(segment_points)
    scores = score_pool(model, POINTS, read=lambda output, _: Prediction(logits=output))
    assert_close(scores.values, score_pool(model, POINTS).values)
    stated = score_pool(model, POINTS, read=lambda out, _: Prediction(logits=out, class_axis=1))
    assert stated.histogram.shape == (5, 24)


def test_batch_key_assigns_output_rows_to_frames():
    model = make_point_model(segment_points)
    batch = {"points": POINTS.flatten(0, 1), "batch": torch.arange(5).repeat_interleave(24)}
    scores = score_pool(model, [batch], call=lambda model, batch: model(batch["points"]))
    assert_close(scores.values, score_pool(model, POINTS).values)


def test_options_find_channels_after_sequential():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 16), nn.ReLU()), nn.Linear(16, 3))
    groups = POINTS.view(5, 4, 6, 4)
    scores = score_pool(model, groups, dropout={"0": 0.5}, embedding="0")
    assert scores.embedding.shape == (5, 16)
    is_dropped = mc_predict(model, groups, dropout={"0": 0.5}, outputs="0") == 0
    assert not is_dropped.flatten(3).all(3).any()  # No group of points is dropped as a channel.


@pytest.mark.parametrize("kind", [None, "sigmoid"])
def test_head_shared_by_levels_is_refused(kind):
    model = make_point_model(
        lambda net, x: [segment_points(net, level).sigmoid() for level in (x, x[:, ::2])]
    )
    with pytest.raises(ValueError, match="'head', which the model calls 2 times"):
        score_pool(model, POINTS, outputs="head", kind=kind)


@pytest.mark.parametrize("options", [{"dropout": {"gate": 0.2}}, {"embedding": "gate"}])
def test_uncalled_module_is_refused(options):
    with pytest.raises(ValueError, match="names 'gate', which the model did not call"):
        score_pool(make_point_model(segment_points), POINTS, **options)


@pytest.mark.parametrize(
    ("convert", "message"),
    [(lambda x: x.argmax(-1), "before its argmax"), (lambda x: [x] * 4, "one of several heads")],
)
def test_unusable_output_names_fix(convert, message):
    with pytest.raises(ValueError, match=message):
        score_pool(make_point_model(lambda net, x: convert(segment_points(net, x))), POINTS)
