"""Picking one batch from the pool."""
