"""Workers that have many calls at once, and that come and go."""

import asyncio
import os
import signal
import time
from collections import Counter

import pytest
from clusters import local_cluster
from distributed import Client
from opentelemetry import trace
from support import numbers, outputs, run, wait_until

import evalbook as eb


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(2, threads=3) as client:
        yield client


@pytest.fixture(params=["direct", "relayed", "processes"])
def shared(request):
    if request.param == "processes":
        return "processes=2"
    client = request.getfixturevalue("cluster")
    client.wait_for_workers(2)
    return client if request.param == "direct" else client.scheduler.address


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


@pytest.mark.slow
def test_workers_may_join_and_leave(home, log):
    def task(input):
        (home / f"worker {os.getpid()}").touch()
        while not (home / "replaced").exists():
            time.sleep(0.02)
        return os.getpid()

    def has_begun(count):
        return wait_until(lambda: len(list(home.glob("worker *"))) == count)

    def replace(client):
        has_begun(1)
        (first,) = client.nthreads()
        assert client.cluster.scheduler.workers_to_close() == []  # It does not seem idle.
        client.cluster.scale(2)
        has_begun(2)
        client.retire_workers([first])
        (home / "replaced").touch()

    async def both(client):
        options = {"executor": client, "concurrency": 4, "logger": log, "progress": False}
        running = eb.async_run_experiment(numbers(12), task, **options)
        return (await asyncio.gather(running, asyncio.to_thread(replace, client)))[0]

    with local_cluster(1) as client:
        experiment = asyncio.run(both(client))
        wait_until(lambda: not client.cluster.scheduler.tasks)
    assert (experiment.status, experiment.summary().failed) == ("COMPLETED", 0)


@pytest.mark.slow
def test_an_adaptive_cluster_starts_from_no_worker():
    with local_cluster(0) as client:
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms")
        assert outputs(run(numbers(3), abs, executor=client)) == [0, 1, 2]


def test_no_task_is_left_for_a_closing_worker_to_warn_of(cluster):
    for _ in range(3):
        run(numbers(3), abs, executor=cluster)
        left = cluster.run(lambda dask_worker: list(dask_worker.state.tasks))
        assert left and not any(left.values())


def test_a_lost_cluster_stops_the_experiment_for_a_resume(cluster, home):
    def task(input):
        while input > 2 and not (home / "closed").exists():
            (home / "waiting").touch()
            time.sleep(0.02)
        return input

    def close(client):
        wait_until((home / "waiting").exists)
        client.close()

    async def both(client):
        running = eb.async_run_experiment(numbers(6), task, executor=client, progress=False)
        await asyncio.gather(running, asyncio.to_thread(close, client))

    with pytest.raises(eb.EvalbookError, match="The Dask cluster was lost"):
        asyncio.run(both(Client(cluster.scheduler.address, set_as_default=False)))
    (home / "closed").touch()
    assert outputs(eb.get_experiment("task")) == [0, 1, 2]
    assert outputs(eb.resume_experiment("task", task, executor=cluster)) == list(range(6))
