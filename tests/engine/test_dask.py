"""A Dask cluster changes under an experiment, and is left as it was found."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from clusters import local_cluster
from distributed import Client
from support import numbers, outputs, run, wait_until

import evalbook as eb

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(2, threads=3) as client:
        yield client


@pytest.fixture
def waiting_task(home):
    """Notes each call as `worker input`, and waits for the file `go`."""

    def task(input):
        with (home / "calls").open("a") as calls:
            calls.write(f"{os.getpid()} {input}\n")
        while not (home / "go").exists():
            time.sleep(0.02)
        return input

    (home / "calls").touch()
    yield task
    (home / "go").touch()


def calls(home):
    return [tuple(map(int, line.split())) for line in (home / "calls").read_text().splitlines()]


def wait_for_calls_on(count, home):
    wait_until(lambda: len({worker for worker, _ in calls(home)}) >= count)


def beside(action, client, task, count, **options):
    """Run an experiment, and meanwhile the action."""
    with ThreadPoolExecutor(1) as pool:
        acting = pool.submit(action)
        experiment = run(numbers(count), task, executor=client, **options)
        acting.result()
    return experiment


def state_of(client):
    """All that a client could leave behind."""

    def of_worker(dask_worker):
        import sys

        module, state = sys.modules.get("evalbook.engine.workers.dask"), dask_worker.state
        ends = list(module._ends.values()) if module else []
        serving = [1 for end in ends if not end.server.ended.done()]
        return [*dask_worker.handlers, *dask_worker.plugins, *state.tasks, *state.actors, *serving]

    scheduler = client.cluster.scheduler
    own = [*scheduler.handlers, *scheduler.plugins, *scheduler.tasks, *scheduler.clients]
    return own, client.run(of_worker)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_an_adaptive_cluster_grows_from_nothing_and_shrinks_back(home, waiting_task, kind):
    async def async_task(input):
        return await asyncio.to_thread(waiting_task, input)

    def release():
        try:
            wait_until(lambda: len(client.nthreads()) == 2)
            wait_until(lambda: len(client.cluster.scheduler.workers_to_close(n=2)) == 0)
        finally:
            (home / "go").touch()

    task = waiting_task if kind == "sync" else async_task
    with local_cluster(0, threads=2) as client:
        client.cluster.adapt(minimum=0, maximum=5, interval="100ms", target_duration="1s")
        experiment = beside(release, client, task, 4, concurrency=4)
        assert (experiment.summary().failed, len(calls(home))) == (0, 4)
        assert max(each.get("n", 0) for _, each in client.cluster._adaptive.log) == 2
        wait_until(lambda: not client.nthreads() and not client.cluster.scheduler.tasks)


def test_a_worker_that_joins_gets_calls_and_one_with_calls_is_not_retired(home, waiting_task):
    def change():
        try:
            wait_for_calls_on(1, home)
            (first,) = client.nthreads()
            client.cluster.scale(2)
            wait_for_calls_on(2, home)
            wait_until(lambda: not client.cluster.scheduler.workers_to_close(target=0))
            assert not client.retire_workers([first])
        finally:
            (home / "go").touch()

    with local_cluster(1) as client:
        experiment = beside(change, client, waiting_task, 12, concurrency=4)
    assert outputs(experiment) == sorted(input for _, input in calls(home)) == list(range(12))


def test_a_worker_that_is_taken_away_loses_no_run(home, waiting_task, log):
    def shrink():
        try:
            wait_for_calls_on(2, home)
            client.cluster.scale(1)
            wait_until(lambda: any("is gone" in each for each in log.warnings))
        finally:
            (home / "go").touch()

    with local_cluster(2) as client:
        experiment = beside(shrink, client, waiting_task, 8, concurrency=2, logger=log)
        wait_until(lambda: not client.cluster.scheduler.tasks)
    assert (outputs(experiment), len(calls(home))) == (list(range(8)), 9)


@pytest.mark.parametrize("ending", ["success", "refusal", "failure", "interrupt", "kill"])
def test_nothing_stays_on_the_cluster(cluster, home, start, ending):
    code = """
        import pathlib, sys, time, distributed

        address, ending, home = sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3])

        def task(input):
            (home / "begun").touch()
            while ending in ("interrupt", "kill") and not (home / "go").exists():
                time.sleep(0.02)

        class Unloadable:
            def __call__(self, input): ...
            def __reduce__(self): return int, ("x",)

        class Broken:
            def info(self, message): ...
            def warning(self, message): ...
            def error(self, message): raise OSError

        client = distributed.Client(address)
        chosen = {"refusal": Unloadable(), "failure": lambda input: 1 / 0}.get(ending, task)
        rows, options = [{"input": n} for n in range(20)], {"concurrency": 20, "progress": False}
        try:
            eb.run_experiment(rows, chosen, executor=client, logger=Broken(), **options)
            print("success")
        except BaseException as error:
            print(type(error).__name__)
        sys.stdout.flush()
        time.sleep(600)
    """
    scheduler, (own, workers) = cluster.cluster.scheduler, state_of(cluster)
    driver = start(code, scheduler.address, ending, home)
    try:
        if ending in ("interrupt", "kill"):
            wait_until(lambda: (home / "begun").exists() and scheduler.unrunnable)
            driver.send_signal(signal.SIGINT if ending == "interrupt" else signal.SIGKILL)
        if ending == "interrupt":
            time.sleep(0.2)  # Or the two signals may arrive as one.
            driver.send_signal(signal.SIGINT)
        raised = {"refusal": "UsageError", "failure": "OSError", "interrupt": "Interrupted"}
        assert ending == "kill" or driver.stdout.readline().strip() == raised.get(ending, ending)
        wait_until(lambda: not scheduler.tasks and state_of(cluster)[1] == workers)
    finally:
        (home / "go").touch()
        driver.kill()
    wait_until(lambda: state_of(cluster)[0] == own)


def test_an_interrupted_wait_for_the_first_worker_leaves_nothing():
    async def give_up(client):
        waiting = asyncio.create_task(eb.async_run_experiment(numbers(1), abs, executor=client))
        await asyncio.to_thread(wait_until, lambda: client.cluster.scheduler.tasks)
        waiting.cancel()
        await asyncio.wait([waiting])

    with local_cluster(0) as client:
        asyncio.run(give_up(client))
        wait_until(lambda: not client.cluster.scheduler.tasks)


def test_a_cluster_that_is_closed_at_once_has_nothing_to_complain_of(capfd, caplog):
    with local_cluster(1) as client:
        run(numbers(3), abs, executor=client, concurrency=1)
    assert [each.message for each in caplog.records if each.levelname == "ERROR"] == []
    assert "evalbook" not in capfd.readouterr().err


def test_the_driver_talks_only_to_the_scheduler_of_its_own_client(cluster):
    with local_cluster(0) as other, Client(other.cluster):
        assert outputs(run(numbers(3), abs, executor=cluster)) == [0, 1, 2]
    assert {*cluster.rpc.available, *cluster.rpc.occupied} == {cluster.scheduler.address}


def test_workers_may_be_threads_of_this_process():
    with local_cluster(1, processes=False, protocol="tcp://") as client:
        assert outputs(run(numbers(3), abs, executor=client)) == [0, 1, 2]


def test_a_worker_that_is_busy_with_other_work_is_done_without(home, log, monkeypatch):
    monkeypatch.setattr("evalbook.engine.workers.dask._SECONDS_TO_BEGIN", 1)

    def other_work():
        (home / "busy").touch()
        while not (home / "go").exists():
            time.sleep(0.02)

    async def task(input):
        (home / f"call {input}").touch()
        while len(list(home.glob("call *"))) < 4:
            await asyncio.sleep(0.02)

    with local_cluster(2) as client:
        busy = client.submit(other_work)
        wait_until((home / "busy").exists)
        assert run(numbers(4), task, executor=client, concurrency=4, logger=log).summary().runs == 4
        (home / "go").touch()
        busy.result()
    assert "has no free thread" in log.warnings[0]


def test_a_lost_cluster_stops_the_experiment_for_a_resume(cluster, home):
    def task(input):
        while input > 2 and not (home / "closed").exists():
            (home / "waiting").touch()
            time.sleep(0.02)
        return input

    def close():
        wait_until((home / "waiting").exists)
        client.close()

    client = Client(cluster.scheduler.address, set_as_default=False)
    with pytest.raises(eb.EvalbookError, match="The Dask cluster was lost"):
        beside(close, client, task, 6, concurrency=1)
    (home / "closed").touch()
    assert outputs(eb.get_experiment("task")) == [0, 1, 2]
    assert outputs(eb.resume_experiment("task", task, executor=cluster)) == list(range(6))
