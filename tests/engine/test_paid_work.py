"""What was paid for survives a store that fails and an evaluator that kills the process."""

import functools
import sqlite3
import sys
import time
import tracemalloc
from types import SimpleNamespace

import pytest
from support import correct, double, numbers, only_run, outputs, run

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.engine.writer import keep_unsaved
from evalbook.rows.results import Batch


@pytest.mark.parametrize("ending", ["os._exit(9)", "ctypes.string_at(0)"])
def test_a_slow_tasks_output_is_stored_before_it_is_scored(start, ending):
    code = f"""
        import ctypes, os, time

        def task(input):
            time.sleep(0.02)
            return input

        eb.run_experiment([{{"input": n}} for n in range(9)], task, [lambda o: o < 4 or {ending}])
    """
    assert start(code).wait() != 0
    assert outputs(eb.get_experiment("task")) == [0, 1, 2, 3, 4]


def test_a_run_that_lends_its_room_is_still_stored_before_it_is_scored(start):
    code = """
        import asyncio, os

        async def task(input):
            await asyncio.sleep(0.02)
            return input

        async def fatal(output):
            return output != 300 or os._exit(9)

        eb.run_experiment([{"input": n} for n in range(400)], task, [fatal], concurrency=20)
    """
    assert start(code).wait() == 9
    assert 300 in outputs(eb.get_experiment("task"))


def execute(sql):
    with sqlite3.connect("store.db", timeout=30) as connection:
        connection.execute(sql)
    connection.close()


def stopped_by_the_store(calls):
    def task(input):
        calls.append(input)
        if calls == [0, 1, 2, 3]:
            execute(
                "create trigger full before insert on runs when new.ordinal > 2 "
                "begin select raise(abort, 'no room'); end"
            )
        time.sleep(0.02)
        return {"text": f"第{input}\n", "call": len(calls)}

    with pytest.raises(eb.StoreError, match="other results are kept in"):
        run(numbers(9), task, [len])
    execute("drop trigger full")
    return eb.get_experiment("task"), task


def test_results_that_the_store_refused_are_picked_up_by_the_resume(home):
    calls = []
    experiment, task = stopped_by_the_store(calls)
    assert (len(calls), len(experiment.runs)) == (4, 3)
    (kept,) = (home / "state/evalbook").iterdir()
    kept.write_bytes(kept.read_bytes() + b'\n{"experiment_id": "cut sh')

    eb.resume_experiment(experiment, task, [len], progress=False)
    assert calls == list(range(9))
    assert [each["text"] for each in outputs(experiment)] == [f"第{n}\n" for n in range(9)]
    assert experiment.summary().metrics["len"].scored == 9
    assert not kept.exists()


def test_kept_results_do_not_replace_what_another_machine_has_run_since(monkeypatch, home):
    experiment, task = stopped_by_the_store([])
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("XDG_STATE_HOME", str(home / "another"))
        eb.resume_experiment(experiment, task, [len], progress=False)
    finished = list(experiment.runs.values())
    # Also a kept score of a run that was stored, which that machine has scored since.
    (row,) = store_of(eb.Client()).evaluations(experiment.id, [0])
    keep_unsaved(Batch(experiment.id, evaluations=[row._replace(score=99.0)]))
    eb.resume_experiment(experiment, task, [len], progress=False)
    assert list(experiment.runs.values()) == finished


def flexible(input, **settings):
    raise RuntimeError("down")


class Agent:
    def __init__(self, **settings):
        vars(self).update(settings)

    def __call__(self, input):
        self.last = input
        raise RuntimeError("down")


def with_tools(*tools):
    return lambda input: tools[9]


@pytest.mark.parametrize(
    ("plain", "extended", "name"),
    [
        (functools.partial(flexible), functools.partial(flexible, model="big"), "model"),
        (functools.partial(flexible), functools.partial(flexible, stop=None), "stop"),
        (functools.partial(flexible), functools.partial(flexible, llm=sys.stdout), "llm"),
        (Agent(), Agent(temperature=0.7), "self.temperature"),
        (Agent(to=SimpleNamespace()), Agent(to=SimpleNamespace(k=5)), "self.to.k"),
        (with_tools(double), with_tools(double, correct), r"tools\[1\]"),
    ],
)
def test_a_resume_notices_a_setting_that_came_or_went(plain, extended, name):
    for before, after in ((plain, extended), (extended, plain)):
        vars(before).pop("last", None)
        experiment = run(numbers(2), before)
        with pytest.raises(eb.UsageError, match=name):
            eb.resume_experiment(experiment, after, progress=False)


def test_what_appears_while_a_task_runs_is_no_setting():
    used = Agent()
    experiment = run(numbers(2), used)
    for agent in (used, Agent()):
        assert eb.resume_experiment(experiment, agent, progress=False).status == "COMPLETED"


def peak_megabytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_long_outputs_are_read_a_few_at_a_time(cli):
    def long(letter):
        return run(numbers(120), lambda input: letter * 1_000_000, {"a": lambda o: o[0] == "a"})

    old, new = long("a"), long("b")
    for work in (
        lambda: eb.evaluate_experiment(old, [len], progress=False),
        lambda: cli("compare", old.id, new.id, "--metric", "a", "--html", "report.html"),
        lambda: cli("experiments", "show", new.id, "--html", "report.html"),
    ):
        assert peak_megabytes(work) < 70


def test_ctrl_c_is_heard_where_a_signal_does_not_end_a_wait(start):
    code = """
        import _thread, asyncio

        async def task(input):
            if input == 1:
                _thread.interrupt_main()  # As on Windows, this wakes no lock.
            await asyncio.sleep(0.1)

        eb.run_experiment([{"input": n} for n in range(100)], task, progress=False)
    """
    assert start(code).wait() == 130
    assert len(eb.get_experiment("task").runs) < 50


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_an_annotation_may_name_what_only_a_type_checker_imports(script):
    code = """
        from typing import TYPE_CHECKING

        if TYPE_CHECKING:
            from nowhere import Question

        def task(input: Question) -> Question:
            return input

        def same(output: Question, input: Question) -> bool:
            return output == input

        for executor in (None, "processes"):
            done = eb.run_experiment([{"input": 1}], task, [same], executor=executor)
            print(done.summary().metrics["same"].mean)
    """
    assert script(code).split() == ["1.0", "1.0"]


def test_the_log_shows_escape_codes_as_text(log):
    def task(input):
        raise ValueError("the model said \x1b[2J and 答え")

    stored = only_run(run(numbers(1), task, logger=log)).error
    assert "\x1b[2J" in stored
    assert log.errors[0].endswith("\nValueError: the model said \\x1b[2J and 答え")
