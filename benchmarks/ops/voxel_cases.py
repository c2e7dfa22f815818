"""Input scans for the voxel benchmarks, and the grouping shared by their torch baselines."""

import math

import torch

SIZES = ["1,000 points", "a scan", "a shuffled scan", "ten times a scan"]
BATCH_SIZE = 16


def make_rotated_copies(scan, count):
    """Return `count` copies of `scan`, rotated about z so that they occupy different voxels."""
    copies = []
    for i in range(count):
        cos, sin = math.cos(2 * math.pi * i / count), math.sin(2 * math.pi * i / count)
        copy = scan.clone()
        copy[:, :2] = scan[:, :2] @ torch.tensor([[cos, sin], [-sin, cos]])
        copies.append(copy)
    return copies


def make_scan_variant(scan, size):
    match size:
        case "1,000 points":
            return scan[::124].clone()
        case "a shuffled scan":
            return scan[torch.randperm(len(scan), generator=torch.Generator().manual_seed(0))]
        case "ten times a scan":
            return torch.cat(make_rotated_copies(scan, 10))
    return scan


def make_batch(scan, device):
    """Return copies of `scan` as a list, and for torch as concatenated points and scan indices."""
    scans = [copy.to(device) for copy in make_rotated_copies(scan, BATCH_SIZE)]
    return (
        scans,
        torch.cat(scans),
        torch.arange(BATCH_SIZE, device=device).repeat_interleave(len(scan)),
    )


def sort_groups(keys):
    """Return the stable order of `keys`, each sorted key's group, and group sizes and starts."""
    keys, order = keys.sort(stable=True)
    _, group, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
    return order, group, counts, counts.cumsum(0) - counts


def rank_by_first_appearance(firsts, point_count):
    """Return each group's rank, given the index of its first point in `firsts`."""
    is_first = torch.zeros(point_count, dtype=torch.int32, device=firsts.device).index_fill_(
        0, firsts, 1
    )
    return is_first.cumsum(0)[firsts] - 1
