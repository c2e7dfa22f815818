"""Synthetic study results, and a reader for the CSV files in a page."""

import base64
import csv
import io
import re

from dal3d.data import Frame
from dal3d.loop import BatchRecord, LabelStatus, RoundRecord, Store
from dal3d.selection import Pick

RANDOM = [0.5, 0.6, 0.7, 0.8, 0.9]
BETTER = [0.5, 0.7, 0.8, 0.9, 0.9]


def write_study(directory, curves, *, level=0.8, ids=None, finished=True, boxes=None, classes="ab"):
    """Store `curves` [strategy][seed][round] as a study. Each round adds 10 frames of 2 boxes."""
    ids = ids or [f"{number:03}" for number in range(60)]
    with Store(directory) as store, store.transaction():
        store.add_frames(Frame(frame_id, frame_id[:2], directory) for frame_id in ids)
        for name, seeds in curves.items():
            for seed, values in enumerate(seeds):
                run = store.add_run(name, seed, {})
                for number, value in enumerate(values):
                    batch_ids = ids[10 * number : 10 * number + 10]
                    picks = [
                        Pick(frame_id, 1.0, 1.0, f"{frame_id} is new.") for frame_id in batch_ids
                    ]
                    store.add_batch(run, BatchRecord(number, None, 10, 0), picks)
                    store.add_events(run, dict.fromkeys(batch_ids, LabelStatus()))
                    metrics = {"miou": value, "iou": {classes[0]: value + 0.1, classes[1]: 0.2}}
                    frame_count = 10 * number + 10
                    cost = frame_count * (boxes or {}).get(name, 2)
                    store.set_round(
                        run, RoundRecord(number, frame_count, cost, metrics, ("missing",))
                    )
                if finished:
                    store.finish_run(run, "rounds", None)
        baselines = dict.fromkeys(curves, "random" if "random" in curves else None)
        measure = {"levels": [] if level is None else [level], "full": False}
        store.set_note("study", {"baselines": baselines, "measure": measure})
    return directory


def read_download(page, name):
    (text,) = re.findall(rf'download="{name}" href="data:text/csv;base64,([^"]*)"', page)
    return list(csv.DictReader(io.StringIO(base64.b64decode(text).decode("utf-8-sig"), newline="")))
