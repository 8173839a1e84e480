"""Reads spans from OTLP's protobuf."""

import base64
from collections.abc import Iterable

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from evalbook.errors import DataError
from evalbook.jsonable import Json, encode
from evalbook.rows.results import SpanRow
from evalbook.server.phoenix.fields import MAX_NAME_CHARACTERS
from evalbook.tracing.attributes import stored_attributes, stored_event

_PROJECT = "openinference.project.name"
_DEFAULT_PROJECT = "default"
_STATUSES = {Status.STATUS_CODE_OK: "OK", Status.STATUS_CODE_ERROR: "ERROR"}
_TRACE_ID_BYTES, _SPAN_ID_BYTES = 16, 8


def read_spans(body: bytes) -> list[SpanRow]:
    try:
        request = ExportTraceServiceRequest.FromString(body)
    except DecodeError:
        raise DataError("The body is not an OTLP ExportTraceServiceRequest in protobuf.") from None
    rows = []
    for group in request.resource_spans:
        project = str(_mapping(group.resource.attributes).get(_PROJECT) or _DEFAULT_PROJECT)
        if len(project) > MAX_NAME_CHARACTERS:
            raise DataError(f"{_PROJECT} is longer than {MAX_NAME_CHARACTERS} characters.")
        rows += [_row(span, project) for scope in group.scope_spans for span in scope.spans]
    return rows


def _row(span: Span, project: str) -> SpanRow:
    if (len(span.trace_id), len(span.span_id)) != (_TRACE_ID_BYTES, _SPAN_ID_BYTES):
        raise DataError(
            f"The span {span.name!r} needs a trace id of {_TRACE_ID_BYTES} bytes "
            f"and a span id of {_SPAN_ID_BYTES}."
        )
    events = [
        stored_event(event.name, event.time_unix_nano // 1000, _mapping(event.attributes))
        for event in span.events
    ]
    return SpanRow(
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex() or None,
        name=span.name,
        start_time=span.start_time_unix_nano // 1000,
        end_time=span.end_time_unix_nano // 1000,
        status=_STATUSES.get(span.status.code, "UNSET"),
        status_message=span.status.message or None,
        experiment_id=None,
        step=None,
        project=project,
        attributes=encode(stored_attributes(_mapping(span.attributes))),
        events=encode(events),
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
