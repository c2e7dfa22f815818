"""Helpers that every layer may use. Importing them loads no torch."""
