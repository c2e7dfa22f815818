"""Reduce Monte Carlo passes to acquisition scores and statistics for each frame."""
