"""A campaign's stored labels: their files, and their history."""
