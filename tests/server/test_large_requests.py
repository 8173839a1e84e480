"""A small body that would fill the memory is refused before it is parsed."""

import gzip
import json

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from servers import served

import evalbook as eb
from evalbook.tracing.otlp import MAX_EVENTS, MAX_SPANS, TooMany
from evalbook.tracing.otlp_protobuf import from_protobuf

JSON, PROTOBUF = "application/json", "application/x-protobuf"


def within(number, content):
    """A protobuf field, whose length is padded to five bytes."""
    length = [len(content) >> 7 * place & 0x7F | 0x80 * (place < 4) for place in range(5)]
    return bytes([number << 3 | 2, *length]) + content


def empty_spans(kind, count):
    if kind == PROTOBUF:
        return within(1, within(2, b"\x12\x00" * count))
    return b'{"resourceSpans":[{"scopeSpans":[{"spans":[%s{}]}]}]}' % (b"{}," * (count - 1))


def post(path, kind, body):
    headers = {"content-type": kind, "content-encoding": "gzip"}
    with served("store.db") as url:
        return httpx.post(url + path, content=gzip.compress(body, 1), headers=headers, timeout=90)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [JSON, PROTOBUF])
@pytest.mark.parametrize(
    ("count", "limit"), [(22_000_000, "4,000,000 values"), (MAX_SPANS + 1, "100,000 spans")]
)
def test_too_many_spans_are_refused(kind, count, limit):
    answer = post("/v1/traces", kind, empty_spans(kind, count))
    assert (answer.status_code, limit in answer.text) == (413, True)


@pytest.mark.slow
def test_other_routes_have_the_limit_and_punctuation_in_text_does_not_count():
    assert post("/v1/experiment_evaluations", JSON, empty_spans(JSON, 3_000_000)).status_code == 413
    span = {"traceId": "a" * 32, "spanId": "b" * 16, "name": '"{[,' * 1_500_000}
    body = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
    assert post("/v1/traces", JSON, body.encode()).status_code == 200
    assert eb.get_trace("a" * 32)[0].name == span["name"]


@pytest.mark.slow
def test_a_file_of_empty_spans_is_refused(cli, home):
    (home / "spans.pb").write_bytes(empty_spans(PROTOBUF, 22_000_000))
    assert "4,000,000 values" in cli("traces", "import", "spans.pb", code=2).stderr


def test_a_span_with_too_many_events_is_refused():
    body = within(1, within(2, within(2, b"\x5a\x00" * (MAX_EVENTS + 1))))
    assert "100,000 events" in post("/v1/traces", PROTOBUF, body).text


def test_protobufs_fields_are_counted_at_every_depth_but_not_within_text():
    value = {"array_value": {"values": [{"double_value": 1.5}, {"int_value": -1}]}}
    span = {"name": "\x12\x00" * 500, "flags": 1, "attributes": [{"key": "é", "value": value}]}
    request = ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": [span] * 2}]}])
    body, fields = request.SerializeToString(), 2 + 2 * 11
    [(_, spans)] = from_protobuf(body, fields)
    assert [each.attributes for each in spans] == [{"é": [1.5, -1]}] * 2
    with pytest.raises(TooMany):
        list(from_protobuf(body, fields - 1))
    with pytest.raises(eb.DataError, match="not an OTLP"):
        list(from_protobuf(b"\xff" * 100, fields))
