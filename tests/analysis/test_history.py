"""A dataset's history: each experiment of one name against one baseline."""

import json
import subprocess

import pytest
from support import correct, numbers, run

import evalbook as eb


def wrong_below(dataset, count, name="bot", evaluators=(correct,), **options):
    def task(input):
        return -1 if input < count else 2 * input

    return run(dataset, task, evaluators, experiment_name=name, **options)


@pytest.fixture
def dataset():
    return eb.create_dataset("numbers", numbers(100))


@pytest.mark.slow
def test_a_slide_that_passes_each_check_is_found(dataset, cli):
    series = [wrong_below(dataset, count) for count in (0, 0, 0, 0, 4, 8, 12, 16, 20)]
    assert eb.compare(*series[-2:]).verdict == "inconclusive"
    found = eb.history(dataset)
    assert [each.verdict for each in found.points] == [None, *["inconclusive"] * 5, *["worse"] * 3]
    assert (found.worse_since.id, found.metric) == (series[6].id, "correct")
    assert found.may_have_begun.id in [each.id for each in series[1:5]]
    assert found.failing_since == [str(n) for n in range(12)]
    assert found.points[-1].metrics["correct"].difference == pytest.approx(-0.2)
    assert f"Worse since {series[6].id}" in cli("history", "numbers", code=1).stdout

    wrong_below(dataset, 0)
    again = json.loads(cli("history", "numbers", "--json").stdout)
    assert again["worse_since"] is None
    assert [each["verdict"] for each in again["points"][:-1]] == [e.verdict for e in found.points]


def test_a_sudden_fall_is_placed_at_its_experiment(dataset):
    series = [wrong_below(dataset, count) for count in (2, 0, 3, 1, 50, 50)]
    found = eb.history(dataset)
    assert found.may_have_begun.id == found.worse_since.id == series[4].id


def test_hard_examples_samples_and_other_names_are_no_fall(dataset):
    wrong_below(dataset, 0)
    wrong_below(dataset, 90, name="another model")
    wrong_below(dataset.sample(10), 0)
    harder = dataset.add_examples([{"id": -n, "input": -n, "expected": 0} for n in range(1, 80)])
    assert wrong_below(harder, 0).summary().metrics["correct"].mean < 0.6
    found = eb.history("numbers")
    moves = [
        (each.metrics["correct"].n, each.metrics["correct"].difference) for each in found.points
    ]
    assert moves == [(100, 0), (10, 0), (100, 0)]
    with pytest.raises(eb.NotFoundError, match="Did you mean 'bot'"):
        eb.history(dataset, name="bots")


def test_a_sample_ends_a_fall_only_if_it_can_show_that(dataset):
    _, fall = (wrong_below(dataset, count) for count in (0, 40))
    wrong_below(dataset.sample(3), 40)
    found = eb.history(dataset)
    assert (found.points[-1].verdict, found.worse_since.id) == ("inconclusive", fall.id)
    assert "to 0.600, on 100 examples" in repr(found) and f"{fall.id} --explain" in repr(found)
    wrong_below(dataset, 40)
    assert eb.history(dataset).worse_since.id == fall.id
    wrong_below(dataset.sample(50), 0)
    assert eb.history(dataset).worse_since is None


def test_a_changed_evaluator_is_marked_and_is_no_fall(dataset):
    first = wrong_below(dataset, 0)
    wrong_below(dataset, 0, evaluators={"correct": lambda output: output > 100})
    found = eb.history(dataset)
    assert (found.points[1].changed_evaluators, found.points[1].verdict) == (
        ["correct"],
        "incomplete",
    )
    assert found.worse_since is None and f"evalbook evaluate {first.id}" in repr(found)


def test_the_baseline_is_production_or_what_is_named(dataset):
    series = [wrong_below(dataset, count) for count in (60, 0, 30)]
    assert eb.history(dataset).points[-1].verdict == "better"
    eb.tag_experiment(series[1], "production")
    found = eb.history(dataset)
    assert [each.verdict for each in found.points] == ["worse", None, "worse"]
    assert found.worse_since.id == found.may_have_begun.id == series[2].id
    series[0].export("first.db")
    assert eb.history(dataset, baseline="first.db").worse_since is None


def test_crashes_and_minimised_metrics_are_falls(dataset):
    errors = eb.as_evaluator(lambda output: abs(output) % 7, name="errors", direction="minimize")
    for task in (lambda input: 7, lambda input: input):
        run(dataset, task, [errors], experiment_name="counting")
    assert eb.history(dataset).metric == "errors"
    for task in (lambda input: 2 * input, lambda input: 2 * input / (input > 30)):
        run(dataset, task, [correct], experiment_name="crashing")
    assert eb.history(dataset).worse_since


def test_it_follows_a_branch_and_names_commits(dataset, cli):
    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    git("init", "-qb", "main")
    commits = []
    for count in (0, 40):
        git("commit", "-qm", "A change", "--allow-empty")
        commits.append(git("rev-parse", "HEAD"))
        wrong_below(dataset, count)
    git("switch", "-qc", "mend")
    wrong_below(dataset, 0)
    assert [each.commit for each in eb.history(dataset, branch="main").points] == commits
    assert f"since {commits[1][:7]}" in cli("history", "numbers", "--branch", "main", code=1).stdout
    cli("history", "numbers")
    assert "Did you mean 'main'" in cli("history", "numbers", "--branch", "man", code=2).stderr


def test_a_seeded_sample_is_a_fair_check(cli, home):
    (home / "words.csv").write_text("input,expected\n" + "".join(f"w{n},w{n}\n" for n in range(50)))
    command = "run", "bot.py:same", "--dataset", "words.csv", "-e", "bot.py:ok"
    (home / "bot.py").write_text("same = lambda input: input\nok = lambda output: True\n")
    cli(*command, "--name", "main")
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        cli(*command, "--name", name, "--sample", 10, "--seed", seed)
    a, b, c = ([e.output for e in eb.get_experiment(name).runs.values()] for name in "abc")
    assert a == b != c and len(a) == 10
    cli("check", "a", "--baseline", "main")
    assert "only with --sample" in cli(*command, "--seed", 1, code=2).stderr
