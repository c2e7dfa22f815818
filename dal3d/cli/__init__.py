"""The `dal3d` command. Commands import lazily, so `--help` loads neither torch nor NumPy."""

from dal3d.cli.app import main

__all__ = ["main"]
