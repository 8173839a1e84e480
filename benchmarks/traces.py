"""Times a server that holds many spans: how fast it takes more, and how fast its pages open.

python benchmarks/traces.py [--spans 1000000] [--client EMPTY_STORE] [--alone]
"""

import argparse
import hashlib
import json
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from pages import REPEATS, new_server, seconds_for

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.rows.clock import DAY, SECOND, now, to_datetime
from evalbook.rows.traces import FEEDBACK, attribute_hash, label_row, session_key
from evalbook.store.paging import chunks
from evalbook.store.sql import tables
from evalbook.store.sql.database import upsert
from evalbook.store.sql.sessions import refresh_sessions
from evalbook.tracing.otlp import from_json, read_spans
from evalbook.tracing.production import summarise

SPANS_PER_TRACE = 5
SPANS_PER_REQUEST = 512  # The default of OpenTelemetry's batch processor.
USERS = 1000
START = now() - 28 * DAY
PAGES = {
    "projects": "/projects",
    "the project, by day": "/project?name=shop",
    "a day's worst sessions": f"/project/sessions?name=shop&day={to_datetime(START + DAY):%F}",
    "the slowest of all sessions": "/project/sessions?name=shop&by=task_latency",
    "by score": "/traces?project=shop&score=thumbs%3D0",
    "newest": "/traces?project=shop",
    "page 200": "/traces?project=shop&page=200",
    "by time": "/traces?project=shop&since=28d&until=27d",
    "by status": "/traces?project=shop&status=ERROR",
    "a common search": "/traces?project=shop&q=order",
    "a rare search": "/traces?project=shop&q=order+777+arrive",
    "a search not in ASCII": "/traces?project=shop&q=größe",
    "by attribute": "/traces?project=shop&attribute=user.id%3D7",
    "by latency": "/traces?project=shop&min_latency=2.99",
    "dearest first": "/traces?project=shop&sort=dearest",
    "a common search, slowest first": "/traces?project=shop&q=order&sort=slowest",
    "a session": "/sessions?project=shop&id=session-7",
}


def trace_id(n):
    return hashlib.sha256(b"%d" % n).hexdigest()[:32]


def question(n):
    return f"When will order {n} arrive, and can I still change its address?"


def spans_of(n):
    """A request, a chain, a retrieval and two model calls, in OTLP's JSON."""
    asked, answered = question(n), "It is on its way, and arrives on Monday. " * 3
    said = {"input.value": asked, "output.value": answered}
    call = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4o-mini",
        "gen_ai.usage.input_tokens": 200 + n % 800,
        "gen_ai.usage.output_tokens": 20 + n % 90,
        "gen_ai.input.messages": json.dumps([{"role": "user", "content": asked * 4}]),
        "gen_ai.output.messages": json.dumps([{"role": "assistant", "content": answered}]),
    }
    steps = [
        {"http.route": "/chat", "user.id": n % USERS, "session.id": f"session-{n // 4}"},
        said | {"openinference.span.kind": "CHAIN"},
        said | {"openinference.span.kind": "RETRIEVER"},
        call,
        call,
    ]
    start = (START + 2 * n * SECOND) * 1000
    for place, attributes in reversed(list(enumerate(steps, 1))):
        yield {
            "traceId": trace_id(n),
            "spanId": f"{place:016x}",
            "parentSpanId": f"{min(place - 1, 2):016x}",
            "name": f"step {place}",
            "startTimeUnixNano": start + place * 1000,
            "endTimeUnixNano": start + (n % USERS + 1) * 3_000_000,
            "status": {"code": 2, "message": "Timed out."} if n % 50 == 0 else {},
            "attributes": [
                {"key": key, "value": {"intValue" if type(value) is int else "stringValue": value}}
                for key, value in attributes.items()
            ],
        }


def as_json(spans):
    project = {"key": "openinference.project.name", "value": {"stringValue": "shop"}}
    group = {"resource": {"attributes": [project]}, "scopeSpans": [{"spans": list(spans)}]}
    return {"resourceSpans": [group]}


def as_protobuf(spans):
    request = ExportTraceServiceRequest()
    group = request.resource_spans.add()
    group.resource.attributes.add(key="openinference.project.name").value.string_value = "shop"
    scope = group.scope_spans.add()
    for span in spans:
        made = scope.spans.add(
            trace_id=bytes.fromhex(span["traceId"]),
            span_id=bytes.fromhex(span["spanId"]),
            parent_span_id=bytes.fromhex(span["parentSpanId"]),
            name=span["name"],
            start_time_unix_nano=span["startTimeUnixNano"],
            end_time_unix_nano=span["endTimeUnixNano"],
            status=span["status"],
        )
        for pair in span["attributes"]:
            [(kind, value)] = pair["value"].items()
            made.attributes.add(key=pair["key"], value={kind.replace("V", "_v"): value})
    return request.SerializeToString()


def scores_of(n):
    """Two on every trace, and a third on one in twenty."""
    given = {"helpful": float(n % 5 > 0), "tone": n % 7 / 6}
    for name, score in (given | ({} if n % 20 else {"thumbs": float(n % 3 > 0)})).items():
        row = label_row(name, "LLM", eb.EvaluationResult(score, explanation=question(n)), START)
        yield trace_id(n), FEEDBACK, "", 0, *row[3:]


def fill(location, count, alone=False):
    """Straight into the tables, as copies of a thousand traces with other ids and times.

    With `alone`, each has one span and is a session of its own.
    """
    store = store_of(eb.Client(location))
    originals = [read_spans(from_json(as_json(spans_of(n)))).spans for n in range(USERS)]
    summaries = list(map(summarise, originals))
    store.add_spans(originals[0])
    originals = [each[-1:] if alone else each for each in originals]
    for numbers in chunks(range(count), 10_000):
        spans, traces = [], []
        for n in numbers:
            own, row, later = trace_id(n), summaries[n % USERS], 2 * (n - n % USERS) * SECOND
            spans += (
                (own, *span[1:4], span.start_time + later, span.end_time + later, *span[6:])
                for span in originals[n % USERS]
            )
            sessions = (attribute_hash("session.id", f"session-{k // 4}") for k in (n % USERS, n))
            traces.append(
                row._replace(
                    trace_id=own,
                    start_time=row.start_time + later,
                    end_time=row.end_time + later,
                    session_id=None if alone else f"session-{n // 4}",
                    session=own if alone else session_key("shop", f"session-{n // 4}"),
                    attributes=json.dumps({"user.id": n % USERS, "release": n * 20 // count}),
                    attribute_hashes=row.attribute_hashes.replace(*sessions),
                    input=json.dumps(question(n)),
                )
            )
        with store.database.writing() as connection:
            upsert(connection, tables.spans, sorted(spans))
            upsert(connection, tables.traces, traces)
            upsert(connection, tables.trace_scores, (row for n in numbers for row in scores_of(n)))
            refresh_sessions(connection, {row.session for row in traces})
    store.close()


def spans_a_second(http, numbers, kind):
    batches = chunks((span for n in numbers for span in spans_of(n)), SPANS_PER_REQUEST)
    encode = as_protobuf if kind == "x-protobuf" else lambda spans: json.dumps(as_json(spans))
    first, *bodies = map(encode, batches)
    headers = {"content-type": f"application/{kind}"}
    http.post("/v1/traces", content=first, headers=headers).raise_for_status()  # Loads the prices.
    started = time.perf_counter()
    for body in bodies:
        http.post("/v1/traces", content=body, headers=headers).raise_for_status()
    return (len(numbers) * SPANS_PER_TRACE - SPANS_PER_REQUEST) / (time.perf_counter() - started)


def megabytes():
    """The server's."""
    return f"{max(each.memory_info().rss for each in psutil.Process().children()) >> 20:6,} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--spans", type=int, default=1_000_000, help="stored beforehand")
    parser.add_argument("--sent", type=int, default=25_000, help="spans in each encoding")
    parser.add_argument("--client", help="an empty store; by default a temporary SQLite file")
    parser.add_argument("--alone", action="store_true", help="each stored span is a session")
    given = parser.parse_args()
    stored = given.spans if given.alone else given.spans // SPANS_PER_TRACE
    sent = given.sent // SPANS_PER_TRACE
    with tempfile.TemporaryDirectory() as folder:
        location, started = given.client or Path(folder, "store.db"), time.perf_counter()
        fill(location, stored, given.alone)
        print(f"Stored {given.spans:,} spans in {time.perf_counter() - started:.0f} s")
        with new_server(location) as http:
            for at, kind in enumerate(("x-protobuf", "json")):
                numbers = range(stored + at * sent, stored + (at + 1) * sent)
                print(f"As {kind}: {spans_a_second(http, numbers, kind):,.0f} spans a second")
            assert len(eb.get_traces("shop", client=location)) == stored + 2 * sent
            print(f"{'':32} {'first':>7} {'again':>7} {'memory':>9}")
            for name, path in PAGES.items():
                first, *later = (seconds_for(http, path) for _ in range(1 + REPEATS))
                print(f"{name:32} {first:5.2f} s {statistics.median(later):5.2f} s", megabytes())


if __name__ == "__main__":
    main()
