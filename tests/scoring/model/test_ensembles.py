"""`checkpoint_ensemble` on models that hold more than their weights."""

import threading
from types import SimpleNamespace

import torch

from dal3d.scoring import checkpoint_ensemble
from tests.scoring.helpers import assert_close, make_classifier, randn, score_pool


def test_members_share_only_foreign_objects():
    members, model, pool = [make_classifier(i) for i in range(3)], make_classifier(9), randn(6, 6)
    model.dataset = SimpleNamespace(voxel_generator=threading.Lock())
    model.decoder = SimpleNamespace(head=model[-1], lock=threading.Lock())
    model.last_outputs = {"logits": model(pool)}
    weight = model[0].weight.clone()

    ensemble = checkpoint_ensemble(model, [member.state_dict() for member in members])

    assert_close(score_pool(ensemble, pool).values, score_pool(members, pool).values)
    assert torch.equal(model[0].weight, weight)
    assert ensemble[0].dataset is model.dataset
    assert ensemble[0].decoder.head is ensemble[0][-1]
