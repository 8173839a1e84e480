"""A task may be a generator."""

import asyncio
import json
import threading
import time

import pytest
from opentelemetry import trace
from support import numbers, only_run, outputs, run

import evalbook as eb

PIECES = ["", "你", "好", None]


def plain(n):
    yield from PIECES


async def waiting(n):
    for piece in PIECES:
        await asyncio.sleep(0)
        yield piece


async def returns_plain(n):
    return plain(n)


async def returns_waiting(n):
    return waiting(n)


@pytest.mark.parametrize("task", [plain, waiting, returns_plain, returns_waiting])
@pytest.mark.parametrize("timeout", [None, 30])
def test_text_is_joined(task, timeout):
    found = only_run(
        run(numbers(1), task, {"same": lambda output: output == "你好"}, timeout=timeout)
    )
    assert (found.output, found.evaluations["same"].result.score) == ("你好", 1)
    assert found.start_time <= found.first_output_time <= found.end_time


def test_other_pieces_make_a_list_as_they_were_when_yielded():
    def task(n):
        state = {"step": 0}
        for state["step"] in range(n):
            yield state
            yield "."

    experiment = run(numbers(3), task)
    assert outputs(experiment) == ["", [{"step": 0}, "."], [{"step": 0}, ".", {"step": 1}, "."]]
    assert [each.first_output_time is None for each in experiment.runs.values()] == [1, 0, 0]


def test_a_failure_midway_fails_the_run_and_a_retry_starts_afresh():
    calls = []

    def task(n):
        calls.append(n)
        yield "a"
        if len(calls) < 3:
            raise ValueError("cut off")
        trace.get_current_span().set_attribute("late", True)
        yield "b"

    failed = only_run(run(numbers(1), task))
    assert (failed.error, failed.output) == ("ValueError: cut off", None)
    retried = only_run(run(numbers(1), task, retries=1))
    assert retried.output == "ab"
    assert sum("late" in span.attributes for span in eb.get_trace(retried.trace_id)) == 1


def test_a_timeout_closes_an_endless_stream():
    closed = threading.Event()

    def task(n):
        try:
            while True:
                yield "a"
                time.sleep(0.01)
        finally:
            closed.set()

    assert "Timeout" in only_run(run(numbers(1), task, timeout=0.1)).error
    assert closed.wait(30)


def test_the_first_output_is_a_metric(home):
    def slow(n):
        yield ""
        time.sleep(0.05)
        yield "a"

    old, new = (
        run(numbers(4), task, {"said": lambda output: bool(output)}) for task in (plain, slow)
    )
    waits = [
        (each.first_output_time - each.start_time).total_seconds() for each in new.runs.values()
    ]
    assert 0.05 <= min(waits) <= new.summary().first_output_p50 <= max(waits)
    assert "First output: median" in str(new.summary())
    found = eb.compare(old, new, metrics=["task_first_output"]).metrics["task_first_output"]
    assert (found.n, found.candidate) == (4, pytest.approx(sum(waits) / 4))
    eb.check(new, maximum={"task_first_output": 60})
    with pytest.raises(eb.CheckFailed, match="above its maximum"):
        eb.check(new, maximum={"task_first_output": 0.01})
    with pytest.raises(eb.CheckFailed, match="no run streamed"):
        eb.check(run(numbers(1), abs), maximum={"task_first_output": 60})
    eb.check(
        run(numbers(1), plain, {"task_first_output": lambda output: 7}),
        minimum={"task_first_output": 7},
    )
    new.export("runs.json")
    first = next(iter(new.runs.values())).first_output_time
    assert json.loads((home / "runs.json").read_text())[0]["first_output_time"] == first.isoformat(
        "T", "microseconds"
    )


def test_a_replayed_stream_has_no_first_output():
    answer = eb.cached(lambda n: "a")

    def task(n):
        yield answer(n)

    first, second = (only_run(run(numbers(1), task)) for _ in range(2))
    assert (first.first_output_time is None, second.first_output_time) == (False, None)


def delta(**fields):
    return {"id": "c1", "model": "m", "choices": [{"index": 0, "delta": fields}]}


@pytest.mark.parametrize(
    ("opening", "output"),
    [
        (delta(role="assistant", content="", refusal=None), delta(content="Hi")),
        ({"id": "c1", "choices": []}, delta(role="assistant", tool_calls=[{"id": "t1"}])),
        ({"role": "assistant"}, {"step": 0}),
        (
            {"type": "message_start", "message": {"id": "m1", "role": "assistant"}},
            {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Hi"}},
        ),
        (
            {"type": "response.created", "response": {"id": "r1"}},
            {"type": "response.output_text.delta", "delta": "Hi"},
        ),
        (
            {"candidates": [{"content": {"role": "model", "parts": [{"text": ""}]}}]},
            {"candidates": [{"content": {"role": "model", "parts": [{"text": "Hi"}]}}]},
        ),
        (
            {"type": "AIMessageChunk", "id": "run-1", "content": ""},
            {"type": "AIMessageChunk", "id": "run-1", "content": "Hi"},
        ),
    ],
)
def test_a_chunk_without_output_is_not_the_first_output(opening, output):
    def task(input):
        yield from input

    assert only_run(run([{"input": [opening]}], task)).first_output_time is None
    assert only_run(run([{"input": [opening, output]}], task)).first_output_time is not None
