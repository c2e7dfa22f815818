"""Simulated drives, written in the published layouts. numba loads only when rays are cast."""

from dal3d.data.simulation.api import simulate

__all__ = ["simulate"]
