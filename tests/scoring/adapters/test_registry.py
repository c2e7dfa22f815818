import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader

import dal3d
from dal3d.scoring.adapters import Adapter, predict_labels, register_adapter, registry
from tests.scoring.adapters.stand_ins import (
    Anchor3DHead,
    Base3DDetector,
    Det3DDataset,
    make_scan_name,
)


@pytest.fixture(autouse=True)
def _restore_adapters(monkeypatch):
    monkeypatch.setattr(registry, "ADAPTERS", list(registry.ADAPTERS))


def test_documented_adapter_is_used():
    page = (Path(__file__).parents[3] / "docs/frameworks.md").read_text("utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page.split("## Your own adapter")[1], re.DOTALL)
    exec(example, names := {})
    scores = names["scores"]
    assert scores.ids == [f"yard/{index}" for index in range(4)]
    assert scores.times.tolist() == [0, 0.1, 0.2, 0.3]
    assert scores.plan.endswith("in-house, dropout 0.2 added after encoder")


def test_incomplete_adapter_is_refused():
    with pytest.raises(TypeError, match="must define name, matches_model, find_head"):
        register_adapter(type("Empty", (Adapter,), {}))
    with pytest.raises(TypeError, match="subclass of Adapter"):
        register_adapter(Adapter(nn.Identity()))


def test_arguments_override_adapter():
    model, dataset = Base3DDetector(Anchor3DHead()), Det3DDataset()
    scores = dal3d.score_pool(
        model, dataset, dropout={"backbone": 0.5}, ids=list("abc"), nms_iou=0.7, drives=list("xxy")
    )
    assert (scores.ids, scores.drives, scores.settings["nms_iou"]) == ([*"abc"], [*"xxy"], 0.7)
    assert "added" not in scores.plan
    assert (scores.values > dal3d.score_pool(model, dataset).values).all()


def test_ensemble_gets_no_dropout():
    models = [Base3DDetector(Anchor3DHead()) for _ in range(2)]
    scores = dal3d.score_pool(models, Det3DDataset())
    assert scores.plan == "ensemble; MMDetection3D"
    assert scores.box_histogram.shape == (3, 3)


def test_wrapped_model_and_concatenated_datasets_are_recognised():
    model = nn.DataParallel(Base3DDetector(Anchor3DHead()), device_ids=None).cpu()
    scores = dal3d.score_pool(model, ConcatDataset([Det3DDataset(), Det3DDataset(["a/7.bin"])]))
    assert scores.ids == [*map(make_scan_name, range(3)), "7"]
    assert scores.class_names[0] == "Car"


def test_scores_resume_and_do_not_depend_on_batch_size(tmp_path):
    model, dataset = Base3DDetector(Anchor3DHead()), Det3DDataset()
    scores = dal3d.score_pool(model, dataset, batch_size=1, out=tmp_path / "scores")
    torch.testing.assert_close(scores.values, dal3d.score_pool(model, dataset).values)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran again"))
    resumed = dal3d.score_pool(model, dataset, out=tmp_path / "scores")
    assert (resumed.ids, resumed.drives) == (scores.ids, scores.drives)


def test_predict_labels_refuses_model_without_adapter():
    with pytest.raises(TypeError, match="got a Linear; add one with register_adapter"):
        predict_labels(nn.Linear(1, 1), DataLoader([torch.ones(1)]))
