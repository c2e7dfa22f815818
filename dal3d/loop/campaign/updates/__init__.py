"""Changes to a campaign's labels and states: imports, and manual edits."""
