import shutil

import numpy as np

from dal3d.data import open_dataset
from tests.data.data_fixtures import make_scan, write_file


def test_sequence_has_benchmark_classes_poses_and_splits(tmp_path):
    sequence = tmp_path / "Rellis-3D/00000"
    for sensor, name in np.broadcast([["os1"], ["vel"]], ["000000", "000001"]):
        write_file(sequence / f"{sensor}_cloud_node_kitti_bin/{name}.bin", make_scan(3))
        label_path = sequence / f"{sensor}_cloud_node_semantickitti_label_id/{name}.label"
        write_file(label_path, np.array([7, 3, 34], "<u4"))
    write_file(sequence / "poses.txt", "1 0 0 0 0 1 0 0 0 0 1 0\n1 0 0 2 0 1 0 0 0 0 1 0\n")
    write_file(sequence.with_name("pt_val.lst"), "00000/os1_cloud_node_kitti_bin/000001.bin x\n")
    for directory in (*sequence.parents[:2], sequence, sequence / "vel_cloud_node_kitti_bin"):
        frames = open_dataset(directory)
        assert frames.ids == ["00000/000000", "00000/000001"]
        names = [frames.class_names[label] for label in frames[0].point_labels]
        assert names == ["ignored", "grass", "rubble"]
    (frame,) = open_dataset(tmp_path, split="val")
    assert (frame.path.parent.name[:3], frame.pose[0, 3]) == ("os1", 2)
    shutil.rmtree(frame.path.parent)
    assert open_dataset(tmp_path)[0].path.parent.name == "vel_cloud_node_kitti_bin"
