"""Each framework's own model and loader on real scans; needs checkouts, as their tests do.

The peer is a hand-written loop that runs the backbone once and the head 20 times, for BALD alone.
The floor is the framework's own inference. Each includes loading. spconv limits all to one thread.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils.data import DataLoader, Subset

import dal3d
from benchmarks.scoring.helpers import PASSES
from benchmarks.timing import Method
from tests.scoring.adapters import references
from tests.scoring.adapters.checkouts import stubs
from tests.scoring.adapters.checkouts import test_mmdetection3d as mmdetection3d
from tests.scoring.adapters.checkouts import test_openpcdet as openpcdet
from tests.scoring.adapters.checkouts import test_pointcept as pointcept

SCAN_COUNT = 8  # In batches of 2. The peers have no per-call cost, and get only the first.


def compute_binary_entropy(probabilities):
    return torch.special.entr(probabilities) + torch.special.entr(1 - probabilities)


def compute_bald(sample_probabilities, compute_entropy=compute_binary_entropy):
    passes = torch.stack([sample_probabilities() for _ in range(PASSES)])
    return (compute_entropy(passes.mean(0)) - compute_entropy(passes).mean(0)).sum()


@pytest.fixture
def compare_adapter(compare):
    def run(name, model, loader, iterate_batches, infer, score_manually, rounds=2):
        def make_method(function):
            return Method(torch.no_grad()(lambda: function(next(iterate_batches()))), 2)

        def score(pool):
            return dal3d.score_pool(model, pool, progress=False)

        first_batch = DataLoader(Subset(loader.dataset, [0, 1]), 2, collate_fn=loader.collate_fn)
        methods = {
            f"dal3d, {SCAN_COUNT} scans": Method(partial(score, loader), SCAN_COUNT),
            "2 scans": Method(partial(score, first_batch), 2),
            "one inference": make_method(infer),
            "backbone once, head 20 times": make_method(score_manually),
        }
        methods["one inference"].run()
        compare(f"{name}, a scan", methods, rounds, warm_up=False)

    return run


def test_openpcdet_pointpillars(compare_adapter, sample_data, tmp_path):
    with stubs.enter_checkout("DAL3D_OPENPCDET", stubs.OPENPCDET_STUBS) as checkout:
        config = openpcdet.load_config(checkout, openpcdet.POINTPILLARS)
        ids = references.list_kitti_ids(sample_data)[:SCAN_COUNT]
        loader = openpcdet.build_loader(config, sample_data, tmp_path, ids)
        model = openpcdet.build_model(config, loader)
        model.load_state_dict(load_file(sample_data / "pointpillars/kitti.safetensors"))

        def score_manually(batch):
            batch = openpcdet.run_modules(model.module_list[:-1], batch)

            def sample_probabilities():
                dropped = {"spatial_features_2d": F.dropout2d(batch["spatial_features_2d"], 0.2)}
                return openpcdet.predict_probabilities(model.dense_head, batch | dropped)

            return compute_bald(sample_probabilities)

        compare_adapter(
            "OpenPCDet's pretrained PointPillars",
            model,
            loader,
            lambda: openpcdet.iterate_batches(loader),
            model,
            score_manually,
            rounds=1,
        )


def test_mmdetection3d_pointpillars(compare_adapter, sample_data, tmp_path):
    with stubs.enter_checkout("DAL3D_MMDETECTION3D", stubs.MMDETECTION3D_STUBS) as checkout:
        from mmdet3d.utils import register_all_modules
        from mmengine import Config

        register_all_modules()
        name = mmdetection3d.POINTPILLARS
        model, _, _ = mmdetection3d.build_detector(checkout, name, sample_data, tmp_path)
        config = Config.fromfile(checkout / "configs" / name)
        (directory := tmp_path / "pool").mkdir()
        loader = mmdetection3d.build_loader(config, sample_data, directory, SCAN_COUNT)

        def score_manually(batch):
            features = mmdetection3d.extract_features(model, batch)
            return compute_bald(
                lambda: mmdetection3d.predict_probabilities(model, batch, 0.2, features)
            )

        compare_adapter(
            "MMDetection3D's PointPillars, 96 x 96 pillars",
            model,
            loader,
            loader.__iter__,
            model.test_step,
            score_manually,
        )


def test_pointcept_spunet(compare_adapter, sample_data, tmp_path):
    with stubs.enter_checkout("DAL3D_POINTCEPT", stubs.POINTCEPT_STUBS) as checkout:
        config = pointcept.load_config(checkout, pointcept.SPUNET)
        loader = pointcept.build_loader(config, sample_data, tmp_path)
        loader.dataset.indices = range(SCAN_COUNT)
        model = pointcept.build_model(config, next(iter(loader)))
        head = model.backbone.final

        def score_manually(batch):
            inputs = []
            with head.register_forward_pre_hook(lambda _, args: inputs.append(args[0].features)):
                model(batch)
            weight = head.weight.flatten(1)
            return compute_bald(
                lambda: F.linear(F.dropout(inputs[0], 0.2), weight, head.bias).softmax(1)[None],
                torch.special.entr,
            )

        compare_adapter(
            "Pointcept's SpUNet, 0.8 m voxels",
            model,
            loader,
            loader.__iter__,
            model,
            score_manually,
        )
