"""Argument validation, packing and allocation that the operators share."""
