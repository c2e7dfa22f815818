"""Class names that match regardless of case and spacing, and their display colours."""

import colorsys
import unicodedata
from collections.abc import Mapping, Sequence


class UnknownClassError(ValueError):
    """A label has a class name that is neither in the class list nor renamed."""


def normalise_class_name(name: str) -> str:
    """Case-fold and strip `name`. Inner spaces become underscores, as in KITTI's files."""
    return "_".join(unicodedata.normalize("NFC", name).casefold().split())


class ClassNames:
    """A validated list of class `names`. `renames` maps other names to names in the list."""

    def __init__(self, names: Sequence[str], renames: Mapping[str, str] | None = None) -> None:
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"class_names must be a list of strings, got {names!r}")
        if not names:
            raise ValueError("class_names must name at least one class, got none")
        self.names = tuple(name.strip() for name in names)
        self._name_by_key: dict[str, str] = {}
        for name in self.names:
            if not (name and name.isprintable()):
                raise ValueError(f"class_names must be printable and not blank, got {name!r}")
            if (key := normalise_class_name(name)) in self._name_by_key:
                raise ValueError(
                    "class_names must differ by more than case and spaces, "
                    f"got {self._name_by_key[key]!r} and {name!r}"
                )
            self._name_by_key[key] = name
        self._name_by_key |= {
            normalise_class_name(old_name): self.get_canonical_name(new_name)
            for old_name, new_name in (renames or {}).items()
        }

    def __contains__(self, name: str) -> bool:
        return normalise_class_name(name) in self._name_by_key

    def get_canonical_name(self, name: str) -> str:
        """Return the list's spelling of `name`, or raise UnknownClassError."""
        if (canonical_name := self._name_by_key.get(normalise_class_name(name))) is None:
            expected = ", ".join(self.names)
            raise UnknownClassError(f"unknown class {name[:80]!r}; expected {expected}")
        return canonical_name


def compute_class_colour(class_index: int) -> tuple[int, ...]:
    """Compute 8-bit RGB for `class_index`. Golden-ratio steps separate the hues at any count."""
    rgb = colorsys.hsv_to_rgb(class_index * 0.618034 % 1, 0.75, 1)
    return tuple(round(255 * channel) for channel in rgb)


def format_class_colour(class_index: int) -> str:
    """Format the colour of `class_index` as #rrggbb."""
    return f"#{bytes(compute_class_colour(class_index)).hex()}"
