"""A campaign for boxes on small random scans, and an outside detector's files for it."""

from pathlib import Path

import numpy as np

from dal3d.data import Boxes
from dal3d.data.kitti_text import write_lines
from dal3d.loop.campaign import Campaign
from tests.data.data_fixtures import make_scan, write_file
from tests.data.labelling.batch_fixtures import write_box_labels
from tests.loop.campaign.campaign_fixtures import get_file_stem, read_manifest

CAR = (10.0, 2.0, -1.0, 4.0, 1.8, 1.5, 0.25)


def write_scans(directory, indices, first_seed=0):
    for index in indices:
        write_file(Path(directory, f"{index:06}.bin"), make_scan(seed=first_seed + index).tobytes())


def write_three_drives(frame_count=10):
    for drive in range(3):
        write_scans(f"scans/day{drive}", range(frame_count), 100 * drive)


def start_outside(directory="c", **options):
    defaults = {"classes": ["Car"], "test_drives": ["day2"]}
    return Campaign.start(directory, "scans", "kitti", "none", **defaults | options)


def write_predictions(directory, offset=0.0, drives=("day0", "day1", "day2"), name="Car"):
    """Predict `CAR`, moved sideways by `offset`, and a weak box, in each scan of `drives`."""
    x, y, *rest = CAR
    lines = [
        f"{x} {y + offset} {' '.join(map(str, rest))} {name} 0.9",
        f"30 9 -1 4 2 1.5 0 {name} 0.2",
    ]
    for drive in drives:
        for scan in Path("scans", drive).iterdir():
            write_lines(Path(directory, drive, f"{scan.stem}.txt"), lines)
    return directory


def label_batch(campaign, batch):
    """Label `CAR` in each frame of `batch`, import the labels, and return the manifest."""
    rows = read_manifest(batch.folder)
    for row in rows:
        boxes = Boxes.from_arrays(np.array([CAR]), ("Car",))
        write_box_labels(Path(batch.folder), "kitti", get_file_stem(row), boxes)
    campaign.import_labels(batch.folder, accept_untouched=True)
    return rows
