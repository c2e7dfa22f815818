"""Put scores from a few passes on the scale of scores from all passes.

BALD from few passes is biased low. All frames also share their masks, so similar frames have
similar errors. A ridge regression on the frames that have both scores corrects for both.
"""

import dataclasses

import torch
from torch import Tensor

from dal3d.scoring.results.scores import Scores, get_frame_positions, merge_scores

_RIDGE_PENALTY = 1.0  # For groups of features whose rows have a mean squared norm of 1.
_SCORE_FEATURE_WEIGHT = 3.0  # Larger weights are penalised less.
_LINEAR_FRACTION = 0.05  # The transform is logarithmic above this fraction of the mean score.
_MIN_DEVIATION_FRACTION = 0.1  # Keeps rounding errors in a constant feature small.


class ScoreCalibrator:
    """Estimates the scores from all passes of the frames in `screened`, which had few passes."""

    def __init__(self, screened: Scores) -> None:
        self._screened, frames = screened, screened.get_frame_scores()
        groups = [frames.embedding]
        if frames.histogram is not None:
            groups.append(frames.histogram.sqrt())
        if frames.class_scores is not None:
            magnitudes = frames.class_scores.abs()
            groups.append((magnitudes / magnitudes.sum(1, keepdim=True)).nan_to_num().sqrt())
        if frames.embedding is not None:
            deviations = frames.embedding.std(0, correction=0)
            groups[0] = frames.embedding / (
                deviations + _MIN_DEVIATION_FRACTION * deviations.mean()
            )
        features = [_normalize_group(group) for group in groups if group is not None]
        self._features = torch.cat([torch.empty(len(frames), 0), *features], 1)

    def merge_refined(self, refined: Scores, margin: float = 0) -> Scores:
        """Return the `refined` frames, which had all passes, and the others with estimates.

        Each estimate is raised by `margin` times its standard error.
        """
        screened, frames = self._screened, self._screened.get_frame_scores()
        rows = torch.searchsorted(get_frame_positions(screened), get_frame_positions(refined))
        if not len(rows):
            return screened
        targets = refined.get_frame_scores().components
        factors = {
            name: self._estimate_factors(values, rows, targets[name], margin)
            for name, values in frames.components.items()
        }
        # The score of `class_scores` and `maps`. Stored components have lost their order.
        first = next(factors[name] for name in screened.settings["score"] if name in factors)
        class_scores, class_targets = frames.class_scores, refined.get_frame_scores().class_scores
        if class_scores is not None and class_targets is not None:
            class_scores = _calibrate_classes(class_scores * first[:, None], rows, class_targets)
        frames = dataclasses.replace(
            frames,
            components={name: values * factors[name] for name, values in frames.components.items()},
            class_scores=class_scores,
            maps=frames.maps and list(map(torch.mul, frames.maps, first)),
        )
        if (regions := screened.regions) is not None:
            components = screened.components.items()
            scaled = {name: t * factors[name][regions.frame_indices] for name, t in components}
            frames = dataclasses.replace(screened, frames=frames, components=scaled)
        return merge_scores([refined, frames])

    def _estimate_factors(
        self, values: Tensor, rows: Tensor, targets: Tensor, margin: float
    ) -> Tensor:
        """Return the factor [N] for each of `values`, given the `targets` of some `rows`."""
        unit = _LINEAR_FRACTION * float(values.abs().mean())
        if not unit:
            return torch.ones_like(values)
        scaled = (values / unit).asinh()
        score_feature = _SCORE_FEATURE_WEIGHT * _normalize_group(scaled[:, None])
        is_informative = values[rows] != 0  # A zero, as of an empty frame, cannot be scaled.
        rows, targets = rows[is_informative], targets[is_informative]
        if not len(rows):
            return torch.ones_like(values)
        errors = (targets.double() / unit).asinh() - scaled[rows]
        features = torch.cat([score_feature, self._features], 1)
        features -= features[rows].mean(0)
        inputs, centred = features[rows].double(), errors - errors.mean()
        covariance = (inputs.T @ inputs + _RIDGE_PENALTY * torch.eye(inputs.shape[1])).inverse()
        weights = covariance @ (inputs.T @ centred)
        corrections = float(errors.mean()) + features @ weights.float()
        corrections = corrections.clamp(float(errors.min()), float(errors.max()))
        variance = float((centred @ (centred - inputs @ weights)).clamp(min=0)) / len(rows)
        corrections += variance / 2  # The mean of a log-normal error exceeds its median.
        if margin:  # Frames unlike the refined ones are less certain.
            leverages = torch.linalg.vecdot(features @ covariance.float(), features).clamp(min=0)
            corrections += margin * (variance * (1 + leverages)).sqrt()
        estimates = (scaled + corrections).sinh() * unit
        return (estimates / values).nan_to_num(1, 1, 1).clamp(min=0)


def _calibrate_classes(class_scores: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    """Give the classes of `class_scores` [N, C] the proportions that `targets` has at `rows`.

    Each frame keeps its sum. A few masks can double a rare class's score in all frames, and a
    selector that balances classes would then prefer every frame that lacks passes.
    """
    magnitudes = class_scores.abs()
    prior = magnitudes.sum(0) / magnitudes.count_nonzero(0)  # One typical frame, at a ratio of 1.
    ratios = ((targets.abs().sum(0) + prior) / (magnitudes[rows].sum(0) + prior)).nan_to_num(1)
    return (
        class_scores * ratios * (magnitudes.sum(1) / (magnitudes @ ratios)).nan_to_num(1)[:, None]
    )


def _normalize_group(features: Tensor) -> Tensor:
    """Centre `features` [N, K], and scale them to a mean squared row norm of 1."""
    centred = (features - features.mean(0)).float()
    return (centred / centred.square().sum(1).mean().sqrt()).nan_to_num(0, 0, 0)
