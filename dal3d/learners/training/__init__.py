"""The training loop and its batch loader."""
