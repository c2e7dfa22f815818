"""Campaigns: the loop with human annotators as the oracle."""

from dal3d.loop.campaign.campaign import Campaign
from dal3d.loop.campaign.config import DEFAULT_LEARNERS
from dal3d.loop.campaign.file_scorer import PredictionFiles
from dal3d.loop.campaign.labels.store import get_labels_path
from dal3d.loop.campaign.reader import CampaignView, ExportedBatch
from dal3d.loop.campaign.status import AnnotationCost, CampaignStatus, compute_status
from dal3d.loop.campaign.updates.importer import ImportSummary

__all__ = [
    "DEFAULT_LEARNERS",
    "AnnotationCost",
    "Campaign",
    "CampaignStatus",
    "CampaignView",
    "ExportedBatch",
    "ImportSummary",
    "PredictionFiles",
    "compute_status",
    "get_labels_path",
]
