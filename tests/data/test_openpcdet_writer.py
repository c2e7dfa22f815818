import logging

import pytest
import yaml

from dal3d.data import OpenPcdetWriter, open_dataset
from tests.scoring.adapters.checkouts.stubs import OPENPCDET_STUBS, enter_checkout


def test_openpcdet_loads_written_training_set(sample_data, tmp_path):
    frames = open_dataset(sample_data / "astyx")
    writer = OpenPcdetWriter(tmp_path, frames.class_names)
    for frame in frames[:3]:
        writer.write_frame(
            frame.id, frame.points, frame.boxes, "val" if frame == frames[2] else "train"
        )
    writer.write_frame("empty", frames[0].points, frames[0].boxes.take(slice(0)))
    writer.finish()
    with enter_checkout("DAL3D_OPENPCDET", OPENPCDET_STUBS), pytest.MonkeyPatch.context() as patch:
        from easydict import EasyDict
        from pcdet.datasets.custom import custom_dataset

        # Only gt_sampling needs the object database, whose operator is compiled.
        patch.setattr(
            custom_dataset.CustomDataset, "create_groundtruth_database", lambda *_, **__: None
        )
        config = EasyDict(yaml.safe_load((tmp_path / "custom_dataset.yaml").read_text()))
        custom_dataset.create_custom_infos(config, ["Car"], tmp_path, tmp_path, workers=1)
        datasets = [
            custom_dataset.CustomDataset(
                config, ["Car"], is_training, tmp_path, logging.getLogger()
            )
            for is_training in (True, False)
        ]
        batch = datasets[0].collate_batch([datasets[0][0], datasets[0][1]])
        sample = datasets[1][0]
    assert [len(dataset) for dataset in datasets] == [2, 1]
    assert batch["frame_id"].tolist() == frames.ids[:2]
    assert len(batch["voxels"]) > 1000
    boxes = frames[2].boxes
    expected = [
        box for box, name in zip(boxes.values.tolist(), boxes.names, strict=True) if name == "Car"
    ]
    assert sample["gt_boxes"][:, :7].tolist() == expected
