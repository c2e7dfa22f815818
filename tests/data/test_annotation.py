import itertools
from pathlib import Path

import pytest
import torch

from dal3d.data import AnnotatedFrame, Annotation, Boxes, Frame, LabelOrigin

FRAME = Frame("a", "", Path("a.bin"))
ORIGINS = LabelOrigin.PRELABEL, LabelOrigin.PROPAGATED, LabelOrigin.PERSON


def make_boxes(name):
    return Boxes(torch.ones(1, 7), (name,))


@pytest.mark.parametrize(("first", "second"), list(itertools.product(ORIGINS, repeat=2)))
def test_merge_prefers_higher_origin_then_later(first, second):
    earlier = Annotation.from_point_labels([1, 1, -1, -1], [7, 7, 7, 7], first)
    merged = earlier.merge(Annotation.from_point_labels([-1, 2, 2, -1], [9, 9, 9, 9], second))
    assert merged.classes.tolist() == [1, 2 if second >= first else 1, 2, 0]
    assert merged.instances.tolist() == [7, 9 if second >= first else 7, 9, 0]
    assert merged.origins.tolist() == [first, max(first, second), second, LabelOrigin.NONE]
    boxes = Annotation.from_boxes(make_boxes("a"), first)
    boxes = boxes.merge(Annotation.from_boxes(make_boxes("b"), second)).boxes
    assert boxes.names == ("b" if second >= first else "a",)


def test_annotated_frame_hides_prelabels():
    annotation = Annotation.from_point_labels([3] * 4, [5] * 4, LabelOrigin.PRELABEL)
    annotation = annotation.merge(Annotation.from_point_labels([0, 1, -1, -1], [0, 4, 0, 0]))
    propagated = Annotation.from_point_labels([2, 2, 2, -1], origin=LabelOrigin.PROPAGATED)
    frame = AnnotatedFrame.wrap(FRAME, labels=lambda: annotation.merge(propagated))
    assert frame.point_labels.tolist() == [0, 1, 2, -1]
    assert frame.point_instances.tolist() == [0, 4, 0, 0]
    assert [Annotation.from_frame(frame).count_points(origin) for origin in ORIGINS] == [1, 1, 2]
    prelabels = Annotation.from_boxes(make_boxes("a"), LabelOrigin.PRELABEL)
    assert AnnotatedFrame.wrap(FRAME, labels=prelabels).boxes is None


def test_annotation_rejects_other_shapes():
    annotation = Annotation.from_point_labels([1, 2])
    with pytest.raises(ValueError, match="expected labels of 2 points, got boxes"):
        annotation.merge(Annotation.from_boxes(make_boxes("a")))
    with pytest.raises(ValueError, match=r"mask must be \[2\], got \[1\]"):
        annotation.restrict(torch.tensor([True]))
    with pytest.raises(ValueError, match="labels must be integers"):
        Annotation.from_point_labels([0.5])
