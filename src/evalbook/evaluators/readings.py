"""Tells which answer an evaluator read from an output, so that long outputs can agree."""

import re

from evalbook.binding.evaluator import BOOLEAN_LABELS
from evalbook.evaluators.fields import quoted, unwrapped
from evalbook.rows.results import EvaluationRow
from evalbook.values import Json

# The explanations of numeric_match and multiple_choice.
_READ = re.compile(
    r"Expected .+, and the "
    r"(?:(?:answer is|reply settles on) (?!no option)(.+)"
    r"|output has no number|reply settles on no option|reply names .+)\."
)
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:[.,/]\d+)*")
_THOUSANDS = re.compile(r",(?=\d{3}\b)")
# A number, alone or marked as the answer at the end of a worked solution.
_EXPECTED_NUMBER = re.compile(rf"(?:\A|#### |: )({_NUMBER.pattern})\Z")


def answer_read(output: Json, expected: Json, evaluation: EvaluationRow) -> Json:
    """`None` if the output gives no answer, or the expected number in another form."""
    explanation, label = evaluation.explanation or "", evaluation.label
    if read := _READ.fullmatch(explanation):
        return read[1]
    output, expected = unwrapped(output), unwrapped(expected)
    if isinstance(output, dict):
        named = [each for each in output.values() if f", got {quoted(each)}." in explanation]
        shared = isinstance(expected, dict) and {k: output[k] for k in expected if k in output}
        return named[0] if named else shared or output
    if not isinstance(output, str):
        return output
    if label and label not in BOOLEAN_LABELS and evaluation.kind == "CODE" and label in output:
        return label
    if right := _EXPECTED_NUMBER.search(str(expected).strip()):
        numbers = _NUMBER.findall(output)
        given = _bare(numbers[-1]) if numbers else None
        return None if given == _bare(right[1]) else given
    return output.strip() or None


def _bare(number: str) -> str:
    return re.sub(r"\.0{1,2}$", "", _THOUSANDS.sub("", number))
