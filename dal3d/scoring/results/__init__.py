"""Accumulate, store and resume the scores of a pool."""
