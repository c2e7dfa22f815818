"""Score a pool of frames by a model's uncertainty.

`api` validates the options, `job` coordinates the ranks and `runner` scores one rank's shard.
Batches flow from `pool` through `model` and `sampling` to `acquisition` and `results`.
"""

from dal3d.scoring.acquisition.options import ScoreOptions
from dal3d.scoring.acquisition.registry import register_aggregate, register_score
from dal3d.scoring.api import score_pool
from dal3d.scoring.frame_ids import FrameId, validate_unique_ids
from dal3d.scoring.model.ensembles import checkpoint_ensemble
from dal3d.scoring.model.prediction import Prediction
from dal3d.scoring.pool.collate import collate_samples, move_to_device
from dal3d.scoring.predictions.api import score_predictions
from dal3d.scoring.predictions.boxes import PredictedBoxes
from dal3d.scoring.predictions.reader import read_detectors, read_predictions
from dal3d.scoring.predictions.tracks import assign_tracks
from dal3d.scoring.results.accumulator import FrameError
from dal3d.scoring.results.frame_metadata import FrameMetadata
from dal3d.scoring.results.region_ids import RegionIds
from dal3d.scoring.results.resume import SettingsMismatchError, TemporaryResumeDirectory
from dal3d.scoring.results.scores import Scores, concatenate_scores
from dal3d.scoring.sampling.predict import mc_predict
from dal3d.scoring.sampling.programs.compilation import enable_auto_compile

__all__ = [
    "FrameError",
    "FrameId",
    "FrameMetadata",
    "PredictedBoxes",
    "Prediction",
    "RegionIds",
    "ScoreOptions",
    "Scores",
    "SettingsMismatchError",
    "TemporaryResumeDirectory",
    "assign_tracks",
    "checkpoint_ensemble",
    "collate_samples",
    "concatenate_scores",
    "enable_auto_compile",
    "mc_predict",
    "move_to_device",
    "read_detectors",
    "read_predictions",
    "register_aggregate",
    "register_score",
    "score_pool",
    "score_predictions",
    "validate_unique_ids",
]
