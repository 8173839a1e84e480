"""Loads the code that `FILE.py:NAME` refers to."""

import functools
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType

from evalbook.binding.evaluator import as_evaluator, to_evaluator
from evalbook.binding.steps import Located
from evalbook.errors import UsageError, suggest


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
    for folder in (Path.cwd(), *[Path(source).parent] * is_file):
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
