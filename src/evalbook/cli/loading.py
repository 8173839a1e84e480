"""Loads the code that `FILE.py:NAME` refers to."""

import functools
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from evalbook.binding.evaluator import as_evaluator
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


def load_evaluators(references: list[str] | tuple[str, ...]) -> list[Located]:
    """A reference may also name a list or a dict of evaluators."""
    evaluators = []
    for loaded in map(load, dict.fromkeys(references)):
        if isinstance(loaded.code, dict):
            codes = [as_evaluator(code, name=name) for name, code in loaded.code.items()]
        else:
            codes = list(loaded.code) if isinstance(loaded.code, list | tuple) else [loaded.code]
        evaluators += [Located(code, loaded.location) for code in codes]
    return evaluators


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
