"""Whatever is public is documented, and leads only to types that are public too."""

import dataclasses
import inspect
import re
import typing

import pandas
import pytest
from support import ROOT

import evalbook as eb

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (eb, eb.evaluators)
    for name in module.__all__
}
CLASSES = [each for each in PUBLIC.values() if isinstance(each, type)]


def members(cls):
    """Its public methods and the functions behind its properties."""
    for name, member in inspect.getmembers(cls):
        function = getattr(member, "fget", member)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("evalbook")
        if is_ours and not name.startswith("_"):
            yield f"{cls.__name__}.{name}", (function, cls)


FUNCTIONS = {name: (each, None) for name, each in PUBLIC.items() if inspect.isfunction(each)}
FUNCTIONS |= {name: found for cls in CLASSES for name, found in members(cls)}


def classes_in(hint):
    if isinstance(origin := typing.get_origin(hint) or hint, type):
        yield origin
    for argument in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(argument)


def arguments_in(text):
    return set(re.findall(r"^    (\w+): ", text.partition("Args:")[2], re.M))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_names_every_parameter_and_has_an_example(name):
    function, cls = FUNCTIONS[name]
    text, _, example = inspect.getdoc(function).partition(">>> ")
    parameters = set(inspect.signature(function).parameters) - {"self"}
    if listed := arguments_in(text):
        if "**options: " in text:
            assert "`run_experiment`" in text.partition("**options: ")[2]
            listed |= parameters & arguments_in(inspect.getdoc(eb.run_experiment))
        assert listed == parameters
    else:
        assert parameters <= set(re.findall(r"`(\w+)`", text))
    is_twin = inspect.iscoroutinefunction(function) and cls is None
    if not is_twin and not isinstance(getattr(cls, function.__name__, None), property):
        assert example or (cls and f".{function.__name__}(" in cls.__doc__)


def test_every_type_that_users_get_can_be_imported():
    names = {"pandas": pandas}
    hints = [typing.get_type_hints(each, localns=names)["return"] for each, _ in FUNCTIONS.values()]
    for cls in filter(dataclasses.is_dataclass, CLASSES):
        hints += (typing.get_type_hints(cls)[field.name] for field in dataclasses.fields(cls))
    ours = {each for each in classes_in(hints) if each.__module__.startswith("evalbook")}
    assert {eb.Agreement, eb.Evaluator, eb.Judgement} < ours <= set(CLASSES)


def test_the_reference_has_every_public_name_with_its_docstrings_first_line():
    listed = re.findall(r"^- `([\w.]+)`: (.+)", (ROOT / "docs/reference.md").read_text(), re.M)
    assert sorted(f"evalbook.{name}" for name, _ in listed) == sorted(PUBLIC)
    for name, line in listed:
        public = PUBLIC[f"evalbook.{name}"]
        if inspect.isfunction(public) or public in CLASSES:
            assert line == inspect.getdoc(public).splitlines()[0], f"Update the line of {name}."
