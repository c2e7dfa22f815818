"""Semantic segmentation of range images: networks, augmentations and losses."""
