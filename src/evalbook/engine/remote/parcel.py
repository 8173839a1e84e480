"""Packs users' code for other processes, or names what cannot be sent."""

import contextlib
import functools
import inspect
import io
import marshal
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import cloudpickle
from opentelemetry import trace

from evalbook.binding.fingerprint import changed_parts, fingerprint, is_users_object
from evalbook.binding.steps import Step
from evalbook.binding.syntax import instructions_of, nested_code
from evalbook.errors import UsageError

_MAX_DEPTH_SEARCHED = 6
_CACHED_FUNCTION = type(functools.cache(len))


@dataclass(frozen=True, slots=True)
class Parcel:
    """All that a worker needs besides the requests."""

    steps: dict[str, Step]
    timeout: float | None
    set_global_tracer_provider: bool
    instrumentors: list[Any]
    """The classes of those that are switched on here."""
    fingerprints: dict[str, dict[str, str]]
    """Of each step as it is here. Empty when the user's modules go along."""

    def differences(self) -> list[str]:
        """What this process imported in another form than the one that packed the parcel."""
        return [
            f"function {self.steps[key].name}" if label == "function" else label
            for key, packed in self.fingerprints.items()
            for label in changed_parts(packed, _fingerprint(self.steps[key]))
        ]


def pack(
    steps: Sequence[Step], timeout: float | None, set_global: bool, *, by_value: bool
) -> bytes:
    """`by_value` sends the user's own modules along, for workers that cannot import them."""
    parcel = Parcel(
        {step.key: step for step in steps},
        timeout,
        set_global,
        _instrumentors(),
        {} if by_value else {step.key: _fingerprint(step) for step in steps},
    )
    with _users_modules_by_value() if by_value else contextlib.nullcontext():
        try:
            return _dumps(parcel)
        except Exception as error:
            step = next((each for each in steps if not _can_be_sent(each)), steps[0])
            name, culprit = _culprit(step.name, step.function)
            raise UsageError(
                f"The {step.title} cannot be sent to a worker, because of {name!r}, of type "
                f"{type(culprit).__name__} ({error}). Create that object in a function: with "
                "functools.cache, each worker makes it once."
            ) from None


def _fingerprint(step: Step) -> dict[str, str]:
    return fingerprint(step.function, instructions_of)  # A worker may not have the source.


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), trace.Tracer):  # It holds this process's provider.
            return trace.get_tracer, ("evalbook.worker",)
        if type(value) is CodeType:  # cloudpickle would drop its file's name from tracebacks.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is _CACHED_FUNCTION and not _goes_by_name(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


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
    modules = {
        module.__name__: module
        for name, module in list(sys.modules.items())
        if inspect.ismodule(module) and is_users_object(module) and module.__name__ == name
        if name not in registered and name != "__main__"
    }
    for module in modules.values():
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules.values():
            cloudpickle.unregister_pickle_by_value(module)


def _instrumentors() -> list[Any]:
    base = sys.modules.get("opentelemetry.instrumentation.instrumentor")
    found = []
    for cls in base.BaseInstrumentor.__subclasses__() if base else ():
        with contextlib.suppress(TypeError):  # It is abstract, or takes arguments.
            if cls().is_instrumented_by_opentelemetry:  # Instrumentors are singletons.
                found.append(cls)
    return found
