"""Parsers for the text files that accompany scans."""

from pathlib import Path
from xml.etree import ElementTree

from dal3d.data.limits import MAX_TEXT_BYTES, MAX_TEXT_VALUE, check_file_size


def read_text(path: Path) -> str:
    """Read `path` as UTF-8, without its BOM. A file over `MAX_TEXT_BYTES` is rejected."""
    check_file_size(path, MAX_TEXT_BYTES)
    try:
        # Not utf-8-sig, which decodes a file truncated within its BOM as empty.
        text = path.read_bytes().decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: expected UTF-8 text ({error}); save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> list[tuple[int, list[str]]]:
    """Read `path`, and apply `split_lines`."""
    return split_lines(read_text(path))


def split_lines(text: str) -> list[tuple[int, list[str]]]:
    """Return (line number, tokens) for each line of `text` except blanks and comments."""
    lines = enumerate(map(str.split, text.splitlines()), 1)
    return [(number, tokens) for number, tokens in lines if tokens and tokens[0][0] != "#"]


def parse_xml(text: str) -> ElementTree.Element:
    """Parse `text` and return its root element. Entity declarations are rejected."""
    # Either can make a small file expand without bound.
    if "<!ENTITY" in text or "<!ATTLIST" in text:
        raise ValueError("declares XML entities or attributes, which are not supported")
    try:
        return ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise ValueError(f"is truncated, or not XML: {error}") from error


def parse_numbers(
    tokens: list[str], allowed_counts: tuple[int, ...], path: Path, line: int
) -> list[float]:
    """Parse `tokens` as finite numbers; their count must be in `allowed_counts`.

    `path` and `line` locate the tokens in error messages.
    """
    try:
        if len(tokens) not in allowed_counts:
            expected = " or ".join(map(str, allowed_counts))
            raise ValueError(
                f"expected {expected} number(s) separated by spaces, got {len(tokens)}"
            )
        values = list(map(float, tokens))
        for value in values:
            if not abs(value) < MAX_TEXT_VALUE:
                raise ValueError(f"expected finite numbers under {MAX_TEXT_VALUE:g}, got {value}")
    except ValueError as error:
        raise ValueError(f"{path}, line {line}: {error}") from error
    return values


def read_table(path: Path, *allowed_counts: int) -> list[list[float]]:
    """Parse each line of `path` as numbers; their count must be in `allowed_counts`."""
    return [parse_numbers(tokens, allowed_counts, path, line) for line, tokens in read_lines(path)]
