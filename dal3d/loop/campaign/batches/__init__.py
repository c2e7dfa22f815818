"""A batch: its budget, its files, and their atomic publication."""
