"""Tiny campaigns, annotated from ground truth."""

import csv
import re
from pathlib import Path

import numpy as np

from dal3d.data.layouts.semantic_kitti import RAW_IDS
from dal3d.data.region import compute_region_mask
from dal3d.loop import Strategy
from dal3d.loop.campaign import Campaign
from dal3d.loop.units import group_by_frame
from tests.data.data_fixtures import write_file
from tests.data.labelling.batch_fixtures import get_label_path, write_box_labels
from tests.learners.scenes import make_tiny_learner

DOCS = Path(__file__).parents[3] / "docs"
FAST_STRATEGY = Strategy(select="greedy", scoring={"passes": 2})


def start_campaign(directory, data, **options):
    defaults = {"tool": "semantic-kitti", "learner": make_tiny_learner(), "strategy": FAST_STRATEGY}
    return Campaign.start(directory, data, **defaults | {"labels": False} | options)


def read_example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)[1]


def read_manifest(directory):
    with (Path(directory) / "manifest.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def get_file_stem(row):
    return Path(row["file"]).stem


def annotate_batch(directory, tool, truth, rows=slice(None)):
    """Write the `truth` labels of the manifest `rows` to `directory`, and return their ids."""
    selected_rows = read_manifest(directory)[rows]
    for row in selected_rows:
        frame = truth[row["id"]]
        if tool == "semantic-kitti":
            write_file(
                get_label_path(Path(directory), tool, get_file_stem(row)),
                get_raw_labels(frame).tobytes(),
            )
        else:
            write_box_labels(Path(directory), tool, get_file_stem(row), frame.boxes)
    return [row["id"] for row in selected_rows]


def annotate_regions(directory, truth, region_ids):
    """Edit the batch `directory`: give the points of `region_ids` their `truth` labels."""
    stems = {row["id"]: get_file_stem(row) for row in read_manifest(directory)}
    for frame_id, regions in group_by_frame(region_ids).items():
        path, frame = (
            get_label_path(Path(directory), "semantic-kitti", stems[frame_id]),
            truth[frame_id],
        )
        raw_labels = get_raw_labels(frame)
        if regions:
            mask = compute_region_mask(regions, frame.points).numpy()
            raw_labels = np.where(mask, raw_labels, np.fromfile(path, "<u4"))
        raw_labels.tofile(path)


def get_raw_labels(frame):
    raw_labels = np.array([ids[0] for ids in RAW_IDS.values()])[frame.point_labels.numpy()]
    return (raw_labels | frame.point_instances.numpy() << 16).astype("<u4")


def read_files(directory):
    return {
        p.relative_to(directory): p.read_bytes() for p in Path(directory).rglob("*") if p.is_file()
    }
