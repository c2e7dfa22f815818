"""The active learning loop and its stored state, with studies and campaigns built on it."""

from dal3d.loop.config import (
    SCORING_OPTIONS,
    CostUnit,
    LoopConfig,
    QueryConfig,
    StartConfig,
    StopConfig,
    Strategy,
)
from dal3d.loop.data_source import DataConfig, compute_data_fingerprint
from dal3d.loop.evaluation import MetricConfig, flatten_metrics
from dal3d.loop.loop import Loop
from dal3d.loop.oracle import GroundTruthOracle, LabelStatus, Oracle, count_boxes
from dal3d.loop.scorers import ModuleScorer, Scorer, Trainer
from dal3d.loop.storage.schema import BatchRecord, EventRecord, PickRecord, RoundRecord, RunRecord
from dal3d.loop.storage.writer import LockBusyError, Store
from dal3d.loop.study.config import Study, make_study, read_study
from dal3d.loop.study.results import AreaRow, DistilledSubset, Results, SavingsRow
from dal3d.loop.study.runner import run_study

__all__ = [
    "SCORING_OPTIONS",
    "AreaRow",
    "BatchRecord",
    "CostUnit",
    "DataConfig",
    "DistilledSubset",
    "EventRecord",
    "GroundTruthOracle",
    "LabelStatus",
    "LockBusyError",
    "Loop",
    "LoopConfig",
    "MetricConfig",
    "ModuleScorer",
    "Oracle",
    "PickRecord",
    "QueryConfig",
    "Results",
    "RoundRecord",
    "RunRecord",
    "SavingsRow",
    "Scorer",
    "StartConfig",
    "StopConfig",
    "Store",
    "Strategy",
    "Study",
    "Trainer",
    "compute_data_fingerprint",
    "count_boxes",
    "flatten_metrics",
    "make_study",
    "read_study",
    "run_study",
]
