"""Region scores of a synthetic drive."""

import torch

from dal3d.scoring import RegionIds, Scores

CLASS_NAMES = ["road", "building", "pole"]


def make_region_scores(frame_count=12, side=10, step=None, class_count=3, seed=0):
    """Return `side` ** 2 columns of 2 m for each frame; with `step`, metres between their poses.

    One region in 50 has the last class, and the others are of any other class.
    """
    generator = torch.Generator().manual_seed(seed)
    frame_ids, count = [f"00/{index:06}" for index in range(frame_count)], frame_count * side**2
    axis = torch.arange(side, dtype=torch.int32) - side // 2
    cells = torch.cartesian_prod(axis, axis).repeat(frame_count, 1)
    frame_indices = torch.arange(frame_count, dtype=torch.int32).repeat_interleave(side**2)
    points = torch.empty(count).log_normal_(3.5, 1.5, generator=generator).clamp(1, 30_000).ceil()
    classes = torch.randint(class_count - 1, (count,), generator=generator)
    classes[::50] = class_count - 1
    histogram = torch.zeros(count, class_count, dtype=torch.int16)
    histogram[torch.arange(count), classes] = points.short()
    poses = None
    if step is not None:
        poses = torch.eye(4, dtype=torch.float64).repeat(frame_count, 1, 1)
        yaws = 0.1 * torch.arange(frame_count)
        poses[:, 0, 0] = poses[:, 1, 1] = yaws.cos()
        poses[:, 1, 0], poses[:, 0, 1] = yaws.sin(), -yaws.sin()
        poses[:, 0, 3] = 1e6 + step * torch.arange(frame_count, dtype=torch.float64)
    return Scores(
        RegionIds(frame_ids, frame_indices, cells, 2.0),
        torch.rand(count, generator=generator) * points,
        histogram=histogram,
        embedding=torch.randn(count, 16, generator=generator, dtype=torch.float16),
        point_counts=points.int(),
        class_names=CLASS_NAMES if class_count == len(CLASS_NAMES) else None,
        settings={"aggregate": "sum"},
        frames=Scores(
            frame_ids, torch.zeros(frame_count), drives=["00"] * frame_count, poses=poses
        ),
    )
