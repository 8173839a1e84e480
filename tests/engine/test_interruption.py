import asyncio
import dataclasses
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing

import pytest
from support import correct, double, numbers, outputs, run, wait_until

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.store import liveness

# Runs the experiment, or resumes it. From example 10 on, or "hold at N", tasks wait for a file.
JOB = """
    import asyncio, os, sys, time
    from evalbook.engine import interrupts

    style = sys.argv[1]
    options = {"concurrency": int(sys.argv[2]), "executor": style if style == "processes" else None}
    interrupts.GRACE_SECONDS = float(os.environ.get("GRACE", 60))

    def called(input):
        with open("calls", "a") as file:
            file.write(f"{input}\\n")

    def held(input):
        first = max((n for n in range(30) if os.path.exists(f"hold at {n}")), default=10)
        return input >= first and not os.path.exists("go")

    def task(input):
        called(input)
        while held(input):
            time.sleep(0.005)
        return 2 * input

    async def async_task(input):
        called(input)
        while held(input):
            await asyncio.sleep(0.005)
        return 2 * input

    def correct(output, expected):
        return output == expected

    code = (task if style == "sync" else async_task, [correct])
    rows = [{"id": str(n), "input": n, "expected": 2 * n} for n in range(30)]
    if eb.list_experiments():
        eb.resume_experiment("job", *code, **options)
    elif style == "twin":
        asyncio.run(eb.async_run_experiment(rows, *code, experiment_name="job", **options))
    else:
        eb.run_experiment(rows, *code, experiment_name="job", **options)
    print("went on")
"""


@pytest.fixture
def calls(home):
    path = home / "calls"
    return lambda: path.read_text().split() if path.exists() else []


def signal_and_wait_for_notice(process, number):
    process.send_signal(number)
    assert "Interrupt again" in process.stderr.readline()


@pytest.mark.parametrize(
    ("style", "concurrency", "number", "code"),
    [
        ("sync", 1, signal.SIGINT, 130),
        ("sync", 4, signal.SIGTERM, 143),
        ("async", 4, signal.SIGINT, 130),
        ("processes", 1, signal.SIGINT, 130),
        ("twin", 4, signal.SIGINT, -signal.SIGINT),
        ("twin", 1, signal.SIGTERM, 143),
    ],
)
def test_a_signal_keeps_what_is_in_flight_and_a_resume_calls_no_task_twice(
    start, script, calls, home, style, concurrency, number, code
):
    process = start(JOB, style, concurrency)
    wait_until(lambda: len(calls()) == 10 + concurrency)
    signal_and_wait_for_notice(process, number)
    (home / "go").touch()
    stdout, stderr = process.communicate(timeout=60)

    experiment = eb.get_experiment("job")
    assert (process.returncode, stdout, experiment.status) == (code, "", "INTERRUPTED")
    assert f"resume_experiment({experiment.id!r}" in stderr
    assert style == "twin" or "Traceback" not in stderr
    assert len(experiment.runs) == len(experiment.evaluation_runs) == 10 + concurrency
    assert experiment.summary().missing == 20 - concurrency

    assert script(JOB, style, concurrency) == "went on"
    assert sorted(map(int, calls())) == list(range(30))
    assert eb.get_experiment("job").status == "COMPLETED"


@pytest.mark.parametrize(
    ("style", "concurrency"), [("sync", 1), ("sync", 3), ("async", 3), ("processes", 1)]
)
@pytest.mark.parametrize("second_signal", [True, False])
def test_a_second_signal_or_the_grace_time_ends_the_wait(
    start, calls, monkeypatch, style, concurrency, second_signal
):
    monkeypatch.setenv("GRACE", "60" if second_signal else "0.1")
    process = start(JOB, style, concurrency)
    wait_until(lambda: len(calls()) == 10 + concurrency)
    signal_and_wait_for_notice(process, signal.SIGINT)
    if second_signal:
        process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    experiment = eb.get_experiment("job")
    assert (experiment.status, outputs(experiment)) == ("INTERRUPTED", list(range(0, 20, 2)))


def test_kills_lose_only_what_was_in_flight(start, script, calls, home):
    for hold in (5, 17):
        (home / f"hold at {hold}").touch()
        process = start(JOB, "sync", 3)
        wait_until(lambda n=hold: str(n + 2) in calls())
        wait_until(lambda n=hold: len(eb.get_experiment("job").evaluation_runs) == n)
        assert eb.get_experiment_info("job").status == "RUNNING"
        with pytest.raises(eb.UsageError, match=f"already running in process {process.pid}"):
            eb.resume_experiment("job", double, allow_changed=True)
        process.kill()
        # Not yet reaped, it is a zombie, and that is dead too.
        wait_until(lambda: eb.get_experiment_info("job").status == "INTERRUPTED", seconds=10)
    (home / "go").touch()
    script(JOB, "sync", 3)
    assert outputs(eb.get_experiment("job")) == list(range(0, 60, 2))
    assert {int(n) for n, count in Counter(calls()).items() if count > 1} == {5, 6, 7, 17, 18, 19}
    with closing(sqlite3.connect(home / "store.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.slow
def test_the_command_line_prints_a_command_that_resumes(home, calls):
    (home / "slow.py").write_text(
        "import os, time\n"
        "def task(input):\n"
        "    open('calls', 'a').write('x\\n')\n"
        "    while not os.path.exists('go'): time.sleep(0.005)\n"
    )
    eb.create_dataset("d", numbers(3))
    evalbook = [sys.executable, "-m", "evalbook"]
    command = [*evalbook, "run", "slow.py:task", "--dataset", "d"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(calls)
            signal_and_wait_for_notice(process, signal.SIGTERM)
        finally:
            (home / "go").touch()
        hint = process.stderr.read().rpartition("To resume: evalbook ")[2]
    assert process.returncode == 130
    subprocess.run([*evalbook, *hint.split()], check=True)
    assert (len(calls()), eb.get_experiment("task").status) == (3, "COMPLETED")


def test_cancelling_the_twin_keeps_what_is_in_flight():
    async def main():
        started, go = [], asyncio.Event()

        async def task(input):
            started.append(input)
            await go.wait()

        running = asyncio.create_task(eb.async_run_experiment(numbers(9), task, concurrency=2))
        while len(started) < 2:
            await asyncio.sleep(0.005)
        running.cancel()
        await asyncio.sleep(0.01)
        go.set()
        with pytest.raises(asyncio.CancelledError):
            await running

    asyncio.run(main())
    experiment = eb.get_experiment("task")
    assert (experiment.status, len(experiment.runs)) == ("INTERRUPTED", 2)


def test_the_hosts_handlers_are_put_back_and_hear_of_sigterm():
    heard = []

    def handler(number, frame):
        heard.append(number)

    before = signal.signal(signal.SIGTERM, handler), signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises(SystemExit):
            run(numbers(5), lambda input: signal.raise_signal(signal.SIGTERM))
        assert signal.getsignal(signal.SIGINT) is before[1]
    finally:
        assert signal.signal(signal.SIGTERM, before[0]) is handler
    assert (heard, len(eb.list_experiments()[0].runs)) == ([signal.SIGTERM], 1)


def test_a_keyboard_interrupt_from_a_task_interrupts():
    def task(input):
        if input == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(numbers(5), task)
    experiment = eb.get_experiment("task")
    assert (experiment.status, len(experiment.runs)) == ("INTERRUPTED", 2)


def test_an_experiment_elsewhere_is_interrupted_after_a_missed_heartbeat(monkeypatch):
    store, experiment = store_of(eb.Client()), run(numbers(1), double)
    owner = dataclasses.replace(liveness.new_owner(), machine="another")
    record = dataclasses.replace(store.experiments()[0], status="RUNNING", owner=owner)
    store.replace_experiment(record, None)
    assert eb.get_experiment_info(experiment).status == "RUNNING"
    monkeypatch.setattr(liveness, "MAX_SILENCE_SECONDS", 0)
    assert eb.get_experiment_info(experiment).status == "INTERRUPTED"


def test_of_two_resumes_that_race_only_one_runs(log):
    experiment = run(numbers(1), lambda input: 1 / input)
    both_checked, calls, refusals = threading.Barrier(2, timeout=30), [], []
    log.info = lambda message: "Running" in message and both_checked.wait()

    def task(input):
        calls.append(input)
        wait_until(lambda: refusals)

    def resume():
        try:
            eb.resume_experiment(experiment, task, allow_changed=True, logger=log, progress=False)
        except eb.UsageError as error:
            refusals.append(str(error))

    threads = [threading.Thread(target=resume) for _ in range(2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert len(calls) == len(refusals) == 1 and "already running" in refusals[0]


@pytest.mark.slow
def test_a_busy_store_is_waited_for(home):
    dataset = eb.create_dataset("d", numbers(5))
    with closing(sqlite3.connect(home / "store.db", check_same_thread=False)) as other:

        def task(input):
            if input == 1:
                other.execute("BEGIN IMMEDIATE")
                threading.Timer(1.2, other.rollback).start()
            return 2 * input

        assert outputs(run(dataset, task, [correct])) == [0, 2, 4, 6, 8]


def test_a_slow_store_neither_blocks_tasks_nor_counts_as_their_latency(monkeypatch):
    store, ended, during = store_of(eb.Client()), [], []
    write = store.write

    def slow_write(batch):
        if not during:
            before = len(ended)
            during.append(wait_until(lambda: len(ended) == 50) and 50 - before)
        write(batch)

    async def task(input):
        await asyncio.sleep(0.01)
        ended.append(input)

    monkeypatch.setattr(store, "write", slow_write)
    assert len(run(numbers(50), task, concurrency=5).runs) == 50
    assert during[0] > 0


def test_a_lost_file_stops_new_tasks(home):
    calls = []

    def task(input):
        calls.append(input)
        if input == 3:
            (home / "store.db").unlink()
        time.sleep(0.02)

    with pytest.raises(eb.StoreError, match=r"is gone.*was stopped"):
        run(numbers(500), task)
    assert len(calls) < 100 and not (home / "store.db").exists()


def test_a_full_disk_stops_new_tasks_and_what_was_stored_resumes(script):
    printed = script(
        """
        import resource, time

        def task(input):
            time.sleep(0.01)
            return "x" * 50_000

        dataset = eb.create_dataset("d", [{"input": n} for n in range(100)])
        room = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, room[1]))
        try:
            eb.run_experiment(dataset, task)
        except eb.StoreError as error:
            resource.setrlimit(resource.RLIMIT_FSIZE, room)
            stopped = eb.get_experiment("task")
            print(f"confirmed {len(stopped.runs)} of" in str(error), 0 < len(stopped.runs) < 30)
        print(stopped.status, len(eb.resume_experiment(stopped, task).runs))
        """
    )
    assert printed == "True True\nINTERRUPTED 100"
