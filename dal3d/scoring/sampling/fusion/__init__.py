"""Rewrites that make a layer behind a dropout cost less than T evaluations."""
