"""Loads the code that `FILE.py:NAME` refers to, and reads values for its parameters."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
import traceback
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import msgspec.inspect

from evalbook.binding.evaluator import as_evaluator, to_evaluator
from evalbook.binding.signature import signature_of
from evalbook.binding.steps import Located
from evalbook.errors import UsageError, suggest

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_TEXT_FILES = (".txt", ".md", ".prompt", ".jinja", ".j2")
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_WORDS = {"true": True, "false": False}
# What a default says of the type. An `int` there often stands for any number.
_BY_DEFAULT: dict[type, Any] = {
    bool: bool | None,
    int: int | float | None,
    float: float | None,
    str: str | bool | list[Any] | dict[str, Any] | None,
    list: list[Any] | None,
    tuple: list[Any] | None,
    dict: dict[str, Any] | None,
}


def load(reference: str) -> Located:
    """`FILE.py:NAME`, or `package.module:NAME`."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise UsageError(f"{reference!r} does not name a function. Write FILE.py:NAME.")
    if source.endswith(".py"):
        if not Path(source).is_file():
            raise UsageError(f"There is no file {source}.")
        source = str(Path(source).resolve())
    module = _import(source)
    try:
        code = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = (key for key, value in vars(module).items() if callable(value) and key[0] != "_")
        raise UsageError(f"{source} has no {name!r}. {suggest(name, defined)}") from None
    return Located(code, f"{source}:{name}")


def load_evaluators(references: Iterable[str] | Mapping[str, str | None]) -> list[Located]:
    """From references, or from the reference that was recorded for each evaluator's name."""
    if not isinstance(references, Mapping):
        return [each for reference in dict.fromkeys(references) for each in _evaluators(reference)]
    loaded = {reference: _evaluators(reference) for reference in references.values() if reference}
    return [
        each
        for reference, evaluators in loaded.items()
        for each in evaluators
        # A list may hold one that was since scored again from another place.
        if references.get(each.code.name) in (reference, None)
    ]


def _evaluators(reference: str) -> list[Located]:
    """A reference names an evaluator, a list or a dict of them, or a ready-made one's factory."""
    loaded = load(reference)
    code = loaded.code
    if reference.startswith("evalbook.evaluators:"):
        try:
            code = code()
        except TypeError:
            raise UsageError(
                f"{reference} needs arguments. Call it in a file, and name the result."
            ) from None
    if isinstance(code, dict):
        found = [as_evaluator(each, name=name) for name, each in code.items()]
    else:
        found = list(map(to_evaluator, code if isinstance(code, list | tuple) else [code]))
    return [Located(each, loaded.location) for each in found]


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    for folder in [Path.cwd(), Path(source).parent] if is_file else [Path.cwd()]:
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    try:
        return _import_file(source) if is_file else importlib.import_module(source)
    except Exception as error:
        frames = [
            each for each in traceback.extract_tb(error.__traceback__) if each.filename == source
        ]
        where = f", at line {frames[-1].lineno}" if frames else ""
        raise UsageError(
            f"{source} cannot be loaded{where}: {type(error).__name__}: {error}"
        ) from error


def _import_file(path: str) -> ModuleType:
    """Under its own name where that is free, so that its neighbours import the same module."""
    name = Path(path).stem.replace(".", "_")
    while loaded := sys.modules.get(name):
        if os.path.realpath(getattr(loaded, "__file__", None) or "") == path:
            return loaded
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@dataclass(frozen=True)
class Written:
    """A value as it was typed, until the task that takes it is loaded."""

    text: str


def as_param(text: str) -> Written | str:
    """`@FILE` is that file's text. Other values may begin with `@`, as some models' names do."""
    is_file = os.path.isfile(text[1:])  # noqa: PTH113  Path's raises on a long name.
    if not text.startswith("@") or not (is_file or text.endswith(_TEXT_FILES)):
        return Written(text)
    try:
        return Path(text[1:]).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(f"{text[1:]} cannot be read as text in UTF-8: {error}") from None


def read_value(text: str) -> Any:
    """What it spells in JSON or Python, so that 0.5 is a number and "0.5" is text. Else text."""
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text)
    if text[:1] in ("[", "{", "'", ".") or text == "None":
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError):
            return json.loads(json.dumps(ast.literal_eval(text)))
    return _WORDS.get(text.lower(), text)


def for_tasks(values: Mapping[str, Any], tasks: list[Callable[..., Any]]) -> dict[str, Any]:
    """Reads each `Written` of `--param`, or in a list of `--grid`."""

    def read(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [read(name, each) for each in value]
        if not isinstance(value, Written):
            return value
        readings = {repr(each := _read(name, value.text, task)): each for task in tasks}
        if len(readings) > 1:
            raise UsageError(
                f"The tasks would take {name}={value.text} as {' and as '.join(readings)}. "
                "Give the parameter one type in all."
            )
        return next(iter(readings.values()), value.text)

    return {name: read(name, value) for name, value in values.items()}


def _read(name: str, text: str, task: Callable[..., Any]) -> Any:
    wanted = _type_of(name, task)
    is_union = typing.get_origin(wanted) in (typing.Union, types.UnionType)
    kinds = typing.get_args(wanted) if is_union else (wanted,)
    for reading in _readings(text):
        for kind in kinds:
            if _fits(reading, kind):
                return float(reading) if kind is float and int not in kinds else reading
    raise UsageError(
        f"The task takes {name!r} as {inspect.formatannotation(wanted)}, which {text!r} is not. "
        "Write true or false, a number or JSON, or have the task take text and convert it."
    )


def _readings(text: str) -> Iterator[Any]:
    """The likeliest first."""
    yield read_value(text)
    yield text
    if text.lower() in (*_TRUE, *_FALSE):
        yield text.lower() in _TRUE
    if _NUMBER.fullmatch(text):
        yield int(float(text)) if float(text).is_integer() else float(text)
    if text.lower() == "none":
        yield None


def _fits(value: Any, kind: Any) -> bool:
    if inspect.isclass(kind) and issubclass(kind, Enum):  # Only one of texts equals its value.
        return any(value == member for member in kind)
    try:
        if isinstance(msgspec.inspect.type_info(kind), msgspec.inspect.CustomType):
            return True  # A class such as `Path` says nothing of how it is written.
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        return False
    except (TypeError, NameError):  # A type that msgspec does not know.
        return True
    return True


def _type_of(name: str, task: Callable[..., Any]) -> Any:
    try:
        parameter = signature_of(task).parameters[name]
    except (KeyError, TypeError, ValueError):  # Binding the task says what is wrong.
        return Any
    if parameter.annotation is not parameter.empty:
        # One at a time, since another may name what only a type checker imports.
        holder = types.SimpleNamespace(__annotations__={name: parameter.annotation})
        names = getattr(inspect.unwrap(getattr(task, "func", task)), "__globals__", {})
        with contextlib.suppress(NameError, AttributeError, TypeError, SyntaxError):
            wanted = typing.get_type_hints(holder, names)[name]
            return wanted | None if parameter.default is None else wanted
    return _BY_DEFAULT.get(type(parameter.default), Any)
