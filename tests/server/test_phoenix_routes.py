"""What Phoenix's routes promise beyond a client's usual path, on both databases."""

import gzip
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from servers import postgres_server, served

import evalbook as eb
from evalbook.server.limits import MAX_BODY_BYTES

TIMES = {"start_time": "2026-01-01T00:00:00Z", "end_time": "2026-01-01T00:00:01Z"}
PROTOBUF = {"content-type": "application/x-protobuf"}


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, home, monkeypatch):
    if request.param == "sqlite":
        yield home / "store.db"
    else:
        with postgres_server().database() as url:
            monkeypatch.setenv("EVALBOOK_URL", url)
            yield url


@pytest.fixture
def http(location):
    with served(location) as url, httpx.Client(base_url=f"{url}/v1", timeout=60) as client:
        yield client


def data(response):
    assert response.status_code == 200, response.text
    return response.json()["data"]


def upload(http, action, **fields):
    return http.post("/datasets/upload", json={"name": "d", "action": action, **fields})


def new_experiment(http, size, **fields):
    ids = list(map(str, range(size)))
    dataset = data(upload(http, "update", inputs=[{"n": n} for n in ids], example_ids=ids))
    path = f"/datasets/{dataset['dataset_id']}/experiments"
    return data(http.post(path, json={"name": "e", **fields}))


def post_run(http, experiment, example, repetition=1, **fields):
    run = {"dataset_example_id": str(example), "repetition_number": repetition, "output": 1}
    return http.post(f"/experiments/{experiment['id']}/runs", json=run | TIMES | fields)


def post_evaluation(http, run, name, **fields):
    about = {"experiment_run_id": run["id"], "name": name, "annotator_kind": "LLM"}
    body = about | TIMES | {"result": {"score": True}} | fields
    return data(http.post("/experiment_evaluations", json=body))


def post_model_call(http, trace_id):
    request = ExportTraceServiceRequest()
    spans = request.resource_spans.add().scope_spans.add().spans
    span = spans.add(trace_id=bytes.fromhex(trace_id), span_id=b"12345678", name="chat")
    span.attributes.add(key="llm.model_name").value.string_value = "gpt-4o-mini"
    span.attributes.add(key="llm.token_count.prompt").value.int_value = 1000
    assert http.post("/traces", content=request.SerializeToString(), headers=PROTOBUF).is_success


def test_an_examples_id_is_its_node_id_unless_it_was_given_one(http):
    inputs = [{"q": "twice"}, {"q": "twice"}, {"q": "named"}]
    dataset = data(upload(http, "create", inputs=inputs, example_ids=[None, None, "mine"]))
    first, second, named = data(http.get(f"/datasets/{dataset['dataset_id']}/examples"))["examples"]
    assert [first["id"], second["id"], named["id"]] == [first["node_id"], second["node_id"], "mine"]
    assert first["id"] != second["id"]


def test_an_experiment_completes_with_its_last_run_in_any_order(http):
    experiment = new_experiment(http, 6, repetitions=2)
    places = [(example, repetition) for example in range(6) for repetition in (1, 2)]
    random.Random(0).shuffle(places)
    statuses = []
    for place in places:
        data(post_run(http, experiment, *place))
        statuses.append(eb.get_experiment_info("e").status)
    assert statuses == ["RUNNING"] * 11 + ["COMPLETED"]


def test_of_concurrent_successes_one_is_stored(http):
    experiment = new_experiment(http, 1)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: post_run(http, experiment, 0, output=n), range(8)))
    codes = [answer.status_code for answer in answers]
    assert sorted(codes) == [200] + [409] * 7
    assert [run.output for run in eb.get_experiment_runs("e")] == [codes.index(200)]


def test_replacing_a_failure_keeps_only_peoples_evaluations(http):
    experiment = new_experiment(http, 1)
    failure = data(post_run(http, experiment, 0, error="boom"))
    post_evaluation(http, failure, "judge")
    post_evaluation(http, failure, "eye", annotator_kind="HUMAN")
    assert data(post_run(http, experiment, 0, output="a\0b")) == failure
    (run,) = eb.get_experiment_runs("e")
    assert (run.output, list(run.evaluations)) == ("a\0b", ["eye"])


@pytest.mark.parametrize("spans_first", [True, False])
def test_usage_is_counted_once_and_spans_go_with_the_experiment(http, spans_first):
    experiment, traces = new_experiment(http, 1), ["aa" * 16, "bb" * 16]
    for trace_id in traces * spans_first:
        post_model_call(http, trace_id)
    run = data(post_run(http, experiment, 0, trace_id=traces[0]))
    for name in ("left", "right"):
        post_evaluation(http, run, name, trace_id=traces[1])
    for trace_id in traces * (not spans_first):
        post_model_call(http, trace_id)
    summary = eb.get_experiment("e").summary()
    assert summary.task_usage == summary.evaluator_usage
    assert (summary.task_usage.input_tokens, summary.task_usage.cost > 0) == (1000, True)
    assert len(data(http.get("/projects/default/spans"))) == 2
    eb.delete_experiment("e")
    assert http.get("/projects/default/spans").status_code == 404


def test_a_list_that_shrinks_between_pages_skips_nothing(http):
    experiment, seen, query = new_experiment(http, 7), [], {"limit": 3, "cursor": ""}
    while query["cursor"] is not None:
        page = http.get(f"/experiments/{experiment['id']}/incomplete-runs", params=query).json()
        for item in page["data"]:
            seen.append(item["dataset_example"]["id"])
            data(post_run(http, experiment, item["dataset_example"]["node_id"]))
        query["cursor"] = page["next_cursor"]
    assert seen == list("0123456")


def test_uploads_match_by_content_and_a_correction_keeps_its_id(http):
    def changes(action, words, **fields):
        done = data(upload(http, action, inputs=[{"word": word} for word in words], **fields))
        return [done[f"num_{kind}_examples"] for kind in ("created", "updated", "deleted")]

    assert changes("create", "aab", splits=["easy", None, None]) == [3, 0, 0]
    before = list(eb.get_dataset("d"))
    assert changes("append", "ac") == [1, 0, 0]
    assert changes("update", "ab", outputs=[{}, {"loud": "B"}]) == [0, 1, 2]
    after = [(example.id, example.output, example.splits) for example in eb.get_dataset("d")]
    assert after == [(before[0].id, None, ["easy"]), (before[2].id, {"loud": "B"}, [])]


def test_a_long_answer_is_whole(http):
    inputs = [{"text": f"{n}".ljust(1000, "é")} for n in range(600)]
    dataset = data(upload(http, "create", inputs=inputs))
    examples = data(http.get(f"/datasets/{dataset['dataset_id']}/examples"))["examples"]
    assert [example["input"] for example in examples] == inputs


@pytest.mark.slow
def test_bad_input_is_refused_with_its_cause_and_stores_nothing(http):
    def upload_csv(packed):
        file = "rows.csv", packed, "text/csv", {"content-encoding": "gzip"}
        fields = {"name": "other", "input_keys[]": "a"}
        return http.post("/datasets/upload", data=fields, files={"file": file})

    experiment = new_experiment(http, 1)
    refusals = [
        (upload(http, "create", inputs=[{}]), 409, "already exists"),
        (upload(http, "update", inputs=[{}], outputs=[{}, {}]), 422, "one for each input"),
        (upload(http, "update", inputs=[{}, {}], example_ids=["a", "a"]), 422, "repeated"),
        (upload_csv(gzip.compress(b"a\n1\n2,3\n")), 422, "line 3"),
        (upload_csv(gzip.compress(b"b\n1\n")), 422, "no column 'a'"),
        (upload_csv(gzip.compress(b"a\n1\n")[:-4]), 422, "whole gzip"),
        (upload_csv(gzip.compress(bytes(MAX_BODY_BYTES + 1), 1)), 413, "in several requests"),
        (post_run(http, experiment, 9), 404, "no example '9'"),
        (post_run(http, experiment, 0, 2), 422, "more repetitions"),
        (post_run(http, experiment, 0, end_time="2025-01-01T00:00:00Z"), 422, "before start_time"),
        (http.get("/experiments/nonsense"), 404, "no Experiment"),
        (http.get("/datasets", params={"cursor": "x"}), 422, "next_cursor"),
        (http.post("/traces", data={"a": "b"}), 415, "protobuf"),
        (http.post("/traces", content=b"\xff", headers=PROTOBUF), 400, "OTLP"),
    ]
    for answer, status, cause in refusals:
        assert (answer.status_code, cause in answer.text) == (status, True), answer.text
    assert [len(dataset.versions()) for dataset in eb.list_datasets()] == [1]
    assert eb.get_experiment_runs("e") == []
