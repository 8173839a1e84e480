"""Scores and labels that a new scoring must not lose, or not without a word."""

import asyncio

import pytest
from servers import postgres, served  # noqa: F401
from support import correct, double, numbers, run

import evalbook as eb
from evalbook.api.client import store_of


def good(output):
    return 1


def broken(output):
    return outptu  # noqa: F821


def forgetful(output):
    pass


def scores(experiment, name="judge"):
    found = eb.get_experiment(experiment.id).runs.values()
    return [(r.evaluations[name].result or eb.EvaluationResult()).score for r in found]


def evaluate(experiment, evaluators, **options):
    return eb.evaluate_experiment(experiment, evaluators, progress=False, **options)


@pytest.mark.parametrize("edited", [broken, forgetful])
def test_an_evaluator_that_never_scores_replaces_nothing(edited, log):
    def total(runs):
        return len(runs)

    first = run(numbers(4), double, {"judge": good, "other": good}, summary_evaluators=[total])
    (before,) = store_of(eb.Client()).experiments()
    evaluate(first, {"judge": edited}, logger=log, concurrency=2)
    (after,) = store_of(eb.Client()).experiments()
    assert scores(first) == [1] * 4
    assert (after.evaluators, after.totals) == (before.evaluators, before.totals)
    assert "'judge' scored 0 of 4 runs, so its earlier scores stand" in log.errors[-1]

    evaluate(first, {"judge": edited, "other": lambda output: 0})
    assert (scores(first), scores(first, "other")) == ([1] * 4, [0] * 4)
    evaluate(first, {"judge": lambda output: 0.5})
    assert scores(first) == [0.5] * 4


@pytest.mark.slow
@pytest.mark.parametrize("where", ["store.db", "postgres", "server"])
def test_one_new_score_replaces_all_old_ones_and_no_error_is_lost(where, request, monkeypatch):
    calls = []

    async def partial(input):
        calls.append(input)
        await asyncio.sleep(0)
        return 0.5 / (input % 4 == 3)

    with served("team.db") as url:
        location = request.getfixturevalue(where) if where == "postgres" else where
        monkeypatch.setenv("EVALBOOK_URL", url if where == "server" else location)
        first = run(numbers(8), double, {"judge": good})
        metric = evaluate(first, {"judge": partial}, concurrency=3).summary().metrics["judge"]
    assert (metric.scored, metric.errored, metric.mean, len(calls)) == (2, 6, 0.5, 8)


def test_old_scores_are_read_until_the_first_new_one_and_never_beside_it():
    first, seen = run(numbers(4), double, {"judge": good}), []

    def judge(input):
        metric = eb.get_experiment(first.id).summary().metrics.get("judge")
        seen.append(metric and metric.mean)
        return 0 / (input > 1)

    evaluate(first, [judge])
    assert seen[:3] == [1, 1, 1]
    assert seen[3] in (0, None)


def test_a_resume_with_a_broken_evaluator_keeps_the_scores():
    first = run(numbers(3), double, {"judge": good})
    eb.resume_experiment(first, double, {"judge": broken}, allow_changed=True, progress=False)
    assert scores(first) == [1] * 3
    eb.resume_experiment(first, double, {"judge": good}, progress=False)


def test_errors_replace_errors():
    first = run(numbers(1), double, {"judge": lambda output: 1 / 0})
    (found,) = evaluate(first, {"judge": broken}).evaluation_runs
    assert "NameError" in found.error


def test_the_command_fails_though_the_summary_shows_the_old_scores(cli, home):
    run(numbers(2), double, {"judge": good}, experiment_name="e")
    (home / "edited.py").write_text("def judge(output):\n    return outptu\n")
    assert "earlier scores stand" in cli("evaluate", "e", "-e", "edited.py:judge", code=1).stderr


def test_labels_that_stay_behind_are_counted(log):
    examples = numbers(3)
    first = run(examples, double, [correct])
    for each in first.runs.values():
        for person in ("甲", "乙"):
            eb.add_evaluation(each, "fine", True, annotator=person)
    evaluate(first, [correct], dataset=examples, logger=log)
    assert not any("labels" in each for each in log.warnings)
    examples[0]["expected"] = 7
    evaluate(first, [correct], dataset=examples, logger=log)
    assert f"4 came along and 2 stayed with the earlier experiment, {first.id}" in log.warnings[-1]
