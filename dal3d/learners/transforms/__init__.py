"""Batch transforms: preprocessing and augmentation on the device of their input."""

from dal3d.learners.transforms.images import crop_randomly
from dal3d.learners.transforms.range_images import AUGMENTATIONS, augment_range_images
from dal3d.learners.transforms.scans import augment_scans, project_scans

__all__ = [
    "AUGMENTATIONS",
    "augment_range_images",
    "augment_scans",
    "crop_randomly",
    "project_scans",
]
