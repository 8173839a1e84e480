"""Workers that have many calls at once."""

import asyncio
import os
import signal
import time
from collections import Counter

import pytest
from clusters import local_cluster
from distributed import Client
from opentelemetry import trace
from support import numbers, outputs, run


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(2, threads=3) as client:
        yield client


@pytest.fixture(params=["direct", "relayed", "processes"])
def shared(request):
    if request.param == "processes":
        yield "processes=2"
        return
    client = request.getfixturevalue("cluster")
    client.wait_for_workers(2)
    is_direct = request.param == "direct"
    with Client(client.cluster, direct_to_workers=is_direct, set_as_default=False) as chosen:
        yield chosen


def meeting(folder, count):
    """Returns a check of whether this many calls have begun."""

    def has_met(input):
        (folder / f"call {input}").touch()
        return len(list(folder.glob("call *"))) >= count

    return has_met


def most_at_once(experiment):
    """By process, for a task that returns its id."""
    runs = experiment.runs.values()
    changes = [(each.start_time, 1, each.output) for each in runs]
    changes += [(each.end_time, -1, each.output) for each in runs]
    now, most = Counter(), Counter()
    for _, change, process in sorted(changes):
        now[process] += change
        most |= now
    return sorted(most.values())


@pytest.mark.slow
def test_async_calls_go_beyond_the_threads_and_keep_to_the_concurrency(shared, home):
    has_met = meeting(home, 40)

    async def task(input):
        while not has_met(input):
            await asyncio.sleep(0.05)
        return os.getpid()

    experiment = run(numbers(100), task, [lambda output: 1], executor=shared, concurrency=40)
    assert most_at_once(experiment) == [20, 20]
    assert experiment.summary().metrics.popitem()[1].scored == 100


@pytest.mark.slow
def test_sync_calls_keep_to_the_threads(shared, home, log):
    threads = 10 if shared == "processes=2" else 3
    has_met = meeting(home, 2 * threads)

    def task(input):
        while not has_met(input):
            time.sleep(0.05)
        return os.getpid()

    experiment = run(numbers(50), task, executor=shared, concurrency=20, logger=log)
    assert most_at_once(experiment) == [threads, threads]
    assert ["so 6 run at a time" in each for each in log.warnings] == [True] * (threads == 3)


@pytest.mark.slow
def test_plain_processes_still_make_one_call_at_a_time():
    async def task(input):
        await asyncio.sleep(0.02)
        return os.getpid()

    assert set(most_at_once(run(numbers(20), task, executor="processes", concurrency=20))) == {1}


@pytest.mark.slow
def test_a_timeout_spares_the_calls_that_share_the_worker(shared, home):
    def task(input):
        with (home / "calls").open("a") as calls:
            calls.write(f"{input}\n")
        time.sleep(0.1 if input else 5)

    experiment = run(numbers(60), task, executor=shared, concurrency=6, timeout=1)
    assert [n for n, each in enumerate(experiment.runs.values()) if each.error] == [0]
    assert sorted(map(int, (home / "calls").read_text().split())) == list(range(60))


@pytest.mark.slow
def test_the_budget_is_passed_by_the_calls_in_flight_at_most(shared):
    async def task(input):
        usage = {"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": 1}
        usage |= {"gen_ai.usage.output_tokens": 0, "gen_ai.operation.name": "chat"}
        with trace.get_tracer("app").start_as_current_span("chat", attributes=usage):
            await asyncio.sleep(0.03)

    limits = {"concurrency": 20, "max_cost": 100, "prices": {"m": (1e6, 0)}}
    summary = run(numbers(500), task, [lambda output: 1], executor=shared, **limits).summary()
    assert 100 <= summary.runs == summary.task_usage.cost < 120


@pytest.mark.slow
def test_a_killer_among_many_calls_fails_alone(shared):
    async def task(input):
        await asyncio.sleep(0.05)
        return input if input != 25 else os.kill(os.getpid(), signal.SIGKILL)

    experiment = run(numbers(60), task, executor=shared, concurrency=20)
    assert outputs(experiment) == [None if n == 25 else n for n in range(60)]
