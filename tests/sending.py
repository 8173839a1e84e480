"""Spans in OTLP's JSON, as an application would send them."""

import json
from datetime import UTC, datetime
from pathlib import Path

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def trace_id(number):
    return f"{number:032x}"


def any_value(value):
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(any_value, value))}}
    if isinstance(value, dict):
        return {"kvlistValue": {"values": pairs(value)}}
    kind = {str: "string", bool: "bool", int: "int", float: "double"}[type(value)]
    return {f"{kind}Value": str(value) if kind == "int" else value}


def pairs(attributes):
    return [{"key": key, "value": any_value(value)} for key, value in attributes.items()]


def span(trace, number=1, parent=None, attributes=(), *, at=0, seconds=1, error=None, events=()):
    """It starts `at` seconds after `NOON`."""
    start = int(NOON.timestamp() + at) * 10**9
    return {
        "traceId": trace_id(trace),
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": f"span {number}",
        "startTimeUnixNano": str(start),
        "endTimeUnixNano": str(start + int(seconds * 10**9)),
        "status": {} if error is None else {"code": 2, "message": error},
        "attributes": pairs(dict(attributes)),
        "events": [{"name": name, "attributes": pairs(fields)} for name, fields in events],
    }


def said(input, output=None):
    return {"input.value": input} | ({} if output is None else {"output.value": output})


def used(input_tokens, output_tokens, model="gpt-4o-mini"):
    return {
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": input_tokens,
        "gen_ai.usage.output_tokens": output_tokens,
    }


def request(*spans, project="shop", resource=()):
    attributes = pairs({"openinference.project.name": project, **dict(resource)})
    group = {"resource": {"attributes": attributes}, "scopeSpans": [{"spans": list(spans)}]}
    return {"resourceSpans": [group]}


def saved(*requests, name="traces.jsonl"):
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in requests))
    return name


def turn(trace, session, input, output=None, attributes=(), **how):
    """A request of a session, by default `trace` minutes after `NOON`."""
    known = said(input, output) | ({"session.id": session} if session else {}) | dict(attributes)
    return span(trace, trace, None, known, **{"at": 60 * trace} | how)


def rating(name, score=None, **more):
    """OpenTelemetry's event for a score."""
    fields = {"name": name} | ({} if score is None else {"score.value": score}) | more
    return "gen_ai.evaluation.result", {f"gen_ai.evaluation.{k}": v for k, v in fields.items()}
