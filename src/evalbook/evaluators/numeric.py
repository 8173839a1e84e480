"""Compares the final number of the output with that of the expected value."""

import math
import numbers
from decimal import Decimal
from fractions import Fraction

from evalbook.binding.evaluator import Evaluator
from evalbook.binding.identity import Identity
from evalbook.errors import DataError, UsageError
from evalbook.evaluators.answers import Answer, Value, expected_answer, given_answer
from evalbook.evaluators.cells import single_texts
from evalbook.evaluators.fields import Fields, quoted, unit_evaluator, verdict
from evalbook.jsonable import Json
from evalbook.records import EvaluationResult

_NOISE = Fraction(5, 10**15)  # A workbook shows 15 digits, and stores 0.1 + 0.2 with 17.


def numeric_match(
    tolerance: float = 0,
    *,
    name: str = "numeric_match",
    output_key: str | None = None,
    expected_key: str | None = None,
) -> Evaluator:
    """1 when the number that the output marks as its answer, or else its last, is the expected.

    A number that matches in only one of two readings, as "1.250" does 1250, is an error.

    Args:
        tolerance: How far apart the two numbers may be.
        name: The metric's name.
        output_key: The field of the output to read.
        expected_key: The field of the expected value to read.

    >>> numeric_match()(output="3 months lose -$1,250.00.", expected=-1250).score
    1.0
    """
    fields = Fields(output_key, expected_key)
    if (
        isinstance(tolerance, bool)
        or not isinstance(tolerance, numbers.Real | Decimal)
        or not 0 <= float(tolerance) < math.inf
    ):
        raise UsageError(f"tolerance must be a number from 0 up, not {tolerance!r}.")
    tolerance = float(tolerance)

    # In exact arithmetic, since in floats 1.1 is more than 0.1 away from 1.
    allowed = Fraction(str(tolerance))

    def evaluate(output: Json, expected: Json) -> EvaluationResult:
        reply, text = single_texts(fields, output, expected)
        if not (wanted := expected_answer(text)):
            raise DataError(f"The expected value has no number in it: {quoted(text)}.")
        if not (given := given_answer(reply, wanted)):
            return verdict(False, f"Expected {wanted.text}, and the output has no number.")
        # Only text can be read in two ways.
        if not isinstance(fields.expected(expected), str):
            wanted = Answer(wanted.text, wanted.value)
        if not isinstance(fields.output(output), str):
            given = Answer(given.text, given.value)
        stored = fields.expected(expected)
        noise = abs(Fraction(stored)) * _NOISE if isinstance(stored, float) and stored % 1 else 0
        close = _agree(given, wanted, allowed + noise)
        margin = f" ± {tolerance:g}" if tolerance else ""
        return verdict(close, f"Expected {wanted.text}{margin}, and the answer is {given.text}.")

    settings = {"fields": fields, "tolerance": tolerance}
    return unit_evaluator(evaluate, name, Identity("numeric_match", settings, version=3))


def _agree(given: Answer, wanted: Answer, tolerance: Fraction) -> bool:
    usual = _close(given.value, wanted.value, tolerance)
    if usual and given.text == wanted.text:
        return True
    if not usual and given.is_percentage != wanted.is_percentage:
        given, wanted = _with_share(given), _with_share(wanted)
        # A workbook stores 25% as 0.25. A whole number more likely counts percent itself.
        share = given.others[-1] if given.is_percentage else ()
        if (
            _close(share, wanted.value, min(tolerance, _NOISE))
            and Fraction(share[0]).denominator > 1
        ):
            return True
    for one, other in ((given, wanted), (wanted, given)):
        for value in one.others:
            if _close(value, other.value, tolerance) != usual and (one.is_doubtful or not usual):
                raise DataError(
                    f"{quoted(one.text)} is ambiguous: it may be {_shown(one.value)} or "
                    f"{_shown(value)}, and only one of them matches {quoted(other.text)}. "
                    "Have it written as a plain number, or return a number in place of text."
                )
    return usual


def _with_share(answer: Answer) -> Answer:
    if not answer.is_percentage:
        return answer
    return answer._replace(others=(*answer.others, (Fraction(answer.value[0]) / 100,)))


def _close(given: Value, wanted: Value, tolerance: Fraction) -> bool:
    return len(given) == len(wanted) and all(
        one == other
        if isinstance(one, str) or isinstance(other, str)
        else abs(one - other) <= tolerance
        for one, other in zip(given, wanted, strict=True)
    )


def _shown(value: Value) -> str:
    return " ".join(
        each if isinstance(each, str) else str(Decimal(each.numerator) / each.denominator)
        for each in value
    )
