"""What the ready-made evaluators share: picking the values to compare, and wording a result."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from evalbook.attachments import Attachment, facts_of
from evalbook.binding.evaluator import Evaluator, Identity, as_evaluator
from evalbook.errors import DataError, UsageError, suggest
from evalbook.evaluators.prose import without_reasoning
from evalbook.records import EvaluationResult
from evalbook.values import Json

_MAX_QUOTED = 80

_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ITEM = re.compile(rf"{_STRING}|-?\d[\d.]*+|\.\.\.")
# NumPy writes no commas, so Python would join its texts into one.
_ARRAY = re.compile(rf"\[(?:\s*+(?:{_ITEM.pattern}))++\s*\]")
_NUMPY_SCALAR = re.compile(rf"({_STRING})|np\.\w+\(({_ITEM.pattern})\)")
_TIME = re.compile(r"(\d\d:\d\d):00")
_MAX_LITERAL_CHARACTERS = 1_000_000  # Python's parser takes a hundred times that in memory.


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


def unpacked(value: Json) -> Json:
    """The list or dict that a text spells, as JSON or as pandas writes it. Else the value."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{", "(")):
        return value
    if isinstance(parsed := parsed_if_json(text), list | dict):
        return parsed
    if len(text) > _MAX_LITERAL_CHARACTERS:
        return value
    if _ARRAY.fullmatch(text):
        if "..." in (items := _ITEM.findall(text)) and len(items) > 1:
            raise DataError("NumPy left out the middle of this cell's list. Write it as JSON.")
        text = f"[{','.join(items)}]"
    try:
        with warnings.catch_warnings(action="ignore"):  # Of unknown escapes.
            literal = ast.literal_eval(_NUMPY_SCALAR.sub(r"\1\2", text))
        parsed = parse_json(json.dumps(sorted(literal) if isinstance(literal, set) else literal))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value
    return parsed if isinstance(parsed, list | dict) else value


def lists_texts(value: Json) -> bool:
    """Whether it is a list of answers, where `[1, 8]` may be one answer."""
    items = unpacked(value)
    return isinstance(items, list) and bool(items) and all(isinstance(x, str) for x in items)


def single_texts(fields: Fields, output: Json, expected: Json) -> tuple[str, str]:
    """The output and the one expected answer. A cell's list is text only beside another list."""
    wanted, given = fields.expected_text(expected), fields.output_text(output)
    if not lists_texts(wanted) or wanted in given or given.lstrip().startswith("["):
        return given, wanted
    first, *others = unpacked(wanted)
    if others:
        raise DataError(
            f"The expected value is a list, not one text: {quoted(wanted)}. Of the ready-made "
            "evaluators, token_f1 takes the best of several answers."
        )
    return given, first


def as_shown(value: Json) -> list[str]:
    """What a workbook may show for a value: it stores 25% as 0.25, and 9:30 as 09:30:00."""
    if isinstance(value, float) and not value.is_integer():
        return [f"{value:.15g}", f"{value * 100:.15g}%"]
    if isinstance(value, str) and (time := _TIME.fullmatch(value)):
        return [time[1], time[1].removeprefix("0")]
    return []
