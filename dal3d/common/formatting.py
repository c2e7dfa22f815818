"""Formatting of numbers, for the terminal and the report."""


def format_count(count: float, noun: str) -> str:
    """Return the rounded `count` with the singular `noun`, as in "1,200 boxes"."""
    suffix = "" if round(count) == 1 else "es" if noun.endswith(("x", "ch")) else "s"
    return f"{count:,.0f} {noun}{suffix}"


def format_percent(fraction: float) -> str:
    return f"{fraction:z.0%}"
