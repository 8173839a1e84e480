"""Checks feedback on production traces, and reads it from OpenTelemetry's evaluation events."""

from collections.abc import Iterator, Mapping

from evalbook.binding.evaluator import read_metric_name, read_results
from evalbook.errors import DataError, UsageError
from evalbook.rows.results import EvaluationRow, SpanRow
from evalbook.rows.traces import Feedback, label_row
from evalbook.values import Json, decode

EVENT = "gen_ai.evaluation.result"

_MAX_NAME = 200
_FIELDS = {"score": "score.value", "label": "score.label", "explanation": "explanation"}


def read_feedback(name: object, kind: str, result: Mapping[str, Json], time: int) -> EvaluationRow:
    """`result` has an `EvaluationResult`'s fields. Raises `DataError` if it cannot be stored."""
    try:
        name = read_feedback_name(name)
    except UsageError as error:
        raise DataError(str(error)) from None
    [read] = read_results(dict(result), None)
    row = label_row(name, kind, read.to_record(), time)
    if not row.has_answer and not row.explanation:
        raise DataError(f"{name!r} has no score, no label and no explanation.")
    return row


def read_feedback_name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name.strip()) <= _MAX_NAME:
        raise UsageError(f"A score needs a name of 1 to {_MAX_NAME} characters, not {name!r:.80}.")
    return read_metric_name(name)


def read_event(attributes: Mapping[str, Json], time: int) -> EvaluationRow:
    """The event does not say who judged. One with an `error.type` is a judge's failure."""
    result = {field: attributes.get(f"gen_ai.evaluation.{key}") for field, key in _FIELDS.items()}
    name, error = attributes.get("gen_ai.evaluation.name"), attributes.get("error.type")
    try:
        row = read_feedback(name, "HUMAN", {"explanation": str(error)} if error else result, time)
    except DataError as problem:
        raise DataError(f"A {EVENT} event was left out. {problem}") from None
    return row._replace(error=row.explanation, explanation=None) if error else row


def has_events(span: SpanRow) -> bool:
    return EVENT in span.events and any(each["name"] == EVENT for each in decode(span.events))


def feedback_on(span: SpanRow, *, is_late: bool = False) -> Iterator[Feedback | DataError]:
    """What its events hold. A late span only carries them for its parent."""
    source = (span.parent_id if is_late else None) or span.span_id
    for event in decode(span.events) if EVENT in span.events else ():
        if event["name"] == EVENT:
            try:
                row = read_event(event["attributes"], event["time"] or span.end_time)
                yield Feedback("trace", span.trace_id, row, source)
            except DataError as error:
                yield error
