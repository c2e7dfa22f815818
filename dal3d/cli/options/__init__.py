"""Options that several commands share, each group with the code that interprets it."""
