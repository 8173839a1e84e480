"""Binds a function's parameters by name, and checks the keyword arguments that a task is given."""

import functools
import inspect
import math
import numbers
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, NamedTuple

from evalbook.errors import UsageError, suggest
from evalbook.values import Json, decode, encode, storable

_UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):  # It would evaluate names that only a type checker imports.
    import annotationlib

    _UNEVALUATED["annotation_format"] = annotationlib.Format.FORWARDREF

_MAX_DEPTH = 50
# Not any name with "token" or "key" in it: max_tokens, eos_token and sort_key are settings.
_SECRET = re.compile(
    r"(api|access|auth|private|secret|subscription)[-_ ]?key$|secret$|passw(or)?d|credentials?$"
    r"|authorization$|(^|(api|access|auth|bearer|refresh|session|hf|hub)[-_ ]?)token$",
    re.IGNORECASE,
)


class Offer(NamedTuple):
    """The names that one sort of function may ask for."""

    role: str
    names: tuple[str, ...]
    lone: str
    """What a lone parameter of another name gets."""
    catch_all: tuple[str, ...]
    """What `**kwargs` gets."""


# These names are final: a new one would rebind somebody's lone parameter.
_TASK = ("input", "expected", "reference", "metadata", "example", "dataset_row", "repetition")
_EVALUATOR = ("output", *_TASK, "trace_id", "experiment_output", "dataset_output")
_SUMMARY = ("outputs", "expected", "runs")

TASK_OFFER = Offer("task", _TASK, lone="input", catch_all=())
EVALUATOR_OFFER = Offer("evaluator", (*_EVALUATOR, "trace"), lone="output", catch_all=_EVALUATOR)
SUMMARY_OFFER = Offer("summary evaluator", _SUMMARY, lone="outputs", catch_all=_SUMMARY)


@dataclass(frozen=True, slots=True)
class Binding:
    """Which offered name goes to which parameter."""

    positional: tuple[str, ...]
    keywords: dict[str, str]
    params: str | None = None
    """Further keywords, as JSON text, so that each call gets its own copy."""

    def asks_for(self, name: str) -> bool:
        return name in self.positional or name in self.keywords.values()

    def call(self, function: Callable[..., Any], value_of: Callable[[str], Any]) -> Any:
        keywords = decode(self.params) if self.params else {}
        for parameter, name in self.keywords.items():
            keywords[parameter] = value_of(name)
        if self.positional:
            return function(*map(value_of, self.positional), **keywords)
        return function(**keywords)


def bind(
    function: Callable[..., Any], name: str, offer: Offer, params: Mapping[str, Json] | None = None
) -> Binding:
    """Match a function's parameters to the offer, or say why they do not fit."""
    who = f"The {offer.role} {name!r}"
    parameters = _open_parameters(function, who, offer)
    parameters = [each for each in parameters if each.name not in (params or ())]
    named = [parameter for parameter in parameters if parameter.kind != Parameter.VAR_KEYWORD]
    required = [parameter for parameter in named if parameter.default is Parameter.empty]
    lone = named if len(named) == 1 else required if len(required) == 1 else []

    positional: list[str] = []
    keywords: dict[str, str] = {}
    for index, parameter in enumerate(named):
        if parameter.kind == Parameter.VAR_POSITIONAL and len(parameters) > 1:
            raise UsageError(
                f"{who} takes *{parameter.name}, which cannot be bound by name. Name its "
                "parameters or, if it wraps another function, use functools.wraps."
            )
        if parameter.name in offer.names:
            given = parameter.name
        elif parameter in lone:
            given = offer.lone
        elif parameter in required:
            passed = ", or a value in params= (--param)" * ("evaluator" not in offer.role)
            raise UsageError(
                f"{who} asks for {parameter.name!r}, which is not offered. "
                f"{suggest(parameter.name, offer.names)} Any other parameter needs a default"
                f"{passed}."
            )
        else:
            continue
        if parameter.kind not in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
            keywords[parameter.name] = given
        elif index == len(positional):
            positional.append(given)
        else:
            raise UsageError(f"{who} must take {parameter.name!r} first, or by keyword.")

    if len(named) < len(parameters):
        taken = {parameter.name for parameter in named} | _presets(function)
        keywords |= {name: name for name in offer.catch_all if name not in taken}
    elif not positional and not keywords:
        raise UsageError(f"{who} asks for nothing. Give it a parameter such as {offer.lone!r}.")
    return Binding(tuple(positional), keywords, encode(params) if params else None)


def require_keywords(function: Callable[..., Any], name: str, names: Iterable[str]) -> None:
    """Refuse a parameter that the task does not take, or that evalbook gives it."""
    who = f"The task {name!r}"
    parameters = parameters_of(function, who, TASK_OFFER)
    takes_any = any(each.kind == Parameter.VAR_KEYWORD for each in parameters)
    kinds = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
    known = [each.name for each in parameters if each.kind in kinds and each.name not in _TASK]
    for each in names:
        if each in _TASK:
            raise UsageError(f"{each!r} comes from the example. Give the parameter another name.")
        if each not in known and not takes_any:
            advice = suggest(each, known) if known else "Add it to the function."
            raise UsageError(f"{who} takes no parameter {each!r}. {advice}")


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, **_UNEVALUATED)


def name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def is_async(function: object) -> bool:
    """Whether a call only builds a coroutine, and so cannot block."""
    if isinstance(function, functools.partial):
        return is_async(function.func)
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _open_parameters(function: Callable[..., Any], who: str, offer: Offer) -> list[Parameter]:
    """The parameters that a partial has not filled."""
    parameters = parameters_of(function, who, offer)
    return [parameter for parameter in parameters if parameter.name not in _presets(function)]


def parameters_of(function: Callable[..., Any], who: str, offer: Offer) -> list[Parameter]:
    if not callable(function):
        raise UsageError(
            f"The {offer.role} must be a function, not {type(function).__name__}. "
            "Pass the function itself, without calling it."
        )
    try:
        return list(signature_of(function).parameters.values())
    except (TypeError, ValueError):
        raise UsageError(
            f"{who} has no signature to read. Wrap it: lambda {offer.lone}: ..."
        ) from None


def _presets(function: object) -> set[str]:
    return set(function.keywords) if isinstance(function, functools.partial) else set()


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name))


def read_params(params: object, option: str = "params") -> dict[str, Json]:
    """Nothing is converted, since a resume must give the task the very same values."""
    if params is None:
        return {}
    if not isinstance(params, Mapping):
        raise UsageError(f"{option} must be a dict of the task's arguments, not {params!r}.")
    return dict(_checked(params, option, 0))


def _checked(value: object, place: str, depth: int) -> Json:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return storable(str.__str__(value))
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        return [_checked(each, f"{place}[{at}]", depth + 1) for at, each in enumerate(value)]
    if isinstance(value, Mapping) and depth < _MAX_DEPTH and all(type(k) is str for k in value):
        for key, each in value.items():
            if is_secret(key) and each and not isinstance(each, bool):
                raise UsageError(
                    f"{place}[{key!r}] looks like a secret, and parameters are stored. "
                    "Have the task read it from the environment."
                )
        return {key: _checked(each, f"{place}[{key!r}]", depth + 1) for key, each in value.items()}
    raise UsageError(
        f"{place} is not a JSON value with text as its keys: it is of type {type(value).__name__}. "
        "Pass a name for the task to look up or, in a sweep's grid, give {label: value}."
    )
