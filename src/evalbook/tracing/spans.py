"""Spans' ids and attributes, and the `Run`, `Task` and `Evaluation` spans, built from rows."""

import os
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from evalbook.errors import DataError
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import TASK, EvaluationRow, RunRow, SpanRow
from evalbook.values import Json, decode, encode, to_plain_json

# Not the shared generator: a task that seeds that one would make ids repeat.
_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)

MAX_ATTRIBUTE_CHARACTERS = 1_000_000

MAX_SPANS_PER_CALL = 10_000
DROPPED_SPANS = "evalbook.dropped_spans"
KIND = "openinference.span.kind"


def is_about_a_model(attribute: str) -> bool:
    return attribute.startswith(("llm.", "gen_ai."))


def new_span_id() -> str:
    return _random.getrandbits(64).to_bytes(8).hex()


def new_trace_id() -> str:
    """Rises with time, which keeps the store's index cheap. Samplers read the random half."""
    return (time.time_ns() << 64 | _random.getrandbits(64)).to_bytes(16).hex()


def stored_attributes(attributes: Mapping[str, Any] | None) -> dict[str, Json]:
    return {str(key): _stored(value) for key, value in list((attributes or {}).items())}


def stored_event(name: str, time: int, attributes: Mapping[str, Any] | None) -> dict[str, Json]:
    return {"name": str(name), "time": time, "attributes": stored_attributes(attributes)}


def exception_attributes(kind: str, message: str, traceback: str | None) -> dict[str, str]:
    return {
        "exception.type": kind,
        "exception.message": message,
        "exception.stacktrace": traceback or "",
    }


def _stored(value: Any) -> Json:
    if not isinstance(value, str):
        try:
            value = to_plain_json(value, "attribute")
        except DataError:
            value = repr(value)
    text = encode(value) if isinstance(value, Iterable) and not isinstance(value, str) else value
    if isinstance(text, str) and (excess := len(text) - MAX_ATTRIBUTE_CHARACTERS) > 0:
        return f"{text[:MAX_ATTRIBUTE_CHARACTERS]}… [truncated: {excess:,} characters cut]"
    return value


def whole_trace(
    experiment: ExperimentRecord,
    example: ExampleRow,
    run: RunRow,
    evaluations: Sequence[EvaluationRow],
    stored: Sequence[SpanRow],
) -> list[SpanRow]:
    """A run's built and stored spans, each before its children."""
    calls = defaultdict(list)
    for evaluation in evaluations:
        if evaluation.span_id:
            calls[evaluation.span_id].append(evaluation)
    built = [evaluation_span(example, run, rows) for rows in calls.values()]
    if run.span_id:
        built.append(task_span(experiment, example, run))
    spans = overlaid(built, stored)
    if run.root_span_id:
        spans.append(run_span(experiment, example, run, spans))
    return in_tree_order(spans)


def run_span(
    experiment: ExperimentRecord, example: ExampleRow, run: RunRow, below: Sequence[SpanRow]
) -> SpanRow:
    attributes = {
        **_text_attributes("input", example.input),
        **_output_attributes(run),
        "metadata": encode(experiment.metadata),
        "evalbook.experiment.id": experiment.id,
        "evalbook.experiment.name": experiment.name,
        "evalbook.run.id": run.key.id,
        "evalbook.example.id": run.example_id,
        "evalbook.repetition": run.repetition,
    }
    return _span(run, "Run", "CHAIN", run, attributes)._replace(
        span_id=run.root_span_id or "",
        parent_id=None,
        start_time=min(span.start_time for span in below),
        end_time=max(span.end_time for span in below),
    )


def task_span(experiment: ExperimentRecord, example: ExampleRow, run: RunRow) -> SpanRow:
    attributes = _text_attributes("input", example.input) | _output_attributes(run)
    return _span(run, f"Task: {experiment.task.name}", "CHAIN", run, attributes)


def evaluation_span(example: ExampleRow, run: RunRow, rows: Sequence[EvaluationRow]) -> SpanRow:
    """The span of one call, which may have returned several results."""
    seen = f'{{"input":{example.input},"output":{run.output},"expected":{example.output}}}'
    attributes = _text_attributes("input", seen)
    if results := [asdict(result) for row in rows if (result := row.result)]:
        attributes |= _text_attributes("output", encode(results if results[1:] else results[0]))
    name = rows[0].evaluator
    return _span(run, f"Evaluation: {name}", "EVALUATOR", rows[0], attributes)._replace(step=name)


def overlaid(built: Iterable[SpanRow], stored: Iterable[SpanRow]) -> list[SpanRow]:
    """All the spans. A stored span with a built one's id holds what user code set on it."""
    spans = {span.span_id: span for span in stored}
    for span in built:
        spans[span.span_id] = _merged(span, spans[span.span_id]) if span.span_id in spans else span
    return list(spans.values())


def in_tree_order(spans: Sequence[SpanRow]) -> list[SpanRow]:
    ids = {span.span_id for span in spans}
    children = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start_time):
        children[span.parent_id if span.parent_id in ids else None].append(span)
    ordered, stack = [], children.pop(None, [])[::-1]
    while stack:
        ordered.append(span := stack.pop())
        stack += reversed(children.pop(span.span_id, []))
    # What is left is its own ancestor, which only a faulty client can send.
    return ordered + [span for siblings in children.values() for span in siblings]


def _merged(built: SpanRow, users: SpanRow) -> SpanRow:
    outcome = users if users.status == "ERROR" and built.status != "ERROR" else built
    return built._replace(
        name=users.name or built.name,
        status=outcome.status,
        status_message=outcome.status_message,
        attributes=encode(decode(built.attributes) | decode(users.attributes)),
        events=encode(decode(users.events) + decode(built.events)),
    )


def _span(
    run: RunRow, name: str, kind: str, call: RunRow | EvaluationRow, attributes: dict[str, Json]
) -> SpanRow:
    events = []
    if call.error is not None:
        error_kind, _, message = call.error.partition(": ")
        described = exception_attributes(error_kind, message, call.traceback)
        events.append(stored_event("exception", call.end_time, described))
    return SpanRow(
        trace_id=run.trace_id,
        span_id=call.span_id or "",
        parent_id=run.root_span_id,
        name=name,
        start_time=call.start_time,
        end_time=call.end_time,
        status="OK" if call.error is None else "ERROR",
        status_message=call.error,
        experiment_id=run.experiment_id,
        step=TASK,
        project=None,
        attributes=encode({KIND: kind, **attributes}),
        events=encode(events),
    )


def _output_attributes(run: RunRow) -> dict[str, Json]:
    return _text_attributes("output", run.output) if run.error is None else {}


def _text_attributes(side: str, json_text: str) -> dict[str, Json]:
    if json_text.startswith('"'):
        return {f"{side}.value": decode(json_text), f"{side}.mime_type": "text/plain"}
    return {f"{side}.value": json_text, f"{side}.mime_type": "application/json"}
