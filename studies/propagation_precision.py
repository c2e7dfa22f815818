"""Print the precision and coverage of label propagation, as the table in docs/regions.md.

usage: python studies/propagation_precision.py SEMANTIC_KITTI

The first scan of each sequence is the source, and the next nine are the targets.
"""

import itertools
import sys

import torch

from dal3d.data import AnnotatedFrame, Annotation, Frame, open_dataset
from dal3d.data.propagation import LabelPropagator

GAPS = {"1": (1,), "2 to 4": (2, 3, 4), "5 to 9": (5, 6, 7, 8, 9)}
REGION_SIZE = 2.0
REGION_SHARE = 0.05


def sample_regions(frame: Frame, generator: torch.Generator) -> Frame:
    """Return `frame` with the labels of a random REGION_SHARE of its columns."""
    columns = (frame.points[:, :2] / REGION_SIZE).floor().unique(dim=0, return_inverse=True)[1]
    is_labelled = torch.rand(int(columns.max()) + 1, generator=generator) < REGION_SHARE
    annotation = Annotation.from_point_labels(frame.point_labels).restrict(is_labelled[columns])
    return AnnotatedFrame.wrap(frame, labels=annotation)


def count_outcomes(source: Frame, targets: list[Frame], class_count: int) -> torch.Tensor:
    """Count correct labels, propagated labels and `source`'s labels by class, over `targets`."""
    propagator, counts = LabelPropagator([source]), torch.zeros(3, class_count)
    source_labels = source.point_labels
    for target in targets:
        counts[2] += source_labels[source_labels > 0].bincount(minlength=class_count)
        if (annotation := propagator.propagate(target)) is not None:
            truth, labels = target.point_labels, annotation.point_labels
            is_covered = (labels > 0) & (truth > 0)
            counts[0] += labels[is_covered & (labels == truth)].bincount(minlength=class_count)
            counts[1] += labels[is_covered].bincount(minlength=class_count)
    return counts


def main(data_directory: str) -> None:
    frames, generator = open_dataset(data_directory), torch.Generator().manual_seed(0)
    drives = [list(group) for _, group in itertools.groupby(frames, lambda frame: frame.drive)]
    sources = {
        "Whole scan": [drive[0] for drive in drives],
        f"{REGION_SHARE:.0%} of its regions": [sample_regions(d[0], generator) for d in drives],
    }
    print("| source | scans later | precision | mean over classes | coverage |")
    print("| --- | --- | --- | --- | --- |")
    for (name, drive_sources), (gap_name, gaps) in itertools.product(sources.items(), GAPS.items()):
        correct, propagated, labelled = sum(
            count_outcomes(source, [drive[gap] for gap in gaps], len(frames.class_names))
            for source, drive in zip(drive_sources, drives, strict=True)
        )
        precision, class_mean = correct.sum() / propagated.sum(), (correct / propagated).nanmean()
        coverage = propagated.sum() / labelled.sum()
        print(f"| {name} | {gap_name} | {precision:.1%} | {class_mean:.1%} | {coverage:.0%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
