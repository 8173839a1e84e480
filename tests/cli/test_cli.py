import json
import sys

import pytest

import evalbook as eb

BOT = """
import os
import evalbook as eb
from helpers import shout

def answer(input):
    print("thinking")
    if input == "c" and os.path.exists("down"):
        raise ConnectionError("down")
    return shout(input)

def correct(output, expected):
    return output == expected

def length(output):
    return len(output)

def finished(outputs):
    return sum(each is not None for each in outputs)

BOTH = [correct, length]
CHECKS = {"right": correct, "size": length}
"""


@pytest.fixture(autouse=True)
def project(home, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (home / "bot.py").write_text(BOT)
    (home / "helpers.py").write_text("def shout(text):\n    return text.upper()\n")
    (home / "words.csv").write_text("input,expected\na,A\n[red]b,[RED]B\nc,wrong\n")
    yield
    for name in ("bot", "helpers"):
        sys.modules.pop(name, None)


RUN = ("run", "bot.py:answer", "--dataset", "words.csv", "-e", "bot.py:correct")


def test_run_prints_only_its_result_on_stdout(cli):
    result = cli(*RUN, "--name", "first", "--metadata", '{"t": 0}', "--repetitions", 2, "--json")
    report = json.loads(result.stdout)
    assert (report["name"], report["metadata"], report["status"]) == (
        "first",
        {"t": 0},
        "COMPLETED",
    )
    assert report["summary"]["metrics"]["correct"]["mean"] == pytest.approx(2 / 3)
    assert result.stderr.count("thinking") == 6


def test_a_failed_run_exits_1_and_resume_needs_only_the_name(cli, home):
    (home / "down").touch()
    assert "ConnectionError: down" in cli(*RUN, "-e", "bot.py:CHECKS", code=1).stderr
    (home / "down").unlink()
    assert cli("resume", "answer").stderr.count("thinking") == 1
    metrics = eb.get_experiment("answer").summary().metrics
    assert {name: each.scored for name, each in metrics.items()} == {
        "correct": 3,
        "right": 3,
        "size": 3,
    }


@pytest.mark.slow
def test_resume_finds_summary_ready_made_and_rescored_evaluators(cli, home):
    (home / "down").touch()
    scorers = ("-e", "bot.py:BOTH", "-e", "evalbook.evaluators:exact_match")
    cli(*RUN[:4], *scorers, "--summary-evaluator", "bot.py:finished", code=1)
    cli("evaluate", "answer", "-e", "bot.py:length", code=1)
    (home / "down").unlink()
    summary = json.loads(cli("resume", "answer", "--json").stdout)["summary"]
    assert [each["scored"] for each in summary["metrics"].values()] == [3, 3, 3]
    assert summary["totals"]["finished"]["score"] == 3


def test_evaluate_scores_without_the_task(cli):
    cli(*RUN)
    result = cli("evaluate", "answer", "-e", "bot.py:length")
    assert "length" in result.stdout and "thinking" not in result.output


def test_a_dry_run_stores_nothing(cli):
    assert "All 3 runs would take" in cli(*RUN, "--dry-run").stdout
    assert json.loads(cli(*RUN, "--dry-run", 2, "--json").stdout)["summary"]["runs"] == 2
    assert json.loads(cli("experiments", "list", "--json").stdout) == []


def test_experiments_are_listed_shown_traced_and_deleted(cli):
    cli(*RUN)
    (listed,) = json.loads(cli("experiments", "list", "--json").stdout)
    assert listed["id"] in cli("experiments", "list").stdout
    assert "[RED]B" in cli("experiments", "show", "answer").stdout
    shown = json.loads(cli("experiments", "show", listed["id"], "--offset", 2, "--json").stdout)
    (last,) = shown["runs"]
    assert last["evaluations"]["correct"]["result"]["score"] == 0
    assert "└── Evaluation: correct" in cli("trace", last["id"]).stdout
    assert len(json.loads(cli("trace", last["trace_id"], "--json").stdout)) == 3

    cli("experiments", "delete", "answer", input="n\n", code=1)
    assert "--yes" in cli("experiments", "delete", "answer", code=2).stderr
    assert len(eb.list_experiments()) == 1
    cli("experiments", "delete", "answer", "--yes")
    assert eb.list_experiments() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "bot.py", "--dataset", "words.csv"), "FILE.py:NAME"),
        (("run", "nobot.py:answer", "--dataset", "words.csv"), "no file nobot.py"),
        (("run", "bot.py:anser", "--dataset", "words.csv"), "Did you mean 'answer'"),
        (("run", "broken.py:f", "--dataset", "words.csv"), "line 2: NameError"),
        (("run", "bot.py:answer", "--dataset", "none.csv"), "none.csv"),
        (("run", "bot.py:answer", "--dataset", "none"), "no dataset 'none'"),
        ((*RUN, "--concurrency", 0), "concurrency"),
        ((*RUN, "--prices", "{"), "not JSON"),
        (("experiments", "show", "none"), "no experiment 'none'"),
        (("experiments", "list", "--client", "words.csv"), "not an evalbook store"),
        (("trace", "none"), "no trace or run"),
    ],
)
def test_a_mistake_gets_one_message_and_exits_2(cli, home, arguments, message):
    (home / "broken.py").write_text("x = 1\ny = z\n")
    result = cli(*arguments, code=2)
    assert (result.stdout, message in result.stderr) == ("", True)


def test_help_lists_the_commands(cli):
    assert "experiments" in cli("-h").stdout
