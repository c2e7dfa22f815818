"""Studies and campaigns of format version 1 keep the classes that their release read."""

import json
import shutil
from pathlib import Path

import pytest

from dal3d.data import open_dataset
from dal3d.data.layouts.semantic_kitti import RAW_IDS
from dal3d.loop import make_study, run_study
from dal3d.loop.campaign import Campaign
from tests.learners.scenes import write_drive

STORED = Path(__file__).parents[1] / "stored"
# That release ignored both: the first has only SemanticKITTI's ids.
LABEL_MAPS = {
    "labels.xml": "<config><label><id>10</id><name>vine</name></label></config>",
    "map.yaml": "labels: {0: void, 10: vine}\nlearning_map: {0: 0, 10: 1}",
}


@pytest.mark.parametrize("name", LABEL_MAPS)
def test_version_1_study_resumes_with_its_classes(tmp_path, name):
    root = shutil.copytree(STORED / "version-1-study", tmp_path / "stored")
    (root / "data" / name).write_text(LABEL_MAPS[name])
    assert open_dataset(root / "data").class_names == ("ignored", "vine")
    study = make_study(json.loads((root / "expected.json").read_text())["tables"], root)
    for _ in range(2):  # The first run replaces the stored note.
        with run_study(study, root / "study", device="cpu", progress=False) as results:
            assert len(results.rounds(results.run("bald"))) == 2
            assert results.open_frames().class_names == tuple(RAW_IDS)


def test_version_1_campaign_keeps_its_classes(tmp_path):
    root = shutil.copytree(STORED / "points-version-1", tmp_path / "stored")
    write_drive(root / "scans", "00", 1)
    with Campaign(root / "campaign") as campaign:
        (source,) = campaign.get_sources()
        for raw_id, class_names in (10, tuple(RAW_IDS)), (7, ("ignored", "vine")):
            (root / "scans/labels.xml").write_text(
                LABEL_MAPS["labels.xml"].replace("10", str(raw_id))
            )
            assert source.open_frames(root / "scans").class_names == class_names
