"""Decodes OTLP's protobuf. Needs opentelemetry-proto, so import it only on use."""

import base64
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from evalbook.errors import DataError
from evalbook.tracing.otlp import MAX_VALUES, Sent, SentLog, SentSpan, TooMany, few_events
from evalbook.values import Json

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_SMALLEST_FIELD_BYTES, _LONGEST_VARINT_BYTES = 2, 10

Request = TypeVar("Request", bound=Message)

_Shape: TypeAlias = dict[int, "_Shape"]
"""By number, the fields of a message that are messages themselves."""


def from_protobuf(body: bytes, limit: int = MAX_VALUES) -> Sent:
    for group in _parsed(ExportTraceServiceRequest, body, limit).resource_spans:
        spans = (_span(span) for scope in group.scope_spans for span in scope.spans)
        yield _mapping(group.resource.attributes), spans


def logs_from_protobuf(body: bytes) -> Iterator[SentLog]:
    for group in _parsed(ExportLogsServiceRequest, body, MAX_VALUES).resource_logs:
        resource = _mapping(group.resource.attributes)
        for log in (log for scope in group.scope_logs for log in scope.log_records):
            time = log.time_unix_nano or log.observed_time_unix_nano
            said = _value(log.body), _mapping(log.attributes), resource
            yield SentLog(log.trace_id, log.span_id, log.event_name, time, *said)


def _parsed(request: type[Request], body: bytes, limit: int) -> Request:
    if len(body) > _SMALLEST_FIELD_BYTES * limit and _has_more_fields(request, body, limit):
        raise TooMany(limit, "values")
    try:
        return request.FromString(body)
    except DecodeError:
        raise DataError(f"this is not an OTLP {request.__name__}.") from None


def _has_more_fields(request: type[Message], body: bytes, limit: int) -> bool:
    """Counts them without building any, since the parser has no limit. It judges all else."""
    at, end, inner = 0, len(body), _messages_in(request.DESCRIPTOR, {})
    enclosing: list[tuple[int, _Shape]] = []
    with contextlib.suppress(IndexError, DecodeError):
        for _ in range(limit + 1):
            while at >= end:
                end, inner = enclosing.pop()
            tag, at = _varint(body, at)
            if (kind := tag & 7) not in (_VARINT, _DELIMITED):
                at += _FIXED_BYTES.get(kind, 0)
                continue
            number, at = _varint(body, at)
            if kind == _DELIMITED and tag >> 3 in inner:
                enclosing.append((end, inner))
                end, inner = at + number, inner[tag >> 3]
            elif kind == _DELIMITED:
                at += number
        return True
    return False


def _messages_in(message: Any, known: dict[str, _Shape]) -> _Shape:
    if message.full_name not in known:
        shape = known[message.full_name] = {}
        for field in message.fields:
            if field.message_type:
                shape[field.number] = _messages_in(field.message_type, known)
    return known[message.full_name]


def _varint(body: bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    if body[at] < 0x80:
        return body[at], at + 1
    number = 0
    for place in range(_LONGEST_VARINT_BYTES):
        number |= (body[at + place] & 0x7F) << 7 * place
        if body[at + place] < 0x80:
            return number, at + place + 1
    raise DecodeError


def _span(span: Span) -> SentSpan:
    return SentSpan(
        span.trace_id,
        span.span_id,
        span.parent_span_id,
        span.name,
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        span.status.code,
        span.status.message,
        _mapping(span.attributes),
        [
            (event.name, event.time_unix_nano, _mapping(event.attributes))
            for event in few_events(span.events)
        ],
    )


def _mapping(pairs: Iterable[KeyValue]) -> dict[str, Json]:
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value: AnyValue) -> Json:
    match kind := value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return list(map(_value, value.array_value.values))
        case "kvlist_value":
            return _mapping(value.kvlist_value.values)
        case "bytes_value":
            return base64.b64encode(value.bytes_value).decode()
    return getattr(value, kind)
