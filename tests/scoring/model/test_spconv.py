"""Scoring of spconv models."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dal3d import Prediction, mc_predict
from tests.scoring.helpers import FunctionModel, assert_close, compute_bald, randn, score_pool

spconv = pytest.importorskip("spconv.pytorch")


GRID_SHAPE = [20, 40, 40]


def run_sparse_layers(net, batch):
    coordinates, frame_count = batch["coordinates"], batch["batch_size"]
    return net.layers(
        spconv.SparseConvTensor(batch["features"], coordinates, GRID_SHAPE, frame_count)
    )


def make_voxel_batch(seed):
    coordinates = (randn(2, *GRID_SHAPE, seed=seed) > 0.6).nonzero().int().contiguous()
    return {"features": randn(len(coordinates), 4), "coordinates": coordinates, "batch_size": 2}


def apply_dense_convolution(layer, features, coordinates):
    cells = tuple(coordinates.long().T)
    grid = torch.zeros(2, *GRID_SHAPE, features.shape[1]).index_put(cells, features)
    grid = F.conv3d(grid.movedim(-1, 1), layer.weight.movedim(-1, 1), layer.bias, padding=1)
    return grid.movedim(1, -1)[cells]


@pytest.mark.parametrize(
    ("last", "plan"),
    [
        (lambda: nn.Linear(16, 3), "linear head"),
        (lambda: spconv.SubMConv3d(16, 3, 3, bias=False, indice_key="a"), "modules before dropout"),
    ],
)
def test_sparse_model_equals_dense_with_multiple_threads(last, plan):
    layers = [spconv.SubMConv3d(4, 16, 3, bias=False, indice_key="a"), nn.Dropout(0.3), last()]
    model, batch = (
        FunctionModel(run_sparse_layers, layers=spconv.SparseSequential(*layers)),
        make_voxel_batch(0),
    )
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        scores = score_pool(model, [batch, make_voxel_batch(1)], passes=4, aggregate="mean")
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)

    def run_dense_layers(net, batch):
        first, dropout, last = net.layers
        x = dropout(apply_dense_convolution(first, batch["features"], batch["coordinates"]))
        if isinstance(last, nn.Linear):
            return last(x)
        return apply_dense_convolution(last, x, batch["coordinates"])

    model.function = run_dense_layers
    assert scores.plan.startswith(plan)
    for index in range(2):
        rows = batch["coordinates"][:, 0] == index
        frame = {name: batch[name][rows] for name in ("features", "coordinates")}
        cells = compute_bald(mc_predict(model, frame | {"batch_size": 1}, 4))
        assert_close(scores.values[index], cells.mean())
    assert scores.embedding.shape == (4, 16)


def test_sparse_model_regions_sum_their_voxels():
    layers = [
        spconv.SubMConv3d(4, 8, 3, bias=False),
        nn.Dropout(0.3),
        spconv.SubMConv3d(8, 3, 3, bias=False),
    ]
    model = FunctionModel(run_sparse_layers, layers=spconv.SparseSequential(*layers))
    batch = make_voxel_batch(0)

    def read(output, batch):
        points = (output.indices[:, [3, 2, 1]] + 0.5) * 0.25 - 5
        return Prediction(logits=output.features, frame=output.indices[:, 0], points=points)

    scores = score_pool(model, [batch], passes=3, read=read, region_size=2.0, maps=True)
    coordinates = batch["coordinates"][batch["coordinates"][:, 0] == 1]
    is_inside = scores.get_region("1@2m:-3:0").contains((coordinates[:, [3, 2]] + 0.5) * 0.25 - 5)
    row = scores.ids.index("1@2m:-3:0")
    assert len(scores) == 2 * 6 * 6
    assert scores.point_counts[row] == is_inside.sum()
    assert_close(scores.values[row], scores.frames.maps[1][is_inside].sum())
    assert scores.embedding.shape == (len(scores), 8)


def test_dropout_option_accepts_sparse_layer():
    layers = spconv.SparseSequential(spconv.SubMConv3d(4, 16, 3, bias=False), nn.Linear(16, 3))
    scores = score_pool(
        FunctionModel(run_sparse_layers, layers=layers),
        [make_voxel_batch(0)],
        dropout={"layers.0": 0.2},
    )
    assert scores.plan == "linear head"
    assert scores.values.min() > 0
