import json
import math
import re
from dataclasses import replace

import pytest

from dal3d.data.labelling import UnknownClassError, read_return, untouched
from tests.data.data_fixtures import write_file
from tests.data.labelling.batch_fixtures import (
    BOX_TOOLS,
    BOXES,
    NO_BOXES,
    POINT_CLASSES,
    assert_boxes_close,
    create_zip,
    export_batch,
    get_label_path,
)


def test_cvat_import_rejects_interpolated_boxes(tmp_path):
    batch = export_batch("cvat", tmp_path, [BOXES])
    path = get_label_path(tmp_path / "out", "cvat", batch.frames[0].name)
    content = json.loads(path.read_text())
    content["objects"][1]["tags"] = [{"name": "keyframe", "value": "false"}]
    with pytest.raises(ValueError, match=r"a track interpolated a Traffic cone.*draw only shapes"):
        read_return(write_file(path, json.dumps(content)), batch)
    content["objects"][1]["tags"].append({"name": "outside", "value": "true"})
    (returned,) = read_return(write_file(path, json.dumps(content)), batch)
    assert_boxes_close(returned.boxes, BOXES.take(slice(1)))


@pytest.mark.parametrize("tags", [[], [{"name": "outside", "value": "true"}]])
def test_cvat_import_rejects_shared_object_key(tags, tmp_path):
    batch = export_batch("cvat", tmp_path, [BOXES])
    path = get_label_path(tmp_path / "out", "cvat", batch.frames[0].name)
    content = json.loads(path.read_text())
    content["objects"] = [content["objects"][0] | {"tags": tags}]
    content["figures"][1]["objectKey"] = content["figures"][0]["objectKey"]
    with pytest.raises(ValueError, match=rf"{re.escape(path.name)}: 2 boxes share the object"):
        read_return(write_file(path, json.dumps(content)), batch)


def format_elements(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def format_list(items):
    return format_elements(count=len(items)) + "".join(f"<item>{item}</item>" for item in items)


def write_kitti_raw(directory, boxes_by_name, keyframe_names=()):
    """Write CVAT's Kitti Raw export of `boxes_by_name`; `keyframe_names` have tracks' boxes."""
    tracklets = []
    for number, (frame_name, boxes) in enumerate(boxes_by_name.items()):
        for name, box in zip(boxes.names, boxes.values.tolist(), strict=True):
            x, y, z, length, width, height, yaw = box
            keyframe = int(frame_name in keyframe_names)
            pose = format_elements(tx=x, ty=y, tz=z, rx=0, ry=0, rz=yaw)
            pose += format_elements(truncation=0, occlusion_kf=keyframe)
            tracklet = format_elements(objectType=name, h=width, w=length, l=height)
            tracklet += format_elements(first_frame=number, poses=format_list([pose]))
            tracklets.append(tracklet)
    frame_list = "".join(f"{number} {name}\n" for number, name in enumerate(boxes_by_name))
    write_file(directory / "frame_list.txt", frame_list)
    content = format_elements(boost_serialization=format_elements(tracklets=format_list(tracklets)))
    return write_file(directory / "tracklet_labels.xml", content)


@pytest.mark.parametrize("tool", BOX_TOOLS)
@pytest.mark.parametrize("container", ["directory", "zip", "file"])
def test_kitti_raw_import_preserves_geometry_and_frames(tool, container, tmp_path):
    batch, directory = export_batch(tool, tmp_path, [None, BOXES, None, None]), tmp_path / "raw"
    names = [entry.name for entry in batch.frames]
    path = write_kitti_raw(directory, {names[3]: BOXES, names[1]: NO_BOXES, names[2]: NO_BOXES})
    paths = {"directory": directory, "zip": create_zip(directory), "file": path}
    returned = read_return(paths[container], batch)
    assert [frame.id for frame in returned] == ["drive/1", "drive/2", "drive/3"]
    assert_boxes_close(returned[2].boxes, BOXES)
    # CVAT lists frames that nobody opened, and may never have loaded the pre-labels.
    assert untouched(returned) == set(returned[:2])


def test_kitti_raw_import_converts_rolled_cuboid_to_upright_box(tmp_path):
    batch, car = export_batch("cvat", tmp_path, [None]), BOXES.take(slice(1))
    rolled = replace(car, values=car.values[:, [0, 1, 2, 3, 5, 4, 6]])
    path = write_kitti_raw(tmp_path / "raw", {batch.frames[0].name: rolled})
    rotation = format_elements(rx=math.pi / 2, ry=0.6, rz=0)
    write_file(path, re.sub("<rx>.*</rz>", rotation, path.read_text()))
    assert_boxes_close(read_return(path, batch)[0].boxes, car)


def test_kitti_raw_import_rejects_box_after_keyframe(tmp_path):
    batch = export_batch("cvat", tmp_path, [None] * 3)
    names = [entry.name for entry in batch.frames]
    path = write_kitti_raw(tmp_path / "raw", dict.fromkeys(names, BOXES), names[:1])
    with pytest.raises(ValueError, match=f"may have interpolated a Car into {names[1]}"):
        read_return(path, batch)
    boxes_by_name = dict(zip(names, (BOXES, NO_BOXES, BOXES), strict=True))
    write_kitti_raw(tmp_path / "raw", boxes_by_name, names[:1])
    assert [len(frame.boxes) for frame in read_return(path, batch)] == [2, 0, 2]


@pytest.mark.parametrize(
    ("file_name", "pattern", "replacement", "message"),
    [
        ("frame_list.txt", "first_", "other_", "unknown frame"),
        ("frame_list.txt", "^0 ", "", "line 1: expected a frame number and a name"),
        ("frame_list.txt", "(.+)", r"\1\n\1", "line 2: repeats"),
        ("tracklet_labels.xml", "<first_frame>0", "<first_frame>7", "has a box in frame 7"),
        ("tracklet_labels.xml", "<count>2", "<count>3", "<tracklets> has 2 items"),
        ("tracklet_labels.xml", "<tx>12.5", "<tx>nan", "expected a number in each <tx>"),
        ("tracklet_labels.xml", "<l>1.5", "<l>0", "box 1: expected a finite centre"),
        ("tracklet_labels.xml", "</tracklets>.*", "", "is truncated"),
        ("tracklet_labels.xml", ">Car<", ">Bus<", "unknown class 'Bus'"),
    ],
)
def test_kitti_raw_import_error_names_file(file_name, pattern, replacement, message, tmp_path):
    batch, path = export_batch("cvat", tmp_path, [None]), tmp_path / "raw" / file_name
    write_kitti_raw(path.parent, {batch.frames[0].name: BOXES})
    write_file(path, re.sub(pattern, replacement, path.read_text()))
    with pytest.raises(ValueError, match=rf"raw\.zip/raw/{file_name}[:,] {message}") as error:
        read_return(create_zip(path.parent), batch)
    assert isinstance(error.value, UnknownClassError) == ("unknown class" in message)


def test_kitti_raw_import_rejects_second_label_file(tmp_path):
    batch = export_batch("cvat", tmp_path, [BOXES])
    write_kitti_raw(tmp_path / "out", {batch.frames[0].name: NO_BOXES})
    with pytest.raises(ValueError, match=r"is also in .*\.pcd\.json"):
        read_return(tmp_path / "out", batch)


def test_kitti_raw_import_rejects_batch_of_point_labels(tmp_path):
    batch = export_batch("semantic-kitti", tmp_path, [None], POINT_CLASSES)
    path = write_kitti_raw(tmp_path / "raw", {batch.frames[0].name: BOXES})
    with pytest.raises(ValueError, match="was exported for point labels"):
        read_return(path, batch)


def test_import_ignores_tracklets_without_frame_list(tmp_path):
    batch = export_batch("cvat", tmp_path, [BOXES])
    path = write_kitti_raw(tmp_path / "drive", {"0000000000": BOXES})
    path.with_name("frame_list.txt").unlink()
    assert len(read_return(tmp_path, batch)) == 1
    with pytest.raises(ValueError, match=r"contains no label files.*frame_list\.txt"):
        read_return(path, batch)
