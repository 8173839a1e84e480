"""A value on the command line reaches the task as its parameter's type."""

import sys
from pathlib import Path

import pytest
from support import only_run

import evalbook as eb


@pytest.fixture
def command(cli, monkeypatch):
    def run(name, parameter, *options, code=0):
        monkeypatch.setattr(sys, "path", list(sys.path))
        Path("rows.csv").write_text("input\nhello\n")
        Path("typed.py").write_text(
            "from __future__ import annotations\nimport enum, pathlib\nfrom typing import *\n"
            "Mode = enum.Enum('Mode', {'A': 'a'})\n"
            f"def task(input: Unknown, {parameter}):\n    return repr(x)\n"
        )
        return cli(name, "typed.py:task", "--dataset", "rows.csv", *options, code=code).output

    return run


def received():
    return sorted(only_run(each).output for each in eb.list_experiments())


@pytest.mark.parametrize(
    ("parameter", "values", "expected"),
    [
        ("x=False", "True,False", [True, False]),
        ("x", "TRUE,None,.5,a,007", [True, None, 0.5, "a", "007"]),
        ("x: bool", "off,1", [False, True]),
        ("x: str", '1.10,true,"a",null', ["1.10", "true", "a", "null"]),
        ("x='v1'", "1.10,2", ["1.10", "2"]),
        ("x: float", "1,+.5", [1.0, 0.5]),
        ("x=0", "1,0.5", [1, 0.5]),
        ("x: Optional[int] = 3", "none,05", [None, 5]),
        ("x: int | Literal['auto']", "auto,2", ["auto", 2]),
        ("x: Literal['1', 'no']", "1,no", ["1", "no"]),
        ("x: pathlib.Path", "a.txt", ["a.txt"]),
        ("x: Unknown = False", "no", [False]),
        ("x", "[True, 'a']", [True, "a"]),
    ],
)
def test_a_grids_values(command, parameter, values, expected):
    command("sweep", parameter, "--grid", f"x={values}")
    assert received() == sorted(map(repr, expected))


def test_a_param_is_read_alike(command):
    command("run", "x: list[str], y: str", "--param", "x=['a']", "--param", "y=3.10")
    assert eb.list_experiments()[0].params == {"x": ["a"], "y": "3.10"}


@pytest.mark.parametrize(
    ("parameter", "value"),
    [("x=False", "maybe"), ("x: int", "1.5"), ("x=3", "ten"), ("x=()", "a,b"), ("x: Mode", "a")],
)
def test_a_value_of_another_type_is_refused(command, parameter, value):
    assert "The task takes 'x' as" in command("run", parameter, "--param", f"x={value}", code=2)
    assert received() == []
