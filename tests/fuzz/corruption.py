"""Random corruptions of files, and the error contract of readers."""

import json
import math
import re

from tests.data.data_fixtures import TEXT_VARIANTS

_TOKENS = (
    *("", "0", "-1", "1", "7", "0.5", "1e9", "1000000000", "4294967296", "1e39", "1e999", "nan"),
    *("inf", "1,5", "1.2.3", "--1", "0x10", "1\u00b2", "9" * 5000, "x", "#", '"', "<", "\n", "\0"),
    *("1 1", "\u0663", "list", "Total"),
)
_NUMBERS = (0, 1, 255, 10**8, 10**9, 2**31, 2**32 - 1)
_VALUES = (None, True, 0, -1, 0.5, 10**5, 10**9, 10**400, 1e300, math.nan, "", "abc", [], [[]], {})


def vary_text_format(rng, text):
    """Apply a random meaning-preserving transformation to `text`."""
    return rng.choice(list(TEXT_VARIANTS.values()))(text)


def corrupt_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 5))):
        offset, length = rng.randrange(len(data) + 1), rng.choice((1, 1, 2, 4, 16))
        match rng.randrange(5):
            case 0 | 1:
                data[offset : offset + 1] = rng.randbytes(1)
            case 2:
                data[offset : offset + 4] = rng.choice(_NUMBERS).to_bytes(
                    4, rng.choice(("little", "big"))
                )
            case 3:
                del data[offset : offset + length]
            case 4:
                data[offset:offset] = rng.randbytes(length)
    return bytes(data)


def corrupt_text(rng, text):
    """Replace a token of `text`, delete or duplicate a line, or truncate it."""
    lines = text.splitlines(keepends=True)
    if not text.strip():
        return rng.choice(_TOKENS)
    match rng.randrange(6):
        case 0:
            return text[: rng.randrange(len(text))]
        case 1:
            del lines[rng.randrange(len(lines))]
        case 2:
            lines.insert(rng.randrange(len(lines)), rng.choice(lines))
        case _:
            token = rng.choice(list(re.finditer(r"[^\s<>,;]+", text)))
            return text[: token.start()] + rng.choice(_TOKENS) + text[token.end() :]
    return "".join(lines)


def try_read(read, path, content):
    """Write `content` to `path` and return `read()`; None if its ValueError names the file."""
    path.unlink(missing_ok=True)  # Overwriting makes some file systems wait for the disk.
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    try:
        return read()
    except ValueError as error:
        if not str(error).startswith(str(path.parent)):
            raise
        return None


def corrupt_json(rng, text):
    """Delete one value of the JSON `text`, or replace it with a value of any type."""
    root = parent = [json.loads(text)]
    key = 0
    while isinstance(child := parent[key], list | dict) and child and rng.random() < 0.85:
        parent, key = (
            child,
            rng.choice(list(child) if isinstance(child, dict) else range(len(child))),
        )
    if parent is not root and rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = rng.choice(_VALUES)
    return json.dumps(root[0])
