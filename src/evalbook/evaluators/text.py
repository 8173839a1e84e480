"""Evaluators that compare the output's characters or words."""

import re
from collections import Counter

from evalbook.binding.evaluator import Evaluator, Identity
from evalbook.errors import DataError, UsageError
from evalbook.evaluators.fields import (
    Fields,
    as_shown,
    as_text,
    composed,
    from_cell,
    lists_texts,
    quoted,
    single_texts,
    unit_evaluator,
    unpacked,
    verdict,
)
from evalbook.evaluators.patterns import search
from evalbook.evaluators.prose import (
    SIGNED,
    has_letter,
    names_reasoning,
    plain_number,
    plain_text,
    squad_words,
    words,
)
from evalbook.evaluators.structure import differences
from evalbook.records import EvaluationResult
from evalbook.values import Json


def exact_match(
    ignore_case: bool = False,
    *,
    name: str = "exact_match",
    output_key: str | None = None,
    expected_key: str | None = None,
) -> Evaluator:
    """1 when the output equals the expected value. A number or bool equals its text in a CSV.

    Args:
        ignore_case: Whether capitals equal small letters.
        name: The metric's name.
        output_key: The field of the output to read.
        expected_key: The field of the expected value to read.

    >>> exact_match(ignore_case=True)(output="PARIS", expected={"answer": "Paris"}).score
    1.0
    """
    fields = Fields(output_key, expected_key)

    def equal(given: Json, wanted: Json) -> bool:
        if isinstance(given, list | dict):
            wanted = unpacked(wanted)
        return _equal(_folded(given), _folded(wanted)) if ignore_case else _equal(given, wanted)

    def evaluate(output: Json, expected: Json) -> EvaluationResult:
        wanted, given = fields.expected(expected), fields.output(output)
        if equal(given, wanted) or (isinstance(wanted, float) and given in as_shown(wanted)):
            return verdict(True, f"The output is {quoted(given)}, as expected.")
        answers = unpacked(wanted) if lists_texts(wanted) and wanted != [given] else []
        if any(equal(given, each) for each in answers):
            raise DataError(
                f"The output is one item of the expected list, {quoted(wanted)}, which may want "
                "them all. For any one of them, use token_f1. For all, use json_match."
            )
        near = as_text(given).casefold().split() == as_text(wanted).casefold().split()
        hint = " They differ only in case or whitespace." if near and given is not None else ""
        return verdict(False, f"Expected {quoted(wanted)}, got {quoted(given)}.{hint}")

    return unit_evaluator(
        evaluate,
        name,
        Identity("exact_match", {"fields": fields, "ignore_case": ignore_case}, version=3),
    )


def contains(
    *, name: str = "contains", output_key: str | None = None, expected_key: str | None = None
) -> Evaluator:
    """1 when the expected text is somewhere in the output, in the same case.

    A number or a lone letter is found only whole, so 40 is not in "140", nor A in "ANSWER".

    Args:
        name: The metric's name.
        output_key: The field of the output to read.
        expected_key: The field of the expected value to read.

    >>> contains()(output="It is Paris.", expected="Paris").score
    1.0
    """
    fields = Fields(output_key, expected_key)

    def evaluate(output: Json, expected: Json) -> EvaluationResult:
        given, wanted = single_texts(fields, output, expected)
        if not plain_text(wanted).strip():
            raise DataError("The expected text is blank, which says nothing of an output.")
        given = plain_text(given)
        if isinstance(fields.expected(expected), bool):
            given = given.lower()
        sought = _with_whole_numbers(plain_text(wanted))
        spellings = [plain_text(wanted), *as_shown(fields.expected(expected))]
        found = any(_is_in(each, given) for each in spellings)
        parted = " ".join(map(_with_whole_numbers, given.split(" "))) if not found else ""
        if "\0" in sought and sought in parted:
            raise DataError(
                f"The output is ambiguous: {quoted(wanted)} is there only if a gap between digits "
                "parts two numbers, and is no thousands mark. Have lists written with commas."
            )
        return verdict(found, f"The output {'contains' if found else 'lacks'} {quoted(wanted)}.")

    return unit_evaluator(evaluate, name, Identity("contains", {"fields": fields}, version=3))


def regex(
    pattern: str | re.Pattern[str], *, name: str = "regex", output_key: str | None = None
) -> Evaluator:
    """1 when the pattern is found anywhere in the output.

    Reasoning is searched only by a pattern that names its tag, such as `</think>`.

    Args:
        pattern: A regular expression of Python's `re`, as text or compiled.
        name: The metric's name.
        output_key: The field of the output to read.

    >>> regex("[0-9]{5}")(output="Your order is 10442.").explanation
    'Found "10442".'
    """
    fields = Fields(output_key)
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        raise UsageError(f"pattern must be text or a compiled text pattern, not {pattern!r}.")
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UsageError(f"{pattern!r} is not a regular expression: {error}.") from None

    read = fields.whole_output_text if names_reasoning(compiled.pattern) else fields.output_text

    def evaluate(output: Json) -> EvaluationResult:
        if (found := search(compiled, read(output))) is not None:
            return verdict(True, f"Found {quoted(found)}.")
        return verdict(False, f"Nothing in the output matches {compiled.pattern}")

    return unit_evaluator(
        evaluate, name, Identity("regex", {"fields": fields, "compiled": compiled}, version=2)
    )


def token_f1(
    squad: bool = False,
    *,
    name: str = "token_f1",
    output_key: str | None = None,
    expected_key: str | None = None,
) -> Evaluator:
    """The overlap of words, without case, punctuation and articles.

    Of a list of expected answers, the best counts.

    Signs and symbols count, so `C++` is not `C#`, but the style of quotes, dashes, spaces and
    digits does not. In scripts without spaces, each character is a word.

    Args:
        squad: Whether to normalise exactly as SQuAD does, to compare with published figures.
        name: The metric's name.
        output_key: The field of the output to read.
        expected_key: The field of the expected value to read.

    >>> token_f1()(output="The Eiffel Tower, in Paris", expected="eiffel tower").score
    0.6666666666666666
    """
    fields = Fields(output_key, expected_key)

    def evaluate(output: Json, expected: Json) -> EvaluationResult:
        wanted, given = fields.expected(expected), fields.output_text(output)
        if isinstance(wanted, str) and wanted.lstrip().startswith("["):
            wanted = wanted if given.lstrip().startswith("[") else unpacked(wanted)
        if isinstance(wanted, list):
            answers = [Fields(None).expected_text(each) for each in wanted or [None]]
        else:
            answers = [fields.expected_text(expected), *as_shown(wanted)]
        overlaps = (_overlap(*_counted(given, answer, squad)) for answer in answers)
        return max(overlaps, key=lambda result: result.score or 0)

    settings = {"fields": fields, "squad": bool(squad)}
    return unit_evaluator(evaluate, name, Identity("token_f1", settings, version=3))


def edit_similarity(
    *, name: str = "edit_similarity", output_key: str | None = None, expected_key: str | None = None
) -> Evaluator:
    """1 minus the Levenshtein distance over the longer text's length.

    Args:
        name: The metric's name.
        output_key: The field of the output to read.
        expected_key: The field of the expected value to read.

    >>> edit_similarity()(output="flaw", expected="lawn").score
    0.5
    """
    fields = Fields(output_key, expected_key)

    def evaluate(output: Json, expected: Json) -> EvaluationResult:
        from rapidfuzz.distance import Levenshtein

        given, wanted = map(composed, single_texts(fields, output, expected))
        edits, length = Levenshtein.distance(given, wanted), max(len(given), len(wanted))
        explanation = f"The edit distance is {edits:,}, over a length of {length:,}."
        return EvaluationResult(1 - edits / (length or 1), explanation=explanation)

    return unit_evaluator(
        evaluate, name, Identity("edit_similarity", {"fields": fields}, version=3)
    )


def _equal(given: Json, wanted: Json) -> bool:
    if given is not None and isinstance(given, str) != isinstance(wanted, str):
        given, wanted = (
            from_cell(each) if isinstance(each, str) else each for each in (given, wanted)
        )
    return not any(differences(given, wanted))


def _folded(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _folded(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_folded, value))
    return composed(value).casefold() if isinstance(value, str) else value


def _is_in(wanted: str, text: str) -> bool:
    if len(letter := wanted.strip()) == 1 and letter.lower() != letter.upper():
        return has_letter(text, letter)
    return _with_whole_numbers(wanted) in _with_whole_numbers(text)


def _with_whole_numbers(text: str) -> str:
    """Each number in one spelling, between marks that keep it from being found in another."""
    return SIGNED.sub(lambda number: f"{number['currency'] or ''}\0{plain_number(number)}\1", text)


def _counted(given: str, wanted: str, squad: bool) -> tuple[Counter[str], Counter[str]]:
    if squad:
        return Counter(squad_words(given)), Counter(squad_words(wanted))
    # Case tells an article from a name, and must not part two answers that are otherwise equal.
    articles = words(given, articles=True) == words(wanted, articles=True)
    return Counter(words(given, articles)), Counter(words(wanted, articles))


def _overlap(given: Counter[str], wanted: Counter[str]) -> EvaluationResult:
    shared, total = (given & wanted).total(), given.total() + wanted.total()
    explanation = (
        f"Words in common: {shared:,}, of {given.total():,} in the output and "
        f"{wanted.total():,} expected."
    )
    if missing := wanted - given:
        explanation += f" Missing: {quoted(' '.join(missing))}."
    # As in SQuAD 2.0, two answers with no words agree.
    return EvaluationResult(2 * shared / total if total else 1.0, explanation=explanation)
