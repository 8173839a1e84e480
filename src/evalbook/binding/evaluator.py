"""Brings every shape of evaluator to one, and reads what it returned."""

import functools
import math
import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from enum import Enum
from typing import Any, Generic, Literal, Protocol, TypeAlias, overload

from msgspec import Struct
from typing_extensions import ParamSpec, TypeVar

from evalbook.binding.signature import is_async, name_of
from evalbook.errors import DataError, UsageError, suggest
from evalbook.records import EvaluationResult, Example, Kind
from evalbook.rows.experiments import BUILT_IN_METRICS, Direction
from evalbook.values import Json, storable, to_plain_json

Function = TypeVar("Function", bound=Callable[..., Any])

_ATTRIBUTE = "__evalbook_identity__"

Arguments = ParamSpec("Arguments", default=...)
Returned = TypeVar("Returned", default=Any)
KindLike: TypeAlias = Kind | Literal["HEURISTIC", "code", "heuristic", "llm", "human"] | Enum

_KINDS: dict[str, Kind] = {"CODE": "CODE", "HEURISTIC": "CODE", "LLM": "LLM", "HUMAN": "HUMAN"}
_DIRECTIONS = ("maximize", "minimize")

BOOLEAN_LABELS = frozenset({str(True), str(False)})

_FIELDS = ("score", "label", "explanation", "metadata", "name")


@dataclass(frozen=True, slots=True)
class Identity:
    """Stored experiments hold hashes of these names and values. `test_identity.py` pins them."""

    factory: str
    settings: Mapping[str, object]
    version: int = 1
    """Rises when a correction can change scores. A resume then scores every output again."""

    def attach(self, function: Function) -> Function:
        vars(function)[_ATTRIBUTE] = self
        return function


def identity_of(function: Callable[..., Any]) -> Identity | None:
    # functools.wraps copies attributes to a wrapper, whose own code must count too.
    return None if hasattr(function, "__wrapped__") else vars(function).get(_ATTRIBUTE)


class _Evaluates(Protocol):
    def evaluate(self, *args: Any, **kwargs: Any) -> object: ...


class _EvaluatesAsync(Protocol):
    def async_evaluate(self, *args: Any, **kwargs: Any) -> object: ...


EvaluatorLike: TypeAlias = Callable[..., object] | _Evaluates | _EvaluatesAsync


@dataclass(frozen=True)
class Evaluator(Generic[Arguments, Returned]):
    """A function with the settings of its metric. Calling it calls the function."""

    function: Callable[Arguments, Returned]
    name: str
    kind: Kind = "CODE"
    direction: Direction = "maximize"
    bounds: tuple[float, float] | None = None
    precheck: Callable[[Iterable[Example]], None] | None = field(default=None, repr=False)
    """Given the examples before any task runs. It raises if the evaluator cannot work."""
    choices: dict[str, float] | None = field(default=None, repr=False, hash=False)
    """The score of each label that a judge can give, which people are offered too."""

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        return self.function(*args, **kwargs)


class _Decorator(Protocol):
    @overload
    def __call__(self, evaluate: _Evaluates | _EvaluatesAsync) -> Evaluator: ...
    @overload
    def __call__(
        self, evaluate: Callable[Arguments, Returned]
    ) -> Evaluator[Arguments, Returned]: ...


@overload
def as_evaluator(
    evaluate: _Evaluates | _EvaluatesAsync,
    *,
    name: str | None = None,
    kind: KindLike | None = None,
    direction: Direction | None = None,
    bounds: tuple[float, float] | None = None,
) -> Evaluator: ...
@overload
def as_evaluator(
    evaluate: Callable[Arguments, Returned],
    *,
    name: str | None = None,
    kind: KindLike | None = None,
    direction: Direction | None = None,
    bounds: tuple[float, float] | None = None,
) -> Evaluator[Arguments, Returned]: ...
@overload
def as_evaluator(
    evaluate: None = None,
    *,
    name: str | None = None,
    kind: KindLike | None = None,
    direction: Direction | None = None,
    bounds: tuple[float, float] | None = None,
) -> _Decorator: ...
def as_evaluator(
    evaluate: EvaluatorLike | None = None,
    *,
    name: str | None = None,
    kind: KindLike | None = None,
    direction: Direction | None = None,
    bounds: tuple[float, float] | None = None,
) -> Evaluator | Callable[..., Evaluator]:
    """Give an evaluator a name, a kind, a direction or bounds. A call or a decorator.

    Args:
        evaluate: A function, or an object with an `evaluate` method.
        name: The metric's name, by default the function's.
        kind: Who scores: `"CODE"`, the default, `"LLM"` or `"HUMAN"`.
        direction: Which way is better: `"maximize"`, the default, or `"minimize"`.
        bounds: The lowest and the highest score. A failed run takes the worse.

    >>> @as_evaluator(direction="minimize", bounds=(0, 500))
    ... def words(output):
    ...     return len(output.split())
    >>> words("two words")
    2
    """
    if direction is not None and direction not in _DIRECTIONS:
        raise UsageError(f"direction={direction!r} is unknown. {suggest(direction, _DIRECTIONS)}")
    checked_kind, checked_bounds = None if kind is None else read_kind(kind), _read_bounds(bounds)

    def wrap(evaluate: object) -> Evaluator:
        # What is left out keeps the wrapped evaluator's own setting.
        inner = to_evaluator(evaluate)
        return replace(
            inner,
            name=read_metric_name(inner.name if name is None else name),
            kind=checked_kind or inner.kind,
            direction=direction or inner.direction,
            bounds=checked_bounds or inner.bounds,
        )

    return wrap if evaluate is None else wrap(evaluate)


def to_evaluator(candidate: Any) -> Evaluator:
    if isinstance(candidate, Evaluator):
        return candidate
    if isinstance(candidate, type) and hasattr(candidate, "evaluate"):
        raise UsageError(f"Pass an instance of the evaluator class: {candidate.__name__}().")
    if hasattr(candidate, "evaluate") or hasattr(candidate, "async_evaluate"):
        return _from_object(candidate)
    if not callable(candidate):
        raise UsageError(
            "An evaluator must be a function or an object with an evaluate method, "
            f"not {type(candidate).__name__}."
        )
    if _is_factory(candidate):
        raise UsageError(
            f"{name_of(candidate)} makes an evaluator. Call it: {name_of(candidate)}()."
        )
    return Evaluator(candidate, name_of(candidate))


def read_kind(kind: object) -> Kind:
    # Arize's classes report "AnnotatorKind.CODE", and Phoenix's report "llm".
    word = str(getattr(kind, "value", kind)).rpartition(".")[2].upper()
    if word not in _KINDS:
        raise UsageError(f"kind={kind!r} is unknown. {suggest(word, _KINDS)}")
    return _KINDS[word]


def read_metric_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise UsageError(f"An evaluator's name must be text that is not empty, not {name!r}.")
    if name in BUILT_IN_METRICS:
        raise UsageError(f"{name!r} is the name of a built-in metric. Choose another.")
    return storable(name)


def _is_factory(candidate: object) -> bool:
    is_ours = str(getattr(candidate, "__module__", "")).startswith("evalbook.evaluators.")
    return is_ours and getattr(candidate, "__qualname__", "").isidentifier()


def _read_bounds(bounds: Any) -> tuple[float, float] | None:
    match bounds:
        case None:
            return None
        case (numbers.Real(), numbers.Real()) if -math.inf < bounds[0] < bounds[1] < math.inf:
            return float(bounds[0]), float(bounds[1])
    raise UsageError(f"bounds must be two finite numbers, (low, high), not {bounds!r}.")


def _from_object(evaluator: Any) -> Evaluator:
    """Adapt an object written for Phoenix or Arize, or in their manner."""
    method = _implemented_method(evaluator)
    if hasattr(evaluator, "input_schema"):
        method = _taking_keywords(method)
    name = getattr(evaluator, "name", None)
    try:
        kind = read_kind(getattr(evaluator, "kind", None))
    except UsageError:
        kind = "CODE"  # The attribute is missing, or means something else to this class.
    return Evaluator(
        method,
        name if isinstance(name, str) else type(evaluator).__name__,
        kind,
        "minimize" if getattr(evaluator, "direction", None) == "minimize" else "maximize",
    )


def _implemented_method(evaluator: Any) -> Any:
    """Of `evaluate` and `async_evaluate`, the one defined last: base classes stub the other."""
    for owner in (evaluator, *type(evaluator).__mro__):
        defined = {"evaluate", "async_evaluate"}.intersection(getattr(owner, "__dict__", ()))
        if len(defined) == 2 and not is_async(evaluator.evaluate):
            return _falling_back(evaluator.evaluate, evaluator.async_evaluate)
        if defined:
            return getattr(evaluator, "evaluate" if "evaluate" in defined else "async_evaluate")
    return evaluator.evaluate


def _falling_back(method: Callable[..., Any], async_method: Callable[..., Any]) -> Any:
    """Phoenix gives an async function both methods, and the sync one only refuses."""

    @functools.wraps(method)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except NotImplementedError:
            return async_method(*args, **kwargs)

    return evaluate


def _taking_keywords(method: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    """phoenix.evals' methods take one dict of every name."""

    def evaluate(**names: Any) -> Any:
        return method(names)

    async def async_evaluate(**names: Any) -> Any:
        return await method(names)

    return async_evaluate if is_async(method) else evaluate


class Result(Struct, frozen=True, gc=False):
    """An `EvaluationResult` that has been checked, in a form that is quick to make and to send."""

    score: float | None = None
    label: str | None = None
    explanation: str | None = None
    metadata: dict[str, Json] | None = None
    name: str | None = None

    def to_record(self) -> EvaluationResult:
        metadata = self.metadata or {}
        return EvaluationResult(self.score, self.label, self.explanation, metadata, self.name)


def folded(label: str) -> str:
    """Equal for labels that differ only in case or outer spaces."""
    return label.strip().casefold()


def read_results(value: object, bounds: tuple[float, float] | None) -> list[Result]:
    """Return one or more checked results, or raise what is stored as the evaluation's error."""
    if type(value) is float and math.isfinite(value):  # The usual case, first for speed.
        results = [Result(value)]
    elif isinstance(value, list) or (isinstance(value, tuple) and value and _is_result(value[0])):
        results = _several(value)
    else:
        results = [_one(value)]
    if bounds:
        for result in results:
            if result.score is not None and not bounds[0] <= result.score <= bounds[1]:
                raise DataError(
                    f"The score {result.score:g} is outside the bounds "
                    f"({bounds[0]:g}, {bounds[1]:g})."
                )
    return results


def _several(values: list[Any] | tuple[Any, ...]) -> list[Result]:
    if not all(map(_is_result, values)):
        raise _unreadable(values)
    results = [_one(value) for value in values]
    names = {result.name for result in results}
    if len(results) > 1 and (None in names or len(names) < len(results)):
        raise DataError("Each result in a list needs a name of its own.")
    return results or [Result()]


def _one(value: Any) -> Result:
    if type(value) is bool:
        return Result(float(value), str(value))
    if value is None:
        return Result()
    if isinstance(value, Mapping):
        if unknown := [key for key in value if key not in _FIELDS]:
            raise DataError(
                f"The result has the key {unknown[0]!r}. {suggest(str(unknown[0]), _FIELDS)}"
            )
        return _checked(**value)
    if _is_result(value):
        return _checked(*(getattr(value, field, None) for field in _FIELDS))
    if isinstance(value, tuple) and len(value) in (2, 3):
        return _checked(*value)
    plain = _scalar(value)
    if isinstance(plain, str):
        return _checked(label=plain)
    if isinstance(plain, int | float):
        return _checked(plain)
    raise _unreadable(value)


def _is_result(value: object) -> bool:
    return isinstance(value, Mapping) or (
        not isinstance(value, str) and (hasattr(value, "score") or hasattr(value, "label"))
    )


def _checked(
    score: Any = None,
    label: Any = None,
    explanation: Any = None,
    metadata: Any = None,
    name: Any = None,
) -> Result:
    score = _scalar(score)
    if isinstance(score, bool) and label is None:
        label = str(score)
    if score is not None and not (isinstance(score, int | float) and math.isfinite(score)):
        raise DataError(f"A score must be a finite number, not {reprlib.repr(score)}.")
    if metadata is not None and not isinstance(metadata, Mapping):
        raise DataError(f"A result's metadata must be a dict, not {type(metadata).__name__}.")
    return Result(
        None if score is None else float(score),
        _text(label, "label"),
        _text(explanation, "explanation"),
        to_plain_json(metadata, "metadata") if metadata else None,
        None if name is None else read_metric_name(name),
    )


def _scalar(value: Any) -> Any:
    """Unwrap NumPy's scalars, decimals, fractions and enum members. Leave the rest."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, Decimal) or hasattr(value, "as_integer_ratio"):
        return float(value)
    return value.value if hasattr(type(value), "__members__") else value


def _text(value: Any, field: str) -> str | None:
    value = _scalar(value)
    if value is None:
        return None
    if not isinstance(value, str | int | float):
        raise DataError(f"A result's {field} must be text, not {type(value).__name__}.")
    return storable(str(value))


def _unreadable(value: object) -> DataError:
    return DataError(
        f"The evaluator returned {reprlib.repr(value)}, of type {type(value).__name__}. Return a "
        "bool, a number, a label, (score, label), an Result or a list of named results."
    )
