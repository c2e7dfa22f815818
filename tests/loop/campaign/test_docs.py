import re
import shlex
import shutil
from pathlib import Path

import pytest

from dal3d.data import Boxes, open_dataset
from dal3d.loop.campaign import Campaign
from tests.data.data_fixtures import make_scan, write_file
from tests.data.labelling.batch_fixtures import BOXES, create_zip, write_box_labels
from tests.loop.campaign.campaign_fixtures import get_file_stem, read_example, read_manifest


@pytest.fixture(autouse=True)
def scans(scratch):
    for number in range(30):
        write_file(
            Path("scans", f"drive{number // 5}", f"{number}.bin"), make_scan(seed=number).tobytes()
        )


def copy_and_annotate(directory, tool, name, destination):
    shutil.copytree(directory, destination)
    write_box_labels(
        Path(destination),
        tool,
        get_file_stem(read_manifest(destination)[0]),
        Boxes(BOXES.values[:1], (name,)),
    )


def test_campaign_shell_example_runs(run):
    output = ""
    for line in read_example("campaigns.md", "sh").splitlines():
        if "export.zip" in line:
            copy_and_annotate("roads/batches/001", "cvat", "Cyclist", "export")
            create_zip(Path("export").absolute())
        output += run(*shlex.split(line)[1:]).out
    assert re.search(r"sent +19\nlabelled +1\n", output)
    assert open_dataset("labelled", split="train")[0].boxes.names == ("Cyclist",)


def test_campaign_python_example_runs():
    before, after = read_example("campaigns.md", "python").split("\n\nwith Campaign(")
    exec(before, names := {})
    copy_and_annotate(names["batch"].folder, "kitti", "tractor", "returned")
    exec(f"with Campaign({after}", names)
    with Campaign("fields") as campaign:
        assert campaign.labelled()[0].boxes.names == ("Tractor",)


def test_labelling_python_example_runs():
    exec(read_example("labelling-tools.md", "python"), names := {})
    assert (len(names["unedited"]), names["labels"]) == (2, {})
