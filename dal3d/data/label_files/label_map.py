"""The classes of point labels: point_labeler's `labels.xml`, or a YAML file's `learning_map`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.limits import MAX_YAML_BYTES, check_file_size
from dal3d.data.scan import Array
from dal3d.data.text_files import parse_xml, read_text

# Names for the class of unlabelled points.
IGNORE_NAMES = ("ignored", "ignore", "unlabeled", "unlabelled", "void", "background", "unknown")
# As `classes`, it finds the label map as 0.1.0 did, for the studies and campaigns that it stored.
VERSION_1_LABEL_MAP = "format version 1"
_YAML_SUFFIXES = (".yaml", ".yml")
_YAML_SECTIONS = ("labels", "labels_16", "learning_map", "learning_map_inv", "learning_ignore")
_RAW_ID_COUNT = 1 << 16


@dataclass(frozen=True)
class LabelMap:
    """Class `names` and each one's `raw_ids` in label files. Class 0 is ignored in training."""

    names: tuple[str, ...]
    raw_ids: tuple[tuple[int, ...], ...]

    @classmethod
    def from_dict(cls, raw_ids: Mapping[str, tuple[int, ...]]) -> Self:
        return cls(tuple(raw_ids), tuple(raw_ids.values()))

    def to_class_indices(self, raw_labels: Array, path: Path) -> Array:
        """Convert `raw_labels` [N], read from `path`, to int64 indices into `names`."""
        labels = _build_lookup(self.raw_ids).take(raw_labels, mode="wrap")
        if labels.min(initial=0) < 0:
            known_ids = tuple(raw_id for group in self.raw_ids for raw_id in group)
            raise ValueError(
                f"{path}: expected the class ids {known_ids[:64]}, got "
                f"{np.unique(raw_labels[labels < 0])[:8].tolist()}; name your own in a labels.xml "
                "or a YAML file with a learning_map, in the data set's root directory"
            )
        return labels


@lru_cache
def _build_lookup(raw_ids: tuple[tuple[int, ...], ...]) -> Array:
    lookup = np.full(_RAW_ID_COUNT, -1, np.int64)
    for class_index, group in enumerate(raw_ids):
        lookup[list(group)] = class_index
    return lookup


def find_label_map(directories: list[Path]) -> Path | None:
    """Find a `labels.xml`, or else a YAML file with a `learning_map`, in the first that has one."""
    for directory in directories:
        if (path := directory / "labels.xml").is_file():
            return path
        paths = [
            path
            for path in sorted(directory.glob("[!.]*.y*ml"))
            if path.suffix in _YAML_SUFFIXES
            and path.is_file()
            and path.stat().st_size <= MAX_YAML_BYTES
            and b"learning_map" in path.read_bytes()
        ]
        if len(paths) > 1:
            raise ValueError(
                f"{directory}: {paths[0].name} and {paths[1].name} both have a learning_map; "
                "choose one with classes=PATH (--label-map), or remove the other"
            )
        if paths:
            return paths[0]
    return None


def read_label_map(path: Path) -> LabelMap:
    """Read the `labels.xml` or YAML file `path`."""
    is_yaml = path.suffix.lower() in _YAML_SUFFIXES
    if is_yaml:
        check_file_size(path, MAX_YAML_BYTES)
    text = read_text(path)
    with prefix_errors_with_path(path):
        classes = _parse_yaml_classes(text) if is_yaml else _parse_xml_classes(text)
        if not 1 < len(classes) == len(dict(classes)):
            names = [name[:80] for name, _ in classes[:64]]
            raise ValueError(f"expected unique class names, and one that is not ignored: {names}")
    return LabelMap.from_dict(dict(classes))


def _parse_xml_classes(text: str) -> list[tuple[str, tuple[int, ...]]]:
    names = dict[int, str]()
    for label in parse_xml(text).iter("label"):
        id_text, name = (label.findtext(tag, "").strip() for tag in ("id", "name"))
        if not name or (raw_id := _parse_id(id_text)) in names:
            raise ValueError(
                "each <label> must have a <name> and a unique <id>; "
                f"got {name[:80]!r} and {id_text[:80]!r}"
            )
        names[raw_id] = name
    return [(name, (raw_id,)) for raw_id, name in ({0: "ignored"} | names).items()]


def _parse_yaml_classes(text: str) -> list[tuple[str, tuple[int, ...]]]:
    """Return (name, raw ids) for each training class, after one for all that are ignored."""
    sections = _parse_yaml_sections(text)
    if not sections["learning_map"]:
        raise ValueError("expected a learning_map from raw ids to training ids")
    groups: dict[int, list[int]] = {}
    for raw_id, training_id in sections["learning_map"].items():
        groups.setdefault(_parse_id(training_id), []).append(raw_id)
    ignored_ids, classes = [], []
    for index, raw_ids in sorted(groups.items()):
        named_id = _parse_id(sections["learning_map_inv"].get(index, str(raw_ids[0])))
        # Configurations for nuScenes name their training classes in labels_16.
        name = sections["labels_16"].get(index) or sections["labels"].get(named_id)
        if flag := sections["learning_ignore"].get(index, "").lower():
            if flag not in ("true", "yes", "1", "false", "no", "0"):
                raise ValueError(f"expected True or False in learning_ignore, got {flag[:80]!r}")
            is_ignored = flag in ("true", "yes", "1")
        else:
            is_ignored = index == 255 or (
                index == 0 and (name or "ignored").lower() in (*IGNORE_NAMES, "noise")
            )
        if is_ignored:
            ignored_ids += raw_ids
        elif name:
            classes.append((name, tuple(raw_ids)))
        else:
            raise ValueError(f"expected a name for the raw id {named_id} under labels")
    return [("ignored", tuple(ignored_ids)), *classes]


def _parse_yaml_sections(text: str) -> dict[str, dict[int, str]]:
    """Read the mappings `_YAML_SECTIONS` as text. Nodes keep duplicate keys and expand no alias."""
    import yaml

    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"is not valid YAML: {' '.join(str(error).split())}") from error
    sections: dict[str, dict[int, str]] = {name: {} for name in _YAML_SECTIONS}
    for name_node, node in root.value if isinstance(root, yaml.MappingNode) else ():
        if (name := name_node.value) not in _YAML_SECTIONS:
            continue
        if sections[name] or not isinstance(node, yaml.MappingNode):
            raise ValueError(f"expected one mapping named {name}, with lines such as '10: 1'")
        for key, value in node.value:
            location = f"line {key.start_mark.line + 1} of {name}"
            if not (isinstance(key.value, str) and isinstance(value.value, str)):
                raise ValueError(f"{location}: expected an id and one value, got a collection")
            if sections[name].setdefault(_parse_id(key.value), value.value) != value.value:
                raise ValueError(f"{location}: the id {key.value} already has another value")
    return sections


def _parse_id(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text) < _RAW_ID_COUNT):
        raise ValueError(f"expected an id from 0 to {_RAW_ID_COUNT - 1}, got {text[:80]!r}")
    return int(text)
