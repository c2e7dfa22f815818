from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from dal3d.data import Annotation, Frame, Region
from dal3d.data.labelling import Batch, read_return, untouched, write_batch
from tests.data.data_fixtures import write_file
from tests.data.labelling.batch_fixtures import POINT_CLASSES, get_label_path

TOOL = "semantic-kitti"
CAR, ROAD, SURROUNDINGS = 10, 40, 299
REGIONS = [Region("a", (0, 0), 2.0), "a@2m:2:0"]  # Points 0 and 1, and points 4 and 5.


@pytest.fixture
def frame(tmp_path):
    points = np.array([[x + 0.5, 1, -1, 0.5] for x in range(8)], "<f4")
    return Frame("a", "", write_file(tmp_path / "a.bin", points.tobytes()))


def export_regions(frame, directory, prelabels):
    """Return the manifest as stored and loaded again, and the path of the label file."""
    batch = write_batch(TOOL, directory, [frame], POINT_CLASSES, [prelabels], regions=REGIONS)
    return Batch.from_json(batch.to_json()), get_label_path(directory, TOOL, batch.frames[0].name)


def test_export_marks_surroundings_and_keeps_scan(frame, tmp_path):
    batch, path = export_regions(frame, tmp_path / "out", torch.ones(8, dtype=torch.int64))
    assert np.fromfile(path, "<u4").tolist() == [CAR, CAR, SURROUNDINGS, SURROUNDINGS] * 2
    assert (tmp_path / "out" / batch.frames[0].scan).read_bytes() == frame.path.read_bytes()
    label_map = ElementTree.parse(tmp_path / "out" / "labels.xml").getroot()
    assert label_map[-1].findtext("id") == str(SURROUNDINGS)
    returned = read_return(tmp_path / "out", batch)
    assert untouched(returned) == set(returned)


def test_import_covers_labelled_regions_and_changed_points(frame, tmp_path):
    batch, path = export_regions(frame, tmp_path / "out", None)
    assert len(untouched(read_return(tmp_path / "out", batch))) == 1
    np.array([CAR, 0, SURROUNDINGS, ROAD, 0, 0, 0, SURROUNDINGS], "<u4").tofile(path)
    (returned,) = read_return(tmp_path / "out", batch)
    assert returned.point_labels.tolist() == [1, 0, -1, 2, -1, -1, -1, -1]


def test_export_reserves_instance_ids_of_surroundings(frame, tmp_path):
    earlier = Annotation.from_point_labels([-1, -1, 1, 1, -1, -1, -1, -1], [0, 0, 3, 7, 0, 0, 0, 0])
    export_regions(frame, tmp_path / "out", earlier)
    assert f"{CAR}:7" in (tmp_path / "out" / "instances.txt").read_text().split()


@pytest.mark.parametrize(
    ("tool", "region", "message"),
    [
        ("cvat", "a@2m:0:0", "cvat labels boxes in whole frames, and cannot take regions"),
        (TOOL, "b@2m:0:0", "must be columns of frames"),
        (TOOL, "a@region:3", "must be columns of frames"),
    ],
)
def test_export_rejects_unsupported_regions(frame, tmp_path, tool, region, message):
    with pytest.raises(ValueError, match=message):
        write_batch(tool, tmp_path / "out", [frame], POINT_CLASSES, regions=[region])
    assert not (tmp_path / "out").exists()


def test_manifest_rejects_later_format_version():
    with pytest.raises(ValueError, match=r"format version 99.*upgrade dal3d"):
        Batch.from_json('{"version": 99}')
