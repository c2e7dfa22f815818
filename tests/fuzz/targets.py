"""Fuzzers by name. Each takes a `random.Random` and a directory, and raises on a finding."""

from tests.fuzz import kernels, recordings, scans, stored, texts

GROUPS = {
    "scans": scans.TARGETS,
    "recordings": recordings.TARGETS,
    "texts": texts.TARGETS,
    "stored": stored.TARGETS,
    "kernels": kernels.TARGETS,
}
TARGETS = {name: target for group in GROUPS.values() for name, target in group.items()}
