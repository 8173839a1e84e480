"""Hashes a function and all that it can reach, each value by its structure and its place.

What is not known to be irrelevant counts, and what cannot be read is marked as unseen.
"""

import argparse
import contextlib
import copy
import functools
import importlib
import importlib.util
import inspect
import marshal
import os
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

from evalbook.binding.evaluator import Evaluator, Identity, identity_of
from evalbook.binding.fingerprints import objects, syntax
from evalbook.binding.fingerprints.inputs import unwatched
from evalbook.binding.fingerprints.objects import is_native, is_users_file, is_users_object
from evalbook.binding.fingerprints.parts import (
    EMPTY,
    LOCAL,
    UNSEEN,
    Kind,
    Parts,
    hash_of,
    is_credential,
    without_credentials,
    without_location,
)
from evalbook.binding.simulated import USER, Simulated

# A container within these has a part for each item. A larger one is hashed whole, as one part.
_MAX_ITEMS, _MAX_NESTED_ITEMS, _MAX_DEPTH = 32, 200, 6
_MAX_VISITS = 1_000_000
"""What is left after so many is marked as unseen."""

_NUMBERS = frozenset({int, float, complex, bool, type(None), type(...), type(NotImplemented)})
_SCALARS = _NUMBERS | {str, bytes}
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, MappingProxyType)
_BUILT_IN_FUNCTIONS = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_PLAIN_KEY = re.compile(r"[A-Za-z_-]{1,30}")  # Any other may be data or a secret, so is not stored.
_READS_DOCS = frozenset({"__doc__", "getdoc", "__annotations__", "get_type_hints", "signature"})
_READS_UNHEARD = re.compile(
    r"exists|is_?file|(read|scan)_(csv|parquet|table|ipc|\w*json)|from_file"
)
_FILE_NAME = re.compile(r"[^\n\0]{1,300}\.[A-Za-z]\w{0,9}")
_PYTHON = "{}.{}:".format(*sys.version_info)


def fingerprint(function: object) -> Parts:
    """A corrected built-in evaluator adds a part of another form, `version N`."""
    return Walk().through(function)


class Place(NamedTuple):
    name: str
    label: str = ""
    """The name of the variable, attribute or key, which may show it to be a credential."""
    depth: int = 0
    kind: Kind = "constant"
    is_portable: bool = True
    is_held: bool = True
    """False if code refers to it by its label, and so may do no more than call it."""

    def attribute(self, name: str) -> "Place":
        return self.within(f".{name}" if self.name else f"self.{name}", name)

    def within(self, step: str, label: str = "") -> "Place":
        return Place(self.name + step, label, self.depth + 1, self.kind, self.is_portable)

    def variable(self, name: str) -> "Place":
        """Of a function: a default, a partial's argument, or what it closes over."""
        return self.within(f"'s {name}" if self.name else name, name)


class Walk:
    """Visits what one function uses. `logs` are the ids of containers to take as empty."""

    def __init__(self, logs: Collection[int] = ()) -> None:
        self.parts: Parts = {}
        self.empty: dict[str, object] = {}
        """The containers that hold nothing, by place."""
        self.files: set[str] = set()
        """Those that a call may depend on without opening them through Python."""
        self._logs, self._visits = logs, 0
        self._seen: dict[int, tuple[str, Any]] = {}  # It holds each, so its id stays its own.
        self._open: list[int] = []
        self._globals: set[tuple[int, str]] = set()
        self._home: dict[str, Any] | None = None
        self._waiting: deque[Callable[[], None]] = deque()
        self._folded: list[tuple[str, str | None]] | None = None
        self._names: set[str] = set()
        self._passed: set[str] = set()
        self._described: list[tuple[Place, Any]] = []
        self._command_lines: list[tuple[Place, argparse.Namespace]] = []

    def through(self, function: object) -> Parts:
        with unwatched():
            self._value(Place("", is_held=False), function)
            while self._waiting:
                while self._waiting:
                    self._waiting.popleft()()
                self._read_descriptions()
            self._read_command_lines()
        return self.parts

    def _is_users(self, value: object) -> bool:
        return is_users_object(value)

    # Parts

    def _note(self, place: Place, text: str, portable: str | None = None) -> None:
        """`portable` is the text without locations, if it has any."""
        shared = (text if portable is None else portable) if place.is_portable else None
        if self._folded is not None:
            self._folded.append((f"{place.name}={text}", shared and f"{place.name}={shared}"))
            return
        exact = hash_of(text)
        common = LOCAL if shared is None else exact if shared is text else hash_of(shared)
        self._put(place.name, f"{place.kind} {common} {exact}")

    def _put(self, name: str, part: str) -> None:
        """Two places of one name stay two parts."""
        unique, count = name, 1
        while unique in self.parts:
            unique = f"{name} ({(count := count + 1)})"
        self.parts[unique] = part

    @contextlib.contextmanager
    def _as_one(self, place: Place, *, in_order: bool = True) -> Iterator[Place]:
        """All that is noted within makes one part."""
        outer, notes = self._folded, list[tuple[str, str | None]]()
        self._folded = notes
        try:
            yield place
        finally:
            self._folded = outer
        exact, shared = [each[0] for each in notes], [each[1] for each in notes if each[1]]
        if not in_order:
            exact, shared = sorted(exact), sorted(shared)
        self._note(place, hash_of(ascii(exact)), hash_of(ascii(shared)))

    def _is_new(self, place: Place, value: object) -> bool:
        if first := self._seen.get(id(value)):
            self._note(place, f"the same as {first[0]}")
            return False
        self._seen[id(value)] = place.name, value
        return True

    def _later(self, place: Place, read: Callable[[Place, Any], None], value: object) -> None:
        """For what has a name of its own, wherever it was come upon."""
        self._waiting.append(lambda: self._guarded(place, read, value))

    def _guarded(self, place: Place, read: Callable[[Place, Any], None], value: object) -> None:
        try:
            read(place, value)
        except Exception:  # A lazy proxy may raise at any look. That is no reason not to run.
            self.parts[place.name or "the function itself"] = UNSEEN
            self.parts.setdefault("", f"function {LOCAL} {LOCAL}")

    # Values

    def _value(self, place: Place, value: object) -> None:
        self._guarded(place, self._read, value)

    def _read(self, place: Place, value: Any) -> None:
        kind = type(value)
        self._visits += 1
        if kind is str:
            self._text(place, value)
        elif value is None and is_credential(place.label, ""):
            self._text(place, "")
        elif kind in _NUMBERS:
            self._note(place, hex(value) if kind is int and abs(value) >> 64 else repr(value))
        elif kind is bytes:
            self._note(place, f"bytes {hash_of(value)}")
        elif self._visits > _MAX_VISITS:
            self.parts.setdefault(re.split(r"[.\[]", place.name)[0] or "self", UNSEEN)
        elif kind in _CONTAINERS:
            self._container(place, value)
        elif issubclass(kind, PurePath):
            self._note(place, f"path {value}", "path")
        elif issubclass(kind, type):
            self._class_reference(place, value)
        elif issubclass(kind, ModuleType):
            self._module(place, value)
        elif kind is CodeType:
            self._note(place._replace(is_portable=False), syntax.instructions_of(value))
            texts = sorted(syntax.uses_of(value).texts)
            self._note(place.within("'s texts"), ascii(texts))
        elif not self._callable(place, value):
            self._object(place, value)

    def _text(self, place: Place, text: str) -> None:
        text = without_credentials(place.label, text)
        self._note(place, f"'{text}", f"'{without_location(text)}")

    def _container(self, place: Place, value: Any) -> None:
        if not value or id(value) in self._logs:
            if self._folded is None:
                self.empty[place.name] = value
            self._note(place, f"{EMPTY} {'dict' if isinstance(value, dict) else 'list'}")
        elif id(value) in self._open:
            self._note(place, f"its container {self._open[::-1].index(id(value))}")
        else:
            self._open.append(id(value))
            try:
                self._items(place, value)
            finally:
                self._open.pop()

    def _items(self, place: Place, value: Any) -> None:
        is_table = isinstance(value, dict | MappingProxyType)
        is_short = len(value) <= _MAX_ITEMS
        has_names = is_table and is_short and all(map(_is_plain_key, list(value)))
        if not has_names and not _is_small(value) and (data := _marshalled(value)):
            self._note(place, f"data {hash_of(data)}")
        elif has_names and place.depth < _MAX_DEPTH:
            self._note(place, "dict")
            self._note(place.within("'s order"), " ".join(value))
            for key, item in list(value.items()):
                self._value(place.within(f"[{key!r}]", key), item)
        elif isinstance(value, set | frozenset):
            with self._as_one(place, in_order=False):
                for item in list(value):
                    with self._as_one(place):
                        self._value(place.within("[]"), item)
        else:
            is_flat = is_table or all(type(each) in _SCALARS for each in value)
            is_whole = is_flat or not is_short or place.depth >= _MAX_DEPTH
            with self._as_one(place) if is_whole else contextlib.nullcontext():
                self._note(place, type(value).__name__)
                for at, item in enumerate(list(value.items() if is_table else value)):
                    label = place.label
                    if is_table:
                        self._value(place.within(f"[key {at}]"), item[0])
                        label, item = item[0] if type(item[0]) is str else "", item[1]
                    self._value(place.within(f"[{at}]", label), item)

    def _object(self, place: Place, value: Any) -> None:
        kind = type(value)
        is_users = self._is_users(kind)
        if not is_users and objects.is_plumbing(value):
            self._note(_in_library(place, "object"), kind.__name__, "plumbing")
            return
        if kind is argparse.Namespace:
            self._command_lines.append((place, value))
            return
        if is_users:
            self._class_reference(place.within("'s class")._replace(is_held=False), kind)
        if id(value) in self._seen:
            self._is_new(place, value)
        elif (data := objects.data_of(value)) is not None:
            if isinstance(data, SimpleNamespace):
                self._is_new(place, value)
                self.files.update(objects.loaded_templates(value))
            with self._as_one(place):
                self._note(place, "type" if isinstance(data, list) else kind.__name__, "data")
                self._value(place.within("", place.label), data)
        else:
            self._is_new(place, value)
            is_deep = place.depth >= _MAX_DEPTH
            with self._as_one(place) if is_deep else contextlib.nullcontext():
                self._instance(place, value, is_users or kind is SimpleNamespace)

    def _instance(self, place: Place, value: Any, is_users: bool) -> None:
        kind, package = type(value), objects.package_of(type(value))
        attributes = objects.attributes_of(value) if is_users else objects.settings_of(value)
        is_container = isinstance(value, _CONTAINERS)
        if is_container:
            # A defaultdict or a Counter is as much a log as a dict is.
            plain = next(each for each in _CONTAINERS if isinstance(value, each))
            items = dict(value.items()) if plain is dict else plain(value)
            self._container(place, value if not items or id(value) in self._logs else items)
            if isinstance(value, defaultdict):
                self._value(place.attribute("default_factory"), value.default_factory)
        elif isinstance(value, str | bytes | int | float):
            self._value(place, value.__getnewargs__()[0])
        elif is_users or package == "evalbook":  # Our own classes are free to change their names.
            self._note(place, "instance")
        else:
            self._note(_in_library(place, "object"), f"{package}.{kind.__name__}")
            if attributes is None or is_native(kind):
                self._opaque(place, value)
            is_standard = package in sys.stdlib_module_names
            place = _in_library(place, "attribute", is_portable=not is_standard)
        for name, each in (attributes or {}).items():
            inner = place.attribute(name)
            if is_users and objects.is_cached_property(kind, name):
                self._memo(inner, each)
            elif not is_users and name.startswith("_"):
                self._value(inner._replace(is_portable=False), each)
            else:
                self._value(inner, each)

    def _opaque(self, place: Place, value: object) -> None:
        """An object written in C. Within a library's object, it is taken for a connection."""
        try:
            form = objects.pickled_form(value)
        except Exception:
            if place.kind != "attribute":
                self.parts[place.name] = UNSEEN
            return
        with self._as_one(place.within("'s contents")._replace(is_portable=False)) as inner:
            self._value(inner, form)

    def _memo(self, place: Place, value: object) -> None:
        """What has been computed and kept. It may have come from a file, before any run."""
        place = place._replace(kind="memo", is_portable=False)
        seen = dict(self._seen)  # Or it would take over the places of what it shares with others.
        with self._as_one(place):
            self._value(place, value)
        self._seen = seen

    def _read_command_lines(self) -> None:
        """Of a script's flags, only those that the code reads count: another may be --resume."""
        for place, flags in self._command_lines:
            reads_all = not self._names.isdisjoint({"vars", "getattr", "__dict__"})
            reads_all |= self._names.isdisjoint(vars(flags))
            for name, value in vars(flags).items():
                if reads_all or name in self._names:
                    self._value(place.attribute(name), value)

    # Code

    def _callable(self, place: Place, value: Any) -> bool:
        kind, code = type(value), place._replace(kind="function")
        if kind is FunctionType:
            if self._is_new(code, value):
                self._function(place, value)
        elif issubclass(kind, functools.partial):
            self._value(place, value.func)
            given = place._replace(kind="setting") if place.kind == "constant" else place
            self._variables(given, {f"argument {n}": v for n, v in enumerate(value.args, 1)})
            self._variables(given, value.keywords)
        elif kind is MethodType:
            self._value(place, value.__func__)
            self._value(place.variable("self"), value.__self__)
        elif kind is Evaluator:
            self._value(place, value.function)
        elif kind is Identity:
            self._built_in(place, value)
        elif issubclass(kind, Simulated):
            self._simulation(place, value)
        elif kind is objects.MEMOISED:
            self._value(place, value.__wrapped__)
            if id(value) not in self._logs:
                self._later(place.variable("results"), self._results, value)
        elif issubclass(kind, _BUILT_IN_FUNCTIONS):
            self._note(code, f"{objects.package_of(value)}.{value.__qualname__}", value.__name__)
            if not isinstance(owner := getattr(value, "__self__", None), ModuleType | None):
                self._value(place.variable("self"), owner)  # Such as PROMPT.format.
        elif kind.__name__.endswith("FunctionWrapper"):  # wrapt's, which instrumentors use.
            self._value(place, value.__wrapped__)
        else:
            if not place.name:
                self._note(code, kind.__name__)
                self._object(place.variable("self")._replace(is_held=False), value)
            return not place.name
        return True

    def _simulation(self, place: Place, task: Simulated) -> None:
        """All that the user reaches is named as its own, so that it can be compared alone."""
        self._value(place, task.agent)
        self._value(place.variable("setup")._replace(is_held=False), task.setup)
        apart = copy.copy(self)
        Walk.__init__(apart, self._logs)
        parts = apart.through(task.user_identity)
        own = {name: f"{USER}'s {name}" if name else USER for name in (*parts, *apart.empty)}
        for name, part in parts.items():
            self._put(own[name], part)
        self.empty |= {own[name]: each for name, each in apart.empty.items()}
        self.files |= apart.files

    def _results(self, place: Place, function: Any) -> None:
        if (id(function), "") not in self._globals:
            self._globals.add((id(function), ""))
            if results := objects.memoised_results(function):
                self._memo(place, results)
            else:
                self.empty[place.name] = function

    def _variables(self, place: Place, values: Mapping[str, object]) -> None:
        for name, value in list(values.items()):
            self._value(place.variable(name), value)

    def _function(self, place: Place, function: FunctionType) -> None:
        if identity := identity_of(function):
            self._built_in(place, identity)
        elif self._has_own_code(function):
            self._users_function(place._replace(kind="constant", is_portable=True), function)
        else:
            self._library_function(place, function)

    def _users_function(self, place: Place, function: FunctionType) -> None:
        wrapped = vars(function).get("__wrapped__")
        if type(wrapped) is FunctionType and self._has_own_code(wrapped):
            self._value(place, wrapped)
            place = place.variable("decorator")._replace(is_held=False)
        elif wrapped is not None:
            self._value(place.variable("wrapped function"), wrapped)
        self._code(place._replace(kind="function"), function.__code__)
        self._later(place, self._read_globals, function)
        self._described.append((place, function))
        self._variables(place, _defaults(function))
        self._variables(place, {k: v for k, v in vars(function).items() if not k.startswith("__")})
        for name, value in _enclosed(function).items():
            self._value(place.variable(name)._replace(is_held=False), value)

    def _library_function(self, place: Place, function: FunctionType) -> None:
        """Its code is not followed, but the settings that it was given are."""
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        is_standard = package in sys.stdlib_module_names
        if (wrapped := vars(function).get("__wrapped__")) is None:
            name = f"{package}.{function.__code__.co_qualname}"
            self._note(place._replace(kind="function"), name, function.__name__)
        else:  # A library's decorator may make a prompt or a tool of the docstring.
            is_held = place.is_held or not (is_standard or package == "evalbook")
            self._value(place._replace(is_held=is_held), wrapped)
        if package == "functools" and "registry" in vars(function):  # singledispatch
            self._value(place.variable("cases"), list(vars(function)["registry"].items()))
            return
        if package != "evalbook":
            place = _in_library(place, "attribute", is_portable=not is_standard)
        self._variables(place, {k: v for k, v in _enclosed(function).items() if v is not wrapped})

    def _has_own_code(self, function: FunctionType) -> bool:
        filename = function.__code__.co_filename
        if filename.startswith("<"):  # Typed in, or generated by a library.
            module = sys.modules.get(function.__globals__.get("__name__", ""))
            return module is None or self._is_users(module)
        return is_users_file(filename)

    def _code(self, place: Place, code: CodeType) -> None:
        if source := syntax.source_of(code):
            self._note(place, source.text)
            self._passed |= source.passed
        elif self._folded is None:
            digest = hash_of(syntax.instructions_of(code))
            self._put(place.name, f"function {_PYTHON}{digest} {digest}")
        else:
            self._note(place, syntax.instructions_of(code))

    def _built_in(self, place: Place, identity: Identity) -> None:
        self._note(place._replace(kind="function"), identity.factory)
        if identity.version > 1:
            self.parts[f"{identity.factory}()"] = f"version {identity.version}"
        for name, value in identity.settings.items():
            is_client = name == "llm" and not callable(value)  # It only says where the model is.
            with self._as_one(place.variable(name)) if _is_own(value) else contextlib.nullcontext():
                self._value(place.variable(name)._replace(is_portable=not is_client), value)

    def _read_globals(self, place: Place, function: FunctionType) -> None:
        uses, scope = syntax.uses_of(function.__code__), function.__globals__
        self._names |= uses.names | uses.texts
        self._home = self._home or scope
        for first, *attributes in uses.paths:
            self._global(scope, first, attributes)
        if ("globals",) in {path[:1] for path in uses.paths}:
            self._whole_module(scope)
        for each in uses.imports:
            self._import(each, scope, uses.names)
        if not uses.names.isdisjoint({"import_module", "__import__", "spec_from_file_location"}):
            self.parts[f"the module that {function.__name__} imports by name"] = UNSEEN
        if any(map(_READS_UNHEARD.fullmatch, uses.names)):
            values: list[Any] = [scope.get(path[0]) for path in uses.paths]
            values += (*uses.texts, *_defaults(function).values(), *_enclosed(function).values())
            paths = (os.fspath(each) for each in values if issubclass(type(each), str | PurePath))
            self.files.update(filter(_FILE_NAME.fullmatch, paths))

    def _global(self, scope: dict[str, Any], name: str, attributes: Iterable[str] = ()) -> None:
        if name not in scope or name == "__name__":  # That depends on how the file was started.
            return
        value, (attribute, *rest) = scope[name], [*attributes] or [""]
        is_module = issubclass(type(value), ModuleType)
        if is_module and self._is_users(value) and attribute in vars(value):
            self._global(vars(value), attribute, rest)
            if value.__name__.rpartition(".")[2] == name:
                return
            value = value.__name__
        elif value is sys and attribute == "argv" and "sys.argv" not in self.parts:
            self._memo(Place("sys.argv"), sys.argv[1:])
        if (id(scope), name) not in self._globals:
            self._globals.add((id(scope), name))
            self._later(Place(self._title(scope, name), name, is_held=False), self._read, value)

    def _title(self, scope: dict[str, Any], name: str) -> str:
        return name if scope is self._home else f"{scope.get('__name__')}.{name}"

    def _module(self, place: Place, module: ModuleType) -> None:
        """One that is handed around, so that any of its names may be read."""
        self._note(place, module.__name__)
        if self._is_users(module):
            self._whole_module(vars(module))

    def _whole_module(self, scope: dict[str, Any]) -> None:
        if (id(scope), "*") not in self._globals:
            self._globals.add((id(scope), "*"))
            self._passed.update(scope)
            for name in sorted(scope):
                if not name.startswith("__") or name == "__doc__":
                    self._global(scope, name)

    def _import(self, wanted: syntax.Import, scope: dict[str, Any], names: Iterable[str]) -> None:
        """The user's own module is loaded now, as the call would load it."""
        try:
            name = importlib.util.resolve_name(
                "." * wanted.level + wanted.module, scope.get("__package__")
            )
            if not self._may_import(name.partition(".")[0]):
                return
            __import__(name, fromlist=wanted.names)
        except (Exception, SystemExit):
            self.parts[f"the module {wanted.module}"] = UNSEEN
            return
        module = vars(sys.modules[name])
        if not wanted.names:
            self._whole_module(module)
        for each in wanted.names:
            self._global(module, each)

    def _may_import(self, package: str) -> bool:
        if module := sys.modules.get(package):
            return self._is_users(module)
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin in ("built-in", "frozen"):
            return False
        return is_users_file(spec.origin or next(iter(spec.submodule_search_locations or ())))

    def _class_reference(self, place: Place, cls: type) -> None:
        if not self._is_users(cls):
            self._note(place, f"{objects.package_of(cls)}.{cls.__name__}", cls.__name__)
            return
        if id(cls) not in self._seen:
            # Classes of one name are told apart by the order in which they are met.
            twins = sum(
                each.__name__ == cls.__name__
                for _, each in self._seen.values()
                if issubclass(type(each), type)
            )
            name = f"{cls.__name__} ({twins + 1})" if twins else cls.__name__
            self._seen[id(cls)] = name, cls
            self._later(Place(name, cls.__name__, is_held=place.is_held), self._class, cls)
        self._note(place, f"class {self._seen[id(cls)][0]}")

    def _class(self, place: Place, cls: type) -> None:
        with self._as_one(place.variable("bases")) as inner:
            for base in (*cls.__bases__, type(cls)):
                if self._is_users(base) or base is not type(cls):
                    self._class_reference(inner._replace(is_held=False), base)
        with self._as_one(place.variable("fields")) as inner:
            self._value(inner, fields := objects.fields_of(cls))
        module = sys.modules.get(cls.__module__)
        self._names_in_annotations(cls, vars(module) if module else self._home or {})
        self._described.append((place._replace(is_held=place.is_held or bool(fields)), cls))
        for name, member in objects.members_of(cls).items():
            self._value(place.attribute(name)._replace(is_held=False), member)

    def _names_in_annotations(self, owner: object, scope: dict[str, Any]) -> None:
        """An annotation that is text may name a class or an alias."""
        for annotation in objects.annotations_of(owner).values():
            if isinstance(annotation, str) or "'" in repr(annotation):
                for path in re.findall(r"[^\W\d][\w.]*", str(annotation)):
                    first, *attributes = path.split(".")
                    if isinstance(annotation, str) or isinstance(scope.get(first), type):
                        self._global(scope, first, attributes)

    def _read_descriptions(self) -> None:
        """Docstrings and signatures count where something could read them."""
        reads_any, left = not self._names.isdisjoint(_READS_DOCS), []
        for place, owner in self._described:
            if reads_any or place.is_held or place.label in self._passed:
                self._later(place.variable("description"), self._description, owner)
            else:
                left.append((place, owner))
        self._described = left

    def _description(self, place: Place, owner: Any) -> None:
        is_class = isinstance(owner, type)
        text = owner.__doc__ or ""
        if is_class and text.startswith(f"{owner.__name__}("):  # A dataclass writes its own.
            text = ""
        with self._as_one(place):
            self._note(place, f"{owner.__name__} {inspect.cleandoc(text)}")
            if not is_class:
                self._value(place, list(objects.annotations_of(owner).items()))
                self._names_in_annotations(owner, owner.__globals__)


def _in_library(place: Place, kind: Kind, *, is_portable: bool = True) -> Place:
    kind = place.kind if place.kind in ("attribute", "memo") else kind
    return place._replace(kind=kind, is_portable=place.is_portable and is_portable)


def _is_own(value: object) -> bool:
    return objects.package_of(type(value)) == "evalbook"


def _is_plain_key(key: object) -> bool:
    return type(key) is str and bool(_PLAIN_KEY.fullmatch(key))


def _is_small(container: Any) -> bool:
    left, waiting = _MAX_NESTED_ITEMS, [container]
    while waiting:
        each = waiting.pop()
        if (left := left - len(each)) < 0:
            return False
        items = list(each.values() if type(each) is dict else each)
        waiting += (item for item in items if type(item) in _CONTAINERS)
    return True


def _marshalled(value: Any) -> bytes | None:
    """Plain data at the speed of C. Version 2 writes equal values alike, on every Python."""
    try:
        return marshal.dumps(value, 2)
    except ValueError:
        return None


def _defaults(function: FunctionType) -> dict[str, object]:
    code = function.__code__
    parameters = reversed(code.co_varnames[: code.co_argcount])
    values = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    return values | (function.__kwdefaults__ or {})


def _enclosed(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            values[name] = cell.cell_contents
    return values
