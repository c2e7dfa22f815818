"""Plots of plain data. Each draws on `ax`, or on a new pyplot figure, and returns the axes."""

from dal3d.report.plots.classes import plot_class_counts, plot_class_queries, plot_class_rounds
from dal3d.report.plots.curves import plot_curves, plot_efficiency
from dal3d.report.plots.drives import plot_timeline, plot_trajectory
from dal3d.report.plots.embedding import plot_tsne
from dal3d.report.plots.objects import plot_objects
from dal3d.report.plots.scans import plot_image, plot_points

__all__ = [
    "plot_class_counts",
    "plot_class_queries",
    "plot_class_rounds",
    "plot_curves",
    "plot_efficiency",
    "plot_image",
    "plot_objects",
    "plot_points",
    "plot_timeline",
    "plot_trajectory",
    "plot_tsne",
]
