"""Checks feedback on production traces, and reads it from OpenTelemetry's evaluation events."""

from collections.abc import Iterable, Iterator, Mapping

from evalbook.binding.evaluator import read_metric_name, read_results
from evalbook.errors import DataError, UsageError
from evalbook.rows.clock import now
from evalbook.rows.results import EvaluationRow, SpanRow
from evalbook.rows.traces import Feedback, label_row
from evalbook.tracing.otlp import PROJECT_KEY, SentLog
from evalbook.values import Json, decode, storable

EVENT = "gen_ai.evaluation.result"
ON_SPAN = "event:"
"""Starts the source of feedback that is derived from a stored span."""

_SESSION_KEYS = ("session.id", "gen_ai.conversation.id")
_MAX_NAME = 200
_FIELDS = {"score": "score.value", "label": "score.label", "explanation": "explanation"}


def read_feedback(name: object, kind: str, result: Mapping[str, Json], time: int) -> EvaluationRow:
    """`result` has an `EvaluationResult`'s fields. Raises `DataError` if it cannot be stored."""
    try:
        name, [read] = read_feedback_name(name), read_results(dict(result), None)
    except UsageError as error:
        raise DataError(str(error)) from None
    except OverflowError:
        raise DataError("The score is too large for a floating-point number.") from None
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
    row = read_feedback(name, "HUMAN", {"explanation": str(error)} if error else result, time)
    return row._replace(error=row.explanation, explanation=None) if error else row


def has_events(span: SpanRow) -> bool:
    return EVENT in span.events and any(each["name"] == EVENT for each in decode(span.events))


def feedback_on(span: SpanRow, *, is_late: bool = False) -> Iterator[Feedback | DataError]:
    """What its events hold. A late span only carries them for its parent."""
    source = f"{ON_SPAN}{span.parent_id if is_late else span.span_id}"
    for event in decode(span.events) if EVENT in span.events else ():
        if event["name"] == EVENT:
            try:
                row = read_event(event["attributes"], event["time"] or span.end_time)
                yield Feedback("trace", span.trace_id, row, source)
            except DataError as error:
                yield error


def feedback_in(logs: Iterable[SentLog], project: str | None) -> Iterator[Feedback | DataError]:
    """Other records than evaluation events are passed over."""
    for log in logs:
        attributes = (log.body if isinstance(log.body, dict) else {}) | log.attributes
        if EVENT in (log.event_name, attributes.get("event.name")):
            try:
                yield _logged(log, attributes, project or log.resource.get(PROJECT_KEY))
            except DataError as error:
                yield error


def _logged(log: SentLog, attributes: dict[str, Json], project: Json) -> Feedback:
    row = read_event(attributes, log.time // 1000 or now())
    if len(log.trace_id) == 16 and any(log.trace_id):
        return Feedback("trace", log.trace_id.hex(), row, log.span_id.hex()[:16])
    if session_id := session_in([attributes]):
        return Feedback("session", session_id, row, project=project and storable(str(project)))
    raise DataError(
        f"{row.name!r} does not say what it is about. Emit it in the context of the request's "
        "span, or give it a session.id."
    )


def session_in(each_spans: Iterable[Mapping[str, Json]]) -> str | None:
    """The first session's id among these attributes."""
    found = (each[key] for each in each_spans for key in _SESSION_KEYS if each.get(key))
    return storable(str(next(found, ""))) or None
