"""Checks the spans that OTLP brings, makes rows of them, and decodes its JSON, also of logs.

The specification asks for hex ids, enums as numbers and keys in camel case. Protobuf's own JSON
has base64 and names, and may keep the keys in snake case. Tempo has older keys.
"""

import base64
import contextlib
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, TypeAlias, TypeVar

import msgspec

from evalbook.errors import DataError
from evalbook.rows.results import SpanRow
from evalbook.rows.traces import DEFAULT_PROJECT
from evalbook.tracing.spans import stored_attributes, stored_event
from evalbook.values import Json, decode, encode, storable

MAX_SPANS = 100_000
"""In one request to a server. The Collector's batches hold 8,192."""
MAX_EVENTS = 100_000
"""On one span. The SDKs keep 128."""
MAX_VALUES = 4_000_000
"""In one request. An attribute counts as about four."""
MAX_PROJECT_CHARACTERS = 400
# Each span keeps its own copy.
MAX_RESOURCE_CHARACTERS = 10_000

Event = TypeVar("Event")

PROJECT_KEY = "openinference.project.name"
_STATUSES = {1: "OK", 2: "ERROR"}
_TRACE_ID_BYTES, _SPAN_ID_BYTES = 16, 8

_GROUPS = {
    "traces": ("resourceSpans", "resource_spans", "batches"),
    "logs": ("resourceLogs", "resource_logs"),
}
_WRAPPERS = ("trace", "result")  # Of Tempo's and Jaeger's query APIs.
_STATUS_CODES = {"OK": 1, "ERROR": 2, "1": 1, "2": 2}

# jq and JavaScript hold a time as a float, and may write it as one.
_Time = (
    Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    | Annotated[float, msgspec.Meta(ge=0, lt=2.0**63)]
    | None
)


class SentSpan(NamedTuple):
    """As it was decoded, with its times in nanoseconds."""

    trace_id: bytes
    span_id: bytes
    parent_id: bytes
    name: str
    start_time: int
    end_time: int
    status_code: int
    status_message: str
    attributes: dict[str, Json]
    events: list[tuple[str, int, dict[str, Json]]]


class SentLog(NamedTuple):
    """As it was decoded, with its time in nanoseconds."""

    trace_id: bytes
    span_id: bytes
    event_name: str
    time: int
    body: Json
    attributes: dict[str, Json]
    resource: dict[str, Json]


Sent: TypeAlias = Iterable[tuple[dict[str, Json], Iterable[SentSpan]]]
"""Each resource's attributes, with its spans."""


class TooMany(DataError):
    """A request that is refused for its size, before it fills the memory."""

    def __init__(self, limit: int, things: str) -> None:
        super().__init__(f"one request holds more than {limit:,} {things}. Use smaller batches.")


@dataclass(slots=True)
class Received:
    spans: list[SpanRow] = field(default_factory=list)
    rejected: int = 0
    problem: str = ""
    """Why the first span was rejected, or else what was left out of an accepted one."""


def few_events(events: Collection[Event]) -> Collection[Event]:
    if len(events) > MAX_EVENTS:
        raise DataError(f"a span has more than {MAX_EVENTS:,} events. Lower the SDK's limit.")
    return events


def read_spans(sent: Sent, project: str | None = None, limit: int = MAX_SPANS) -> Received:
    """The valid spans. `project` comes before the one that their resource names."""
    received = Received()
    for resources, (attributes, spans) in enumerate(sent):
        if resources == limit:
            raise TooMany(limit, "resources")
        name = storable(project or str(attributes.get(PROJECT_KEY) or DEFAULT_PROJECT))
        kept = _shortest(stored_attributes(attributes))
        if len(kept) < len(attributes) and not received.problem:
            received.problem = (
                f"A resource is over {MAX_RESOURCE_CHARACTERS:,} characters, so its longest "
                "attributes were left out."
            )
        resource = encode(kept) if kept else None
        for span in spans:
            if len(received.spans) + received.rejected == limit:
                raise TooMany(limit, "spans")
            try:
                received.spans.append(_row(span, name, resource))
            except DataError as error:
                received.problem = received.problem if received.rejected else str(error)
                received.rejected += 1
    return received


def _shortest(attributes: dict[str, Json]) -> dict[str, Json]:
    """As many as fit in a resource."""
    sizes = sorted((len(encode({key: value})), key) for key, value in attributes.items())
    room = MAX_RESOURCE_CHARACTERS
    return {key: attributes[key] for size, key in sizes if (room := room - size) >= 0}


def _row(span: SentSpan, project: str, resource: str | None) -> SpanRow:
    if len(project) > MAX_PROJECT_CHARACTERS:
        raise DataError(f"The project's name is longer than {MAX_PROJECT_CHARACTERS} characters.")
    sizes = len(span.trace_id), len(span.span_id)
    if sizes != (_TRACE_ID_BYTES, _SPAN_ID_BYTES) or not (any(span.trace_id) and any(span.span_id)):
        raise DataError(
            f"The span {span.name[:100]!r} needs a trace id of {_TRACE_ID_BYTES} bytes "
            f"and a span id of {_SPAN_ID_BYTES}, neither all zeros."
        )
    events = [stored_event(name, time // 1000, fields) for name, time, fields in span.events]
    return SpanRow(
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_id=span.parent_id.hex() if any(span.parent_id) else None,
        name=storable(span.name),
        start_time=span.start_time // 1000,
        end_time=span.end_time // 1000,
        status=_STATUSES.get(span.status_code, "UNSET"),
        status_message=storable(span.status_message) or None,
        experiment_id=None,
        step=None,
        project=project,
        attributes=encode(stored_attributes(span.attributes)),
        events=encode(events),
        resource=resource,
    )


class _Message(msgspec.Struct, rename="camel"):
    """In protobuf's JSON, any field may be null or absent."""


class _Array(_Message):
    values: "list[_Value] | None" = None


class _Pairs(_Message):
    values: "list[_Pair] | None" = None


class _Value(_Message, forbid_unknown_fields=True):
    string_value: str | None = None
    bool_value: bool | None = None
    int_value: int | None = None
    double_value: float | None = None
    bytes_value: str | None = None
    array_value: _Array | None = None
    kvlist_value: _Pairs | None = None


class _Pair(_Message):
    key: str = ""
    value: _Value | None = None


class _Attributed(_Message):
    attributes: list[_Pair] | None = None


class _Event(_Attributed):
    name: str | None = None
    time_unix_nano: _Time = None


class _Status(_Message):
    code: int | str | None = None
    message: str | None = None


class _Span(_Attributed):
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    name: str | None = None
    start_time_unix_nano: _Time = None
    end_time_unix_nano: _Time = None
    status: _Status | None = None
    events: list[_Event] | None = None


class _Log(_Attributed):
    trace_id: str | None = None
    span_id: str | None = None
    event_name: str | None = None
    time_unix_nano: _Time = None
    observed_time_unix_nano: _Time = None
    body: _Value | None = None


class _Scope(_Message):
    spans: list[_Span] | None = None
    log_records: list[_Log] | None = None


class _Group(_Message):
    resource: _Attributed | None = None
    scope_spans: list[_Scope] | None = None
    instrumentation_library_spans: list[_Scope] | None = None
    scope_logs: list[_Scope] | None = None


def from_json_body(body: bytes) -> Sent:
    return from_json(_decoded(body))


def logs_from_json_body(body: bytes) -> Iterator[SentLog]:
    for group in _groups(_decoded(body), "logs"):
        resource = _mapping(group.resource.attributes if group.resource else None)
        for log in (log for scope in group.scope_logs or () for log in scope.log_records or ()):
            yield SentLog(
                _id(log.trace_id),
                _id(log.span_id),
                log.event_name or "",
                int(log.time_unix_nano or log.observed_time_unix_nano or 0),
                _value(log.body),
                _mapping(log.attributes),
                resource,
            )


def _decoded(body: bytes) -> Json:
    try:
        return decode(body.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise DataError(f"this is not valid JSON: {error}.") from None


def from_json(request: Json) -> Sent:
    for group in _groups(request, "traces"):
        scopes = group.scope_spans or group.instrumentation_library_spans or ()
        spans = (_span(span) for scope in scopes for span in scope.spans or ())
        yield _mapping(group.resource.attributes if group.resource else None), spans


def _groups(request: Json, signal: str) -> list[_Group]:
    if request == {}:
        return []
    keys = list(request) if isinstance(request, dict) else []
    if len(keys) == 1 and keys[0] in _WRAPPERS:
        return _groups(request[keys[0]], signal)
    if (key := next((each for each in _GROUPS[signal] if each in keys), None)) is None:
        usual = _GROUPS[signal][0]
        raise DataError(f"this is not an OTLP export of {signal}, which has the key {usual!r}.")
    try:
        groups = _in_camel_case(request[key]) if "_" in key else request[key]
        return msgspec.convert(groups or [], list[_Group], strict=False)
    except (msgspec.ValidationError, RecursionError, UnicodeError) as error:
        raise DataError(f"this is not valid OTLP: {str(error).replace('`$', f'`{key}')}.") from None


def _in_camel_case(value: Json) -> Json:
    """Users' own keys are values in OTLP, so they stay."""
    if isinstance(value, dict):
        return {
            re.sub("_(.)", lambda found: found[1].upper(), key): _in_camel_case(each)
            for key, each in value.items()
        }
    return list(map(_in_camel_case, value)) if isinstance(value, list) else value


def _span(span: _Span) -> SentSpan:
    status = span.status or _Status()
    return SentSpan(
        _id(span.trace_id),
        _id(span.span_id),
        _id(span.parent_span_id),
        span.name or "",
        int(span.start_time_unix_nano or 0),
        int(span.end_time_unix_nano or 0),
        _STATUS_CODES.get(str(status.code).upper().removeprefix("STATUS_CODE_"), 0),
        status.message or "",
        _mapping(span.attributes),
        [
            (event.name or "", int(event.time_unix_nano or 0), _mapping(event.attributes))
            for event in few_events(span.events or ())
        ],
    )


def _id(text: str | None) -> bytes:
    """Empty if it is neither hex nor base64. The two never have the same length."""
    with contextlib.suppress(ValueError):
        if text and len(digits := text.removeprefix("0x")) in (16, 32):
            return bytes.fromhex(digits)
        if text and len(text.rstrip("=")) in (11, 22):
            return base64.urlsafe_b64decode(f"{text}==")
    return b""


def _mapping(pairs: list[_Pair] | None) -> dict[str, Json]:
    return {pair.key: _value(pair.value) for pair in pairs or ()}


def _value(value: _Value | None) -> Json:
    if value is None:
        return None
    if value.array_value:
        return list(map(_value, value.array_value.values or ()))
    if value.kvlist_value:
        return _mapping(value.kvlist_value.values)
    for each in msgspec.structs.astuple(value):
        if each is not None:
            return each
    return None
