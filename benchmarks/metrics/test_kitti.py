"""KITTI's AP of a real detector on the val split, beside reading the same files."""

from functools import partial

from dal3d.metrics import kitti_ap


def test_kitti_ap_val_split(compare, sample_data):
    labels, results = sample_data / "kitti-object/training/label_2", sample_data / "kitti-results/a"

    def read_files():
        paths = (results / "data").iterdir()
        return [(path.read_bytes(), (labels / path.name).read_bytes()) for path in paths]

    compare("kitti_ap", {"dal3d": partial(kitti_ap, labels, results), "reading": read_files}, 2)
