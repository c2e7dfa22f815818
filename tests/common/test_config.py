import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import pytest

from dal3d.common.config import build_config


@dataclass(frozen=True)
class Inner:
    width: int

    @staticmethod
    def preset(name):
        return Inner(len(name))


@dataclass(frozen=True)
class Outer:
    rate: float = 1.0
    steps: int | None = 1
    size: int | tuple[int, ...] | None = None
    pair: tuple[float, float] = (0.0, 0.0)
    flag: bool = False
    mode: Literal["a", "b"] = "a"
    groups: dict[str, tuple[str, ...]] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    inner: Inner | None = None


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("rate", 2, 2.0),
        ("steps", "none", None),
        ("size", [1, 2], (1, 2)),
        ("pair", [1, 2], (1.0, 2.0)),
        ("groups", {"a": ["b"]}, {"a": ("b",)}),
        ("options", {"score": len}, {"score": len}),
        ("inner", {"width": 3}, Inner(3)),
        ("inner", "wide", Inner(4)),
        ("inner", Inner(5), Inner(5)),
    ],
)
def test_build_config_converts_value(key, value, expected):
    assert repr(getattr(build_config(Outer, {key: value}), key)) == repr(expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"stepz": 1}, "there is no setting 'stepz'; did you mean 'steps'"),
        ({"steps": "3"}, "steps must be an integer, got '3'"),
        ({"steps": True}, "steps must be an integer, got True"),
        ({"steps": 3.0}, "steps must be an integer, got 3.0"),
        ({"rate": True}, "rate must be a number, got True"),
        ({"rate": float("inf")}, "rate must be a number, got inf"),
        ({"flag": 1}, "flag must be true or false, got 1"),
        ({"mode": "c"}, "mode must be 'a' or 'b', got 'c'"),
        ({"pair": [1, 2, 3]}, r"pair must be a list of 2, got \[1, 2, 3\]"),
        ({"pair": [1]}, r"pair must be a longer list, got \[1\]"),
        ({"groups": {"a": "b"}}, r"groups.a must be a list such as \[a, b\], got 'b'"),
        ({"options": 3}, "options must be a table"),
        ({"inner": {}}, "inner lacks width"),
        ({"inner": {"widht": 1}}, "did you mean 'width'"),
        ({"inner": 3}, "inner must be a table of width, got 3"),
    ],
)
def test_build_config_rejects_value(values, message):
    with pytest.raises(ValueError, match=message):
        build_config(Outer, values)


def test_common_imports_no_heavy_library():
    program = (
        "import sys, pkgutil, importlib, dal3d.common as common\n"
        "for module in pkgutil.iter_modules(common.__path__, 'dal3d.common.'):\n"
        "    importlib.import_module(module.name)\n"
        "print(sorted({'torch', 'numpy', 'pydantic'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
