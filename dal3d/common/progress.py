"""Progress bars."""

import sys
from collections.abc import Iterable
from typing import Any, cast

from tqdm import tqdm


def make_progress_bar[T](
    items: Iterable[T] | None = None, description: str | None = None, **options: Any
) -> "tqdm[T]":
    """Return a `tqdm` with `options`. Off a terminal it updates every 30 s, to keep logs short."""
    interval = 0.2 if sys.stderr and sys.stderr.isatty() else 30
    options |= {"desc": description, "mininterval": interval, "maxinterval": 60}
    return cast("tqdm[T]", tqdm(items, **options))
