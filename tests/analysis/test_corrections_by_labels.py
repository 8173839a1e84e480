"""A verdict in people's terms: a comparison corrected by a few labels."""

import json
import runpy

import pytest
from scoring import failure
from support import ROOT, public_data, run

import evalbook as eb


@eb.as_evaluator(kind="LLM")
def good(output):
    """An apology fools it."""
    return output["is_right"] or output["apologises"]


def system(right, apologising=0, count=200, **options):
    """Examples below `right` are right, and the last `apologising` ones apologise."""

    def task(input, repetition):
        return {"is_right": input < right, "apologises": input >= count - apologising, "by": right}

    examples = [{"id": n, "input": n, "metadata": {"half": n % 2}} for n in range(count)]
    return run(examples, task, [good], **options)


def label(runs, name="good_human"):
    for each in runs:
        eb.add_evaluation(each, name, each.output["is_right"])


def label_round(old, new, size):
    pairs = eb.compare(old, new).to_label(size)
    label(each for pair in pairs for each in pair if each.error is None)
    return pairs


@pytest.mark.slow
def test_a_fooled_judge_fails_the_check_once_a_round_is_labelled(cli):
    old, new = system(160), system(110, apologising=87)
    assert "A model judged good, and nobody has checked" in repr(eb.compare(old, new))
    assert not failure(new, baseline=old, minimum={"good": 0.9})
    label_round(old, new, 20)
    early = eb.compare(old, new)
    assert (early.verdict, early.metrics["good"].labels.decides) == ("better", False)
    assert "their labels decide after 10 more" in repr(early)

    label_round(old, new, 40)
    found = eb.compare(old, new)
    labels = found.metrics["good"].labels
    assert (found.verdict, labels.n) == ("worse", 60)
    assert labels.interval[0] < -0.25 < labels.interval[1] < 0
    sentence = "good says better, but people's labels on 60 pairs say worse"
    assert all(sentence in each for each in (repr(found), found.to_dict()["headline"]))
    reasons = failure(new, baseline=old, minimum={"good": 0.9})
    assert "by people's labels" in reasons and "below its minimum" in reasons
    assert eb.compare(old, new, labels=False).verdict == "better"

    old.export("main.db")
    cli("check", new.id, "--baseline", "main.db", code=1)
    cli("check", new.id, "--baseline", "main.db", "--no-labels")


@pytest.mark.slow
def test_pairs_are_never_equal_or_labelled_and_the_baselines_labels_serve_again():
    def answering(wrong):
        return run(
            [{"input": n} for n in range(90)], lambda n: -1 if n in wrong else n, {"ok": abs}
        )

    old, new = answering(()), answering(range(40))
    first = eb.compare(old, new).to_label(25)
    for pair in first:
        for each in pair:
            eb.add_evaluation(each, "ok_human", 1)
    rest = eb.compare(old, new).to_label(100)
    assert sorted(a.output for a, _ in first + rest) == list(range(40))
    assert {b.output for _, b in first + rest} == {-1}
    again = eb.compare(old, answering(range(40))).to_label(25)
    assert {a.id for a, _ in again} == {a.id for a, _ in first}


@pytest.mark.slow
def test_inconclusive_labels_leave_a_loss_standing_until_they_rule_it_out():
    old, new = system(160), system(146)
    label_round(old, new, 30)
    found = eb.compare(old, new)
    assert (found.verdict, found.metrics["good"].labels.verdict) == ("worse", "inconclusive")
    assert "its verdict stands" in repr(found) and failure(new, baseline=old)

    flattered, plain = system(100, apologising=80), system(101)
    assert eb.compare(flattered, plain).verdict == "worse"
    label_round(flattered, plain, 60)
    assert eb.compare(flattered, plain).verdict == "inconclusive"


@pytest.mark.slow
def test_few_labels_make_neither_a_margin_nor_a_limit_easier():
    old, new = system(160), system(161)
    assert not failure(new, baseline=old, margin={"good": 0.05})
    label_round(old, new, 30)
    assert "more than its margin" in failure(new, baseline=old, margin={"good": 0.05})

    alone = system(150)
    runs = list(alone.runs.values())
    for each in runs[::6]:
        eb.add_evaluation(each, "good_human", each.output["is_right"] or each.id == runs[180].id)
    assert "below its minimum" in failure(alone, minimum={"good": 0.77})


@pytest.mark.slow
def test_labels_on_different_examples_correct_each_sides_mean():
    old, new = system(160), system(80, apologising=117)
    label(list(old.runs.values())[::2], "review")
    label(list(new.runs.values())[1::2], "review")
    assert eb.compare(old, new).verdict == "better"
    found = eb.compare(old, new, labels={"good": "review"})
    assert (found.verdict, found.metrics["good"].labels.is_paired) == ("worse", False)
    assert found.metrics["good"].labels.difference == pytest.approx(-0.4, abs=0.02)
    with pytest.raises(eb.UsageError, match="Did you mean 'review'"):
        eb.compare(old, new, labels={"good": "reveiw"})


@pytest.mark.slow
def test_repetitions_and_clusters_are_no_further_evidence():
    def width(cluster=None, **options):
        old, new = system(60, count=100, **options), system(40, 50, count=100, **options)
        label([*old.runs.values(), *new.runs.values()])
        labels = eb.compare(old, new, cluster=cluster).metrics["good"].labels
        assert labels.difference == pytest.approx(-0.2)
        return labels.interval[1] - labels.interval[0]

    alone = width()
    assert width(repetitions=2) == pytest.approx(alone, rel=0.1)
    assert width(cluster=lambda example: example.input // 10) > 2.5 * alone


@pytest.mark.slow
def test_a_failure_needs_no_label_and_a_baselines_failures_hide_no_loss():
    def task(input, is_old):
        assert not (is_old and input < 30)
        return {"is_right": is_old or input < 80, "apologises": True, "by": is_old}

    examples = [{"input": n} for n in range(100)]
    old, new = (run(examples, task, [good], params={"is_old": each}) for each in (True, False))
    assert len(label_round(old, new, 100)) == 100
    found = eb.compare(old, new).metrics["good"]
    assert (found.labels.difference, found.verdict) == (pytest.approx(0.1), "worse")


@pytest.mark.slow
def test_each_slice_follows_its_own_labels():
    old, new = system(160), system(110, apologising=87)
    label(e for side in (old, new) for e in side.runs.values() if int(e.dataset_example_id) % 2)
    found = eb.compare(old, new, by="half")
    assert (found.slices[1].verdict, found.slices[0].metrics["good"].labels) == ("worse", None)


@pytest.mark.slow
def test_graded_labels_count_and_those_of_another_scale_do_not_decide():
    grade = eb.as_evaluator(lambda output: output[0], name="grade", bounds=(1, 5))
    examples = [{"input": n} for n in range(60)]
    old, new = (run(examples, lambda n, s=s: [3 + s, 4 - n % 2 * s], [grade]) for s in (0, 1))
    for each in (*old.runs.values(), *new.runs.values()):
        eb.add_evaluation(each, "grade_human", each.output[1])
        eb.add_evaluation(each, "thumbs", each.output[1] == 4)
    found = eb.compare(old, new).metrics["grade"]
    assert (found.difference, found.labels.difference, found.verdict) == (1, -0.5, "worse")
    other = eb.compare(old, new, labels={"grade": "thumbs"})
    assert other.metrics["grade"].labels is None and "outside its bounds" in other.warnings[0]


def judged(outputs, evaluator=None, **options):
    """Each output holds the evaluator's result and people's."""
    evaluator = evaluator or eb.as_evaluator(lambda output: output[0], name="ok")
    examples = [{"id": n, "input": n} for n in range(len(outputs))]
    return run(examples, lambda n: outputs[n] or 1 / 0, [evaluator], **options)


def label_pairs(old, new, size):
    for pair in eb.compare(old, new).to_label(size):
        for each in pair:
            if each.error is None:
                eb.add_evaluation(each, "ok_human", each.output[1])


@pytest.mark.slow
def test_a_round_makes_up_for_a_missed_limit_only_beside_its_baseline():
    old, new = judged([[0, 0]] * 150), judged([[0, 1]] * 30 + [[0, 0]] * 120)
    label_pairs(old, new, 30)
    for baseline in (None, old, judged([[0, 2]] * 150)):
        assert "below its minimum" in failure(new, baseline=baseline, minimum={"ok": 0.9})
    assert not failure(new, baseline=old, minimum={"ok": 0.1})


@pytest.mark.slow
def test_labels_do_not_decide_between_unequal_repetitions():
    old, new = judged([[1, 1]] * 40), judged([[0, 1]] * 40, repetitions=2)
    with pytest.raises(eb.UsageError, match="numbers of repetitions"):
        eb.compare(old, new).to_label()
    for each in (*old.runs.values(), *new.runs.values()):
        eb.add_evaluation(each, "ok_human", 1)
    found = eb.compare(old, new)
    assert found.verdict == "worse" and "numbers of repetitions" in found.warnings[0]


@pytest.mark.slow
def test_a_word_means_what_the_judge_meant_on_either_side():
    worded = eb.as_evaluator(lambda output: (output[0], ["bad", "good"][output[0]]), name="ok")
    old = judged([[1, "good"]] * 80 + [[0, "bad"]] * 20, worded)
    new = judged([[1, "Good"]] * 60 + [[1, "Bad"]] * 40, worded)
    label_pairs(old, new, 100)
    assert eb.compare(old, new).metrics["ok"].labels.difference == pytest.approx(-0.2)
    assert "none of its own words" in failure(new, minimum={"ok": 0.95})


@pytest.mark.slow
def test_labels_far_off_the_scale_clear_no_loss():
    old, new = judged([[0.85, 4]] * 40), judged([[0.35, 5]] * 40)
    label_pairs(old, new, 30)
    reasons = failure(new, baseline=old, minimum={"ok": 0.7})
    assert "worse than the baseline" in reasons and "far outside its scores" in reasons


@pytest.mark.slow
@pytest.mark.parametrize("top", [5, 10])
def test_yes_or_no_on_a_wider_scale_is_not_read_and_passes_nothing(top):
    old, new = judged([[3, 1]] * 40 + [[1, 1]]), judged([[top, 0]] * 40 + [[1, 1]])
    assert not failure(new, baseline=old)
    label_pairs(old, new, 30)
    assert eb.compare(old, new).metrics["ok"].labels is None
    assert "they go up to 1, and its scores to" in failure(new, baseline=old)


@pytest.mark.slow
def test_a_rounds_labels_are_no_sample_of_one_side():
    """Only the outputs that changed fool the judge, and a round has only those."""
    old, new = judged([[1, 1]] * 200), judged([[1, 0]] * 40 + [[1, 1]] * 140 + [[0, 0]] * 20)
    label_pairs(old, new, 60)
    assert eb.agreement(new, "ok", "ok_human").corrected_mean is None
    assert not failure(new, minimum={"ok": 0.6}) and failure(new, minimum={"ok": 0.8})
    for each in list(new.runs.values())[40:180:4]:
        eb.add_evaluation(each, "ok_human", each.output[1])
    assert eb.agreement(new, "ok", "ok_human").corrected_mean == pytest.approx(0.7)


def test_a_round_counts_when_only_one_side_needs_labels():
    old, new = judged([None] * 40 + [[1, 1]] * 60), judged([[1, 0]] * 40 + [[1, 1]] * 60)
    label_pairs(old, new, 40)
    found = eb.compare(old, new).metrics["ok"]
    assert (found.labels.n, found.labels.difference, found.verdict) == (40, 0, "inconclusive")


@pytest.mark.slow
def test_a_fall_that_only_people_see_in_a_few_clusters_fails_the_check():
    old, new = judged([[1, 1]] * 100), judged([[1, 0]] * 50 + [[1, 1, "new"]] * 50)
    label_pairs(old, new, 100)
    assert "only 4 independent" in failure(new, baseline=old, cluster=lambda e: e.input // 25)


def test_agreement_lists_the_judges_mistakes():
    experiment = system(2, apologising=1, count=4)
    label(experiment.runs.values())
    assert eb.agreement(experiment, "good", "good_human").mistakes == list(experiment.runs)[3:]


@pytest.mark.slow
def test_people_overturn_exact_match_on_nq301():
    rows = map(json.loads, public_data("nq301/answers.jsonl").read_text("utf-8").splitlines())
    names = "DPR", "text-davinci-003_fewshot-n64"
    said = {
        r["id"]: r["systems"]
        for r in rows
        if all(r["systems"][n]["people"] is not None for n in names)
    }
    sides = [[{"id": id, "input": id, **each[name]} for id, each in said.items()] for name in names]
    old, new = (
        eb.import_experiment(rows, name=name, score_keys=["exact_match"], progress=False)
        for rows, name in zip(sides, ("old", "new"), strict=True)
    )
    for pair in eb.compare(old, new).to_label(120):
        for name, each in zip(names, pair, strict=True):
            eb.add_evaluation(
                each, "exact_match_human", said[each.dataset_example_id][name]["people"]
            )
    shown = (ROOT / "docs/labels.md").read_text().split("```text\n")[1].split("```")[0]
    assert " ".join(repr(eb.compare(old, new)).split()).startswith(" ".join(shown.split()))


@pytest.mark.slow
def test_on_nq301_a_round_keeps_its_promises():
    measure = runpy.run_path(str(ROOT / "benchmarks" / "labels.py"))["measure"]
    rates = measure(public_data("nq301/answers.jsonl"), "exact_match", trials=3)
    assert rates["opposite, with 60 pairs"] < 0.02
    assert rates["false verdicts, sides swapped"] < 0.08
    assert min(rate for name, rate in rates.items() if name.startswith("covers")) > 0.9
