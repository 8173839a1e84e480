"""Checks that must not pass, although the scores look good."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from support import correct, double, numbers, run

import evalbook as eb
from evalbook.binding.evaluator import Identity


def right_below(limit):
    return lambda input: 2 * input if input < limit else -1


def reasons(*arguments, **options):
    with pytest.raises(eb.CheckFailed) as failure:
        eb.check(*arguments, **options)
    return " ".join(failure.value.reasons)


def test_a_loosened_evaluator_fails_even_without_strict():
    good = run(numbers(100), right_below(60), [correct])
    bad = run(numbers(100), right_below(20), {"correct": lambda output: 1.0})
    found = reasons(bad, baseline=good)
    assert "scored differently for 40 of the examples, and better in the candidate for 40" in found


def test_a_loosened_evaluator_is_seen_across_repetitions_and_orders_of_keys():
    def task(input, repetition):
        return {"a": repetition, "b": 0}

    def reordered(input, repetition):
        return {"b": 0, "a": 4 - repetition}

    def errors(limit):
        return eb.as_evaluator(lambda output: output["a"] > limit, name="e", direction="minimize")

    old = run(numbers(5), task, errors(1), repetitions=3)
    assert "better in the candidate for 5" in reasons(
        run(numbers(5), reordered, errors(2), repetitions=3), baseline=old
    )


@pytest.mark.parametrize(
    "changed",
    [
        lambda output, expected: expected == output,
        eb.as_evaluator(lambda output: 1.0, kind="LLM"),
    ],
    ids=["tidied", "judge"],
)
def test_other_changes_of_an_evaluator_fail_only_a_strict_check(changed, caplog):
    old = run(numbers(20), right_below(10), [correct])
    new = run(numbers(20), right_below(10), {"correct": changed})
    assert eb.check(new, baseline=old, strict=False)
    assert "different code for the evaluator 'correct'" in caplog.text
    assert "different code for the evaluator 'correct'" in reasons(new, baseline=old)


def test_a_strict_check_wants_every_example_of_the_baseline_and_allows_more():
    old = run(numbers(100), double, [correct])
    edited = [{**each, "expected": -1} if each["input"] >= 90 else each for each in numbers(100)]
    for examples, missing in ((numbers(60), 40), (edited, 10)):
        new = run(examples, right_below(90), [correct])
        eb.check(new, baseline=old, strict=False)
        assert f"{missing} of the baseline's 100" in reasons(new, baseline=old)
    assert eb.check(run(numbers(120), double, [correct]), baseline=old).paired == 100


def test_a_strict_check_refuses_an_experiment_against_its_own_export():
    experiment = run(numbers(9), double, [correct])
    experiment.export("main.db")
    assert "same experiment" in reasons(experiment, baseline="main.db")


def test_a_limit_says_how_few_scores_it_rests_on(caplog):
    few = run(numbers(100), double, {"correct": lambda input: input < 3 or None})
    eb.check(few, minimum={"correct": 0.9}, strict=False)
    assert "rests on only 3 of 100 runs" in caplog.text
    assert "rests on only 3 of 100 runs" in reasons(few, minimum={"correct": 0.9})
    half = run(numbers(100), double, {"correct": lambda input: input < 50 or None})
    eb.check(half, minimum={"correct": 0.9})


@pytest.mark.slow
def test_warnings_stand_above_the_verdict_once(cli):
    old, new = run(numbers(20), double, [correct]), run(numbers(15), double, [correct])
    check = ["check", new.id, "--baseline", old.id, "--no-strict"]
    comparison = eb.compare(old, new)
    shown = [cli(*check).stdout, cli(*check, "--markdown").stdout]
    for text in (*shown, str(comparison), comparison.to_markdown(), comparison._repr_html_()):
        assert text.count("lacks or has changed 5") == 1
        assert text.index("lacks or has changed 5") < text.rindex("Inconclusive")
    assert all(text.index("Warning") < text.index("Check passed") for text in shown)
    assert len(json.loads(cli(*check, "--json").stdout)["warnings"]) == 1
    assert "broken  The candidate lacks" in cli(*check[:-1], code=1).stdout


@pytest.mark.slow
def test_a_baselines_name_means_the_one_on_the_candidates_dataset(capsys):
    dataset, other = (eb.create_dataset(name, numbers(40)) for name in ("ours", "theirs"))
    ours = run(dataset, double, [correct], experiment_name="main")
    run(other, right_below(0), [correct], experiment_name="main")
    new = run(dataset, right_below(20), [correct], baseline="main")
    assert "Worse" in capsys.readouterr().err
    assert eb.compare("main", new).baseline.id == ours.id
    assert "worse than the baseline" in reasons(new, baseline="main")

    elsewhere = eb.create_dataset("ours", numbers(40), client="ci.db")
    assert eb.compare("store.db", run(elsewhere, double, [correct])).baseline.id == new.id
    run(other, double, [correct])
    assert eb.compare("store.db", run(elsewhere, double, [correct])).baseline.id == new.id


def share(runs):
    return sum(each.evaluations["correct"].result.score for each in runs) / len(runs)


def longest(outputs):
    return max(outputs)


def test_scoring_again_outdates_the_summaries_that_read_scores(log):
    lenient = {"correct": lambda output: True}
    experiment = run(numbers(20), right_below(5), lenient, summary_evaluators=[share, longest])
    eb.evaluate_experiment(experiment, {"other": abs}, progress=False)
    assert experiment.summary().totals["share"].score == 1

    eb.evaluate_experiment(experiment, [correct], progress=False, logger=log)
    assert "'share' must be computed again" in log.warnings[-1]
    assert list(experiment.summary().totals) == ["longest"]
    assert "Compute it again" in reasons(experiment, minimum={"share": 0.9})

    eb.evaluate_experiment(experiment, summary_evaluators=[share], progress=False)
    assert "'share' is 0.25" in reasons(experiment, minimum={"share": 0.9})


KILLED_SCORING = """
import os, sys, time

def correct(input):
    while input and eb.get_experiment(sys.argv[1]).summary().metrics["correct"].mean == 1:
        time.sleep(0.01)
    return os._exit(9) if input else False

eb.evaluate_experiment(sys.argv[1], [correct])
"""


def test_a_scoring_that_is_killed_after_its_first_score_outdates_them_too(start):
    experiment = run(numbers(4), double, [correct], summary_evaluators=[share])
    assert start(KILLED_SCORING, experiment.id).wait(60) == 9
    assert experiment.summary().totals == {}


def built_in(version, limit):
    def evaluate(output):
        return output < limit

    return replace(eb.as_evaluator(Identity("small", {}, version).attach(evaluate)), name="small")


def test_a_corrected_built_in_resumes_unrefused_and_scores_everything_again(log):
    def task(input):
        assert input < 8 or eb.list_experiments()[0].summary().failed
        return input

    examples = numbers(9)
    experiment = run(examples, task, built_in(1, 100))
    eb.resume_experiment(experiment, task, built_in(2, 3), progress=False, logger=log)
    assert "small() has changed" in log.warnings[0]
    assert experiment.summary().metrics["small"].mean == 3 / 9


def test_a_baseline_that_an_older_version_scored_fails_with_the_command_that_mends_it():
    run(numbers(9), double, built_in(1, 5)).export("main.db")
    found = reasons(run(numbers(9), double, built_in(2, 5)), baseline="main.db")
    assert "Score the older side again: evalbook evaluate main.db -e " in found


def test_an_explicit_default_overrides_a_wrapped_evaluators_setting():
    judge = eb.as_evaluator(len, kind="LLM", direction="minimize")
    kept, reset = eb.as_evaluator(judge), eb.as_evaluator(judge, kind="CODE", direction="maximize")
    assert (kept.kind, kept.direction) == ("LLM", "minimize")
    assert (reset.kind, reset.direction) == ("CODE", "maximize")


def test_a_narrow_console_gets_the_check_and_its_files_whole(script, monkeypatch, home):
    examples = [{"input": f"北京 → {n}", "expected": 1} for n in range(9)]
    old = run(examples, lambda input: 1, [correct])
    new = run(examples, lambda input: int(input[-1] != "0"), [correct])
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    code = """
        import sys
        from evalbook.cli import main
        sys.stdout = open(sys.argv[1], "w", encoding="cp1252")
        print(eb.compare(*sys.argv[2:4]), end="") if len(sys.argv) == 4 else main(sys.argv[2:])
    """
    check = ["check", new.id, "--baseline", old.id, "--junit", "evals.xml"]
    script(code, "comment.md", *check, "--markdown")
    script(code, "log.txt", *check)
    script(code, "printed.txt", old.id, new.id)
    assert "北京 → 0" in (home / "comment.md").read_text("utf-8")
    for name in ("log.txt", "printed.txt"):
        assert "\\u5317\\u4eac" in (home / name).read_text("cp1252")
    timed = [each for each in ElementTree.parse("evals.xml").iter() if each.tag.startswith("test")]
    assert len(timed) == 6 and all(float(each.get("time")) >= 0 for each in timed)


def test_a_baseline_with_hashes_of_an_earlier_release_serves_until_a_score_shows_a_change():
    old = run(numbers(20), right_below(10), [correct])
    store, record = old._stored()
    earlier = record.evaluators["correct"]
    earlier = replace(earlier, code=replace(earlier.code, fingerprint={"": "function 0123abcd"}))
    assert store.replace_experiment(replace(record, evaluators={"correct": earlier}), None)
    assert eb.check(run(numbers(20), right_below(10), [correct]), baseline=old)
    loosened = run(numbers(20), right_below(10), {"correct": lambda output: True})
    assert "not the one that scored the baseline" in reasons(loosened, baseline=old)
