"""Sums up a production trace in one row: what it was asked, what it answered, and its cost."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from evalbook.errors import DataError
from evalbook.rows.results import SpanRow
from evalbook.rows.traces import DEFAULT_PROJECT, TraceRow, attribute_hash, session_key
from evalbook.tracing.feedback import has_events, session_in
from evalbook.tracing.messages import HIDDEN, has_content, messages_of, parsed
from evalbook.tracing.prices import spending_of
from evalbook.tracing.spans import KIND, in_tree_order
from evalbook.tracing.steps import role_in
from evalbook.tracing.usage import model_calls
from evalbook.values import Json, decode, encode, storable, to_json

_JSON_VALUES = {
    "input": ("gen_ai.prompt", "traceloop.entity.input"),
    "output": ("gen_ai.completion", "traceloop.entity.output"),
}
_MESSAGE_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message")
# What these return goes to the application, and not to its user.
_HELPERS = ("TOOL", "RETRIEVER", "EMBEDDING", "RERANKER", "GUARDRAIL", "EVALUATOR", "PROMPT")
_CLOCK_SLACK = 2000  # Microseconds. JavaScript rounds a span's start down to the millisecond.

RELEASE_KEYS = ("service.version", "release", "metadata.release", "langfuse.release")

# The conventions' attributes hold content and counts, but for the few that name the system.
_CONVENTIONS = re.compile(
    r"(input|output|llm|gen_ai|ai|tool|retrieval|reranker|embedding|exception|openinference"
    r"|telemetry|traceloop\.entity|evalbook)\.|metadata$"
)
_NAMING = re.compile(
    r"llm\.(model_name|provider|prompt_template\.version)|ai\.telemetry\.metadata\..*"
    r"|gen_ai\.(request\.model|provider\.name|(agent|prompt)\.(name|version))"
)
_MAX_ATTRIBUTES, _MAX_ATTRIBUTE_CHARACTERS = 100, 200


class Exchange(NamedTuple):
    input: Json
    output: Json
    error: str | None


def exchange_of(spans: Sequence[SpanRow], attributes: Mapping[str, dict[str, Json]]) -> Exchange:
    """Of a trace. The spans come each before its children, and `attributes` are theirs by id.

    The root often knows only of HTTP, so the outermost spans that have an input or an output speak
    for the trace: the first for the input, and the last for the outcome.
    """

    def side(span: SpanRow, name: str) -> Json:
        return _side(name, attributes[span.span_id], decode(span.events))

    main = [span for span in spans if not _is_helper(attributes[span.span_id])] or spans
    main_ids = {span.span_id for span in main}
    outermost: list[tuple[SpanRow, Json, Json]] = []
    within: set[str | None] = set()
    for span in spans:
        if span.parent_id in within:
            within.add(span.span_id)
        elif span.span_id in main_ids:
            asked, answered = side(span, "input"), side(span, "output")
            if asked is not None or answered is not None:
                outermost.append((span, asked, answered))
                within.add(span.span_id)
    if not outermost:
        return Exchange(None, None, _first_error(spans))

    outermost.sort(key=lambda each: each[0].start_time)
    last, _, output = max(reversed(outermost), key=lambda each: each[0].end_time)
    error = _first_error(_path_to(last, spans))
    input = next((asked for _, asked, _ in outermost if asked is not None), None)
    if input is None:
        input = _first_side([side(span, "input") for span in main])
    if output is None and error is None:
        latest_first = sorted(main, key=lambda span: -span.end_time)
        answers = ((span, side(span, "output")) for span in latest_first)
        last, output = next((each for each in answers if each[1] is not None), (last, None))
    if output is None:
        return Exchange(input, None, error or _first_error(spans))
    if error:
        return Exchange(input, output, error)

    # A reply is not the request's if the work went on beside or after it, and came to nothing.
    steps = [
        span
        for span in _outlasting(last, spans)
        if _is_step(attributes[span.span_id]) or side(span, "input") is not None
        if attributes[span.span_id].get(KIND) != "EVALUATOR"
    ]
    retried = {span.name: span.start_time for span in steps if span.status != "ERROR"}
    if error := _first_error([each for each in steps if retried.get(each.name, 0) < each.end_time]):
        return Exchange(input, None, error)
    is_superseded = any(
        span.start_time >= last.end_time and role_in(attributes[span.span_id]) == "model"
        for span in steps
        if span.span_id in main_ids
    )
    return Exchange(input, None if is_superseded else output, None)


def _is_step(attributes: dict[str, Json]) -> bool:
    return KIND in attributes or role_in(attributes) is not None


def _is_helper(attributes: dict[str, Json]) -> bool:
    return attributes.get(KIND) in _HELPERS or role_in(attributes) in ("tool", "retriever")


def _outlasting(last: SpanRow, spans: Sequence[SpanRow]) -> list[SpanRow]:
    """The spans outside this one that had not ended when it began, by their start."""
    within = _with_descendants([last], spans)
    began = min(last.start_time + _CLOCK_SLACK, last.end_time)
    others = (span for span in spans if span.span_id not in within and span.end_time > began)
    return sorted(others, key=lambda span: span.start_time)


def _with_descendants(tops: Iterable[SpanRow], spans: Sequence[SpanRow]) -> set[str | None]:
    """Their ids."""
    within: set[str | None] = {span.span_id for span in tops}
    for span in spans:
        if span.parent_id in within:
            within.add(span.span_id)
    return within


def _first_side(values: list[Json]) -> Json:
    return next((value for value in values if value is not None), None)


def _path_to(last: SpanRow, spans: Sequence[SpanRow]) -> list[SpanRow]:
    """From the root down."""
    path = [last]
    for span in reversed(spans):
        if span.span_id == path[-1].parent_id:
            path.append(span)
    return path[::-1]


def _first_error(spans: Sequence[SpanRow]) -> str | None:
    failed = [span for span in spans if span.status == "ERROR"]
    for span in failed:
        if span.status_message:
            return span.status_message
        for event in decode(span.events):
            said = (event["attributes"].get(f"exception.{part}") for part in ("type", "message"))
            if text := ": ".join(map(str, filter(None, said))):
                return storable(text)
    return f"The span {failed[0].name!r} failed." if failed else None


def _side(side: str, attributes: dict[str, Json], events: list[dict[str, Json]]) -> Json:
    """Messages come first, since a model call's plain value is the whole body of its request."""
    for event in events:
        if event["name"].startswith("gen_ai."):
            attributes = event["attributes"] | attributes
    messages = messages_of(side, attributes)
    if attributes.get(KIND) in (None, "LLM") or f"{side}.value" not in attributes:
        messages = messages or _in_events(side, events)
        if messages:
            return _strict(messages if side == "input" else _reply(messages), None)
    if (value := attributes.get(f"{side}.value")) not in (None, HIDDEN):
        is_json = attributes.get(f"{side}.mime_type") == "application/json"
        return _strict(parsed(value), value) if is_json else value
    for key in _JSON_VALUES[side]:
        if isinstance(value := parsed(attributes.get(key)), list | dict):
            return _strict(value, attributes[key])
        if value is not None:
            return attributes[key]
    return None


def _strict(value: Json, otherwise: Json) -> Json:
    """JSON within an attribute may hold NaN, or nest without end."""
    try:
        return to_json(value, "attribute")
    except DataError:
        return otherwise


def _in_events(side: str, events: list[dict[str, Json]]) -> list[Json]:
    """The messages, where each is an event of the span."""
    messages = []
    for event in events:
        fields = event["attributes"]
        if side == "input" and (found := _MESSAGE_EVENT.fullmatch(event["name"])):
            messages.append({"role": found[1], "content": fields.get("content")})
        elif side == "output" and event["name"] == "gen_ai.choice":
            messages.append({"role": "assistant", "content": fields.get("message")})
    return messages if any(map(has_content, messages)) else []


def _reply(messages: list[Json]) -> Json:
    """The text alone, if that is all there is, so that it compares with an expected answer."""
    match messages:
        case [{"tool_calls": _}]:
            pass
        case [{"content": str(text)}]:
            return text
        case [{"parts": [*parts]}] if parts and None not in (texts := [*map(_text_of, parts)]):
            return "".join(filter(None, texts))
    return messages


def _text_of(part: Json) -> str | None:
    match part:
        case {"type": "reasoning" | "thinking"}:
            return ""
        case {"text": str(text)} | {"type": "text", "content": str(text)}:
            return text
    return None


def late_feedback(unordered: Sequence[SpanRow]) -> set[str | None]:
    """The ids of the spans that only bring feedback once the request is over. They are no step."""
    carriers = [e for e in unordered if e.parent_id and has_events(e) and not _does_work(e)]
    if not carriers:
        return set()
    spans = in_tree_order(unordered)
    within = _with_descendants(carriers, spans)
    if ends := [span.end_time for span in spans if span.span_id not in within]:
        return _with_descendants((each for each in carriers if each.start_time >= max(ends)), spans)
    # The rest of the trace has yet to come, or never will.
    silent = (each for each in carriers if _side("input", decode(each.attributes), []) is None)
    return _with_descendants(silent, spans)


def _does_work(span: SpanRow) -> bool:
    attributes = decode(span.attributes)
    kind = attributes.get(KIND)
    is_step = kind == "AGENT" or role_in(attributes) is not None or bool(model_calls([span]))
    return is_step and kind != "EVALUATOR"


def summarise(unordered: Iterable[SpanRow]) -> TraceRow:
    """The row is the same in whatever order the spans arrived."""
    spans = in_tree_order(sorted(unordered, key=lambda span: span.span_id))
    attributes = {span.span_id: decode(span.attributes) for span in spans}
    exchange = exchange_of(spans, attributes)
    # Of the services that a request passes through, often only one names a project.
    projects = (span.project for span in spans if span.project not in (None, DEFAULT_PROJECT))
    project = next(projects, None) or DEFAULT_PROJECT
    session_id = session_in(attributes.values())
    hashes = {each for found in attributes.values() for each in _hashes(found)}
    resources = [*map(_resource, dict.fromkeys(span.resource for span in spans if span.resource))]
    hashes.update(*(each.hashes for each in resources))
    start = min((span.start_time for span in spans if span.start_time), default=0)
    spending = spending_of(model_calls(spans), {})
    return TraceRow(
        trace_id=spans[0].trace_id,
        project=project,
        start_time=start,
        end_time=max(start, *(span.end_time for span in spans)),
        span_count=len(spans),
        model_calls=spending.model_calls,
        input_tokens=spending.input_tokens,
        output_tokens=spending.output_tokens,
        cost=spending.cost,
        session_id=session_id,
        session=session_key(project, session_id) if session_id else spans[0].trace_id,
        name=spans[0].name,
        error=exchange.error,
        attributes=encode(_described([*attributes.values(), *(r.attributes for r in resources)])),
        attribute_hashes=" ".join(sorted(hashes)),
        input=encode(exchange.input),
        output=encode(exchange.output),
    )


def _flattened(attributes: dict[str, Json]) -> Iterator[tuple[str, Json]]:
    """With OpenInference's `metadata` as `metadata.KEY`."""
    yield from attributes.items()
    if isinstance(metadata := parsed(attributes.get("metadata")), dict):
        yield from ((f"metadata.{key}", value) for key, value in metadata.items())


def _hashes(attributes: dict[str, Json]) -> Iterator[str]:
    """A list is also found by an item."""
    for key, value in _flattened(attributes):
        yield attribute_hash(key, value)
        if type(value) is list:
            yield from (attribute_hash(key, item) for item in value)


def _described(outermost_first: Iterable[dict[str, Json]]) -> dict[str, Json]:
    """The short attributes that tell one kind of traffic from another."""
    found: dict[str, Json] = {}
    for attributes in outermost_first:
        for key, value in _flattened(attributes):
            if key not in found and _describes(key) and (kept := _strict(value, None)) is not None:
                found[key] = kept
    short = (each for each in found.items() if len(encode(each[1])) <= _MAX_ATTRIBUTE_CHARACTERS)
    # A request with very many must not lose its release.
    return dict(sorted(short, key=lambda each: each[0] not in RELEASE_KEYS)[:_MAX_ATTRIBUTES])


@functools.lru_cache(maxsize=4096)
def _describes(key: str) -> bool:
    is_short = len(key) <= _MAX_ATTRIBUTE_CHARACTERS
    return is_short and (not _CONVENTIONS.match(key) or bool(_NAMING.fullmatch(key)))


class _Resource(NamedTuple):
    attributes: dict[str, Json]
    hashes: frozenset[str]


@functools.lru_cache(maxsize=64)
def _resource(resource: str) -> _Resource:
    attributes = decode(resource)
    return _Resource(attributes, frozenset(_hashes(attributes)))
