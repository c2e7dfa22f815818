"""Simulated scores, and real poses."""

import dataclasses

import torch

from dal3d import Scores
from dal3d.data import open_dataset
from dal3d.selection import unscored


def make_named_scores(*values, **fields):
    return Scores(
        list("abcdefg"[: len(values)]), torch.tensor(values, dtype=torch.float32), **fields
    )


def make_poses(positions):
    positions = torch.as_tensor(positions, dtype=torch.float64)
    poses = torch.eye(4, dtype=torch.float64).repeat(len(positions), 1, 1)
    poses[:, : positions.shape[1], 3] = positions
    return poses


def make_simulated_scores(
    frame_count,
    *,
    seed=0,
    embedding_size=8,
    class_count=4,
    drive_length=50,
    pass_count=5,
    prefix="",
):
    """Return `frame_count` scores with every field; values drift slowly along each drive."""
    generator = torch.Generator().manual_seed(seed)
    drive_count = -(-frame_count // drive_length)

    def sample_random_walk(columns):
        steps = torch.randn(drive_count, drive_length, columns, generator=generator)
        steps[:, 1:] *= 0.1
        return steps.cumsum_(1).flatten(0, 1)[:frame_count]

    rates = (
        (0.5 * sample_random_walk(class_count).clamp(-12, 12)).exp()
        * 4
        * 0.3 ** torch.arange(class_count)
    )
    boxes = torch.poisson(rates, generator)
    logits = (
        torch.randn(frame_count, pass_count, class_count, generator=generator)
        + sample_random_walk(class_count)[:, None]
    )
    names = [f"{prefix}{drive:04}" for drive in range(drive_count)]
    return Scores(
        [f"{names[i // drive_length]}/{i % drive_length:06}" for i in range(frame_count)],
        (0.3 * sample_random_walk(1)[:, 0].clamp(-12, 12)).exp(),
        embedding=sample_random_walk(embedding_size),
        box_count=boxes.sum(1).int(),
        box_histogram=boxes,
        class_scores=boxes * torch.rand(frame_count, class_count, generator=generator),
        probabilities=logits.softmax(2) if pass_count else None,
        drives=[names[i // drive_length] for i in range(frame_count)],
        times=torch.arange(frame_count, dtype=torch.float64) % drive_length / 10,
        poses=make_poses(10 * sample_random_walk(2)),
    )


def load_all_poses(directory, drives=None):
    """Return the frames of a SemanticKITTI `directory` unscored, including poses without scans."""
    frames = []
    for drive, frame in {frame.drive: frame for frame in open_dataset(directory)}.items():
        if drives is None or drive in drives:
            lines = frame.path.parent.with_name("times.txt").read_text().split()
            for name in (f"{index:06}" for index in range(len(lines))):
                path = frame.path.with_stem(name)
                frames.append(dataclasses.replace(frame, id=f"{drive}/{name}", path=path))
    return unscored(frames)


def measure_spacing(scores, picks):
    """Return the metres from each of `picks`, and from each frame, to its drive's nearest pick."""
    picks, pick_gaps, coverage = set(picks), [], []
    for drive in dict.fromkeys(scores.drives):
        rows = [row for row, name in enumerate(scores.drives) if name == drive]
        positions = scores.poses[rows, :3, 3]
        picked = positions[[scores.ids[row] in picks for row in rows]]
        coverage.append(torch.cdist(positions, picked).amin(1))
        pick_gaps.append(torch.cdist(picked, picked).fill_diagonal_(torch.inf).amin(1))
    return torch.cat(pick_gaps), torch.cat(coverage)
