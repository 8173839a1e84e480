"""Tells whether a worker has the same code and values as the process that sent it a function."""

import dis
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from evalbook.binding.fingerprint import Place, Walk
from evalbook.binding.ownership import is_users_object
from evalbook.binding.parts import UNSEEN, Parts
from evalbook.binding.syntax import instructions_of, nested_code

_UNCERTAIN = ("object", "unseen")


class Mismatch(NamedTuple):
    is_certain: bool
    """False if it may be no more than a client made on first use."""
    name: str


def users_modules() -> dict[str, ModuleType]:
    return {
        name: module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and is_users_object(module) and module.__name__ == name
    }


def portable_fingerprint(function: object, modules: frozenset[str]) -> Parts:
    """A fingerprint that needs no source file. `modules` names the user's own on every machine."""
    parts = _PortableWalk(modules).through(function).items()
    return {name: part for name, part in parts if not part.startswith(("attribute", "memo"))}


def mismatches(sent: Parts, found: Parts) -> list[Mismatch]:
    sides = {name: (sent.get(name, UNSEEN), found.get(name, UNSEEN)) for name in sent | found}
    return [
        Mismatch(not any(side.startswith(_UNCERTAIN) for side in pair), name)
        for name, pair in sides.items()
        if pair[0].split()[-1] != pair[1].split()[-1]
    ]


class _PortableWalk(Walk):
    def __init__(self, modules: frozenset[str]) -> None:
        super().__init__()
        self._modules = modules | {"__main__"}
        self._assigned: set[str] = set()
        """Globals that the code itself sets. They are state, such as a counter."""

    def _is_users(self, value: object) -> bool:
        if isinstance(value, ModuleType):
            return value.__name__ in self._modules
        return isinstance(value, type) and value.__module__ in self._modules

    def _has_own_code(self, function: FunctionType) -> bool:
        return function.__globals__.get("__name__") in self._modules

    def _code(self, place: Place, code: CodeType) -> None:
        for part in nested_code(code):
            steps = dis.get_instructions(part)
            self._assigned.update(step.argval for step in steps if step.opname == "STORE_GLOBAL")
        self._note(place, instructions_of(code))

    def _global(self, scope: dict[str, Any], name: str, attributes: Iterable[str] = ()) -> None:
        if name not in self._assigned:
            super()._global(scope, name, attributes)

    def _title(self, scope: dict[str, Any], name: str) -> str:
        return name  # A function that was pickled has globals of its own.

    def _text(self, place: Place, text: str) -> None:
        self._note(place, text)  # A worker needs the same credentials too.

    def _may_import(self, package: str) -> bool:
        return False  # A worker imports it within the call.

    def _read_descriptions(self) -> None:
        """Pickling may respell annotations."""
