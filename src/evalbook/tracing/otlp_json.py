"""Decodes OTLP's JSON, also as exporters bend it.

The specification asks for hex ids, enums as numbers and keys in camel case. Protobuf's own JSON
has base64 and names, and may keep the keys in snake case. Tempo has older keys.
"""

import base64
import contextlib
import re
from typing import Annotated

import msgspec

from evalbook.errors import DataError
from evalbook.jsonable import Json, decode
from evalbook.tracing.otlp import Sent, SentSpan, few_events

_GROUPS = ("resourceSpans", "resource_spans", "batches")
_WRAPPERS = ("trace", "result")  # Of Tempo's and Jaeger's query APIs.
_STATUS_CODES = {"OK": 1, "ERROR": 2, "1": 1, "2": 2}

# jq and JavaScript hold a time as a float, and may write it as one.
_Time = (
    Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    | Annotated[float, msgspec.Meta(ge=0, lt=2.0**63)]
    | None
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


class _Scope(_Message):
    spans: list[_Span] | None = None


class _Group(_Message):
    resource: _Attributed | None = None
    scope_spans: list[_Scope] | None = None
    instrumentation_library_spans: list[_Scope] | None = None


def from_json_body(body: bytes) -> Sent:
    try:
        return from_json(decode(body.decode("utf-8-sig")))
    except (ValueError, RecursionError) as error:
        raise DataError(f"this is not valid JSON: {error}.") from None


def from_json(request: Json) -> Sent:
    for group in _groups(request):
        scopes = group.scope_spans or group.instrumentation_library_spans or ()
        spans = (_span(span) for scope in scopes for span in scope.spans or ())
        yield _mapping(group.resource.attributes if group.resource else None), spans


def _groups(request: Json) -> list[_Group]:
    if request == {}:
        return []
    keys = list(request) if isinstance(request, dict) else []
    if len(keys) == 1 and keys[0] in _WRAPPERS:
        return _groups(request[keys[0]])
    if (key := next((each for each in _GROUPS if each in keys), None)) is None:
        raise DataError("this is not an OTLP export of traces, which has the key 'resourceSpans'.")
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
