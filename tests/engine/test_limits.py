"""Timeouts, retries and rate limits."""

import asyncio
import email.utils
import gc
import threading
import time
from collections import Counter

import anthropic
import httpx
import openai
import pytest
import requests
from support import completion, double, numbers, only_run, outputs, run

import evalbook as eb
from evalbook.engine import attempts, limits, threads
from evalbook.engine.calls import Failure

REQUEST = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}


@pytest.fixture
def quick_back_off(monkeypatch):
    monkeypatch.setattr(attempts, "back_off", lambda failures: 0.001)


@pytest.fixture
def hang():
    released = threading.Event()
    yield lambda: released.wait(60)
    released.set()


@pytest.mark.slow
@pytest.mark.parametrize("sync", [True, False])
def test_a_timeout_with_two_retries_makes_three_attempts(sync, hang, quick_back_off):
    calls = []

    def task(input):
        calls.append(input)
        hang()

    async def async_task(input):
        calls.append(input)
        await asyncio.sleep(60)

    failed = only_run(run(numbers(1), task if sync else async_task, timeout=0.2, retries=2))
    assert (len(calls), failed.error) == (3, "TimeoutError: timed out after 0.2 s")
    assert [span.status for span in eb.get_trace(failed.trace_id)] == ["ERROR"] * 4


@pytest.mark.slow
def test_each_evaluator_has_its_own_timeout_and_retries(hang, quick_back_off):
    calls = Counter()

    def second_time(output):
        calls["second_time"] += 1
        return 1 / (calls["second_time"] - 1)

    async def deaf(output):
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            return 1

    evaluators = {
        "hung": lambda output: hang(),
        "second_time": second_time,
        "deaf": deaf,
        "abs": abs,
    }
    evaluations = only_run(run(numbers(1), double, evaluators, timeout=0.3, retries=1)).evaluations
    assert {name: each.error or each.result.score for name, each in evaluations.items()} == {
        "hung": "TimeoutError: timed out after 0.3 s",
        "deaf": "TimeoutError: timed out after 0.3 s",
        "second_time": 1,
        "abs": 0,
    }


def test_a_hung_sync_task_fails_alone_and_the_process_exits(script):
    printed = script(
        """
        import threading

        def task(input):
            return threading.Event().wait() if input == 1 else input

        experiment = eb.run_experiment([{"input": n} for n in range(4)], task, timeout=1)
        print([run.status for run in experiment.runs.values()])
        """
    )
    assert printed == "['COMPLETED', 'FAILED', 'COMPLETED', 'COMPLETED']"


@pytest.mark.slow
def test_too_many_hung_threads_stop_the_experiment(hang, monkeypatch):
    monkeypatch.setattr(threads, "MAX_HUNG_THREADS", 4)
    with pytest.raises(eb.EvalbookError, match="never returned"):
        run(numbers(50), lambda input: hang(), timeout=0.1)
    assert eb.list_experiments()[0].status == "INTERRUPTED"


def test_back_off_grows_is_jittered_and_has_a_limit():
    for failures, longest in ((1, 0.5), (3, 2), (10_000, 30)):
        waits = {limits.back_off(failures) for _ in range(20)}
        assert len(waits) > 1 and all(longest / 2 <= wait <= longest for wait in waits)


def test_rate_limit_spaces_task_starts():
    experiment = run(numbers(10), double, [abs], concurrency=10, rate_limit=50)
    starts = [each.start_time - experiment.created_at for each in experiment.runs.values()]
    assert all(start.total_seconds() >= n / 50 - 0.003 for n, start in enumerate(sorted(starts)))


def callers(url):
    through_openai = openai.OpenAI(base_url=url, api_key="k", max_retries=0)
    through_anthropic = anthropic.Anthropic(base_url=url, api_key="k", max_retries=0)
    return {
        "openai": lambda: through_openai.chat.completions.create(**REQUEST),
        "anthropic": lambda: through_anthropic.messages.create(max_tokens=1, **REQUEST),
        "httpx": lambda: httpx.post(url, json=REQUEST).raise_for_status(),
        "requests": lambda: requests.post(url, json=REQUEST).raise_for_status(),
    }


def failure_of(call):
    with pytest.raises(Exception, match="429") as caught:
        call()
    return Failure.of(caught.value)


@pytest.mark.parametrize("library", ["openai", "anthropic", "httpx", "requests"])
def test_each_librarys_429_is_read(model, library):
    call = callers(model.url)[library]
    in_a_minute = email.utils.formatdate(time.time() + 60, usegmt=True)
    for headers, seconds in (
        ({"Retry-After": 3}, 3),
        ({"retry-after-ms": 250, "Retry-After": 1}, 0.25),
        ({"Retry-After": in_a_minute}, pytest.approx(45, abs=15)),
        ({"Retry-After": "soon"}, None),
    ):
        model.respond = lambda body, headers=headers: (429, headers, {"error": {"message": "slow"}})
        failure = failure_of(call)
        assert (failure.throttled, failure.retry_after) == (True, seconds)
    for error in (
        {"type": "insufficient_quota", "code": "credit_balance_exhausted"},
        {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}},
    ):
        model.respond = lambda body, error=error: (429, {}, {"error": error})
        assert not failure_of(call).throttled


@pytest.mark.slow
def test_a_429_pauses_every_worker_uses_no_retry_and_is_not_latency(model, log):
    call, arrivals, together = callers(model.url)["openai"], [], threading.Barrier(5, timeout=30)

    def respond(body):
        arrivals.append(time.time())
        if len(arrivals) > 5:
            return completion("ok")
        together.wait()
        return 429, {"Retry-After": 1}, {}

    def task(input):
        try:
            return call().choices[0].message.content
        except openai.RateLimitError as error:
            raise RuntimeError("a framework's own error") from error

    model.respond = respond
    experiment = run(numbers(20), task, concurrency=5, logger=log)
    assert (outputs(experiment), len(arrivals), log.errors) == (["ok"] * 20, 25, [])
    assert min(each.start_time.timestamp() for each in experiment.runs.values()) >= arrivals[4] + 1
    assert len(log.warnings) == 1 and "429" in log.warnings[0]


@pytest.mark.slow
def test_a_judge_behind_a_tight_limit_scores_every_run(model):
    call, served, turn = callers(model.url)["openai"], [], threading.Lock()

    def respond(body):
        with turn:
            if sum(moment > time.monotonic() - 0.1 for moment in served) >= 5:
                return 429, {"retry-after-ms": 100}, {}
            served.append(time.monotonic())
        return completion("ok")

    model.respond = respond
    experiment = run(
        numbers(50), double, {"abs": abs, "judge": lambda output: bool(call())}, concurrency=10
    )
    assert [each.scored for each in experiment.summary().metrics.values()] == [50, 50]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("headers", "most"), [({"Retry-After": 3600}, 3), ({"retry-after-ms": 100}, 8)]
)
def test_waiting_has_a_limit(model, monkeypatch, headers, most):
    monkeypatch.setattr(limits, "MAX_THROTTLED_SECONDS", 0.5)
    call = callers(model.url)["httpx"]
    model.respond = lambda body: (429, headers, {})
    assert run(numbers(3), lambda input: call()).summary().failed == 3
    assert 3 <= len(model.requests) <= most


@pytest.mark.slow
@pytest.mark.parametrize(("scoring_seconds", "is_free"), [(0, True), (0.005, False)])
def test_only_a_run_whose_scoring_is_free_lets_another_start(scoring_seconds, is_free):
    now, most = Counter(), Counter()

    async def task(input):
        now.update(["tasks", "runs"])
        most.update(now - most)
        await asyncio.sleep(0.02)
        now["tasks"] -= 1

    async def score(output):
        if scoring_seconds:
            await asyncio.sleep(scoring_seconds)
        now["runs"] -= 1
        return 1

    assert run(numbers(400), task, [score], concurrency=20).summary().metrics["score"].scored == 400
    assert most["tasks"] == 20
    assert 20 < most["runs"] <= 40 if is_free else most["runs"] == 20


def test_the_garbage_collector_is_left_alone():
    def settings():
        return [gc.get_freeze_count(), gc.isenabled(), *gc.get_threshold()]

    assert outputs(run(numbers(1), lambda input: settings())) == [settings()]
