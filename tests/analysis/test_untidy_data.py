"""Verdicts and gates, by default, on the data that people really have."""

import json
import math
import random

import pytest
from scoring import CRASH, failure, replayed, score
from support import correct, double, numbers, run

import evalbook as eb
from evalbook.evaluators import classification

GRADED = [eb.as_evaluator(score, bounds=(1, 5))]
SECONDS = [eb.as_evaluator(score, direction="minimize")]


def by_document(size):
    return lambda n: {"document": n // size}


def test_only_a_random_sample_may_lack_examples_of_the_baseline():
    dataset = eb.create_dataset("whole", numbers(60))
    old = run(dataset, double, [correct])
    assert not failure(run(dataset.sample(35, seed=4), double, [correct]), baseline=old)
    easy = eb.create_dataset("whole", numbers(40))
    assert "lacks or has changed" in failure(run(easy.sample(35), double, [correct]), baseline=old)
    grown = eb.create_dataset("whole", numbers(90))
    assert not failure(run(grown.sample(70), double, [correct]), baseline=old)


def test_slices_leave_a_loss_its_level_and_halve_that_of_a_gain():
    old, new = (
        replayed([n >= lost for n in range(30)], metadata=by_document(5)) for lost in (0, 6)
    )
    loss, gain = (eb.compare(*each, by="document") for each in ((old, new), (new, old)))
    assert (loss.verdict, loss.metrics["score"].level) == ("worse", 0.05)
    assert (gain.verdict, gain.metrics["score"].level) == ("inconclusive", 0.025)
    assert eb.compare(new, old).verdict == "better"


@pytest.mark.parametrize(("examples", "is_proven"), [(20, False), (140, False), (160, True)])
def test_unchanged_graded_scores_prove_a_margin_only_when_there_are_enough(examples, is_proven):
    old, new = (replayed([5, 4] * (examples // 2), GRADED) for _ in "ab")
    assert (not failure(new, baseline=old, margin={"score": 0.1})) == is_proven


def test_a_margin_needs_a_range():
    old, new = replayed([3] * 200), replayed([3] * 200)
    assert "declare its range" in failure(new, baseline=old, margin={"score": 0.5})


def test_a_failed_repetition_does_not_make_a_margin_easier():
    steady = [(1, 1, 1)] * 30
    old, worse = replayed(steady), replayed([(1, 1, 0), *steady[1:]])
    losses = [eb.compare(old, each).metrics["score"].possible_loss for each in (old, worse)]
    assert losses[0] == pytest.approx(0.113513, abs=1e-6) and losses[1] > losses[0]


def own_f1(outputs, expected):
    pairs = list(zip(outputs, expected, strict=True))
    classes = set(expected)
    hits = {each: pairs.count((each, each)) for each in classes}
    return sum(2 * hits[c] / sum(pair.count(c) for pair in pairs) for c in classes) / len(classes)


@pytest.mark.slow
@pytest.mark.parametrize("f1", [classification(score="f1"), own_f1], ids=["ours", "theirs"])
def test_a_rare_class_that_did_not_change_proves_no_margin(f1):
    def checked(truth):
        examples = [{"input": n, "expected": each} for n, each in enumerate(truth)]
        old, new = (run(examples, lambda n: truth[n], [len]) for _ in "ab")
        return failure(new, baseline=old, summary_evaluators={"f1": f1}, margin={"f1": 0.06})

    assert "more than its margin" in checked(["rare"] * 2 + ["a", "b"] * 59)
    assert not checked(["a", "b"] * 60)


def test_skips_count_against_a_margin_only_beyond_the_baselines():
    old, new = replayed([None] * 6 + [1] * 194), replayed([1] * 194 + [None] * 6)
    assert not failure(new, baseline=old, margin={"score": 0.03})
    assert "more than its" in failure(new, baseline=replayed([1] * 200), margin={"score": 0.03})


def test_a_skip_proves_no_margin_where_scores_have_no_ceiling():
    seconds = [1 + n % 2 for n in range(100)]
    old = replayed(seconds, SECONDS)
    assert not failure(replayed(seconds, SECONDS), baseline=old, margin={"score": 0.5})
    new = replayed([None, *seconds[1:]], SECONDS)
    assert "unscored runs" in failure(new, baseline=old, margin={"score": 0.5})


def test_cheapest_needs_enough_examples():
    def cheapest(count):
        rows = [{"id": n, "input": n, "output": "", "score": 4 + n % 2} for n in range(count)]
        sides = ([row | {"usd": cost} for row in rows] for cost in (0.01, 0.001))
        imported = [eb.import_experiment(each, cost_key="usd", progress=False) for each in sides]
        return eb.rank(imported).cheapest(0.05)

    assert (cheapest(8), cheapest(100).cost) == (None, pytest.approx(0.001))


def test_three_failures_of_the_baseline_hide_no_loss():
    old, new = replayed([CRASH] * 3 + [5] * 97, GRADED), replayed([5] * 88 + [4] * 12, GRADED)
    assert "where both sides' tasks succeeded" in failure(new, baseline=old)


@pytest.mark.parametrize(("lost", "verdict"), [(0, "better"), (3, "inconclusive"), (9, "worse")])
def test_wins_over_a_failed_baseline_pay_for_no_judged_loss(lost, verdict):
    def larger(messages):
        is_first = "<first>\n2" in messages[-1]["content"]
        return json.dumps({"explanation": "", "verdict": "first" if is_first else "second"})

    old, new = replayed([CRASH] * 25 + [2] * 15), replayed([2] * (40 - lost) + [1] * lost)
    assert eb.pairwise(old, new, "Larger?", model="m", llm=larger).verdict == verdict


@pytest.mark.parametrize(("clusters", "verdict"), [(5, "worse"), (3, "inconclusive")])
def test_a_collapse_in_a_few_clusters_fails_the_gate(clusters, verdict):
    def passing(share):
        scores = [n % 20 < share - n // 20 for n in range(20 * clusters)]
        return replayed(scores, metadata=by_document(20), cluster="document")

    old, new = passing(19), passing(5)
    assert eb.compare(old, new).verdict == verdict
    assert failure(new, baseline=old) and not failure(passing(19), baseline=old)
    assert "too few to tell" in repr(eb.compare(new, old))


def test_stalls_hide_neither_a_slowdown_nor_each_other():
    usual = [1 + n / 50 for n in range(50)]
    stalling = replayed([90, *usual[1:]], SECONDS)
    slower = replayed([1.3 * each for each in usual], SECONDS)
    found = eb.compare(stalling, slower)
    assert found.verdict == "worse" and "score rose on 49 of them" in repr(found)
    assert eb.compare(slower, stalling).verdict == "inconclusive"  # Its mean is higher.
    new_stalls = replayed([30 if n % 3 == 0 else 0.99 * s for n, s in enumerate(usual)], SECONDS)
    assert eb.compare(replayed(usual, SECONDS), new_stalls).verdict == "worse"


def test_a_new_label_outdates_only_the_summaries_that_could_read_it():
    def approved(runs):
        return sum(each.evaluations["people"].result.score for each in runs) / len(runs)

    experiment = replayed([1] * 3)
    for each in experiment.runs:
        eb.add_evaluation(each, "people", True)
    summaries = {"approved": approved, "count": len}
    eb.evaluate_experiment(experiment, summary_evaluators=summaries, progress=False)
    experiment.export("copy.db")
    assert not failure("copy.db", minimum={"approved": 1})
    eb.add_evaluation(each, "people", False)
    assert "Compute it again" in failure(experiment, minimum={"approved": 0.9})
    assert list(experiment.summary().totals) == ["count"]


def test_a_declared_cluster_holds_for_every_reading(cli):
    old = replayed([n < 40 for n in range(100)], metadata=by_document(10), cluster="document")
    new = replayed([20 <= n < 80 for n in range(100)], metadata=by_document(10))
    assert (eb.compare(old, new).verdict, eb.rank([new, old]).best) == ("inconclusive", None)
    assert eb.compare(old, new, cluster=False).verdict == "better"
    assert cli("compare", old.id, new.id, "--no-cluster").stdout.startswith("Better")
    assert old.summary().metrics["score"].interval == pytest.approx((0.0306, 0.7694), abs=1e-4)
    assert old.summary(cluster=False).metrics["score"].interval[0] > 0.3
    with pytest.raises(eb.UsageError, match="Did you mean 'document'"):
        replayed([1], metadata=by_document(1), cluster="documents")
    assert len(eb.list_experiments()) == 2


def pasted(questions, times, **fields):
    return [
        {"id": n, "input": f"Frage {n % questions} ä", "metadata": {"n": n}, **fields}
        for n in range(questions * times)
    ]


@pytest.mark.slow
def test_copies_count_once_unless_a_task_can_tell_them_apart():
    def units(task, examples=None):
        examples = examples or pasted(5, 8)
        old = run(examples, lambda input: "0" not in str(input), [score])
        return eb.compare(old, run(examples, task, [score])).metrics["score"].units

    assert units(lambda input: True) == 5
    assert units(lambda input, metadata: True) == units(lambda example: True) == 40
    assert units(lambda input: True, pasted(5, 8, input=None)) == 40
    differing = [each | {"expected": each["id"] % 2} for each in pasted(5, 8)]
    assert units(lambda input: True, differing) == 10


def test_too_few_distinct_examples_are_told_of_repetitions():
    old, new = (run(pasted(5, 8), lambda text, n=n: n not in text, [score]) for n in "0x")
    assert "only 5 independent" in repr(eb.compare(old, new))
    assert "use repetitions" in failure(old, baseline=new)


def test_copies_join_the_declared_clusters():
    examples = [{"id": n, "input": max(n, 3), "metadata": {"pair": n // 2}} for n in range(12)]
    old, new = (run(examples, abs, [score], cluster="pair") for _ in "ab")
    assert eb.compare(old, new).metrics["score"].units == 5


def test_an_early_stop_bets_on_whole_clusters():
    old = replayed([0] * 300, metadata=by_document(5), cluster="document")
    new = replayed([1] * 300, metadata=by_document(5), baseline=old, stop_early=True)
    found = eb.compare(old, new)
    assert (found.verdict, found.stopped_early, found.paired) == ("better", True, 13 * 5)
    assert eb.compare(old, new, cluster=False).verdict == "incomplete"


def test_rounding_noise_is_no_difference_and_a_huge_score_hides_none():
    old, new = (replayed([1] * 10 + [noise] * 40, SECONDS) for noise in (4e-16, 0))
    assert eb.compare(old, new).metrics["score"].improved == 0
    old, new = (replayed([1e30] + [each] * 40, SECONDS) for each in (2, 3))
    assert eb.compare(old, new).metrics["score"].regressed == 40


def test_more_repetitions_do_not_make_an_equal_system_look_worse():
    old, new = replayed([1] * 60), replayed([(1, 1, 1, 1, int(n >= 8)) for n in range(60)])
    assert (eb.compare(old, new).verdict, eb.rank([old, new]).best) == ("inconclusive", None)


def test_one_large_cluster_is_one_piece_of_evidence():
    def documents(n):
        return {"document": 0 if n < 100 else n // 5}

    old = replayed([1] * 200, metadata=documents, cluster="document")
    new = replayed([n >= 30 and not (100 <= n < 130 and n % 5 == 0) for n in range(200)])
    assert eb.compare(old, new).verdict == "inconclusive"


@pytest.mark.slow
def test_a_race_weighs_clusters_by_size_and_a_resume_keeps_it():
    examples = [{"input": n, "metadata": {"page": n // 10 if n < 200 else n}} for n in range(300)]
    tasks = {
        "long": lambda n: n % 10 < (9 if n < 200 else 5),
        "short": lambda n: n % 10 < (4 if n < 200 else 10),
    }
    options = {"cluster": "page", "progress": False, "margin": 0.01}
    assert eb.sweep(examples, tasks, [score], race=True, **options).ranking().best.mean > 0.75

    def runs(**options):
        tasks = {"good": lambda n: True, "bad": lambda n: False}
        found = eb.sweep(numbers(80), tasks, [score], name="s", progress=False, **options)
        return len(found.experiments[1].runs)

    assert runs(race=True, margin=0.1) == runs(resume=True) < runs(resume=True, race=False) == 80


@pytest.mark.slow
def test_labels_that_follow_the_judges_flags_are_weighted_by_its_verdicts():
    rng = random.Random(0)
    truth = [rng.random() < 0.6 for _ in range(400)]
    judged = replayed([rng.random() < (0.85 if each else 0.3) for each in truth])
    passed, flagged = ([e for e in judged.runs.values() if e.output == v] for v in (True, False))

    def corrected(runs):
        for each in runs:
            eb.add_evaluation(each, "people", truth[int(each.dataset_example_id)])
        return eb.agreement(judged, "score", "people")

    found = corrected(flagged[:80])
    assert (found.corrected_mean, found.interval) == (None, None)
    assert "labels on each of the judge's usual verdicts" in repr(found)
    low, high = corrected(passed[:15]).interval
    assert 0.4 < low < sum(truth) / 400 < high < 0.85


def test_words_bools_and_empty_cells_are_read_as_people_meant_them():
    judge = {"judge": lambda output: (output % 2, ["nein", "ja"][output % 2])}
    experiment = run(numbers(6), abs, judge)
    for each in experiment.runs.values():
        is_odd = each.output % 2 == 1
        for name, label in {"a": "Ja" if is_odd else "nein", "b": is_odd, "c": " "}.items():
            eb.add_evaluation(each, "people", label, annotator=name)
    found = eb.agreement(experiment, "judge", "people")
    assert (found.krippendorff_alpha, found.annotators, found.accuracy) == (1, ["a", "b"], 1)


def test_a_judge_agrees_with_two_people_as_with_their_average():
    experiment = replayed([True] * 10)
    for n, each in enumerate(experiment.runs):
        eb.add_evaluation(each, "people", n >= 2, annotator="first")
        eb.add_evaluation(each, "people", n == 0 or n > 4, annotator="second")
    assert eb.agreement(experiment, "score", "people").accuracy == pytest.approx((0.8 + 0.6) / 2)


def test_what_is_called_detectable_is_found_four_times_in_five():
    effect = eb.compare(replayed([1] * 100), replayed([0] + [1] * 99)).metrics["score"].detectable
    fewer_than_six = sum(
        math.comb(100, k) * effect**k * (1 - effect) ** (100 - k) for k in range(6)
    )
    assert 0.8 <= 1 - fewer_than_six < 0.85


def test_an_interval_of_scores_that_are_never_negative_stops_at_0():
    slow = replayed([0.1] * 9 + [30], SECONDS)
    assert slow.summary().metrics["score"].interval[0] == 0
    assert eb.rank([slow, replayed([0.2] * 10, SECONDS)]).entries[1].interval[0] == 0


def test_a_pass_says_first_how_large_a_loss_is_not_ruled_out(cli):
    old, new = replayed([1] * 20), replayed([1] * 20)
    first = cli("check", new.id, "--baseline", old.id).stdout.splitlines()[0]
    assert first.endswith("but a loss of up to 0.161 in score is not ruled out.")
