import json
import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, completion, correct, double, numbers, only_run, public_data, run

import evalbook as eb
from evalbook.stats.agreement import Confusion, corrected_mean


def label_all(experiment, labels, name="human"):
    for each, label in zip(experiment.runs.values(), labels, strict=False):
        eb.add_evaluation(each, name, label)


def judged(verdicts, **options):
    return run(numbers(len(verdicts)), double, {"judge": lambda input: verdicts[input]}, **options)


def pandalm():
    """gpt-3.5-turbo's verdicts and the annotators' majority: 1, 2, or 0 for a tie."""
    items = json.loads(public_data("pandalm/testset-v1.json").read_text())
    replies = json.loads(public_data("pandalm/gpt-3.5-turbo-testset-v1.json").read_text())
    verdicts = {each["idx"]: {"1": 1, "2": 2}.get(each["gpt_result"], 0) for each in replies}
    votes = ([each[f"annotator{n}"] for n in (1, 2, 3)] for each in items)
    return [verdicts[each["idx"]] for each in items], [max(each, key=each.count) for each in votes]


def test_a_label_matches_the_judges_in_any_case():
    experiment = judged([(1, "right"), (0, "wrong"), (1, "right")])
    label_all(experiment, ["Right", "wrong", "RIGHT "])
    found = eb.agreement(experiment, "judge", "human")
    assert (found.accuracy, found.corrected_mean) == (1, pytest.approx(2 / 3))


@pytest.mark.slow
def test_pandalms_judge_measures_as_published():
    verdicts, majority = pandalm()
    experiment = judged([(float(each == 1), str(each)) for each in verdicts])
    for place, each in enumerate(experiment.runs.values()):
        eb.add_evaluation(each, "all", str(majority[place]))
        if place % 5 == 0:
            eb.add_evaluation(each, "fifth", majority[place] == 1)

    full = eb.agreement(experiment, "judge", "all")
    assert (round(full.accuracy, 4), round(full.kappa, 6)) == (0.7107, 0.495784)
    rows = [list(row.values()) for row in full.confusion.values()]
    assert rows == [[18, 42, 45], [19, 332, 71], [26, 86, 360]]
    assert round(full.corrected_mean, 6) == 0.422422

    fifth = eb.agreement(experiment, "judge", "fifth")
    assert (fifth.n, fifth.unlabelled, round(fifth.judge_mean, 6)) == (200, 799, 0.46046)
    found = [round(each, 6) for each in (fifth.corrected_mean, *fifth.interval)]
    assert found == [0.397240, 0.336189, 0.458290]
    assert "0.397, 95% interval [0.336, 0.458]" in repr(fifth)


@pytest.mark.slow
@pytest.mark.parametrize(("labels", "least"), [(20, 0.85), (50, 0.9), (100, 0.93), (200, 0.93)])
def test_the_interval_covers_pandalms_mean(labels, least):
    judge, human = (np.array(each)[:, None] == 1 for each in pandalm())
    random, covered = np.random.default_rng(0), []
    for _ in range(1000):
        drawn = random.integers(len(judge), size=len(judge))
        sample = np.where(np.arange(len(judge))[:, None] < labels, human[drawn], np.nan)
        _, interval = corrected_mean(judge[drawn] * 1.0, sample, np.zeros_like(judge), 0, 0.05)
        covered.append(bool(interval) and interval[0] <= human.mean() <= interval[1])
    print(labels, np.mean(covered))
    assert least <= np.mean(covered) <= 0.97


@pytest.mark.slow
def test_the_interval_holds_with_repetitions_failures_and_a_lenient_judge():
    random, covered = np.random.default_rng(0), []
    for _ in range(1000):
        human = np.repeat(random.random((400, 1)) < 0.6, 3, axis=1)
        failed = np.repeat(random.random((400, 1)) < 0.3, 3, axis=1)
        judge = np.where(failed, np.nan, human | (random.random(human.shape) < 0.3))
        sample = np.where(np.arange(400)[:, None] < 200, human, np.nan)
        _, (low, high) = corrected_mean(judge, sample, failed, 0, 0.05)
        covered.append(low <= 0.6 * 0.7 <= high)
    assert 0.93 <= np.mean(covered) <= 0.97


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("bcd")), min_size=1))
def test_kappa_equals_scikit_learn(pairs):
    from sklearn.metrics import cohen_kappa_score

    kappa, wanted = Confusion(pairs).kappa, cohen_kappa_score(*zip(*pairs, strict=True))
    assert kappa is None if np.isnan(wanted) else kappa == pytest.approx(wanted)


@pytest.mark.parametrize(
    "labels",
    [
        ["right", "wrong", "wrong", "wrong"],
        [True, False, False, False],
        [1, 0, 0, 0],
        [(1, "good"), (0, "bad"), (0, "bad"), (0, "bad")],
        [True, "wrong", 0, False],
    ],
)
def test_labels_may_be_the_judges_words_or_its_scores(labels):
    experiment = judged([(1, "right"), (1, "right"), (0, "wrong"), (0, "wrong")])
    label_all(experiment, labels)
    found = eb.agreement(experiment, "judge", "human")
    assert (found.accuracy, found.kappa, found.corrected_mean) == (0.75, 0.5, 0.25)


def test_labels_alone_have_no_corrected_mean_and_equal_ones_no_interval():
    experiment = judged(["a", "b"])
    label_all(experiment, ["a", "a"])
    found = eb.agreement(experiment, "judge", "human")
    assert (found.accuracy, found.judge_mean, found.corrected_mean) == (0.5, None, None)
    assert "No corrected mean" in repr(found)

    experiment = judged([True, True, True])
    label_all(experiment, [True, True])
    found = eb.agreement(experiment, "judge", "human")
    assert (found.kappa, found.corrected_mean, found.interval) == (None, 1, None)


def test_failed_runs_count_as_the_worst_and_unjudged_ones_are_left_out():
    experiment = run(numbers(5), lambda n: 1 / n, {"judge": lambda input: 1 / (input - 1) > 0})
    label_all(experiment, [None, True, True, True, False])
    found = eb.agreement(experiment, "judge", "human")
    assert (found.n, found.failed, found.unjudged) == (3, 1, 1)
    assert found.judge_mean == experiment.summary().metrics["judge"].mean == 0.75
    assert found.corrected_mean == pytest.approx(0.5)


def test_what_cannot_be_measured_is_refused():
    experiment = judged(["right", "wrong", None])
    label_all(experiment, ["yes", "no"])
    label_all(experiment, [None, None, "right"], "elsewhere")
    for names, options, message in [
        (("judge", "human"), {}, "'right', 'wrong'.*'no', 'yes'"),
        (("judge", "elsewhere"), {}, "No run has both"),
        (("jduge", "human"), {}, "Did you mean 'judge'"),
        (("judge", "judge"), {}, "two metrics"),
        (("judge", "human"), {"alpha": 95}, "between 0 and 1"),
    ]:
        with pytest.raises(eb.UsageError, match=message):
            eb.agreement(experiment, *names, **options)


def test_a_label_is_stored_replaced_and_withdrawn_in_the_runs_own_store():
    experiment = run(numbers(1), double, client="other.db")
    only = only_run(experiment)
    added = eb.add_evaluation(
        only, "tone", {"label": "rude", "explanation": "Curt.", "metadata": {"n": 1}}
    )
    assert only_run(experiment).evaluations == {"tone": added}
    assert (added.kind, added.result.explanation, added.result.metadata) == (
        "HUMAN",
        "Curt.",
        {"n": 1},
    )
    eb.add_evaluation(only.id, "tone", "polite", client="other.db")
    assert experiment.summary().metrics["tone"].labels == {"polite": 1}
    eb.add_evaluation(only, "tone", None)
    assert experiment.summary().metrics["tone"].scored == 0
    assert eb.get_trace(only.trace_id, client="other.db")[0].name == "Run"
    with pytest.raises(eb.NotFoundError, match="no run"):
        eb.add_evaluation(only.id, "tone", "polite")


@pytest.mark.parametrize(
    ("name", "result", "kind", "message"),
    [
        ("correct", False, "HUMAN", "belongs to the evaluator 'correct'"),
        ("inner", False, "HUMAN", "belongs to the evaluator 'outer'"),
        ("human", False, "LLM", "of kind HUMAN"),
        ("task_cost", 1, "HUMAN", "built-in"),
        ("other", float("nan"), "HUMAN", "finite"),
        ("other", [{"name": "a"}, {"name": "b"}], "HUMAN", "one result"),
    ],
)
def test_a_wrong_label_is_refused_and_overwrites_nothing(name, result, kind, message):
    evaluators = {"correct": correct, "outer": lambda output: {"name": "inner", "score": 1}}
    experiment = run(numbers(1), double, evaluators)
    label_all(experiment, [True])
    before = only_run(experiment)
    with pytest.raises(eb.UsageError, match=message):
        eb.add_evaluation(before, name, result, kind=kind)
    assert only_run(experiment) == before


def test_labels_survive_a_resume_and_a_rescoring():
    attempts = iter([0, 1, 1, 1])

    def flaky(input):
        return 2 * input // next(attempts)

    experiment = run(numbers(3), flaky, [correct])
    label_all(experiment, ["a", "b", "c"])
    eb.resume_experiment(experiment, flaky, [correct], progress=False)
    eb.evaluate_experiment(experiment, {"correct": lambda output: 0.5}, progress=False)
    found = [each.evaluations for each in experiment.runs.values()]
    pairs = [(each["human"].result.label, each["correct"].result.score) for each in found]
    assert pairs == [("a", 0.5), ("b", 0.5), ("c", 0.5)]
    with pytest.raises(eb.UsageError, match="people's labels"):
        eb.evaluate_experiment(experiment, {"human": correct}, progress=False)


@pytest.mark.slow
def test_the_calibration_example_finds_out_a_judge_that_always_agrees(model, capsys):
    model.respond = lambda body: completion('{"explanation": "Fine.", "verdict": "yes"}')
    runpy.run_path(ROOT / "examples/judge_calibration.py")["main"]()
    printed = capsys.readouterr().out
    assert len(model.requests) == 16
    assert "on 10 runs" in printed and "kappa 0.000" in printed
    assert "The judge's mean: 1.000" in printed and "Corrected mean: 0." in printed
