import json
import re

import pytest
import torch

from dal3d.data import Boxes
from dal3d.data.labelling import read_return, untouched
from tests.data.labelling.batch_fixtures import (
    BOXES,
    assert_boxes_close,
    export_batch,
    get_label_path,
    write_box_labels,
)

TOOL = "sustechpoints"


def read_type_map(root):
    return json.loads((root / "out" / "obj_type_map.json").read_text())


def test_type_map_omits_builtin_types(tmp_path):
    export_batch(TOOL, tmp_path, [None], ("Car", "Tractor", "Pedestrian", "Tram", "Carriage"))
    assert list(read_type_map(tmp_path)) == ["Tractor", "Carriage"]


def test_type_map_uses_median_prelabel_size(tmp_path):
    values = torch.tensor(
        [[9.0 * index, 0, 0, length, 2, 3, 0] for index, length in enumerate((3, 4, 20))]
    )
    export_batch(TOOL, tmp_path, [Boxes(values, ("Tractor",) * 3)], ("Tractor",))
    assert read_type_map(tmp_path)["Tractor"]["size"] == [4, 2, 3]


@pytest.mark.parametrize(
    ("class_name", "expected_size"),
    [
        ("car", [4.5, 1.8, 1.5]),
        ("Cyclist", [1.8, 0.6, 1.7]),
        ("TrafficCone", [0.4, 0.4, 0.7]),
        ("human.pedestrian.adult", [0.7, 0.6, 1.7]),
        ("Tractor", [4.5, 1.8, 1.5]),
    ],
)
def test_type_map_uses_typical_size_without_prelabels(class_name, expected_size, tmp_path):
    export_batch(TOOL, tmp_path, [None], (class_name,))
    assert [item["size"] for item in read_type_map(tmp_path).values()] == [expected_size]


def test_type_names_are_css_identifiers_and_round_trip(tmp_path):
    class_names = ("3-wheeler", "bus/coach", "bus coach", "bus&coach", "vehicle.car", "-1")
    boxes = Boxes(BOXES.values[:1] + torch.arange(6.0)[:, None] / 10, class_names)
    batch = export_batch(TOOL, tmp_path, [boxes], class_names)
    type_names = list(read_type_map(tmp_path))
    assert len(type_names) == len(class_names)
    assert all(re.fullmatch(r"[A-Za-z_][\w-]*", name) for name in type_names)
    objects = json.loads(get_label_path(tmp_path / "out", TOOL, batch.frames[0].name).read_text())
    assert [item["obj_type"] for item in objects] == type_names
    returned = read_return(tmp_path / "out", batch)
    assert_boxes_close(returned[0].boxes, boxes)
    assert untouched(returned) == set(returned)

    # Batches of earlier releases have the class names themselves as type names.
    write_box_labels(tmp_path / "out", TOOL, batch.frames[0].name, boxes)
    assert_boxes_close(read_return(tmp_path / "out", batch)[0].boxes, boxes)
