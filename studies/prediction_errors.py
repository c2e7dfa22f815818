"""Measure how many of a detector's errors lie in the frames that `score_predictions` ranks first.

    python studies/prediction_errors.py SAMPLE_DATA [--sequences even]

SAMPLE_DATA has `kitti-tracking`, `kitti-results` and `kitti-object`. An error is a missed or false
car at confidence 0.5; centres match within 2 m, and boxes on vans and DontCare regions are ignored.
The picks are the best 3% of frames, at least a second apart. The score's constants were chosen on
the even tracking sequences, so the odd ones are the test.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import dal3d
from dal3d.data import open_dataset
from dal3d.data.label_files.kitti import parse_kitti_rows, read_tracking_rows
from dal3d.data.text_files import read_lines
from dal3d.scoring import read_predictions

DETECTORS = {"pointrcnn": "logits", "pvrcnn": "probs"}
PICKED_FRACTION = 0.03
MATCH_METRES = 2.0
RESAMPLE_COUNT = 1000
IMAGE_BOX, GROUND, SCORE = slice(3, 7), [10, 12], 14  # Columns of `KittiRows.table`.


@dataclass
class Truth:
    """For N frames: the sequence, the time in seconds, the errors and the labelled cars."""

    groups: np.ndarray
    times: np.ndarray
    errors: np.ndarray
    cars: np.ndarray


def count_errors(labels, results, threshold):
    """Return one frame's missed plus false cars, and its labelled cars."""
    cars, vans = (labels.table[labels.names == name][:, GROUND] for name in ("Car", "Van"))
    regions = labels.table[labels.names == "DontCare", IMAGE_BOX]
    boxes = results.table[(results.names == "Car") & (results.table[:, SCORE] >= threshold)]
    is_missed, false_count = np.ones(len(cars), bool), 0
    for box in boxes[np.argsort(-boxes[:, SCORE])]:
        distances = np.where(is_missed, np.linalg.norm(cars - box[GROUND], axis=1), np.inf)
        if distances.min(initial=np.inf) < MATCH_METRES:
            is_missed[distances.argmin()] = False
            continue
        low, high = np.split(box[IMAGE_BOX], 2)
        overlaps = (np.minimum(regions[:, 2:], high) - np.maximum(regions[:, :2], low)).clip(0)
        is_van = (np.linalg.norm(vans - box[GROUND], axis=1) < MATCH_METRES).any()
        false_count += not (is_van or (overlaps.prod(1) > (high - low).prod() / 2).any())
    return is_missed.sum() + false_count, len(cars)


def load_tracking_truth(root, detector, frames):
    counts, threshold = [], 0.0 if DETECTORS[detector] == "logits" else 0.5
    for sequence in dict.fromkeys(frames.drives):
        label_frames, _, labels = read_tracking_rows(root / f"training/label_02/{sequence}.txt")
        result_frames, _, results = read_tracking_rows(root / f"results/{detector}/{sequence}.txt")
        counts += [
            count_errors(labels[label_frames == index], results[result_frames == index], threshold)
            for index in range(frames.drives.count(sequence))
        ]
    times = np.array([frame.time for frame in frames])
    return Truth(np.array(frames.drives), times, *np.array(counts).T)


def load_object_truth(root, detector, ids):
    """Return the truth of KITTI object frames. Each is its own group, with no spacing."""
    directories = root / "kitti-object/training/label_2", root / f"kitti-results/{detector}/data"
    counts = []
    for frame_id in ids:
        paths = (directory / f"{frame_id}.txt" for directory in directories)
        counts.append(count_errors(*(parse_kitti_rows(p, read_lines(p)) for p in paths), 0.5))
    return Truth(np.arange(len(ids)), np.zeros(len(ids)), *np.array(counts).T)


def compute_baselines(cars):
    """Return the number of boxes and the entropy of the confidences in each frame of `cars`."""
    p = cars.confidences.astype(float).clip(1e-7, 1 - 1e-7)
    weights = {"number of boxes": p >= 0.5, "entropy": -p * np.log(p) - (1 - p) * np.log(1 - p)}
    return {name: np.bincount(cars.box_rows, w, len(cars)) for name, w in weights.items()}


def count_flicker(cars, poses):
    """Count the boxes with none within 2 m in the previous or next frame, and the reverse."""
    cars = cars.filter_boxes(cars.confidences >= 0.5)
    centres = [
        boxes[:, :3] @ pose[:2, :3].T + pose[:2, 3]
        for boxes, pose in zip(np.split(cars.values, cars.offsets[1:-1]), poses, strict=True)
    ]
    counts = np.zeros(len(cars))
    for index in range(1, len(cars)):
        if cars.drives[index] == cars.drives[index - 1]:
            differences = centres[index][:, None] - centres[index - 1]
            is_near = np.linalg.norm(differences, axis=2) < MATCH_METRES
            counts[index - 1 : index + 1] += (~is_near.any(0)).sum() + (~is_near.any(1)).sum()
    return counts


def score_at_2_hz(cars, frames):
    """Score every fifth frame as a drive of its own, for each of the five phases."""
    values = np.zeros(len(frames))
    phases = np.array([int(frame_id[-6:]) % 5 for frame_id in frames.ids])
    for phase in range(5):
        subset = frames.subset(np.array(frames.ids)[phases == phase].tolist())
        values[phases == phase] = dal3d.score_predictions(cars, data=subset).values.numpy()
    return values


def rank_with_spacing(values, truth):
    """Return the frames by descending `values`, without those within a second of a better one."""
    ranked, times_by_group = [], defaultdict(list)
    for row in np.lexsort((np.random.default_rng(0).random(len(values)), -values)):
        times = times_by_group[truth.groups[row]]
        if all(abs(truth.times[row] - time) > 0.999 for time in times):
            times.append(truth.times[row])
            ranked.append(row)
    return np.array(ranked)


def format_lifts(ranked, truth):
    """Format the errors a frame and a car of the first of `ranked`, over those of all frames.

    The 95% intervals come from resampling the groups and picking again.
    """
    names, groups = np.unique(truth.groups, return_inverse=True)
    uniform = np.full(len(names), 1 / len(names))
    resamples = np.random.default_rng(0).multinomial(len(names), uniform, RESAMPLE_COUNT)
    lifts = []
    for copies in (np.ones(len(names), int), *resamples):
        weights = copies[groups]
        picks = np.repeat(ranked, weights[ranked])[: round(PICKED_FRACTION * weights.sum())]
        ratio = truth.errors[picks].sum() / (weights @ truth.errors)
        car_fraction = truth.cars[picks].sum() / (weights @ truth.cars)
        lifts.append((ratio * weights.sum() / len(picks), ratio / car_fraction))
    lows, highs = np.quantile(lifts[1:], [0.025, 0.975], axis=0)
    cells = zip(lifts[0], lows, highs, strict=True)
    return " | ".join(f"{lift:.2f} ({low:.1f}-{high:.1f})" for lift, low, high in cells)


def print_table(title, truth, rankings):
    print(
        f"\n{title}: {len(truth.cars):,} frames, with {truth.errors.mean():.2f} errors and "
        f"{truth.cars.mean():.2f} cars each\n\n| score | errors a frame | errors a car |\n|-|-|-|"
    )
    for name, ranked in rankings.items():
        print(f"| {name} | {format_lifts(ranked, truth)} |")


def measure_tracking(root, parity):
    frames = open_dataset(root)
    frames = frames.subset(i for i in frames.ids if int(i[:4]) % 2 == parity)
    models = {
        name: read_predictions(root / "results" / name, kind).match(frames.ids)
        for name, kind in DETECTORS.items()
    }
    for name, other_name in zip(models, reversed(models), strict=True):
        truth, cars = load_tracking_truth(root, name, frames), models[name].rename_classes(["Car"])
        scores = dal3d.score_predictions(cars, data=frames)
        two_models = [cars, models[other_name]]
        values = compute_baselines(cars) | {
            "count of flicker": count_flicker(cars, scores.poses.numpy()),
            "dal3d": scores.values,
            "dal3d, no poses": dal3d.score_predictions(cars).values,
            "dal3d, at 2 Hz": score_at_2_hz(cars, frames),
            "dal3d, two models": dal3d.score_predictions(
                two_models, data=frames, classes=["Car"]
            ).values,
            **{f"all classes: {key}": v for key, v in compute_baselines(models[name]).items()},
            "all classes: count of flicker": count_flicker(models[name], scores.poses.numpy()),
            "all classes: dal3d": dal3d.score_predictions(models[name], data=frames).values,
            "all classes: dal3d, equal weights": dal3d.score_predictions(
                models[name], data=frames, classes=models[name].class_names
            ).values,
            "the true errors": truth.errors,
        }
        rankings = {key: rank_with_spacing(np.asarray(v), truth) for key, v in values.items()}
        picks = dal3d.select(scores, round(3 * PICKED_FRACTION * len(scores)))
        rankings["dal3d.select's default"] = np.array(list(map(scores.ids.index, picks)))
        print_table(name, truth, rankings)


def measure_objects(root):
    for name in ("a", "b"):
        cars = read_predictions(root / "kitti-results" / name).rename_classes(["Car"])
        other = root / "kitti-results" / {"a": "b", "b": "a"}[name]
        truth = load_object_truth(root, name, cars.ids)
        values = compute_baselines(cars) | {
            "dal3d": dal3d.score_predictions(cars).values,
            "dal3d, two models": dal3d.score_predictions([cars, other], classes=["Car"]).values,
            "the true errors": truth.errors,
        }
        rankings = {key: rank_with_spacing(np.asarray(v), truth) for key, v in values.items()}
        print_table(f"KITTI object, detector {name}", truth, rankings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample_data", type=Path)
    parser.add_argument("--sequences", choices=("even", "odd"), default="odd")
    arguments = parser.parse_args()
    measure_tracking(arguments.sample_data / "kitti-tracking", int(arguments.sequences == "odd"))
    if arguments.sequences == "odd":
        measure_objects(arguments.sample_data)
