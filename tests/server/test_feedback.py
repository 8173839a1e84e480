"""Feedback from an application, by Phoenix's clients and by OpenTelemetry's exporters."""

import shutil
import subprocess
from datetime import timedelta

import httpx
import pytest
from fastapi.testclient import TestClient
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.trace import set_span_in_context
from phoenix.client import Client
from sending import pairs, rating, request, said, span, trace_id, turn
from servers import make_key, served
from support import ROOT, missing_program

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.rows.results import Batch
from evalbook.server import permissions
from evalbook.server.app import create_app
from evalbook.store import wire


@pytest.fixture
def key():
    return make_key("app", "sender")


@pytest.fixture
def url(home, key, monkeypatch):
    monkeypatch.setenv("PHOENIX_DISCOVER_CONFIG", "false")
    with served(home / "store.db") as url:
        yield url


@pytest.fixture
def http(key):
    headers = {"authorization": f"Bearer {key}", wire.VERSION_HEADER: wire.VERSION}
    with TestClient(create_app(store_of(eb.Client()), None), headers=headers) as client:
        yield client


def results(trace):
    return {name: (e.result.score, e.result.label) for name, e in trace.evaluations.items()}


def annotate(http, about, *items, **headers):
    return http.post(f"/v1/{about}_annotations", json={"data": list(items)}, headers=headers)


def thumbs(score, **fields):
    return {"name": "thumbs", "annotator_kind": "HUMAN", "result": {"score": score}} | fields


@pytest.mark.slow
@pytest.mark.parametrize("arrives_first", [False, True])
def test_phoenixs_python_client_annotates_spans_traces_and_sessions(url, key, send, arrives_first):
    phoenix, chat = Client(base_url=url, api_key=key), [turn(1, "会話", "a", "b")]
    if not arrives_first:
        send(*chat)
    for score in (1, 0):
        phoenix.spans.add_span_annotation(
            span_id=f"{1:016x}", annotation_name="thumbs", score=score
        )
    for identifier, score in (("first", 1), ("second", 0)):
        phoenix.traces.add_trace_annotation(
            trace_id=trace_id(1), annotation_name="stars", score=score, identifier=identifier
        )
    stored = phoenix.sessions.add_session_annotation(
        session_id="会話", annotation_name="ending", annotator_kind="LLM", label="réglé", sync=True
    )
    send(*chat)
    [session] = eb.get_sessions("shop", scores={"ending": "RÉGLÉ"})
    assert results(session.turns[0]) == {"thumbs": (0, None), "stars": (0.5, None)}
    assert (session.evaluations["ending"].kind, list(stored)) == ("LLM", ["id"])
    assert session.end_time - session.start_time == timedelta(seconds=1)


TYPESCRIPT = """
import { addSessionAnnotation } from "@arizeai/phoenix-client/sessions";
import { addSpanAnnotation } from "@arizeai/phoenix-client/spans";
import { addTraceAnnotation } from "@arizeai/phoenix-client/traces";

await addSpanAnnotation({ spanAnnotation: { spanId: "1".padStart(16, "0"), name: "a", score: 0 } });
const traceId = "1".padStart(32, "0");
await addTraceAnnotation({ traceAnnotation: { traceId, name: "b", label: "ok" }, sync: true });
await addSessionAnnotation({ sessionAnnotation: { sessionId: "s", name: "c", score: 0.5 } });
"""


@pytest.mark.slow
def test_phoenixs_typescript_client_does_too(url, key, send, home, monkeypatch):
    shutil.which("npm") or missing_program("Node")
    shutil.copy(ROOT / "examples" / "typescript" / "package.json", home)
    (home / "experiment.ts").write_text(TYPESCRIPT)
    monkeypatch.setenv("PHOENIX_HOST", url)
    monkeypatch.setenv("PHOENIX_API_KEY", key)
    send(turn(1, "s", "a", "b"))
    install = ["install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefer-offline"]
    for command in (install, ["start"]):
        done = subprocess.run(["npm", *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert results(eb.get_sessions("shop")[0]) == {
        "a": (0, None),
        "b": (None, "ok"),
        "c": (0.5, None),
    }


@pytest.mark.slow
def test_opentelemetrys_exporters_send_the_event_on_a_span_and_as_a_log(url, key):
    headers = {"authorization": f"Bearer {key}"}
    resource = Resource({"openinference.project.name": "shop"})
    spans, logs = TracerProvider(resource=resource), LoggerProvider(resource=resource)
    spans.add_span_processor(
        SimpleSpanProcessor(OTLPSpanExporter(f"{url}/v1/traces", headers=headers))
    )
    logs.add_log_record_processor(
        SimpleLogRecordProcessor(OTLPLogExporter(f"{url}/v1/logs", headers=headers))
    )
    tracer, logger = spans.get_tracer("app"), logs.get_logger("app")

    def emit(event, **more):
        logger.emit(event_name=event[0], attributes=event[1] | more.pop("about", {}), **more)

    served = tracer.start_span("chat", attributes=said("a", "b") | {"session.id": "s"})
    served.add_event(*rating("relevant", 0.5))
    context = set_span_in_context(served)
    emit(rating("early", **{"score.label": "yes"}), context=context)
    emit(rating("solved", 1), about={"session.id": "s"})
    logger.emit(body="An ordinary line.")
    served.end()
    [before] = eb.get_traces("shop")
    with tracer.start_as_current_span("feedback", context) as late:
        late.add_event(*rating("thumbs", 0))
    [session] = eb.get_sessions("shop")
    assert results(session) == {
        "relevant": (0.5, None),
        "early": (None, "yes"),
        "solved": (1, None),
        "thumbs": (0, None),
    }
    assert session.end_time == before.end_time


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (7, "is an object"),
        (thumbs(1), "trace_id takes 32 hex digits"),
        (thumbs("high", trace_id=trace_id(1)), "score"),
        (thumbs(10**400, trace_id=trace_id(1)), "too large"),
        (thumbs(None, trace_id=trace_id(1)), "no score, no label and no explanation"),
        (thumbs(1, trace_id=trace_id(1), name="x" * 201), "1 to 200 characters"),
        (thumbs(1, trace_id=trace_id(1), name="task_cost"), "built-in"),
        (thumbs(1, trace_id=trace_id(1), annotator_kind="DOG"), "DOG"),
        (thumbs(1, trace_id=trace_id(1), result=[]), "result takes an object"),
    ],
)
def test_a_bad_annotation_is_named_and_spoils_no_other(http, send, bad, cause):
    send(turn(1, None, "a", "b"))
    answer = annotate(http, "trace", bad, thumbs(0, trace_id=trace_id(1)))
    assert (answer.status_code, answer.text[:34]) == (400, "Stored 1 of 2 annotations.\ndata[0]")
    assert cause in answer.text
    assert results(eb.get_traces("shop")[0]) == {"thumbs": (0, None)}


def test_a_bad_event_spoils_no_span_and_no_other_event(http):
    good, bad = rating("thumbs", 1), rating("stars", "many")
    answer = http.post("/v1/traces", json=request(span(1, 1, None, said("a"), events=[bad, good])))
    assert "event was left out" in answer.json()["partialSuccess"]["errorMessage"]

    def post(*events, **about):
        records = [{"eventName": name, "attributes": pairs(said), **about} for name, said in events]
        return http.post(
            "/v1/logs", json={"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}
        )

    partly = post(bad, rating("kind", 0), traceId=trace_id(1)).json()["partialSuccess"]
    assert partly["rejectedLogRecords"] == "1"
    assert results(eb.get_traces("shop")[0]) == {"thumbs": (1, None), "kind": (0, None)}
    lost = post(good)
    assert (lost.status_code, "what it is about" in lost.json()["message"]) == (400, True)


@pytest.mark.slow
def test_feedback_is_never_put_on_the_wrong_session_or_in_a_judges_place(http, send):
    send(turn(1, "7", "a", "b"))
    send(turn(2, "7", "a", "b"), project="blog")
    assert "x-project-name" in annotate(http, "session", thumbs(1, session_id="7")).text
    annotate(http, "session", thumbs(1, session_id="7"), **{"x-project-name": "blog"})
    assert [len(eb.get_sessions(each)[0].evaluations) for each in ("shop", "blog")] == [0, 1]

    eb.evaluate_traces(eb.get_traces("shop"), {"judge": lambda output: 0}, progress=False)
    answer = annotate(http, "trace", thumbs(1, trace_id=trace_id(1), name="judge"))
    assert "belongs to an evaluator" in answer.text
    annotate(http, "trace", thumbs(1, trace_id=trace_id(3), name="judge"))
    send(turn(3, None, "a", "b"))
    assert list(map(results, eb.get_traces("shop"))) == [{}, {"judge": (0, None)}]


@pytest.mark.slow
def test_the_later_word_on_a_span_stands_however_each_was_sent(http, send):
    rated = turn(1, None, "a", "b", events=[rating("thumbs", 1)])
    send(rated)
    result = {"score": 0, "metadata": {"by": "button"}}
    annotate(http, "span", thumbs(0, span_id=rated["spanId"], result=result))
    send(rated)  # An exporter's retry.
    found = eb.get_traces("shop")[0].evaluations["thumbs"].result
    assert (found.score, found.metadata) == (0, {"by": "button"})


@pytest.mark.slow
def test_feedback_on_an_experiments_trace_is_refused_and_not_left_to_wait(http):
    [run] = eb.run_experiment([{"input": "a"}], str.upper, [len], progress=False).runs.values()
    store = store_of(eb.Client())
    [judged] = store.evaluations(run.experiment_id, [0])
    # Phoenix's clients give each evaluation a trace of its own.
    store.write([Batch(run.experiment_id, evaluations=[judged._replace(trace_id=trace_id(1))])])
    for id in (run.trace_id, trace_id(1)):
        assert "Label its run" in annotate(http, "trace", thumbs(0, trace_id=id)).text


@pytest.mark.slow
def test_a_sender_sends_and_does_nothing_else(http, url, key, monkeypatch):
    for route, role in permissions.ROUTES.items():
        if role and route not in permissions.FOR_SENDERS:
            assert http.request(*route.split()).status_code == 403, route
    for name in wire.METHODS.keys() - {"add_feedback"}:
        assert http.post(f"/rpc/calls/{name}", json={}).status_code == 403, name

    httpx.post(f"{url}/v1/traces", json=request(turn(1, None, "a", "b")), headers=http.headers)
    eb.add_evaluation(trace_id(1), "thumbs", True, annotator="reviewer")
    monkeypatch.setenv("EVALBOOK_API_KEY", key)
    assert eb.add_evaluation(trace_id(1), "thumbs", False, client=url).annotator == "app"
    with pytest.raises(eb.UsageError, match="under its own name"):
        eb.add_evaluation(trace_id(1), "thumbs", False, annotator="reviewer", client=url)
    assert eb.get_traces("shop")[0].evaluations["thumbs"].result.score == 0.5
