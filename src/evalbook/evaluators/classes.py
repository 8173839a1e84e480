"""Scores a whole experiment as a classifier."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from evalbook.binding.evaluator import Evaluator, Identity, identity_of
from evalbook.errors import DataError, UsageError, suggest
from evalbook.evaluators.fields import (
    Fields,
    as_text,
    composed,
    from_cell,
    lists_texts,
    unit_evaluator,
    unpacked,
)
from evalbook.records import EvaluationResult
from evalbook.stats.agreement import Confusion
from evalbook.stats.resampling import ClassScore
from evalbook.values import Json, to_json


class _Class(NamedTuple):
    name: str
    is_text: bool


_Pair: TypeAlias = tuple[_Class, _Class | None]


@dataclass(frozen=True)
class Classifier:
    """The settings of a `classification`."""

    fields: Fields
    labels: list[Json] | None = None
    score: ClassScore = "accuracy"

    def read(
        self, outputs: Iterable[Json], expected: Iterable[Json]
    ) -> tuple[list[tuple[str, str | None]], list[str] | None]:
        """Each run's true and given class, and the labels, by their names."""
        shared: dict[_Pair, _Pair] = {}  # One object for each pair, not one for each run.
        each_run = (self._classes_of(*run) for run in zip(outputs, expected, strict=True))
        pairs = [shared.setdefault(pair, pair) for pair in each_run]
        labels = [_class(each, "expected") for each in self.labels or ()]
        names = _names({each for pair in shared for each in pair if each} | {*labels})
        named = {pair: (names[pair[0]], names[pair[1]] if pair[1] else None) for pair in shared}
        return [named[pair] for pair in pairs], [*{names[each]: None for each in labels}] or None

    def _classes_of(self, output: Json, expected: Json) -> _Pair:
        wanted = self.fields.expected(expected)
        truth = _class(unpacked(wanted) if lists_texts(wanted) else wanted, "expected")
        answer = None if output is None else self.fields.output(output)
        return truth, None if answer is None else _class(answer, "output")


def classification(
    labels: Iterable[str | int | float | bool] | None = None,
    score: Literal["accuracy", "precision", "recall", "f1"] = "accuracy",
    *,
    name: str = "classification",
    output_key: str | None = None,
    expected_key: str | None = None,
) -> Evaluator:
    """A summary evaluator. Its metadata holds every score, and the confusion matrix.

    Precision, recall and F1 are plain means over the classes. A failed run is a wrong answer.

    The metadata's keys are `accuracy`, `precision`, `recall`, `f1`, `classes` for each class's own,
    `confusion`, and `unanswered`, which counts failed runs and `None`.

    Args:
        labels: The classes that are averaged. Another reply is then wrong, and no class.
        score: The one that is the metric.
        name: The metric's name.
        output_key: The field of the output to read.
        expected_key: The field of the expected value to read.

    >>> found = classification()(outputs=["cat", "cat"], expected=["cat", "dog"]).metadata
    >>> found["accuracy"], found["precision"], found["confusion"]["dog"]
    (0.5, 0.25, {'cat': 1, 'dog': 0})
    """
    if score not in (known := get_args(ClassScore)):
        raise UsageError(f"score={score!r} is unknown. {suggest(str(score), known)}")
    classifier = Classifier(Fields(output_key, expected_key), _read_labels(labels), score)
    chosen = {"labels": classifier.labels, "score": None if score == "accuracy" else score}
    chosen = {key: value for key, value in chosen.items() if value is not None}
    keys = {"output_key": output_key, "expected_key": expected_key}
    settings = chosen | {key: value for key, value in keys.items() if value is not None}

    def evaluate(outputs: Iterable[Json], expected: Iterable[Json]) -> EvaluationResult:
        pairs, fixed = classifier.read(outputs, expected)
        confusion = Confusion(pairs)
        if not confusion.total:
            return EvaluationResult(explanation="There are no runs.")
        classes, unanswered = fixed or confusion.classes, confusion.total - confusion.given.total()
        macro = confusion.macro_scores(classes)
        scores = {"accuracy": confusion.accuracy, **macro._asdict()}
        return EvaluationResult(
            scores[score],
            f"accuracy {confusion.accuracy:.3f}" if score == "f1" else f"macro F1 {macro.f1:.3f}",
            f"{confusion.agreed:,} of {confusion.total:,} are right, and {unanswered:,} have no "
            f"answer. Over {len(classes):,} classes, the mean precision is "
            f"{macro.precision:.3f}, recall {macro.recall:.3f} and F1 {macro.f1:.3f}.",
            {
                **scores,
                "classes": {
                    each: {**confusion.scores(each)._asdict(), "support": confusion.truths[each]}
                    for each in classes
                },
                "confusion": confusion.matrix(),
                "unanswered": unanswered,
                **({"settings": settings} if settings else {}),
            },
        )

    identity = Identity("classification", {"fields": classifier.fields, **chosen}, version=3)
    return unit_evaluator(evaluate, name, identity)


def classifier_of(function: Callable[..., object]) -> Classifier | None:
    """The settings of a function that `classification` made."""
    identity = identity_of(function) if inspect.isfunction(function) else None
    if identity is None or identity.factory != "classification":
        return None
    settings: Mapping[str, Any] = identity.settings
    return Classifier(**settings)


def stored_classification(name: str, result: EvaluationResult | None) -> Evaluator | None:
    """The evaluator that gave this result, if it is a `classification`."""
    if result is None or not {"accuracy", "classes", "confusion", "unanswered"} <= {
        *result.metadata
    }:
        return None
    return classification(name=name, **result.metadata.get("settings", {}))


def _read_labels(labels: object) -> list[Json] | None:
    if labels is None:
        return None
    listed = [] if isinstance(labels, str) or not isinstance(labels, Iterable) else [*labels]
    values: list[Json] = to_json(listed, "labels")
    if not values or not all(isinstance(each, str | int | float) for each in values):
        raise UsageError(f"labels must be a list of texts, numbers or bools, not {labels!r}.")
    return sorted(values, key=repr) if isinstance(labels, Set) else values


def _class(value: Json, role: str) -> _Class:
    if isinstance(value, dict | list):
        raise DataError(
            f"A class is one text, number or bool, not a {type(value).__name__}. "
            f"Pick its field with {role}_key=."
        )
    return _Class(_name(value), isinstance(value, str))


def _names(classes: set[_Class]) -> dict[_Class, str]:
    """Beside bools or numbers, a text such as "TRUE" or "1.0" is the value that it spells."""
    if all(each.is_text for each in classes):
        return {each: each.name for each in classes}
    values = {each: from_cell(each.name) for each in classes}
    return {
        each: _name(value) if isinstance(value, int | float) else each.name
        for each, value in values.items()
    }


def _name(value: Json) -> str:
    # A data frame's column of whole numbers turns to floats once it has a gap.
    return composed(
        as_text(int(value) if isinstance(value, float) and value.is_integer() else value)
    )
