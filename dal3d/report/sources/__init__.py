"""Cached read access to a study or a campaign, and the summary of each."""
