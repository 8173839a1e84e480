"""What the ready-made evaluators share: picking the values to compare, and wording a result."""

import json
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from evalbook.attachments.attachment import Attachment
from evalbook.attachments.references import facts_of
from evalbook.binding.evaluator import Evaluator, as_evaluator
from evalbook.binding.identity import Identity
from evalbook.errors import DataError, UsageError, suggest
from evalbook.evaluators.prose import without_reasoning
from evalbook.jsonable import Json
from evalbook.records import EvaluationResult

_MAX_QUOTED = 80


@dataclass(frozen=True, slots=True)
class Fields:
    """Which parts of the output and of the expected value are compared. Reasoning never is."""

    output_key: str | None
    expected_key: str | None = None
    unwrap: bool = True
    """Whether a dict with one key stands for its value."""

    def __post_init__(self) -> None:
        for name in ("output_key", "expected_key"):
            if not isinstance(key := getattr(self, name), str | None):
                raise UsageError(f"{name} must be the name of one field, not {key!r}.")

    def output(self, output: Json) -> Json:
        return self._pick(output, self.output_key, "output")

    def expected(self, expected: Json) -> Json:
        if expected is not None:
            expected = self._pick(expected, self.expected_key, "expected value")
        if expected is None:
            raise DataError(
                "The example has no expected value. Give it one: an `expected` column, or "
                "output_keys= in create_dataset."
            )
        return expected

    def output_text(self, output: Json) -> str:
        return _single_text(self.output(output), "output", "output_key")

    def whole_output_text(self, output: Json) -> str:
        """With its reasoning."""
        return _single_text(self._field(output, self.output_key, "output"), "output", "output_key")

    def expected_text(self, expected: Json) -> str:
        return _single_text(self.expected(expected), "expected value", "expected_key")

    def _pick(self, value: Json, key: str | None, role: str) -> Json:
        picked = self._field(value, key, role)
        return without_reasoning(picked) if isinstance(picked, str) else picked

    def _field(self, value: Json, key: str | None, role: str) -> Json:
        if key is None:
            return unwrapped(value) if self.unwrap else value
        if not isinstance(value, dict):
            raise DataError(f"The {role} is not a dict, so it has no {key!r}: {quoted(value)}.")
        if key not in value:
            raise DataError(f"The {role} has no key {key!r}. {suggest(key, value)}")
        return value[key]


def field_among(key: str, holders: Mapping[str, Any]) -> Json:
    """From the first holder that has it."""
    dicts = [each for each in holders.values() if isinstance(each, Mapping)]
    for each in dicts:
        if each.get(key) is not None:
            found: Json = each[key]
            return found
    *first, last = holders
    known = [name for each in dicts for name in each if name != key]
    raise DataError(
        f"There is no {key!r} in the {', '.join(first)} or {last}. {suggest(key, known)}"
    )


def unit_evaluator(evaluate: Callable[..., Any], name: str, identity: Identity) -> Evaluator:
    """An evaluator whose scores run from 0 to 1."""
    return as_evaluator(identity.attach(evaluate), name=name, bounds=(0, 1))


def verdict(passed: bool, explanation: str) -> EvaluationResult:
    """What a returned bool is stored as, with a reason."""
    return EvaluationResult(float(passed), str(passed), explanation)


def unwrapped(value: Json) -> Json:
    return next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value


def as_text(value: Json) -> str:
    """An attachment stands as its digest and its media type, so that equal ones read alike."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=lambda each: facts_of(each)[:2])


def composed(text: str) -> str:
    """An accented letter can be stored as one character or as two, and is the same letter."""
    return unicodedata.normalize("NFC", text)


def from_cell(text: str) -> Json:
    """The value that a CSV cell spells. Python writes `True`, and spreadsheets write `TRUE`."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return parsed_if_json(text) if text == text.strip() else text


def quoted(value: Json) -> str:
    text = json.dumps(value, ensure_ascii=False, default=repr)
    return text if len(text) <= _MAX_QUOTED else f"{text[: _MAX_QUOTED - 1]}…"


def parse_json(text: str) -> Json:
    """Raises `ValueError` unless the text is strict JSON."""

    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("It is nested too deeply") from None


def parsed_if_json(value: Json) -> Json:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _single_text(value: Json, role: str, option: str) -> str:
    # Searching a dict's JSON would find its keys and its other fields too.
    if isinstance(value, dict):
        keys = ", ".join(map(repr, value)) or "it has none"
        raise DataError(f"The {role} is a dict, not one text. Pick a key with {option}=: {keys}.")
    if isinstance(value, Attachment):
        raise DataError(f"The {role} is an attachment, not text: {value}.")
    if isinstance(value, list):
        raise DataError(f"The {role} is a list, not one text: {quoted(value)}.")
    return "" if value is None else as_text(value)
