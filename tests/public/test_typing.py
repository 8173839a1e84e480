"""The public interface as type checkers and editors see it."""

import inspect
import json
import re
import shutil
import subprocess
import sys
import typing
from importlib.metadata import distribution
from pathlib import Path

import jedi
import pytest
from support import ROOT, missing_program

import evalbook as eb

PROGRAM = Path(__file__).with_name("program.py")
LINES = PROGRAM.read_text().splitlines()
WRONG = {number for number, line in enumerate(LINES, 1) if line.endswith("# wrong")}


@pytest.mark.slow
def test_mypy_refuses_exactly_the_wrong_lines():
    # In the project's folder, so that it uses what `make lint` has cached.
    command = [sys.executable, "-m", "mypy", PROGRAM]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert set(map(int, re.findall(r"program\.py:(\d+): error", printed))) == WRONG, printed


@pytest.mark.slow
def test_pyright_refuses_exactly_the_wrong_lines(home):
    node = shutil.which("node") or missing_program("node")
    shutil.copy(PROGRAM, home)
    (home / "pyrightconfig.json").write_text('{"reportUnnecessaryComparison": true}')
    # The package's own launcher goes to the network. The checker that it bundles does not.
    checker = distribution("pyright").locate_file("pyright/dist/index.js")
    command = [node, checker, "--outputjson", "--pythonpath", sys.executable, PROGRAM.name]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    found = json.loads(printed)["generalDiagnostics"]
    assert {each["range"]["start"]["line"] + 1 for each in found} == WRONG, printed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run_experiment", "async_run_experiment"])
def test_an_editor_shows_the_parameters_and_the_result(name, home, monkeypatch):
    function = getattr(eb, name)
    parameters = list(inspect.signature(function).parameters)
    assert parameters[:3] == ["dataset", "task", "evaluators"] and "concurrency" in parameters
    assert inspect.signature(function).return_annotation is eb.Experiment
    hints = typing.get_type_hints(function)
    assert (hints.pop("return"), list(hints)) == (eb.Experiment, parameters)

    monkeypatch.setattr(jedi.settings, "cache_directory", str(home))
    code = f"import evalbook as eb\neb.{name}("
    # Another process, so that it reads the source as an editor does, and no live object.
    python = jedi.create_environment(sys.executable, safe=False)
    [shown] = jedi.Script(code, environment=python).get_signatures()
    assert [each.name for each in shown.params] == parameters
    call = f"{'await ' if name.startswith('async_') else ''}eb.{name}()"
    code = f"import evalbook as eb\nasync def main():\n    result = {call}\n    result"
    assert [each.name for each in jedi.Script(code, environment=python).infer()] == ["Experiment"]
