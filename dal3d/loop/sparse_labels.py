"""Frames that keep few labelled points in memory, without a value for every other point."""

import torch

from dal3d.data import AnnotatedFrame, Annotation, Frame


def attach_sparse_labels(frame: Frame, annotation: Annotation) -> AnnotatedFrame:
    """Return `frame` with the point labels `annotation`, of which only the coverage is stored."""
    assert annotation.classes is not None
    assert annotation.instances is not None
    indices, point_count = annotation.coverage.nonzero()[:, 0].int(), len(annotation.origins)
    columns = [c[indices] for c in (annotation.origins, annotation.classes, annotation.instances)]

    def expand_labels() -> Annotation:
        origins, classes, instances = (
            torch.zeros(point_count, dtype=column.dtype).index_put_((indices,), column)
            for column in columns
        )
        return Annotation(origins, classes, instances)

    return AnnotatedFrame.wrap(frame, labels=expand_labels)
