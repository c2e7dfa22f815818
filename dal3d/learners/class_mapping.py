"""The `classes` setting, which maps each predicted class to label names, case-insensitively."""

from collections.abc import Iterable, Mapping

from dal3d.common.config import validate_choice

type ClassMapping = Mapping[str, Iterable[str]]


def build_class_indices(classes: ClassMapping, first_index: int) -> dict[str, int]:
    """Map each case-folded label name in `classes` to its class index, from `first_index` on."""
    indices: dict[str, int] = {}
    for index, (class_name, label_names) in enumerate(classes.items(), first_index):
        if not label_names:
            raise ValueError(f"classes must map {class_name!r} to at least one label name")
        for label_name in label_names:
            if (other_index := indices.setdefault(label_name.casefold(), index)) != index:
                other_class = list(classes)[other_index - first_index]
                raise ValueError(
                    f"classes puts {label_name!r} in both {other_class!r} and {class_name!r}"
                )
    return indices


def validate_class_mapping(classes: ClassMapping, label_names: Iterable[str]) -> None:
    """Raise ValueError if `classes` uses a name that is not in `label_names`."""
    known_names = {name.casefold(): name for name in label_names}
    for members in classes.values():
        for name in members:
            if name.casefold() not in known_names:
                validate_choice("label", name, known_names.values())
