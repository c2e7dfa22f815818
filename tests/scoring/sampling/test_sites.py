"""Masks follow the frames through pooling, branches, ragged rows and built-in dropout."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dal3d import mc_predict
from tests.scoring.helpers import (
    FrameCounter,
    FunctionModel,
    assert_close,
    build_with_seed,
    compute_bald,
    randn,
    score_pool,
)
from tests.scoring.sampling.helpers import copy_by_pointer
from tests.scoring.sampling.random_models import DropPath


def make_point_model(forward):
    encoder = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(0.3))
    return FunctionModel(forward, encoder=FrameCounter(encoder), head=nn.Linear(32, 3))


def compare_branches(net, pairs):
    first, second = net.encoder(torch.cat([pairs[:, 0], pairs[:, 1]])).chunk(2)
    return net.head((first - second).abs())


def pool_natively(net, points):
    features = net.encoder(points)
    return net.head(copy_by_pointer(features).amax(1))


@pytest.mark.parametrize(
    "forward",
    [lambda net, x: net.head(net.encoder(x).amax(1)), compare_branches, pool_natively],
    ids=["max pooling", "siamese", "native code"],
)
def test_mixed_rows_match_training_mode(forward):
    model, pool = make_point_model(forward), randn(2, 1, 4) + 0.2 * randn(2, 12, 4, seed=2)
    with torch.no_grad():
        model.head.weight /= 8  # A saturated softmax would need many more passes.
        passes = build_with_seed(lambda: model(pool.repeat(4000, 1, 1)).view(4000, 2, 3))
    scores = score_pool(model, pool, passes=600)
    assert scores.values.tolist() == pytest.approx(compute_bald(passes).tolist(), rel=0.15)


def index_neighbours(features, indices):
    return features[torch.arange(len(features))[:, None, None], indices]


def offset_indices(indices):
    """Convert `indices` [B, N, K] within each frame to indices into the B * N rows."""
    return indices + indices.shape[1] * torch.arange(len(indices))[:, None, None]


def gather_neighbours(gather, features, indices):
    pairs = features[:, None].expand(-1, features.shape[1], -1, -1)
    return gather(pairs, indices[..., None].expand(-1, -1, -1, features.shape[2])).mean(2)


def select_neighbours(select, features, indices):
    rows = select(features.flatten(0, 1), offset_indices(indices).flatten())
    return rows.view(*indices.shape, -1).mean(2)


def add_to_neighbours(add, features, indices):
    rows = features.flatten(0, 1)
    for targets in offset_indices(indices).flatten(0, 1).unbind(1):
        rows = add(rows, targets, features.flatten(0, 1))
    return rows.view_as(features) / indices.shape[2]


def sample_neighbours(features, indices):
    rows = 2 * indices / (indices.shape[1] - 1) - 1
    grid = torch.stack([torch.zeros_like(rows), rows], -1)
    return F.grid_sample(features.mT[..., None], grid, align_corners=True).mean(3).mT


# Of features `h` [B, N, C], neighbour indices `i` [B, N, K] and weights `w` [B, N, N].
NEIGHBOUR_MIXERS = {
    "batch index": lambda h, i, w: index_neighbours(h, i).mean(2),
    "flat index": lambda h, i, w: select_neighbours(lambda rows, j: rows[j, :], h, i),
    "index_select": lambda h, i, w: select_neighbours(lambda r, j: r.index_select(0, j), h, i),
    "embedding": lambda h, i, w: F.embedding(offset_indices(i), h.flatten(0, 1)).mean(2),
    "gather": lambda h, i, w: gather_neighbours(lambda p, j: p.gather(2, j), h, i),
    "take_along_dim": lambda h, i, w: gather_neighbours(lambda p, j: p.take_along_dim(j, 2), h, i),
    "index_add": lambda h, i, w: add_to_neighbours(lambda r, j, s: r.index_add(0, j, s), h, i),
    "scatter_add": lambda h, i, w: add_to_neighbours(
        lambda r, j, s: r.scatter_add(0, j[:, None].expand_as(s), s), h, i
    ),
    "grid_sample": lambda h, i, w: sample_neighbours(h, i),
    "matmul": lambda h, i, w: w @ h,
    "transposed matmul": lambda h, i, w: (h.mT @ w.mT).mT,
    "bmm": lambda h, i, w: torch.bmm(w, h),
    "baddbmm": lambda h, i, w: torch.baddbmm(h, w, h, beta=0.1),
    "einsum": lambda h, i, w: torch.einsum("bij,bjc->bic", w, h),
    "tensordot": lambda h, i, w: torch.stack(
        [torch.tensordot(*pair, 1) for pair in zip(w, h, strict=True)]
    ),
    "attention": lambda h, i, w: F.scaled_dot_product_attention(0 * h, h, h, w.log()),
}


def mix_neighbours(mixer, net, points):
    distances = (points[:, :, None] - points[:, None]).square().sum(-1)
    indices, weights = distances.topk(6, largest=False).indices, (-distances / 8).softmax(-1)
    return net.head(mixer(net.encoder(points), indices, weights))


def average_pairs(net, points):
    return net.head(net.encoder(points[:, :, None] - points[:, None]).mean(2))


NEIGHBOUR_MODELS = {
    name: functools.partial(mix_neighbours, mixer) for name, mixer in NEIGHBOUR_MIXERS.items()
} | {"pair features": average_pairs}


@pytest.mark.parametrize("forward", NEIGHBOUR_MODELS.values(), ids=NEIGHBOUR_MODELS)
def test_mixed_neighbours_match_training_mode(forward):
    model, pool = make_point_model(forward), randn(2, 8, 4)
    with torch.no_grad():
        model.head.weight /= 8
        passes = build_with_seed(lambda: model(pool.repeat(500, 1, 1)).view(500, 2, 8, 3))
    scores = score_pool(model, pool, passes=200)
    expected = compute_bald(passes.mT).sum(1)
    assert scores.values.tolist() == pytest.approx(expected.tolist(), rel=0.2)


def test_neighbour_indexing_keeps_batches():
    model, pool = make_point_model(NEIGHBOUR_MODELS["batch index"]), randn(12, 8, 4)
    scores = score_pool(model, pool, passes=4)
    assert model.encoder.frame_count <= 12 + 4
    assert_close(scores.values, score_pool(model, pool, passes=4, batch_size=1).values)


@pytest.mark.parametrize(
    "transform",
    [
        lambda h, x: h @ torch.eye(32).expand(len(x), -1, -1),
        lambda h, x: torch.einsum("bnc,bnk->bnc", h, x.abs()),
        lambda h, x: h.gather(2, x.argmax(2, keepdim=True).expand_as(h)),
        lambda h, x: torch.cat([h, x], 2)[..., :32],
    ],
    ids=["matmul", "einsum", "gather", "cat"],
)
def test_points_share_mask_if_only_features_are_mixed(transform):
    model = make_point_model(lambda net, x: transform(net.encoder(x), x))
    passes = mc_predict(model, randn(2, 1, 4).repeat(1, 8, 1), passes=4)
    assert_close(passes, passes[:, :, :1].expand_as(passes))


def test_mean_of_many_points_has_independent_variance():
    model = FunctionModel(lambda net, x: F.dropout(x, 0.5).mean(1))
    variance = mc_predict(model, torch.ones(1, 60_000, 8), passes=40).var(0).mean()
    assert variance * 60_000 == pytest.approx(1, abs=0.25)


def test_pooled_model_keeps_batches_and_repeats_one_pass():
    model = make_point_model(lambda net, x: net.head(net.encoder(x).amax(1)))
    assert score_pool(model, randn(12, 5, 4), batch_size=4).plan == "tape"
    assert model.encoder.frame_count == 12 + 4


def pool_ragged_rows(net, batch):
    frames = torch.repeat_interleave(batch["offset"].diff(prepend=torch.zeros(1).long()))
    features = net.encoder(batch["feat"])
    return net.head(features.new_zeros(len(batch["offset"]), 32).index_add(0, frames, features))


def pool_each_frame(net, batch):
    scans = batch["feat"].tensor_split(batch["offset"][:-1])
    return torch.stack([net.head(net.encoder(scan).sum(0)) for scan in scans])


def concatenate_scans(scans):
    return {"feat": torch.cat(scans), "offset": torch.tensor(list(map(len, scans))).cumsum(0)}


@pytest.mark.parametrize("forward", [pool_ragged_rows, pool_each_frame])
def test_concatenated_frames_equal_single_frames(forward):
    model, scans = make_point_model(forward), [randn(n, 4, seed=n) / 4 for n in (5, 1, 9, 5)]
    expected = score_pool(model, [concatenate_scans([scan]) for scan in scans])
    scores = score_pool(model, [concatenate_scans(scans)])
    assert_close(scores.values, expected.values)
    assert_close(scores.embedding, expected.embedding)
    assert_close(compute_bald(mc_predict(model, concatenate_scans(scans))), expected.values)


def test_inseparable_frames_raise():
    model = make_point_model(lambda net, b: net.head(net.encoder(b["rows"]).cumsum(0)[[2, 6]]))
    batch = {"rows": randn(7, 4), "batch_size": 2}
    with pytest.raises(ValueError, match=r"'encoder.module.2' needs one frame.*DataLoader"):
        score_pool(model, [batch])
    with pytest.raises(ValueError, match="pass mc_predict a batch of one frame"):
        mc_predict(model, batch)


def test_drop_path_is_stratified_and_ignores_batch_position():
    passes = mc_predict(DropPath(), torch.ones(3, 5, 2))
    assert ((passes == 0).sum(0) == 6).all()
    assert (passes == passes[:, :1, :1, :1]).all()


def attend_with_mask(net, x):
    is_visible = torch.rand(5, 5, generator=torch.Generator().manual_seed(0)) > 0.4
    is_visible[0] = False
    return F.scaled_dot_product_attention(x, x, x, is_visible, net.rate, scale=0.3)


def run_packed_sequence(net, x):
    packed = nn.utils.rnn.pack_padded_sequence(x, [5] * len(x), batch_first=True)
    return net.lstm(packed)[1][1]


@pytest.mark.parametrize("forward", [attend_with_mask, run_packed_sequence])
def test_decomposition_equals_torch_at_negligible_rate(forward):
    model, x = FunctionModel(forward, lstm=nn.LSTM(4, 3, 2, dropout=1e-9)).eval(), randn(2, 5, 4)
    model.rate = 1e-9
    passes = mc_predict(model, x, passes=2)
    model.rate = 0.0
    assert_close(passes[1], model(x).detach())
