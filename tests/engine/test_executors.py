"""Processes and Dask change where calls run, and nothing else."""

import asyncio
import collections
import contextlib
import functools
import importlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import uvloop
from clusters import local_cluster
from distributed import Client
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import completion, numbers, only_run, outputs, run, wait_until

import evalbook as eb


@pytest.fixture(params=["processes", "dask"])
def far(request):
    executor = request.getfixturevalue("cluster") if request.param == "dask" else "processes"
    return {"executor": executor, "concurrency": 8}


def test_lambdas_and_async_code_run_elsewhere_and_are_stored_here(far):
    here = os.getpid()

    async def away(output):
        return os.getpid() != here

    evaluators = {"same": lambda output, input: output[0] == input, "away": away}
    experiment = run(numbers(300), lambda n: print(end="") or [n, os.getpid()], evaluators, **far)
    assert [n for n, _ in outputs(experiment)] == list(range(300))
    assert here not in {pid for _, pid in outputs(experiment)}
    assert [(each.mean, each.scored) for each in experiment.summary().metrics.values()] == [
        (1, 300)
    ] * 2


def test_timeouts_retries_429s_and_resume_work_as_they_do_locally(far, home, model):
    model.respond = lambda body: (200 if model.requests[1:] else 429, {"retry-after-ms": 50}, {})
    url = model.url

    def task(input):
        with (home / str(input)).open("a") as calls:
            calls.write("x")
        if input == 0 and not (home / "mended").exists():
            time.sleep(10)
        if input == 1 and (home / "1").read_text() == "x":
            raise ConnectionError
        if input == 2:
            httpx.post(url, json={}).raise_for_status()

    experiment = run(numbers(4), task, timeout=1.5, retries=1, **far)
    assert [each.error for each in experiment.runs.values()] == [
        "TimeoutError: timed out after 1.5 s",
        *[None] * 3,
    ]
    (home / "mended").touch()
    assert eb.resume_experiment(experiment, task, **far).summary().failed == 0
    assert [len((home / str(n)).read_text()) for n in range(4)] == [3, 2, 2, 1]


def test_spans_and_cost_come_back_and_reach_the_users_provider(far, model):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer, url = provider.get_tracer("app"), f"{model.url}/v1"
    model.respond = lambda body: completion("ok", "m")

    def task(input):
        with tracer.start_as_current_span("step"):
            openai.OpenAI(base_url=url, api_key="k").chat.completions.create(model="m", messages=[])

    OpenAIInstrumentor().instrument()
    try:
        experiment = run(numbers(1), task, prices={"m": (1e6, 0)}, tracer_provider=provider, **far)
    finally:
        OpenAIInstrumentor().uninstrument()
    stored = only_run(experiment)
    names = ["Run", "Task: task", "step", "ChatCompletion"]
    assert ([span.name for span in eb.get_trace(stored.trace_id)], stored.usage.cost) == (names, 10)
    sent = {span.name: span for span in exporter.get_finished_spans()}
    assert [sent[name].parent.span_id for name in names[1:]] == [
        sent[name].context.span_id for name in names[:-1]
    ]
    assert trace.format_trace_id(sent["step"].context.trace_id) == stored.trace_id


def test_a_dying_worker_loses_no_run_and_a_killer_fails_alone(far, home):
    def task(input):
        if input == 30 or (input == 10 and not (home / "died").exists()):
            (home / "died").touch()
            time.sleep(0.5)  # Dask does not restart a worker that dies while it is still starting.
            os.kill(os.getpid(), signal.SIGKILL)
        return input

    experiment = run(numbers(40), task, **far)
    assert outputs(experiment) == [None if n == 30 else n for n in range(40)]
    assert "killed its worker" in eb.get_experiment_runs(experiment, status="FAILED")[0].error


@pytest.mark.slow
def test_a_death_is_survived_on_uvloop_too():
    dying = eb.async_run_experiment(
        numbers(2), lambda n: n or os._exit(1), executor="processes", progress=False
    )
    assert outputs(uvloop.run(asyncio.wait_for(dying, 60))) == [None, 1]


def test_code_that_cannot_be_sent_is_refused_before_the_start_by_name(far):
    guard = threading.Lock()

    def helper():
        return guard.locked()

    with pytest.raises(eb.UsageError, match=r"evaluator 'judge'.*'guard', of type lock"):
        run(numbers(1), abs, {"judge": lambda output: helper()}, **far)
    assert eb.list_experiments() == []


def test_a_scheduler_is_reached_by_address_with_code_that_its_workers_cannot_import(
    cluster, cli, monkeypatch, home
):
    monkeypatch.syspath_prepend(home)
    Path("only_here.py").write_text("FACTOR = 3\ndef task(input):\n    return input * FACTOR\n")
    eb.create_dataset("d", numbers(3))
    cli("run", "only_here.py:task", "--dataset", "d", "--executor", cluster.scheduler.address)
    assert outputs(eb.get_experiment("task")) == [0, 3, 6]


@pytest.fixture
def bot(far, home, monkeypatch):
    """Writes and imports a module that the workers can import too."""
    name = f"bot_{uuid.uuid4().hex}"
    monkeypatch.syspath_prepend(home)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    if isinstance(client := far["executor"], Client):
        client.run(exec, f"import sys; sys.path.append({str(home)!r})")

    def write(source):
        (home / f"{name}.py").write_text(source)
        sys.modules.pop(name, None)
        return importlib.import_module(name)

    return write


def test_workers_run_the_code_and_settings_that_this_process_has(far, bot):
    source = "FACTOR = 2\ndef task(input):\n    return input * FACTOR"
    assert outputs(run(numbers(3), bot(source).task, **far)) == [0, 2, 4]
    edited = bot(f"{source} + 1")
    assert outputs(run(numbers(3), edited.task, **far)) == [1, 3, 5]
    edited.FACTOR = 10
    assert outputs(run(numbers(3), edited.task, **far)) == [1, 11, 21]


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("class C: n = 0\nc = C()\nread = lambda: c.n", "c.n = 1"),
        ("tools = {}\nread = lambda: len(tools)", "tools['a'] = lambda: 0"),
        ("texts = [''] * 30_000\nread = lambda: len(texts) - 30_000", "texts.append('')"),
        ("import numpy\nw = numpy.zeros(2)\nread = lambda: w.sum()", "w[0] = 1"),
    ],
)
def test_workers_see_changes_inside_objects_and_data(far, bot, source, change):
    module = bot(f"{source}\ndef task(input):\n    return read()")
    exec(change, vars(module))
    assert outputs(run(numbers(1), module.task, **far)) == [1]


def test_state_is_no_reason_to_refuse_and_a_doubt_is_a_warning(far, bot, log):
    module = bot(
        "import threading\ncalls, guard, client = 0, threading.Lock(), None\n"
        "def task(input):\n    global calls\n    with guard:\n        calls += 1\n"
        "    return client is None"
    )
    module.task(0)
    options = far | {"concurrency": 1, "logger": log}
    assert (outputs(run(numbers(1), module.task, **options)), log.warnings) == ([True], [])
    module.client = threading.Lock()
    run(numbers(1), module.task, **options)
    assert "'client' is not the same" in log.warnings[0]


@pytest.mark.slow
def test_a_long_wait_for_workers_is_announced(log, monkeypatch):
    monkeypatch.setattr("evalbook.engine.workers.starting._QUIET_SECONDS", 0)
    assert outputs(run(numbers(1), abs, executor="processes", logger=log)) == [0]
    assert log.warnings == ["Waiting for a worker to start and load the code."]


def test_a_traceback_from_a_worker_shows_the_line(far):
    assert "1 / input" in only_run(run(numbers(1), lambda input: 1 / input, **far)).traceback


def test_a_setting_that_cannot_reach_the_workers_is_refused_by_name(far, bot):
    module = bot(
        "import threading\nFACTOR, guard = 2, threading.Lock()\n"
        "def task(input):\n    with guard:\n        return input * FACTOR"
    )
    Pair = collections.namedtuple("Pair", "first second")  # Library code that is sent by value.
    assert outputs(run(numbers(2), lambda n: Pair(module.task(n), 0).first, **far)) == [0, 2]
    module.FACTOR = 10
    with pytest.raises(eb.UsageError, match=r"'FACTOR' is not the same.*'guard', of type lock"):
        run(numbers(2), module.task, **far)


def test_a_cached_function_goes_along_and_keeps_its_cache_on_the_worker(far):
    @functools.cache
    def connection():
        return threading.Lock(), uuid.uuid4().hex

    connection()
    made = outputs(run(numbers(12), lambda input: [os.getpid(), connection()[1]], **far))
    assert len({tuple(each) for each in made}) == len({pid for pid, _ in made})


def test_an_evaluator_that_kills_its_worker_takes_no_other_with_it(far):
    evaluators = {"before": lambda output: 1, "killer": lambda output: os._exit(1)}
    scored = only_run(run(numbers(1), abs, evaluators, **far)).evaluations
    assert (scored["before"].error, "killed its worker" in scored["killer"].error) == (None, True)


@pytest.mark.slow
def test_a_timeout_ends_a_process_that_holds_the_gil_and_the_programs_it_started(home):
    def task(input):
        if input == 0:
            (home / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
            re.match(r"(a+)+$", "a" * 60 + "b")

    experiment = run(numbers(2), task, executor="processes", timeout=0.5)
    errors = [each.error for each in experiment.runs.values()]
    assert errors == ["TimeoutError: timed out after 0.5 s", None]
    with contextlib.suppress(psutil.NoSuchProcess):
        program = psutil.Process(int((home / "pid").read_text()))
        wait_until(lambda: program.status() == psutil.STATUS_ZOMBIE, seconds=10)


@pytest.mark.parametrize(
    "options",
    [
        {"executor": "threads"},
        {"executor": "processes=0"},
        {"executor": "processes", "use_batch_span_processor": False},
    ],
)
def test_a_wrong_executor_is_refused(options):
    with pytest.raises(eb.UsageError, match="executor"):
        run(numbers(1), abs, **options)


@pytest.mark.slow
def test_a_dask_worker_without_evalbook_is_named_as_the_cause():
    def uninstall():
        import sys

        for name in [name for name in sys.modules if name.startswith("evalbook")]:
            del sys.modules[name]
        sys.modules["evalbook"] = None

    with local_cluster(1) as client:
        client.run(uninstall)
        with pytest.raises(eb.UsageError, match="A Dask worker cannot import evalbook"):
            run(numbers(2), abs, executor=client)
        assert len(client.nthreads()) == 1


def test_streams_are_read_where_they_run(far):
    async def task(n):
        yield "a"
        yield "b"

    found = only_run(run(numbers(1), task, **far))
    assert found.output == "ab"
    assert found.start_time <= found.first_output_time <= found.end_time


def test_attachments_travel_to_workers_and_back(far):
    rows = ({"input": eb.Attachment(bytes([n]) * 1000)} for n in range(6))
    experiment = run(
        eb.create_dataset("files", rows),
        lambda input: eb.Attachment(input.path().read_bytes() * 2),
        {"doubled": lambda input, output: output.data == input.data * 2},
        **far,
    )
    assert experiment.summary().metrics["doubled"].mean == 1
    assert [each.data for each in outputs(experiment)] == [bytes([n]) * 2000 for n in range(6)]
