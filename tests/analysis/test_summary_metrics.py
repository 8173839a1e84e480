"""Verdicts on metrics of all the outputs, such as macro-F1."""

import json

import pytest
from scoring import CRASH, replayed
from sklearn.metrics import f1_score
from support import correct, public_data, run

import evalbook as eb
from evalbook.evaluators import classification

TRUTH = ["rare" if n % 10 == 0 else "ab"[n % 2] for n in range(200)]
EXAMPLES = [
    {"id": n, "input": n, "expected": each, "half": n // 100} for n, each in enumerate(TRUTH)
]


def classify(input, drops=False, junk=False):
    """Dropping the rare class gains as many answers as it loses."""
    if drops:
        return "a" if TRUTH[input] == "rare" else TRUTH[input]
    return ("?" if junk else "a") if input % 10 == 1 else TRUTH[input]


def both(evaluators=(correct,), **options):
    return [
        run(EXAMPLES, classify, evaluators, params={"drops": each}, experiment_name=name, **options)
        for name, each in (("old", False), ("new", True))
    ]


def rare_recall(outputs, expected):
    answers = [each for each, truth in zip(outputs, expected, strict=True) if truth == "rare"]
    return answers.count("rare") / len(answers)


@pytest.mark.slow
def test_on_pandalm_dropping_the_rare_class_fails_the_gate():
    items = json.loads(public_data("pandalm/testset-v1.json").read_text())
    judged = json.loads(public_data("pandalm/pandalm-7b-testset-v1.json").read_text())
    votes = [[item[f"annotator{n}"] for n in (1, 2, 3)] for item in items]
    truth, said = (
        [max(each, key=each.count) for each in votes],
        [e["pandalm_result"] for e in judged],
    )
    examples = [{"input": n, "expected": each} for n, each in enumerate(truth)]
    old, new = (
        run(examples, task, [correct], summary_evaluators=classification(score="f1"))
        for task in (lambda n: said[n], lambda n: said[n] or 2)
    )
    assert "'classification' went from 0.574" in eb.check(new, baseline=old).warnings[0]
    with pytest.raises(eb.CheckFailed, match=r"'classification' is worse .* 0\.574 to 0\.4"):
        eb.check(new, baseline=old, metrics=["classification"])
    found = eb.compare(old, new, metrics=["classification"]).metrics["classification"]
    assert found.baseline == pytest.approx(f1_score(truth, said, average="macro"))
    assert [cell[0] for cell in found.confusion["0"].values()] == [32, 35, 38]


@pytest.mark.slow
def test_a_classifier_is_judged_in_the_family_with_its_confusion_and_its_regressions(cli):
    old, new = both()
    comparison = eb.compare(old, new, summary_evaluators={"f1": classification(score="f1")})
    found = comparison.metrics["f1"]
    assert (comparison.verdict, comparison.metrics["correct"].verdict) == ("worse", "inconclusive")
    answers = [classify(n, drops=True) for n in range(200)]
    assert found.candidate == pytest.approx(f1_score(TRUTH, answers, average="macro"))
    assert found.interval[0] < found.difference < found.interval[1] < 0
    assert found.adjusted_p_value == 2 * found.p_value
    assert found.confusion["rare"] == {"a": (0, 20), "rare": (20, 0)}
    assert "rare 0 to 20 0 20 to 0" in " ".join(str(comparison).split())
    assert "| rare | 0 to 20 | 0 | 20 to 0 |" in comparison.to_markdown()
    assert len(comparison.regressions("f1")) == found.regressed == 20
    assert comparison.explain().findings[0].description == 'expected is "rare"'
    assert comparison.warnings == []
    arguments = "--summary-evaluator", "evalbook.evaluators:classification", "--json"
    printed = json.loads(cli("compare", "old", "new", *arguments).stdout)
    assert printed["metrics"]["classification"]["candidate"] == 0.9


def test_labels_keep_junk_from_becoming_a_class():
    answers = [classify(n, junk=True) for n in range(200)]
    for labels in (None, ["a", "b", "rare"]):
        found = classification(labels, "f1")(outputs=answers, expected=TRUTH).score
        assert found == pytest.approx(f1_score(TRUTH, answers, labels=labels, average="macro"))
    for options in ({"score": "F1"}, {"labels": "ab"}, {"labels": []}, {"labels": [["a"]]}):
        with pytest.raises(eb.UsageError):
            classification(**options)


@pytest.mark.slow
def test_a_stored_classification_keeps_its_settings_in_check_rank_and_explain():
    stored = classification(["rare"], "recall", name="recall")
    old, new = both((), summary_evaluators=stored, repetitions=2)
    found = eb.compare(old, new, metrics=["recall"], by="half")
    assert [part.metrics["recall"].difference for part in found.slices.values()] == [-1, -1]
    assert (found.verdict, found.metrics["recall"].n) == ("worse", 200)
    assert eb.check(old, baseline=new, margin={"recall": 0.02}).verdict == "better"
    with pytest.raises(eb.UsageError, match="could never fail"):
        eb.check(old, baseline=new, margin={"recall": 2})
    ranking = eb.rank([new, old])
    assert [(e.experiment.name, e.mean, e.rank) for e in ranking.entries] == [
        ("old", 1, (1, 1)),
        ("new", 0, (2, 2)),
    ]
    assert new.explain().findings[0].description == 'expected is "rare"'


@pytest.mark.slow
def test_a_users_own_summary_evaluator_in_compare_and_check():
    old, new = both(summary_evaluators=[rare_recall])
    comparison = eb.compare(old, new, summary_evaluators=[rare_recall])
    found = comparison.metrics["rare_recall"]
    assert (found.verdict, found.baseline, found.candidate) == ("worse", 1, 0)
    assert "rare_recall fell from 1.000 to 0.000" in str(comparison)
    clustered = eb.compare(old, new, summary_evaluators=[rare_recall], cluster="half")
    assert clustered.metrics["rare_recall"].too_small
    with pytest.raises(eb.UsageError, match="no example a score"):
        comparison.regressions("rare_recall")
    with pytest.raises(eb.UsageError, match="Pass the function in summary_evaluators"):
        eb.compare(old, new, metrics=["rare_recall"])
    with pytest.raises(eb.CheckFailed, match="'recall' is 0, below its minimum"):
        eb.check(new, minimum={"recall": 0.5}, summary_evaluators={"recall": rare_recall})
    with pytest.raises(eb.UsageError, match="Nothing would judge"):
        eb.check(new, summary_evaluators=[rare_recall])


@pytest.mark.slow
def test_async_minimised_and_named_results_from_the_runs():
    @eb.as_evaluator(direction="minimize")
    async def spread(runs):
        scores = [each.evaluations["score"].result.score for each in runs]
        return [{"name": "highest", "score": max(scores)}, {"name": "sum", "score": sum(scores)}]

    old, new = replayed([1] * 12), replayed([2] * 12)
    found = eb.compare(old, new, metrics=["sum"], summary_evaluators=spread).metrics
    assert {name: each.verdict for name, each in found.items()} == {
        "highest": "worse",
        "sum": "worse",
    }
    assert eb.rank([new, old], metric="sum", summary_evaluators=spread).best.mean == 12


@pytest.mark.parametrize(
    ("evaluator", "message"),
    [
        (lambda outputs: sum(outputs), "failed on 'new', with TypeError.*output is None"),
        (lambda outputs: "fine", "gives no score"),
        ({"score": lambda outputs: 1}, "Two metrics are named 'score'"),
        (eb.as_evaluator(lambda outputs: 1, kind="LLM"), "thousands of times"),
    ],
)
def test_a_summary_evaluator_that_cannot_be_tested_says_why(evaluator, message):
    old, new = replayed([1, 1]), replayed([1, CRASH], name="new")
    with pytest.raises(eb.EvalbookError, match=message):
        eb.compare(old, new, summary_evaluators=evaluator)


@pytest.mark.slow
def test_a_sweep_is_ranked_on_macro_f1_with_its_effects(cli, home):
    grid = {"drops": [False, True], "junk": [False, True]}
    f1 = classification(["a", "b", "rare"], "f1", name="f1")
    sweep = eb.sweep(EXAMPLES, classify, summary_evaluators=f1, grid=grid, name="s", progress=False)
    ranking = sweep.ranking("f1")
    assert ranking.best.params == {"drops": False, "junk": True}
    means = [each.summary().totals["f1"].score for each in sweep.experiments]
    assert [each.mean for each in ranking.entries] == pytest.approx(sorted(means, reverse=True))
    assert ranking.best.interval[0] < ranking.best.mean < ranking.best.interval[1]
    effect = ranking.effects["drops"][True]
    assert effect.difference == pytest.approx((sum(means[2:]) - sum(means[:2])) / 2)
    assert effect.p_value < 0.01
    assert f"with f1 at {max(means):.3f}" in cli("rank", "s", "--html", "r.html").stdout
