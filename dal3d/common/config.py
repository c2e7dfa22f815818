"""Validation of configuration: from JSON or TOML values to the typed fields of a dataclass."""

import dataclasses
import difflib
import functools
import inspect
import operator
from collections.abc import Collection, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin, get_type_hints

# What a value must be, by pydantic's error type.
_EXPECTED = {
    "bool_type": "true or false",
    "int_type": "an integer",
    "float_type": "a number",
    "finite_number": "a number",
    "string_type": "a string",
    "list_type": "a list such as [a, b]",
    "tuple_type": "a list such as [a, b]",
    "too_long": "a list of {max_length}",
    "missing": "a longer list",
    "dict_type": "a table such as {{a = b}}",
    "literal_error": "{expected}",
}


def validate_choice(kind: str, name: object, choices: Collection[str]) -> None:
    """Raise ValueError, suggesting the closest of `choices`, if `name` is no such `kind`."""
    if name not in choices:
        closest = difflib.get_close_matches(str(name).lower(), choices, n=1)
        hint = f"did you mean {closest[0]!r}? The" if closest else "the"
        raise ValueError(f"there is no {kind} {name!r}; {hint} choices are {', '.join(choices)}")


def validate_ranges(config: object, **ranges: tuple[float, float]) -> None:
    """Check that each field of `config` named in `ranges` is None or within its (low, high)."""
    for name, (low, high) in ranges.items():
        if (value := getattr(config, name)) is not None and not low <= value <= high:
            raise ValueError(f"{name} must be from {low} to {high}, got {value}")


def get_field_names(cls: Any) -> list[str]:
    """List the fields of the dataclass `cls`."""
    return [field.name for field in dataclasses.fields(cls)]


def build_config[T](cls: type[T], values: Mapping[str, Any], name: str = "the table") -> T:
    """Construct the dataclass `cls` from `values`, checking each against its field's type.

    Lists become tuples and tables become dataclasses where the field asks for one. The string
    "none" stands for None, which TOML lacks. `name` identifies the table in error messages.
    """
    for key in values:
        validate_choice("setting", key, get_field_names(cls))
    parameters = inspect.signature(cls).parameters.values()
    if missing := [p.name for p in parameters if p.default is p.empty and p.name not in values]:
        raise ValueError(f"{name} lacks {', '.join(missing)}")
    return cls(**{key: _validate_field(cls, key, value) for key, value in values.items()})


def _validate_field(cls: Any, key: str, value: Any) -> Any:
    from pydantic import ValidationError

    try:
        return _create_adapter(cls, key).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        if cause := first.get("ctx", {}).get("error"):  # Raised by a nested dataclass.
            raise cause from None
        expected = _EXPECTED.get(first["type"], first["msg"]).format(**first.get("ctx", {}))
        if isinstance(value, Mapping) and first["loc"] and first["loc"][0] in value:
            key = f"{key}.{first['loc'][0]}"
        raise ValueError(f"{key} must be {expected}, got {first['input']!r}") from None


@functools.cache
def _create_adapter(cls: Any, key: str) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    annotation = _make_strict(get_type_hints(cls)[key], key)
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))


def _make_strict(annotation: Any, key: str) -> Any:
    """Annotate `annotation`, the type of field `key`, so that pydantic converts no scalar."""
    from pydantic import AllowInfNan, BeforeValidator, PlainValidator, Strict

    if isinstance(annotation, TypeAliasType):
        return _make_strict(annotation.__value__, key)
    if annotation is float:
        return Annotated[float, Strict(), AllowInfNan(False)]
    if annotation in (bool, int, str):
        return Annotated[annotation, Strict()]
    if dataclasses.is_dataclass(annotation):
        return Annotated[Any, PlainValidator(lambda value: _build_nested(annotation, key, value))]
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (UnionType, Union):
        union = functools.reduce(operator.or_, (_make_strict(item, key) for item in arguments))
        return Annotated[union, BeforeValidator(_parse_none)] if NoneType in arguments else union
    if origin in (tuple, list, dict, Mapping):
        return origin[tuple(_make_strict(item, key) for item in arguments)]
    return annotation


def _parse_none(value: Any) -> Any:
    return None if isinstance(value, str) and value == "none" else value


def _build_nested(cls: Any, key: str, value: Any) -> Any:
    """Build field `key` of type `cls` from `value`: a table, a preset's name or an instance."""
    if isinstance(value, Mapping):
        return build_config(cls, value, key)
    if isinstance(value, str) and hasattr(cls, "preset"):
        return cls.preset(value)
    if not isinstance(value, cls):
        fields = ", ".join(get_field_names(cls))
        raise ValueError(f"{key} must be a table of {fields}, got {value!r}")
    return value
