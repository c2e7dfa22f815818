"""The documented campaign, on real scans and two real detectors' files."""

import shlex
import shutil
from pathlib import Path

import pytest

from dal3d.data import open_dataset
from dal3d.data.kitti_text import write_lines
from dal3d.loop.campaign import Campaign
from tests.loop.campaign.campaign_fixtures import get_file_stem, read_example, read_manifest
from tests.scoring.adapters.checkouts.stubs import OPENPCDET_STUBS, enter_checkout


@pytest.fixture
def kitti(sample_data, scratch):
    """Link the scans that have results into `scans`, without labels; return KITTI's directory."""
    root, results = sample_data / "kitti-object", sample_data / "kitti-results"
    ids = [f.path.stem for f in open_dataset(root, split="val")]
    files = [f"training/{kind}" for kind in ("velodyne/{}.bin", "calib/{}.txt")]
    links = {f"scans/{file.format(i)}": root / file.format(i) for file in files for i in ids}
    for number, detector in enumerate("ba"):
        links |= {f"results-{number}/{i}.txt": results / detector / f"data/{i}.txt" for i in ids}
    for link, target in (links | {"scans/mapping": root / "mapping"}).items():
        Path(link).parent.mkdir(parents=True, exist_ok=True)
        Path(link).symlink_to(target)
    for path in Path("results-0").iterdir():  # A third model: the first, with lower confidences.
        rows = (line.rsplit(maxsplit=1) for line in path.read_text().splitlines())
        write_lines(Path("results-2", path.name), (f"{box} {0.9 * float(p)}" for box, p in rows))
    return root


def return_dataset_labels(kitti, batch_number):
    """Return the data set's own labels for a batch, in place of an annotator's."""
    (directory := Path(f"returned-{batch_number}", "label_2")).mkdir(parents=True)
    for row in read_manifest(f"roads/batches/{batch_number:03}"):
        source = kitti / "training/label_2" / f"{Path(row['id']).name}.txt"
        shutil.copy(source, directory / f"{get_file_stem(row)}.txt")


def test_documented_campaign_runs_on_real_files(kitti, run):
    for line in read_example("outside-model.md", "sh").splitlines():
        if " import " in line:
            return_dataset_labels(kitti, int(line[-1]))
        run(*shlex.split(line)[1:])
    with Campaign("roads") as campaign:
        rounds, test_ids = campaign.get_rounds(), campaign.get_test_versions()
        assert campaign.status().counts["labelled"] == 45
    assert [record.frames for record in rounds] == [0, 12, 24]
    assert all(record.metrics["class_ap_0.5"]["Car"] > 0.5 for record in rounds)
    assert rounds[0].metrics == rounds[2].metrics != rounds[1].metrics
    assert {Path(i).name for i in test_ids}.isdisjoint(open_dataset("set-2", split="train").ids)
    assert Path("roads/report.html").is_file()
    exec(read_example("outside-model.md", "python"), names := {})
    assert len(names["batch"].ids) == 5


def test_openpcdet_trains_on_export(kitti):
    with enter_checkout("DAL3D_OPENPCDET", OPENPCDET_STUBS) as checkout:
        import logging

        import torch
        import yaml
        from easydict import EasyDict
        from pcdet.datasets import build_dataloader
        from pcdet.datasets.custom import custom_dataset
        from pcdet.models import build_network, model_fn_decorator

        with Campaign.start("roads", "scans", "kitti", "none") as campaign:
            campaign.next_batch(5)
            return_dataset_labels(kitti, 1)
            campaign.import_labels("returned-1")
            campaign.export(root := Path("set"))
            expected = {frame.id: len(frame.boxes) for frame in campaign.training_set()}
        config = EasyDict(yaml.safe_load((root / "custom_dataset.yaml").read_text()))
        classes = ["Car", "Pedestrian", "Cyclist"]
        with pytest.MonkeyPatch.context() as patch:  # It needs a compiled operator, and is unused.
            patch.setattr(
                custom_dataset.CustomDataset, "create_groundtruth_database", lambda *a, **k: 0
            )
            custom_dataset.create_custom_infos(config, classes, root, root, workers=1)
        dataset, loader, _ = build_dataloader(
            config, classes, 1, False, root, workers=0, logger=logging.getLogger(), training=True
        )
        infos = dataset.custom_infos
        assert [len(info["annos"]["name"]) for info in infos] == list(expected.values())
        model_path = checkout / "tools/cfgs/custom_models/second.yaml"
        model_config = EasyDict(yaml.safe_load(model_path.read_text())).MODEL
        for anchor, name in zip(
            model_config.DENSE_HEAD.ANCHOR_GENERATOR_CONFIG, classes, strict=True
        ):
            anchor.class_name = name
        with torch.no_grad():  # spconv's backward pass needs a GPU.
            model = build_network(model_config, len(classes), dataset).train()
            assert model_fn_decorator()(model, next(iter(loader))).loss.isfinite()
