"""`dropout={name: p}` on structured outputs, and the module that an error suggests for it."""

import ast
import re
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from dal3d import mc_predict
from tests.scoring.helpers import FunctionModel, assert_close, randn, score_pool


@dataclass
class PointFeatures:
    coord: torch.Tensor
    feat: torch.Tensor


class Point(dict):
    __getattr__ = dict.get


# Each wraps (coordinates, features), and unwraps them.
CONTAINERS = {
    "tuple": (lambda xyz, h: (xyz, h), tuple),
    "list": (lambda xyz, h: [xyz, h], tuple),
    "dict": (lambda xyz, h: {"xyz": xyz, "count": 2, "h": h}, lambda d: (d["xyz"], d["h"])),
    "dataclass": (PointFeatures, lambda p: (p.coord, p.feat)),
    "Point": (lambda xyz, h: Point(coord=xyz, feat=h), lambda p: (p.coord, p.feat)),
}


@pytest.mark.parametrize(("wrap", "unwrap"), CONTAINERS.values(), ids=CONTAINERS)
def test_added_dropout_changes_only_features(wrap, unwrap):
    backbone = FunctionModel(lambda net, x: wrap(x[:, :3] * 2, net.fc(x)), fc=nn.Linear(4, 16))
    model, x = FunctionModel(lambda net, x: unwrap(net.backbone(x)), backbone=backbone), randn(3, 4)
    coordinates, features = mc_predict(model, x, dropout={"backbone": 0.2})
    assert (coordinates == x[:, :3] * 2).all()
    assert ((features == 0).sum(0) == 4).all()
    assert_close(features.mean(0), backbone.fc(x).detach())


def add_features(net, batch_dict):
    batch_dict["new"] = net.conv(batch_dict["old"])
    return batch_dict


def test_added_dropout_updates_batch_dict_in_place():
    def forward(net, x):
        net.backbone(batch_dict := {"old": net.stem(x)})
        return batch_dict

    backbone = FunctionModel(add_features, conv=nn.Conv2d(4, 8, 1))
    model = FunctionModel(forward, stem=nn.Conv2d(4, 4, 1), backbone=backbone)
    passes = mc_predict(model, randn(2, 4, 3, 3), dropout={"backbone": 0.2})
    assert (passes["old"] != 0).all()
    assert ((passes["new"] == 0).all(-1).all(-1).sum(0) == 4).all()


@pytest.mark.parametrize("reuse", [True, False])
def test_embedding_joins_named_branches(reuse):
    model = FunctionModel(
        lambda net, x: net.head(net.neck(torch.cat([net.a(x), net.b(x)], 1))),
        a=nn.Conv2d(4, 3, 1),
        b=nn.Conv2d(4, 5, 1),
        neck=nn.Conv2d(8, 8, 1),
        head=nn.Conv2d(8, 3, 1),
    )
    pool, dropout = randn(3, 4, 2, 2), dict.fromkeys(("a", "b", "neck"), 0.2)
    expected = torch.cat([model.a(pool), model.b(pool)], 1).mean((2, 3)).detach()
    assert_close(score_pool(model, pool, dropout=dropout, reuse=reuse).embedding, expected)


def test_suggested_module_is_called_and_reaches_logits():
    def forward(net, points):
        tokens = net.embedding(points)
        pooled = net.attention(tokens, tokens, tokens)[0].mean(1)
        return net.head(pooled), net.boxes(net.box_features(pooled))

    model = FunctionModel(
        forward,
        embedding=nn.Linear(4, 8),
        attention=nn.MultiheadAttention(8, 2, batch_first=True),
        head=nn.Linear(8, 3),
        box_features=nn.Linear(8, 8),
        unused=nn.Linear(8, 8),
        boxes=nn.Linear(8, 7),
    )
    with pytest.raises(ValueError, match="no active dropout") as error:
        score_pool(model, randn(4, 6, 4))
    suggestion = ast.literal_eval(re.search(r"dropout=(\{.*?\})", str(error.value))[1])
    assert suggestion == {"attention": 0.2}
    assert score_pool(model, randn(4, 6, 4), dropout=suggestion).values.min() > 0
