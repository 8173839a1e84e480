import asyncio
import json
import random

import pytest
from scoring import CRASH, fields, replayed, score
from support import numbers, run

import evalbook as eb
from evalbook.analysis.stopping import EarlyStopper
from evalbook.engine.jobs import shuffled

SEED = 7


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr("evalbook.engine.early_stopping.new_seed", lambda: SEED)


def raced(old, new, evaluators=(score,), **options):
    baseline = replayed(old, evaluators)
    candidate = replayed(new, evaluators, baseline=baseline, stop_early=True, **options)
    return baseline, candidate, eb.compare(baseline, candidate)


def test_a_baseline_alone_prints_the_comparison_with_the_earlier_namesake(capsys):
    replayed([1] * 8, name="main")
    assert replayed([0] * 8, name="main", baseline="main").status == "COMPLETED"
    assert "Worse: main" in capsys.readouterr().err


@pytest.mark.slow
def test_a_clear_gain_stops_and_is_finished_for_that_comparison_alone():
    old, new, comparison = raced([0, 1] * 100, [1] * 200)
    ran = {int(each.dataset_example_id) for each in new.runs.values()}
    assert (new.status, comparison.verdict, comparison.unpaired) == ("STOPPED", "better", 0)
    assert ran == set(shuffled(200, SEED)[: comparison.paired])
    low, high = comparison.metrics["score"].interval
    assert len(ran) < 50
    assert 0 < low < 0.5 < high
    assert "confidence sequence" in str(comparison)
    assert eb.check(new, baseline=old).verdict == "better"
    with pytest.raises(eb.CheckFailed, match="biased mean"):
        eb.check(new, baseline=old, minimum={"score": 0.1})
    with pytest.raises(eb.CheckFailed, match="unfinished"):
        eb.check(new)
    assert eb.compare(replayed([0] * 200), new).verdict == "incomplete"
    assert eb.compare(old, new, metrics=["task_latency"]).verdict == "incomplete"

    whole = eb.resume_experiment(new, lambda x: 1, [score], allow_changed=True, progress=False)
    assert eb.compare(old, whole).metrics["score"].method == "exact McNemar"


def test_equal_systems_run_to_the_end():
    _, new, comparison = raced([0, 1] * 50, [1, 0] * 50)
    assert (new.status, comparison.verdict) == ("COMPLETED", "inconclusive")


@pytest.mark.slow
def test_a_gain_in_accuracy_does_not_stop_a_loss_in_safety_as_better():
    old = [{"accuracy": n % 4 > 1, "safety": True} for n in range(400)]
    new = [{"accuracy": n % 4 > 0, "safety": n % 25 > 1} for n in range(400)]
    _, candidate, comparison = raced(old, new, fields("accuracy", "safety"))
    assert (candidate.status, comparison.verdict) == ("STOPPED", "worse")


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ([CRASH] * 4 + [1] * 6, [1] * 9 + [0], "worse"),
        ([0] * 10, [1] * 7 + [CRASH] * 3, "worse"),
        ([0] * 4 + [1] * 6, [1] * 2 + [None] * 2 + [1] * 2 + [None] * 4, "incomplete"),
    ],
    ids=["a baseline's outage", "new crashes", "skipped examples"],
)
def test_failures_and_skips_do_not_stop_a_run_as_better(old, new, verdict):
    assert raced(old * 20, new * 20)[2].verdict == verdict


def test_declared_bounds_and_direction_serve_with_repetitions():
    minimised = [eb.as_evaluator(score, direction="minimize", bounds=(1, 5))]
    _, new, comparison = raced([(2, 1)] * 100, [(4, 5, 3)] * 100, minimised)
    assert (comparison.verdict, len(new.runs)) == ("worse", 3 * comparison.paired)
    assert comparison.paired < 30


def test_a_score_outside_the_assumed_bounds_ends_the_betting(log):
    _, new, _ = raced([0] * 40, [5] * 40, logger=log)
    assert new.status == "COMPLETED"
    assert sum("will not stop early" in each for each in log.warnings) == 1


@pytest.mark.slow
def test_a_straggler_does_not_hold_up_the_stop(monkeypatch):
    old = run(numbers(500), lambda n: 0, [score])
    slow, decided, judge = shuffled(500, SEED)[0], asyncio.Event(), EarlyStopper.is_decided

    def noting(*arguments):
        if settled := judge(*arguments):
            decided.set()
        return settled

    async def task(input):
        if input == slow:
            await decided.wait()
        return int(input != slow)

    monkeypatch.setattr(EarlyStopper, "is_decided", noting)
    new = run(numbers(500), task, [score], baseline=old, stop_early=True, concurrency=4, timeout=20)
    assert len(new.runs) < 40
    assert eb.compare(old, new).verdict == "better"


def test_wins_that_finish_first_do_not_decide():
    wins = [n % 2 for n in range(120)]
    random.Random(0).shuffle(wins)
    old = run(numbers(120), lambda n: 1 - wins[n], [score])

    async def task(input):
        await asyncio.sleep(0 if wins[input] else 0.1)
        return wins[input]

    new = run(numbers(120), task, [score], baseline=old, stop_early=True, concurrency=70)
    assert new.status == "COMPLETED"


def test_what_cannot_be_bet_on_is_refused_before_any_run():
    graded, plain = replayed([0.5, 1]), replayed([0, 1])
    for options, message in (
        ({}, "Pass a baseline"),
        ({"baseline": graded}, r"bounds=\(low, high\)"),
        ({"baseline": plain, "evaluators": []}, "baseline's evaluator 'score'"),
        ({"baseline": replayed([0], [])}, "baseline with scores"),
        ({"baseline": run([{"input": "x"}], len, [score])}, "nothing to compare"),
    ):
        with pytest.raises(eb.UsageError, match=message):
            replayed([1, 1], name="refused", stop_early=True, **options)
    assert "refused" not in [each.name for each in eb.list_experiments()]


def test_the_command_stops_early_and_exits_with_0(cli, home):
    (home / "bots.py").write_text(
        "def old(x): return 0\ndef new(x): return 1\ndef good(x): return x"
    )
    eb.create_dataset("numbers", numbers(100))
    arguments = ("--dataset", "numbers", "-e", "bots.py:good")
    cli("run", "bots.py:old", *arguments)
    printed = cli("run", "bots.py:new", *arguments, "--baseline", "old", "--stop-early", "--json")
    shown = json.loads(printed.stdout)
    assert (shown["status"], shown["comparison"]["verdict"]) == ("STOPPED", "better")
