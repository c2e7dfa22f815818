import numpy as np
import pytest
import torch

from dal3d.data import Boxes
from dal3d.metrics import Confusion, Evaluation, MeanCurve, average_precision
from dal3d.metrics.outcomes import OutcomeCounts, compute_metric, summarise_counts, take_class

NAMES = ["unlabelled", "car", "tram", "pole"]


def compute_pooled(outcomes, metric):
    counts = summarise_counts(outcomes.select_columns(metric).sum(0), metric)
    return compute_metric(counts, outcomes.class_names, metric)


def test_counts_reproduce_confusion_metrics():
    truth, predicted = np.random.default_rng(0).integers([[[3]], [[4]]], size=(2, 5, 40))
    frames = [Confusion.of(*pair, 4, 0) for pair in zip(truth, predicted, strict=True)]
    evaluation = Evaluation.from_confusions({}, NAMES, torch.stack([c.counts for c in frames]))
    outcomes = OutcomeCounts.from_bytes(evaluation.count_outcomes(list("babca")).to_bytes())
    assert outcomes.drives == ["a", "b", "c"]
    expected = sum(frames[1:], frames[0])
    for metric in "accuracy", "balanced_accuracy", "miou", "miou_present":
        assert compute_pooled(outcomes, metric) == pytest.approx(getattr(expected, metric))
    assert compute_pooled(outcomes, "iou.tram") == pytest.approx(expected.iou[2].item())
    assert outcomes.select_columns("box_mse") is None


def test_balanced_predictions_apply_to_recall_only():
    evaluation = Evaluation.from_classes({}, NAMES, [1, 1, 2], [1, 1, 1], [0, 0, 1], [1, 2, 2])
    outcomes = evaluation.count_outcomes(["a", "b"])
    assert compute_pooled(outcomes, "accuracy") == pytest.approx(2 / 3)
    assert compute_pooled(outcomes, "balanced_accuracy") == 0.75


def test_counts_reproduce_average_precision():
    generator, labels, detections = torch.manual_seed(0), [], []
    for _ in range(20):
        values = torch.tensor([[8.0 * index, 0, 0, 4, 2, 2, 0] for index in range(6)])
        labels.append(Boxes(values[:5], ("car",) * 3 + ("tram",) * 2))
        values = values + torch.rand(6, 7, generator=generator) * torch.tensor([1.0] * 3 + [0] * 4)
        scores = torch.rand(6, generator=generator)
        detections.append(Boxes(values, ("car",) * 3 + ("tram",) * 2 + ("pole",), scores=scores))
    outcomes = Evaluation.from_boxes({}, labels, detections).count_outcomes(list("ab") * 10)
    for metric, mode, iou in ("ap_0.5", "bev", 0.5), ("ap_3d_0.3", "3d", 0.3):
        expected = [
            average_precision(
                [take_class(boxes, "values", name) for boxes in labels],
                *([take_class(b, f, name) for b in detections] for f in ("values", "scores")),
                mode=mode,
            )[iou]
            for name in ("car", "tram")
        ]
        assert compute_pooled(outcomes, metric) == pytest.approx(np.mean(expected), abs=0.003)
    assert compute_pooled(outcomes, "class_ap_0.1.tram") == 1


def test_pooled_ap_ignores_calibration_between_models():
    values = torch.tensor([[0.0, 0, 0, 4, 2, 2, 0], [9, 0, 0, 4, 2, 2, 0]])
    labels = [Boxes(values[:1], ("car",))]
    outcomes = [
        [
            Evaluation.from_boxes(
                {}, labels, [Boxes(values, ("car",) * 2, scores=scores)]
            ).count_outcomes([drive])
        ]
        for drive, scores in zip("ab", torch.tensor([[0.9, 0.8], [0.3, 0.2]]), strict=True)
    ]
    assert MeanCurve.from_outcomes([([10], [1])] * 2, outcomes, "ap_0.5").values[0, 0] == 1


def test_pooling_weights_objects_equally_across_folds():
    """Check that a fold's only tram, which is missed, does not count as much as the other's 9."""
    outcomes = [
        [Evaluation.from_classes({}, NAMES, truth, predicted, [0] * 10).count_outcomes([drive])]
        for drive, truth, predicted in [
            ("a", [1] * 9 + [2], [1] * 10),
            ("b", [1] + [2] * 9, [1] + [2] * 9),
        ]
    ]
    curve = MeanCurve.from_outcomes([([10], [0.5]), ([10], [1])], outcomes, "balanced_accuracy")
    assert curve.values[:3, 0].tolist() == pytest.approx([0.95, 1, 0.5])
