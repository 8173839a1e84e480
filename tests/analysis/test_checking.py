import json
import pickle
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from opentelemetry import trace
from scoring import CRASH, replayed, score
from support import numbers, run

import evalbook as eb

PRICES = {"dear": (2000, 0), "cheap": (1000, 0)}


def reasons(experiment, **options):
    with pytest.raises(eb.CheckFailed) as failure:
        eb.check(experiment, **options)
    return failure.value.reasons


def calling(model, **options):
    def task(input):
        attributes = {"gen_ai.request.model": model, "gen_ai.usage.input_tokens": 10}
        with trace.get_tracer("test").start_as_current_span("chat", attributes=attributes):
            return 1

    return run(numbers(8), task, [score], prices=PRICES, **options)


def test_every_reason_is_given_at_once():
    old, new = replayed([1] * 10), replayed([0] * 8 + [CRASH, "unreadable"])
    with pytest.raises(AssertionError) as failure:
        eb.check(new, minimum={"score": 0.9}, maximum={"task_latency": 0}, baseline=old)
    errors, low, slow, worse = pickle.loads(pickle.dumps(failure.value)).reasons
    assert errors.startswith("Failed tasks: 1. Failed evaluations: 1.")
    assert low.startswith("'score' is 0, below its minimum of 0.9 (8 of 10 runs scored")
    assert "above its maximum" in slow
    assert "worse than the baseline" in worse
    assert "Worst regressions" in str(failure.value)


def test_a_mean_at_its_limit_passes_despite_rounding():
    assert eb.check(replayed([0.1, 0.7]), minimum={"score": 0.4}, maximum={"score": 0.4}) is None


@pytest.mark.parametrize("outputs", [[CRASH], [None], ["unreadable"], ["a label"]])
def test_nothing_never_passes(outputs):
    assert reasons(replayed(outputs), max_errors=9) == ["The experiment has no scores."]


def test_an_unfinished_side_never_passes():
    whole, cut = calling("dear"), calling("dear", max_cost=0.03)
    assert "unfinished: stopped, with 2 of 8 runs" in reasons(cut)[0]
    assert "baseline 'task' is unfinished" in reasons(whole, baseline=cut)[0]
    assert eb.compare(whole, cut).verdict == "incomplete"


def test_a_baseline_without_scores_never_passes():
    assert "no scores to compare" in reasons(replayed([1]), baseline=replayed([1], []))[0]


def test_cost_is_limited_and_compared_only_when_it_is_known():
    cheap, dear = calling("cheap"), calling("dear")
    assert eb.check(cheap, maximum={"task_cost": 0.015}) is None
    assert "is 0.02, above" in reasons(dear, maximum={"task_cost": 0.015})[0]
    assert "price is unknown" in reasons(calling("unlisted"), maximum={"task_cost": 1})[0]
    assert "no model call" in reasons(replayed([1]), maximum={"task_cost": 1})[0]
    comparison = eb.compare(cheap, dear)
    assert (comparison.verdict, comparison.candidate.cost_per_run) == ("inconclusive", 0.02)
    assert "$0.02" in str(comparison)
    assert eb.compare(cheap, dear, metrics=["task_cost"]).verdict == "worse"
    assert eb.compare(cheap, calling("unlisted"), metrics=["task_cost"]).verdict == "incomplete"
    assert "more than its margin" in reasons(dear, baseline=cheap, margin={"task_cost": 0.005})[0]


@pytest.mark.slow
def test_a_margin_forgives_a_small_sure_loss_and_refuses_a_possible_large_one():
    old, new = replayed([1] * 400), replayed([0] * 8 + [1] * 392)
    assert "worse" in reasons(new, baseline=old)[0]
    assert eb.check(new, baseline=old, margin={"score": 0.05}).verdict == "worse"
    few = replayed([1] * 10)
    assert eb.check(few, baseline=old, strict=False).verdict == "inconclusive"
    assert "may have lost up to 0.278" in reasons(few, baseline=old, margin={"score": 0.05})[0]
    old, new = replayed([0.5, 0.6]), replayed([0.5, 0.6])
    assert "too few examples" in reasons(new, baseline=old, margin={"score": 0.1})[0]


def test_a_margin_that_could_never_fail_is_refused():
    old, new = replayed([True] * 9), replayed([False] * 9)
    with pytest.raises(eb.UsageError, match="from 0 to 1, so a margin of 5 could never fail"):
        eb.check(new, baseline=old, margin={"score": 5})
    assert eb.check(replayed([0] * 9), baseline=replayed([1] * 9), margin={"score": 5})


def test_a_summary_evaluators_score_can_be_limited():
    experiment = replayed([1, 2], [], summary_evaluators={"sum": lambda outputs: sum(outputs)})
    assert eb.check(experiment, minimum={"sum": 3}) is None
    assert "'sum' is 3, below" in reasons(experiment, minimum={"sum": 4})[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minimum": {"scores": 1}}, "Did you mean 'score'"),
        ({"minimum": 0.8}, "each metric a finite number"),
        ({"maximum": {"score": float("nan")}}, "finite number"),
        ({"margin": {"score": 0.1}}, "Pass a baseline"),
        ({"by": "topic"}, "Pass a baseline"),
        ({"margin": {"score": -1}}, "cannot be negative"),
        ({"max_errors": -1}, "from 0 up"),
    ],
)
def test_a_wrong_check_is_refused(options, message):
    with pytest.raises(eb.UsageError, match=message):
        eb.check(replayed([1]), **options)


@pytest.mark.slow
def test_an_exported_file_is_a_baseline_on_a_machine_with_no_history(cli, home, monkeypatch):
    replayed([1] * 8, name="main")
    cli("experiments", "export", "main", "main.db")
    (home / "ci").mkdir()
    (home / "main.db").rename(home / "ci" / "main.db")
    monkeypatch.chdir(home / "ci")
    monkeypatch.delenv("EVALBOOK_URL")
    same, worse = replayed([1] * 8), replayed([0] * 8)
    assert cli("check", same.id, "--baseline", "main.db").stdout.startswith("Check passed")
    shown = cli("check", worse.id, "--baseline", "main.db", "--markdown", code=1).stdout
    assert "- Failed: 'score' is worse" in shown
    assert eb.compare(home / "ci" / "main.db", worse).regressions("score")[0].baseline_output == 1


def test_the_command_tells_a_broken_run_from_a_low_score_and_from_a_wrong_call(cli):
    def outcomes(experiment):
        arguments = ("--min", "score=0.9", "--json", "--junit", "reports/junit.xml")
        assert not json.loads(cli("check", experiment.id, *arguments, code=1).stdout)["passed"]
        suite = ElementTree.parse("reports/junit.xml").find("testsuite")
        assert len(suite.findall("*/error")) == int(suite.get("errors"))
        return suite.get("name"), suite.get("failures"), suite.get("errors")

    assert outcomes(replayed([0], name="<low>\x07")) == ("<low>\\x07", "1", "0")
    assert outcomes(replayed([CRASH], name="broken")) == ("broken", "0", "3")
    for limit in ("scor=0.9", "score", "score=high"):
        cli("check", "broken", "--min", limit, code=2)


@pytest.mark.slow
def test_the_pytest_plugin_names_runs_explains_failures_and_summarises(home):
    (home / "test_bot.py").write_text(
        "import sys\n"
        "import evalbook as eb\n"
        "def test_nothing_heavy_is_loaded():\n"
        "    assert not {'numpy', 'sqlalchemy', 'evalbook.api'} & set(sys.modules)\n"
        "def test_length(run_experiment):\n"
        "    eb.check(run_experiment([{'input': 'ab'}], str.upper, [len]), minimum={'len': 3})\n"
    )
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "evalbook"]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in printed
    assert "'len' is 2, below its minimum of 3" in printed
    assert "deciding.py" not in printed
    assert printed.count("test_length: completed, 1 run") == 1
    assert eb.get_experiment("test_length").status == "COMPLETED"


def test_fewer_than_half_of_the_smaller_side_paired_never_passes():
    def changing(count, size=40):
        rows = [{"id": n, "input": 1, "expected": n < count} for n in range(size)]
        return run(rows, abs, [score])

    old = changing(0)
    (reason,) = reasons(changing(39), baseline=old, strict=False)
    assert reason.startswith("Only 1 of the smaller side's 40 examples")
    assert "Only 19 of" in reasons(changing(21), baseline=old, strict=False)[0]
    assert eb.check(changing(20), baseline=old, strict=False).paired == 20
    assert eb.check(changing(0, size=3), baseline=old, strict=False).paired == 3
    assert eb.check(old, baseline=changing(0, size=3)).paired == 3


def test_an_early_stop_passes_on_few_of_its_examples():
    old = replayed([0] * 200)
    comparison = eb.check(replayed([1] * 200, baseline=old, stop_early=True), baseline=old)
    assert comparison.stopped_early and comparison.paired < 100
