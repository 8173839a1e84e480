"""Packs users' code for other processes, and tells whether they then have the same."""

import contextlib
import dis
import functools
import inspect
import io
import marshal
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
from opentelemetry import trace

from evalbook.binding.fingerprints.objects import is_users_object
from evalbook.binding.fingerprints.parts import UNSEEN, Parts
from evalbook.binding.fingerprints.syntax import instructions_of, nested_code
from evalbook.binding.fingerprints.walk import Place, Walk
from evalbook.binding.simulated import Simulated
from evalbook.binding.steps import Step
from evalbook.errors import UsageError

_UNCERTAIN = ("object", "unseen")

StepKey = tuple[int, str]
"""A plan's place among those of the call, and `Step.key`."""

_MAX_DEPTH_SEARCHED = 6
_CACHED_FUNCTION = type(functools.cache(len))


class Discrepancy(NamedTuple):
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


def mismatches(sent: Parts, found: Parts) -> list[Discrepancy]:
    sides = {name: (sent.get(name, UNSEEN), found.get(name, UNSEEN)) for name in sent | found}
    return [
        Discrepancy(not any(side.startswith(_UNCERTAIN) for side in pair), name)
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


@dataclass(frozen=True, slots=True)
class CodeBundle:
    """All that a worker needs besides the requests."""

    steps: dict[StepKey, Step]
    timeout: float | None
    set_global_tracer_provider: bool
    instrumentors: list[Any]
    """The classes of those that are switched on here."""
    users_modules: frozenset[str] = frozenset()
    fingerprints: dict[StepKey, dict[str, str]] = field(default_factory=dict)
    """Of each step that the worker must check."""
    to_import: bytes | None = None
    """Loaded first, if it can be, since importing a module may also set up a library."""

    def differences(self) -> list[Discrepancy]:
        """What this process has in another form than the one that packed the bundle."""
        return [
            each._replace(name=each.name or self.steps[key].name)
            for key, sent in self.fingerprints.items()
            for each in mismatches(
                sent, portable_fingerprint(self.steps[key].function, self.users_modules)
            )
        ]


class Bundler:
    def __init__(self, steps: dict[StepKey, Step], timeout: float | None, set_global: bool) -> None:
        self._bundle = CodeBundle(steps, timeout, set_global, _instrumentors())

    def plain(self) -> bytes:
        """The workers import the user's modules for themselves."""
        return _pack(self._bundle)

    def checked(self) -> bytes:
        """The same, and they refuse it if theirs are unlike the ones here."""
        modules, steps = frozenset(users_modules()), self._bundle.steps
        fingerprints = {
            key: portable_fingerprint(step.function, modules) for key, step in steps.items()
        }
        return _pack(replace(self._bundle, users_modules=modules, fingerprints=fingerprints))

    def whole(self) -> bytes:
        """The user's modules go along."""
        bundle = replace(self._bundle, to_import=self.plain())
        with _users_modules_by_value():
            return _pack(bundle)


class Unsendable(UsageError):
    """Something that the code uses cannot be pickled."""


def _pack(bundle: CodeBundle) -> bytes:
    try:
        return _dumps(bundle)
    except Exception as error:
        steps = list(bundle.steps.values())
        step = next((each for each in steps if not _can_be_sent(each)), steps[0])
        name, culprit = _culprit(step.name, step.function)
        raise Unsendable(
            f"The {step.title} cannot be sent to a worker, because of {name!r}, of type "
            f"{type(culprit).__name__} ({error}). Create that object in a function: with "
            "functools.cache, each worker makes it once."
        ) from None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), trace.Tracer):  # It holds this process's provider.
            return trace.get_tracer, ("evalbook.worker",)
        if type(value) is CodeType:  # cloudpickle would drop its file's name from tracebacks.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is _CACHED_FUNCTION and not _goes_by_name(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if type(value) is FunctionType:
            _settle_annotations(value)
        return super().reducer_override(value)


def _settle_annotations(function: FunctionType) -> None:
    """cloudpickle evaluates them, which fails for a name that only a type checker imports."""
    if sys.version_info >= (3, 14):
        import annotationlib

        try:
            annotationlib.get_annotations(function)
        except NameError:
            as_text = annotationlib.Format.STRING
            function.__annotations__ = annotationlib.get_annotations(function, format=as_text)


def _goes_by_name(function: Any) -> bool:
    """Left to itself, a cached function is pickled by name even where a plain one would not be."""
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return function.__module__ not in by_value and "<" not in function.__qualname__


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _can_be_sent(value: object) -> bool:
    try:
        _dumps(value)
    except Exception:
        return False
    return True


def _culprit(name: str, value: object) -> tuple[str, object]:
    """The innermost thing in the user's own code that cannot be pickled."""
    for _ in range(_MAX_DEPTH_SEARCHED):
        parts = (part for part in _parts(value).items() if not _can_be_sent(part[1]))
        name, value = next(parts, (name, value))
    return name, value


def _parts(value: Any) -> Mapping[str, object]:
    if isinstance(value, functools.partial):
        return {"function": value.func, "argument": value.args, **value.keywords}
    if isinstance(value, Simulated):
        return {"agent": value.agent, "setup": value.setup, **value.user_identity.settings}
    if type(value) is _CACHED_FUNCTION:
        return {value.__wrapped__.__name__: value.__wrapped__}
    if inspect.ismodule(value) and is_users_object(value):
        return {name: each for name, each in vars(value).items() if not name.startswith("__")}
    if inspect.ismethod(value):
        return {"self": value.__self__}
    if inspect.isfunction(value):
        names = {name for code in nested_code(value.__code__) for name in code.co_names}
        used = {name: each for name, each in value.__globals__.items() if name in names}
        return used | dict(inspect.getclosurevars(value).nonlocals)
    if not is_users_object(type(value)):
        return {}
    methods = {name: each for name, each in vars(type(value)).items() if inspect.isfunction(each)}
    return {**getattr(value, "__dict__", {}), **methods}


@contextlib.contextmanager
def _users_modules_by_value() -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    skipped = {"__main__", *registered}
    modules = [module for name, module in users_modules().items() if name not in skipped]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _instrumentors() -> list[Any]:
    base = sys.modules.get("opentelemetry.instrumentation.instrumentor")
    found = []
    for cls in base.BaseInstrumentor.__subclasses__() if base else ():
        with contextlib.suppress(TypeError):  # It is abstract, or takes arguments.
            if cls().is_instrumented_by_opentelemetry:  # Instrumentors are singletons.
                found.append(cls)
    return found
