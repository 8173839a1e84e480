"""Requests are counted at the endpoint, through the real SDKs."""

import asyncio
import gzip
import itertools
import json
import sqlite3
import threading
import time
from contextlib import closing

import anthropic
import httpx
import openai
import pytest
from openinference.instrumentation.openai import OpenAIInstrumentor
from servers import postgres, served  # noqa: F401
from support import ModelServer, completion, message, numbers, only_run, outputs, run, wait_until

import evalbook as eb
from evalbook.api import launch
from evalbook.evaluators import llm_judge, semantic_similarity

CHOICES = {"good": 1, "bad": 0}
EVENTS = {"content-type": "text/event-stream"}


def stream_of(*events):
    lines = (
        (f"event: {each['type']}\n" if "type" in each else "")
        + f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n"
        for each in events
    )
    return 200, EVENTS, "".join(lines).encode()


def chunk(text, ending=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": ending}
    return {"id": "c", "object": "chat.completion.chunk", "model": "m", "choices": [choice]}


def message_events(text):
    delta = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}}
    return [
        {"type": "message_start", "message": message("", None) | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", **delta},
        {"type": "message_stop"},
    ]


@pytest.fixture
def model(model):
    """No two of its answers are equal."""
    draws = itertools.count()

    def respond(body):
        text = f"答え {next(draws)}"
        if "response_format" in body:
            text = json.dumps({"explanation": text, "verdict": "good"})
        if "max_tokens" in body:
            return stream_of(*message_events(text)) if body.get("stream") else message(text)
        if body.get("stream"):
            return stream_of(chunk(text[:2]), chunk(text[2:], "stop"), "[DONE]")
        return completion(text, body["model"])

    model.respond = respond
    return model


@pytest.fixture
def traced():
    OpenAIInstrumentor().instrument()
    yield
    OpenAIInstrumentor().uninstrument()


@pytest.fixture
def llm(model):
    return eb.cached(openai.OpenAI(max_retries=0))


@pytest.fixture
def asked(model):
    """Run an experiment, and return it with the number of requests that it made."""

    def count(*arguments, **options):
        before = len(model.requests)
        return run(*arguments, **options), len(model.requests) - before

    return count


def ask(llm, text, **options):
    options = {
        "model": "gpt-4o-mini",
        "messages": [{"role": "user", "content": str(text)}],
    } | options
    reply = llm.chat.completions.create(**options)
    if options.get("stream"):
        return "".join(each.choices[0].delta.content for each in reply)
    return reply.choices[0].message.content


def test_only_what_is_new_is_paid_for(model, script):
    def in_new_process(examples, prompt):
        before = len(model.requests)
        printed = script(
            """
            import json, sys, openai
            from openinference.instrumentation.openai import OpenAIInstrumentor
            OpenAIInstrumentor().instrument()
            llm = eb.cached(openai.OpenAI())

            def answer(input):
                messages = [{"role": "user", "content": input}]
                reply = llm.chat.completions.create(model="gpt-4o-mini", messages=messages)
                return reply.choices[0].message.content

            judge = eb.evaluators.llm_judge(
                sys.argv[2], model="gpt-4o-mini", choices={"good": 1, "bad": 0}, cache=True
            )
            examples = [{"input": f"question {n}"} for n in range(int(sys.argv[1]))]
            print(eb.run_experiment(examples, answer, [judge], concurrency=4).id)
            """,
            examples,
            prompt,
        )
        return eb.get_experiment(printed), len(model.requests) - before

    def results(experiment):
        runs = experiment.runs.values()
        return [(r.output, r.usage.cost, r.evaluations["llm_judge"].result) for r in runs]

    first, requests = in_new_process(100, "Good? {output}")
    assert requests == 200
    second, requests = in_new_process(100, "Good? {output}")
    assert (requests, results(second)) == (0, results(first))
    old, new = first.summary(), second.summary()
    for usages in [(old.task_usage, new.task_usage), (old.evaluator_usage, new.evaluator_usage)]:
        assert [each.cost for each in usages] == pytest.approx([4.5e-4, 4.5e-4])
        assert [each.paid for each in usages] == pytest.approx([4.5e-4, 0])
    assert (old.cached_calls, new.cached_calls, new.latency_p50) == (0, 200, None)
    assert "Replayed 200 calls from the cache, the oldest " in str(new)
    assert "That saved $0.0009." in str(new)
    assert "Replayed" not in str(old)
    assert in_new_process(120, "Good? {output}")[1] == 40
    assert in_new_process(120, "Very good? {output}")[1] == 120


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["OpenAI", "AsyncOpenAI", "Anthropic", "AsyncAnthropic"])
def test_each_client_is_replayed(model, asked, kind, stream):
    sdk = openai if "OpenAI" in kind else anthropic
    original = getattr(sdk, kind)(api_key="k", base_url=model.url)
    llm = eb.cached(original)
    assert type(llm) is type(original)

    def create(client, input):
        messages = [{"role": "user", "content": str(input)}]
        if sdk is openai:
            return client.chat.completions.create(model="m", messages=messages, stream=stream)
        return client.messages.create(model="m", messages=messages, stream=stream, max_tokens=9)

    def task(input, client=llm):
        return list(create(client, input)) if stream else create(client, input)

    async def async_task(input, client=llm):
        reply = await create(client, input)
        return [each async for each in reply] if stream else reply

    task = async_task if "Async" in kind else task
    (first, made), (second, again) = asked(numbers(2), task), asked(numbers(2), task)
    assert (made, again, first.summary().failed) == (2, 0, 0)
    assert outputs(first) == outputs(second)
    assert [each.cached_calls for each in second.runs.values()] == [1, 1]
    if sdk is anthropic:  # It traces itself.
        usage = second.summary().task_usage
        assert (usage.cost, usage.paid) == (pytest.approx(7e-5), 0)
    assert asked(numbers(2), lambda input: task(input, original))[1] == 2


def test_a_client_keeps_its_settings_and_outside_a_run_calls_through(model):
    seen = []
    hooks = {"request": [lambda request: seen.append(request)]}
    http = httpx.Client(event_hooks=hooks, headers={"x-inner": "1"}, proxy=model.url)
    with ModelServer() as behind_the_proxy:
        settings = {"timeout": 7, "max_retries": 1, "default_headers": {"x-team": "a"}}
        original = openai.OpenAI(base_url=behind_the_proxy.url, http_client=http, **settings)
        with eb.cached(original) as llm:
            assert ask(llm, "a") != ask(llm, "a")
            assert [outputs(run(numbers(1), lambda input: ask(llm, "a"))) for _ in "12"] == [
                ["答え 2"]
            ] * 2
        assert ask(original, "a") == "答え 3"
    assert (llm.max_retries, behind_the_proxy.requests, len(seen)) == (1, [], 4)
    for request in seen:
        assert (request.headers["x-team"], request.headers["x-inner"]) == ("a", "1")
        assert request.extensions["timeout"]["read"] == 7


def test_azure_and_a_compressed_stream(model, asked):
    _, headers, body = stream_of(chunk("é", "stop"), "[DONE]")
    model.respond = lambda _: (200, headers | {"content-encoding": "gzip"}, gzip.compress(body))
    llm = eb.cached(openai.AzureOpenAI(azure_endpoint=model.url, api_version="1", api_key="k"))
    found = [asked(numbers(1), lambda input: ask(llm, input, stream=True)) for _ in "12"]
    assert [(outputs(each), requests) for each, requests in found] == [(["é"], 1), (["é"], 0)]


@pytest.mark.slow
def test_whatever_decides_the_answer_is_in_the_key(model, llm, asked, home):
    def requests(client=llm, **options):
        return asked(numbers(1), lambda input: ask(client, "hi", **options))[1]

    def tool(*names):
        schema = {"type": "object", "properties": {name: {} for name in names}}
        return [{"type": "function", "function": {"name": "f", "parameters": schema}}]

    system = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "hi"}]
    misses = [
        {},
        {"model": "gpt-4o"},
        {"temperature": 0.5},
        {"tools": tool("a", "b")},
        {"tools": tool("b", "a")},
        {"messages": system},
        {"client": llm.with_options(base_url=f"{model.url}/v2")},
        {"client": eb.cached(llm, key="v2")},
        {"extra_headers": {"x-route": "hunter2-route"}},
        {"extra_query": {"code": "hunter2-query"}},
        {"extra_body": {"api_key": "hunter2-body"}},
    ]
    assert [requests(**each) for each in misses * 2] == [1] * len(misses) + [0] * len(misses)
    other = {"helicone-auth": "hunter2", "user-agent": "9.9", "x-stainless-package-version": "9"}
    assert requests(llm.with_options(api_key="hunter2", timeout=3, default_headers=other)) == 0
    assert requests(extra_query={"key": "hunter2"}) == 0
    assert requests(prompt_cache_key="made up for each run") == 0
    assert not any(b"hunter2" in each.read_bytes() for each in home.glob("store.db*"))


def test_a_key_stays_the_same_from_release_to_release(home):
    reply = httpx.MockTransport(lambda request: httpx.Response(200, json=completion("a")))
    http = httpx.Client(transport=reply)
    llm = eb.cached(openai.OpenAI(api_key="k", base_url="http://127.0.0.1/v1", http_client=http))
    run(numbers(1), lambda input: ask(llm, "é", temperature=0.5))
    pinned = "cec6482e6253c25b52f6cee1ffa5da02-0"
    with closing(sqlite3.connect(home / "store.db")) as store:
        assert store.execute("SELECT key FROM cache").fetchall() == [(pinned,)]


@pytest.mark.slow
def test_only_calls_that_generate_or_embed_are_cached(model, llm, asked):
    model.respond = lambda body: {"id": "x", "data": [{"embedding": [1.0, 0.0]}] * 2, "output": [1]}

    def task(input):
        llm.files.create(file=("a.txt", b"a"), purpose="batch")
        llm.batches.create(input_file_id="x", endpoint="/v1/responses", completion_window="24h")
        llm.post("/threads/t/messages", cast_to=object, body={"role": "user", "content": "a"})
        llm.responses.create(model="m", input="a", conversation="c")
        llm.post("/responses", cast_to=object, body={"model": "m", "input": "a"})
        return "text"

    examples = [{"input": "a", "expected": "b"}]
    similar = semantic_similarity(llm=openai.OpenAI(), cache=True)
    assert [asked(examples, task, [similar])[1] for _ in "12"] == [6, 4]


def test_an_edited_step_is_the_only_one_called(model, llm, asked):
    def two_steps(prompt):
        return lambda input: ask(llm, prompt + ask(llm, input))

    assert asked(numbers(3), two_steps("Shorten: "))[1] == 6
    assert asked(numbers(3), two_steps("Polish: "))[1] == 3
    assert all(each["messages"][0]["content"].startswith("Polish") for each in model.requests[6:])


def test_repetitions_examples_and_equal_calls_are_separate_draws(llm, asked):
    three, requests = asked(numbers(2), lambda input: ask(llm, "same"), repetitions=3)
    assert (len(set(outputs(three))), requests) == (6, 6)
    five, requests = asked(numbers(1), lambda input: ask(llm, "same"), repetitions=5)
    assert (outputs(five)[:3], len(set(outputs(five))), requests) == (outputs(three)[:3], 5, 2)

    def vote(input):
        return [ask(llm, "vote") for _ in range(5)]

    (first, made), (second, again) = asked(numbers(1), vote), asked(numbers(1), vote)
    assert (len(set(only_run(first).output)), made, again) == (5, 5, 0)
    assert outputs(first) == outputs(second)


def test_equal_calls_at_once_and_equal_judges_are_separate_draws(model, asked):
    llm = eb.cached(openai.AsyncOpenAI())

    async def vote(input):
        calls = (llm.chat.completions.create(model="m", messages=[]) for _ in range(3))
        return sorted(each.choices[0].message.content for each in await asyncio.gather(*calls))

    judge = llm_judge("{output}", model="m", choices=CHOICES, llm=llm)
    first, made = asked(numbers(1), vote, {"one": judge, "two": judge})
    second, again = asked(numbers(1), vote, {"renamed": judge, "two": judge})
    assert (made, again, outputs(first)) == (5, 0, outputs(second))
    assert len({e.result.explanation for e in only_run(second).evaluations.values()}) == 2


FILTERED = completion("a")
FILTERED["choices"][0]["finish_reason"] = "content_filter"
FAULTS = {
    "500": (500, {}, {"error": "down"}),
    "429": (429, {}, {"error": {"code": "insufficient_quota"}}),
    "error in a 200": completion("a") | {"error": {"code": 502}},
    "filter": FILTERED,
    "a proxy's page": (200, {"content-type": "text/html"}, b"<p>Sign in"),
    "stream that broke off": stream_of(chunk("a")),
    "error in a stream": stream_of(chunk("a"), {"error": {"message": "no"}}, "[DONE]"),
    "filtered stream": stream_of(chunk("a", "content_filter"), "[DONE]"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_asked_again_though_the_task_hid_it(model, llm, asked, fault):
    def task(input):
        try:
            return ask(llm, input, stream="stream" in fault)
        except Exception:
            return "fallback"

    working, model.respond = model.respond, lambda body: FAULTS[fault]
    assert asked(numbers(1), task)[1] == 1
    model.respond = working
    experiment, requests = asked(numbers(1), task)
    assert (outputs(experiment), requests) == (["答え 0"], 1)


@pytest.mark.parametrize(
    "reply",
    [
        message("", "refusal"),
        message("{", "schema_enforcement_failed"),
        stream_of(*message_events("a")[:-1]),
        stream_of(*message_events("a")[:3], {"type": "error", "error": {"type": "api_error"}}),
    ],
    ids=["refusal", "schema", "broke off", "error"],
)
def test_anthropics_faults_are_not_kept(model, asked, reply):
    llm, model.respond = anthropic.Anthropic(api_key="k", base_url=model.url), lambda body: reply

    def task(input, llm=eb.cached(llm)):  # noqa: B008
        create = llm.messages.with_streaming_response.create
        with create(model="m", messages=[], max_tokens=9) as response:
            return len(response.read())

    assert [asked(numbers(1), task)[1] for _ in "12"] == [1, 1]


@pytest.mark.parametrize("whose", ["the SDK's", "evalbook's"])
def test_an_answer_after_a_timeout_is_not_kept(model, llm, asked, whose):
    working, may_answer, ended = model.respond, threading.Event(), threading.Event()
    model.respond = lambda body: may_answer.wait(30) and working(body)

    def task(input, seconds=30):
        try:
            return ask(llm, input, timeout=seconds)
        finally:
            ended.set()

    limit = {"timeout": 0.2} if whose == "evalbook's" else {"params": {"seconds": 0.2}}
    assert "imeout" in only_run(run(numbers(1), task, **limit)).error
    may_answer.set()
    assert ended.wait(30)
    assert asked(numbers(1), task)[1] == 1


def test_an_unreadable_verdict_is_asked_again(model, asked):
    judge = llm_judge("{output}", model="m", choices=CHOICES, cache=True)
    working, model.respond = model.respond, lambda body: completion("Hmm.")
    assert [asked(numbers(1), abs, [judge])[1] for _ in "12"] == [3, 3]
    model.respond = working
    experiment, requests = asked(numbers(1), abs, [judge])
    assert (experiment.summary().metrics["llm_judge"].mean, requests) == (1, 1)
    assert asked(numbers(1), abs, [judge])[1] == 0


def test_the_sdks_own_retry_takes_the_failed_calls_place(model, asked):
    llm, working = eb.cached(openai.OpenAI(max_retries=1)), model.respond
    busy = [(500, {"retry-after-ms": 1}, {})]
    model.respond = lambda body: busy.pop() if busy else working(body)
    assert [asked(numbers(1), lambda input: ask(llm, input))[1] for _ in "12"] == [2, 0]


def test_failed_code_asks_anew_for_its_last_reply_and_a_retry_for_all(llm, asked, monkeypatch):
    monkeypatch.setattr("evalbook.engine.attempts.back_off", lambda failures: 0)

    def task(input):
        return int(ask(llm, "then " + ask(llm, input)))

    assert [asked(numbers(1), task)[1] for _ in "12"] == [2, 1]
    assert asked(numbers(1), task, retries=1)[1] == 1 + 2


@pytest.mark.slow
@pytest.mark.parametrize("wrapped", ["client", "function"])
def test_a_typo_costs_other_code_nothing(model, llm, asked, cli, wrapped):
    @eb.cached
    def step(input):
        return ask(llm, input)

    reply = step if wrapped == "function" else lambda input: ask(llm, input)

    def good(input):
        return reply(input)

    def typo(input):
        return reply(input).stirp()

    first = run(numbers(3), good)
    assert [asked(numbers(3), typo)[1] for _ in "123"] == [0, 3, 3]
    assert asked(numbers(1), typo, retries=1)[1] == 2
    for task in (good, lambda input: reply(input).strip()):
        again, requests = asked(numbers(3), task)
        assert (outputs(again), requests) == (outputs(first), 0)
    assert "The latest misses" in cli("cache", "info").stdout


def test_a_failing_variant_changes_no_other_variants_answers(model, llm):
    def task(input, method):
        return getattr(ask(llm, input), method)()

    grid = {"method": ["strip", "stirp", "lstrip"]}
    before, failed, after = eb.sweep(numbers(4), task, grid=grid, progress=False).experiments
    assert (len(model.requests), failed.summary().failed) == (4, 4)
    assert outputs(before) == outputs(after)


@pytest.mark.parametrize("how", ["a resume", "a new run"])
def test_code_with_a_counter_still_asks_anew_for_the_reply_that_it_failed_on(model, llm, how):
    calls = []

    def task(input):
        calls.append(input)
        return 1 / int(ask(llm, input)[-1])

    first = run(numbers(1), task)
    assert "ZeroDivisionError" in only_run(first).error
    again = eb.resume_experiment(first, task) if how == "a resume" else run(numbers(1), task)
    assert (outputs(again), len(model.requests)) == ([1], 2)


def test_a_reply_that_was_asked_anew_is_replayed_until_a_refresh(llm, asked):
    def task(input):
        return 6 / int(ask(llm, input)[-1])

    found = [asked(numbers(1), task, cache=each) for each in (True, True, True, "refresh", True)]
    assert [(outputs(each), requests) for each, requests in found] == [
        ([None], 1),
        ([6], 1),
        ([6], 0),
        ([3], 1),
        ([3], 0),
    ]


def test_a_failing_evaluator_leaves_its_replies_to_the_mended_one(model, llm):
    first = run(numbers(2), abs, {"judge": lambda output: ask(llm, output).stirp()})
    mended = {"judge": lambda output: len(ask(llm, output))}
    again = eb.evaluate_experiment(first, mended, progress=False)
    assert (again.summary().metrics["judge"].scored, len(model.requests)) == (2, 2)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("kind", ["sync", "streamed", "async", "in a choice"])
def test_a_rate_limit_inside_a_200_is_waited_out(model, llm, log, kind, cache):
    error = {"error": {"code": 429, "message": "Slow down"}}
    refusals = [(200, {"retry-after-ms": 1}, {"choices": [error]} if "choice" in kind else error)]
    working, waiting = model.respond, eb.cached(openai.AsyncOpenAI(max_retries=0))
    model.respond = lambda body: refusals.pop() if refusals else working(body)

    def task(input):
        return ask(llm, input, stream=kind == "streamed")

    async def async_task(input):
        reply = await waiting.chat.completions.create(model="m", messages=[])
        return reply.choices[0].message.content

    found = run(numbers(1), async_task if kind == "async" else task, cache=cache, logger=log)
    assert outputs(found) == ["答え 0"]
    assert "told to slow down" in log.warnings[0]


def test_a_daily_quota_inside_a_200_is_an_error_and_outside_a_run_nothing_changes(model, llm):
    model.respond = lambda body: {"error": {"code": 429, "message": "free-models-per-day"}}
    assert "RateLimitError" in only_run(run(numbers(1), lambda input: ask(llm, input))).error
    assert llm.chat.completions.create(model="m", messages=[]).error["code"] == 429


def test_an_import_that_is_not_recorded_reads_the_cache_of_its_client(model, llm):
    rows, judge = [{"input": "a", "output": "b"}], {"judge": lambda output: len(ask(llm, output))}
    for record in (True, False):
        eb.import_experiment(rows, evaluators=judge, record=record, client="other.db")
    assert len(model.requests) == 1


@pytest.mark.parametrize(("status", "requests"), [(500, 1), (400, 2)])
def test_the_step_before_is_blamed_for_a_bad_request_but_not_an_outage(
    model, llm, asked, status, requests
):
    working = model.respond
    model.respond = lambda body: (status, {}, {}) if body["model"] == "second" else working(body)

    def task(input):
        return ask(llm, ask(llm, input), model="second")

    assert [asked(numbers(1), task)[1] for _ in "12"] == [2, requests]


def test_a_kill_in_the_third_step_loses_neither_of_the_first_two(model, start, script):
    code = """
        import sys, openai
        llm = eb.cached(openai.OpenAI())

        def task(input):
            steps = [llm.chat.completions.create(model=each, messages=[]) for each in "abc"]
            return [each.choices[0].message.content for each in steps]

        if sys.argv[1:]:
            print(*eb.resume_experiment("task", task).runs.values())
        else:
            eb.run_experiment([{"input": 1}], task)
    """
    working, killed = model.respond, threading.Event()
    model.respond = lambda body: working(body) if body["model"] != "c" else killed.wait(60) and {}
    process = start(code)
    wait_until(lambda: len(model.requests) == 3)
    process.kill()
    process.wait()
    killed.set()
    model.respond = working
    assert "cached_calls=2" in script(code, "resume")
    assert [each["model"] for each in model.requests] == list("abcc")


@pytest.mark.slow
def test_a_replayed_system_is_no_better_and_says_so(llm, traced, cli):
    def task(input):
        return ask(llm, input)

    first, second = (run(numbers(30), task, [len]) for _ in "12")
    found = eb.compare(first, second, metrics=["task_cost", "task_latency"])
    assert found.metrics["task_cost"].difference == 0
    assert (found.metrics["task_latency"].n, found.verdict) == (0, "incomplete")
    assert found.candidate.latency_p50 is None
    assert "Nothing new was measured" in str(eb.compare(first, second))
    assert "Nothing new" not in str(eb.compare(first, run(numbers(30), task, [len], cache=False)))
    assert "Nothing new" not in str(eb.compare(first, run(numbers(30), lambda x: task(x) + "!")))
    latencies = {each.experiment.id: each.latency for each in eb.rank([first, second]).entries}
    assert latencies[first.id] > 0
    assert latencies[second.id] is None
    with pytest.raises(eb.CheckFailed, match="every run had a call replayed"):
        eb.check(second, maximum={"task_latency": 10})

    replayed = next(iter(second.runs.values()))
    assert eb.get_trace(replayed.trace_id)[2].attributes["evalbook.cache.hits"] == 1
    assert "replayed, gpt-4o-mini, 10 tokens in" in cli("trace", replayed.id).stdout
    with served("store.db") as url:
        page = httpx.get(f"{url}/runs/{replayed.id}").text
        assert page.count(">replayed<") == 2
        assert "(paid $0.00)" in page
        assert "Replayed 30 calls" in httpx.get(f"{url}/experiments/{second.id}").text


def test_a_budget_counts_what_is_paid(llm, traced, asked):
    def task(input):
        return ask(llm, input)

    run(numbers(5), task)
    experiment, requests = asked(numbers(9), task, max_cost=9e-6)
    assert (experiment.status, len(experiment.runs), requests) == ("STOPPED", 7, 2)
    usage = experiment.summary().task_usage
    assert (usage.cost, usage.paid) == pytest.approx((7 * 4.5e-6, 2 * 4.5e-6))


def test_the_cache_can_be_passed_by_refreshed_or_only_read(llm, asked, home):
    def answer(**options):
        return outputs(run(numbers(1), lambda input: ask(llm, input), **options))[0][-1]

    assert answer(dry_run=True) == "0"
    assert not (home / "store.db").exists()
    modes = [True, False, True, "refresh", True]
    assert [answer(cache=each) for each in modes] == list("12133")
    assert answer(dry_run=True) == "3"
    with pytest.raises(eb.UsageError, match="True, False or"):
        answer(cache="off")


@pytest.mark.slow
def test_every_way_of_running_takes_the_cache_argument(model, llm):
    def task(input, word="a"):
        return ask(llm, word)

    judge = llm_judge("{output}", model="m", choices=CHOICES, cache=True)
    for cache, requests in [(True, 4), (True, 0), (False, 4)]:
        model.requests.clear()
        found = eb.sweep(numbers(1), task, grid={"word": ["a", "b"]}, cache=cache, progress=False)
        eb.evaluate_experiment(found.experiments[0], [judge], cache=cache, progress=False)
        eb.resume_experiment(found.experiments[1], task, [judge], cache=cache, progress=False)
        assert len(model.requests) == requests


@pytest.mark.parametrize("where", ["postgres", "server"])
def test_a_team_shares_the_cache(llm, asked, request, where, cli):
    with served("team.db") as url:
        location = url if where == "server" else request.getfixturevalue("postgres")
        found = [asked(numbers(2), lambda x: ask(llm, "\0é"), client=location) for _ in "12"]
        assert [requests for _, requests in found] == [2, 0]
        assert found[1][0].summary().cached_calls == 2
        assert cli("cache", "info", "--client", location).stdout.startswith("2 entries.")
        assert eb.clear_cache(client=location) == 2


def test_workers_share_the_cache_and_one_file_carries_it(model, script, home):
    code = """
        import functools, sys, distributed, openai

        @functools.cache
        def llm():
            return eb.cached(openai.OpenAI())

        @eb.cached
        def shout(text):
            return text + "!"

        def task(input):
            return shout(llm().chat.completions.create(model="m", messages=[]).id)

        judge = eb.evaluators.llm_judge("{output}", model="m", scale=(0, 1), cache=True)
        if __name__ == "__main__":
            client, executor = sys.argv[1:]
            if executor == "dask":
                local = dict(host="127.0.0.1", dashboard_address=None, n_workers=1)
                scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
                executor = distributed.Client(**local, scheduler_kwargs=scheduler)
            examples, judges = [{"input": n} for n in range(3)], {"a": judge, "b": judge}
            done = eb.run_experiment(examples, task, judges, executor=executor, client=client)
            print(done.summary().cached_calls)
    """
    model.respond = lambda body: completion('{"verdict": "1"}')
    assert script(code, "job1.db", "processes") == "0"
    (home / "job1.db").rename(home / "job2.db")
    assert script(code, "job2.db", "dask") == "12"
    assert len(model.requests) == 9


def test_a_broken_cache_costs_a_call_and_a_warning(llm, asked, home, log):
    def task(input):
        return ask(llm, input)

    run(numbers(2), task)
    for damage in ["UPDATE cache SET value = '[1'", "DROP TABLE cache"]:
        with closing(sqlite3.connect(home / "store.db")) as store, store:
            store.execute(damage)
        experiment, requests = asked(numbers(2), task, logger=log)
        assert (experiment.summary().failed, requests) == (0, 2)
        assert log.warnings[-1].startswith("The cache cannot be read, so calls are paid for.")
    run(numbers(2), task, logger=log, cache="refresh")
    assert len(log.warnings) == 3
    assert log.warnings[-1].startswith("The cache cannot be written")


def test_a_locked_store_does_not_hold_up_a_call(llm, home, log, monkeypatch):
    monkeypatch.setattr(launch, "PATIENCE_SECONDS", 0.05)

    def task(input):
        with closing(sqlite3.connect(home / "store.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            return [ask(llm, "a"), ask(llm, "b")]

    assert outputs(run(numbers(1), task, logger=log)) == [["答え 0", "答え 1"]]
    assert log.warnings == [
        "The cache cannot be written, so calls are not kept. "
        "The store did not answer within 0.05 s."
    ]


def test_info_shows_how_a_miss_differs(llm, cli):
    def task(input, today):
        return ask(llm, ask(llm, f"{'Be kind. ' * 50}Today is {today}."), model="second")

    assert "empty" in cli("cache", "info").stdout
    run(numbers(2), task, params={"today": "Monday"})
    assert "no earlier entry" in cli("cache", "info").stdout
    run(numbers(2), task, params={"today": "Friday\x1b[2J"})
    lines = [" ".join(line.split()) for line in cli("cache", "info").stdout.splitlines()]
    assert lines[0].startswith("8 entries.")
    assert lines[4:7] == [
        "body.messages[0].content",
        'stored …d. Be kind. Be kind. Today is Monday."',
        'asked …d. Be kind. Be kind. Today is Friday\\u001b[2J."',
    ]
    run([{"id": "renamed", "input": 1}], task, params={"today": "Monday"})
    first = json.loads(cli("cache", "info", "--json").stdout)["misses"][0]
    assert first["differences"] == [{"field": "example", "stored": '"1"', "asked": '"renamed"'}]


def slowly(model, seconds=0.1):
    respond = model.respond
    model.respond = lambda body: time.sleep(seconds) or respond(body)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "streamed", "async", "function"])
def test_variants_that_ask_at_once_pay_once_for_a_shared_step(model, llm, kind):
    slowly(model)
    plain, waiting = openai.OpenAI(), eb.cached(openai.AsyncOpenAI())

    @eb.cached
    def plan(input):
        return ask(plain, input)

    def task(input, style):
        first = plan(input) if kind == "function" else ask(llm, input, stream=kind == "streamed")
        return [first, ask(llm, first + style)]

    async def async_task(input, style):
        messages = [{"role": "user", "content": str(input)}]
        reply = await waiting.chat.completions.create(model="m", messages=messages)
        first = reply.choices[0].message.content
        return [first, await asyncio.to_thread(ask, llm, first + style)]

    options = {"grid": {"style": list("abc")}, "concurrency": 9, "progress": False}
    once, again = (
        eb.sweep(numbers(3), async_task if kind == "async" else task, **options) for _ in range(2)
    )
    assert len(model.requests) == 3 + 9
    assert list(map(outputs, once.experiments)) == list(map(outputs, again.experiments))


@pytest.mark.parametrize("fault", ["error", "unread", "blocking the loop"])
def test_nobody_waits_for_a_call_that_will_not_be_kept(model, llm, fault):
    waiting, messages = eb.cached(openai.AsyncOpenAI()), [{"role": "user", "content": "0"}]
    if fault == "error":
        model.respond = lambda body: (500, {}, {})
    slowly(model)

    def task(input, place):
        llm.chat.completions.create(model="m", messages=messages, stream=True)

    async def mixed(input, place):
        await asyncio.sleep(0.05 * place)
        call = (llm if place else waiting).chat.completions.create(model="m", messages=messages)
        _ = call if place else await call

    since, chosen = time.monotonic(), mixed if fault == "blocking the loop" else task
    eb.sweep(numbers(1), chosen, grid={"place": [0, 1]}, concurrency=2, progress=False)
    assert len(model.requests) == 2 and time.monotonic() - since < 60


@pytest.mark.slow
def test_a_sweep_says_what_it_replayed_and_which_variants_did_not_differ(
    model, llm, traced, capsys, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "300")
    slowly(model, 0.02)

    def task(input, style):
        time.sleep(0.01 * (input % 2 == (style == "a")))  # They take turns at being first.
        return ask(llm, f"{input} {style == 'c'}")

    found = eb.sweep(numbers(4), task, [len], grid={"style": list("abc")}, concurrency=3)
    printed = capsys.readouterr().err
    assert "Replayed 4 calls from the cache" in printed and "That saved $0.000018" in printed
    assert "Latency leaves out 4 runs that had a call replayed" in printed
    (warning,) = found.ranking().warnings
    assert warning.startswith("Nothing new was measured between 'task/style=a', 'task/style=b':")
    assert "Nothing new was measured" in eb.compare(*found.experiments[:2]).warnings[0]


@pytest.mark.slow
def test_a_race_does_not_claim_to_have_saved_what_the_cache_holds(llm, traced, capsys):
    def task(input, is_right):
        return bool(ask(llm, input)) and is_right

    run(numbers(30), task, params={"is_right": True})
    scorer = {"right": lambda output: output}
    eb.sweep(numbers(30), task, scorer, grid={"is_right": [True, False]}, race=True)
    printed = " ".join(capsys.readouterr().err.split())
    assert "The race dropped 1 variant" in printed and "and about $" not in printed
