"""Class axes, activations and per-frame dropout sites, inferred from a model's first pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dal3d import mc_predict, ops
from dal3d.scoring import Prediction
from tests.scoring.helpers import (
    FunctionModel,
    assert_close,
    compute_bald,
    randn,
    score_pool,
    sum_cells,
)
from tests.scoring.model.helpers import IMAGES, compute_features, make_image_model


def compute_gated_features(net, x):
    features = net.conv(x)
    return net.drop(net.gate(features.mean((2, 3))).sigmoid()[..., None, None] * features)


def move_channels_last(features):
    return features.permute(0, 2, 3, 1)


OUTPUTS = {
    "permuted": (-1, lambda n, x: move_channels_last(n.head(compute_features(n, x))).contiguous()),
    "anchors": (
        -1,
        lambda n, x: move_channels_last(n.head(compute_features(n, x))).reshape(len(x), -1, 2),
    ),
    "as many cells as classes": (-1, lambda n, x: n.head(compute_features(n, x))[..., 0, :4].mT),
    "another head runs later": (
        -1,
        lambda n, x: (n.linear(h := move_channels_last(compute_features(n, x))), n.box(h))[0],
    ),
    "product with a matrix": (
        -1,
        lambda n, x: move_channels_last(compute_features(n, x)) @ n.linear.weight.T,
    ),
    "cell layer, then channel layer": (
        -1,
        lambda n, x: n.linear(n.box(compute_features(n, x)).transpose(1, -1)),
    ),
    "linear, moved first": (
        1,
        lambda n, x: n.linear(n.gate(move_channels_last(compute_features(n, x)))).movedim(-1, 1),
    ),
    "transposed convolution": (1, lambda n, x: n.deconv(compute_gated_features(n, x))),
    "some of the channels": (1, lambda n, x: n.wide(compute_features(n, x))[:, :3]),
    "pixel shuffle": (1, lambda n, x: F.pixel_shuffle(n.wide(compute_features(n, x))[..., :8], 2)),
    "queries": (
        1,
        lambda n, x: torch.einsum("qk,bkhw->bqhw", n.gate(n.box.weight), compute_features(n, x)),
    ),
}


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize(("axis", "forward"), OUTPUTS.values(), ids=OUTPUTS)
def test_class_axis_is_tracked_from_last_layer(axis, forward, reuse, device):
    model = make_image_model(forward).to(device)
    logits = mc_predict(model, IMAGES, 4).movedim(2 if axis == 1 else -1, 2)
    scores = score_pool(model, IMAGES, passes=4, reuse=reuse)
    assert scores.histogram.shape == (4, logits.shape[2])
    assert_close(scores.values, sum_cells(compute_bald(logits)), 1e-4)


@pytest.mark.parametrize(
    "forward",
    [
        lambda n, x: n.box(compute_features(n, x).mean((2, 3))).view(-1, 4, 2),
        lambda n, x: (cells := compute_features(n, x).flatten(2)).mT @ cells[:, :, :3],
        lambda n, x: n.wide(compute_features(n, x)).unflatten(1, (2, 8)).movedim(2, -1),
    ],
)
def test_ambiguous_class_axis_raises(forward):
    with pytest.raises(ValueError, match="class_axis=-1"):
        score_pool(make_image_model(forward), IMAGES)
    scores = score_pool(
        make_image_model(forward), IMAGES, read=lambda out, _: Prediction(logits=out, class_axis=-1)
    )
    assert_close(
        scores.values,
        sum_cells(compute_bald(mc_predict(make_image_model(forward), IMAGES).movedim(-1, 2))),
    )


UPSAMPLING = randn(16, 24).softmax(0)
# Each maps the last cell axis of logits `y` [B, 4, 8, 16].
CELL_LAYERS = {
    "matmul": lambda n, y: y @ UPSAMPLING,
    "three axes": lambda n, y: y[:, :, 0] @ UPSAMPLING,
    "some of the channels": lambda n, y: y[:, :3] @ UPSAMPLING,
    "after a product": lambda n, y: y[:, :, 0].bmm(torch.eye(16).repeat(len(y), 1, 1)) @ UPSAMPLING,
    "linear": lambda n, y: n.box(y),
    "two linear layers": lambda n, y: n.box(n.gate(y).relu()),
    "convolution": lambda n, y: F.conv1d(y[:, :, 0].mT, UPSAMPLING.T[..., None]).mT,
}


@pytest.mark.parametrize("layer", CELL_LAYERS.values(), ids=CELL_LAYERS)
def test_layer_along_cell_axis_raises(layer):
    model = make_image_model(lambda n, x: layer(n, n.head(compute_features(n, x))))
    with pytest.raises(ValueError, match="cannot tell which axis"):
        score_pool(model, IMAGES, passes=4)
    scores = score_pool(model, IMAGES, passes=4, read=lambda out, _: Prediction(logits=out))
    assert_close(scores.values, sum_cells(compute_bald(mc_predict(model, IMAGES, 4))), 1e-4)


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("kind", ["sigmoid", None])
def test_sigmoid_output_raises(kind, reuse):
    def forward(net, x):
        features = compute_features(net, x)
        return net.head(features).sigmoid().clamp(1e-4, 1 - 1e-4), net.wide(features)

    with pytest.raises(ValueError, match=r"sigmoid.*outputs="):
        score_pool(make_image_model(forward), IMAGES, kind=kind, reuse=reuse)


def test_logits_in_unit_interval_are_accepted():
    model = make_image_model(lambda n, x: n.head(compute_gated_features(n, x)) * 0.001 + 0.5)
    logits = mc_predict(model, IMAGES)
    assert 0 < logits.min() < logits.max() < 1
    expected = ops.uncertainty(logits, "entropy", kind="sigmoid", aggregate="sum")
    assert_close(score_pool(model, IMAGES, "entropy", kind="sigmoid").values, expected)


def make_point_model(forward):
    return FunctionModel(forward, a=nn.Linear(4, 16), drop=nn.Dropout(0.3), b=nn.Linear(16, 3))


def predict_frame(net, scan):
    return net.b(net.drop(net.drop(net.a(scan)).relu()))


def predict_concatenated(net, scans):
    rows, frame_indices = torch.cat(list(scans)), torch.arange(len(scans)).repeat_interleave(30)
    features = net.drop(net.a(rows[rows[:, 0] < 99])).relu()
    return [net.b(net.drop(features[frame_indices == index])) for index in range(len(scans))]


def predict_with_constant(net, scans):
    features = [net.a(scan) for scan in scans]
    positions = torch.zeros(50, 16)[:30]
    return [net.b(net.drop(net.drop(h + positions).relu())) for h in features]


LOOPS = {
    "adds a constant": predict_with_constant,
    "iterates": lambda n, x: [predict_frame(n, scan) for scan in x],
    "indexes": lambda n, x: torch.stack([predict_frame(n, x[i]) for i in range(len(x))]),
    "two loops": lambda n, x: [n.b(n.drop(h)) for h in [n.drop(n.a(s)).relu() for s in x]],
    "through NumPy": lambda n, x: [predict_frame(n, torch.from_numpy(s.numpy())) for s in list(x)],
}


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("as_list", [True, False])
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_frame_loop_equals_batched_model(loop, as_list, reuse):
    scans = randn(4, 30, 4)
    expected = sum_cells(
        compute_bald(mc_predict(make_point_model(predict_frame), scans).movedim(-1, 2))
    )
    for batch_size in (1, 3):
        pool = [list(batch) if as_list else batch for batch in scans.split(batch_size)]
        assert_close(score_pool(make_point_model(loop), pool, reuse=reuse).values, expected)


@pytest.mark.parametrize("as_list", [True, False])
def test_loop_over_masked_rows_is_independent_of_batch_size(as_list):
    model, scans = make_point_model(predict_concatenated), randn(4, 30, 4)
    single, batched = (
        score_pool(model, [list(batch) if as_list else batch for batch in scans.split(size)])
        for size in (1, 3)
    )
    assert_close(batched.values, single.values)


def test_vector_loop_drops_features():
    looped = make_point_model(lambda n, x: torch.stack([predict_frame(n, row) for row in x]))
    assert_close(
        mc_predict(looped, randn(3, 4)), mc_predict(make_point_model(predict_frame), randn(3, 4))
    )


def test_step_loop_has_one_site_per_step():
    def forward(net, x):
        steps = []
        for _ in range(3):
            steps.append(net.drop(x))
            x = x[torch.arange(len(x))] + torch.zeros(9, 1)[: len(x)]
        return steps

    first, second, third = mc_predict(make_point_model(forward), torch.ones(3, 64))
    assert not any(map(torch.equal, (first, second, third), (second, third, first)))
